"""What the page's charts show. ``templates/charts.html`` draws them as SVG."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from importlib.resources import files
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from screener.core.verdicts import Verdict
from screener.db.runs.curves import CHARTED, History, Save
from screener.judge.baselines import WINDOW
from screener.judge.judgement import Result
from screener.measure.geometry.capacity import HIGH_EPSILON, LOW_EPSILON
from screener.measure.metrics import catalog, derived
from screener.measure.metrics.layers import FALLING, PROFILE
from screener.ranking.metrics import LOSS
from screener.reports.axes import Axis, doubling_axis, linear_axis, tenfold_axis
from screener.reports.columns import has_changed, is_share


@dataclass(frozen=True)
class PublishedModel:
    name: str
    width: int
    input_epsilon: float
    capacity: float | None
    """It is None where the paper calls it indeterminate."""


def published_models() -> list[PublishedModel]:
    table = files("screener.reports").joinpath("published.csv").read_text(encoding="utf-8")
    _header, *rows = csv.reader(table.splitlines())
    return [
        PublishedModel(name, int(width), float(epsilon), float(capacity) if capacity else None)
        for name, width, epsilon, capacity in rows
    ]


_LEAST_TREND_SPAN = 0.05
_WIDEST_LINEAR, _NOTABLE_RATIO = 20, 1.8
# A longer curve is thinned to the lowest and highest point in each of so many columns.
_MOST_POINTS, _COLUMNS = 150, 50


class Point(NamedTuple):
    x: float
    y: float
    label: str
    kind: str
    """A verdict, or ``published``."""
    abandoned_at: datetime | None = None


@dataclass(frozen=True)
class Mark:
    """A line across the chart or, with an ``end``, a band."""

    at: float
    label: str
    kind: str
    end: float | None = None


@dataclass(frozen=True)
class Chart:
    metric: str
    x_label: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    joined: bool = False
    x_marks: Sequence[Mark] = ()
    y_marks: Sequence[Mark] = ()

    @property
    def title(self) -> str:
        return catalog.title(self.metric)

    @property
    def meaning(self) -> str:
        metric = catalog.lookup(self.metric)
        found = metric or derived.METRICS.get(self.metric)
        return found.meaning if found else "worked out from the run's history"

    @property
    def better(self) -> str | None:
        metric = catalog.lookup(self.metric)
        return metric.better if metric else None

    @property
    def kinds(self) -> set[str]:
        """The kinds of point and mark that the legend must explain."""
        drawn = {"abandoned" if point.abandoned_at else point.kind for point in self.points}
        return drawn | {mark.kind for mark in (*self.x_marks, *self.y_marks)}


def trends(
    history: History, last_good: str | None, first: Sequence[str] = (), most: int | None = None
) -> list[Chart]:
    """Chart the metrics in ``first`` that vary, and then the main ones, the flat ones last."""
    saves = history.saves
    if len(saves) < 2:
        return []
    steps, x_label = _steps(saves)
    x_axis = linear_axis([steps[0], steps[-1]], whole=True)
    good = [place for place, save in enumerate(saves) if save.label == last_good]
    marks = [*_bands(saves, steps), *(Mark(steps[place], "last good", "good") for place in good)]
    thinning = _Thinning(saves, steps, good)
    usual = _usual_metrics(history)
    usual.sort(key=lambda name: is_flat(history, name))
    charts: list[Chart] = []
    for name in dict.fromkeys([*first, *usual]):
        if len(charts) == most or not (curve := history.curves.get(name)):
            continue
        places = thinning.kept(curve.comparable, curve.values)
        values = curve.values[places].tolist()
        if len(values) < 2 or (name not in usual and len(set(values)) == 1):
            continue
        points = [
            Point(steps[at], value, (save := saves[at]).label, save.verdict, save.abandoned_at)
            for at, value in zip(places.tolist(), values, strict=True)
        ]
        bases = [] if curve.base is None or name.startswith("trainer_") else [curve.base]
        y_axis = linear_axis([min(values), max(values), *bases], least_span=_LEAST_TREND_SPAN)
        y_axis = replace(y_axis, percent=is_share(name))
        level = [Mark(base, "base", "base") for base in bases]
        charts.append(Chart(name, x_label, x_axis, y_axis, points, True, marks, level))
    return charts


@dataclass(frozen=True)
class LayerChart:
    """One line for each layer."""

    title: str
    x_label: str
    x: Axis
    y: Axis
    lines: Mapping[int, tuple[Sequence[float], Sequence[float]]]
    """By layer, its steps and its values."""
    falls: bool
    """Whether trouble makes its values smaller."""

    @property
    def odd_layer(self) -> int | None:
        """The layer that has lately gone furthest the wrong way, if any has by much."""
        worse = {
            layer: max(lately) / lately[-1] if self.falls else lately[-1] / min(lately)
            for layer, (_, values) in self.lines.items()
            if (lately := values[-min(WINDOW, len(values) // 2) - 1 :])
        }
        return next((n for n in worse if worse[n] == max(worse.values()) > _NOTABLE_RATIO), None)


def layer_charts(history: History) -> list[LayerChart]:
    found = []
    for vector, words in PROFILE.items():
        if layers := history.profiles.get(vector):
            steps, x_label = _steps(history.saves)
            lines = {
                n: ([steps[at] for at in each], [*each.values()]) for n, each in layers.items()
            }
            x_axis = linear_axis([steps[0], steps[-1]], whole=True)
            values = [value for _, each in lines.values() for value in each]
            is_wide = max(values) > _WIDEST_LINEAR * min(values)
            y_axis = (
                tenfold_axis(values)
                if is_wide
                else linear_axis(values, least_span=_LEAST_TREND_SPAN)
            )
            found.append(
                LayerChart(words.capitalize(), x_label, x_axis, y_axis, lines, vector in FALLING)
            )
    return found


class _Thinning:
    """Chooses the points of a long run to draw, so that no fault and no spike is lost."""

    def __init__(self, saves: Sequence[Save], steps: Sequence[float], marked: list[int]) -> None:
        self._needed = np.array([save.verdict is not Verdict.OK for save in saves])
        self._needed[marked] = True
        numbers: dict[datetime | None, int] = {}
        self._attempts = np.array([numbers.setdefault(s.abandoned_at, len(numbers)) for s in saves])
        edges = np.linspace(steps[0], steps[-1], _COLUMNS, endpoint=False)
        self._cells = self._attempts * (_COLUMNS + 1) + np.digitize(steps, edges)

    def kept(self, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The flagged and their neighbours, each attempt's ends, and each column's extremes."""
        if len(places) <= _MOST_POINTS:
            return places
        keep = np.convolve(self._needed[places], [1, 1, 1], "same") > 0
        for groups, key in ((self._attempts, places), (self._cells, values[places])):
            order = np.lexsort((key, groups[places]))
            firsts = np.flatnonzero(np.diff(groups[places][order], prepend=-1))
            keep[order[firsts]] = keep[order[firsts - 1]] = True
        return places[keep]


