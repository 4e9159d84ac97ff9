"""Small models, data and helpers that the tests share."""

import time

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

EXACT = {"device": "cpu", "precision": "fp32", "progress": False}
# One update of this makes the change in each weight equal to its gradient.
ONE_SGD_STEP = EXACT | {"steps": 1, "optimizer": torch.optim.SGD, "lr": 1.0, "schedule": "constant", "clip": None}


def mlp(dropout=0.3, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))


def points(count=21, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def transformer(family="gpt2", labels=None, dropout=0.0, **extra):
    torch.manual_seed(0)
    size = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    size |= {
        "num_key_value_heads": 2,
        "intermediate_size": 48,
        "max_position_embeddings": 128,
        "initializer_range": 0.1,
    }
    config = AutoConfig.for_model(family, **size | {"bos_token_id": 0, "eos_token_id": 1} | extra)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    if labels:
        config.num_labels = labels
    return (AutoModelForSequenceClassification if labels else AutoModelForCausalLM).from_config(config)


def saved(model, tokenizer, folder="base"):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def pairs(count=11):
    return [{"prompt": "say" + " word" * (n % 5), "completion": " cat" * (n % 7) + f" {n}"} for n in range(count)]


def animals(count=40):
    return [
        {"text": f"{'cat' if n % 2 else 'dog'}{' word' * (n % 4)} {n}", "label": "feline" if n % 2 else "canine"}
        for n in range(count)
    ]


def same(first, second, tolerance=0.0):
    first, second = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(dict(first), dict(second), atol=tolerance, rtol=0)


def untimed(run):
    return [{name: value for name, value in record.items() if name != "seconds"} for record in run.history]


def stop_at(step):
    return lambda training, record: record["step"] == step and training.stop()


def notes(run):
    return "\n".join(event.get("text", "") for event in run.events)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result
