"""Time one optimizer step on CPU for distilgpt2's 82M parameters: our kernel, bitsandbytes and fused AdamW.

    python benchmarks/optimizer_step.py [NAME ...] [--rounds 3] [--dtype bfloat16]

The three take turns in each round, so a busy moment slows them alike. Extra memory is the rise of the process's
resident peak during a step, once the state exists; it is measured on Linux only.
"""

import argparse
import ctypes
import math
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from trainkit.optim import OPTIMIZERS, make_optimizer, state_bytes

WIDTH = 768
MATRICES = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
LAYER = [*MATRICES, *[shape[1:] for shape in MATRICES], *[(WIDTH,)] * 4]
SHAPES = [(50257, WIDTH), (1024, WIDTH), *LAYER * 6, (WIDTH,), (WIDTH,)]


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def extra_megabytes(optimizer: torch.optim.Optimizer) -> float:
    """Take a step, and return how far it raised the resident memory."""
    if sys.platform != "linux":
        optimizer.step()
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)  # or the step's temporaries would hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = peak_megabytes()
    optimizer.step()
    return peak_megabytes() - before


def seconds(optimizer: torch.optim.Optimizer) -> float:
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[n for n, r in OPTIMIZERS.items() if r.bits == 8 and not r.paged])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()

    torch.manual_seed(0)
    weights = [torch.nn.Parameter((0.02 * torch.randn(shape)).to(getattr(torch, options.dtype))) for shape in SHAPES]
    for weight in weights:
        weight.grad = 1e-3 * torch.randn_like(weight)
    fused = make_optimizer(weights, "adamw")
    fused.step()
    print(f"{sum(map(torch.numel, weights)):,} {options.dtype} parameters, {torch.get_num_threads()} threads\n")
    print("| Name | Kernel, s | bitsandbytes, s | Speed-up | Fused AdamW, s | State, MB | Extra MB, kernel / bnb |")
    print("|---|---|---|---|---|---|---|")
    for name in options.names:
        pair = [make_optimizer(weights, name, backend=backend) for backend in ("numba", "bnb")]
        pair[0].step()
        pair[1].load_state_dict(pair[0].state_dict())
        extra = [extra_megabytes(optimizer) for optimizer in pair]
        rounds = [[seconds(optimizer) for optimizer in (*pair, fused)] for _ in range(options.rounds)]
        ours, theirs, full = map(statistics.median, zip(*rounds))
        print(
            f"| `{name}` | {ours:.3f} | {theirs:.2f} | {theirs / ours:.1f}× | {full:.3f} "
            f"| {state_bytes(weights, name) / 1e6:.0f} | {extra[0]:.0f} / {extra[1]:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
