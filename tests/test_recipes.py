"""classify, pretrain, self_train and the looped task."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn.metrics import accuracy_score, f1_score
from tiny import EXACT, ONE_SGD_STEP, animals, notes, same, saved, stop_at, transformer, untimed

from trainkit import (
    Callback,
    LoopedTransformer,
    classify,
    estimate,
    open_run,
    pretrain,
    self_train,
    train_looped,
)
from trainkit.backends.cpu import rowwise


@pytest.mark.parametrize(("family", "fast"), [("bert", True), ("distilbert", True), ("roberta", True), ("gpt2", True)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_classifiers_gradient_is_that_of_plain_transformers(tokenizer, family, fast, checkpointing):
    model, rows, padding = transformer(family, labels=2, pad_token_id=1), animals(9), copy.deepcopy(tokenizer)
    padding.pad_token, reference = padding.eos_token, copy.deepcopy(model)
    batch = padding([row["text"] for row in rows], padding=True, return_tensors="pt")
    reference(**batch, labels=torch.arange(9) % 2).loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    run = classify(
        model, rows, 0, tokenizer=tokenizer, micro_batch_size=5, activation_checkpointing=checkpointing, **ONE_SGD_STEP
    )
    assert run.task.fast is fast and model.config.id2label == reference.config.id2label
    same(model, reference, 1e-5)


@pytest.mark.parametrize("extra", [{}, {"lora": 4}])
def test_metrics_predictions_and_the_export_agree(tokenizer, extra):
    base, held = saved(transformer("bert", labels=5), tokenizer), animals(60)[40:]
    held[0] = {"text": "=dog", "label": "feline"}

    def felines(true, predicted):
        return np.mean(predicted == "feline")

    run = classify(base, animals(), held, metrics=felines, steps=40, lr=0.005, **EXACT, **extra)
    table, true = open_run(run.folder).predict(held, csv="out.csv"), [row["label"] for row in held]
    assert run.best["accuracy"] == accuracy_score(true, table.label) >= 0.9 and run.evaluate(held) == run.best
    assert run.best["f1"] == pytest.approx(f1_score(true, table.label, average="macro"))
    assert run.best["felines"] == np.mean(table.label == "feline") and pd.read_csv("out.csv").text[0] == "'=dog"
    assert list(open_run(run.folder).mistakes().index) == [n + 1 for n in range(20) if table.label[n] != true[n]]
    assert run.plot_confusion().axes and len(run.predict("one text")) == 1
    answers = transformers.pipeline("text-classification", str(run.export("export")))(list(table.text))
    assert [answer["label"] for answer in answers] == list(table.label)
    assert [answer["score"] for answer in answers] == pytest.approx(list(table.confidence), abs=1e-4)


def test_pairs_regression_and_integer_labels(tokenizer):
    base = saved(transformer("bert", labels=2), tokenizer)
    rows = [{"sentence1": f"word {n}", "sentence2": "cat" if n % 2 else "dog", "score": n % 2 + 0.5} for n in range(40)]
    run = classify(base, rows, 0.2, steps=60, lr=0.005, **EXACT)
    assert run.best["mse"] < 0.05 and run.best["correlation"] > 0.9 and run.config.direction == "min"
    assert run.predict([{"sentence1": "word", "sentence2": "cat"}]).label[0] == pytest.approx(1.5, abs=0.3)
    run = classify(
        base, [row | {"label": 7 if row["label"] == "feline" else 10} for row in animals()], steps=40, lr=0.005, **EXACT
    )
    assert open_run(run.folder).predict(["cat 1", "dog 2"]).label.tolist() == [7, 10]


def test_an_unseen_validation_label_is_named_with_its_row(tokenizer):
    Path("valid.csv").write_text("text,label\ncat,feline\ncow,bovine\n")
    with pytest.raises(ValueError, match="valid.csv, row 2.*'bovine'"):
        classify(transformer("bert", labels=2), animals(), "valid.csv", tokenizer=tokenizer, **EXACT)


def test_a_recipe_takes_the_argument_that_the_reader_asks_for(tokenizer):
    Path("rows.csv").write_text("text~label\nкот~кошка\nпёс~собака\n", encoding="koi8-r")
    run = classify(
        transformer("bert", labels=2), "rows.csv", 0, tokenizer=tokenizer, encoding="koi8-r", sep="~", **EXACT
    )
    assert run.task.labels == ["кошка", "собака"]


TEXT = "".join(f"line {n} of the text, é\n" for n in range(150))
SMALL = EXACT | {"layers": 1, "heads": 2, "width": 16, "max_length": 16, "batch_size": 4, "steps": 6, "lr": 0.01}


@pytest.mark.parametrize(
    ("architecture", "kind"), [("gpt2", "char"), ("llama", "bpe"), (transformer("qwen2").config, None)]
)
def test_pretraining_resumes_exports_and_validates_on_the_end_of_the_text(tokenizer, architecture, kind):
    Path("text.txt").write_text(TEXT)
    settings = SMALL | {"architecture": architecture, "tokenizer": kind or tokenizer, "vocab_size": 300}
    whole = pretrain("text.txt", 0.1, **settings)
    pretrain("text.txt", 0.1, out="run", callbacks=[stop_at(3)], **settings)
    run = open_run("run").resume()
    same(run.model, whole.model)
    assert {record["tokens"] for record in run.history} == {64} and "parameters" in notes(run)

    model, words = (
        auto.from_pretrained(run.export("export"))
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = torch.tensor(words.encode(TEXT, add_special_tokens=False) + [words.eos_token_id])
    end = ids[int(0.9 * len(ids)) :]
    logits = torch.cat([model(part[None]).logits[0] for part in end[:-1].split(16)])
    assert run.best["perplexity"] == pytest.approx(math.exp(F.cross_entropy(logits, end[1:]).item()), 1e-4)
    assert run.evaluate([TEXT])["loss"] > 0 and isinstance(run.generate("line", max_new_tokens=30), str)


@pytest.mark.parametrize("extra", [{}, {"activation_checkpointing": True, "micro_batch_size": 3}])
def test_pretraining_through_fused_layers_makes_the_plain_update(monkeypatch, extra):
    calls, backward = [], rowwise._Activation.backward
    monkeypatch.setattr(rowwise._Activation, "backward", lambda *given: calls.append(1) or backward(*given))
    settings = SMALL | ONE_SGD_STEP | extra | {"layers": 2}
    plain = pretrain(["to be, or not to be " * 40], 0, fast=False, **settings)
    assert not calls
    fast = pretrain(["to be, or not to be " * 40], 0, **settings)
    assert calls and fast.history[0]["loss"] == pytest.approx(plain.history[0]["loss"], 1e-6)
    same(fast.model, plain.model, 1e-5)


@pytest.mark.parametrize("extra", [{}, {"activation_checkpointing": True, "micro_batch_size": 3}])
def test_classifying_through_fused_layers_makes_the_plain_update(tokenizer, monkeypatch, extra):
    calls, backward = [], rowwise._Activation.backward
    monkeypatch.setattr(rowwise._Activation, "backward", lambda *given: calls.append(1) or backward(*given))
    settings = ONE_SGD_STEP | extra | {"tokenizer": tokenizer, "batch_size": 6}
    plain, fast = (classify(transformer("bert", 2), animals(6), 0, fast=fast, **settings) for fast in (False, True))
    assert len(calls) == fast.model.config.num_hidden_layers * (2 if extra else 1)
    same(fast.model, plain.model, 1e-5)


def test_a_second_process_compiles_no_kernel_and_a_recipe_limits_onednns():
    script = f"""
