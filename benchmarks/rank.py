"""Ranks an org on a loopback Hub that adds 50 ms to every request.

python -m benchmarks.rank [--model REPO] [COUNT...]

Each repo holds the same real model and tokenizer, but has a config and a weights hash of its own,
so that each is measured.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import SCREENER, print_table, public_model, run
from tests.support.hub import hub_process

LATENCY = 0.05


def lines(model: Path, counts: list[int]) -> Iterator[list[object]]:
    with hub_process(latency=LATENCY) as hub, tempfile.TemporaryDirectory() as scratch:
        hub.publish("source/model", model)
        for count in counts:
            org = f"org{count}"
            for number in range(count):
                hub.copy("source/model", f"{org}/model-{number}", distinct=True)
            options = ["--depth", "sample", "--format", "json", "--db", f"{scratch}/{org}.duckdb"]
            for attempt in ("first run", "rerun"):
                hub.forget()
                cost = run([SCREENER, "rank", "--org", org, *options])
                if sum(row["rank"] is not None for row in json.loads(cost.output)) != count:
                    sys.exit("Some repos were not ranked.")
                times = [f"{cost.seconds:.0f}", f"{cost.seconds / count:.3f}"]
                reads = f"{hub.count('cdn'):,}"
                yield [f"{count:,}, {attempt}", *times, reads, f"{cost.peak_mb:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    headings = ["Repos", "Seconds", "Seconds a repo", "Requests for weights", "Peak MB"]
    print_table(headings, lines(public_model(arguments.model), arguments.counts))


if __name__ == "__main__":
    main()
