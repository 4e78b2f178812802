"""Ranks an org on a loopback Hub that adds 50 ms to every request.

python -m benchmarks.rank [--model REPO] [--beside SCREENER] [COUNT...]

Each repo holds the same real model and tokenizer, but has a config and a weights hash of its own,
so that each is measured.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.harness import SCREENER, print_table, public_model, run
from tests.support.hub import hub_process

LATENCY = 0.05
ATTEMPTS = ("first run", "rerun")


def lines(model: Path, counts: list[int], programs: list[str]) -> Iterator[list[object]]:
    # Earlier releases cannot read from a Hub that signs ranges as the real one does.
    server = hub_process(latency=LATENCY, binds_ranges=len(programs) == 1)
    with server as hub, tempfile.TemporaryDirectory() as scratch:
        hub.publish("source/model", model)
        for count in counts:
            org = f"org{count}"
            for number in range(count):
                hub.copy("source/model", f"{org}/model-{number}", distinct=True)
            for attempt, (turn, program) in product(ATTEMPTS, enumerate(programs)):
                options = [
                    "--depth",
                    "sample",
                    "--format",
                    "json",
                    "--db",
                    f"{scratch}/{org}-{turn}",
                ]
                hub.forget()
                cost = run([program, "rank", "--org", org, *options])
                if sum(row["rank"] is not None for row in json.loads(cost.output)) != count:
                    sys.exit("Some repos were not ranked.")
                times = [f"{cost.seconds:.1f}", f"{cost.seconds / count:.3f}"]
                reads = f"{hub.count('cdn'):,}"
                yield [
                    f"{count:,}, {attempt}{', beside it' * turn}",
                    *times,
                    reads,
                    f"{cost.peak_mb:.0f}",
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--beside", metavar="SCREENER", help="another release's program")
    arguments = parser.parse_args()
    programs = [SCREENER, *filter(None, [arguments.beside])]
    headings = ["Repos", "Seconds", "Seconds a repo", "Requests for weights", "Peak MB"]
    print_table(headings, lines(public_model(arguments.model), arguments.counts, programs))


if __name__ == "__main__":
    main()
