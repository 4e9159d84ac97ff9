"""Sweeps: each trial is the run that the call would make, and a sweep survives what a run does."""

import gc
import os
import shutil
import signal
import weakref
from functools import wraps
from pathlib import Path

import pytest
import torch
from tiny import EXACT, animals, mlp, pairs, points, same, saved, transformer, until, untimed

from trainkit import (
    Callback,
    RunError,
    Task,
    classify,
    compare_optimizers,
    estimate,
    find_lr,
    finetune,
    fit,
    list_runs,
    open_sweep,
    pretrain,
    sweep,
    train,
)

QUICK = EXACT | {"steps": 10, "batch_size": 8}
DATA = points(64), points(32, seed=1)


def test_a_grid_tries_each_point_once_and_each_trial_is_the_plain_call():
    model, space = mlp(), {"lr": [0.001, 0.03], "optimizer": ["adamw", torch.optim.SGD]}
    result = sweep(fit, model, *DATA, space=space, trials=99, prune=False, out="s", **QUICK)
    same(model, mlp())
    table, losses = result.table(), {}
    assert sorted(zip(table.lr, table.optimizer)) == [(lr, name) for lr in space["lr"] for name in ("SGD", "adamw")]
    for run in result.runs:
        optimizer = "adamw" if run.config.optimizer == "adamw" else torch.optim.SGD
        plain = fit(mlp(), *DATA, lr=run.config.lr, optimizer=optimizer, eval_every=2, **QUICK)
        assert untimed(run) == untimed(plain) and run.evals == plain.evals
        losses[plain.best["loss"]] = plain
    assert table.loss.tolist() == sorted(losses) and len(list_runs("s")) == 4
    same(result.best.model, losses[min(losses)].model)
    assert [bool(list(path.rglob("*.safetensors"))) for path in Path("s").glob("trial-*")].count(True) == 3
    assert open_sweep(shutil.move("s", "moved")).table().equals(table)


def test_poor_trials_stop_early_and_one_that_fails_is_recorded():
    def loss(outputs, targets):
        if outputs.abs().max() > 1e4:
            raise ArithmeticError("too large")
        return torch.nn.functional.cross_entropy(outputs, targets)

    rates = [1e-6, 1e-5, 1e-4, 1e-3, 0.05, 1e6]
    settings = {"loss": loss, "metric": "loss"} | QUICK | {"steps": 20}
    result = sweep(fit, mlp(), *DATA, space={"lr": rates}, **settings)
    table = result.table().set_index("lr")
    assert result.status == "finished" and result.best.config.lr == 0.05 and table.state[0.05] == "finished"
    assert table.state[1e6] == "failed" and table.reason[1e6] == "ArithmeticError: too large"
    assert set(table.step[table.state == "pruned"]) & {4, 12} and result.plot().axes


@pytest.mark.long
def test_a_range_is_searched_towards_a_higher_metric_in_constant_memory():
    models = []

    class Watch(Callback):
        def on_start(self, training):
            gc.collect()
            assert not any(earlier() for earlier in models)
            models.append(weakref.ref(training.model))

    space = {"lr": (1e-5, 0.3, "log"), "weight_decay": (0, 1)}
    result = sweep(fit, mlp(), *DATA, space=space, trials=8, metric="accuracy", callbacks=[Watch()], **QUICK)
    table = result.table()
    assert len(models) == 8 and "failed" not in set(table.state) and table.weight_decay.between(0.001, 0.999).all()
    assert result.best.best["accuracy"] == table.accuracy.max() > table.accuracy.min()


@pytest.mark.parametrize("recipe", [classify, finetune])
def test_data_is_read_once_and_trials_equal_the_plain_calls(recipe, tokenizer, monkeypatch):
    base = saved(transformer("bert", labels=2) if recipe is classify else transformer("llama"), tokenizer)
    rows, settings = animals() if recipe is classify else pairs(30), EXACT | {"steps": 5}
    kind, built = type(recipe(base, rows, 0.2, **settings).task), []
    prepare = kind.prepare.__func__
    monkeypatch.setattr(
        kind, "prepare", classmethod(wraps(prepare)(lambda *a, **k: built.append(1) or prepare(*a, **k)))
    )
    result = sweep(recipe, base, rows, 0.2, space={"lr": [1e-4, 1e-2], "batch_size": [4, 8]}, prune=False, **settings)
    assert len(built) == 1
    chosen = {name: getattr(result.best.config, name) for name in ("lr", "batch_size", "eval_every")}
    same(open_sweep(result.folder).best.model, recipe(base, rows, 0.2, **chosen, **settings).model)
    assert result.best.info["call"].startswith(f"{recipe.__name__}(")


def test_a_setting_that_goes_into_the_task_builds_it_anew():
    settings = EXACT | {"layers": 1, "width": 16, "max_length": 8, "preset": "fast", "prune": False}
    result = sweep(pretrain, ["abcdefg" * 99], space={"optimizer": ["muon", "sgd"]}, steps=2, **settings)
    assert {run.config.optimizer: run.config.lr for run in result.runs} == {"muon": 0.02, "sgd": 0.01}


class Pulled(Task):
    def __init__(self, model, train, valid, towards=0.0):
        super().__init__(model, train, valid)
        self.towards = towards

    def loss(self, model, batch, rows):
        return (model(batch) - self.towards).square().sum(), rows


