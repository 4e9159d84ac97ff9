"""The real trackers, offline."""

import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import EXACT, mlp, points, stop_at

from trainkit import fit


def test_both_trackers_get_the_settings_and_metrics_and_continue_on_resume():
    settings = EXACT | {"steps": 6, "lr": 0.0123, "trackers": ["wandb", "tensorboard"], "out": "run", "resume": True}

    def twice(training, record):
        training.log(twice=2 * record["step"])

    fit(mlp(), points(), points(), callbacks=[twice, stop_at(3)], name="a named run", **settings)
    run = fit(mlp(), points(), points(), callbacks=[twice], name="a named run", **settings)

    board = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        [record["loss"] for record in run.history]
    )
    assert [event.value for event in board.Scalars("train/twice")] == [2, 4, 6, 8, 10, 12]
    assert board.Scalars("valid/accuracy")[-1].value == pytest.approx(run.evals[-1]["accuracy"])

    files = list(run.folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1  # one run id, however many stretches
    content = b"".join(file.read_bytes() for file in files)
    assert b"a named run" in content and b"train/twice" in content
    assert b"0.0123" in content and all(repr(record["loss"]).encode() in content for record in run.history)


def test_a_missing_tracker_warns_and_training_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.warns(UserWarning, match="Install the wandb"):
        assert fit(mlp(), points(), trackers="wandb", **EXACT).status == "finished"
