"""What the live plot costs: the time of a redraw with a million steps, the training speed with and without it,
and how old the picture gets on a busy machine.

Usage: python benchmarks/live_plot.py [redraw] [overhead] [freshness] [--seconds 24] [--repeats 3] [--steps 1000000]
"""

import argparse
import inspect
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from jupyter_client.manager import start_new_kernel

from trainkit import Recorder
from trainkit.views.curves import Curves
from trainkit.views.plot import Chart


def redraw(root: str, steps: int) -> None:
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
        for name in ("first picture", "redraw", "redraw on another scale", "redraw with every step axis new"):
            times = []
            for frame in range(20):
                recorder.log(2.0, lr=1e-3, grad_norm=1.0, tokens=512)
                if "axis" in name:
                    recorder.folder.describe(steps=steps + 1000 + 10_000 * (frame + 1))
                started = time.perf_counter()
                chart = Chart(headline=False) if "first" in name else chart
                curves.refresh(), curves.facts(), curves.warnings()
                chart.draw(curves, log="scale" in name and frame % 2 == 0)
                chart.png()
                times.append(1000 * (time.perf_counter() - started))
            print(f"{name}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")
    print(f"spikes drawn: {np.isin(spikes + 1, chart.lines['raw'].get_xdata()).sum()} of {len(spikes)}")


def train(way: str, watched: bool, until: float) -> list[float]:
    """The time of each update until the clock shows `until`. This runs in a Jupyter kernel."""
    import tempfile
    import time

    import torch

    from trainkit import LivePlot, fit

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 512))
    x, stamps = torch.randn(1024, 512), []

    def done() -> bool:
        stamps.append(time.time())
        return stamps[-1] > until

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
    return stamps


def race(kernels: list, way: str, watched: list[bool], seconds: float) -> list[float]:
    """Updates a second in two kernels that have the machine in turns of 50 ms, so that both meet the same noise."""
    start, awake = time.time() + 4, [0.0, 0.0]
    for (_, client), each in zip(kernels, watched):
        client.execute("", user_expressions={"it": f"repr(train({way!r}, {each}, {start + seconds + 0.5}))"})
    processes = [psutil.Process(manager.provisioner.pid) for manager, _ in kernels]
    for turn in itertools.count():
        processes[1 - turn % 2].suspend()
        processes[turn % 2].resume()
        began = time.time()
        time.sleep(0.05)
        awake[turn % 2] += max(time.time() - max(began, start), 0)
        if (end := time.time()) > start + seconds:
            break
    for process in processes:
        process.resume()
    speeds = []
    for (_, client), total in zip(kernels, awake):
        result = client.get_shell_msg()["content"]["user_expressions"]["it"]
        if result["status"] != "ok":
            raise RuntimeError("\n".join(result["traceback"]))
        stamps = json.loads(result["data"]["text/plain"].strip("'"))
        speeds.append(sum(start < stamp < end for stamp in stamps) / total)
    return speeds


# A kernel that is suspended half the time would draw twice as often for its work, so its waits are doubled to match.
HALF_TIME = """
from trainkit.views import live, progress
live.paced = progress.paced = lambda *given, paced=progress.paced: 2 * paced(*given)
"""


def overhead(seconds: float, repeats: int) -> None:
    """Watched beside unwatched training in real kernels, which swap roles. The control watches neither."""
    kernels = [start_new_kernel(stderr=subprocess.DEVNULL) for _ in range(2)]
    try:
        for _, client in kernels:  # the first training and the first picture load their libraries
            code = f"{HALF_TIME}{inspect.getsource(train)}\ntrain('blocking', True, 0), train('own loop', True, 0)"
            client.execute_interactive(code, output_hook=lambda message: None)
        for name, way in (("blocking", "blocking"), ("own loop", "own loop"), ("control", "own loop")):
            pairs = []
            for _ in range(repeats):
                kernels.reverse()
                pairs.append(race(kernels, way, [False, name != "control"], seconds))
            costs = [1 - watched / plain for plain, watched in pairs]
            plain, each = statistics.median(pair[0] for pair in pairs), ", ".join(f"{cost:.1%}" for cost in costs)
            print(f"{name}: {plain:.1f} updates/s unwatched; {statistics.mean(costs):.1%} lost ({each})", flush=True)
    finally:
        for manager, client in kernels:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def freshness(seconds: float) -> None:
    """The age of a blocking run's picture just before it is replaced, while two other processes take each core."""
    (manager, client), pictures = start_new_kernel(stderr=subprocess.DEVNULL), []

    def seen(message: dict) -> None:
        if found := re.match(r"step ([\d,]+)", message["content"].get("data", {}).get("text/plain", "")):
            pictures.append((int(found[1].replace(",", "")), time.time()))

    client.execute_interactive(f"{inspect.getsource(train)}\ntrain('blocking', True, 0)", output_hook=bool)
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * psutil.cpu_count())]
    try:
        asked = {"it": f"repr(train('blocking', True, {time.time() + seconds}))"}
        reply = client.execute_interactive("", user_expressions=asked, output_hook=seen)
    finally:
        for spinner in spinners:
            spinner.kill()
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    stamps = json.loads(reply["content"]["user_expressions"]["it"]["data"]["text/plain"].strip("'"))
    # A picture falls behind when the first update that it lacks is done.
    ages = [end - stamps[step] for (step, _), (_, end) in itertools.pairwise(pictures) if step < len(stamps)]
    print(f"behind on a busy machine: median {statistics.median(ages):.1f} s, at most {max(ages):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["redraw", "overhead", "freshness"])
    parser.add_argument("--seconds", type=float, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    if "redraw" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            redraw(folder, options.steps)
    if "overhead" in options.parts:
        overhead(options.seconds, options.repeats)
    if "freshness" in options.parts:
        freshness(options.seconds * 2)
