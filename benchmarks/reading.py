"""Time and peak memory of `read_data` on generated files, beside `datasets.load_dataset`.

    python benchmarks/reading.py [--sizes 100 1000] [--peer-sizes 100]

Each reading runs once, in a fresh process with an empty cache. Files and caches are temporary and need about three
times the largest size in free disk space. Linux only: memory is read from /proc.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["the", "of", "card", "payment", "café", "was", "not", "accepted,", "why?", '"today"', "and", "transfer", "so"]


def generate(path: Path, megabytes: int) -> int:
    """Write rows of about 500 characters, with commas, quotes and line breaks, and return their number."""
    generator, rows = random.Random(0), 0
    texts = ["\n".join(" ".join(generator.choices(WORDS, k=44)) for _ in range(2)) for _ in range(1000)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        if path.suffix == ".csv":
            writer.writerow(["text", "label"])
        while file.tell() < megabytes * 10**6:
            for text in texts:
                rows += 1
                row = {"text": f"{rows} {text}", "label": f"class {rows % 7}"}
                if path.suffix == ".csv":
                    writer.writerow(row.values())
                else:
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return rows


def peak_megabytes() -> float:
    """This process's largest resident size so far."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 10**6


def measure(reader: str, path: str) -> None:
    """Read one file and print the figures as JSON."""
    import datasets

    from trainkit.data.reading import read_data

    datasets.disable_progress_bars()
    before, start, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    if reader == "read_data":
        rows = len(read_data(path, sample_by="document"))
    else:
        rows = len(datasets.load_dataset("csv" if path.endswith(".csv") else "json", data_files=path, split="train"))
    print(json.dumps([rows, time.perf_counter() - start, time.process_time() - cpu, before, peak_megabytes()]))


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000], help="in MB")
    parser.add_argument("--peer-sizes", type=int, nargs="*", default=[100], help="sizes to give load_dataset too")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    print("| File | MB | Reader | Rows | Wall s | CPU s | MB after imports | Peak MB |\n" + "|---" * 8 + "|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            for suffix in (".csv", ".jsonl", ".txt"):
                path = Path(folder, "data" + suffix)
                if suffix == ".txt":
                    path.with_suffix(".jsonl").rename(path)
                else:
                    expected = generate(path, size)
                for reader in ["read_data"] + ["load_dataset"] * (size in arguments.peer_sizes and suffix != ".txt"):
                    with tempfile.TemporaryDirectory() as cache:
                        environment = os.environ | {"HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
                        command = [sys.executable, __file__, "--measure", reader, str(path)]
                        rows, wall, cpu, before, peak = json.loads(subprocess.check_output(command, env=environment))
                    assert suffix == ".txt" or rows == expected
                    cells = f"{rows:,} | {wall:.1f} | {cpu:.1f} | {before:.0f} | {peak:.0f}"
                    print(f"| {suffix} | {size:,} | `{reader}` | {cells} |", flush=True)
                if suffix == ".csv":
                    path.unlink()


if __name__ == "__main__":
    main()
