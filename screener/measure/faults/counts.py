"""Records a fault as a count, with the names behind it."""

from collections.abc import Sequence

from screener.core.text import name_some, printable
from screener.measure.readings import Readings


def record_names(readings: Readings, metric: str, names: Sequence[str]) -> None:
    readings.record(metric, len(names), evidence=printable(name_some(names)))
