"""Which of the head's rows have moved from the base's, by script and by domain."""

import math
from collections import defaultdict
from statistics import median

from screener.core.text import name_some, printable
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading
from screener.measure.tensors.sketches import ROW_SKETCH

_Rows = dict[str, dict[str, list[float]]]
"""By group and token, the sketch of a row."""

_USUAL = "Latin"


def drifted_rows(now: Measurement, base: Measurement) -> dict[str, Reading]:
    """Training pushes the rows of tokens that it never meets all one way, and the others apart."""
    ours, theirs = _rows(now), _rows(base)
    if now.description.tokenizer_family != base.description.tokenizer_family:
        return {}
    moves = {
        group: {
            token: [a - b for a, b in zip(row, before, strict=True)]
            for token, row in rows.items()
            if len(before := theirs[group].get(token, ())) == len(row)
        }
        for group, rows in ours.items()
    }
    sizes = [math.hypot(*row) for rows in theirs.values() for row in rows.values()]
    if not (moves.get(_USUAL) and (size := median(sizes))):
        return {}
    far = {
        group: {token: math.hypot(*move) / size for token, move in rows.items()}
        for group, rows in moves.items()
        if rows
    }
    usual = median(far.pop(_USUAL).values())
    if not far:
        return {}
    group = max(far, key=lambda group: median(far[group].values()))
    moved = median(far[group].values())
    named = (f"“{t.strip()}”" for t in sorted(far[group], key=far[group].__getitem__, reverse=True))
    words = (
        f"the rows for {group} moved {moved:.1%}, against {usual:.1%} for {_USUAL} words. "
        f"The furthest are {name_some(list(dict.fromkeys(named))[:4])}"
    )
    return {
        "script_drift": Reading(moved, evidence=printable(words)),
        "usual_drift": Reading(usual),
    }


def _rows(measurement: Measurement) -> _Rows:
    rows: _Rows = defaultdict(lambda: defaultdict(list))
    for label, value in measurement.readings.vectors.get(ROW_SKETCH, {}).items():
        group, _, token = label.partition(" ")[2].partition(": ")
        rows[group][token].append(value)
    return rows
