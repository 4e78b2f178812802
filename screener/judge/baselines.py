"""What a run's earlier checkpoints offer a rule, built up one position at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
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


class Baseline(NamedTuple):
    reading: Reading
    checkpoint: str
    measurement: Measurement | None = None
    """Whose value it is; for a median, whose is nearest to it."""


Align = Callable[[Baseline], Baseline | None]
"""Makes a baseline comparable with the checkpoint that is being judged, if it can be."""
_Table = dict[str, dict[Basis, Baseline]]
"""By metric. Each basis of a metric is a series of its own."""


class _Position(NamedTuple):
    entries: Sequence[Entry]
    """The deepest comes last, and among equally deep ones the newest."""
    sound: bool
    trusted: _Table
    flagged: _Table


class Baselines:
    def __init__(self, metrics: Mapping[str, set[str]]) -> None:
        """``metrics`` are those to follow, each with the prefixes that the rules use for it."""
        self._metrics = metrics
        self._kept = {metric: _tables_for(metric, scopes) for metric, scopes in metrics.items()}
        self._window: deque[_Position] = deque(maxlen=WINDOW)
        self._tables: dict[str, _Table] = {"latest": {}, "lowest": {}, "highest": {}}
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
        for metric, series in position.trusted.items():
            for baseline in series.values():
                self._trust(metric, baseline, entries)

    def memory(self) -> Memory:
        """Adding only these rows, in order, to fresh baselines gives these baselines again."""
        detailed = (*self.neighbours(), *self.anchors.values(), self.previous)
        near = {entry.result.id or 0 for entry in detailed if entry}
        positions = (*(position.entries for position in self._window), *self._holders.values())
        distinct = {id(entries): entries for entries in positions}.values()
        kept = {entry.result.id or 0 for entries in distinct for entry in entries}
        return Memory(sorted(near), sorted(kept - near))

    def last_good(self, measurement: Measurement) -> str | None:
        """The latest earlier checkpoint that was ok, and that training can be resumed from.

        One that was read less deeply than this one may have the same fault, unseen.
        """
        needed = Depth.SAMPLE if measurement.unreadable else measurement.depth
        found = (entry for depth, entry in self._good.items() if depth.reaches(needed))
        good = max(found, key=lambda entry: (entry.position, _weight(entry)), default=None)
        return good.measurement.location.label if good else None

    def latest_basis(self, metric: str) -> Basis | None:
        return next(reversed(self._tables["latest"].get(metric, {})), None)

    def previous_value(self, metric: str, align: Align) -> Baseline | None:
        found = _aligned(self._tables["latest"], metric, align)
        return found[-1] if found else None

    def extremes(self, metric: str, align: Align, *, lowest: bool) -> list[Baseline]:
        return _aligned(self._tables["lowest" if lowest else "highest"], metric, align)

    def recent(self, metric: str, align: Align) -> Baseline | None:
        """The window's median. A level that was flagged for the whole window becomes the norm."""

        def found_in(tables: Iterable[_Table]) -> list[Baseline]:
            return [found[-1] for table in tables if (found := _aligned(table, metric, align))]

        found = found_in(p.trusted for p in self._window)
        if not found and len(self._window) == WINDOW:
            found = found_in(p.flagged for p in self._window)
        if len(found) <= 1:
            return found[0] if found else None
        middle = median(baseline.reading.value for baseline in found)
        nearest = min(found, key=lambda baseline: abs(baseline.reading.value - middle))
        span = f"the median of {len(found)} up to {found[-1].checkpoint}"
        return Baseline(Reading(middle, nearest.reading.basis), span, nearest.measurement)

    def levels(self, metric: str, basis: Basis) -> list[float]:
        """The window's trusted values, oldest first. Trouble must not raise its own bar."""
        found = (position.trusted.get(metric, {}).get(basis) for position in self._window)
        return [baseline.reading.value for baseline in found if baseline]

    def recent_saves(self) -> list[Measurement]:
        """The window's sound saves."""
        latest = [position.entries[-1] for position in self._window if position.sound]
        return [entry.measurement for entry in latest if not entry.measurement.unreadable]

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
        checkpoint, measurement, values = entry.result.checkpoint, entry.measurement, entry.values
        for metric in self._metrics:
            if reading := values.get(metric):
                fit = position.sound and metric not in distrusted
                series = (position.trusted if fit else position.flagged).setdefault(metric, {})
                series[reading.basis] = Baseline(reading, checkpoint, measurement)
        if position.sound and not entry.measurement.unreadable:
            self.previous, self._holders["previous"] = entry, position.entries
            doubted = distrusted.intersection(entry.derived)
            for key in entry.measurement.signature.sketches:
                if not any(metric.startswith(key.partition(":")[0]) for metric in doubted):
                    self.anchors[key], self._holders[key] = entry, position.entries

    def _trust(self, metric: str, baseline: Baseline, entries: Sequence[Entry]) -> None:
        value, basis = baseline.reading.value, baseline.reading.basis
        for kind in self._kept[metric]:
            series = self._tables[kind].setdefault(metric, {})
            old = series.get(basis, baseline).reading.value
            if kind == "latest" or (value <= old if kind == "lowest" else value >= old):
                series.pop(basis, None)  # The series that was last added to comes last.
                series[basis], self._holders[kind, metric, basis] = baseline, entries


def _tables_for(metric: str, scopes: set[str]) -> set[str]:
    """Only the extremes that a rule asks for are kept, since each is one more row to read back."""
    tables = {"best": "lowest" if better(metric) == "lower" else "highest", "peak": "highest"}
    return {"latest", *(tables[scope] for scope in scopes if scope in tables)}


def _aligned(table: _Table, metric: str, align: Align) -> list[Baseline]:
    return [found for each in table.get(metric, {}).values() if (found := align(each))]


def _is_faultless(entry: Entry) -> bool:
    """As far as it was read. One that went unprobed is as good as one screened at depth weights."""
    serious = {f.rule for f in entry.result.findings if f.severity is not Severity.NOTICE}
    return entry.result.verdict is Verdict.OK or serious == {NOT_PROBED}


def _weight(entry: Entry) -> tuple[int, int]:
    return _DEPTHS.index(entry.measurement.depth), entry.result.id or 0
