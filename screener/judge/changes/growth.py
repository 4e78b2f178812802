"""Finds what grows faster than training explains, which comes before the loss shows trouble.

Each signal of each layer is held to its own earlier values. Growth is explained as far as the run
has aged since, and as far as the layer's neighbours have grown too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from screener.measure.measurement import Measurement
from screener.measure.metrics import layers
from screener.measure.readings import Reading

# Until a model uses its context, its layers swing a hundredfold from one save to the next.
_SETTLED_GAIN, _SETTLED_STEP = 0.2, 100
# Healthy pilot runs grew at most as these powers of the step: a lone layer, all layers, the head.
_ALONE, _TOGETHER, _HEAD = 1, 1.5, 0.75


@dataclass(frozen=True)
class _Signal:
    ratio: float
    """The unexplained growth that counts as a departure of 1."""
    floor: float = 0
    """It is harmless below this value, however it came there."""


_SIGNALS = {
    layers.ACTIVATION: _Signal(2.5),
    layers.ATTENTION: _Signal(3, floor=50),
    layers.DISPERSION: _Signal(3),
    layers.IN_USE: _Signal(1.8),
    layers.OUTPUT: _Signal(10, floor=50),
}


_Earlier = Sequence[tuple[Measurement, float]]
"""Checkpoints, each with its ``_age``."""


class _Departure(NamedTuple):
    size: float
    vector: str
    layer: str
    earlier: Measurement


def growth(
    now: Measurement, base: Measurement | None, saves: Sequence[Measurement]
) -> dict[str, Reading]:
    """``saves`` are the run's latest. The base stands in for them at a run's first save."""
    earlier = [(then, _age(now, then)) for then in saves]
    if base and not earlier and now.location.step:
        # A run may count its steps on from its base's, or from 0.
        earlier = [(base, 1 + now.location.step / (base.location.step or math.inf))]
    found = {"layer_departure": _layers(now, earlier), "head_growth": _head(now, earlier)}
    return {metric: reading for metric, reading in found.items() if reading}


def _layers(now: Measurement, earlier: _Earlier) -> Reading | None:
    if not (own := now.readings.values.get("layer_tokens")):
        return None
    alike = [
        (then, age)
        for then, age in earlier
        if (theirs := then.readings.values.get("layer_tokens")) and theirs.basis == own.basis
    ]
    found = [
        each for then, age in alike if _has_settled(then) for each in _departures(now, then, age)
    ]
    if not found:
        return Reading(0) if alike else None
    worst = max(found, key=lambda each: each.size)
    if worst.size <= 1:
        return Reading(worst.size)
    # The states carry trouble on to the layers above, so the lowest layer is the one to look at.
    alike_found = [e for e in found if e.vector == worst.vector and e.size > max(1, worst.size / 2)]
    first = min(alike_found, key=lambda each: (int(each.layer), -each.size))
    return Reading(worst.size, evidence=_in_words(now, first, {each.layer for each in alike_found}))


def _departures(now: Measurement, then: Measurement, age: float) -> Iterator[_Departure]:
    for vector, signal in _SIGNALS.items():
        ours, theirs = (each.readings.vectors.get(vector, {}) for each in (now, then))
        if not ours or ours.keys() != theirs.keys():
            continue
        pairs = {
            n: (theirs[n], v) if vector in layers.FALLING else (v, theirs[n])
            for n, v in ours.items()
        }
        grown = {layer: a / max(b, 1e-9) for layer, (a, b) in pairs.items()}
        allowed = min(max(median(grown.values()), age**_ALONE), age**_TOGETHER)
        if vector in layers.FALLING:  # Age explains no loss of variety.
            allowed = 1
        for layer, value in ours.items():
            if value >= signal.floor:
                yield _Departure(grown[layer] / allowed / signal.ratio, vector, layer, then)


def _in_words(now: Measurement, first: _Departure, departed: set[str]) -> str:
    _, vector, layer, then = first
    ours, theirs = (each.readings.vectors[vector] for each in (now, then))
    expert = _top_expert(now, layer) if vector == layers.OUTPUT else ""
    words = (
        f"in layer {layer}, the {layers.PROFILE[vector]} is {_rounded(ours[layer])}{expert}, "
        f"from {_rounded(theirs[layer])} at {then.location.name}"
    )
    others = len(departed) - 1
    return f"{words}. {others} more of its {len(ours)} layers did the same" if others else words


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _top_expert(now: Measurement, layer: str) -> str:
    values = now.readings.vectors.get(layers.EXPERT_OUTPUTS, {})
    own = [label for label in values if label.partition(".")[0] == layer]
    return f" (expert {max(own, key=values.__getitem__).partition('.')[2]})" if own else ""


def _head(now: Measurement, earlier: _Earlier) -> Reading | None:
    if not (own := now.readings.values.get("output_row_norm")):
        return None
    norms = [(then.readings.get("output_row_norm"), then, age) for then, age in earlier]
    found = [
        (own.value / norm / age**_HEAD, norm, then.location.name)
        for norm, then, age in norms
        if norm and _has_settled(then)
    ]
    if not found:
        return Reading(0) if norms else None
    excess, before, where = max(found)
    return Reading(excess, evidence=f"{own.value:.3g}, from {before:.3g} at {where}")


def _has_settled(then: Measurement) -> bool:
    if (gain := then.readings.get("context_gain")) is not None:
        return gain > _SETTLED_GAIN
    return then.location.step is None or then.location.step >= _SETTLED_STEP


def _age(now: Measurement, then: Measurement) -> float:
    """How many times as long the run has trained."""
    a, b = then.location, now.location
    if a.step is None or b.step is None or a.stage != b.stage:
        return 1
    return max(1, b.step / max(a.step, 1e-3))
