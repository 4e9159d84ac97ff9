"""The gain of workers= where loading is as slow as an update: python benchmarks/workers.py [--steps N] [--repeats N].

Training gets one thread. Loading either waits, as for a disk, or computes, as when decoding images, which needs a
second idle core. The peer is a plain torch loop over a DataLoader. Times are those of the whole call.
"""

import argparse
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainkit

ROWS, WIDTH = 64, 1024


class Slow:
    """Rows that take `seconds` a batch to load."""

    def __init__(self, steps: int, seconds: float, computes: bool) -> None:
        self.x, self.seconds, self.computes = torch.randn(steps * ROWS, WIDTH), seconds / ROWS, computes

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        end = time.process_time() + self.seconds * self.computes
        while time.process_time() < end:
            pass
        time.sleep(self.seconds * (not self.computes))
        return self.x[index], index % 10


def model() -> nn.Module:
    return nn.Sequential(
        *[layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())], nn.Linear(WIDTH, 10)
    )


def ours(data: Slow, workers: int) -> float:
    """Train, and return the seconds that an update took."""
    settings = {"batch_size": ROWS, "threads": 1, "device": "cpu", "precision": "fp32", "progress": False}
    with tempfile.TemporaryDirectory() as out:
        last = trainkit.fit(model(), data, workers=workers, out=out, **settings).history[-1]  # type: ignore[call-overload]
    return last["seconds"] / last["step"]


def plain(data: Slow, workers: int) -> None:
    network = model()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for x, y in DataLoader(data, ROWS, shuffle=True, num_workers=workers):  # type: ignore[arg-type,var-annotated]
        nn.functional.cross_entropy(network(x), y).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    update = min(ours(Slow(min(arguments.steps, 20), 0, False), 0) for _ in range(2))
    print(f"An update takes {update * 1000:.0f} ms, and so does loading its batch.")
    for kind in ("waits", "computes"):
        data, times = Slow(arguments.steps, update, kind == "computes"), {}  # type: ignore[var-annotated]
        for _ in range(arguments.repeats):
            for name, train in {"trainkit": ours, "torch": plain}.items():
                for workers in (0, 2):
                    start = time.perf_counter()
                    train(data, workers)
                    times.setdefault((name, workers), []).append(time.perf_counter() - start)
        for name in ("trainkit", "torch"):
            none, two = (statistics.median(times[name, workers]) for workers in (0, 2))
            print(f"Loading {kind}, {name}: {none:.1f} s without workers, {two:.1f} s with two: {none / two:.2f}x")


if __name__ == "__main__":
    main()