def epsilon_against_width(results: Sequence[Result]) -> Chart | None:
    points = []
    for result in results:
        width, epsilon = map(result.measurement.readings.get, ("width", "input_epsilon"))
        if width and epsilon and epsilon > 0:
            points.append(Point(width, epsilon, result.checkpoint, result.verdict))
    if not points:
        return None
    points[:0] = (Point(m.width, m.input_epsilon, m.name, "published") for m in published_models())
    return Chart(
        "input_epsilon",
        "width",
        doubling_axis(point.x for point in points),
        doubling_axis((point.y for point in points), anchor=LOW_EPSILON),
        points,
        y_marks=[
            Mark(LOW_EPSILON, "low ε below", "class"),
            Mark(HIGH_EPSILON, "high ε above", "class"),
        ],
    )


def is_flat(history: History, metric: str) -> bool:
    curve = history.curves[metric]
    values = curve.values[curve.comparable]
    return not has_changed(metric, [values.min(), values.max()])


def _usual_metrics(history: History) -> list[str]:
    return [
        name
        for wanted in (f"{LOSS}{history.saves[-1].domain}", f"{LOSS}prose", *CHARTED)
        for name in history.curves
        if fnmatchcase(name, wanted) and not name.endswith("_centered")
    ]


def _steps(run: Sequence[Save]) -> tuple[list[float], str]:
    """The x values and their label: steps if they rise, and otherwise 1, 2, 3 and so on."""
    known = [save.step for save in run if save.step is not None]
    if len(known) < max(len(run) - 1, 2) or known != sorted(known):
        return list(range(1, len(run) + 1)), "checkpoint"
    # The final model has no step, so it is drawn just past the last one.
    final = [known[-1] + (known[-1] - known[0]) / len(known)] * (len(run) - len(known))
    return [*known, *final], "step"


def _bands(saves: Sequence[Save], steps: Sequence[float]) -> Iterator[Mark]:
    """Shade each stretch of bad checkpoints, so that one with no value is visible too."""
    edges = [-math.inf, *((a + b) / 2 for a, b in pairwise(steps)), math.inf]
    start = 0
    for verdict, stretch in groupby(Verdict.OK if s.abandoned_at else s.verdict for s in saves):
        end = start + len(list(stretch))
        if verdict is not Verdict.OK:
            yield Mark(edges[start], "", verdict, end=edges[end])
        start = end
