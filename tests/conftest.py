import os

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the checks that need CUDA")
    parser.addoption("--oldest", action="store_true", help="the installed versions are those of Colab")
    parser.addoption("--long", action="store_true", help="also run the tests that are too slow for CI")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for name in ("gpu", "long", "oldest"):
            if item.get_closest_marker(name) and not config.getoption(f"--{name}"):
                item.add_marker(pytest.mark.skip(reason=f"needs --{name}"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    """Each test starts in an empty folder, with an empty cache of datasets and the same random numbers."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr("trainkit.runs.folder.ADDRESSES", tmp_path_factory.mktemp("addresses") / "folders.jsonl")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    """A small byte-level BPE that starts each text with <s> and has no padding token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<turn>", "</turn>"]
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=special, initial_alphabet=alphabet)
    core.train_from_iterator(["### Instruction: Response: say word cat dog number user assistant"] * 3, trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
