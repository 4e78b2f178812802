"""What the page's charts show. ``templates/charts.html`` draws them as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from screener.core.verdicts import Verdict
from screener.judge.entry import Entry
from screener.judge.judgement import Result
from screener.measure.geometry.capacity import HIGH_EPSILON, LOW_EPSILON
from screener.measure.metrics import catalog
from screener.reports.axes import Axis, doubling_axis, linear_axis
from screener.reports.published import published_models

_TREND_METRICS = ("hidden_dispersion", "output_epsilon", "body_norm")
_LEAST_TREND_SPAN = 0.05


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    kind: str
    """A verdict, or ``published``."""
    abandoned_at: datetime | None = None


@dataclass(frozen=True)
class Mark:
    """A line across the chart."""

    at: float
    label: str
    kind: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    joined: bool = False
    x_marks: Sequence[Mark] = ()
    y_marks: Sequence[Mark] = ()

    @property
    def lines(self) -> list[list[Point]]:
        """The run as it stands, and apart from it each attempt that a rollback abandoned."""
        attempts = dict.fromkeys(point.abandoned_at for point in self.points) if self.joined else {}
        return [[p for p in self.points if p.abandoned_at == attempt] for attempt in attempts]


def trends(entries: Sequence[Entry], last_good: str | None) -> list[Chart]:
    """One chart for each of the run's main metrics."""
    run = [entry.result for entry in entries]
    steps, x_label = _steps(run)
    marks = []
    for x, entry in zip(steps, entries, strict=True):
        if entry.measurement.location.label == last_good:
            marks.append(Mark(x, "last good", "good"))
        elif entry.result.verdict is not Verdict.OK and not entry.abandoned_at:
            marks.append(Mark(x, "", entry.result.verdict))
    measured = dict.fromkeys(name for result in run for name in result.measurement.readings.values)
    losses = [name for name in measured if name.startswith("bits_per_byte_")]
    gaps = [name for name in measured if name.startswith("gap_") and "_centered" not in name]
    x_axis = linear_axis(steps, whole=True)
    charts = []
    for name in (*losses, *_TREND_METRICS, *gaps):
        points = _comparable_points(name, entries, steps)
        if len(points) > 1 and (metric := catalog.lookup(name)):
            y_axis = linear_axis((point.y for point in points), least_span=_LEAST_TREND_SPAN)
            charts.append(Chart(metric.name, x_label, x_axis, y_axis, points, True, marks))
    return charts


def epsilon_against_width(results: Sequence[Result]) -> Chart:
    points = [Point(m.width, m.input_epsilon, m.name, "published") for m in published_models()]
    for result in results:
        width, epsilon = map(result.measurement.readings.get, ("width", "input_epsilon"))
        if width and epsilon and epsilon > 0:
            points.append(Point(width, epsilon, result.checkpoint, result.verdict))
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


def _steps(run: Sequence[Result]) -> tuple[list[float], str]:
    """Steps where they rise, with a final model just past the last; else places in line."""
    known = [result.step for result in run if result.step is not None]
    if len(known) < max(len(run) - 1, 2) or known != sorted(known):
        return list(range(1, len(run) + 1)), "checkpoint"
    final = [known[-1] + (known[-1] - known[0]) / len(known)] * (len(run) - len(known))
    return [*known, *final], "step"


def _comparable_points(name: str, run: Sequence[Entry], steps: Sequence[float]) -> list[Point]:
    """Only values that were measured as the latest was: a change of text is not a trend."""
    found = [
        (x, entry, reading)
        for x, entry in zip(steps, run, strict=True)
        if (reading := entry.measurement.readings.values.get(name))
    ]
    return [
        Point(x, reading.value, entry.result.checkpoint, entry.result.verdict, entry.abandoned_at)
        for x, entry, reading in found
        if reading.basis == found[-1][2].basis
    ]
