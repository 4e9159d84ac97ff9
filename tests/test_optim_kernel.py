"""The CPU kernel against bitsandbytes and against its plain twin."""

import copy
import platform

import numba
import pytest
import torch
from torch import nn

from trainkit.optim import OPTIMIZERS, cpu_step, make_optimizer, runtime
from trainkit.optim.quantization import levels

NAMES = [name for name, row in OPTIMIZERS.items() if row.bits == 8 and not row.paged]


def matrix(dtype=torch.float32, shape=(131, 77)):  # 39 blocks and a ragged one
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))


def advance(weight, optimizer, seeds):
    for seed in seeds:
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)).to(weight.dtype)
        optimizer.step()
    return optimizer.state[weight]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("first", "second"), [("numba", "bnb"), ("bnb", "numba"), ("numba", "torch")])
@pytest.mark.parametrize("name", NAMES)
def test_state_moves_between_backends_and_a_step_agrees_within_a_level(name, first, second, dtype):
    hyper = {"lr": 0.01, "weight_decay": 0.0 if name == "adam8bit" and second != "torch" else 0.1}
    weight = matrix(dtype)
    optimizer = make_optimizer([weight], name, backend=first, **hyper)
    advance(weight, optimizer, range(1, 4))
    twin = copy.deepcopy(weight)
    other = make_optimizer([twin], name, backend=second)
    other.load_state_dict(optimizer.state_dict())
    one, two = advance(weight, optimizer, [9]), advance(twin, other, [9])
    torch.testing.assert_close(weight, twin)
    assert (weight != twin).float().mean() < (0.001 if dtype == torch.bfloat16 else 0.5)  # the same rounding
    assert one.keys() == two.keys()
    for slot in [key[-1] for key in one if key.startswith("state")]:
        torch.testing.assert_close(one["absmax" + slot], two["absmax" + slot])
        codes = [state["state" + slot].int() for state in (one, two)]
        close = (codes[0] - codes[1]).abs() <= 1
        if second != "torch":  # on CPU, bitsandbytes first rounds each share to a grid of 2 / 65535
            close |= (one["qmap" + slot][codes[0]] - two["qmap" + slot][codes[1]]).abs() < 2 / 65535
        assert close.all()


@pytest.mark.parametrize("signed", [True, False])
def test_every_level_and_what_lies_between(signed):
    from bitsandbytes.functional import create_dynamic_map

    table = create_dynamic_map(signed=signed)
    assert torch.equal(levels(signed), table)
    shares = torch.logspace(-9, 0, 256 * 63).flip(0).view(256, 63).T.clone()
    shares[:, 0] = 1
    shares[::2] *= -1 if signed else 1
    shares = torch.cat([table[None], shares])
    weight = nn.Parameter(torch.zeros_like(shares))
    weight.grad = shares if signed else shares.sqrt()
    optimizer = make_optimizer([weight], "adamw8bit", backend="numba", betas=(0.0, 0.0))
    optimizer.step()
    codes = optimizer.state[weight]["state1" if signed else "state2"].long()
    nearest = (shares[..., None] - table).abs().argmin(-1)
    assert codes[0].tolist() == list(range(256))
    assert (codes - nearest).abs().max() <= 1 and (codes != nearest)[shares.abs() > 1e-3].float().mean() < 0.03
    assert torch.equal(table[codes].sign(), shares.sign())


@pytest.mark.parametrize("name", NAMES)
def test_loss_curves_agree_over_200_steps(name):
    curves = []
    for backend in ("numba", "bnb"):
        torch.manual_seed(0)
        model, teacher = nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 64)), torch.randn(64, 64) / 8
        optimizer, losses = (
            make_optimizer(model, name, backend=backend, lr={"sgd8bit": 0.3, "lion8bit": 3e-4}.get(name)),
            [],
        )
        for inputs in torch.randn(200, 32, 64):
            optimizer.zero_grad()
            losses.append((model(inputs) - inputs @ teacher).square().mean())
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    assert curves[0][-10:].mean() < 0.8 * curves[0][:10].mean()
    torch.testing.assert_close(*curves, rtol=0.02, atol=0)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", NAMES)
def test_blocks_without_gradient_stay_as_they_are(name, backend):
    weight = matrix(shape=(20, 256))
    optimizer = make_optimizer([weight], name, backend=backend, weight_decay=0)
    weight.grad = torch.zeros(20, 256)
    weight.grad[0, :9] = 1
    for _ in range(3):
        optimizer.step()
    assert torch.equal(weight != matrix(shape=(20, 256)), weight.grad != 0)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_small_second_moment_does_not_throw_the_weight(backend):
    weight = nn.Parameter(torch.zeros(16, 256))
    optimizer = make_optimizer([weight], "adamw8bit", backend=backend)
    weight.grad = torch.full((16, 256), 1e-4)
    weight.grad[:, 0] = 1
    optimizer.step()
    weight.grad.zero_()
    optimizer.step()
    assert weight.abs().max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_gradient_shows_in_the_weight(dtype):
    weight = matrix(dtype)
    weight.grad = torch.ones_like(weight)
    weight.grad[3, 3] = torch.nan
    make_optimizer([weight], "adamw8bit", backend="numba").step()
    assert torch.equal(weight.isnan(), weight.grad.isnan())


def test_any_thread_count_and_either_pool_give_the_same_bits(monkeypatch):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3, 2):
            if threads == 2:
                monkeypatch.setattr(runtime, "_torch_pool", lambda: None)
            torch.set_num_threads(threads)
            weight = matrix(shape=(701, 501))
            state = advance(weight, make_optimizer([weight], "adamw8bit", backend="numba"), [1, 2])
            assert torch.get_num_threads() == threads
            results.append((weight, state["state1"], state["state2"], state["absmax2"]))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@pytest.mark.parametrize("change", [torch.Tensor.half, torch.Tensor.double, lambda weight: weight.T.contiguous().T])
def test_other_dtypes_and_layouts_take_the_plain_path(change):
    weight, twin = nn.Parameter(change(matrix().data)), matrix()
    for each in (weight, twin):
        advance(each, make_optimizer([each], "adamw8bit", backend="numba", lr=0.1), [1, 2])
    assert (weight.float() - twin).abs().mean() < 1e-3


def test_autograd_notices_the_update():
    weight = matrix()
    loss = weight.square().sum()
    advance(weight, make_optimizer([weight], "adamw8bit", backend="numba"), [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiles_to_vector_code_even_with_nowhere_to_cache(monkeypatch):
    def unwritable(*args):
        raise RuntimeError("no locator available")

    monkeypatch.setattr(numba.core.ccallback.CFunc, "enable_caching", unwritable)
    code = runtime.Kernel.code.func(cpu_step._step_blocks).inspect_llvm()
    assert "atomicrmw" in code
    if platform.machine() == "x86_64":
        assert "llvm.sqrt.v" in code and "llvm.smin.v" in code  # the update, and the encoder's lines
