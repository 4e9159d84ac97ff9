"""A task of the user's own gets all that a recipe has."""

import inspect
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tiny import EXACT, ONE_SGD_STEP, mlp, points, same, stop_at, untimed

import trainkit
from trainkit import Config, RunError, Task, estimate, find_lr, open_run, register_recipe, train
from trainkit.registry import RECIPES
from trainkit.runs.rounds import InRounds

SETTINGS = EXACT | {"steps": 8, "batch_size": 6, "lr": 0.01, "eval_every": 3}


def distil_class():
    """Made in a function, so that it reaches a worker by value, as a class from a cell does."""

    class Distil(Task):
        offers = ("outputs_of",)

        def __init__(self, model, train, valid=None, *, teacher):
            super().__init__(model, train, valid)
            self.teacher, self.weight = teacher, 1.0

        def loss(self, model, batch, size):
            with torch.no_grad():
                taught = self.teacher(batch[0])
            return self.weight * F.mse_loss(model(batch[0]), taught, reduction="sum"), size

        def outputs_of(self, data, outputs):
            return torch.cat(outputs(lambda model, batch, rows: model(batch[0]), self.rows(data)))

    return Distil


Distil = distil_class()


def task(kind=Distil, dropout=0.3):
    return kind(mlp(dropout), points(), points(9, 1), teacher=mlp(width=8))


@pytest.fixture
def registered():
    yield register_recipe(Distil)
    del RECIPES["Distil"]


def test_the_update_is_that_of_plain_torch_with_the_teacher_in_eval_mode():
    own, reference, x = task(dropout=0), mlp(0), points()[0]
    (F.mse_loss(reference(x), mlp(width=8).eval()(x), reduction="sum") / len(x)).backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    own.valid = None
    run = train(own, micro_batch_size=4, **ONE_SGD_STEP)
    same(own.model, reference, 1e-6)
    assert run.model is own.model and own.teacher.training and run.recipe == "Distil"
    torch.testing.assert_close(run.outputs_of(points()), reference(x))
    assert "outputs_of" in dir(run) and not hasattr(run, "plot_confusion")


def test_its_hooks_run_and_its_state_resumes_exactly():
    class Fading(Distil):
        def after_update(self, training, record):
            self.weight *= 0.9

        def state_dict(self):
            return {"weight": self.weight}

        def load_state_dict(self, state):
            self.weight = state["weight"]

    whole = train(task(Fading), **SETTINGS)
    train(task(Fading), out="run", callbacks=[stop_at(5)], **SETTINGS)
    run = train(task(Fading), out="run", resume=True, **SETTINGS)
    assert untimed(run) == untimed(whole) and run.evals == whole.evals and run.task.weight == pytest.approx(0.9**8)


def test_the_background_and_two_processes_give_the_same_model():
    here, apart, two = task(dropout=0), task(dropout=0), task(dropout=0)
    train(here, **SETTINGS)
    background = train(apart, background=True, **SETTINGS)
    train(two, processes=2, **SETTINGS)
    same(two.model, here.model, 1e-5)
    same(background.wait().model, here.model, 1e-6)
    same(apart.model, mlp(0))


def test_a_folder_needs_the_task_again_and_refuses_another_teacher():
    whole = train(task(), **SETTINGS)
    train(task(), out="run", callbacks=[stop_at(5)], **SETTINGS)
    assert len(open_run("run").history) == 5
    with pytest.raises(RunError, match="task="):
        open_run("run").evaluate()
    with pytest.raises(RunError, match="repeating its call"):
        open_run("run").resume()
    other = task()
    other.teacher[0].weight.data += 1
    with pytest.raises(ValueError, match="teacher model changed"):
        open_run("run", task=other).resume()
    assert untimed(open_run("run", task=task()).resume()) == untimed(whole)


def test_a_registered_recipe_reopens_and_takes_part_in_experiments(registered):
    run, teacher = train(task(), **SETTINGS), mlp(width=8)
    assert open_run(run.folder, model=mlp(), teacher=teacher).evaluate(points(9, 1)) == run.best
    again = open_run(run.folder, model=mlp(), teacher=teacher, data=points(), valid=points(9, 1))
    assert len(again.resume(steps=10).history) == 10
    model, exact = mlp(), {"device": "cpu", "precision": "fp32"}
    by_name = find_lr(model, points(), recipe="Distil", teacher=teacher, batch_size=4, **exact)
    assert by_name.table.equals(find_lr(own := task(), batch_size=4, **exact).table)
    assert estimate(own, steps=2, **exact).weights == sum(p.nbytes for p in model.parameters())
    same(own.model, mlp())


def test_a_task_can_train_in_rounds():
    class Twice(InRounds):
        def run_rounds(self, rounds):
            for name, steps in [("a", 2), ("b", 3)][len(rounds.records()) :]:
                rounds.record(name=name, **rounds.train(self.inner, name, steps=steps))
            return "done"

    run = train(Twice(own := task()), **SETTINGS)
    assert [(each["name"], each["step"]) for each in run.rounds] == [("a", 2), ("b", 3)] and run.reason == "done"
    same(run.model, own.model)


def test_what_it_cannot_obey_is_refused():
    class Mean(Task):
        def loss(self, model, batch, rows):
            return model(batch[0]).mean()

    with pytest.raises(TypeError, match=r"Mean.loss must return \(sum, count\)"):
        train(Mean(mlp(), points()), **EXACT)
    with pytest.raises(ValueError, match="lora="):
        train(task(), lora=4, **EXACT)
    with pytest.raises(TypeError, match="object of a Task subclass"):
        train(Distil, **EXACT)
    with pytest.raises(ValueError, match="built-in recipe"):
        register_recipe(type("Mine", (Task,), {"recipe": "finetune"}))

    class Leaky(Distil):
        def loss(self, model, batch, rows):
            return F.mse_loss(model(batch[0]), self.teacher(batch[0])) * rows, rows

    with pytest.warns(UserWarning, match="teacher gets gradients"):
        train(task(Leaky), **EXACT)


CALLS = ["train", "fit", "finetune", "pretrain", "classify", "self_train", "train_looped"]


@pytest.mark.parametrize("name", CALLS)
def test_each_call_shows_every_setting_with_its_default(name):
    shown = inspect.signature(getattr(trainkit, name)).parameters
    assert all(shown[each.name].default == each.default for each in fields(Config))
    assert all(each.kind is not each.VAR_KEYWORD for each in shown.values())


def test_passing_the_shown_defaults_changes_nothing():
    defaults = {name: each.default for name, each in inspect.signature(train).parameters.items() if name != "task"}
    assert untimed(train(task(), **defaults | EXACT)) == untimed(train(task(), **EXACT))


def test_a_type_checker_knows_the_settings():
    Path("use.py").write_text(
        "from pathlib import Path\nfrom trainkit import finetune\n"
        "finetune('m', lr=1e-4, sep=';', out=Path('x'), betas=[0.9, 0.99], trackers=['wandb']).best\n"
        "finetune('m', lrr=1e-4)\nfinetune('m', steps='many')\n"
    )
    root = Path(trainkit.__file__).parent.parent
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--no-site-packages",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ]
    said = subprocess.run(
        [*command, Path("use.py").absolute(), "--cache-dir", Path("cache").absolute(), "--config-file="],
        cwd=root,
        capture_output=True,
        text=True,
    ).stdout
    errors = [line for line in said.splitlines() if ": error:" in line]
    assert len(errors) == 2 and '"lrr"' in errors[0] and '"steps"' in errors[1], said
