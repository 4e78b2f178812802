"""Times each way of screening one model, so that the slowest stands out. Models are Llamas."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import peft
import torch
from distributed import LocalCluster
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import SCREENER, print_table, public_model
from benchmarks.probe import watched
from tests.support.layouts import gguf_state, save_gguf

_API = "import screener, sys; print(screener.screen(sys.argv[1], base=False).verdict)"
_CALLBACK = """
import pathlib, sys
from screener.training.background import Background
background = Background({"base": False}, None)
print(background.submit(pathlib.Path(sys.argv[1])).get().verdict)
"""


def _write_variants(source: Path, scratch: Path) -> tuple[Path, Path]:
    """A LoRA adapter of the model, and its 8-bit GGUF."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    matrices = [name for name, weight in gguf_state(model).items() if weight.ndim == 2]
    types = dict.fromkeys(matrices, "Q8_0")
    (folder := scratch / "gguf").mkdir()
    save_gguf(model, folder / "model.gguf", types=types)
    model.config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=1e-3)
    adapted.save_pretrained(scratch / "adapter")
    return scratch / "adapter", folder / "model.gguf"


def _commands(source: Path, scratch: Path, scheduler: str) -> dict[str, Sequence[object]]:
    (adapter, gguf), db = _write_variants(source, scratch), ("--db", scratch / "db")
    alone = ("--base", "none", "--db", ":memory:")
    return {
        "`check`": [SCREENER, "check", source, "--base", "none", *db],
        "`check` again": [SCREENER, "check", source, "--base", "none", *db],
        "`check` of an adapter, with its base stored": [SCREENER, "check", adapter, *db],
        "`check` of an 8-bit GGUF": [SCREENER, "check", gguf, *alone],
        "`diff`, with both stored": [SCREENER, "diff", source, adapter, *db],
        "`rank`, with both stored": [SCREENER, "rank", source, adapter, *db],
        "`report`": [SCREENER, "report", "--html", scratch / "page.html", *db],
        "`screener.screen`": [sys.executable, "-c", _API, source],
        "The callback's screening": [sys.executable, "-c", _CALLBACK, source],
        "`rank` on a Dask worker": [SCREENER, "rank", source, "--scheduler", scheduler, *alone],
    }


def _rows(model: str) -> Iterator[list[str]]:
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, tempfile.TemporaryDirectory() as scratch:
        commands = _commands(public_model(model), Path(scratch), cluster.scheduler_address)
        for name, command in commands.items():
            seconds, peak, output = watched(command)
            if "error:" in output or "not_probed" in output or "Traceback" in output:
                raise SystemExit(output)
            yield [name, f"{seconds:.1f}", f"{peak:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M")
    model = parser.parse_args().model
    print_table([model, "Seconds", "Peak GB"], _rows(model))


if __name__ == "__main__":
    main()
