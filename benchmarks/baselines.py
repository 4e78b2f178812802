"""What screener is compared with, each run as a process of its own."""

import sys
import time
from pathlib import Path

_BLOCK_ROWS = 2048


def all_pairs(folder: str) -> None:
    """ε the direct way: load the model, then form every cosine, a block of rows at a time."""
    import torch
    from transformers import AutoModelForCausalLM

    head = AutoModelForCausalLM.from_pretrained(folder).get_output_embeddings().weight.detach()
    units = torch.nn.functional.normalize(head.float(), dim=1)
    total = squares = 0.0
    for block in units.split(_BLOCK_ROWS):
        cosines = block @ units.T
        total += cosines.sum().item()
        squares += cosines.square_().sum().item()
    count = len(units)
    mean, mean_square = ((s - count) / (count * (count - 1)) for s in (total, squares))
    print(mean + 2 * (mean_square - mean**2) ** 0.5)


def bare_numpy(folder: str, *keywords: str) -> None:
    """gpt2's ε, spread and gaps, raw and centered, with the matrix in memory and nothing else."""
    import json

    import numpy as np
    from safetensors import safe_open

    ids = json.loads(Path(folder, "tokenizer.json").read_bytes())["model"]["vocab"]
    code = [form for word in keywords for form in (word, f"Ġ{word}")]
    domains = [[ids[word] for word in words if word in ids] for words in ("0123456789", code)]
    with safe_open(Path(folder, "model.safetensors"), "numpy") as file:
        head = file.get_tensor("wte.weight")
    n, numbers = len(head), []
    for rows in (head, head - head.mean(axis=0)):
        units = rows / np.sqrt(np.vecdot(rows, rows))[:, None]
        total = units.sum(axis=0, dtype=np.float64)
        mean = (total @ total - n) / (n * (n - 1))
        square = (np.square(units.T @ units, dtype=np.float64).sum() - n) / (n * (n - 1))
        numbers.append(mean + 2 * (square - mean**2) ** 0.5)
        for members in domains:
            own, k = units[members].sum(axis=0, dtype=np.float64), len(members)
            numbers.append(2 - (own @ own - k) / (k * (k - 1)) - own @ (total - own) / k / (n - k))
    print(json.dumps(numbers))


def products(rows: str, width: str) -> None:
    """Prints the seconds that the raw and the centered UᵀU take, on rows already in memory."""
    import numpy as np

    units = np.random.default_rng(0).random((int(rows), int(width)), np.float32)
    start = time.perf_counter()
    for _ in ("raw", "centered"):
        units.T @ units
    print(time.perf_counter() - start)


def read_once(folder: str) -> None:
    buffer = bytearray(2**20)
    for path in Path(folder).iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def weightwatcher(folder: str) -> None:
    import weightwatcher
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    print(weightwatcher.WeightWatcher(model=model).analyze()["alpha"].mean())


if __name__ == "__main__":
    baselines = {f.__name__: f for f in (all_pairs, bare_numpy, products, read_once, weightwatcher)}
    baselines[sys.argv[1]](*sys.argv[2:])
