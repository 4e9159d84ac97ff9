"""How soon pretraining reaches a loss: python benchmarks/pretraining.py {clock,seeds,others} DATA.

clock:  `preset="fast"` beside nanoGPT's CPU recipe in a plain torch loop, in turns, both in fp32, and then
        with int16 products. Run nothing else.
seeds:  the preset's loss on Tiny Shakespeare, three times.
others: the preset beside the defaults on three times its tokens, for another corpus and for another size.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from contenders import Nano, next_character_loss

from trainkit import pretrain


def ours(corpus: Any, **settings: Any) -> str:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run = pretrain(corpus, 0.1, **settings, eval_every=10**6, out=out, progress=False)
        took, tokens = time.perf_counter() - started, sum(row["tokens"] for row in run.history)
        return (
            f"loss {run.evals[-1]['loss']:.3f} after {tokens:,} tokens, {run.model.num_parameters():,} weights; "
            f"{run.latest['seconds']:.1f} s of updates, {took:.1f} s in all"
        )


def plain(text: str) -> str:
    """2,000 updates of 12 rows, at a rate that warms up to 1e-3 and falls to 1e-4."""
    started, letters = time.perf_counter(), {letter: number for number, letter in enumerate(sorted(set(text)))}
    ids = torch.tensor([letters[letter] for letter in text])
    train, valid, model = ids[: len(ids) * 9 // 10], ids[len(ids) * 9 // 10 :], Nano()
    for name, weight in model.blocks.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.02 / math.sqrt(8) if "after" in name or "mlp.3" in name else 0.02)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, begun = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), time.perf_counter()
    for step in range(2000):
        for group in optimizer.param_groups:
            group["lr"] = min((step + 1) * 1e-5, 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * max(step - 100, 0) / 1900)))
        optimizer.zero_grad()
        next_character_loss(model, train[torch.randint(len(train) - 65, (12, 1)) + torch.arange(65)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    seconds = time.perf_counter() - begun
    with torch.no_grad():
        windows = valid.unfold(0, 65, 64)
        loss = sum(next_character_loss(model, some).item() * len(some) for some in windows.split(64)) / len(windows)
    took = time.perf_counter() - started
    return f"loss {loss:.3f} after {2000 * 12 * 64:,} tokens; {seconds:.1f} s of updates, {took:.1f} s in all"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["clock", "seeds", "others"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    plays = arguments.data / "tinyshakespeare/input.txt"
    for seed in range(arguments.repeats) if arguments.job != "others" else ():
        exact = {"precision": "fp32", "int16": False, "device": "cpu"} if arguments.job == "clock" else {}
        print(f"preset, seed {seed}:", ours(plays, preset="fast", seed=seed, **exact), flush=True)
        if exact:
            print(f"with int16, seed {seed}:", ours(plays, preset="fast", seed=seed, **exact | {"int16": True}))
            torch.manual_seed(seed)
            print(f"plain loop, seed {seed}:", plain(plays.read_text()), flush=True)
    others = {"Python's language reference": (None, {}), "2 layers of 256": (plays, {"layers": 2, "width": 256})}
    for name, (corpus, size) in others.items() if arguments.job == "others" else ():
        for preset in ("fast", None):
            print(f"{name}, preset={preset}:", ours(corpus, preset=preset, **size), flush=True)
