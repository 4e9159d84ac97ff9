"""Seconds from the call to a test score, beside Trainer: python benchmarks/time_to_score.py DATA [--jobs ...].

MiniLM on Banking77 and on WNUT 17, in fp32 on both sides. trainkit gets the file and its defaults. Trainer gets all the
training rows in batches grouped by length, with the rate and the epochs of --lr and --epochs, and neither evaluates nor
saves. Reading, tokenising and loading count. Both are scored on the test file before the first update and after each
half or quarter epoch, with the clock stopped, and end at the target, unless --to-the-end. Run it with nothing else
running.
"""

import argparse
import ast
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from seqeval.metrics import f1_score as entity_f1
from tasks import MINILM, Entities, Job

import trainkit


class Intents(Job):
    name, kind, call = MINILM, "AutoModelForSequenceClassification", "classify"
    metric, target, lr, epochs = "accuracy", 0.92, 3e-4, 3
    checks = 2  # in an epoch

    def __init__(self, data: Path) -> None:
        super().__init__()
        self.train_file, self.file = data / "banking77/train.csv", data / "banking77/test.csv"
        self.rows, self.test = (pd.read_csv(file).to_dict("records") for file in (self.train_file, self.file))
        self.labels = sorted({row["category"] for row in self.rows})
        self.head = {"id2label": dict(enumerate(self.labels))}
        self.collator = transformers.DataCollatorWithPadding(self.tokenizer)

    def tokenised(self, row: dict) -> dict:
        return dict(self.tokenizer(row["text"]), labels=self.labels.index(row["category"]))

    def score(self, model: Any) -> float:
        guesses = [self.labels[logits.argmax()] for logits in self.logits(model, self.test)]
        return float(np.mean([guess == row["category"] for guess, row in zip(guesses, self.test)]))


class SmallEntities(Entities):
    name = MINILM
    metric, target, lr, epochs = "f1", 0.33, 3e-4, 3
    checks = 4

    def __init__(self, data: Path) -> None:
        super().__init__(data)
        self.train_file = data / "wnut17/wnut17train.conll"

    def score(self, model: Any) -> float:
        true, predicted = [], []
        for row, logits in zip(self.test, self.logits(model, self.test)):
            pairs = [pair for pair in zip(self.tokenised(row)["labels"], logits.argmax(1)) if pair[0] >= 0]
            true.append([self.labels[number] for number, _ in pairs])
            predicted.append([self.labels[number] for _, number in pairs])
        return entity_f1(true, predicted)


JOBS = {"banking77": Intents, "wnut17": SmallEntities}


class Stopwatch:
    """The time of one side, without that of scoring it."""

    def __init__(self, side: str, target: float, given: argparse.Namespace) -> None:
        self.side, self.target, self.to_the_end = side, target, given.to_the_end
        self.clock = time.process_time if given.cpu_time else time.perf_counter
        self.reached = math.nan
        self.started = self.clock()

    @property
    def seconds(self) -> float:
        return self.clock() - self.started

    def check(self, epoch: float, score: Callable[[], float]) -> bool:
        """Score the model, and return whether to stop."""
        seconds, value = self.seconds, score()
        print(f"  {self.side}: {value:.4f} after {seconds:.0f} s and {epoch:.2f} epochs", flush=True)
        if value >= self.target and math.isnan(self.reached):
            self.reached = seconds
        self.started = self.clock() - seconds
        return value >= self.target and not self.to_the_end


def ours(kind: Any, given: argparse.Namespace, out: str) -> float:
    job = kind(given.data)
    rows = job.rows[:: given.thin] if given.thin > 1 else job.train_file
    watch = Stopwatch("trainkit", given.target or job.target, given)

    class Checks(trainkit.Callback):
        def before_update(self, training: Any) -> None:
            epoch = training.step / training.steps_per_epoch
            due = training.step % math.ceil(training.steps_per_epoch / job.checks) == 0
            if due and watch.check(epoch, lambda: training.evaluate(training.task.rows(job.file))[job.metric]):
                training.stop()

    settings = {"precision": "fp32", "int16": False, "progress": False} | given.settings
    run = getattr(trainkit, job.call)(job.name, rows, callbacks=[Checks()], out=out, **settings)
    if run.status == "finished":
        watch.check(run.config.epochs or math.nan, lambda: run.evaluate(job.file)[job.metric])
        if job.call == "classify":
            table = run.predict([row["text"] for row in job.test])
            right = table.label == [row["category"] for row in job.test]
            gaps = (table.confidence - right).groupby(np.ceil(table.confidence * 15)).sum()
            print(f"  expected calibration error, in 15 bins: {gaps.abs().sum() / len(table):.3f}", flush=True)
    return watch.reached


def trainer(kind: Any, given: argparse.Namespace, out: str) -> float:
    watch = Stopwatch("Trainer", given.target or kind.target, given)
    job = kind(given.data)
    rows = list(map(job.tokenised, job.rows[:: given.thin]))
    every = math.ceil(len(rows) / job.batch_size / job.checks)

    class Checks(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
            if state.global_step % every == 0 or state.global_step == state.max_steps:
                with torch.no_grad():
                    control.should_training_stop |= watch.check(state.epoch, lambda: job.score(model.eval()))
                model.train()

    settings = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=job.batch_size,
        learning_rate=given.lr or job.lr,
        num_train_epochs=given.epochs or job.epochs,
        warmup_steps=0.1,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    transformers.Trainer(job.load(dropout=True), settings, job.collator, rows, callbacks=[Checks()]).train()
    return watch.reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=["trainkit", "trainer"], default=["trainkit", "trainer"])
    parser.add_argument("--target", type=float, help="the test score to reach, in place of the job's")
    parser.add_argument("--lr", type=float, help="Trainer's rate, in place of the job's")
    parser.add_argument("--epochs", type=float, help="Trainer's epochs, in place of the job's")
    parser.add_argument("--settings", type=ast.literal_eval, default={}, help="for trainkit, as a dict")
    parser.add_argument("--thin", type=int, default=1, help="train on one row in so many")
    parser.add_argument("--to-the-end", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU seconds, on a busy machine")
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in given.jobs:
        print(f"{name}, to {given.target or JOBS[name].target}", flush=True)
        seconds = {}
        for side in given.sides:
            with tempfile.TemporaryDirectory() as out:
                seconds[side] = (ours if side == "trainkit" else trainer)(JOBS[name], given, out)
        if len(seconds) == 2:
            print(f"  {seconds['trainer'] / seconds['trainkit']:.2f} times sooner")


if __name__ == "__main__":
    main()