import os
from trainkit import pretrain
from trainkit.backends.cpu import attention, rowwise
pretrain(["to be, or not to be " * 40], 0, **{SMALL!r})
kernels = [attention._attend, rowwise._add, rowwise._normalise, rowwise._normalise_back, rowwise._activate]
print([vars(kernel)["code"].cache_hits for kernel in kernels], os.environ["LRU_CACHE_CAPACITY"])
"""
    pretrain(["to be, or not to be " * 40], 0, **SMALL)
    environment = {name: value for name, value in os.environ.items() if name != "LRU_CACHE_CAPACITY"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.stdout.endswith("[1, 1, 1, 1, 1] 128\n"), result.stderr


def test_the_sparse_gradient_of_tied_embeddings_never_reaches_the_optimizer():
    class Check(Callback):
        def after_update(self, training, record):
            assert training.optimizer.defaults["fused"] and not any(p.grad.is_sparse for p in training.parameters)

    run = pretrain(["to be, or not to be " * 40], 0, callbacks=[Check()], micro_batch_size=3, **SMALL)
    assert len(run.history) == 6 and "forward" not in vars(run.model.get_input_embeddings())


def test_pretraining_takes_an_endless_stream_a_module_and_never_a_stale_cache():
    def endless():
        while True:
            yield {"text": "abc"}

    model = LoopedTransformer(4, width=16, heads=2)
    run = pretrain(datasets.IterableDataset.from_generator(endless), 0, architecture=model, **SMALL)
    assert run.model is model and run.tokenizer.decode(run.task.train.tokens[:5]) == "abc<|endoftext|>a"
    for text in ("abab" * 20, "baba" * 20):
        Path("text.txt").write_text(text)
        run = pretrain("text.txt", 0, **SMALL)
        assert run.tokenizer.decode(run.task.train.tokens[:-1]) == text


def test_many_documents_are_held_out_whole():
    run = pretrain([f"document {n}" for n in range(400)], 0.1, **SMALL)
    train, valid = (
        set(run.tokenizer.decode(part.tokens).split("<|endoftext|>")) - {""}
        for part in (run.task.train, run.task.valid)
    )
    assert len(train | valid) == 400 and not train & valid and 20 < len(valid) < 60


class Scores:
    """Gives each stage's last evaluation a set score."""

    def __init__(self, scores, stop_in=None):
        self.scores, self.stop_in = scores, stop_in

    def after_eval(self, training, record):
        record["accuracy"] = self.scores[open_run(self.out).records.path.name[6:]] * (record["step"] == training.steps)

    def after_update(self, training, record):
        if open_run(self.out).records.path.name[6:] == self.stop_in and record["step"] == 2:
            training.stop()


