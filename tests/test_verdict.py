"""The verdict: a healthy run gets one line, each planted fault is found, and the call that is named helps."""

import json
import random
import re

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from tiny import EXACT, mlp, points, same, saved, stop_at, transformer, untimed
from torch import nn

from trainkit import Callback, RunError, Task, classify, finetune, fit, open_run, train
from trainkit.registry import GUESSES
from trainkit.runs.folder import Folder
from trainkit.runs.verdict import kept_verdict
from trainkit.views.live import LivePlot

QUIET = {"device": "cpu", "progress": False}
KINDS = {"cat": "feline", "dog": "canine", "the": "article"}


def kinds(verdict):
    return [finding["kind"] for finding in verdict.findings]


def text_of(verdict, kind):
    (text,) = [finding["text"] for finding in verdict.findings if finding["kind"] == kind]
    return text


def advised(run, kind):
    """What the call in a finding gives."""
    return eval(re.search(r"`(run\..*?)`", text_of(run.verdict(), kind))[1], {"run": run})


def fitted(rows=400, held=200, **settings):
    return fit(mlp(0), points(rows), points(held, 1), **{"steps": 300, "lr": 0.02} | QUIET | settings)


def tickets(count, start=0):
    words = list(KINDS)
    return [
        {"text": f"{words[n % 3]} " * 3 + f"<i>{n}", "label": KINDS[words[n % 3]]} for n in range(start, start + count)
    ]


def classified(tokenizer, rows, valid, **settings):
    model = transformer("bert", labels=3)
    return classify(
        model, rows, valid, tokenizer=tokenizer, **{"steps": 20, "lr": 1e-3, "fit_head": True} | EXACT | settings
    )


def test_a_healthy_run_gets_one_line_with_its_interval(capsys):
    run = fitted(metric="accuracy", progress=True)
    verdict, (x, y) = run.verdict(), points(200, 1)
    right = int((run.model(x).argmax(1) == y).sum())
    low, high = binomtest(right, 200).proportion_ci(method="wilson")
    commonest = points(400)[1].mode().values
    expected = {"value": right / 200, "low": low, "high": high, "rows": 200, "before": run.evals[0]["accuracy"]}
    expected |= {"metric": "accuracy", "baseline": float((y == commonest).float().mean())}
    assert verdict.scores == pytest.approx(expected, abs=1e-6) and verdict.findings == [] and verdict.suspects.empty
    assert "\n" not in str(verdict) and "also chose the checkpoint" in str(verdict)
    assert capsys.readouterr().out.endswith(f"{verdict}\n")

    fair = run.verdict(test=points(300, 2))
    assert fair.scores["rows"] == 300 and fair.scores["value"] == run.evaluate(points(300, 2))["accuracy"]
    assert "chose" not in str(fair) and kept_verdict(run) == fair and run.verdict() == verdict


def test_a_rate_that_is_too_low_gains_nothing_and_the_advice_helps():
    run = fitted(lr=1e-7, steps=100)
    assert kinds(run.verdict())[0] == "no_gain"
    assert "no_gain" not in kinds(advised(run, "no_gain").verdict())


def test_a_run_that_is_too_short_is_still_improving_until_it_is_resumed():
    run = fitted(lr=0.003, steps=60)
    before = run.verdict()
    assert kinds(before) == ["undertrained"]
    assert advised(run, "undertrained").verdict().scores["high"] < before.scores["low"]


def test_a_late_gain_in_a_metric_is_judged_by_the_rows_that_showed_it(monkeypatch):
    monkeypatch.setattr(Folder, "starts_fitted", True)  # so that the metric counts, and not the loss
    settings = {"lr": 0.001, "steps": 30, "eval_every": 10, "schedule": "constant", "metric": "accuracy"}
    many, few = fitted(held=2000, **settings), fitted(held=30, **settings)
    assert few.evals[-1]["accuracy"] > few.evals[-2]["accuracy"] + 0.05
    assert "undertrained" in kinds(many.verdict())
    assert "undertrained" not in kinds(few.verdict(test=points(2000, 2)))


