"""The optimizer table: every name trains, saves and resumes, and no setting is dropped."""

import copy
import io
import os
import subprocess
import sys
import warnings

import cloudpickle
import pytest
import torch
from torch import nn

from trainkit.optim import (
    OPTIMIZERS,
    check_optimizer,
    factory,
    find_optimizer,
    list_optimizers,
    make_optimizer,
    register_optimizer,
    state_bytes,
)
from trainkit.optim.table import _fuses

NAMES = [name for name, row in OPTIMIZERS.items() if row.rule]
pytestmark = pytest.mark.filterwarnings("ignore:.*runs unpaged")


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(65, 67), nn.LayerNorm(67), nn.Tanh(), nn.Linear(67, 3)).to(dtype)


def train(model, optimizer, steps):
    inputs = torch.randn(16, 65, generator=torch.Generator().manual_seed(1)).to(model[0].weight.dtype)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :3]).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def dtypes(optimizer):
    states = [optimizer.state[weight] for group in optimizer.param_groups for weight in group["params"]]
    return [{key: getattr(value, "dtype", type(value)) for key, value in state.items()} for state in states]


CASES = [(name, "auto") for name in NAMES] + [("adamw8bit", "bnb"), ("adamw8bit", "torch"), ("lion", "torch")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_trains_saves_and_resumes_exactly(name, backend, dtype):
    model = network(dtype)
    optimizer = make_optimizer(model, name, backend=backend)
    losses = train(model, optimizer, 8)
    assert losses[-1] < losses[0]
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed = copy.deepcopy(model)
    fresh = make_optimizer(resumed, name, backend=backend, lr=0.5)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert dtypes(fresh) == dtypes(optimizer)
    carried = cloudpickle.loads(cloudpickle.dumps((model, optimizer)))
    for pair in [(model, optimizer), (resumed, fresh), carried]:
        train(*pair, 2)
    assert torch.equal(flat(model), flat(resumed)) and torch.equal(flat(model), flat(carried[0]))


@pytest.mark.parametrize("name", NAMES)
def test_state_bytes_from_shapes_match_the_real_state(name):
    model = network()
    optimizer = make_optimizer(model, name)
    train(model, optimizer, 1)
    real = sum(value.nbytes for state in optimizer.state.values() for key, value in state.items() if key != "step")
    assert state_bytes(network().to("meta"), name) == real


@pytest.mark.parametrize("name", NAMES)
def test_every_group_follows_a_scheduler(name):
    model = network()
    optimizer = make_optimizer(model, name, lr=0.003, weight_decay=0.1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.003] * len(optimizer.param_groups)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.0)
    train(model, optimizer, 2)
    assert torch.equal(flat(model), flat(network()))


@pytest.mark.parametrize("name", [name for name in NAMES if OPTIMIZERS[name].bits == 8])
def test_twins_share_defaults_and_arithmetic(name):
    row = OPTIMIZERS[name]
    twin = OPTIMIZERS[row.rule]
    assert (row.lr, row.defaults) == (twin.lr, twin.defaults)
    results = []
    for each in (row, twin):  # tensors this small keep 32-bit state, so only the arithmetic can differ
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(65, 3))
        train(model, make_optimizer(model, each.name, weight_decay=0.5), 10)
        results.append(flat(model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", [name for name in NAMES if "bnb" in OPTIMIZERS[name].backends and "8" not in name])
def test_32_bit_backends_agree(name):
    results = []
    for backend in OPTIMIZERS[name].backends:
        model = network()
        train(model, make_optimizer(model, name, backend=backend), 3)
        results.append(flat(model) - flat(network()))
    for result in results[1:]:  # measured against the distance moved, which for Lion is only 3e-4 a weight
        assert (result - results[0]).norm() < 1e-3 * results[0].norm()


def test_muon_agrees_with_torch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 24, bias=False), nn.Linear(24, 2))
    twin, start = copy.deepcopy(model), model[0].weight.detach().clone()
    optimizers = [
        make_optimizer(model, "muon"),
        torch.optim.Muon([twin[0].weight], lr=1e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(twin[1].parameters()),
    ]
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters()):
            ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    assert (model[0].weight - twin[0].weight).norm() < 0.03 * (twin[0].weight - start).norm()  # torch's is in bf16
    torch.testing.assert_close(model[1].weight, twin[1].weight)