def test_a_task_of_your_own_as_a_class_or_an_object():
    x = points(16)[0]
    result = sweep(Pulled, mlp(), x, x, space={"towards": [30.0, 0.0]}, **QUICK)
    assert result.table().towards.tolist() == [0.0, 30.0] and result.best.task.towards == 0.0
    task = Pulled(mlp(), x, x)
    assert sweep(task, space={"lr": [0.0, 0.01]}, **QUICK).best.config.lr == 0.01
    same(task.model, mlp())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"space": {"learning_rate": [0.1]}}, "Did you mean 'lr'"),
        ({"space": {"lr": [0.1, -1]}}, "lr=-1"),
        ({"space": {"lr": (0.1, 0.01)}}, "low must be below"),
        ({"space": {"steps": [1, 2]}}, "given too"),
        ({"space": {}}, "takes a dict"),
        ({"trials": 0}, "trials=0"),
        ({"devices": ["cpu"]}, "in place of device="),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(changes, message):
    with pytest.raises(ValueError, match=message):
        sweep(fit, mlp(), *DATA, **{"space": {"lr": [0.1]}} | QUICK | changes)
    assert not os.listdir()


def test_without_validation_data_it_says_so():
    with pytest.raises(RunError, match="pass valid="):
        sweep(fit, mlp(), DATA[0], space={"lr": [0.1, 0.2]}, **QUICK)


def test_an_interrupt_stops_it_and_the_same_call_goes_on():
    def interrupt(training, record):
        if training.config.out.endswith("001") and record["step"] == 3:
            os.kill(os.getpid(), signal.SIGINT)

    settings = {"space": {"lr": (1e-3, 0.1, "log")}, "trials": 3, "prune": False} | QUICK
    stopped = sweep(fit, mlp(), *DATA, out="s", callbacks=[interrupt], **settings)
    assert stopped.status == "stopped" and stopped.table().state.tolist() == ["finished", "stopped"]
    with pytest.raises(FileExistsError, match="resume=True"):
        sweep(fit, mlp(), *DATA, out="s", **settings)
    with pytest.raises(ValueError, match="steps=10, not 20"):
        sweep(fit, mlp(), *DATA, out="s", resume=True, **settings | {"steps": 20})
    resumed = sweep(fit, mlp(), *DATA, out="s", resume=True, **settings)
    assert resumed.table().equals(sweep(fit, mlp(), *DATA, **settings).table())


@pytest.mark.long
def test_two_workers_in_the_background_are_killed_and_it_goes_on():
    def hang(training, record):
        if record["step"] == 5:
            Path(f"pid-{os.getpid()}").touch()
            signal.pause()

    settings = {"space": {"lr": [0.001, 0.01, 0.1]}, "prune": False, "steps": 10, "precision": "fp32"}
    live = sweep(fit, mlp(), *DATA, out="s", background=True, devices=["cpu"] * 2, callbacks=[hang], **settings)
    until(lambda: len(list(Path().glob("pid-*"))) == 2)
    with pytest.raises(RunError, match="is running"):
        sweep(fit, mlp(), *DATA, out="s", resume=True, **settings)
    for path in Path().glob("pid-*"):
        os.kill(int(path.name[4:]), signal.SIGKILL)
    with pytest.raises(RunError, match="killed"):
        live.wait(60)
    resumed = sweep(fit, mlp(), *DATA, out="s", resume=True, **settings)
    assert live.status == "finished" and resumed.table().equals(sweep(fit, mlp(), *DATA, **settings).table())


def test_a_worker_whose_folder_is_deleted_writes_nothing_more():
    def delete(training, record):
        shutil.rmtree("s", ignore_errors=True)

    with pytest.raises(RunError, match="no longer this one"):
        sweep(fit, mlp(), *DATA, space={"lr": [0.1, 0.2]}, out="s", callbacks=[delete], **QUICK)
    assert not Path("s").exists()


class Follow(Task):
    """Its loss needs what `on_start` sets, and its hooks change both the model and the teacher."""

    def __init__(self, model, train, teacher):
        super().__init__(model, train)
        self.teacher = teacher

    def on_start(self, training):
        self.scale = 1 / training.steps

    def before_update(self, training):
        self.scale *= 0.9

    def after_update(self, training, record):
        for ours, theirs in zip(self.model.parameters(), self.teacher.parameters()):
            ours.data.mul_(0.99)
            theirs.data.lerp_(ours.data, 0.1)

    def loss(self, model, batch, rows):
        return self.scale * (model(batch[0]) - self.teacher(batch[0]).detach() - 1).square().sum(), rows


def test_trials_call_the_hooks_of_a_task_and_leave_its_modules_alone():
    task = Follow(mlp(), points(64), mlp())
    losses = compare_optimizers(task, optimizers=["sgd", "adamw"], **QUICK).losses
    assert estimate(task, **QUICK).seconds > 0 and find_lr(task, **QUICK).suggestion > 0
    same(task.model, mlp())
    same(task.teacher, mlp())
    for name, found in losses.items():
        run = train(Follow(mlp(), points(64), mlp()), optimizer=name, **QUICK)
        assert found == [record["loss"] for record in run.history]


def test_a_trial_takes_a_recipe_as_a_name_a_call_a_class_or_a_function_of_ones_own():
    model, data = mlp(), points(64)
    run = fit(mlp(), data, optimizer="adamw", out="used", **QUICK)

    def own(network, rows, **settings):
        return fit(network, rows, **settings)

    for recipe in ("fit", fit, type(run.task), own):
        found = compare_optimizers(model, data, ["adamw"], recipe=recipe, out="used", **QUICK)
        assert found.losses["adamw"] == [record["loss"] for record in run.history]
    same(model, mlp())
