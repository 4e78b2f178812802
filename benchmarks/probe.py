"""The probe's speed and memory at scale, and its precision."""

import argparse
import json
import math
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import torch

from benchmarks.harness import SCREENER, print_table, public_model
from benchmarks.synthetic import llama_shapes, write_gguf, write_llama
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.opening import open_checkpoint
from screener.core.errors import ScreenerError
from screener.core.resources import Resources
from screener.measure.probe.prober import Prober
from screener.measure.probe.reference import load_reference
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.tasks.score import measure
from screener.measure.readings import Readings
from screener.sources.local.directories import local_folder

MODELS = (
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-360M",
)
REFERENCE = load_reference({})
HEADLINE = (
    "hidden_dispersion",
    *(f"bits_per_byte_{domain}" for domain in ("prose", "math", "code")),
)
CPU = Resources(device="cpu")
TOKENS = 1500
# SmolLM2's and Llama 2's blocks, under GPT-2's vocabulary.
SHAPES = {
    "1.7B": {"rows": 50_257, "width": 2048, "inner": 8192, "key_width": 2048, "layers": 24},
    "7B": {"rows": 50_257, "width": 4096, "inner": 11_008, "key_width": 4096, "layers": 32},
    "70B": {"rows": 50_257, "width": 8192, "inner": 28_672, "key_width": 1024, "layers": 80},
}
LLAMA_CONTEXT = 64  # About a passage.
PROBE_ALONE = """
import pathlib, sys
from screener.checkpoints.opening import open_checkpoint
from screener.core.resources import Resources
from screener.measure.probe.prober import Prober
from screener.measure.probe.reference import load_reference
from screener.sources.local.directories import local_folder
checkpoint = open_checkpoint(local_folder(pathlib.Path(sys.argv[1])))
Prober(Resources(device=sys.argv[2])).run(
    "score", checkpoint, reference=load_reference({}), budget=int(sys.argv[3])
)
print("probed")
"""

Shape = dict[str, int]


def checkpoint_of(model: str | Path) -> Checkpoint:
    folder = Path(model) if Path(model).is_dir() else public_model(str(model))
    return open_checkpoint(local_folder(folder))


@contextmanager
def synthetic(shape: Shape, keep: Path | None = None, gguf: bool = False) -> Iterator[Path]:
    """A model's folder, or its GGUF file, in the page cache as it is just after a save."""
    tokenizer = public_model(MODELS[0]) / "tokenizer.json"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(keep or scratch, "-".join(map(str, shape.values())) + ".gguf" * gguf)
        if gguf and not path.exists():
            write_gguf(path, tokenizer, **shape)
        elif not path.exists():
            write_llama(path, **shape)
            shutil.copy(tokenizer, path)
            settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
            (path / "tokenizer_config.json").write_text(json.dumps(settings))
        weights = path if gguf else path / "model.safetensors"
        with weights.open("rb") as file, memoryview(bytearray(1 << 22)) as buffer:
            os.fsync(file.fileno())
            while file.readinto(buffer):
                pass
        yield path


def watched(command: Sequence[object]) -> tuple[float, float, str]:
    """Seconds, the peak of its processes' resident GB together, and its output."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
            time.sleep(0.05)
        output.seek(0)
        return time.perf_counter() - start, peak / 1e9, output.read()


def check(folder: Path, depth: str, device: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--depth", depth, "--device", device, "--db", Path(scratch, "db")]
        seconds, peak, output = watched([SCREENER, "check", folder, *options, "--format=json"])
    if depth == "probe" and not re.search(r'"probe_tokens": \d', output):
        raise SystemExit(f"There was no probe:\n{output}")
    return seconds, peak


def timed_pass(folder: Path, device: str) -> tuple[float, int, str]:
    """From the checkpoint to its readings, by a worker that has imported torch."""
    small = {"rows": 50_257, "width": 128, "layers": 1}
    with closing(Prober(Resources(device=device))) as prober, synthetic(small) as warm_up:
        prober.run("score", checkpoint_of(warm_up), reference=REFERENCE, budget=1)
        checkpoint, start = checkpoint_of(folder), time.perf_counter()
        used = prober.run("score", checkpoint, reference=REFERENCE, budget=TOKENS).values[
            "probe_tokens"
        ]
        return time.perf_counter() - start, int(used.value), used.evidence


def bare_products(
    sizes: Sequence[tuple[int, ...]], tokens: int, kind: torch.dtype, device: str
) -> float:
    """The products with matrices of these sizes, on operands that are already in memory."""
    operands = {
        (rows, width): [
            torch.randn(each, device=device).to(kind)
            for each in ((tokens, width), (rows, width), (tokens, rows))
        ]
        for rows, width in set(sizes)
    }
    for size in [*operands, None, *sizes]:
        if size is None:  # Each size has had a turn to warm up.
            start = time.perf_counter()
            continue
        x, matrix, result = operands[size]
        torch.mm(x, matrix.T, out=result)[0, 0].item()
    return time.perf_counter() - start


def llama_perplexity(program: str, model: Path, tokens: int) -> tuple[float, float]:
    """Its own time for the pass, without its start or its loading; and its peak GB."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text("\n".join(p for each in REFERENCE.values() for p in each.passages))
        chunks = tokens // LLAMA_CONTEXT
        batch = chunks * LLAMA_CONTEXT  # One batch, which is its fastest.
        sizes = ["-c", LLAMA_CONTEXT, "--chunks", chunks, "-b", batch, "-ub", batch]
        threads = ["-t", CPU.thread_count, "-ngl", 0, "--no-warmup"]
        _, peak, output = watched([program, "-m", model, "-f", text, *sizes, *threads])
    if not (found := re.search(r"([\d.]+) seconds per pass", output)):
        raise SystemExit(output)
    return float(found[1]), peak


