"""The quick part of `make test-oldest`: each library that Colab has in an older version gets some use."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from tiny import EXACT, pairs, saved, transformer

import trainkit
from tools.gpu_check.__main__ import main

ROOT = Path(__file__).parent.parent
COLAB = [Requirement(line) for line in (ROOT / "constraints-oldest.txt").read_text().splitlines()[1:]]


def test_no_floor_is_above_colabs_version():
    lines = (ROOT / "settings.ini").read_text().partition("requirements =")[2].partition("[extras]")[0].split()
    ours = {each.name: each.specifier for each in map(Requirement, lines)}
    both = {each.name: str(each.specifier)[2:].replace("*", "0") for each in COLAB if each.name in ours}
    assert len(both) > 10 and [name for name, theirs in both.items() if theirs not in ours[name]] == []


@pytest.mark.oldest
def test_the_versions_are_colabs():
    assert [each for each in COLAB if each.name != "torch" and version(each.name) not in each.specifier] == []


@pytest.mark.oldest
def test_the_recipes_resume_answer_and_export():
    assert not main(["--device", "cpu", "--only", "llama, fp32|bert, fp32|resume, use|^LoRA"])


@pytest.mark.oldest
def test_chats_of_mixed_shape_train_with_activation_checkpointing(tokenizer):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    answers = [{"content": "cat"}, {"content": None, "tool_calls": [call]}] * 4
    rows = [{"messages": [{"role": "user", "content": "say"}, {"role": "assistant"} | each]} for each in answers]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    base = saved(transformer("llama", max_position_embeddings=512), tokenizer)
    saving, plain = (
        trainkit.finetune(base, "chats.jsonl", 0, steps=2, activation_checkpointing=flag, **EXACT).latest["loss"]
        for flag in (True, False)
    )
    assert saving == pytest.approx(plain)


@pytest.mark.oldest
def test_the_widgets_are_built(tokenizer):
    import ipywidgets

    run = trainkit.finetune(base := saved(transformer("llama"), tokenizer), pairs(), 0, steps=2, **EXACT)
    views = [trainkit.Dashboard(base), trainkit.LivePlot(run), trainkit.HardwarePicker(), trainkit.OptimizerPicker()]
    assert all(isinstance(view, ipywidgets.Widget) and view.children for view in views)
    ipywidgets.Widget.close_all() if hasattr(ipywidgets.Widget, "close_all") else [view.close() for view in views]
