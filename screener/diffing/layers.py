"""Finds the first layer at which two models' states part, from the sketches of their passes."""

import math
from collections import defaultdict
from dataclasses import dataclass

from screener.measure.measurement import Measurement
from screener.measure.metrics.layers import STATE_SKETCH

# bfloat16 products move the states by less. Rounding noise below a fault must not take its blame.
_ROUNDING, _OF_THE_LARGEST = 0.01, 0.25


@dataclass(frozen=True)
class Departure:
    layer: int
    distance: float
    """Between the directions of the states that leave that layer. Unrelated ones give 1.4."""
    final_distance: float


def first_departure(a: Measurement, b: Measurement) -> Departure | None:
    """None if the states stay together, or were not taken on the same tokens."""
    ours, theirs = (each.readings.values.get("layer_tokens") for each in (a, b))
    if not (ours and theirs and ours.basis == theirs.basis):
        return None
    before, after = (each.readings.vectors.get(STATE_SKETCH, {}) for each in (a, b))
    gaps = defaultdict(list)
    for label in before.keys() & after.keys():
        gaps[int(label.partition(".")[0])].append(after[label] - before[label])
    # Each token adds a unit vector with a random weight.
    distances = {
        n: math.hypot(*each) / math.sqrt(len(each) * ours.value) for n, each in gaps.items()
    }
    bar = max(_ROUNDING, _OF_THE_LARGEST * max(distances.values(), default=0))
    first = min((layer for layer, far in distances.items() if far > bar), default=None)
    return None if first is None else Departure(first, distances[first], distances[max(distances)])
