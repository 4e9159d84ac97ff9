"""A run of pretrain is the same, bit for bit, whichever of its passes were replayed."""

import gc
import weakref

import pytest
import torch
from tiny import EXACT, same, stop_at, transformer, untimed

from trainkit import estimate, estimates, open_run, pretrain, replay
from trainkit.core.task import Task
from trainkit.recipes.pretraining import Pretrain

TEXT = [" ".join(f"line {n} of {n * n}" for n in range(200))]
SMALL = EXACT | {"layers": 2, "heads": 2, "width": 16, "max_length": 16, "batch_size": 4, "steps": 8, "lr": 0.01}


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Grows by one whenever a tape is played, which includes the check of a new one."""
    played, play = [], replay.Tape.__call__
    monkeypatch.setattr(replay.Tape, "__call__", lambda tape: played.append(1) or play(tape))
    return played


def agrees_with_a_run_without_replay(settings):
    run = pretrain(TEXT, 0.1, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pretrain, "run_pass", Task.run_pass)
        plain = pretrain(TEXT, 0.1, **settings)
    same(run.model, plain.model)
    assert untimed(run) == untimed(plain)


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"architecture": "llama", "eval_every": 3},
        {"width": 128, "int16": True, "threads": 2},
        {"micro_batch_size": 1},
        {"activation_checkpointing": True},
        {"optimizer": "sgd"},  # not fused, so clipping changes the gradients in place
    ],
    ids=str,
)
def test_all_updates_but_the_first_play_the_tape(replays, extra):
    agrees_with_a_run_without_replay(SMALL | extra)
    assert len(replays) == 7


def test_resuming_is_exact_though_it_records_again(replays):
    settings = SMALL | {"width": 128, "int16": True}
    whole = pretrain(TEXT, 0, **settings)
    pretrain(TEXT, 0, out="run", callbacks=[stop_at(4)], **settings)
    same(open_run("run").resume().model, whole.model)
    assert len(replays) == 7 + 3 + 3


def freeze(training):
    training.model.transformer.h[0].requires_grad_(False)


def hook(training):
    training.model.transformer.h[0].mlp.register_forward_hook(lambda _, inputs, output: output * training.step)


def drop_out(training):
    training.model.transformer.h[1].mlp.dropout.p = 0.5


def own_loss(training):
    def loss(model, batch, rows):
        total, count = Pretrain.loss(training.task, model, batch, rows)
        return total * (1 + (training.step > 6)), count

    training.task.loss = loss


@pytest.mark.parametrize(("change", "later"), [(freeze, 3), (hook, 0), (drop_out, 0), (own_loss, 0)])
def test_a_callbacks_change_counts_from_the_next_update(replays, change, later):
    def callback(training, record):
        if record["step"] == 4:
            change(training)

    agrees_with_a_run_without_replay(SMALL | {"callbacks": [callback]})
    assert len(replays) == 3 + later


@pytest.mark.parametrize("extra", [{"architecture": transformer(dropout=0.1).config}, {"fast": False}])
def test_dropout_and_the_plain_path_are_never_replayed(replays, extra):
    agrees_with_a_run_without_replay(SMALL | extra)
    assert not replays


@pytest.mark.parametrize("limit", [100_000, 360_000], ids=["forward", "backward"])
def test_a_tape_that_grows_too_large_is_dropped_without_a_trace(replays, monkeypatch, limit):
    monkeypatch.setattr(replay, "TAPE_BYTES", limit)
    agrees_with_a_run_without_replay(SMALL)
    assert not replays and not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("limit", [100_000, 360_000, 10**7], ids=["forward", "backward", "kept"])
def test_a_tapes_memory_is_freed_without_the_garbage_collector(monkeypatch, limit):
    tapes, enter = [], replay.Tape.__enter__
    monkeypatch.setattr(replay.Tape, "__enter__", lambda tape: tapes.append(weakref.ref(tape)) or enter(tape))
    monkeypatch.setattr(replay, "TAPE_BYTES", limit)
    gc.disable()
    try:
        run = pretrain(TEXT, 0, **SMALL)
        assert len(run.history) == 8 and [tape() for tape in tapes] == [None]
    finally:
        gc.enable()


def test_an_estimate_counts_the_tape_but_not_the_time_to_record_it(monkeypatch):
    updates, sizes, play = estimates.updates, set(), replay.Tape.__call__

    def by_a_pretended_clock(training):  # 5 s to warm up, 20 s to record, and then 1 s an update
        return (record | {"seconds": seconds} for record, seconds in zip(updates(training), [5, *range(25, 32)]))

    monkeypatch.setattr(estimates, "updates", by_a_pretended_clock)
    monkeypatch.setattr(replay.Tape, "__call__", lambda tape: sizes.add(tape.bytes) or play(tape))
    plan = estimate(None, TEXT, recipe="pretrain", valid=0, **SMALL)
    monkeypatch.setattr(Pretrain, "run_pass", Task.run_pass)
    without = estimate(None, TEXT, recipe="pretrain", valid=0, **SMALL)
    assert plan.seconds == SMALL["steps"] and {plan.activations - without.activations} == sizes
