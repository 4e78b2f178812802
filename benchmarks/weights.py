"""Speed and memory without a forward pass, each beside its baseline.

python -m benchmarks.weights [gpt2] [head] [scan] [sample] [stored] [--weightwatcher PYTHON]
python -m benchmarks.weights since --checkout FOLDER
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import SCREENER, Cost, median_run, print_table, public_model, run
from benchmarks.synthetic import write_llama
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS

HEAD_ROWS, HEAD_WIDTH = 152_064, 3584  # Qwen2.5 7B's.


def check(folder: Path, depth: str, repeats: int) -> Cost:
    """The median of runs that each create a new database, so that nothing is reused."""
    costs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--depth", depth, "--format", "json", "--db", f"{scratch}/new.duckdb"]
            # Random weights may well be judged critical, but they must have been measured.
            costs.append(run([SCREENER, "check", folder, *options], exit_codes=(0, 1)))
            if json.loads(costs[-1].output)[0]["metrics"]["output_epsilon"] is None:
                sys.exit(f"{folder} was not measured.")
    return sorted(costs, key=lambda cost: cost.seconds)[repeats // 2]


def baseline(name: str, *arguments: object, python: str = sys.executable) -> list[object]:
    return [python, "-m", "benchmarks.baselines", name, *arguments]


def gpt2(weightwatcher: str | None) -> None:
    folder = public_model("openai-community/gpt2")
    script = baseline("bare_numpy", folder, *BUILT_IN_DOMAINS["code"].words)
    turns = [(check(folder, "embeddings", repeats=1), run(script)) for _ in range(5)]
    ours, bare = (sorted(side, key=lambda c: c.seconds)[2] for side in zip(*turns, strict=True))
    pairs = run(baseline("all_pairs", folder))
    metrics = json.loads(ours.output)[0]["metrics"]
    names = [
        f"{n}{c}" for c in ("", "_centered") for n in ("output_epsilon", "gap_math", "gap_code")
    ]
    theirs = [*zip(names, json.loads(bare.output), strict=True), (names[0], float(pairs.output))]
    for name, value in theirs:
        if abs(metrics[name] - value) > 1e-4:
            sys.exit(f"The sides disagree: {name} is {metrics[name]} and {value}")
    costs = {"`check --depth embeddings`": ours, "A bare numpy script": bare}
    costs["Load the model, form all pairs"] = pairs
    if weightwatcher:
        costs["WeightWatcher"] = run(baseline("weightwatcher", folder, python=weightwatcher))
    costs["`screener --help`"] = median_run([SCREENER, "--help"], repeats=5)
    print_table(
        ["gpt2, whole process", "Seconds", "Times `check`", "Peak MB"],
        (
            [name, f"{c.seconds:.2f}", f"{c.seconds / ours.seconds:.2f}", f"{c.peak_mb:.0f}"]
            for name, c in costs.items()
        ),
    )


def head(scratch: Path) -> None:
    lines = []
    for rows in (HEAD_ROWS // 4, HEAD_ROWS):
        folder = scratch / f"head-{rows}"
        write_llama(folder, rows=rows, width=HEAD_WIDTH, layers=1, tied=True)
        turns = [
            (check(folder, "embeddings", repeats=1), run(baseline("products", rows, HEAD_WIDTH)))
            for _ in range(2)
        ]
        ours = min((cost for cost, _ in turns), key=lambda cost: cost.seconds)
        bare = min(float(cost.output) for _, cost in turns)
        seconds = [f"{ours.seconds:.1f}", f"{bare:.1f}", f"{ours.seconds / bare:.2f}"]
        lines.append([f"{rows:,} × {HEAD_WIDTH:,}", *seconds, f"{ours.peak_mb:.0f}"])
        shutil.rmtree(folder)
    print_table(["bfloat16 head", "`check`, s", "Bare products, s", "Ratio", "Peak MB"], lines)


def scan(scratch: Path) -> None:
    lines = []
    for width, layers in ((1024, 14), (2048, 44)):
        folder = scratch / f"model-{width}"
        size = write_llama(folder, rows=32_000, width=width, layers=layers, tied=False)
        read = median_run(baseline("read_once", folder)).seconds
        shallow = check(folder, "embeddings", repeats=3).seconds
        deep = check(folder, "weights", repeats=3)
        figures = (read, shallow, deep.seconds, deep.seconds / (read + shallow))
        lines.append(
            [f"{size / 1e9:.1f} GB", *(f"{x:.2f}" for x in figures), f"{deep.peak_mb:.0f}"]
        )
        shutil.rmtree(folder)
    headings = ["Read once, s", "`embeddings`, s", "`weights`, s", "Ratio to their sum", "Peak MB"]
    print_table(["Checkpoint", *headings], lines)


def sample(scratch: Path) -> None:
    """Llama 2 7B's matrices, with as many layers as give its size. The file is sparse."""
    folder = scratch / "7b"
    size = write_llama(folder, rows=32_000, width=4096, layers=30, tied=False, body=False)
    cost = check(folder, "sample", repeats=1)
    share = json.loads(cost.output)[0]["bytes_read"] / size
    line = [f"{size / 1e9:.1f} GB", f"{share:.2%}", f"{cost.seconds:.1f}", f"{cost.peak_mb:.0f}"]
    print_table(["Checkpoint", "Read at depth `sample`", "Seconds", "Peak MB"], [line])


def stored(scratch: Path) -> None:
    """What is kept depends on the number of tensors, so these have a 7B model's, but narrow."""
    saves, store = 24, scratch / "run.duckdb"
    sizes = []
    for step in range(1, saves + 2):
        folder = scratch / f"run/checkpoint-{step}"
        write_llama(folder, rows=2000, width=128, layers=32, tied=False, seed=step)
        if step in (1, saves + 1):
            options = ["--depth", "weights", "--db", store]
            run([SCREENER, "check", folder.parent, *options], exit_codes=(0, 1))
            sizes.append(sum(file.stat().st_size for file in scratch.glob(f"{store.name}*")))
    growth = (sizes[1] - sizes[0]) / saves / 1e3
    print_table(["Checkpoints of 291 tensors", "The store grows by"], [[saves, f"{growth:.0f} kB"]])


def since(checkout: Path) -> None:
    """Depth `weights` beside an old commit's. Link its policies/ and store/ into its package."""
    folder = public_model("HuggingFaceTB/SmolLM2-360M")

    def seconds(code: Path) -> float:
        command = ["env", "-C", code, sys.executable, "-m", "screener", "check", folder]
        return run([*command, "--depth", "weights", "--db", ":memory:"]).cpu_seconds

    turns = [(seconds(checkout), seconds(Path.cwd())) for _ in range(3)]
    then, now = (statistics.median(side) for side in zip(*turns, strict=True))
    line = [f"{then:.2f}", f"{now:.2f}", f"{now / then:.2f}"]
    print_table(["Then, CPU s", "Now, CPU s", "Ratio"], [line])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["gpt2", "head", "scan", "sample", "stored"])
    parser.add_argument("--weightwatcher", metavar="PYTHON", help="a Python that has it installed")
    parser.add_argument("--checkout", type=Path, help="of the commit that `since` compares with")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts = {
            "gpt2": lambda: gpt2(arguments.weightwatcher),
            "head": lambda: head(Path(scratch)),
            "scan": lambda: scan(Path(scratch)),
            "sample": lambda: sample(Path(scratch)),
            "stored": lambda: stored(Path(scratch)),
            "since": lambda: since(arguments.checkout),
        }
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
