"""False alarms and planted faults: python benchmarks/verdict.py DATA [--jobs ...] [--seeds ...] [--faults ...].

A healthy run is a job of defaults.py with the defaults. It ends with a verdict on the few rows that it held out, and
gets another on its test rows. A fault is planted in a small job, and has to give a finding of its kind. Each result
goes into verdict.json as soon as it is known, and is not computed again unless --again is given. --runs names a
folder of runs that `defaults.py --out` has kept.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from defaults import CONFUSED, JOBS, Job, requests

from trainkit import Run, open_run
from trainkit.runs.verdict import kept_verdict

RESULTS = Path(__file__).with_suffix(".json")


def kinds(verdict: Any) -> list[str]:
    print(verdict, flush=True)
    return [finding["kind"] for finding in verdict.findings]


def spoiled(rows: pd.DataFrame, share: float, seed: int) -> pd.DataFrame:
    """The rows, with another label on this share of them."""
    random, rows = np.random.default_rng(seed), rows.copy()
    wrong = rows.sample(frac=share, random_state=seed).index
    rows.loc[wrong, "category"] = [random.choice([i for i in CONFUSED if i != own]) for own in rows.category[wrong]]
    return rows


def faults(data: Path, seed: int) -> dict[str, tuple[set[str], Callable[..., Run]]]:
    """By name, the kinds that a fault has to give, and the call that trains with it."""
    rows, valid = requests(data, "train", CONFUSED, 20), requests(data, "test", CONFUSED, 8)
    intents = replace(JOBS["few_intents"](data), train=rows, arguments={"valid": valid, "steps": 20})
    answers = JOBS["tickets_full"](data)
    answers = replace(answers, arguments={"valid": answers.test[:30], "show_answers": 0})
    twice = spoiled(rows.sample(15, random_state=seed), 1, seed)
    messy = pd.concat([spoiled(rows, 0.08, seed), twice, valid[::5].assign(text=valid.text.str.upper())])
    shuffled = rows.assign(category=np.random.default_rng(seed).permutation(rows.category))

    def call(job: Job, train: Any = None, **settings: Any) -> Callable[..., Run]:
        job = job if train is None else replace(job, train=train)
        return lambda **more: job.run(**settings, **more, seed=seed)

    return {
        "messy": ({"wrong_labels", "conflict", "leak"}, call(intents, messy)),
        "shuffled labels": ({"no_gain"}, call(intents, shuffled)),
        "rate too low": ({"no_gain"}, call(intents, lr=1e-8)),
        "rate too high": ({"no_gain"}, call(intents, lr=1e-2)),
        "random head": ({"below_baseline"}, call(intents, fit_head=False, lr=5e-5)),
        "15 validation rows": ({"few_rows"}, call(intents, valid=15)),
        "cut short": ({"undertrained"}, call(answers, steps=12, lr=2e-5)),
        "long on few rows": ({"overfit"}, call(answers, answers.train[:8], steps=40, eval_every=5, lr=3e-4)),
        "no replay": ({"forgetting"}, call(JOBS["tickets"](data), steps=30)),
    }


def stored() -> dict[str, dict[str, Any]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {"healthy": {}, "planted": {}}


def keep(part: str, name: str, result: dict[str, Any], started: float) -> None:
    results = stored()
    results[part][name] = result
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    print(f"{name}: {result}, in {time.process_time() - started:.0f} CPU seconds\n", flush=True)


def main() -> None:
    """Measure what is missing, and print the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--faults", nargs="*", help="by default, all")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--again", action="store_true")
    given = parser.parse_args()
    for seed in given.seeds:
        for name in given.jobs:
            if given.again or f"{name}, seed {seed}" not in stored()["healthy"]:
                job, started = JOBS[name](given.data), time.process_time()
                kept = given.runs and given.runs / name / str(seed)
                with tempfile.TemporaryDirectory() as out:
                    run = open_run(kept) if kept and kept.exists() else job.run(seed=seed, out=out)
                    found = {
                        "held out": kinds(kept_verdict(run) or run.verdict()),
                        "test": kinds(run.verdict(job.test)),
                    }
                keep("healthy", f"{name}, seed {seed}", found, started)
        for name, (wanted, train) in faults(given.data, seed).items():
            asked = given.faults is None or name in given.faults
            if asked and (given.again or f"{name}, seed {seed}" not in stored()["planted"]):
                started = time.process_time()
                with tempfile.TemporaryDirectory() as out:
                    run = train(out=out)
                    found = {"wanted": sorted(wanted), "found": kinds(kept_verdict(run))}
                    if not wanted <= {*found["found"]}:  # the end of a run has no time for some baselines
                        found["found"] = kinds(run.verdict())
                keep("planted", f"{name}, seed {seed}", found, started)
    healthy, planted = stored()["healthy"].values(), stored()["planted"].values()
    for rows in ("test", "held out"):
        found = Counter(kind for run in healthy for kind in run[rows])
        silent = sum(not run[rows] for run in healthy)
        print(f"Healthy runs without a finding on their {rows} rows: {silent} of {len(healthy)}. Found: {dict(found)}")
    print(f"Planted faults found: {sum({*run['wanted']} <= {*run['found']} for run in planted)} of {len(planted)}")


if __name__ == "__main__":
    main()
