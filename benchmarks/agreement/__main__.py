"""Scores models with lm-evaluation-harness, and asks whether the exam orders them the same way.

It can be stopped, started again, and extended with a larger --share.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open

from benchmarks.agreement import variants
from benchmarks.agreement.pairs import Answers, Array
from benchmarks.agreement.plan import BENCHMARKS, PROSE_LOSS, SETS
from benchmarks.agreement.report import report
from screener.screening.one_off import open_one_off


def size(checkpoint: Path) -> int:
    """Count a checkpoint's parameters."""
    with safe_open(checkpoint / "model.safetensors", "numpy") as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def examine(checkpoints: Sequence[Path], store: Path) -> dict[str, Array]:
    """Screen each checkpoint with the default options, and return the metrics under study."""
    with open_one_off({"db": store}) as one_off:
        results = one_off.screen_targets(map(str, checkpoints))
    readings = [result.measurement.readings.values for result in results]
    metrics = [*(benchmark.ability for benchmark in BENCHMARKS), PROSE_LOSS, "probe_tokens"]
    return {metric: np.array([each[metric].value for each in readings]) for metric in metrics}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        help="folder with benchmarks/*.jsonl and wikitext-2-valid.txt",
    )
    parser.add_argument("--work", type=Path, required=True, help="folder for 10 GB of models")
    parser.add_argument("--models", choices=SETS, default="held-out")
    parser.add_argument("--share", type=float, default=1.0, help="of each benchmark's questions")
    parser.add_argument(
        "--verify", metavar="MODEL", help="only compare the packed and plain harness"
    )
    options = parser.parse_args()
    from benchmarks.agreement import lm_harness  # The help needs no lm-eval.

    if options.verify:
        lm_harness.verify(options.verify, options.data)
        return
    work = options.work.resolve() / options.models
    (work / "harness").mkdir(parents=True, exist_ok=True)
    models = SETS[options.models]
    checkpoints = [work / "models" / model.name for model in models]
    results = []
    for model, checkpoint in zip(models, checkpoints, strict=True):
        variants.build(model, options.data, checkpoint)
        file = work / "harness" / f"{model.name}.json"
        lm_harness.score(checkpoint, options.data, options.share, file)
        results.append(json.loads(file.read_text()))
    report(
        [model.name for model in models],
        np.array([size(checkpoint) for checkpoint in checkpoints]),
        {each.name: Answers.of([result[each.name] for result in results]) for each in BENCHMARKS},
        examine(checkpoints, work / "screener.duckdb"),
    )


if __name__ == "__main__":
    main()
