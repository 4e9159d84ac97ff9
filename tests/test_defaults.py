"""The rules for the rate and the length, and that a run keeps what they chose."""

import copy
import random
import string
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny import animals, notes, pairs, points, same, saved, stop_at, transformer
from torch import nn

from trainkit import Callback, Config, Task, classify, dpo, finetune, fit, grpo, open_run, train
from trainkit.core.defaults import resolve
from trainkit.core.task import Traits
from trainkit.recipes.dpo import Dpo
from trainkit.recipes.finetune import Finetune
from trainkit.recipes.grpo import Grpo

QUIET = {"progress": False, "device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize(("kind", "theirs"), [(Finetune, "SFTConfig"), (Dpo, "DPOConfig"), (Grpo, "GRPOConfig")])
def test_billions_of_weights_get_the_rate_of_trl(kind, theirs):
    import trl

    with torch.device("meta"):
        task = Task(transformers.LlamaForCausalLM(transformers.LlamaConfig()), None)  # 7B
    task.traits = Traits(pretrained=True, lr_factor=kind.rates[0] / 1e-3, lr_fall=kind.rate_falls[0])
    assert resolve(Config(device="cpu"), task).lr == getattr(trl, theirs).learning_rate


def test_the_first_step_of_an_adapter_does_not_grow_with_its_rank(tokenizer):
    def step(lora):
        model = transformer("llama", hidden_size=128)
        run = finetune(model, pairs(), 0, tokenizer=tokenizer, lora=lora, steps=1, schedule="constant", **QUIET)
        layers = [layer for layer in run.model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
        gradient = torch.cat([layer.get_delta_weight("default").flatten() for layer in layers])
        return gradient.norm().item(), run.config.lr

    (low, rate), (high, same_rate) = step(8), step(64)
    assert rate == same_rate and high < low  # with an alpha of twice the rank it would be three times as long
    assert step(peft.LoraConfig(r=64, lora_alpha=128, target_modules="all-linear"))[1] == pytest.approx(rate / 2, 0.05)


def test_small_data_gets_more_epochs_and_evaluations_unless_a_length_is_given(tokenizer):
    def run(**settings):
        return classify(transformer("bert", 2), animals(64), animals(8), tokenizer=tokenizer, **QUIET | settings)

    chosen, given = run(), run(epochs=2, lr=0.001)
    assert chosen.steps >= 40 and chosen.config.eval_every <= chosen.steps / 8 and chosen.config.patience
    assert f"lr={chosen.config.lr:g}" in notes(chosen) and f"epochs={chosen.config.epochs}" in notes(chosen)
    assert (len(given.history), given.config.lr, given.config.patience) == (8, 0.001, None)
    assert "Chose" not in notes(given)


class Scripted(Task):
    """Its evaluations are those that it is given."""

    traits = Traits(least_updates=40)

    def __init__(self, scores):
        super().__init__(nn.Linear(4, 1), points(), points())
        self.scores = iter(scores)
        self.defaults = {"metric": "f1"}

    def loss(self, model, batch, rows):
        return model(batch[0]).square().sum(), rows

    def summarise(self, totals):
        return dict(zip(("f1", "loss"), next(self.scores)))


def test_a_run_stops_by_itself_only_when_neither_the_metric_nor_the_loss_gains():
    scores = [(0.9, 0.1), (0.0, 5), (0.0, 4), *[(0.0, 3)] * 8]
    run = train(Scripted(scores), **QUIET)
    assert len(run.evals) == 9 and "stopped early" in run.reason
    assert len(train(Scripted(scores), patience=3, eval_every=4, **QUIET).evals) == 4


@pytest.mark.parametrize("way", ["by its folder", "by its call"])
def test_a_run_resumes_with_what_it_chose_when_the_rules_have_changed(tokenizer, monkeypatch, way):
    base = saved(transformer("llama"), tokenizer)
    whole = finetune(base, pairs(16), pairs(3), lora=2, **QUIET)
    finetune(base, pairs(16), pairs(3), lora=2, out="run", callbacks=[stop_at(4)], **QUIET)
    monkeypatch.setattr(Finetune, "rates", (0.1, 0.1))
    monkeypatch.setattr(Finetune, "least_updates", 0)
    monkeypatch.setattr("trainkit.models.adapters.LORA_ALPHA", 1)
    if way == "by its call":
        run = finetune(base, pairs(16), pairs(3), lora=2, out="run", resume=True, **QUIET)
    else:
        run = open_run("run").resume()
    assert run.evals == whole.evals and len(run.history) == len(whole.history) > 4
    same(run.weights(), whole.weights())


def test_fit_tells_a_pretrained_model_from_a_new_one():
    def chosen(model, **settings):
        return fit(copy.deepcopy(model), points(), **QUIET | settings).config

    model = nn.Sequential(nn.Linear(4, 1024), nn.LayerNorm(1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
    assert (chosen(model).lr, chosen(model).epochs) == (1e-3, 1)
    fit(model, points(), **QUIET)
    assert chosen(model).lr < 1e-4 and chosen(model).epochs > 1
    assert chosen(model, freeze=["0", "1", "2"]).lr == 1e-3


def test_fit_takes_a_transformers_model_with_pairs_of_tensors():
    model, ids, labels = transformer("bert", labels=2), torch.arange(40).reshape(8, 5) % 7 + 2, torch.arange(8) % 2
    with torch.no_grad():
        expected = model.eval()(ids, labels=labels)
    first = fit(model, (ids, labels), (ids, labels), steps=2, **QUIET).evals[0]
    assert first["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    assert first["accuracy"] == (expected.logits.argmax(1) == labels).float().mean()


def test_simpo_gets_the_beta_of_its_authors_and_a_resume_keeps_its_own(tokenizer):
    rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " dog"} for row in pairs()]

    def run(**settings):
        return dpo(transformer("llama"), rows, 0, tokenizer=tokenizer, **QUIET | {"steps": 1} | settings)

    assert run(loss="simpo").history[0]["loss"] == run(loss="simpo", beta=2).history[0]["loss"]
    assert run().task.arguments.beta == run(loss="simpo", beta=0.1, out="run").task.arguments.beta == 0.1
    assert run(loss="simpo", out="run", resume=True, steps=2).task.arguments.beta == 0.1


def test_grpo_learns_nothing_from_answers_that_its_own_limit_has_cut(tokenizer):
    def trained(reward, **settings):
        model = transformer("llama")
        with torch.no_grad():  # it ends about half of its answers in time
            model.get_input_embeddings().weight[:, 0] = 2.0
            model.get_output_embeddings().weight[1, 0] = 0.9
        rows = [{"prompt": "say"}] * 4
        run = grpo(model, rows, 0, tokenizer=tokenizer, reward=reward, max_length=8, steps=1, **QUIET | settings)
        assert 0.1 < run.history[0]["cut_off"] < 0.9
        return run

    def reward(completion_ids, **_):
        return [ids[0] % 5 for ids in completion_ids]

    def other_for_cut(completion_ids, **_):
        return [ids[0] % 5 if ids[-1] == tokenizer.eos_token_id else -ids[-1] for ids in completion_ids]

    run = trained(reward)
    assert run.history[0]["grad_norm"] > 0 and run.task.arguments.max_new_tokens == 512
    same(run.model, trained(other_for_cut).model)
    for settings in [{"max_new_tokens": 6}, {"learn_from_cut": True}]:
        norms = [trained(each, **settings).history[0]["grad_norm"] for each in (reward, other_for_cut)]
        assert norms[0] != norms[1]


@pytest.fixture
def rote(tokenizer):
    """A call on 40 rows whose labels can only be learned by heart, and those rows."""
    base = saved(transformer("bert", 2), tokenizer)
    draw = random.Random(0)
    rows = [{"text": "".join(draw.choices(string.ascii_letters, k=6)), "label": "ab"[n % 2]} for n in range(40)]
    return partial(classify, base, rows, lr=0.01, fit_head=False, calibrate=False, **QUIET), rows


def test_held_out_rows_are_learned_in_the_end_and_scored_before_that(rote):
    call, rows = rote
    first, without = call(out="run"), call(valid=0.1)
    assert first.evals == without.evals and not without.records.final.exists()
    held = list(first.task.texts)
    for run in (first, open_run("run")):
        before = run.at(run.step)
        assert run.evaluate(held)["loss"] < 0.9 * before.evaluate(held)["loss"]
        assert run.evaluate() == pytest.approx(run.best)
        assert run.predict().equals(before.predict()) and run.mistakes().equals(before.mistakes())
        assert run.verdict().scores["value"] == run.best["accuracy"]
        same(run.model, first.weights())
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(first.export())
    same(exported, first.model)

    same(first.resume().model, exported)
    longer = first.resume(steps=len(first.history) + 1)
    assert not longer.records.final.exists()
    same(longer.model, longer.weights(longer.step))


def test_a_final_pass_that_is_stopped_is_done_again(rote):
    class StopInPass(Callback):
        def before_step(self, training):
            if training.config.epochs == 1 and training.step == 1:
                open_run("run").stop()

    call, _ = rote
    whole, run = call(), call(out="run", callbacks=[StopInPass()])
    assert run.status == "stopped"
    same(run.model, whole.weights(whole.step))
    same(open_run("run").resume().model, whole.model)
    run.delete()
    assert not Path("run").exists()


@pytest.mark.long
@pytest.mark.parametrize("lora", [None, 2])
def test_two_processes_make_the_final_pass_of_one(rote, lora):
    call, _ = rote
    one, two = (call(processes=count, lora=lora, lr=1e-3, optimizer="sgd") for count in (1, 2))
    assert two.records.final.exists() and one.step == two.step
    same(one.weights(), two.weights(), 1e-4)
