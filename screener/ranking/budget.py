"""Chooses which checkpoints of a large field to probe."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from screener.core.errors import UsageError
from screener.judge.judgement import Result
from screener.ranking.ordering import run_order, why_unfit
from screener.ranking.standings import Standing

ORG_BUDGET = 50e9
"""Seven 7B models, or about 100 GB to download."""

_UNITS = {"T": 1e12, "B": 1e9, "M": 1e6, "K": 1e3}


@dataclass(frozen=True)
class Budget:
    parameters: float = math.inf
    """In all the models that are probed, their bases included."""
    top: float = math.inf
    """Of each list."""

    def choose(
        self,
        queue: Sequence[Standing],
        probed: Collection[str],
        models_in: Callable[[Result], Sequence[Result]],
    ) -> list[str]:
        """The keys that are due next. One that proves broken gives up its place, but not its cost.

        ``models_in`` gives all that a checkpoint's probe runs.
        """

        def sizes(standing: Standing) -> dict[str, int]:
            measurements = (model.measurement for model in models_in(standing.result))
            return {m.fingerprint: m.description.parameters or 0 for m in measurements}

        paid = {k: size for s in queue if s.key in probed for k, size in sizes(s).items()}
        spent, places = sum(paid.values()), Counter[str | None]()
        due: list[str] = []
        for standing in queue:
            if why_unfit(standing) or places[standing.group] >= self.top:
                continue
            if standing.key not in probed:
                new = {key: size for key, size in sizes(standing).items() if key not in paid}
                if spent + sum(new.values()) > self.parameters:
                    continue
                paid |= new
                spent += sum(new.values())
                due.append(standing.key)
            places[standing.group] += 1
        return due

    def __str__(self) -> str:
        limits = {
            f"--top {self.top:.0f}": self.top,
            f"a --budget of {spell_parameters(self.parameters)} parameters": self.parameters,
        }
        stated = [words for words, limit in limits.items() if limit < math.inf]
        return " and ".join(stated) or "an unlimited budget"


def likeliest_first(standings: Sequence[Standing], gap: str) -> list[Standing]:
    """Each run's last sound checkpoint before any earlier one, and the larger model first.

    The gap decides only among models of a size, which is what its paper tested it on.
    """
    runs = defaultdict(list)
    for standing in sorted(standings, key=lambda s: run_order(s.result), reverse=True):
        runs[standing.result.measurement.location.run_key].append(standing)
    turns: dict[str, int] = {}
    for run in runs.values():
        turns |= {s.key: turn for turn, s in enumerate(sorted(run, key=_is_unfit))}

    def priority(standing: Standing) -> tuple[int, float, float, str]:
        measurement = standing.result.measurement
        # To two figures, so that a few added tokens do not make a larger model.
        size = float(f"{measurement.description.parameters or 0:.2g}")
        return turns[standing.key], -size, -(measurement.readings.get(gap) or 0), standing.key

    return sorted(standings, key=priority)


def parse_parameters(typed: object) -> float:
    """``70B`` or ``500M``, as models are named, or ``all``."""
    text = str(typed).strip().upper()
    if text == "ALL":
        return math.inf
    match = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?)\s*([{''.join(_UNITS)}])", text)
    if not match or not float(match[1]):
        raise UsageError(
            f"{typed!r:.60} is not a budget. Give the parameters to probe, such as 200B or 500M, "
            "or all."
        )
    return float(match[1]) * _UNITS[match[2]]


def spell_parameters(count: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if count >= size), "K")
    return f"{count / _UNITS[unit]:g}{unit}"


def _is_unfit(standing: Standing) -> bool:
    return why_unfit(standing) is not None
