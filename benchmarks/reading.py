"""How long a large file keeps a user waiting, beside `datasets.load_dataset`, a batched `map` and `Trainer`.

    python benchmarks/reading.py [--megabytes 100] [--rows 200000] [--repeats 1] [--only reading update]

"reading" times `read_data` on generated CSV and JSON Lines, and gives the peak memory. "update" times `finetune` and
`classify` from the call to the end of the first update, with a real tokenizer and a tiny model; "again" is a second run
on the same file. Each figure is from a fresh process, after its imports, and the two sides take turns. Files and caches
are temporary. Linux only: memory is read from /proc.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

TOKENIZERS = {"finetune": "HuggingFaceTB/SmolLM2-135M-Instruct", "classify": "distilbert/distilbert-base-uncased"}


def sentences(words: int) -> Iterator[str]:
    """Endless different texts, with the words of Python's language reference at their real frequencies."""
    from pydoc_data.topics import topics

    generator, vocabulary = random.Random(0), [*" ".join(topics.values()).split(), *["café,", '"today"\n'] * 100]
    while True:
        yield " ".join(generator.choices(vocabulary, k=generator.randint(words // 2, words * 3 // 2)))


def write(path: Path, rows: Iterable[dict]) -> None:
    """Save rows as CSV or JSON Lines."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if path.suffix == ".jsonl":
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
            else:
                writer.writerows([row.values()] if number else [row, row.values()])


def labelled(count: int, words: int) -> Iterator[dict]:
    """Rows for a classifier."""
    return ({"text": text, "label": f"class {number % 7}"} for number, text in zip(range(count), sentences(words)))


def loaded(path: str) -> Any:
    """A file as `datasets` reads it."""
    import datasets

    return datasets.load_dataset("csv" if path.endswith(".csv") else "json", data_files=path, split="train")


def reading(side: str, path: str) -> Callable[[], float]:
    """A function that reads the file, and returns the time at which it was done."""
    from trainkit.data import read_data

    def read() -> float:
        assert len((loaded if side == "peer" else read_data)(path))
        return time.perf_counter()

    return read


def first_update(side: str, path: str, recipe: str) -> Callable[[], float]:
    """A function that trains for one update, and returns the time at which that was done."""
    import transformers

    from trainkit import classify, finetune

    tokenizer, ends = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[recipe]), []
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if recipe == "finetune":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **size))
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    else:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=7, **size))
        collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer, out = transformers.Trainer, tempfile.mkdtemp(dir=Path(path).parent)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            ends.append(time.perf_counter())

    def peer() -> float:
        rows = loaded(path)
        rows = rows.map(encode, batched=True, remove_columns=rows.column_names, fn_kwargs={"tokenizer": tokenizer})
        settings = transformers.TrainingArguments(out, max_steps=1, save_strategy="no", disable_tqdm=True, use_cpu=True)
        trainer(model, settings, collator, rows, callbacks=[Clock()]).train()
        return ends[0]

    def ours() -> float:
        settings = {"steps": 1, "batch_size": 8, "precision": "fp32", "device": "cpu", "progress": False, "out": out}
        clock = [lambda training, record: ends.append(time.perf_counter())]
        (finetune if recipe == "finetune" else classify)(
            model, path, 0, tokenizer=tokenizer, callbacks=clock, **settings
        )
        return ends[0]

    return peer if side == "peer" else ours


def encode(batch: dict, tokenizer: Any) -> dict:
    """The peer's `map`. For chats it finds no targets, and so does less than trainkit."""
    if "label" in batch:
        return {**tokenizer(batch["text"], truncation=True), "labels": [int(label[-1]) for label in batch["label"]]}
    pairs = zip(batch["instruction"], batch["output"])
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
    return tokenizer(tokenizer.apply_chat_template(chats, tokenize=False), add_special_tokens=False)


def measure(job: str, side: str, path: str) -> None:
    """Do one job in this process, and print its seconds and the peak memory as JSON."""
    import datasets

    datasets.disable_progress_bars()
    work = reading(side, path) if job == "read" else first_update(side, path, job)
    start = time.perf_counter()
    seconds = work() - start
    print(json.dumps([seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000]))


def compare(job: str, path: Path, repeats: int) -> None:
    """Print one row of the table. Each side starts with an empty cache, but "again" has that of the run before."""
    found: dict[str, list] = {}
    for _ in range(repeats):
        for sides in (["peer"], ["trainkit"] + ["again"] * (job != "read")):
            with tempfile.TemporaryDirectory() as cache:
                for side in sides:
                    command = [sys.executable, __file__, "--measure", job, side, str(path)]
                    output = subprocess.check_output(command, env=os.environ | {"HF_DATASETS_CACHE": cache})
                    found.setdefault(side, []).append(json.loads(output.splitlines()[-1]))
    seconds, peak = ({side: statistics.median(run[n] for run in runs) for side, runs in found.items()} for n in (0, 1))
    again = f"{seconds['again']:.2f}" if "again" in seconds else ""
    times = f"{seconds['trainkit']:.2f} | {again} | {seconds['peer']:.2f} | {seconds['trainkit'] / seconds['peer']:.2f}"
    memory = f"{peak['trainkit']:.0f} | {peak['peer']:.0f}"
    print(f"| {job} | {path.suffix}, {path.stat().st_size / 10**6:.0f} MB | {times} | {memory} |", flush=True)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=100, help="roughly the size of the files that are only read")
    parser.add_argument("--rows", type=int, default=200_000, help="in the files that are trained on")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=["reading", "update"], default=["reading", "update"])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    print(
        "| Job | File | trainkit s | Again s | Peer s | Time / peer's | Peak MB | Peer's peak MB |\n" + "|---" * 8 + "|"
    )
    jobs = []
    if "reading" in arguments.only:
        jobs += [("read", name, labelled(int(arguments.megabytes * 2000), 72)) for name in ("a.csv", "a.jsonl")]
    if "update" in arguments.only:
        pairs = zip(range(arguments.rows), sentences(12), sentences(30))
        jobs += [("finetune", "a.jsonl", ({"instruction": asked, "output": said} for _, asked, said in pairs))]
        jobs += [("classify", "a.csv", labelled(arguments.rows, 20))]
    for job, name, rows in jobs:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name), rows)
            compare(job, path, arguments.repeats)


if __name__ == "__main__":
    main()
