"""A run's verdicts in the order that training went through them."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from screener.core.depth import Depth
from screener.core.location import Location
from screener.core.verdicts import Severity, Verdict


@dataclass(frozen=True)
class Point:
    """One judged save, light enough to read a whole run of them."""

    id: int
    location: Location
    verdict: Verdict
    depth: Depth
    saved_at: datetime | None
    seen_at: datetime
    superseded: bool
    abandoned_at: datetime | None
    base: str | None
    last_good: str | None
    context: bool
    """Nobody asked about it. It was judged only as the history of one that was asked about."""
    fired: Mapping[str, Severity]
    undecided: frozenset[str]
    """Rules that lacked a value, or whose condition held but not yet often enough to fire."""

    @property
    def written_at(self) -> datetime:
        return self.saved_at or self.seen_at


def in_training_order(points: Sequence[Point]) -> list[Point]:
    """Given them by position, puts what was saved before a rollback before what was saved since.

    A final model has no step. It comes last, unless training went on after it was seen.
    """
    rollbacks = sorted({point.abandoned_at for point in points if point.abandoned_at})
    stepped = [point for point in points if point.location.step is not None]
    stepped.sort(key=lambda point: (point.location.stage, bisect(rollbacks, point.written_at)))
    finals = [point for point in points if point.location.step is None]
    newest_first: list[Point] = []
    for final in reversed(finals):
        while stepped and (saved_at := stepped[-1].saved_at) and saved_at > final.seen_at:
            newest_first.append(stepped.pop())
        newest_first.append(final)
    return stepped + newest_first[::-1]
