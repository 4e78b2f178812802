"""What a run's earlier checkpoints offer a rule, built up one position at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.judge.entry import Entry, Memory
from screener.judge.judgement import NOT_PROBED
from screener.judge.rules.names import better
from screener.measure.measurement import Measurement
from screener.measure.readings import Basis, Reading

WINDOW = 9
"""Positions that ``recent`` looks back over: enough for a median, and short enough to follow
a learning-rate schedule."""

_DEPTHS = list(Depth)
_Series = tuple[str, Basis]


class Baseline(NamedTuple):
    reading: Reading
    checkpoint: str
    measurement: Measurement | None = None
    """Whose value it is; for a median, whose is nearest to it."""


class _Position(NamedTuple):
    entries: Sequence[Entry]
    """The most telling last: the deepest, then the newest."""
    sound: bool
    trusted: dict[_Series, Baseline]
    flagged: dict[_Series, Baseline]


class Baselines:
    """Follows the given metrics. Each basis of a metric is a series of its own."""

    def __init__(self, metrics: Mapping[str, Collection[str]]) -> None:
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
        self.streaks: dict[str, int] = {}
        self.afresh = False
        """Whether the user has accepted a lasting change, which also retires the base."""
        self._good: dict[Depth, Entry] = {}
        self._holders: dict[object, Sequence[Entry]] = {}
        """Each thing that is kept above → the rows of the position that it came from."""

    def start_afresh(self) -> "Baselines":
        fresh = Baselines(self._metrics)
        fresh._good, fresh.afresh = self._good, True
        fresh._holders = {depth: self._holders[depth] for depth in self._good}
        return fresh

    def add(self, entries: Sequence[Entry]) -> None:
        """Take in the judged rows of the next position: one step, in any number of places."""
        entries = sorted(entries, key=_weight)
        verdicts = {entry.result.verdict for entry in entries}
        position = _Position(entries, Verdict.CRITICAL not in verdicts, {}, {})
        self.streaks = {rule: n for entry in entries for rule, n in entry.streaks.items()}
        faultless = all(map(_is_faultless, entries))
        for entry in entries:
            self._take_values(entry, position)
            if faultless and not entry.overwritten:
                self._good[entry.measurement.depth] = entry
                self._holders[entry.measurement.depth] = entries
        self._window.append(position)
        for series, baseline in position.trusted.items():
            self._trust(series, baseline, entries)

    def memory(self) -> Memory:
        """Adding only these rows, in order, to fresh baselines gives these baselines again."""
        detailed = (*self.neighbours(), *self.anchors.values(), self.previous)
        near = {entry.result.id or 0 for entry in detailed if entry}
        positions = (*(position.entries for position in self._window), *self._holders.values())
        kept = {entry.result.id or 0 for entries in positions for entry in entries}
        return Memory(sorted(near), sorted(kept - near))

    def last_good(self, measurement: Measurement) -> str | None:
        """The latest earlier checkpoint that was ok, and that training can be resumed from.

        One that was read less deeply than this one may have the same fault, unseen.
        """
        needed = Depth.SAMPLE if measurement.unreadable else measurement.depth
        found = (entry for depth, entry in self._good.items() if depth.reaches(needed))
        good = max(found, key=lambda entry: (entry.position, _weight(entry)), default=None)
        return good.measurement.location.label if good else None

    def recent(self, metric: str, align: Callable[[Baseline], Baseline | None]) -> Baseline | None:
        """The window's median. A level that was flagged for the whole window becomes the norm.

        ``align`` makes a value comparable with the subject's, if it can.
        """

        def found_in(tables: Iterable[dict[_Series, Baseline]]) -> list[Baseline]:
            each = (aligned(table, metric, align) for table in tables)
            return [baselines[-1] for baselines in each if baselines]

        found = found_in(p.trusted for p in self._window)
        if not found and len(self._window) == WINDOW:
            found = found_in(p.flagged for p in self._window)
        if len(found) <= 1:
            return found[0] if found else None
        middle = median(baseline.reading.value for baseline in found)
        nearest = min(found, key=lambda baseline: abs(baseline.reading.value - middle))
        span = f"the median of {len(found)} up to {found[-1].checkpoint}"
        return Baseline(Reading(middle, nearest.reading.basis), span, nearest.measurement)

    def levels(self, series: _Series) -> list[float]:
        """The window's trusted values, oldest first. Trouble must not raise its own bar."""
        return [p.trusted[series].reading.value for p in self._window if series in p.trusted]

    @property
    def empty(self) -> bool:
        return not self._window

    def neighbours(self) -> list[Entry]:
        """The window's last two sound steps that were hashed by tensor, and by file."""
        kinds: defaultdict[bool, dict[str, Entry]] = defaultdict(dict)
        for position in reversed(self._window):
            for entry in reversed(position.entries) if position.sound else ():
                if len(kind := kinds[entry.measurement.signature.tensors_digest is None]) < 2:
                    kind.setdefault(entry.position, entry)
        return [entry for kind in kinds.values() for entry in kind.values()]

    def _take_values(self, entry: Entry, position: _Position) -> None:
        distrusted = entry.distrusted
        for metric, reading in entry.values.items():
            if metric in self._metrics:
                fit = position.sound and metric not in distrusted
                baseline = Baseline(reading, entry.result.checkpoint, entry.measurement)
                (position.trusted if fit else position.flagged)[metric, reading.basis] = baseline
        if position.sound and not entry.measurement.unreadable:
            self.previous, self._holders["previous"] = entry, position.entries
            doubted = distrusted.intersection(entry.derived)
            for key in entry.measurement.signature.sketches:
                if not any(metric.startswith(key.partition(":")[0]) for metric in doubted):
                    self.anchors[key], self._holders[key] = entry, position.entries

    def _trust(self, series: _Series, baseline: Baseline, entries: Sequence[Entry]) -> None:
        value = baseline.reading.value
        self.latest[series], self._holders["latest", series] = baseline, entries
        self.bases[series[0]] = series[1]
        # Only the extremes that a rule asks for, since each is one more row to read back.
        scopes, lower = self._metrics[series[0]], better(series[0]) == "lower"
        if "best" in scopes and lower and value <= self.lowest.get(series, baseline).reading.value:
            self.lowest[series], self._holders["lowest", series] = baseline, entries
        wants_highest = "peak" in scopes or ("best" in scopes and not lower)
        if wants_highest and value >= self.highest.get(series, baseline).reading.value:
            self.highest[series], self._holders["highest", series] = baseline, entries


def aligned(
    table: dict[_Series, Baseline], metric: str, align: Callable[[Baseline], Baseline | None]
) -> list[Baseline]:
    """Those of a metric's series that can be compared with the subject's value."""
    return [found for key, each in table.items() if key[0] == metric and (found := align(each))]


def _is_faultless(entry: Entry) -> bool:
    """As far as it was read. One that went unprobed is as good as one screened at depth weights."""
    serious = {f.rule for f in entry.result.findings if f.severity is not Severity.NOTICE}
    return entry.result.verdict is Verdict.OK or serious == {NOT_PROBED}


def _weight(entry: Entry) -> tuple[int, int]:
    return _DEPTHS.index(entry.measurement.depth), entry.result.id or 0