@pytest.mark.parametrize(("accuracy", "found"), [([0.5, 0.8, 0.8, 0.8], []), ([0.5, 0.6, 0.7, 0.8], ["undertrained"])])
def test_a_falling_loss_calls_for_more_steps_only_while_the_accuracy_gains(accuracy, found):
    class Scripted(Callback):
        def after_eval(self, training, record):
            record["accuracy"] = accuracy[training.step // 10]

    run = fitted(lr=0.003, steps=30, eval_every=10, schedule="constant", callbacks=[Scripted()])
    assert kinds(run.verdict()) == found


def test_an_accuracy_that_only_the_last_evaluation_has_is_no_obstacle():
    class Last(Callback):
        def after_eval(self, training, record):
            if training.step < 30:
                del record["accuracy"]

    run = fitted(lr=0.003, steps=30, eval_every=10, schedule="constant", callbacks=[Last()])
    assert kinds(run.verdict()) == ["undertrained"]


def test_overfitting_is_found_unless_the_run_stopped_in_time():
    x, y = points(60)
    y[::3] = (y[::3] + 1) % 3
    settings = {"steps": 400, "eval_every": 20, "lr": 0.02} | QUIET
    assert "overfit" in kinds(fit(mlp(0, 64), (x, y), points(200, 1), **settings).verdict())
    assert "overfit" not in kinds(fit(mlp(0, 64), (x, y), points(200, 1), patience=2, **settings).verdict())


def test_targets_that_cannot_be_learned_do_not_beat_their_mean():
    torch.manual_seed(0)
    x, y = torch.randn(300, 4), 3 + torch.randn(300, 1)
    verdict = fit(nn.Linear(4, 1), (x[:20], y[:20]), (x[20:], y[20:]), steps=100, lr=0.2, **QUIET).verdict()
    assert kinds(verdict)[:2] == ["no_gain", "below_baseline"] and "the mean" in verdict.findings[0]["text"]
    assert verdict.scores["baseline"] == pytest.approx(float((y[20:] - y[:20].mean()).square().mean()))


def test_few_rows_and_leaks_in_tensors():
    run = fitted(held=15, metric="accuracy")
    assert kinds(run.verdict()) == ["few_rows"] and run.verdict(test=points(200, 2)).findings == []
    seen = [torch.cat([old[:50], new]) for old, new in zip(points(400), points(150, 2))]
    assert text_of(run.verdict(test=tuple(seen)), "leak").startswith("50 of the 200 test rows")


def test_without_validation_there_is_no_score_until_test_rows_are_given():
    run = fit(mlp(0), points(400), steps=100, lr=0.02, **QUIET)
    assert (run.verdict().scores, run.verdict().findings) == ({}, []) and "no score" in str(run.verdict())
    scores = run.verdict(test=points(100, 1)).scores
    assert scores["high"] < scores["before"]


class Own(Task):
    def loss(self, model, batch, rows):
        return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), rows

    def review(self, review):
        torch.rand(3), np.random.rand(), random.random()
        review.find("my_own", "A <b>finding</b>.")
        if review.thorough:
            review.baseline("an oracle", {"loss": 0.0})


class Clumsy(Own):
    def review(self, review):
        raise KeyError("a slip")


def test_a_task_adds_to_its_verdict_and_changes_no_random_number(monkeypatch):
    def trained():
        run = train(Own(mlp(), points(100), points(100, 1)), steps=150, lr=0.03, **QUIET)
        return run, torch.rand(1), np.random.get_state()[1:3], random.getstate(), run.model.training

    run, *after = trained()
    assert kinds(kept_verdict(run)) == ["my_own"] and kinds(run.verdict()) == ["below_baseline", "my_own"]
    assert "<b>" not in run.verdict()._repr_html_()
    monkeypatch.setitem(GUESSES, "first verdict", lambda *given: None)
    plain, *expected = trained()
    np.testing.assert_equal(after, expected)
    assert untimed(plain) == untimed(run) and kept_verdict(plain) is None
    same(plain.model, run.model)


def test_a_review_that_fails_costs_the_run_nothing():
    run = train(Clumsy(mlp(), points(100), points(100, 1)), steps=150, lr=0.03, **QUIET)
    assert run.status == "finished" and kept_verdict(run).scores["rows"] == 100
    with pytest.raises(KeyError, match="a slip"):
        run.verdict()


