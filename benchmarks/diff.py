"""What `screener diff` costs beside two checks, and what its gate makes of known changes."""

import argparse
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import SCREENER, print_table, public_model, run


def copy(source: Path, folder: Path, change: Callable) -> Path:
    """``change`` takes a tensor's name and its float32 values, and gives the values to save."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state = load_file(source / "model.safetensors")
    changed = {n: change(n, t.float()) if t.is_floating_point() else t for n, t in state.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def cast(_: str, values):
    return values.bfloat16()


def rounded(bits: int, name: str, values):
    """The blocks' matrices, with a scale for each 32 values, as GGUF's Q8_0 has."""
    if "weight" not in name or values.ndim != 2 or not any(map(str.isdigit, name)):
        return values
    blocks = values.reshape(-1, 32)
    step = blocks.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return ((blocks / step).round() * step).view_as(values)


def zeroed(name: str, values):
    names = ("mlp.down_proj.weight", "mlp.c_proj.weight", "mlp.dense_4h_to_h.weight")
    return values * 0 if name.endswith(tuple(f".3.{each}" for each in names)) else values


def reordered(name: str, values):
    """Each MLP's units in the opposite order, which is the same function."""
    if any(part in name for part in ("gate_proj", "up_proj", "h_to_4h", "mlp.c_proj.weight")):
        return values.flip(0)
    last = ("down_proj.weight", "4h_to_h.weight", "c_fc")
    return values.flip(-1) if any(part in name for part in last) else values


CHANGES = {
    "Cast to bfloat16": cast,
    "MLP units reordered": reordered,
    "Rounded to 8 bits": partial(rounded, 8),
    "Rounded to 4 bits": partial(rounded, 4),
    "One MLP matrix zeroed": zeroed,
}


def gate(models: list[str], tokens: int, scratch: Path) -> None:
    from screener.core.resources import Resources
    from screener.diffing.comparison import compare
    from screener.measure.measurer import Measurer

    def rows(measurer):
        for model in models:
            for title, change in CHANGES.items():
                changed = copy(source := public_model(model), scratch / "changed", change)
                found = compare(str(source), str(changed), {"probe_tokens": tokens}, measurer)
                loss = found.loss_change["prose"]
                figures = f"{found.kl:.4f}", f"{found.top1_agreement:.3f}"
                change = f"{loss.value:+.4f} ± {loss.stderr:.4f}"
                yield model, title, *figures, change, "; ".join(found.objections()) or "same"
                shutil.rmtree(changed)

    with Measurer(Resources()) as measurer:
        print_table(("Model", "Change", "KL", "Top-1", "Prose loss", "Gate"), rows(measurer))


def cost(models: list[str], repeats: int, scratch: Path) -> None:
    """In CPU seconds, the workers' included, which a busy machine sways least."""
    alone, rows = ("--db", ":memory:", "--base", "none"), []
    for model in models:
        a = public_model(model)
        b = copy(a, scratch / model, partial(rounded, 8))
        commands = {
            "a": (SCREENER, "check", a, *alone),
            "b": (SCREENER, "check", b, *alone),
            "both": (SCREENER, "check", a, b, *alone),
            "diff": (SCREENER, "diff", a, b, "--format", "json"),
        }
        turns = [{name: run(each) for name, each in commands.items()} for _ in range(repeats)]
        assert json.loads(turns[0]["diff"].output)["kl"] > 0
        median = {n: statistics.median(t[n].cpu_seconds for t in turns) for n in commands}
        apart, both, diff = median["a"] + median["b"], median["both"], median["diff"]
        seconds = (f"{each:.1f} s" for each in (apart, both, diff))
        rows.append((model, *seconds, f"{diff / apart:.2f}", f"{diff / both:.2f}"))
    headings = (
        "`check A`, `check B`",
        "`check A B`",
        "`diff A B`",
        "Of the first",
        "Of the second",
    )
    print_table(("Model", *headings), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["cost", "gate"])
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=1500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.study == "cost":
            cost(arguments.models, arguments.repeats, Path(folder))
        else:
            gate(arguments.models, arguments.tokens, Path(folder))
