"""What a default check of real models costs, beside the bare products of 3,000 tokens.

Other options, written as --name=value, go to `screener check`.
"""

import argparse
import json
import resource
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import SCREENER, print_table, public_model
from benchmarks.probe import bare_products, checkpoint_of, watched

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
_TOKENS = 3000


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _row(model: str, more: Sequence[str], *, bare: bool) -> list[object]:
    folder = Path(model) if Path(model).is_dir() else public_model(model)
    options = ["--base", "none", "--db", ":memory:", "--threads", 1, "--device", "cpu"]
    before = _children_cpu()
    _, peak, output = watched([SCREENER, "check", folder, *options, *more, "--format", "json"])
    seconds = _children_cpu() - before
    [result] = json.loads(output[output.index("[\n") :])
    row = [
        model,
        result["verdict"],
        f"{result['probe']['tokens']:,}",
        f"{peak:.2f}",
        f"{seconds:.0f}",
    ]
    checkpoint = checkpoint_of(folder)
    shapes = [t.shape for n, t in checkpoint.weights.tensors.items() if "embed" not in n]
    if not bare or any(len(shape) > 2 for shape in shapes):  # A token takes only some experts.
        return [*row, ""]
    tied = checkpoint.embeddings.output if checkpoint.config.get("tie_word_embeddings") else None
    matrices = [shape for shape in (*shapes, tied.shape if tied else ()) if len(shape) == 2]
    return [*row, f"{bare_products(matrices, _TOKENS, torch.float32, 'cpu'):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="Hub names or folders")
    parser.add_argument("--no-products", action="store_true", help="they take as long as a check")
    options, more = parser.parse_known_args()
    torch.set_num_threads(1)
    rows = (_row(model, more, bare=not options.no_products) for model in options.models)
    print_table(["Model", "Verdict", "Tokens", "Peak GB", "CPU s", "Bare products, s"], rows)


if __name__ == "__main__":
    main()