def test_it_is_kept_for_a_run_that_is_opened_without_its_code_and_renewed_by_a_resume():
    run = fitted(callbacks=[stop_at(20)])
    first = open_run(run.folder).verdict()
    assert first.scores == run.verdict().scores and first.scores["value"] == run.best["loss"]
    assert kept_verdict(run.resume()).scores["value"] == run.best["loss"] < first.scores["value"]
    (run.folder / "verdict.json").write_text("{half")
    assert run.trim(weights=False).verdict().scores["value"] == run.best["loss"]
    run.delete()
    assert not run.folder.exists()


@pytest.mark.parametrize("how", [{"background": True}, pytest.param({"processes": 2}, marks=pytest.mark.long)])
def test_a_worker_leaves_the_verdict_before_the_run_counts_as_ended(how):
    run = fitted(steps=50, **how)
    if "background" in how:
        with pytest.raises(RunError, match="still training"):
            run.verdict()
    scores = kept_verdict(run.wait()).scores
    assert scores["low"] < scores["value"] == run.best["loss"] < scores["high"] and scores["rows"] == 200


def test_a_messy_file_gets_its_findings_on_the_page_and_in_the_card(tokenizer):
    rows, valid = tickets(300), tickets(100, 1000)
    wrong = list(range(0, 300, 11))
    for number in wrong:
        rows[number] = rows[number] | {"label": rows[number + 1]["label"]}
    rows += [{"text": rows[n]["text"] + "!", "label": rows[n + 1]["label"]} for n in (2, 3, 4)]
    run = classified(tokenizer, rows + valid[:20], valid, lr=1e-4)
    said = "\n".join(event.get("text", "") for event in run.events)
    assert "copies of others: 3" in said and "conflicting labels: 3" in said and "also in training: 20" in said

    assert kinds(kept_verdict(run)) == ["leak", "wrong_labels", "conflict"]
    verdict = open_run(run.folder).verdict()
    assert kinds(verdict) == ["leak", "wrong_labels", "conflict"] and "20 of the 100" in text_of(verdict, "leak")
    suspects = verdict.suspects.head(len(wrong) + 3)
    assert set(suspects.index - 1) == {*wrong, 300, 301, 302}  # rows are counted from 1
    for row in suspects.itertuples():
        assert {"text": row.text, "label": row.label} == rows[row.Index - 1]
        assert row.suggested == KINDS[row.text[:3]]

    page = LivePlot(run)
    page.poll()
    html = page.alerts.value
    page.close()
    assert verdict.headline in html and "&lt;i&gt;" in html and "<i>" not in html
    assert "<style" not in html  # the page hides a widget that has one
    card = (run.export() / "README.md").read_text()
    assert verdict.headline in card and "`run.verdict().suspects" in card
    assert not re.search("cat cat|dog dog|the the", card)


def test_a_fitted_head_need_not_gain_but_a_model_below_it_is_told(tokenizer):
    rows, valid = tickets(90), tickets(60, 1000)
    assert classified(tokenizer, rows, valid).verdict().findings == []
    assert kinds(classified(tokenizer, rows, valid, lr=1e-9).verdict()) == ["no_gain"]
    verdict = classified(tokenizer, rows, valid, lr=1e-9, fit_head=False).verdict(test=tickets(60, 2000))
    assert verdict.scores["baseline"] > 0.95 and "frozen encoder" in text_of(verdict, "below_baseline")


def test_a_language_model_lists_its_rows_with_the_highest_loss(tokenizer):
    rows = [{"prompt": f"say {n} word", "completion": " cat cat"} for n in range(40)]
    rows[7]["completion"] = " dog the"
    base = saved(transformer("llama"), tokenizer)
    run = finetune(base, rows, 0, steps=15, lr=0.01, **EXACT)
    first = open_run(run.folder).verdict().suspects.iloc[0]
    assert (first.text, first.label, first.suggested) == ("say 7 word", "dog the", "cat cat")
    assert first.loss == pytest.approx(run.evaluate([rows[7]])["loss"], rel=1e-4)
    assert json.loads((run.folder / "verdict.json").read_text())["validation"]["thorough"]
