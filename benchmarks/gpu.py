"""Checks a GPU against the CPU, and times its feed and the 7B and 70B shapes. It needs no network.

With --device cpu, it times what can be timed with no GPU.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from benchmarks.harness import median_seconds, print_table
from benchmarks.probe import SHAPES, Shape, checkpoint_of
from benchmarks.synthetic import write_llama
from screener.core.depth import Depth
from screener.core.resources import Resources
from screener.measure.probe.contents import prepare
from screener.measure.probe.prober import Prober
from screener.measure.probe.runtime.feed import Feed
from screener.measure.probe.runtime.stream import Stream
from screener.measure.recipe import Recipe
from tests.support.chats import chat_llama, save_chat
from tests.support.models import tiny_tokenizer, train

_RECIPE = Recipe.load(Depth.PROBE)
_TOLERANCE = 0.002  # What the rules allow another device.
_READ_AT_ONCE = 16 << 20


def _agreement(device: str) -> Iterator[list[str]]:
    """Every task, on a model that is wide enough for its products to be in bfloat16."""
    with tempfile.TemporaryDirectory() as scratch:
        model = chat_llama(hidden_size=512, intermediate_size=1024)
        base, tune = (
            checkpoint_of(
                save_chat(Path(scratch, name), model=train(model, 30, learning_rate=5e-4))
            )
            for name in ("base", "tune")
        )
        options = _RECIPE.probe_options | {"budget": 2500}
        line = {"reference": _RECIPE.reference, "domain": "prose", "basis": ""}
        found = []
        for each in ("cpu", device):
            with closing(Prober(Resources(device=each))) as prober:
                values = prober.run("score", tune, **options).values
                values |= prober.run("line", tune, base, **line).values
                values |= prober.run("generate", tune).values
                numbers = {name: reading.value for name, reading in values.items()}
                found.append(numbers | {"kl": prober.run("compare", base, tune, **options)[1].kl})
    names = ("bits_per_byte_prose", "bits_per_byte_chat", "hidden_dispersion", "exam_score")
    for name in (*names, "largest_attention_logit", "tune_gain", "unended_share", "kl"):
        ours, theirs = (each[name] for each in found)
        is_close = abs(theirs - ours) <= _TOLERANCE * max(abs(ours), 1)
        yield [name, f"{ours:.5f}", f"{theirs:.5f}", "agrees" if is_close else "DIFFERS"]


@contextmanager
def _written(shape: Shape) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        write_llama(folder := Path(scratch, "model"), **shape)
        tiny_tokenizer().save_pretrained(folder)
        yield folder


def _rates(folder: Path, device: str, readers: int) -> tuple[float, float]:
    """GB a second: of the feed with no products, and of as many plain readers."""
    file = folder / "model.safetensors"
    contents, fetch = prepare(checkpoint_of(folder))
    size, stream = file.stat().st_size, Stream(fetch, torch.device(device))
    matrices = [stream.pieces_of(weight) for weight in contents.weights if len(weight.shape) == 2]

    def fed() -> None:
        feed = Feed(fetch, torch.device(device), readers)
        for number, own in enumerate(matrices):
            for piece in feed.pieces(own, (p for later in matrices[number + 1 :] for p in later)):
                last = piece
        last[0, 0].item()

    def read_part(first: int) -> None:
        with file.open("rb", buffering=0) as opened:
            buffer = torch.empty(_READ_AT_ONCE, dtype=torch.uint8).numpy().data
            for start in range(first * _READ_AT_ONCE, size, readers * _READ_AT_ONCE):
                os.preadv(opened.fileno(), [buffer], start)

    def plain() -> None:
        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(read_part, range(readers)))

    return size / 1e9 / median_seconds(fed), size / 1e9 / median_seconds(plain)


def _timings(name: str, layers: int, device: str) -> list[object]:
    resources = Resources(device=device)
    with (
        _written(SHAPES[name] | {"layers": layers}) as folder,
        closing(Prober(resources)) as prober,
    ):
        prober.warm_up()
        fed, plain = _rates(folder, device, min(resources.thread_count, 8))
        row: list[object] = [name, layers, f"{fed:.1f}", f"{plain:.1f}", f"{fed / plain:.0%}"]
        if device == "cpu":
            return [*row, "", ""]
        start = time.perf_counter()
        used = prober.run("score", checkpoint_of(folder), **_RECIPE.probe_options)
        seconds, tokens = time.perf_counter() - start, used.values["probe_tokens"]
        return [*row, f"{seconds:.1f}", f"{tokens.value:,.0f} on {tokens.evidence}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--layers", type=int, nargs=2, default=[32, 16], metavar=("OF_7B", "OF_70B"),
        help="the whole 70B shape has 80, and takes 140 GB of disk",
    )  # fmt: skip
    options = parser.parse_args()
    agreement = list(_agreement(options.device))
    print_table(["Metric", "CPU", options.device, ""], agreement)
    headings = ["Shape", "Layers", "Feed, GB/s", "Plain read", "Share", "Probe, s", "Tokens"]
    shapes = zip(("7B", "70B"), options.layers, strict=True)
    print_table(headings, (_timings(name, layers, options.device) for name, layers in shapes))
    raise SystemExit(any("DIFFERS" in row for row in agreement))


if __name__ == "__main__":
    main()
