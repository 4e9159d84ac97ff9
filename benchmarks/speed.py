"""trainkit beside its peers: python benchmarks/speed.py DATA [--jobs ...] [--peers ...] [--steps N] [--repeats N].

DATA is a folder with the files listed in docs/benchmarks.md. Each training is a process of its own, and the contenders
take turns. Run it with nothing else running.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from contenders import BEST, CONTENDERS
from transformers.trainer_pt_utils import get_length_grouped_indices

from trainkit import read_data
from trainkit.columns import labelled_rows, language_rows
from trainkit.hardware import matmul_speed
from trainkit.models import load_tokenizer, skeleton
from trainkit.prompts import Format

JOBS: dict[str, dict[str, Any]] = {
    "distilgpt2": {"model": "distilbert/distilgpt2", "batch_size": 8, "steps": 8, "lr": 1e-4, "labels": 0},
    "smollm2": {"model": "HuggingFaceTB/SmolLM2-135M", "batch_size": 8, "steps": 6, "lr": 1e-4, "labels": 0},
    "banking77": {
        "model": "distilbert/distilbert-base-uncased",
        "batch_size": 32,
        "steps": 20,
        "lr": 1e-4,
        "labels": 77,
    },
    "nanogpt": {"batch_size": 12, "steps": 300, "lr": 1e-3},
    "mlp": {"batch_size": 32, "steps": 12000, "lr": 1e-3},
}


def tokenised(job: dict[str, Any], data: Path) -> tuple[list[dict], list[dict]]:
    """The job's rows, as a user gives them to trainkit and as a peer takes them."""
    tokenizer = load_tokenizer(job["model"])
    if job["labels"]:
        rows = list(labelled_rows(read_data(data / "banking77/train.csv")).remove_columns("row"))
        labels = sorted({row["label"] for row in rows})
        return rows, [{"input_ids": tokenizer(r["text"]).input_ids, "labels": labels.index(r["label"])} for r in rows]
    format, rows, tokens = Format(tokenizer, "chat"), [], []
    for row in language_rows(read_data(data / "gpteacher_codegen")):
        ids, targets = (part[:256].tolist() for part in format.encode(row))
        if any(targets):
            rows.append(row)
            tokens.append({"input_ids": ids, "labels": [id if target else -100 for id, target in zip(ids, targets)]})
    return rows, tokens


def prepare(job: dict[str, Any], data: Path) -> dict[str, Any]:
    """Choose the rows, and count the real tokens and the useful FLOPs in them."""
    size, steps, generator = job["batch_size"], job["steps"], random.Random(0)
    if job["name"] == "mlp":
        return job | {"count": size * steps, "flops": 6 * size * steps * 24 * 64}
    if job["name"] == "nanogpt":
        count, text = size * steps * 64, (data / "tinyshakespeare/input.txt").read_text()
        held = 65 * 500
        return job | {"text": text[:-held], "valid": text[-held:], "count": count, "flops": 6 * count * 794_752}
    rows, tokens = tokenised(job, data)
    # Length grouping needs a whole epoch to work well. So the rows are an even sample of the batches that it makes
    # of one; peers that group get those batches, and the others get the same rows shuffled.
    lengths = [len(row["input_ids"]) for row in tokens]
    order = get_length_grouped_indices(lengths, size, generator=torch.Generator().manual_seed(0))
    groups = sorted(
        (order[start : start + size] for start in range(0, len(order) - size, size)),
        key=lambda g: sum(lengths[i] for i in g),
    )
    chosen = [groups[int((step + 0.5) * len(groups) / steps)] for step in range(steps)]
    grouped = [index for group in generator.sample(chosen, steps) for index in group]
    shuffled, rest = generator.sample(grouped, len(grouped)), sorted(set(order) - set(grouped))
    shapes = skeleton(job["model"])
    body = sum(m.weight.numel() for m in shapes.modules() if type(m).__name__ in ("Linear", "Conv1D"))
    targets = 0 if job["labels"] else sum(label != -100 for index in grouped for label in tokens[index]["labels"])
    count = sum(lengths[index] for index in grouped)
    flops = 6 * (count * body + targets * shapes.get_input_embeddings().weight.numel())
    given = [rows[index] for index in shuffled + rest * bool(job["labels"])]
    valid = [tokens[index] for index in generator.sample(rest, 64 if job["labels"] else 12)]
    return job | {
        "rows": given,
        "tokens": tokens,
        "grouped": grouped,
        "shuffled": shuffled,
        "valid": valid,
        "count": count,
        "flops": flops,
    }


def race(job: dict[str, Any], peers: list[str], repeats: int) -> pd.DataFrame:
    """A row per contender, with the medians of its turns."""
    allowed = ["plain"] if "model" not in job else [peer for peer in peers if peer != "trl" or not job["labels"]]
    results, peak = [], 0.0
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "job.json")
        path.write_text(json.dumps(job))
        for repeat in range(repeats):
            peak = max(peak, matmul_speed(BEST.name, BEST.precision, seconds=1.5))
            for name in ["trainkit", *allowed]:
                command = [
                    sys.executable,
                    Path(__file__).with_name("contenders.py"),
                    name,
                    path,
                    "no" if repeat else "validate",
                ]
                if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                    sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
                results.append({"contender": name, "loss": None} | json.loads(path.with_suffix(".result").read_text()))
    turns = pd.DataFrame(results).astype({"loss": float}).groupby("contender", sort=False)
    seconds = turns.seconds.median()
    table = {
        "rows/s" if job["name"] == "mlp" else "real tokens/s": job["count"] / seconds,
        "spread %": 100 * (turns.seconds.max() - turns.seconds.min()) / seconds,
        "trainkit is faster by": seconds / seconds["trainkit"],
        "peak GiB": turns.memory.median() / 2**30,
        "validation loss": turns.loss.first(),
        f"% of {peak:.0f} GFLOP/s": 100 * job["flops"] / seconds / (peak * 1e9),
    }
    return pd.DataFrame(table)


def chart(tables: dict[str, pd.DataFrame], path: Path) -> None:
    """A panel of bars for each job."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.3 * sum(len(table) + 2.5 for table in tables.values())), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=list(map(len, tables.values())))[:, 0]
    for axes, (name, table) in zip(panels, tables.items()):
        bars = axes.barh(table.index, table.iloc[:, 0], color=["#0072B2"] + ["#BBBBBB"] * (len(table) - 1))
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(f"{name}: {table.columns[0]}", loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.12, yinverted=True)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    # Where bf16 is only emulated, a single step of Trainer(bf16=True) takes minutes, so it runs only on request.
    usual = [name for name in CONTENDERS if name != "trainkit" and (name != "trainer-bf16" or "bf16" in BEST.native)]
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--steps", type=int, help="updates in each training of a pretrained model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of dropout and new weights; the rows stay the same")
    parser.add_argument("--no-dropout", action="store_true", help="to compare validation losses without its noise")
    parser.add_argument("--chart", type=Path, help="a PNG to write")
    arguments, tables = parser.parse_args(), {}
    print(f"{BEST.label}, {BEST.precision}, {torch.get_num_threads()} threads")
    for name in arguments.jobs:
        job = JOBS[name] | {"name": name, "seed": arguments.seed, "dropout": not arguments.no_dropout}
        if arguments.steps and "model" in job:
            job["steps"] = arguments.steps
        tables[name] = race(prepare(job, arguments.data), arguments.peers, arguments.repeats)
        print(f"\n{name}, {job['steps']} updates\n{tables[name].round(3).to_string()}", flush=True)
    if arguments.chart:
        chart(tables, arguments.chart)