@pytest.mark.parametrize(("name", "share", "direction"), [("lamb", 1.0, [1.0, -1.0]), ("lars", 0.02, [1.0, -2.0])])
def test_lamb_and_lars_move_by_a_share_of_the_weights(name, share, direction):
    weight = nn.Parameter(torch.tensor([[3.0, 4.0]]))
    weight.grad, direction = torch.tensor([[10.0, -20.0]]), torch.tensor([direction])
    make_optimizer([weight], name, lr=0.1, weight_decay=0).step()
    torch.testing.assert_close(weight.data, torch.tensor([[3.0, 4.0]]) - 0.5 * share * direction / direction.norm())


@pytest.mark.parametrize("family", ["gpt2", "bert", "llama"])
def test_norms_and_biases_are_not_decayed(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    for weight in model.parameters():
        weight.data.fill_(1)
        weight.grad = torch.zeros_like(weight)
    make_optimizer(model, lr=0.5, weight_decay=1.0).step()
    for name, weight in model.named_parameters():  # a tied weight that was listed twice would end at 0.25
        spared = any(part in name.lower() for part in ("bias", "norm", "ln_"))
        assert (weight == (1.0 if spared else 0.5)).all(), name
    hidden = set(make_optimizer(model, "muon").param_groups[0]["params"])
    assert hidden and not hidden & {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


def test_frozen_and_bare_parameters():
    model = network()
    model[0].requires_grad_(False)
    assert sum(len(group["params"]) for group in make_optimizer([*model.parameters()] * 2).param_groups) == 4
    with pytest.raises(ValueError, match="nothing to optimize"):
        make_optimizer(model.requires_grad_(False))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad])
def test_plain_names_are_torchs_fused_classes(kind):
    model = network()
    optimizer = make_optimizer(model, kind.__name__)
    assert type(optimizer) is kind and optimizer.defaults["fused"]
    model[0].weight.grad = torch.ones(67, 65)
    optimizer.step()
    before = copy.deepcopy(model)
    train(model, optimizer, 1)  # the other parameters get their first gradient a step late
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_sparse_gradients():
    table = nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1])).sum().backward()
    before = flat(table)
    make_optimizer(table, "sgd", momentum=0).step()
    assert (flat(table) != before).sum() == 3
    with pytest.raises(ValueError, match="dense"):
        make_optimizer(table, "lion").step()


@pytest.mark.parametrize(
    ("name", "hyper", "message"),
    [
        ("adamw8bt", {}, "Did you mean 'adamw8bit'"),
        ("adamw", {"backend": "bmb"}, "Did you mean 'bnb'"),
        ("lamb", {"backend": "bnb"}, "no backend"),
        ("sgd", {"betas": (0.9, 0.99)}, "no setting 'betas'"),
        ("sgd", {"nesterov": True, "momentum": 0}, "needs a momentum"),
        ("sgd", {"backend": "bnb", "dampening": 0.1}, "ignore dampening"),
        ("sgd8bit", {"nesterov": True}, "ignore nesterov"),
        ("sgd8bit", {"backend": "bnb", "momentum": 0}, "above 0"),
        ("rmsprop8bit", {"momentum": 0.9}, "ignore momentum"),
        ("adamw8bit", {"amsgrad": True}, "ignore amsgrad"),
        ("adam8bit", {"backend": "bnb", "weight_decay": 0.1}, "as AdamW does"),
        ("ademamix", {"betas": (0.9, 0.99)}, "3 betas"),
        ("lion", {"lr": -1}, "0 <= lr"),
        ("lion", {"lr": float("nan")}, "0 <= lr"),
        (torch.optim.NAdam, {"nesterov": True}, "no setting 'nesterov'"),
    ],
)
def test_wrong_and_ignored_settings_are_errors(name, hyper, message):
    for call in (check_optimizer, lambda *args, **kwargs: make_optimizer(network(), *args, **kwargs)):
        with pytest.raises(ValueError, match=message):
            call(name, **hyper)


def test_hugging_face_spellings():
    spellings = {
        "adamw_torch": "adamw",
        "adamw_torch_fused": "adamw",
        "adamw_bnb_8bit": "adamw8bit",
        "paged_adamw_8bit": "paged_adamw8bit",
        "paged_lion_32bit": "paged_lion32bit",
        "lion_32bit": "lion",
        "rmsprop_bnb_8bit": "rmsprop8bit",
    }
    assert {name: find_optimizer(name).name for name in spellings} == spellings


