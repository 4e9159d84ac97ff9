"""The regret of the defaults: python benchmarks/defaults.py DATA [--jobs ...] [--seeds ...] [--only grid|defaults].

A job's regret is the test score of the best point of a small grid over rate and length, less that of the defaults,
which is the mean over their seeds.
DATA is the folder described in benchmarks/README.md. Each result goes into defaults.json as soon as it is known, and
is not computed again: after a change of the rules, pass --again to repeat the runs with the defaults.

A point of the grid trains on all the rows, and is judged by its last weights. The defaults hold some rows out.
The jobs that are marked `aside` run only by name, and are not to be looked at while the rules are being changed.
"""

import argparse
import csv
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from trainkit import Run, classify, dpo, finetune, read_data, tag

RESULTS = Path(__file__).with_suffix(".json")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Job:
    """A training call with its rows, the grid to compare its defaults with, and how it is scored."""

    call: Callable[..., Run]
    model: str
    train: Any
    test: Any
    metric: str  # between 0 and 1, and higher is better
    rates: tuple[float, ...]
    epochs: tuple[int, ...]
    arguments: dict[str, Any] = field(default_factory=dict)
    grid_valid: float = 0  # the share that a point of the grid holds out
    aside: bool = False

    def run(self, **settings: Any) -> Run:
        """Train, by default with the defaults."""
        return self.call(self.model, self.train, **{"progress": False} | self.arguments | settings)

    def score(self, run: Run) -> float:
        """The run's score on the test rows."""
        if self.metric not in ("exact_match", "rougeL"):
            return run.evaluate(self.test)[self.metric]
        table = run.predict(self.test, max_new_tokens=32, progress=False)
        if self.metric == "exact_match":
            return float((table.answer.str.strip() == table.reference.str.strip()).mean())
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"])
        references = [each if isinstance(each, list) else [each] for each in table.reference]
        scores = [scorer.score_multi(*pair)["rougeL"].fmeasure for pair in zip(references, table.answer)]
        return sum(scores) / len(scores)


# Banking77

CONFUSED = [
    "card_arrival", "card_delivery_estimate", "card_not_working", "declined_card_payment", "pending_card_payment",
    "reverted_card_payment?", "pending_transfer", "failed_transfer", "declined_transfer",
    "transfer_not_received_by_recipient", "balance_not_updated_after_bank_transfer", "transfer_timing",
    "top_up_failed", "top_up_reverted", "pending_top_up",
]  # fmt: skip
TEAMS = {
    "card_arrival": "cards",
    "card_not_working": "cards",
    "pending_transfer": "transfers",
    "failed_transfer": "transfers",
    "top_up_failed": "account",
    "pending_top_up": "account",
}


def requests(data: Path, part: str, intents: Any, each: int) -> pd.DataFrame:
    """So many rows of each of some intents."""
    rows = pd.read_csv(data / f"banking77/{part}.csv")
    rows = rows[rows.category.isin(list(intents))].assign(text=lambda rows: rows.text.str.strip())
    return rows.groupby("category").sample(each, random_state=0).reset_index(drop=True)


def few_intents(data: Path) -> Job:
    """10 rows for each of 15 intents that are easily confused."""
    train = requests(data, "train", CONFUSED, 100).groupby("category").head(10)
    return Job(classify, MINILM, train, requests(data, "test", CONFUSED, 40), "accuracy", (5e-5, 3e-4), (4, 12))


def intents(data: Path) -> Job:
    """100 rows for each of them."""
    train, test = requests(data, "train", CONFUSED, 100), requests(data, "test", CONFUSED, 40)
    return Job(classify, MINILM, train, test, "accuracy", (5e-5, 2e-4), (2, 5))


def banking77(data: Path) -> Job:
    """All 10,003 rows."""
    train, test = data / "banking77/train.csv", data / "banking77/test.csv"
    return Job(classify, MINILM, train, test, "accuracy", (1e-4, 3e-4), (1, 3), aside=True)


def ticket_rows(data: Path, part: str, each: int) -> list[dict[str, str]]:
    """Requests, each with its intent and its team as JSON."""
    rows = requests(data, part, TEAMS, each).sample(frac=1, random_state=0)
    answers = [json.dumps({"team": TEAMS[intent], "intent": intent}) for intent in rows.category]
    return [{"prompt": text, "completion": answer} for text, answer in zip(rows.text, answers)]


def as_chat(row: dict[str, str]) -> dict[str, Any]:
    turns = {"user": row["prompt"], "assistant": row["completion"]}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def tickets(data: Path) -> Job:
    """180 tickets to a JSON answer, with LoRA."""
    train, test = (list(map(as_chat, ticket_rows(data, *part))) for part in [("train", 30), ("test", 20)])
    return Job(finetune, SMOLLM, train, test, "exact_match", (4e-4, 1e-3), (2, 4), {"lora": 16})


def tickets_full(data: Path) -> Job:
    """102 of them, with all the weights of a model that knows no chats."""
    train, test = ticket_rows(data, "train", 17), ticket_rows(data, "test", 20)
    return Job(finetune, "distilbert/distilgpt2", train, test, "exact_match", (1e-4, 3e-4), (3, 6))


# GoEmotions

GLAD = [
    "admiration", "amusement", "approval", "caring", "desire", "excitement", "gratitude", "joy", "love", "optimism",
    "pride", "relief",
]  # fmt: skip
UNSURE = ["confusion", "curiosity", "neutral", "realization", "surprise"]


def comments(data: Path, part: str, count: int) -> list[dict[str, Any]]:
    """The first comments of a file, with the names of their emotions."""
    names = (data / "goemotions/labels.txt").read_text().split()
    with (data / f"goemotions/{part}.tsv").open(encoding="utf-8") as file:
        lines = list(itertools.islice(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE), count))
    return [{"text": text, "labels": [names[int(n)] for n in numbers.split(",")]} for text, numbers, _ in lines]


