"""Tells from save times which steps were given up when training went back to an earlier one.

A lower step that was saved later is not enough: copying a run, or repairing one checkpoint, leaves
the same trace. Only training follows it with a next step, and takes its time over it.
"""

from bisect import insort
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby, pairwise
from typing import NamedTuple

# A checkpoint with Adam's state has 16 bytes a parameter, and a network disk copies 250 MB/s.
_COPY_SECONDS_PER_PARAMETER = 16 / 250e6
_LEAST_PAUSE_SECONDS = 10.0
# Saves that go by the clock vary in spacing, while the step after a repair is two spacings away.
_SPACING_SLACK = 1.5


class Save(NamedTuple):
    stage: int
    step: int
    saved_at: datetime
    """As stored."""
    parameters: int
    abandoned_at: datetime | None
    """As last worked out."""


def abandoned(saves: Iterable[Save]) -> dict[Save, datetime]:
    """Each save that a rollback left behind, and when the first step after that one was saved."""
    found = {}
    in_time = sorted(saves, key=lambda save: (save.stage, save.saved_at, save.step))
    for _, stage in groupby(in_time, key=lambda save: save.stage):
        line: list[Save] = []
        for save, following in pairwise(stage):
            if line and save.step < line[-1].step and _trains_on(save, following, line):
                while line and line[-1].step >= save.step:
                    found[line.pop()] = save.saved_at
            insort(line, save, key=lambda kept: kept.step)
    return found


def _trains_on(save: Save, following: Save, line: Sequence[Save]) -> bool:
    """Whether the following save continues from this one, and not from the head of the line."""
    copying = max(_LEAST_PAUSE_SECONDS, _COPY_SECONDS_PER_PARAMETER * line[-1].parameters)
    if (following.saved_at - save.saved_at).total_seconds() < copying:
        return False
    head = line[-1].step
    spacing = head - next((kept.step for kept in reversed(line) if kept.step < head), head)
    return save.step < following.step <= max(head, save.step + _SPACING_SLACK * spacing)
