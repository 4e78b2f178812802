"""A result together with what the store must remember to judge it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading

STEPLESS = "1"
"""Positions from here on belong to checkpoints with no step."""


@dataclass(frozen=True)
class Entry:
    result: Result
    position: str
    """Sorts a run. The rows of one step share it."""
    base_id: int | None = None
    no_base: str = ""
    domain: str | None = None
    finished: bool | None = None
    """Whether the run had ended, if screener was told."""
    derived: Mapping[str, Reading] = field(default_factory=dict)
    """Values worked out from the run's history, such as how far the weights moved."""
    streaks: Mapping[str, int] = field(default_factory=dict)
    """Rule → checkpoints in a row for which its condition has held, if it asks for several."""
    held_back: frozenset[str] = frozenset()
    """Metrics that are in doubt although no finding rests on them."""
    superseded: bool = False
    abandoned_at: datetime | None = None
    """When training, rolled back, saved a lower step instead of going on from this one."""
    pruned: bool = False

    @property
    def measurement(self) -> Measurement:
        return self.result.measurement

    @cached_property
    def values(self) -> dict[str, Reading]:
        return {**self.measurement.readings.values, **self.derived}

    @cached_property
    def digests(self) -> dict[str, int]:
        """Tensor name → content hash, whichever file holds it."""
        digests: dict[str, int] = {}
        for file in self.measurement.signature.tensor_digests.values():
            digests |= file
        return digests

    @cached_property
    def distrusted(self) -> frozenset[str]:
        """The metrics that must not serve as baselines.

        A warning spoils only the values that it rests on. Otherwise a run that draws the same
        warning at every step would have no baselines, and its collapse would go unseen.
        """
        if self.result.verdict is Verdict.CRITICAL:
            return frozenset(self.values)
        return self.held_back.union(
            comparison.metric
            for finding in self.result.findings
            if finding.severity is not Severity.NOTICE
            for comparison in finding.comparisons
        )

    def is_on_line(self, ended_at: datetime | None) -> bool:
        """Whether it was part of the run just before that rollback or, with None, is so now."""
        if ended_at is None:
            return self.abandoned_at is None
        saved_at = self.measurement.saved_at
        existed = saved_at is None or saved_at < ended_at
        return existed and (self.abandoned_at or ended_at) >= ended_at


def position_of(measurement: Measurement, first_seen: datetime) -> str:
    """By stage and step; those with no step come last, in the order they were saved."""
    location = measurement.location
    if location.step is not None:
        return f"0:{location.stage:06}:{location.step:019}"
    moment = (measurement.saved_at or first_seen).astimezone(UTC)
    return f"{STEPLESS}:{moment:%Y%m%dT%H%M%S.%f}:{measurement.fingerprint}"