def emotions(data: Path) -> Job:
    """300 comments with several labels each. The thresholds need validation rows, in the grid too."""
    train = comments(data, "train", 300)
    known = {label for row in train for label in row["labels"]}
    test = [row for row in comments(data, "test", 600) if known.issuperset(row["labels"])]
    return Job(classify, MINILM, train, test, "micro_f1", (1e-4, 3e-4), (3, 8), grid_valid=0.1)


def mood(data: Path) -> Job:
    """A regression on 200 comments: the mean of 1 for each glad emotion, 0 for each unsure one and -1 for the rest."""

    def rated(row: dict[str, Any]) -> dict[str, Any]:
        values = [1 if label in GLAD else 0 if label in UNSURE else -1 for label in row["labels"]]
        return {"text": row["text"], "label": sum(values) / len(values)}

    train, test = (list(map(rated, comments(data, *part))) for part in [("train", 200), ("test", 600)])
    return Job(classify, MINILM, train, test, "correlation", (5e-5, 2e-4), (4, 10), {"regression": True})


# The others


def entities(data: Path) -> Job:
    """240 sentences of WNUT 17."""
    train, test = (read_data(data / "wnut17" / name) for name in ("wnut17train.conll", "emerging.dev.conll"))
    return Job(tag, MINILM, train.shuffle(0).select(range(240)), test, "f1", (1e-4, 3e-4), (4, 10))


def summaries(data: Path) -> Job:
    """100 abstracts, cut to 96 tokens, to one sentence."""
    train, test = (read_data(data / f"scitldr/{part}.jsonl").select(range(100)) for part in ("train", "dev"))
    arguments = {"text": ("source", "target"), "prefix": "summarize: ", "max_length": 96}
    return Job(finetune, "google-t5/t5-small", train, test, "rougeL", (1e-4, 5e-4), (2, 5), arguments, aside=True)


def politeness(data: Path) -> Job:
    """100 pairs of a polite and a blunt answer, with LoRA."""
    rows = json.loads((data / "polite_preferences/instruction-data-with-preference.json").read_text())
    pairs = [
        {
            "prompt": f"{row['instruction']}\n{row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in rows
        if row["chosen"] != row["rejected"]
    ]
    grid = (5e-5, 3e-4), (1, 2)
    return Job(dpo, "distilbert/distilgpt2", pairs[:100], pairs[-100:], "accuracy", *grid, {"lora": 16}, aside=True)


JOBS = {
    job.__name__: job
    for job in (few_intents, intents, banking77, emotions, mood, entities, tickets, tickets_full, summaries, politeness)
}


def stored() -> dict[str, dict[str, dict[str, float]]]:
    """The results so far, by job and then by point."""
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def points(job: Job) -> dict[str, dict[str, Any]]:
    """The settings of each point of a job's grid, by its name."""
    return {
        f"lr={lr:g}, epochs={epochs}": {"lr": lr, "epochs": epochs, "valid": job.grid_valid}
        for epochs, lr in itertools.product(job.epochs, job.rates)
    }


def measure(name: str, job: Job, point: str, settings: dict[str, Any], out: Path) -> None:
    """Train and score one point, and store the result."""
    shutil.rmtree(out, ignore_errors=True)
    started = time.process_time()
    run = job.run(out=out, **settings)
    if run.status != "finished":
        raise SystemExit(f"{name}, {point}: {run.status}, so nothing is stored.")
    updates = len(run.history) + sum(event["updates"] for event in run.events if event["kind"] == "final pass")
    result = {"score": round(job.score(run), 4), "updates": updates, "lr": run.config.lr}
    results = stored()
    results.setdefault(name, {})[point] = result
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    print(f"{name}, {point}: {result}, in {time.process_time() - started:.0f} CPU seconds", flush=True)


def table() -> pd.DataFrame:
    """A row for each job that has its defaults and some of its grid. Scores are in points."""
    rows = {}
    for name, results in stored().items():
        runs = [results.pop(point) for point in list(results) if point.startswith("defaults")]
        if runs and results:
            ours = pd.DataFrame(runs).mean()
            point = max(results, key=lambda point: (results[point]["score"], -results[point]["updates"]))
            best = results[point]
            rows[name] = {
                "points": len(results),
                "best point": point,
                "its score": 100 * best["score"],
                "defaults": 100 * ours["score"],
                "by seed": ", ".join(f"{100 * run['score']:.1f}" for run in runs),
                "regret": 100 * (best["score"] - ours["score"]),
                "times its updates": ours["updates"] / best["updates"],
            }
    return pd.DataFrame.from_dict(rows, orient="index").round(1)


def main() -> None:
    """Measure what is missing, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, help="by default, all but those that are kept aside")
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="of the runs with the defaults")
    parser.add_argument("--only", choices=["grid", "defaults"])
    parser.add_argument("--again", action="store_true", help="repeat the runs with the defaults")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the runs with the defaults")
    given = parser.parse_args()
    for name in JOBS if given.jobs is None else given.jobs:
        job = JOBS[name](given.data)
        if job.aside and given.jobs is None:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            for point, settings in points(job).items():
                if given.only != "defaults" and point not in stored().get(name, {}):
                    measure(name, job, point, settings, Path(scratch, "run"))
            for seed in given.seeds:
                point = f"defaults, seed {seed}"
                if given.only != "grid" and (given.again or point not in stored().get(name, {})):
                    measure(name, job, point, {"seed": seed}, (given.out or Path(scratch)) / name / str(seed))
    print(table().to_string())


if __name__ == "__main__":
    main()
