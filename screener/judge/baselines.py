"""What a run's earlier checkpoints offer a rule, built up one position at a time."""

from collections import deque
from collections.abc import Collection, Sequence
from copy import copy
from statistics import median
from typing import NamedTuple

from screener.core.depth import Depth
from screener.core.verdicts import Verdict
from screener.judge.entry import Entry
from screener.measure.readings import Basis, Reading

WINDOW = 9
"""Positions that ``recent`` looks back over: enough for a median, and short enough to follow
a learning-rate schedule."""

_DEPTHS = list(Depth)
_Series = tuple[str, Basis]


class Baseline(NamedTuple):
    reading: Reading
    checkpoint: str


class _Position(NamedTuple):
    entries: Sequence[Entry]
    """The most telling last: the deepest, then the newest."""
    sound: bool
    trusted: dict[_Series, Baseline]
    flagged: dict[_Series, Baseline]


class Baselines:
    """Follows the given metrics. Each basis of a metric is a series of its own."""

    def __init__(self, metrics: Collection[str]) -> None:
        self._metrics = metrics
        self._window: deque[_Position] = deque(maxlen=WINDOW)
        self.latest: dict[_Series, Baseline] = {}
        self.lowest: dict[_Series, Baseline] = {}
        self.highest: dict[_Series, Baseline] = {}
        self.bases: dict[str, Basis] = {}
        """Metric → the basis that it last had."""
        self.previous: Entry | None = None
        """The latest that was neither critical nor unreadable."""
        self.anchors: dict[str, Entry] = {}
        """Sketch key → the checkpoint that movement is measured from."""
        self.last_good: str | None = None
        self.streaks: dict[str, int] = {}
        self.afresh = False
        """Whether the user has accepted a lasting change, which also retires the base."""

    def start_afresh(self) -> "Baselines":
        fresh = Baselines(self._metrics)
        fresh.last_good, fresh.afresh = self.last_good, True
        return fresh

    def fork(self) -> "Baselines":
        """A copy that can go on with other checkpoints."""
        forked = copy(self)
        vars(forked).update({k: copy(v) for k, v in vars(self).items() if k != "previous"})
        return forked

    def add(self, entries: Sequence[Entry]) -> None:
        """Take in the judged rows of the next position: one step, at any depths and places."""
        entries = sorted(entries, key=_weight)
        verdicts = {entry.result.verdict for entry in entries}
        position = _Position(entries, Verdict.CRITICAL not in verdicts, {}, {})
        self.streaks = {rule: n for entry in entries for rule, n in entry.streaks.items()}
        for entry in entries:
            self._take_values(entry, position)
        self._window.append(position)
        for series, baseline in position.trusted.items():
            self._trust(series, baseline)
        if verdicts == {Verdict.OK}:
            self.last_good = entries[-1].result.checkpoint

    def recent(self, series: _Series) -> Baseline | None:
        """The window's median. A level that was flagged for the whole window becomes the norm."""
        found = [p.trusted[series] for p in self._window if series in p.trusted]
        if not found and len(self._window) == WINDOW:
            found = [p.flagged[series] for p in self._window if series in p.flagged]
        if len(found) <= 1:
            return found[0] if found else None
        middle = median(baseline.reading.value for baseline in found)
        span = f"the median of {len(found)} up to {found[-1].checkpoint}"
        return Baseline(Reading(middle, series[1]), span)

    @property
    def empty(self) -> bool:
        return not self._window

    def neighbours(self) -> list[Entry]:
        """The window's sound checkpoints, newest first."""
        return [entry for p in reversed(self._window) if p.sound for entry in reversed(p.entries)]

    def _take_values(self, entry: Entry, position: _Position) -> None:
        distrusted = entry.distrusted
        for metric, reading in entry.values.items():
            if metric in self._metrics:
                fit = position.sound and metric not in distrusted
                baseline = Baseline(reading, entry.result.checkpoint)
                (position.trusted if fit else position.flagged)[metric, reading.basis] = baseline
        if position.sound and not entry.measurement.unreadable:
            self.previous = entry
            doubted = distrusted.intersection(entry.derived)
            for key in entry.measurement.signature.sketches:
                if not any(metric.startswith(key.partition(":")[0]) for metric in doubted):
                    self.anchors[key] = entry

    def _trust(self, series: _Series, baseline: Baseline) -> None:
        value = baseline.reading.value
        self.latest[series] = baseline
        self.bases[series[0]] = series[1]
        if value <= self.lowest.get(series, baseline).reading.value:
            self.lowest[series] = baseline
        if value >= self.highest.get(series, baseline).reading.value:
            self.highest[series] = baseline


def _weight(entry: Entry) -> tuple[int, int]:
    return _DEPTHS.index(entry.measurement.depth), entry.result.id or 0
