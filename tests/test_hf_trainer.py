"""Our optimizers, schedules and callback inside Hugging Face Trainer."""

import pytest
import torch
from tiny import same, transformer
from transformers import Trainer, TrainingArguments

from trainkit import TrainerCallback, make_optimizer, make_schedule


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "muon"])
def test_trainer_saves_resumes_and_records(name):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(300, (24, 9))]

    def train(checkpoint=None):
        model, callback = transformer(), TrainerCallback(progress=False)
        optimizer = make_optimizer(model, name, lr=0.01)
        arguments = TrainingArguments(
            "out",
            max_steps=6,
            per_device_train_batch_size=4,
            save_steps=3,
            eval_strategy="steps",
            eval_steps=3,
            use_cpu=True,
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=rows,
            eval_dataset=rows,
            callbacks=[callback],
            optimizers=(optimizer, make_schedule(optimizer, "linear", 6)),
        )
        trainer.train(checkpoint)
        return trainer, callback.run

    whole, _ = train()
    resumed, run = train("out/checkpoint-3")
    same(resumed.model, whole.model)
    assert [record["loss"] for record in run.history] == [
        log["loss"] for log in whole.state.log_history if "loss" in log
    ]
    assert [record["lr"] for record in run.history] == pytest.approx([0.01 * (1 - step / 6) for step in range(6)])
    assert [record["step"] for record in run.evals] == [3, 6] and run.status == "finished"
