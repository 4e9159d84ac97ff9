"""Time to a score on the ticket answers: python benchmarks/defaults_time.py DATA [--target X] [--rows N] [--steps N].

The seconds from the call until the test score first reaches the target, loading included. trainkit has its defaults.
Trainer has the best point of the grid in defaults.json, batches grouped by length, and no evaluations. Both have one
kind of adapter, and fp32 or a GPU's usual precision. The clock stands still while the test rows are scored.

With --steps, both sides stop after so many updates instead, and the times are for that much of the same work.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from defaults import JOBS, Job, points, stored

import trainkit

BEST = trainkit.detect_hardware().best
PRECISION = "fp32" if BEST.name == "cpu" else BEST.precision
EVERY = 10  # updates between two looks at the test score


def tokenised(tokenizer: Any, row: dict) -> dict[str, list[int]]:
    """A chat's tokens up to the end of its answer, with the answer as the labels."""
    question, answer = row["messages"]
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    target = [*tokenizer(answer["content"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    return {"input_ids": prompt + target, "labels": [-100] * len(prompt) + target}


class Race:
    """The clock and the finishing line of one side."""

    def __init__(self, job: Job, target: float, steps: int | None) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
        rows = sorted((tokenised(tokenizer, row) for row in job.test), key=lambda row: len(row["input_ids"]))
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
        self.batches = [collate(rows[start : start + 8]) for start in range(0, len(rows), 8)]
        self.target, self.steps = target, steps
        self.score, self.step, self.seconds = 0.0, 0, 0.0
        self.since = time.perf_counter()

    @torch.no_grad()
    def exactly_right(self, model: Any) -> float:
        """The share of answers whose every token is the likeliest, which is when greedy decoding writes them."""
        right = []
        model.eval()
        for batch in self.batches:
            batch = batch.to(BEST.name)
            guesses = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits.argmax(-1)
            labels = batch["labels"][:, 1:]
            right += ((guesses[:, :-1] == labels) | (labels == -100)).all(1).tolist()
        model.train()
        return sum(right) / len(right)

    def is_over(self, model: Any, step: int, last: int) -> bool:
        """After an update: whether this side has arrived."""
        self.seconds += time.perf_counter() - self.since
        self.step = step
        if not self.steps and (step % EVERY == 0 or step == last):
            self.score = self.exactly_right(model)
        self.since = time.perf_counter()
        return step == self.steps or self.score >= self.target


def ours(job: Job, race: Race, out: str) -> None:
    def look(training: Any, record: dict) -> None:
        if race.is_over(training.model, training.step, training.steps):
            training.stop()

    job.run(out=out, callbacks=[look], precision=PRECISION, int16=False)


def trainer(job: Job, race: Race, out: str) -> None:
    class Look(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            control.should_training_stop |= race.is_over(more["model"], state.global_step, state.max_steps)

    results = stored()["tickets"]
    best = points(job)[max(points(job), key=lambda point: results[point]["score"])]
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = transformers.TrainingArguments(
        out,
        learning_rate=best["lr"],
        num_train_epochs=best["epochs"],
        per_device_train_batch_size=8,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        train_sampling_strategy="group_by_length",
        bf16=PRECISION == "bf16",
        fp16=PRECISION == "fp16",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=BEST.name != "cpu",
    )
    rows = [tokenised(tokenizer, row) for row in job.train]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(peft.get_peft_model(model, adapter), settings, collate, rows, callbacks=[Look()]).train()


def main() -> None:
    """Run the two sides in turns."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--target", type=float, default=0.8)
    parser.add_argument("--rows", type=int, default=120, help="the test rows to score")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    job = JOBS["tickets"](given.data)
    job.test = job.test[: given.rows]
    for _ in range(given.repeats):
        races = {}
        for name, side in {"trainkit": ours, "Trainer": trainer}.items():
            with tempfile.TemporaryDirectory() as out:
                race = races[name] = Race(job, given.target, given.steps)
                side(job, race, out)
            score = "" if given.steps else f", {race.score:.1%} exactly right"
            print(f"{name}: {race.seconds:.1f} s to update {race.step}{score}", flush=True)
        if given.steps or all(race.score >= given.target for race in races.values()):
            print(f"Trainer takes {races['Trainer'].seconds / races['trainkit'].seconds:.2f} times as long")
        else:
            print("The target was not reached by both.")


if __name__ == "__main__":
    main()
