"""What the live plot costs: the time of a redraw with a million steps, and the training speed with and without it.

Usage: python benchmarks/live_plot.py [redraw] [overhead] [--seconds 20] [--repeats 3]
"""

import argparse
import inspect
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from jupyter_client.manager import start_new_kernel

from trainkit import Recorder
from trainkit.curves import Curves
from trainkit.plot import Chart


def redraw(root: str, steps: int = 1_000_000) -> None:
    """Time all that the widget does for a frame: read the new steps, sum up, check, thin, smooth, paint and encode."""
    random = np.random.default_rng(0)
    loss = 2 + 3 * np.exp(-np.arange(steps) / 1e5) + random.normal(0, 0.1, steps)
    spikes = np.linspace(1234, steps - 1234, 20).astype(int)
    loss[spikes] += 5
    with Recorder(Path(root, "long"), steps=steps + 1000) as recorder:
        for step, value in enumerate(loss, 1):
            recorder.log(value, lr=1e-3, grad_norm=value / 2, tokens=512)
            if step % (steps // 20) == 0:
                recorder.log_eval(2.1, accuracy=step / steps)
                recorder.folder.events.append({"step": step, "kind": "memory", "value": 2**31})
        started = time.perf_counter()
        curves, chart = Curves(recorder.run), Chart(headline=False)
        print(f"first read of {steps:,} steps: {time.perf_counter() - started:.1f} s")
        chart.draw(curves)
        chart.png()
        for name, rescale in (("redraw", False), ("redraw with new axes", True)):
            times, cpu = [], time.process_time()
            for frame in range(20):
                recorder.log(2.0, lr=1e-3, grad_norm=1.0, tokens=512)
                started = time.perf_counter()
                curves.refresh(), curves.facts(), curves.warnings()
                chart.draw(curves, log=rescale and frame % 2 == 0)
                chart.png()
                times.append(1000 * (time.perf_counter() - started))
            cpu = 1000 * (time.process_time() - cpu) / len(times)
            print(f"{name}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms, CPU {cpu:.0f} ms")
    print(f"spikes drawn: {np.isin(spikes + 1, chart.lines['raw'].get_xdata()).sum()} of {len(spikes)}")


def speed(way: str, watched: bool, seconds: float) -> float:
    """Updates a second by the wall clock, after a start of three seconds. This runs in a Jupyter kernel."""
    import tempfile
    import time

    import torch

    from trainkit import LivePlot, fit

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 512))
    x, stamps = torch.randn(1024, 512), [time.perf_counter()]

    def done() -> bool:
        stamps.append(time.perf_counter())
        return stamps[-1] > stamps[1] + 3 + seconds

    class Clock:
        def after_update(self, training: object, record: dict) -> None:
            training.stopping = done()

    with tempfile.TemporaryDirectory() as out:
        if way == "blocking":
            fit(model, (x, x), steps=10**6, batch_size=128, out=out, progress=watched, callbacks=[Clock()])
        else:
            optimizer, plot = torch.optim.AdamW(model.parameters(), fused=True), LivePlot(out=out) if watched else None
            while not done():
                (loss := (model(x[:128]) - x[:128]).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                plot and plot.log(loss=loss)
            plot and plot.close()
    timed = [stamp for stamp in stamps if stamp > stamps[1] + 3]
    return (len(timed) - 1) / (timed[-1] - timed[0])


def overhead(seconds: float, repeats: int) -> None:
    """Alternate watched and unwatched training in a real kernel."""
    manager, client = start_new_kernel()

    def evaluate(code: str) -> float:
        reply = client.execute_interactive("", user_expressions={"it": code}, output_hook=lambda message: None)
        result = reply["content"]["user_expressions"]["it"]
        if result["status"] != "ok":
            raise RuntimeError("\n".join(result["traceback"]))
        return json.loads(result["data"]["text/plain"])

    try:
        client.execute_interactive(inspect.getsource(speed))
        for way in ("blocking", "own loop"):
            pairs = []
            for repeat in range(repeats):
                order = (False, True) if repeat % 2 else (True, False)
                pairs.append({watched: evaluate(f"speed({way!r}, {watched}, {seconds})") for watched in order})
            costs = [1 - pair[True] / pair[False] for pair in pairs]
            plain = statistics.median(pair[False] for pair in pairs)
            each = ", ".join(f"{cost:.1%}" for cost in costs)
            print(f"{way}: {plain:.1f} updates/s unwatched; the plot costs {statistics.median(costs):.1%} ({each})")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["redraw", "overhead"])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if "redraw" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            redraw(folder)
    if "overhead" in options.parts:
        overhead(options.seconds, options.repeats)
