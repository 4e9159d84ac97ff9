"""Several real processes, over loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ranks_script
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tiny import EXACT, mlp, notes, points, same, saved, transformer, until
from transformers import AutoModelForCausalLM

from trainkit import RunError, fit, list_runs, open_run
from trainkit.core.checkpoint import DamagedCheckpoint, copy_checkpoint, read_checkpoint, remove_checkpoint

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def together(*commands):
    processes = [subprocess.Popen([sys.executable, "-m", *command], env=LOOPBACK) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.terminate()


def alike(run, other):
    assert run.status == other.status
    same(run.weights(), other.weights(), 1e-5)
    for ours, theirs in zip(run.history + run.evals, other.history + other.evals, strict=True):
        names = (ours.keys() & theirs.keys()) - {"seconds", "bytes"}
        assert {n: ours[n] for n in names} == pytest.approx({n: theirs[n] for n in names}, rel=1e-4, nan_ok=True), run


def check_shards(folder):
    """Each rank wrote half of the state, nothing is pickled or left over, and damage to a shard is noticed."""
    path = max(Path(folder).glob("checkpoints/*.safetensors"))
    assert {each.name.split(".")[0] for each in path.parent.glob("*.shards")} == {
        each.stem for each in path.parent.glob("*.safetensors")
    }
    files = sorted(path.parent.glob(f"{path.name}.*.shards/*"))
    sizes = [sum(tensor.nbytes for tensor in load_file(file).values()) for file in files]
    assert len(sizes) == 2 and sizes[0] == sizes[1] > path.stat().st_size
    copy_checkpoint(path, copied := Path("copy/other.safetensors"))
    same(read_checkpoint(copied)["model"], read_checkpoint(path)["model"])
    shard = max(copied.parent.glob("*.shards/*"))
    content = shard.read_bytes()
    for damage in (shard.unlink, lambda: shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))):
        damage()
        with pytest.raises(DamagedCheckpoint, match=shard.name):
            read_checkpoint(copied, lazy=True)
    remove_checkpoint(copied)
    assert not os.listdir("copy")


@pytest.mark.long
def test_two_torchrun_nodes_match_one_process_plain_and_sharded(tokenizer):
    (
        saved(transformer("llama", tie_word_embeddings=True), tokenizer),
        saved(transformer("bert", labels=2), tokenizer, "encoder"),
    )
    ranks_script.everything("one")
    for kind in ("plain", "sharded"):
        shutil.copytree("one/half-plain", f"handed-{kind}")
    launcher = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    together(*([*launcher, f"--node-rank={node}", ranks_script.__file__, "everything", "two"] for node in (0, 1)))

    assert len(list_runs("two")) == 20 and "with 2 processes" in notes(open_run("two/language-plain"))
    for run in list_runs("two"):
        alike(run, open_run(f"one/{run.folder.name}"))
    assert len(open_run("two/early").history) == 2 and open_run("two/faulty").history[2]["skipped"]
    plain, sharded = (open_run(f"two/language-{kind}").evals[-1]["bytes"] for kind in ("plain", "sharded"))
    assert sharded < 0.51 * plain

    for name in ("net", "language"):
        one, two = (open_run(f"bf16-{root}/{name}") for root in ("one", "two"))
        assert [record["loss"] for record in two.history] == pytest.approx([r["loss"] for r in one.history], rel=0.003)
        assert {weight.dtype for weight in two.weights().values()} == {torch.float32}
    assert [open_run(f"bf16-{root}/net").latest["bits"] for root in ("one", "two")] == [32, 16]
    check_shards("two/half-sharded")

    whole = open_run("one/language-plain")
    for kind in ("plain", "sharded"):
        alike(open_run(f"handed-{kind}"), whole)  # one process, then two
        alike(open_run(f"two/half-{kind}").resume(), whole)  # two, then one
    same(AutoModelForCausalLM.from_pretrained(open_run("two/language-sharded").export("export")), whole.model, 1e-5)


@pytest.mark.long
def test_accelerate_launch_trains_together():
    launcher = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    together([*launcher, ranks_script.__file__, "faulty", "two"])
    assert "with 2 processes" in notes(open_run("two"))
    alike(open_run("two"), ranks_script.faulty("one"))


def test_processes_from_a_kernel_that_has_trained_and_a_sharded_retry():
    import bitsandbytes  # noqa: F401

    class Cramped(torch.nn.Sequential):
        def forward(self, x):
            if os.getenv("RANK") == "1" and len(x) > 2:
                raise torch.OutOfMemoryError
            return super().forward(x)

    settings = ranks_script.SETTINGS | {"steps": 4, "batch_size": 8}
    alone, model = fit(mlp(0), points(), points(), out="one", **settings), Cramped(*mlp(0))
    run = fit(model, points(), points(), processes=2, shard=True, out="two", **settings)
    alike(run, alone)
    same(model, alone.model, 1e-5)
    assert "'micro_batch_size': 2" in notes(run)


def test_a_pause_is_shared_and_a_killed_rank_fails_the_run_which_resumes():
    def loss(model, batch):
        time.sleep(0.01)
        return F.cross_entropy(model(batch[0]), batch[1])

    settings = ranks_script.SETTINGS | {"schedule": "constant", "batch_size": 8}
    run = fit(mlp(0), points(), loss=loss, steps=10**4, processes=2, background=True, out="run", **settings)
    try:
        until(lambda: run.history)
        run.pause()
        until(lambda: run.status == "paused")
        steps, family = len(run.history), [worker := psutil.Process(run.pid), *worker.children(recursive=True)]
        next(child for child in family if child.environ().get("RANK") == "1").kill()
        with pytest.raises(RunError, match="rank 1 was killed"):
            run.wait(60)
    finally:
        run.stop()
    assert not [process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    alike(
        run.resume(steps=steps + 3, processes=1, background=False),
        fit(mlp(0), points(), steps=steps + 3, out="one", **settings),
    )


def test_a_failing_ranks_own_error_is_reported():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) / torch.tensor(1 / (1 - int(os.environ["RANK"])))

    with pytest.raises(RunError, match="ZeroDivisionError.*rank 1"):
        fit(mlp(), points(), loss=loss, processes=2, **EXACT)


def test_processes_that_would_each_train_alone_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(RuntimeError, match="torchrun"):
        fit(mlp(), points(), **EXACT)