def test_self_training_returns_the_best_round_and_resumes_inside_one(tokenizer):
    base = saved(transformer("bert", labels=2, dropout=0.1), tokenizer)

    def train(out, stop_in=None):
        script = Scores({"0": 0.5, "1": 0.7, "2": 0.6}, stop_in)
        script.out = out
        return self_train(
            base,
            animals(6),
            [row["text"] for row in animals(26)[6:]],
            animals(8),
            top=0.5,
            rounds=5,
            steps=4,
            batch_size=4,
            lr=0.005,
            out=out,
            resume=True,
            callbacks=[script],
            **EXACT,
        )

    whole = train("whole")
    assert [(each["accuracy"], each["pseudo_labels"]) for each in whole.rounds] == [(0.5, 0), (0.7, 10), (0.6, 10)]
    same(whole.model, open_run("whole/round-1").model)
    assert whole.best["accuracy"] == 0.7 and whole.status == "finished"

    stopped = train("run", stop_in="1")
    assert (stopped.status, len(stopped.rounds), len(stopped.history)) == ("stopped", 1, 2)
    run = train("run")
    same(run.model, whole.model)
    assert run.rounds == whole.rounds and untimed(run) == untimed(whole)


def test_self_training_with_a_threshold_a_finish_and_no_original_call(tokenizer):
    arguments = saved(transformer("bert", labels=2), tokenizer), animals(6), animals(26)[6:], animals(8)
    settings = EXACT | {"steps": 3, "rounds": 1, "finish": True}
    assert "confidence of 1" in self_train(*arguments, threshold=1, **settings).reason
    self_train(*arguments, threshold=0.5, callbacks=[stop_at(1)], out="run", **settings)
    assert [(each["folder"], each["pseudo_labels"]) for each in open_run("run").resume().rounds] == [
        ("0", 0),
        ("1-finish", 20),
    ]


@pytest.mark.long
def test_the_loops_drawn_and_the_curriculum_survive_a_resume():
    settings, drawn = (
        EXACT | {"hops": 4, "width": 16, "steps": 8, "batch_size": 8, "eval_every": 3, "threshold": 1e-9, "warmup": 0},
        [],
    )
    whole = train_looped(callbacks=[lambda training, record: drawn.append(training.model.drawn_loops)], **settings)
    train_looped(out="run", callbacks=[stop_at(5)], **settings)
    run = open_run("run").resume()
    assert untimed(run) == untimed(whole) and run.evals == whole.evals and len(set(drawn)) > 1
    assert run.task.train.stage == 4 and run.accuracy_by_depth(hops=[2, 5], loops=[1, 3, 9]).shape == (2, 3)
    assert len(run.predict([[0, 20, 21], [3, 22]])) == 2


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_activation_checkpointing_saves_memory_in_a_packed_encoder(tokenizer, family):
    model = transformer(family, labels=2, num_hidden_layers=8, pad_token_id=1)
    whole, recomputed = (
        estimate(model, animals(), tokenizer=tokenizer, steps=1, activation_checkpointing=on, **EXACT).activations
        for on in (False, True)
    )
    assert recomputed < whole / 2