def shape_of(options: argparse.Namespace) -> Shape:
    return SHAPES[options.shape] | ({"layers": options.layers} if options.layers else {})


def speed(options: argparse.Namespace) -> None:
    shape = shape_of(options)

    def rows() -> Iterator[list[str]]:
        theirs = None
        if options.llama_perplexity:
            tokens = (TOKENS // LLAMA_CONTEXT - 1) * LLAMA_CONTEXT  # No more than the pass reads.
            with synthetic(shape, options.keep, gguf=True) as model:
                theirs, peak = llama_perplexity(options.llama_perplexity, model, tokens)
            yield [f"`llama-perplexity`, {tokens:,} tokens in {peak:.1f} GB", f"{theirs:.1f}", ""]
        with synthetic(shape, options.keep) as folder:
            ours, tokens, hardware = timed_pass(folder, options.device)
        ratio = f"{theirs / ours:.2f} times as fast" if theirs else ""
        yield [f"The pass, {tokens:,} tokens ({hardware})", f"{ours:.1f}", ratio]
        kind = torch.bfloat16 if hardware.endswith("bfloat16") else torch.float32
        sizes = [size for size in list(llama_shapes(**shape).values())[1:] if len(size) == 2]
        bare = bare_products(sizes, tokens, kind, options.device)
        yield [
            "Its bare products",
            f"{bare:.1f}",
            f"the pass takes {ours / bare:.2f} times as long",
        ]

    print_table([f"{options.shape}, {shape['layers']} layers", "Seconds", "Ratio"], rows())


def commands(options: argparse.Namespace) -> None:
    with synthetic(shape_of(options), options.keep) as folder:
        costs = {depth: check(folder, depth, options.device) for depth in ("weights", "probe")}
    rows = (
        [depth, f"{seconds:.1f}", f"{seconds / costs['weights'][0]:.2f}", f"{peak:.2f}"]
        for depth, (seconds, peak) in costs.items()
    )
    print_table(["`check --depth`", "Seconds", "Ratio", "Peak GB"], rows)


def memory(options: argparse.Namespace) -> None:
    """Of the pass alone, with the process that asks for it."""

    def row(name: str, layers: int) -> list[object]:
        with synthetic(SHAPES[name] | {"layers": layers}) as folder:
            command = [sys.executable, "-c", PROBE_ALONE, folder, options.device, TOKENS]
            _, peak, output = watched(command)
        if output.strip() != "probed":
            raise SystemExit(output)
        return [name, layers, f"{peak:.2f}"]

    sizes = [("7B", 2), ("70B", 1), ("70B", 3)]
    print_table(["Blocks of", "Layers", "Peak GB"], (row(*size) for size in sizes))


def precision(options: argparse.Namespace) -> None:
    """The device's values against the CPU's in float32, which come with their standard errors."""

    def probe(name: str, device: str, exact: bool) -> Readings:
        with open_model(checkpoint_of(name), Resources(device=device), exact=exact) as model:
            return measure(model, REFERENCE, budget=options.tokens)

    def row(name: str) -> list[str]:
        exact, fast = probe(name, "cpu", True).values, probe(name, options.device, False).values
        cells = [
            f"{exact[m].value:.3g} ± {(exact[m].stderr or math.nan) / exact[m].value:.1%}: "
            f"{fast[m].value / exact[m].value - 1:+.3%}"
            for m in HEADLINE
        ]
        return [name, fast["probe_tokens"].evidence, *cells]

    print_table(["Model", "Ran on", *HEADLINE], map(row, options.models or MODELS))


def architectures(_: argparse.Namespace) -> None:
    """Every architecture that can be built small, against plain transformers."""
    from tests.support.architectures import KINDS, streaming_error

    errors, refused = {}, []
    for kind in sorted(KINDS["causal"] | KINDS["vision-language"]):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if (error := streaming_error(kind, Path(scratch), crowded=240)) is not None:
                    errors[kind] = error
            except (ScreenerError, RuntimeError, IndexError, ValueError) as reason:
                refused.append([kind, reason])
    print_table(["Refused", "Why"], refused)
    worst = sorted(errors.items(), key=lambda pair: -pair[1] if pair[1] >= 0 else -math.inf)[:5]
    print_table([f"Furthest of {len(errors)}", "Relative error of the loss"], worst)


def main() -> None:
    every = (speed, commands, memory, precision, architectures)
    modes = {mode.__name__: mode for mode in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("models", nargs="*", help="precision: Hub names or folders")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, help="precision: less than all of the text")
    parser.add_argument("--shape", choices=SHAPES, default="7B", help="7B takes 14 GB of disk")
    parser.add_argument("--layers", type=int, help="fewer than the shape has")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the models, to reuse them")
    parser.add_argument("--llama-perplexity", metavar="PROGRAM", help="speed: llama.cpp's")
    options = parser.parse_args()
    modes[options.mode](options)


if __name__ == "__main__":
    main()
