"""The views without a browser: the state that they end in, and what they leave behind."""

import io
import math
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from tiny import animals, mlp, pairs, points, transformer

from trainkit import Dashboard, HardwarePicker, LivePlot, OptimizerPicker, Recorder, fit, pickers
from trainkit.core.defaults import resolve
from trainkit.core.hardware import Hardware, detect_hardware
from trainkit.experiments.trials import trial_job
from trainkit.optim.table import OPTIMIZERS
from trainkit.views.curves import Curves, smooth, thin
from trainkit.views.plot import Chart
from trainkit.views.progress import Progress
from trainkit.views.recipe_forms import TASKS
from trainkit.views.slot import Slot

NASTY = "<img src=x onerror=alert(1)> $\\bad{$ '\""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def pollers():
    return [thread for thread in threading.enumerate() if thread.name == "trainkit-poll"]


def problem():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1), (torch.randn(64, 4), torch.randn(64, 1))


def html_of(widget):
    own = widget.value if type(widget).__name__ in ("HTML", "Slot") else ""
    return own + "".join(map(html_of, getattr(widget, "children", ())))


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    """A folder of its own, and a CPU on which lion fails, in place of the seconds that a real survey takes."""
    monkeypatch.chdir(tmp_path)
    rows = [{"name": name, "works": name != "lion", "state_bytes": 8, "reason": ""} for name in OPTIMIZERS]
    rows = [row | {"reason": "" if row["works"] else "no kernel"} for row in rows]
    monkeypatch.setattr(pickers, "_probed", {(device, *OPTIMIZERS.values()): rows for device in ("cpu", "auto")})


@given(strategies.integers(1, 20_000), strategies.data())
def test_thinning_keeps_a_spike_wherever_it_is(size, data):
    steps, loss = np.arange(float(size)), np.random.default_rng(size).normal(size=size)
    gap, spike = (data.draw(strategies.integers(0, size - 1)) for _ in range(2))
    loss[gap], loss[spike] = math.nan, 99
    x, y = thin(steps, loss)
    assert len(x) <= 810 and x[np.nanargmax(y)] == spike and np.nanmin(y) == np.nanmin(loss)
    assert np.array_equal(y, loss[x.astype(int)], equal_nan=True)


