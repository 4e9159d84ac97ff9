"""How good the help is: python benchmarks/choosing.py. It uses the embedded data.

`find_lr` is set against a sweep of whole short runs, and bitsandbytes' AdamW against torch's.
"""

from trainkit import compare_optimizers, find_lr

CASES = {
    "MiniLM, classify": ("sentence-transformers/all-MiniLM-L6-v2", {"recipe": "classify", "valid": 0.2}, 100),
    "distilgpt2, finetune": ("distilbert/distilgpt2", {"batch_size": 2, "valid": 0.015}, 25),
}

if __name__ == "__main__":
    for name, (model, call, steps) in CASES.items():
        test = find_lr(model, **call)
        rates = sorted({3e-5, 1e-4, 3e-4, 1e-3, test.suggestion})
        sweep = compare_optimizers(model, None, {f"{lr:g}": {"lr": lr} for lr in rates}, steps=steps, **call)
        lowest = test.table.lr[test.table.loss.idxmin()]
        print(f"{name}: lowest loss at {lowest:.1e}, suggestion {test.suggestion:g}\n{sweep}\n", flush=True)
    model, call, _ = CASES["MiniLM, classify"]
    backends = {
        backend: {"optimizer": "adamw", "optimizer_options": {"backend": backend}} for backend in ("torch", "bnb")
    }
    print(compare_optimizers(model, None, backends | {"8-bit": {"optimizer": "adamw8bit"}}, steps=60, **call))
