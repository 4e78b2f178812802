"""Judging a checkpoint that has a long history, and replaying that history."""

import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.harness import print_table
from screener.core.depth import Depth
from screener.core.location import Location
from screener.core.verdicts import Verdict
from screener.db.database import Database
from screener.db.writing import write
from screener.judge.entry import Entry, position_of
from screener.judge.judgement import Result
from screener.judge.rules.policy import load_policy
from screener.measure.measurement import Description, Measurement, Signature
from screener.measure.metrics import catalog, integrity
from screener.measure.readings import Readings
from screener.measure.tensors.sketches import LENGTH
from screener.screening import judging

START = datetime(2026, 1, 1, tzinfo=UTC)
METRICS = [metric.name for metric in catalog.expand()]
FAULTS = {metric.name for metric in integrity.METRICS if "share" not in metric.name}
FAULTS |= {name for name in METRICS if "nonfinite" in name or "zero" in name or "failed" in name}
SHARDS, TENSORS_PER_SHARD = 4, 75
BATCH = 500


def healthy_run() -> Iterator[Measurement]:
    """Every metric, 300 tensor hashes and three sketches, all changing at each step."""
    random = np.random.default_rng(0)
    weights = random.normal(size=(3, LENGTH))
    for step in count(1):
        readings = Readings()
        for name, noise in zip(METRICS, random.random(len(METRICS)) / 1000, strict=True):
            readings.record(name, 0 if name in FAULTS else 1 + 1 / (100 + step) + noise)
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
        yield Measurement(
            location, str(step), "probe", Depth.PROBE, readings, Description(), signature, saved_at
        )


def unjudged(measurement: Measurement) -> Entry:
    return Entry(Result(measurement, Verdict.OK, START), position_of(measurement, START))


def costs(predecessors: int, folder: str) -> list[str]:
    criteria = judging.Criteria(load_policy(), "math")
    database, run = Database(Path(folder, f"{predecessors}.duckdb")), healthy_run()
    with database.transaction() as connection:
        for _ in range(predecessors // BATCH):
            write(connection, [unjudged(next(run)) for _ in range(BATCH)])
    with database.transaction() as connection:
        start = time.perf_counter()
        flagged = judging.rejudge(connection, "/run", criteria)
        replay = time.perf_counter() - start
    assert not flagged, f"The run is healthy, yet: {flagged[0].findings}"
    timings = (record_seconds(database, next(run), criteria) for _ in range(5))
    judge, whole = map(median, zip(*timings, strict=True))
    return [
        f"{predecessors:,}",
        f"{judge:.3f} s",
        f"{whole:.3f} s",
        f"{replay:.1f} s",
        f"{replay / predecessors * 1000:.2f} ms",
    ]


def record_seconds(
    database: Database, measurement: Measurement, criteria: judging.Criteria
) -> tuple[float, float]:
    """On a newly opened file, as the daemon does it: the judging, and the whole transaction."""
    opening = time.perf_counter()
    with database.transaction() as connection:
        start = time.perf_counter()
        judging.record(connection, measurement, criteria)
        judged = time.perf_counter()
    return judged - start, time.perf_counter() - opening


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            ["Predecessors", "Judge one", "With open and commit", "Replay and store", "Each"],
            (costs(size, scratch) for size in (1_000, 10_000)),
        )
