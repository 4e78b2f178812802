"""Words the count of NaN and infinite values, at whichever depth it was taken."""

from collections.abc import Mapping

from screener.core.text import name_some
from screener.measure.readings import Readings


def record_nonfinite(readings: Readings, counts: Mapping[str, int]) -> None:
    evidence = name_some(f"{count:,} in {name}" for name, count in counts.items() if count)
    readings.record("nonfinite_values", sum(counts.values()), evidence=evidence)
