"""A result, with its place in its run and what later verdicts need to know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.judge.rules.names import NOISE
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading


@dataclass(frozen=True)
class BaseRef:
    """Which base a checkpoint is held to, or why there is none."""

    target: str | None = None
    """As the user or the checkpoint named it."""
    fingerprint: str | None = None
    """What was found there: "" for nothing, and None if nobody looked."""
    id: int | None = None
    """Of its own result."""
    no_base: str = ""


class Doubt(NamedTuple):
    metric: str
    baseline: Measurement


class Memory(NamedTuple):
    """The state of a fold: the few results, by id, that any later verdict can depend on."""

    near: Sequence[int]
    """Those whose hashes and sketches matter too."""
    far: Sequence[int]


@dataclass(frozen=True)
class Entry:
    result: Result
    position: str
    """Sorts a run. Copies of one step in several places share it."""
    base: BaseRef = BaseRef()
    domain: str | None = None
    finished: bool | None = None
    """True if it was judged as the last of a run that had ended."""
    derived: Mapping[str, Reading] = field(default_factory=dict)
    """Values worked out from the run's history, such as how far the weights moved."""
    streaks: Mapping[str, int] = field(default_factory=dict)
    """Rule → checkpoints in a row for which its condition has held, if it asks for several."""
    held_back: frozenset[str] = frozenset()
    """The metrics that a warning rests on, even one that is not reported or not yet due."""
    wants_answers: bool = False
    """Whether a rule that holds asks for generated answers. It is not stored."""
    wants_line: bool = False
    """Whether a rule would be decided by the line from its ``origin``. Nor is this stored."""
    origin: Measurement | None = None
    """The base that it was held to, if its weights descend from that."""
    doubts: tuple[Doubt, ...] = ()
    """Comparisons whose paired errors leave the verdict open. Found only on request."""
    memory: Memory | None = None
    """Once it had been taken in. None until it has been judged as it now stands."""
    superseded: bool = False
    """The same step has since been saved in its place."""
    overwritten: bool = False
    """Anything has since been saved in its place, so nobody can resume from it."""
    abandoned_at: datetime | None = None
    """When training, rolled back, saved a lower step instead of going on from this one."""
    pruned: bool = False
    """Its verdict is final."""

    @property
    def measurement(self) -> Measurement:
        return self.result.measurement

    @cached_property
    def values(self) -> dict[str, Reading]:
        return {**self.measurement.readings.values, **self.derived}

    @cached_property
    def digests(self) -> dict[str, int]:
        """Tensor name → content hash, whichever file holds it."""
        digests: dict[str, int] = {}
        for file in self.measurement.signature.tensor_digests.values():
            digests |= file
        return digests

    @cached_property
    def distrusted(self) -> frozenset[str]:
        """The metrics that must not serve as baselines.

        A warning spoils only the values that it rests on. Otherwise a run that draws the same
        warning at every step would have no baselines, and its collapse would go unseen.
        """
        return frozenset(self.values) if self.result.verdict is Verdict.CRITICAL else self.held_back


def noise_in(derived: Mapping[str, Reading]) -> dict[str, float]:
    named = ((*name.partition("."), reading) for name, reading in derived.items())
    return {metric: reading.value for scope, _, metric, reading in named if scope == NOISE}
