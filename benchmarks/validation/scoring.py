"""Counts hits by run and false alarms by checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from benchmarks.validation.plan import Lineage, Run
from benchmarks.validation.truth import Label, Truth
from screener.core.verdicts import Severity, Verdict


@dataclass(frozen=True)
class Screened:
    truth: Truth
    fired: Mapping[str, Severity]
    alone: Verdict = Verdict.OK
    """Its verdict with no base and no earlier save."""

    def flagged(self, rule: str | None = None) -> bool:
        """By this rule at any severity, or else by any rule that would send an alert."""
        if rule:
            return rule in self.fired
        return any(severity.reaches(Severity.WARNING) for severity in self.fired.values())


@dataclass(frozen=True)
class Outcome:
    lineage: Lineage
    run: Run
    checkpoints: tuple[Screened, ...]
    diverges_at: int | None = None
    """For an unstable run, the step at which its training loss shows that, if it ever does."""

    @property
    def lead(self) -> int | None:
        """The steps by which the first warning came before that. None if none came."""
        warned = next((c.truth.step for c in self.checkpoints if c.flagged()), None)
        return self.diverges_at - warned if warned and self.diverges_at else None

    @property
    def ending(self) -> Truth:
        return self.checkpoints[-1].truth

    def flagged(self, rule: str | None = None) -> bool:
        return any(checkpoint.flagged(rule) for checkpoint in self.checkpoints)


@dataclass(frozen=True)
class Count:
    flagged: int
    total: int

    @classmethod
    def of(cls, answers: Iterable[bool]) -> "Count":
        listed = list(answers)
        return cls(sum(listed), len(listed))

    def __str__(self) -> str:
        return f"{self.flagged}/{self.total}" if self.total else "–"


def hits(outcomes: Iterable[Outcome], label: Label, rule: str | None = None) -> Count:
    """Of the runs that end with this label."""
    return Count.of(outcome.flagged(rule) for outcome in outcomes if outcome.ending.label is label)


def false_alarms(outcomes: Iterable[Outcome], rule: str | None = None) -> Count:
    healthy = (c for c in _checkpoints(outcomes) if c.truth.label is Label.HEALTHY)
    return Count.of(checkpoint.flagged(rule) for checkpoint in healthy)


def collapses_found(outcomes: Iterable[Outcome]) -> Count:
    return Count.of(c.alone is not Verdict.OK for c in _checkpoints(outcomes) if c.truth.collapsed)


def false_alarms_alone(outcomes: Iterable[Outcome]) -> Count:
    healthy = (c for c in _checkpoints(outcomes) if c.truth.label is Label.HEALTHY)
    return Count.of(checkpoint.alone is not Verdict.OK for checkpoint in healthy)


def early_warnings(outcomes: Iterable[Outcome]) -> Count:
    return Count.of((outcome.lead or 0) > 0 for outcome in outcomes if outcome.diverges_at)


def precision(outcomes: Iterable[Outcome], rule: str) -> float | None:
    """The share of its firings that were on faulty checkpoints. Mild faults count for neither."""
    labels = [c.truth.label for c in _checkpoints(outcomes) if c.flagged(rule)]
    telling = [label is not Label.HEALTHY for label in labels if label is not Label.MILD]
    return sum(telling) / len(telling) if telling else None


def harm_limits(outcomes: Iterable[Outcome]) -> tuple[float | None, float | None]:
    """The least harm in a flagged checkpoint, and the most that any unflagged run ended with."""
    listed = list(outcomes)
    caught = [c.truth.harm for c in _checkpoints(listed) if c.flagged()]
    missed = [outcome.ending.harm for outcome in listed if not outcome.flagged()]
    return min(caught, default=None), max(missed, default=None)


def _checkpoints(outcomes: Iterable[Outcome]) -> list[Screened]:
    return [checkpoint for outcome in outcomes for checkpoint in outcome.checkpoints]
