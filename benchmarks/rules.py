"""Storing and judging a checkpoint that has a long history, and judging that history again."""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks.harness import print_table
from screener.alerts.incidents import Route, update_run
from screener.core.depth import Depth
from screener.core.location import Location, position_of
from screener.db import rows
from screener.db.database import Connection, Database
from screener.db.runs import facts
from screener.db.runs.judgements import save_row
from screener.judge.changes.repeated_weights import part_hashes
from screener.judge.entry import BaseRef
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from screener.measure.assembly import assemble
from screener.measure.measurement import Measurement, Signature, Stage
from screener.measure.metrics import catalog
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.measure.tensors.sketches import LENGTH
from screener.screening.ledger import Ledger

START = datetime(2026, 1, 1, tzinfo=UTC)
METRICS = [metric.name for metric in catalog.expand()]
FAULTS = {
    metric.name
    for metric in catalog.expand()
    if metric.better == "lower" and not re.search("bits|epsilon|cosine|loss", metric.name)
}
"""These are 0 in a healthy checkpoint."""
SHARDS, TENSORS_PER_SHARD = 4, 75
NAMES = [f"model.layers.{n}.weight" for n in range(SHARDS * TENSORS_PER_SHARD)]
BATCH, REPEATS, BROKEN_STEP = 100, 40, 20
RECIPE = Recipe.load(Depth.WEIGHTS)
LEDGER, ROUTE = Ledger("watch /run", Criteria(load_policy(), "math")), Route("run")


def healthy_value(metric: str, level: float) -> float:
    """A level near 1 suits every metric but these."""
    if metric.startswith(("context_gain", "expert_variety")):
        return 4 * level
    return 0 if metric in FAULTS else level


def healthy_run() -> Iterator[Measurement]:
    """Every metric, 300 tensor hashes and three sketches, all changing at each step."""
    random = np.random.default_rng(0)
    weights = random.normal(size=(3, LENGTH))
    for step in count(1):
        readings = Readings()
        for name, noise in zip(METRICS, random.random(len(METRICS)) / 1000, strict=True):
            readings.record(name, healthy_value(name, 1 + 1 / (100 + step) + noise))
        readings.record("nonfinite_values", step == BROKEN_STEP)
        weights += random.normal(scale=0.001, size=weights.shape)
        parts = ("body:a", "input_rows:a", "added_input_rows:a")
        digests = random.integers(2**64, size=(SHARDS, TENSORS_PER_SHARD), dtype=np.uint64)
        signature = Signature(
            tensors_digest=f"{digests[0, 0]:032x}",
            tensor_digests={
                f"model-{shard}.safetensors": {
                    f"model.layers.{shard}.experts.{n}.weight": digest
                    for n, digest in enumerate(row)
                }
                for shard, row in enumerate(digests.tolist())
            },
            sketches=dict(zip(parts, map(tuple, weights.tolist()), strict=True)),
        )
        location = Location("dir", f"/run/{step}", f"run/{step}", "run", "/run", step=step)
        saved_at = START + timedelta(minutes=step)
        readings.record_vector(
            "tensor_norm", dict(zip(NAMES, random.random(len(NAMES)), strict=True))
        )
        stage = Stage(str(step), "", Depth.WEIGHTS, readings, signature, saved_at=saved_at)
        yield assemble(location, RECIPE, [stage])


def store_unjudged(connection: Connection, run: list[Measurement]) -> None:
    """The rows that recording each would leave, in a tenth of the time."""
    stage_ids = facts.add(connection, [measurement.stages[0] for measurement in run])
    ids = rows.select_ids(connection, f"SELECT nextval('result_ids') FROM range({len(run)})")
    saves = (
        save_row(each, BaseRef(), START)
        | {"id": number, "owner": LEDGER.owner, "position": position_of(each.location, START)}
        | {"context": False, "pruned": False, "first_seen_at": START}
        | {"stage_ids": [stage_id], "marks": sorted(part_hashes(each.signature))}
        for each, number, stage_id in zip(run, ids, stage_ids, strict=True)
    )
    rows.insert(connection, "judgements", saves)


class TimedDatabase(Database):
    longest_hold = 0.0

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        start = time.perf_counter()
        with super().transaction() as connection:
            yield connection
        self.longest_hold = max(self.longest_hold, time.perf_counter() - start)


class Watched:
    """A store that holds a run of so many steps, with an incident early on that is long over."""

    def __init__(self, predecessors: int, folder: str) -> None:
        self.predecessors, self._run = predecessors, healthy_run()
        path = Path(folder, f"{predecessors}.duckdb")
        with closing(Database(path)) as database:
            for _ in range(predecessors // BATCH):
                with database.transaction() as connection:
                    store_unjudged(connection, list(islice(self._run, BATCH)))
        self.database = TimedDatabase(path)
        start = time.perf_counter()
        flagged = LEDGER.judge_all(self.database, "/run")
        self.whole_run = time.perf_counter() - start
        assert [new.result.step for _, new in flagged] == [BROKEN_STEP]
        with self.database.transaction() as connection:
            update_run(connection, LEDGER.run("/run"), ROUTE)

    def next_seconds(self) -> float:
        """The daemon's transaction: open the file, store, judge, update incidents and commit."""
        measurement, start = next(self._run), time.perf_counter()
        with self.database.transaction() as connection:
            LEDGER.record(connection, measurement, BaseRef())
            progress = LEDGER.judge(connection, "/run", LEDGER.state(connection, "/run"))
            update_run(connection, LEDGER.run("/run"), ROUTE, uneventful=progress.uneventful)
        assert [new.result.verdict for _, new in progress.judged] == ["ok"]
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100, 10_000])
    with tempfile.TemporaryDirectory() as scratch:
        stores = [Watched(size, scratch) for size in parser.parse_args().sizes]
        turns = [[store.next_seconds() for store in stores] for _ in range(REPEATS)]
        timings = list(zip(*turns, strict=True))
        print_table(
            ["Predecessors", "The next, median", "Mean", "Ratio", "The whole run", "Longest hold"],
            (
                [
                    f"{store.predecessors:,}",
                    f"{median(times):.3f} s",
                    f"{mean(times):.3f} s",
                    f"{mean(times) / mean(timings[0]):.2f}",
                    f"{store.whole_run:.1f} s",
                    f"{store.database.longest_hold:.2f} s",
                ]
                for store, times in zip(stores, timings, strict=True)
            ),
        )


if __name__ == "__main__":
    main()
