"""Probes more text, of a checkpoint and its baselines, where a verdict hangs on the choice of it.

What it finds is one more stage of that checkpoint's row. The baselines' rows stay as they are, and
so does every mean, so that a run's values remain one series.
"""

from collections.abc import Sequence
from dataclasses import replace

from screener.core.depth import Depth
from screener.measure.measurement import Measurement, Stage
from screener.measure.metrics.forward import closer_look_at
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe, digest_of

TOKENS = 8000
"""Enough for all of the built-in text."""


def is_possible(measurement: Measurement, recipe: Recipe) -> bool:
    """A budget that the user has set is never exceeded."""
    readings = measurement.readings
    if recipe.probe_tokens or (readings.get("probe_tokens") or TOKENS) >= TOKENS:
        return False
    return any(
        0 < len(readings.vectors.get(f"bits_per_byte_{domain}", ())) < len(text.passages)
        for domain, text in recipe.reference.items()
        if not text.incidental
    )


def was_taken(measurement: Measurement, baselines: Sequence[Measurement]) -> bool:
    names = measurement.readings.vectors
    prefixes = (closer_look_at(baseline.fingerprint, "") for baseline in baselines)
    return all(any(name.startswith(prefix) for name in names) for prefix in prefixes)


def joined(own: Stage, *others: Stage) -> Stage:
    """From each one's probe of the longer text. It is a fact, keyed by the content of them all."""
    readings = Readings({"probe_tokens": own.readings.values["probe_tokens"]})
    for stage in (own, *others):
        for name, vector in stage.readings.vectors.items():
            readings.record_vector(closer_look_at(stage.fingerprint, name), vector)
    contents = sorted((stage.fingerprint, stage.borrowed or "") for stage in others)
    recipe = digest_of(own.recipe, contents)
    return replace(own, recipe=recipe, depth=Depth.PROBE, readings=readings, bytes_read=0)
