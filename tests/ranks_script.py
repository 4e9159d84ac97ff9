"""Trainings that must not depend on the number of processes. test_ranks.py runs them alone and under launchers."""

import math
import os
import sys

import torch
import torch.nn.functional as F
from tiny import EXACT, animals, mlp, pairs, points, stop_at, transformer

from trainkit import classify, finetune, fit, pretrain, self_train, train_looped
from trainkit.core.ranks import local

SETTINGS = EXACT | {"optimizer": "adamw", "optimizer_options": {"eps": 1e-3}, "lr": 0.003, "resume": True}
RANK = int(os.getenv("RANK", 0))


def language(out, **settings):
    """The last batch has one row, so that a rank has none."""
    return finetune(
        "base",
        pairs(9),
        pairs(5),
        epochs=2,
        batch_size=4,
        micro_batch_size=1,
        eval_every=2,
        out=out,
        **SETTINGS,
        **settings,
    )


def faulty(out):
    """Rank 1 alone runs out of memory, meets a NaN and asks to stop."""
    mine, step = int(os.getenv("WORLD_SIZE", 1)) - 1 == RANK, [0]

    def loss(model, batch):
        if RANK == 1 and len(batch[0]) > 2:
            raise torch.OutOfMemoryError
        return F.cross_entropy(model(batch[0]), batch[1]) * (math.nan if mine and step[0] == 2 else 1)

    def callback(training, record):
        step[0] = record["step"]
        if mine and record["step"] == 5:
            training.stop()

    return fit(mlp(0), points(), loss=loss, callbacks=[callback], steps=9, batch_size=8, out=out, **SETTINGS)


def held(training, record):
    tensors = [
        *training.parameters,
        *(value for state in training.optimizer.state.values() for value in state.values()),
    ]
    record["bytes"] = sum(local(tensor).nbytes for tensor in tensors)


def everything(root):
    rows = [
        {"input_ids": torch.arange(n + 2), "labels": torch.arange(n + 2) if n % 2 else torch.full((n + 2,), -100)}
        for n in range(4)
    ]
    measure = type("Measure", (), {"after_eval": staticmethod(held)})()
    for kind, shard in {"plain": False, "sharded": True}.items():
        language(f"{root}/language-{kind}", shard=shard, callbacks=[measure])
        language(f"{root}/lora-{kind}", shard=shard, lora=2)
        language(f"{root}/half-{kind}", shard=shard, callbacks=[stop_at(3)])
        if os.path.exists(f"handed-{kind}"):
            language(f"handed-{kind}", shard=shard)
        model = transformer()  # in order, rank 0 gets the rows without targets
        run = fit(model, rows, rows, steps=3, shuffle=False, shard=shard, out=f"{root}/targets-{kind}", **SETTINGS)
        torch.testing.assert_close(model.state_dict(), run.weights())
        classify("encoder", animals(21), animals(7), steps=3, shard=shard, out=f"{root}/classify-{kind}", **SETTINGS)
    pretrain(["abcde" * 99], layers=1, width=16, max_length=8, steps=3, out=f"{root}/pretrain", **SETTINGS)
    train_looped(hops=3, width=16, steps=3, batch_size=64, warmup=0, out=f"{root}/looped", **SETTINGS)
    self_train(
        "encoder", animals(6), animals(9), animals(4), rounds=1, steps=2, metric="loss", out=f"{root}/self", **SETTINGS
    )
    fit(
        mlp(0), points(), points(5, 1), steps=99, eval_every=1, patience=2, min_delta=9, out=f"{root}/early", **SETTINGS
    )
    faulty(f"{root}/faulty")


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