def test_smoothing_is_a_weighted_mean_that_skips_gaps():
    x, y = smooth(np.arange(4.0), np.array([1, 2, math.nan, 8.0]), 0.5)  # weights of 1/2, 1 and 1/2
    assert np.allclose(y, [2 / 1.5, 2.5 / 1.5, 5, 8]) and np.allclose(x, [0.5 / 1.5, 1 / 1.5, 2, 3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [[], [0], [math.nan] * 3, [-1, -2], [1, math.inf, 1e38, 0] * 5])
def test_any_history_can_be_drawn(losses):
    with Recorder() as recorder:
        for loss in losses:
            recorder.log(loss, lr=0, grad_norm=loss)
        recorder.log_eval(math.nan, **{NASTY: 1, "_other": math.nan})
        chart, curves = Chart(), Curves(recorder.run)
        for log in (False, True):
            chart.draw(curves, log)
            assert chart.png().startswith(b"\x89PNG")
    assert len(chart.lines["not finite"].get_xdata()) == sum(not math.isfinite(loss) for loss in losses)


def test_curves_follow_a_history_that_was_taken_back():
    with Recorder("run", steps=100) as recorder:
        for _ in range(10):
            recorder.log(1, tokens=7)
        curves = Curves(recorder.run)
    with Recorder("run", steps=100, resume_from=4) as recorder:
        for _ in range(8):
            recorder.log(2)
        curves.refresh()
    assert list(curves["loss"]) == [1] * 4 + [2] * 8 and list(curves["step"]) == list(range(1, 13))


def test_speed_and_time_left():
    with Recorder(steps=1000) as recorder:
        for step in range(1, 401):
            recorder.folder.history.append({"step": step, "loss": 1, "tokens": 50, "seconds": step / 4})
        facts = Curves(recorder.run).facts()
    assert (facts["tokens/s"], facts["time left"]) == ("200", "2 min 30 s")


def test_the_chart_marks_saves_the_best_step_and_a_changed_rate():
    model, data = problem()
    run = fit(model, data, data, steps=20, eval_every=5, save_every=10, out="run", progress=False)
    run.set_lr(0.5).resume(steps=25)
    (chart := Chart()).draw(Curves(run))
    marks = {name: set(chart.lines[name].get_xdata()) for name in ("saved", "best", "rate set")}
    assert {10, 20, 25} <= marks["saved"] and marks["rate set"] == {20}
    assert marks["best"] == {min(run.evals, key=lambda record: record["loss"])["step"]}


def test_progress_says_each_thing_once(capsys):
    run = fit(*problem(), steps=3, out="run")
    assert capsys.readouterr().out.count("Training on") == 1 and (run.folder / "loss.png").exists()
    run.resume(steps=6)
    out = capsys.readouterr().out
    assert "Training on" not in out and out.count("Resuming") == 1 and "step 6 of 6" in out and "\r" not in out


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    fit(*problem(), steps=3)
    assert "100%|" in terminal.getvalue() and "step 3 of 3" in terminal.getvalue()


def test_a_broken_display_does_not_end_training(monkeypatch):
    monkeypatch.setattr(Progress, "_update", lambda self: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError") as caught:
        assert len(fit(*problem(), steps=3).history) == 3
    assert len(caught) == 1


def test_progress_loads_no_drawing_library_and_figures_need_no_pyplot():
    code = """
import sys, trainkit.views.progress
assert not {"matplotlib", "ipywidgets"} & set(sys.modules)
from trainkit.views.figures import plot_losses
assert plot_losses({"a": [2, 1]})._repr_png_() and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_latest_request_is_shown():
    slot, began, go = Slot(), threading.Event(), threading.Event()
    slot.fill(lambda: began.set() or go.wait() and "old", "waiting")
    began.wait()
    slot.fill(lambda: "new", "waiting")
    assert "waiting" in slot.value
    go.set()
    assert slot.wait() == "new"


def test_a_poller_ends_with_its_view_or_its_run():
    with Recorder() as recorder:
        plot = LivePlot(recorder.run)
        recorder.log(1)
        until(lambda: plot.picture.value)
        plot._view_count = 1
        plot._view_count = 0  # as the browser reports a cleared output
        until(lambda: not pollers())
        plot._view_count = 1
        assert pollers()
        plot.close()
        until(lambda: not pollers())
        assert recorder.run.status == "running"
        plot = LivePlot(recorder.run.folder)
    until(lambda: not pollers())
    assert "finished" in plot.title.value


@pytest.mark.parametrize("source", ["python", "browser"])
def test_a_choice_made_while_the_survey_lands_is_kept(source):
    picker = OptimizerPicker()
    picker.reasons.wait()
    index = [name for _, name in picker.name.options].index("sgd")
    ways = {
        "python": lambda: setattr(picker.name, "value", "sgd"),
        "browser": lambda: picker.name.set_state({"index": index}),
    }
    user = threading.Thread(target=ways[source])

    def choose_midway(change):
        if change.new is None:
            user.start()
            user.join(0.3)

    picker.name.observe(choose_midway, "value")
    picker.model = mlp()
    picker.survey()
    picker.reasons.wait()
    user.join()
    assert picker.name.value == picker.value["optimizer"] == "sgd" and "momentum" in picker.hyper
    picker.close()


def test_the_pickers_follow_the_device(monkeypatch):
    cpu = detect_hardware().devices[-1]
    gpu = replace(cpu, name="cuda:0", precision="bf16", native=("fp32", "bf16", "fp16"))
    monkeypatch.setattr(pickers, "detect_hardware", lambda: Hardware((gpu, cpu), 4))
    everything = [{"name": name, "works": True, "state_bytes": 8, "reason": ""} for name in OPTIMIZERS]
    pickers._probed["cuda:0", *OPTIMIZERS.values()] = everything
    hardware = HardwarePicker()
    optimizer = OptimizerPicker(hardware=hardware)
    optimizer.reasons.wait()
    optimizer.name.value = "lion"
    assert hardware.value == {"device": "cuda:0", "precision": "bf16"} and list(optimizer.hyper)[0] == "betas"
    hardware.device.value = cpu
    assert "lion does not work on cpu" in optimizer.reasons.wait() and "no kernel" in optimizer.reasons.value
    optimizer.lr.value = "0.02"
    config = fit(*problem(), progress=False, **hardware.value, **optimizer.value).config
    assert (config.device, config.precision, config.optimizer, config.lr) == ("cpu", cpu.precision, "adamw", 0.02)


def test_the_call_gives_the_history_of_the_dashboards_run(tmp_path, capfd):
    path = tmp_path / 'it\'s $a "b" <i>.txt'
    path.write_text("the quick brown fox jumps over the lazy dog\n" * 200)
    dashboard = Dashboard(data=path, task="pretrain", layers=1, heads=1, width=8, steps=6, max_length=16, seed=3)
    dashboard.optimizer.name.value, dashboard.optimizer.lr.value = "sgd", "0.05"
    dashboard.optimizer.hyper["momentum"].value = "0.5"
    dashboard.start_button.click()
    dashboard.start_button.click()
    assert dashboard.started.wait() == ""
    exec(dashboard.call.replace("background=True", "progress=False"), pasted := {})
    first, second = dashboard.run.wait(), pasted["run"]
    assert len(list(tmp_path.glob("runs/*"))) == 2 and first.config.optimizer_options == {"momentum": 0.5}
    timeless = [[record | {"seconds": 0} for record in run.history] for run in (first, second)]
    assert timeless[0] == timeless[1] and len(timeless[0]) == 6
    dashboard.result.prompt.value = "the"
    dashboard.result.ask()
    assert dashboard.result.answer.wait().startswith("<pre>")
    assert "<i>" not in html_of(dashboard) and "&lt;i&gt;" in html_of(dashboard)
    assert capfd.readouterr().out == ""
    dashboard.close()


def test_errors_show_as_text_with_the_traceback_folded():
    with pytest.raises(ValueError), Recorder("runs/<img src=x>") as recorder:
        recorder.log(1)
        raise ValueError(NASTY)
    dashboard = Dashboard(*problem())
    dashboard.runs.refresh()
    dashboard.runs.body.children[1].children[-1].click()
    dashboard.runs.trouble.wait()
    until(lambda: "<details><summary>Traceback" in dashboard.live.alerts.value)
    assert "<img src=x" not in html_of(dashboard) and html_of(dashboard).count("&lt;img src=x") >= 4

    dashboard.fields["out"].value = "runs/<img src=x>"
    dashboard.start()
    assert "already holds a run" in dashboard.started.wait()
    dashboard.close()
    until(lambda: not pollers())


def test_trials_leave_the_model_and_the_random_state_alone():
    model, data = problem()
    weight, state = model.weight.clone(), torch.get_rng_state()
    dashboard = Dashboard(model, data, steps=50)
    dashboard.optimizer.find_lr()
    assert "<img" in dashboard.optimizer.result.wait() and dashboard.settings["lr"] > 0
    assert torch.equal(model.weight, weight) and torch.equal(torch.get_rng_state(), state)
    dashboard.close()


def test_the_previewed_schedule_is_the_one_that_each_task_trains_with(tokenizer):
    calls = {
        "finetune": (transformer(), pairs(), {"tokenizer": tokenizer}),
        "classify": (transformer("bert", 2), animals(), {"tokenizer": tokenizer}),
        "pretrain": (None, ["to be, or not to be " * 200], {}),
        "looped": (None, None, {}),
        "fit": (mlp(), points(), {}),
    }
    for task, kind in TASKS.items():
        model, data, keywords = calls[recipe := task.replace("self_train", "classify")]
        job = trial_job(model, data, recipe, keywords)
        config = resolve(job.config, job.task())
        assert (config.schedule, config.warmup) == kind.schedule, task