def test_another_optimizers_state_is_refused():
    model = network()
    optimizer = make_optimizer(model, "adamw8bit")
    train(model, optimizer, 1)
    for other in ("lion8bit", "adam8bit", "lamb"):
        with pytest.raises(ValueError, match="not that of"):
            make_optimizer(model, other).load_state_dict(optimizer.state_dict())


def test_paged_names_say_that_they_do_not_page():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = network()
        train(model, make_optimizer(model, "paged_adamw_8bit", backend="bnb"), 1)
    assert ["unpaged" in str(warning.message) for warning in seen if "paged" in str(warning.message)] == [True]


def test_listing_leaves_the_random_state_alone():
    factory._probe.cache_clear()
    _fuses.cache_clear()
    before = torch.get_rng_state()
    table = list_optimizers("cpu").set_index("name").loc[NAMES]
    assert torch.equal(before, torch.get_rng_state())
    assert table.works.all() and table.backend["adamw8bit"] == "numba" and table.state_bytes["lion"] == 4
    assert list(table.reason != "") == [name.startswith("paged") for name in NAMES]


def test_own_optimizers(monkeypatch):
    monkeypatch.setattr(factory, "OPTIMIZERS", dict(OPTIMIZERS))
    assert make_optimizer(network(), torch.optim.NAdam, lr=None).defaults["lr"] == 2e-3
    row = register_optimizer("mine", lambda groups, **hyper: torch.optim.SGD(groups, **hyper), lr=0.3)
    factory.OPTIMIZERS["mine"] = cloudpickle.loads(cloudpickle.dumps(row))
    group = make_optimizer(network(), "mine", momentum=0.5).param_groups[0]
    assert (group["lr"], group["momentum"]) == (0.3, 0.5)
    register_optimizer("broken", lambda groups, lr: 1 / 0, lr=0.1)
    listed = list_optimizers("cpu").set_index("name").loc["broken"]
    assert not listed.works and "ZeroDivisionError" in listed.reason
    with pytest.raises(ValueError, match="built-in"):
        register_optimizer("adamw", torch.optim.SGD, lr=0.1)


@pytest.mark.parametrize("name", ["adamw8bit", "muon"])
def test_inside_accelerates_wrapper(name):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, twin = network(), network()
    try:
        wrapped = Accelerator(cpu=True).prepare(make_optimizer(model, name))
        assert train(model, wrapped, 4) == train(twin, make_optimizer(twin, name), 4)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_a_fresh_process_needs_no_bitsandbytes_no_backends_and_no_compilation():
    make_optimizer(network(), "adamw8bit")
    script = """
import sys, torch
sys.modules["trainkit.backends"] = None
from trainkit import optim
optim.check_optimizer("adamw8bit", backend="bnb")
optim.make_optimizer(torch.nn.Linear(2, 2), "adamw").step()
optim.make_optimizer(torch.nn.Linear(2, 2), "adamw8bit", backend="torch").step()
assert not {"bitsandbytes", "numba", "pandas"} & set(sys.modules)
sys.modules["bitsandbytes"] = None
table = optim.list_optimizers("cpu").set_index("name")
assert table.works.all() and table.backend["adamw8bit"] == "numba"
assert optim.cpu_step._step_blocks.code.cache_hits == 1
try:
    optim.make_optimizer(torch.nn.Linear(2, 2), "adamw8bit", backend="bnb")
except RuntimeError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "bitsandbytes" in result.stdout, result.stderr


SHARDED = """
import copy, sys, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from trainkit.optim import OPTIMIZERS, make_optimizer
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
mesh = init_device_mesh("cpu", (2,))
for name, row in OPTIMIZERS.items():
    torch.manual_seed(0)
    whole, inputs = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 1)), torch.randn(4, 6)
    parts = fully_shard(copy.deepcopy(whole), mesh=mesh)
    try:
        make_optimizer(parts, name)
    except ValueError:
        assert not row.shards, name
        continue
    assert row.shards, name
    for model in (whole, parts):
        optimizer = make_optimizer(model, name, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    for one, other in zip(whole.parameters(), parts.parameters()):
        torch.testing.assert_close(other.full_tensor(), one, msg=name)
dist.destroy_process_group()
"""


@pytest.mark.long
def test_rows_that_shard_match_one_process(tmp_path):
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, "-c", SHARDED, rank, str(tmp_path / "store")] for rank in "01"]
    ranks = [subprocess.Popen(command, env=loopback) for command in commands]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
