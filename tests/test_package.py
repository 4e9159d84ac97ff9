"""The package as a whole: its layers, its import, its wheel and its manual."""

import ast
import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import ipywidgets
import pytest
from tiny import animals, mlp, pairs, points, saved, transformer

import trainkit

ROOT = Path(__file__).parent.parent
# Each layer's modules, and the libraries that first become available in it.
LAYERS = [
    (
        "hardware randomness kernels updates optim_table optim stepping schedule config checkpoint batches "
        "modules ranks task supervised runner loop lanes parallel products tables linear",
        "",
    ),
    ("folder callbacks trackers control session jobs launch run starting training recorder", "filelock cloudpickle"),
    (
        "store formats data columns samples tokens models recipe rowwise attention packing head "
        "fused replay language prompts finetuning labels classification corpus pretraining self_training answers "
        "looped hops tuning estimates hf_trainer demo",
        "transformers tokenizers datasets peft sklearn",
    ),
    ("curves picture plot progress figures widgets live pickers choices browser dashboard", "matplotlib ipywidgets"),
]


def imports(module):
    for node in ast.walk(ast.parse((ROOT / f"trainkit/{module}.py").read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("trainkit.").partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module in (None, "trainkit"):
            yield from (trainkit._MODULES.get(alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.removeprefix("trainkit.").partition(".")[0]


def test_imports_point_down_only():
    level = {name: number for number, layer in enumerate(LAYERS) for name in " ".join(layer).split()}
    modules = [path.stem for path in (ROOT / "trainkit").glob("[a-z]*.py")]
    assert set(modules) == {name for layer, _ in LAYERS for name in layer.split()}
    assert [
        (module, name) for module in modules for name in imports(module) if level.get(name, 0) > level[module]
    ] == []


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(trainkit, name).__doc__ for name in trainkit.__all__)
    assert not set(trainkit.__all__) & {path.stem for path in (ROOT / "trainkit").glob("*.py")}


def test_importing_is_light_and_fit_needs_neither_bitsandbytes_nor_transformers():
    code = """
import sys, trainkit
assert not {"torch", "numpy"} & set(sys.modules)
sys.modules["bitsandbytes"] = sys.modules["transformers"] = None
import torch
trainkit.fit(torch.nn.Linear(2, 1), (torch.ones(4, 2), torch.ones(4)), device="cpu", progress=False)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_wheel_has_every_module_and_the_requirements(tmp_path):
    shutil.copytree(ROOT / "trainkit", "source/trainkit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "settings.ini", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, "source")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {f"trainkit/{path.name}" for path in (ROOT / "trainkit").glob("*.py*")} <= set(wheel.namelist())
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
    assert re.search(r"Requires-Dist: torch<3,>=", metadata) and 'extra == "wandb"' in metadata


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_manual_run(page, tokenizer):
    """Tiny models in folders of the same names stand in for those of the Hub."""
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"):
        saved(transformer("llama", max_position_embeddings=512), tokenizer, name)
    saved(transformer("bert", labels=2), tokenizer, "distilbert/distilbert-base-uncased")
    Path("my_data.jsonl").write_text("\n".join(map(json.dumps, pairs(20))))
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{row['text']},{row['label']}\n" for row in animals()))
    Path("corpus.txt").write_text("to be, or not to be\n" * 200)
    Path("banking77").mkdir(), shutil.copy("reviews.csv", "banking77/test.csv")
    (x, y), model = points(64), mlp()
    names = {name: getattr(trainkit, name) for name in trainkit.__all__}
    names |= {"model": model, "x": x, "y": y, "data": (x, y), "display": lambda *views: None}
    try:
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S):
            exec(compile(block, page.name, "exec"), names)
    finally:
        trainkit.optim.factory.OPTIMIZERS.pop("nadam", None)
        ipywidgets.Widget.close_all()  # an example's open plot would go on polling during later tests
