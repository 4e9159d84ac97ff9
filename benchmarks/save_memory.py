"""Each rank's peak memory during a save: python benchmarks/save_memory.py [--against CHECKOUT] [--width N].

Two processes train a sharded model with AdamW on the CPU. With --against, the trainkit in that folder is measured too.
Sizes are resident sizes, on Linux. The run has fast=False, as it would otherwise keep freed memory for a save to use.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def resident(field: str) -> int:
    """A size from this process's status, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) // 1024


class Watch:
    """Measures from the end of the second update to the start of the third. The save lies between them."""

    def __init__(self, folder: str) -> None:
        self.folder, self.before = folder, 0

    def after_update(self, training: Any, record: dict) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
        self.before = resident("VmRSS")

    def before_update(self, training: Any) -> None:
        if training.step == 2:
            peak, rank = resident("VmHWM"), training.ranks.rank
            text = f"  rank {rank}: {self.before} MiB before, {peak} MiB at the peak, {peak - self.before} MiB more"
            Path(self.folder, f"rank-{rank}").write_text(text)


def measure(width: int) -> None:
    import torch

    import trainkit

    model = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(16)])
    size = 3 * sum(weight.nbytes for weight in model.parameters()) // 2**20
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {"steps": 3, "save_every": 2, "keep": 0, "processes": 2, "shard": True}
        settings |= {"device": "cpu", "precision": "fp32", "progress": False, "fast": False, "out": f"{folder}/run"}
        trainkit.fit(model, (torch.randn(8, width), torch.randn(8, width)), callbacks=[Watch(folder)], **settings)
        print(f"{Path(trainkit.__file__).parent}: a state of {size} MiB")
        print(*[path.read_text() for path in sorted(Path(folder).glob("rank-*"))], sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        measure(arguments.width)
    for root in [] if arguments.here else filter(None, [arguments.against, Path(__file__).parent.parent]):
        # Freed memory goes straight back to the system, or a save could hide in what an update left behind.
        environment = os.environ | {"PYTHONPATH": str(root.absolute()), "MALLOC_MMAP_THRESHOLD_": "131072"}
        command = [sys.executable, os.path.abspath(__file__), "--here", f"--width={arguments.width}"]
        subprocess.run(command, env=environment, cwd=root, check=True)
