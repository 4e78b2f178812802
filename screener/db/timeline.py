"""A run's verdicts in training order, light enough to read after every screening."""

import json
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from pydantic import TypeAdapter

from screener.core.depth import Depth
from screener.core.verdicts import Severity
from screener.db.database import Connection
from screener.judge.judgement import Comparison, Finding

_COMPARISONS = TypeAdapter(tuple[Comparison, ...])


@dataclass(frozen=True)
class Point:
    """One version of one checkpoint, under its deepest result."""

    id: int
    """Of its first result, so that measuring it again does not make it another point."""
    result_id: int
    run: str
    checkpoint: str
    place: str
    commit: str | None
    superseded: bool
    """Overwritten since, so nobody can resume from it."""
    abandoned_at: datetime | None
    """When training went back to an earlier step, and gave this one up."""
    stage: int
    step: int | None
    saved_at: datetime | None
    seen_at: datetime
    depth: Depth
    base: str | None
    unreadable: str | None
    fired: Mapping[str, Severity]
    undecided: frozenset[str]
    """Rules that lacked a value, or whose condition held but not yet often enough to fire."""

    @property
    def label(self) -> str:
        """A branch with no step moves on, so only the commit says which version is meant."""
        if self.commit and self.step is None:
            return f"{self.checkpoint} (commit {self.commit[:8]})"
        return self.checkpoint

    @property
    def written_at(self) -> datetime:
        return self.saved_at or self.seen_at


_POINTS = """
    SELECT min(id) OVER versions AS first_id, id, run, checkpoint, place, superseded, step,
           saved_at, min(screened_at) OVER versions, depth, base, unreadable, undecided, revision,
           streaks, abandoned_at, stage
    FROM results
    WHERE run_key = $run
    WINDOW versions AS (PARTITION BY place, fingerprint)
    QUALIFY 1 = row_number() OVER (
        versions ORDER BY unreadable IS NULL DESC, list_position($depths, depth) DESC, id DESC)
    ORDER BY position, superseded DESC, saved_at, first_id
"""


def has_trouble(connection: Connection, run_key: str, threshold: Severity) -> bool:
    rows = connection.execute(
        """
        SELECT 1 FROM results JOIN findings ON result_id = id
        WHERE run_key = ? AND list_contains(?, severity) LIMIT 1
        """,
        [run_key, [severity.value for severity in Severity if severity.reaches(threshold)]],
    )
    return bool(rows.fetchall())


def load(connection: Connection, run_key: str) -> list[Point]:
    fired: dict[int, dict[str, Severity]] = {}
    for result_id, rule, severity in connection.execute(
        "SELECT id, rule, severity FROM findings JOIN results ON id = result_id WHERE run_key = ?",
        [run_key],
    ).fetchall():
        fired.setdefault(result_id, {})[rule] = Severity(severity)
    rows = connection.execute(_POINTS, {"run": run_key, "depths": [d.value for d in Depth]})
    points = [
        Point(
            id=row[0],
            result_id=row[1],
            run=row[2],
            checkpoint=row[3],
            place=row[4],
            commit=row[13],
            superseded=row[5],
            abandoned_at=row[15],
            stage=row[16],
            step=row[6],
            saved_at=row[7],
            seen_at=row[8],
            depth=Depth(row[9]),
            base=row[10],
            unreadable=row[11],
            fired=fired.get(row[1], {}),
            undecided=frozenset(json.loads(row[12])).union(
                rule for rule, streak in json.loads(row[14]).items() if streak
            ),
        )
        for row in rows.fetchall()
    ]
    return _in_training_order(points)


def _in_training_order(points: list[Point]) -> list[Point]:
    """What was saved before a rollback comes before what was saved since, whatever its step.

    A final model has no step. It comes last, unless training went on after it was seen.
    """
    rollbacks = sorted({point.abandoned_at for point in points if point.abandoned_at})
    stepped = [point for point in points if point.step is not None]
    stepped.sort(key=lambda point: (point.stage, bisect(rollbacks, point.written_at)))
    finals = [point for point in points if point.step is None]
    newest_first: list[Point] = []
    for final in reversed(finals):
        while stepped and (saved_at := stepped[-1].saved_at) and saved_at > final.seen_at:
            newest_first.append(stepped.pop())
        newest_first.append(final)
    return stepped + newest_first[::-1]


def findings(connection: Connection, point: Point) -> list[Finding]:
    """The most severe first."""
    rows = connection.execute(
        "SELECT rule, severity, message, comparisons, causes, advice FROM findings "
        "WHERE result_id = ? ORDER BY ordinal",
        [point.result_id],
    ).fetchall()
    return [
        Finding(rule, Severity(severity), message, _COMPARISONS.validate_json(compared), *guidance)
        for rule, severity, message, compared, *guidance in rows
    ]


def comparable_values(connection: Connection, metric: str, point: Point) -> dict[int, float]:
    """Result id → value, for the run's readings that were taken as this point's was."""
    return dict(
        connection.execute(
            """
            SELECT other.result_id, other.value
            FROM readings AS own
            JOIN readings AS other USING (metric, version, precision, reference, tokenizer, sampled)
            WHERE own.result_id = $id AND own.metric = $metric AND other.result_id IN (
                SELECT id FROM results WHERE run_key = (SELECT run_key FROM results WHERE id = $id))
            """,
            {"id": point.result_id, "metric": metric},
        ).fetchall()
    )
