"""Checks that need CUDA: make test PYTEST=--gpu."""

import pytest
import torch
from tiny import animals, mlp, pairs, points, same, saved, stop_at, transformer

from trainkit import classify, detect_hardware, finetune, fit, list_optimizers

pytestmark = pytest.mark.gpu
SETTINGS = {"steps": 4, "lr": 0.003, "optimizer_options": {"eps": 1e-3}, "progress": False}


def losses(run):
    return [record["loss"] for record in run.history]


def test_the_gpu_is_preferred_and_every_optimizer_steps():
    assert detect_hardware().best.name == "cuda:0" and list_optimizers("cuda").works.all()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("recipe", "family", "rows"), [(finetune, "llama", pairs()), (classify, "bert", animals())])
def test_the_fast_path_on_a_gpu_follows_the_plain_one_on_the_cpu(tokenizer, precision, recipe, family, rows):
    base = saved(transformer(family, labels=2 if recipe is classify else None), tokenizer)
    expected = recipe(base, rows, device="cpu", precision="fp32", fast=False, **SETTINGS)
    assert losses(recipe(base, rows, device="cuda", precision=precision, **SETTINGS)) == pytest.approx(
        losses(expected), 0.03
    )


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_run_moves_from_the_cpu_to_the_gpu(optimizer):
    settings = SETTINGS | {"optimizer": optimizer, "precision": "fp32", "device": "cpu"}
    run = fit(mlp(0, 2048), points(), callbacks=[stop_at(2)], **settings).resume(device="cuda")
    assert losses(run) == pytest.approx(losses(fit(mlp(0, 2048), points(), **settings)), 0.01)


@pytest.mark.parametrize("shard", [False, True])
def test_two_gpus_match_one(tokenizer, shard):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    base, settings = saved(transformer("llama"), tokenizer), SETTINGS | {"precision": "fp32"}
    alone = finetune(base, pairs(), **settings)
    same(finetune(base, pairs(), processes=2, shard=shard, **settings).weights(), alone.weights(), 1e-4)
