"""Telling runs apart, going back to a step, and tidying up."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from test_owning import contents
from tiny import EXACT, mlp, pairs, points, same, saved, stop_at, transformer, untimed

from trainkit import Callback, RunError, Task, finetune, fit, list_runs, open_run, train
from trainkit.runs.listing import differences

SETTINGS = EXACT | {"steps": 6, "batch_size": 4, "lr": 0.05}
SERIES = SETTINGS | {"save_every": 2, "keep": "all"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("trainkit.runs.folder.ADDRESSES", tmp_path_factory.mktemp("addresses") / "folders.jsonl")


def test_the_call_in_info_makes_the_run_again(tokenizer):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, pairs())))
    base = saved(transformer(dropout=0.1), tokenizer)
    run = finetune(base, Path("rows.jsonl"), 0.2, train_on="all", seed=3, tags="a", out="run", **SETTINGS)
    info = open_run("run").info
    again = eval(info["call"], {"finetune": finetune})
    assert untimed(again) == untimed(run) and again.evals == run.evals and again.info["data"] == info["data"]
    assert "base" in info["model"]["name"] and "rows.jsonl" in info["data"]["train"]["name"]
    assert info["versions"]["torch"] == torch.__version__ and info["hardware"]["device"] == "cpu"
    assert run.resume(steps=8, lr=0.01).info["changes"] == [{"step": 6, "steps": 8, "lr": 0.01}]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_info_has_the_commit_if_there_is_one(monkeypatch):
    def git(*words):
        return subprocess.check_output(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], text=True).strip()

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert "git" not in fit(mlp(), points(), **SETTINGS).info
    Path("code.py").write_text("1")
    git("init", "-b", "trunk"), git("add", "code.py"), git("commit", "--no-gpg-sign", "-m", "Start")
    expected = {"commit": git("rev-parse", "HEAD"), "branch": "trunk", "dirty": False}
    assert fit(mlp(), points(), **SETTINGS).info["git"] == expected
    Path("code.py").write_text("22")
    assert fit(mlp(), points(), **SETTINGS).info["git"] == expected | {"dirty": True}


def test_labels_can_change_and_survive_a_resume():
    call = SETTINGS | {"name": "first", "tags": ["a"], "out": "run", "resume": True}
    run = fit(mlp(), points(), callbacks=[stop_at(2)], **call).annotate(note="<b>why</b>", tags=["a", "b"])
    fit(mlp(), points(), **call)
    assert (run.name, run.tags, run.note) == ("first", ("a", "b"), "<b>why</b>")
    assert fit(mlp(), points(), **call | {"name": "second"}).config.name == "second"
    assert "<b>" not in list_runs(".")._repr_html_()
    with pytest.raises(ValueError, match="not lr="):
        run.annotate(lr=1)


def test_logged_values_and_tables_are_kept_and_cut_back():
    class Watch(Callback):
        def after_update(self, training, record):
            training.log(twice=2 * record["step"])
            record["seen"] = [{"loss": record["loss"]}]

        def after_eval(self, training, record):
            training.log(extra=7)
            record["answers"] = [{"text": "a\nb", "step": torch.tensor(record["step"])}]

    run = fit(mlp(), points(), points(), callbacks=[Watch()], eval_every=3, **SERIES)
    assert [record["twice"] for record in run.history] == [2, 4, 6, 8, 10, 12] and run.best["extra"] == 7
    assert run.tables["answers"] == {step: [{"text": "a\nb", "step": step}] for step in (0, 3, 6)}
    branch = run.branch(4)
    assert untimed(branch) == untimed(run) and branch.tables == run.tables and branch.evals == run.evals


def test_what_a_task_computes_once_is_never_computed_from_trained_weights():
    class Start(Callback):
        def on_start(self, training):
            self.weight = training.once("start", lambda: training.model[0].weight.detach().clone())

    run = fit(mlp(), points(), callbacks=[start := Start()], **SERIES).resume(steps=8).branch(4)
    assert torch.equal(start.weight, mlp()[0].weight)
    (run.folder / "recipe/start.once.safetensors").unlink()
    with pytest.raises(RunError, match="start.once.* is missing"):
        run.resume(steps=10)


def test_each_kept_step_has_the_weights_of_that_step():
    seen = {0: mlp().state_dict()}

    def look(training, record):
        seen[record["step"]] = {name: value.clone() for name, value in training.model.state_dict().items()}

    run = fit(model := mlp(), points(), points(), callbacks=[look], eval_every=3, **SERIES)
    assert run.kept == [0, 2, 3, 4, 6]
    for step in run.kept:
        same(run.weights(step), seen[step])
        same(run.at(step).model, seen[step])
    assert run.model is model and run.evaluate(step=3) == run.evals[1]
    for wrong in (5, -1, True, "best"):
        with pytest.raises(RunError, match=r"\[0, 2, 3, 4, 6\].*keep='all'"):
            run.weights(wrong)
    same(fit(mlp(), points(), points(), keep=1, **SETTINGS).weights(0), seen[0])


@pytest.mark.parametrize("ready", [False, True], ids=["named", "own optimizer"])
def test_a_branch_without_a_change_is_its_parent_and_leaves_it_alone(ready):
    model = mlp()
    own = {"optimizer": torch.optim.Adam(model.parameters(), 0.05), "lr": None} if ready else {}
    run = fit(model, points(), points(9, 1), eval_every=2, name="parent", tags="a", **SERIES | own)
    before = contents(run.folder)
    for step in (0, 4, None):
        branch = run.branch(step)
        assert untimed(branch) == untimed(run) and branch.evals == run.evals and branch.status == "finished"
        same(branch.weights(6), run.weights(6))
    assert contents(run.folder) == before and run.model is model is not branch.model
    assert branch.name != "parent" and branch.tags == ("a",) and branch.info["parent"]["step"] == 6


def test_a_run_that_blew_up_goes_on_from_before_at_a_lower_rate():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) / (model[0].weight.abs().max() < 50)

    def wreck(training, record):
        record["step"] == 5 and open_run("run").set_lr(1e3)

    settings = SERIES | {"steps": 30, "schedule": "constant", "loss": loss}
    with pytest.raises(RunError, match="branch"):
        fit(mlp(), points(), out="run", callbacks=[wreck], **settings)
    branch = open_run("run", model=mlp(), data=points(), loss=loss).branch(4, lr=0.01, steps=8)
    reference = fit(mlp(), points(), callbacks=[stop_at(4)], **settings).resume(lr=0.01, steps=8)
    assert untimed(branch) == untimed(reference) and branch.info["call"].endswith(".branch(4, lr=0.01, steps=8)")


def test_a_refused_branch_leaves_nothing():
    run = fit(mlp(), points(), **SERIES)
    for step, change, said in [(2, {"seed": 1}, "seed"), (6, {"lr": 1}, "train nothing"), (2, {"lrr": 1}, "'lr'")]:
        with pytest.raises(ValueError, match=said):
            run.branch(step, **change)
    for wrong in ({"out": run.folder}, {"out": run.folder, "resume": True}):
        with pytest.raises((FileExistsError, ValueError), match="holds a run|is a new run"):
            run.branch(2, **wrong)
    assert os.listdir("runs") == [run.name] and len(run.history) == 6


@pytest.mark.parametrize("extra", [{}, {"lora": 2}], ids=["whole", "lora"])
def test_a_recipe_branches_and_is_trimmed_without_its_files(tokenizer, extra):
    run = finetune(saved(transformer(dropout=0.1), tokenizer), pairs(), pairs(), **SERIES | extra)
    shutil.rmtree("base")
    branch = open_run(run.folder).branch(4)
    assert untimed(branch) == untimed(run)
    size = sum(map(len, contents(branch.folder / "checkpoints").values()))
    trimmed = open_run(branch.trim().folder)
    assert sum(map(len, contents(branch.folder / "checkpoints").values())) < size / 2
    assert trimmed.evaluate() == pytest.approx(run.best)
    same(trimmed.weights(2), run.weights(2))
    for call in (lambda: trimmed.resume(steps=8), trimmed.branch):
        with pytest.raises(RunError, match="trimmed"):
            call()
    assert len(run.resume(steps=7).history) == 7  # it shared its checkpoints with the branch
    assert trimmed.trim(weights=False).best == branch.evals[-1] and not list(branch.folder.rglob("*.safetensors"))
    with pytest.raises(RunError, match="no weights"):
        trimmed.evaluate()


@pytest.mark.long
def test_a_sharded_run_branches_and_is_trimmed_and_deleted():
    run = fit(mlp(0), points(), processes=2, shard=True, out="run", **SETTINGS | {"save_every": 4})
    branch, last = run.branch(4, processes=1, shard=False, out="branch"), run.weights()
    same(branch.model, last, 1e-5)
    same(run.trim().weights(), last)
    assert not list(run.folder.glob("checkpoints/*.shards"))
    run.delete()
    same(branch.weights(0), mlp())
    assert not os.path.exists("run")


@pytest.mark.parametrize("name", ["run.json", "evals.jsonl"])
def test_a_file_of_the_users_is_not_overwritten(name):
    Path(name).write_text('{"mine": 1}')
    with pytest.raises(RunError, match=f"such as {name}"):
        fit(mlp(), points(), out=".", **SETTINGS)
    assert os.listdir() == [name]


def test_delete_removes_the_run_and_nothing_else():
    def meddle(training, record):
        for call in (open_run("run").delete, open_run("run").trim):
            with pytest.raises(RunError, match="still training"):
                call()

    run = fit(mlp(), points(), out="run", callbacks=[meddle], **SETTINGS | {"progress": True})
    run.annotate(note="soon gone").export()
    run.delete()
    Path("thesis.tex").touch()
    fit(mlp(), points(), out=".", **SETTINGS).delete()
    assert sorted(os.listdir()) == ["thesis.tex"]


def test_the_list_filters_and_shows_what_differs():
    fit(mlp(), points(), name="a", tags=["x", "y"], **SETTINGS)
    fit(mlp(), points(), name="b", tags="x", out="runs/deep/er", **SETTINGS | {"lr": 0.1})
    fit(mlp(), points(seed=1), name="c", out="mine", loss=F.cross_entropy, **SETTINGS)

    def names(**filters):
        return "".join(run.name for run in list_runs(everywhere=True, **filters))

    assert (names(), names(tags="x"), names(tags=["x", "y"]), names(lr=[0.1, 7])) == ("cba", "ba", "a", "b")
    table = list_runs().table()
    assert list(table.columns[12:]) == ["lr", "folder"] and list(table.lr) == [0.1, 0.05]
    assert set(table.model) == {"Sequential"} and set(table.data) == {"21 rows"}
    assert list(list_runs(everywhere=True).table().columns[12:]) == ["lr", "data_hash", "loss_function", "folder"]
    with pytest.raises(ValueError, match="Did you mean 'status'"):
        list_runs(stats="failed")
    assert list_runs("nowhere").table().empty


def test_runs_of_your_own_task_differ_in_its_own_arguments():
    class Scaled(Task):
        def __init__(self, model, train, strength):
            super().__init__(model, train)
            self.strength = strength

        def loss(self, model, batch, rows):
            return self.strength * model(batch[0]).square().sum(), rows

    objects = [train(Scaled(mlp(), points(), strength), **SETTINGS) for strength in (1, 0.5)]
    later = [train(Scaled.later(model=mlp(), data=points(), strength=strength), **SETTINGS) for strength in (1, 0.5)]
    assert differences(objects) == differences(later) == [{"strength": 1}, {"strength": 0.5}]
    assert later[1].info["call"].startswith("train(task=Scaled.later(model=model, data=data, strength=0.5), steps=6")


@pytest.mark.parametrize("name", ["run.json", "status.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\x00", b'{"format": "x", "status": 3}', b'{"config": 1}'])
def test_a_damaged_run_is_a_row_that_says_so(name, content):
    shutil.copytree(fit(mlp(), points(), out="runs/good", **SETTINGS | {"steps": 1}).folder, "runs/bad")
    Path("runs/bad", name).write_bytes(content)
    runs = list_runs()
    assert dict(zip(runs.table().name, runs.table().status)) == {"good": "finished", "bad": "damaged"}
    assert "runs/bad" in repr(runs) and len(list_runs(lr=0.05, status="finished")) == 1
