"""Workers: real processes, and a real kernel."""

import asyncio
import os
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from test_owning import contents
from tiny import EXACT, mlp, pairs, points, same, saved, transformer, until, untimed

from trainkit import RunError, finetune, fit, list_runs, open_run

ENDLESS = EXACT | {"steps": 10**6, "schedule": "constant", "background": True, "out": "run"}


@pytest.fixture(autouse=True)
def no_worker_left():
    yield
    for run in list_runs("."):
        if pid := run.pid:
            psutil.Process(pid).kill()


def test_steering_a_kill_and_a_sigterm():
    run = fit(mlp(), points(), callbacks=[lambda training, record: time.sleep(0.005)], **ENDLESS)
    assert run.status == "running"
    with pytest.raises(RunError, match="Another process"):
        fit(mlp(), points(), resume=True, **ENDLESS)
    until(lambda: run.history)
    run.pause()
    until(lambda: run.status == "paused")
    paused_at = len(run.history)
    run.set_lr(0.123)
    time.sleep(0.3)
    assert len(run.history) == paused_at and [each.status for each in list_runs(".")] == ["paused"]
    run.resume()
    until(lambda: len(run.history) > paused_at + 2)
    assert [record["lr"] for record in run.history[paused_at - 1 : paused_at + 1]] == [0.001, 0.123]

    psutil.Process(run.pid).kill()
    with pytest.raises(RunError, match="killed"):
        run.wait(30)
    killed_at = len(run.history)
    run.resume()
    until(lambda: len(run.history) > killed_at)
    os.kill(run.pid, signal.SIGTERM)
    assert run.wait(60).status == "stopped" and {record["lr"] for record in run.history[paused_at:]} == {0.123}
    assert [record["step"] for record in run.history] == list(range(1, len(run.history) + 1))


@pytest.mark.long
@pytest.mark.parametrize("started", [False, True], ids=["starting", "training"])
def test_a_worker_whose_folder_is_replaced_ends_and_writes_nothing(started):
    old = fit(mlp(), points(), save_every=5, **ENDLESS)
    until(lambda: len(old.history) >= 20 * started)
    (worker := psutil.Process(old.pid)).suspend()
    try:
        shutil.rmtree("run")
        before = contents(fit(mlp(), points(), steps=4, out="run", **EXACT).folder)
        worker.resume()
        until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    finally:
        with suppress(psutil.Error):
            worker.kill()
    assert contents(old.folder) == before and "another run" in old.reason


@pytest.mark.long
def test_a_resume_that_a_worker_refuses_leaves_the_run_finished():
    run = fit(mlp(), points(), steps=2, out="run", **EXACT)
    with pytest.raises(RunError, match="train nothing"):
        run.resume(lr=0.5, background=True).wait(120)
    assert open_run("run").wait(0).status == "finished" and run.config.lr == 0.001


def test_a_workers_error_arrives_with_its_traceback():
    def broken_loss(model, batch):
        raise KeyError("no such column")

    with pytest.raises(RunError, match=r"(?s)no such column.*broken_loss"):
        fit(mlp(), points(), loss=broken_loss, **ENDLESS).wait(120)


def test_a_recipe_in_the_background_gives_the_weights_of_a_blocking_run(tokenizer):
    base, settings = saved(transformer(dropout=0.1), tokenizer), EXACT | {"steps": 5, "lr": 0.01}

    async def train():
        return await finetune(base, pairs(), background=True, out="run", **settings)

    blocking, run = finetune(base, pairs(), **settings), asyncio.run(train())
    same(run.model, blocking.model)
    assert untimed(run) == untimed(blocking) and run.generate("say") == blocking.generate("say")
    assert (run.folder / "worker.log").read_text() == ""


CELL = """
import os, time, torch
from trainkit import Callback, fit, open_run

class Net(torch.nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))

class Gate(Callback):
    def after_update(self, training, record):
        print("from the worker")
        deadline = time.time() + 200
        while record["step"] == 3 and not os.path.exists("go") and time.time() < deadline:
            time.sleep(0.05)

def train(**settings):
    rows = torch.arange(40.0).view(10, 4)
    loss = lambda model, batch: model(batch[0]).abs().mean()
    return fit(Net(), (rows,), loss=loss, steps=9, batch_size=4, device="cpu", **settings)
"""


def test_a_run_goes_on_through_a_kernel_restart_and_prints_into_no_cell():
    manager, client = start_new_kernel(cwd=os.getcwd())
    printed = []

    def execute(code):
        reply = client.execute_interactive(
            code, timeout=120, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]

    try:
        execute(CELL + "run = train(callbacks=[Gate()], background=True, out='run')")
        until(lambda: len(open_run("run").history) == 3)
        manager.restart_kernel()
        client.wait_for_ready(60)
        execute(CELL + "run = open_run('run', model=Net()); assert run.status == 'running'; open('go', 'w').close()")
        execute("assert (await run).status == 'finished'")
        execute("assert torch.equal(run.model[0].weight, train(progress=False).model[0].weight)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert (
        "from the worker" not in "".join(printed)
        and "from the worker" in (open_run("run").folder / "worker.log").read_text()
    )
