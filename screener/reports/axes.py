"""Maps values to a chart's coordinates, with round ticks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_TICKS_WANTED = 4
_UNITS = ((1e9, "B"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]
    logarithmic: bool = False
    percent: bool = False

    def place(
        self, values: Sequence[float], start: float, end: float, digits: int = 1
    ) -> list[float]:
        """Places values between two coordinates. One that is off the axis goes to its end."""
        scale = np.log if self.logarithmic else np.asarray
        placed = np.interp(scale(values), scale([self.low, self.high]), [start, end])
        return list(placed.round(digits).tolist())

    def onto(self, start: float, end: float) -> Callable[[float], float]:
        return lambda value: self.place([value], start, end)[0]

    def label(self, tick: float) -> str:
        """A label that is short enough to fit between its neighbours, such as 4096, 150k or 15M."""
        if self.percent:
            return f"{100 * tick:g}%"
        for unit, suffix in _UNITS:
            if max(abs(self.low), abs(self.high)) >= 10 * unit and tick and not self.logarithmic:
                return f"{tick / unit:g}{suffix}"
        return f"{tick:g}"


def linear_axis(values: Iterable[float], *, least_span: float = 0.0, whole: bool = False) -> Axis:
    """``least_span``, a share of the values' size, keeps noise from filling the chart."""
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    span = max(high - low, least_span * max(abs(low), abs(high))) or 1.0
    low, high = (low + high) / 2 - 0.55 * span, (low + high) / 2 + 0.55 * span
    rough = (high - low) / _TICKS_WANTED
    power = 10 ** math.floor(math.log10(rough))
    step = min((power * factor for factor in (1, 2, 5, 10)), key=lambda s: abs(math.log(s / rough)))
    step = max(step, 1) if whole else step
    ticks = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, tuple(tick * step for tick in ticks))


def doubling_axis(values: Iterable[float], anchor: float = 1.0) -> Axis:
    """A logarithmic axis for positive values, with ticks at ``anchor`` times powers of two."""
    ordered = sorted(values)
    low, high = ordered[0] / 1.2, ordered[-1] * 1.2
    powers = range(math.ceil(math.log2(low / anchor)), math.floor(math.log2(high / anchor)) + 1)
    return Axis(low, high, tuple(anchor * 2.0**power for power in powers), logarithmic=True)


def tenfold_axis(values: Sequence[float]) -> Axis:
    """A logarithmic axis for positive values, with ticks at a few powers of ten."""
    low, high = min(values) / 1.2, max(values) * 1.2
    powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    ticks = powers[:: len(powers) // (_TICKS_WANTED + 1) + 1]
    return Axis(low, high, tuple(10.0**power for power in ticks), logarithmic=True)
