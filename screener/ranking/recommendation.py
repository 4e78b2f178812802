"""Which of a run's checkpoints to ship, as data and in words."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from screener.core.text import listed, name_some
from screener.judge.judgement import Result
from screener.judge.pairing import STANDARD_ERRORS
from screener.judge.scorecard import Score, Scorecard
from screener.judge.summary import NO_FAULT, verdict_in_words
from screener.measure.exam.table import ABILITIES
from screener.measure.metrics import catalog, trainer
from screener.ranking.metrics import LOSS

_SAID_AS_LOSSES = {each.metric for each in ABILITIES.values() if each.domain}
_LARGE_LOSS = 0.1
_LABELS = {"gained": "Gained", "lost": "Lost", "unchanged": "Not clearly changed"}


@dataclass(frozen=True)
class Change:
    """A metric's change from the base to a checkpoint, on the passages that both have read."""

    metric: str
    base_value: float
    amount: float
    stderr: float | None
    outcome: str
    """``gained``, ``lost``, or ``unchanged`` if it is within the noise."""

    def __str__(self) -> str:
        if not self.metric.startswith(LOSS) or not self.base_value:
            after = self.base_value + self.amount
            return f"{catalog.title(self.metric)} {self.base_value:.3g} to {after:.3g}"
        error = f" ±{STANDARD_ERRORS * self.stderr / self.base_value:.1%}" if self.stderr else ""
        return f"{catalog.title(self.metric)} {self.amount / self.base_value:+z.1%}{error}"


class PassedOver(NamedTuple):
    result: Result
    reason: str
    """It completes a sentence about the checkpoint, such as "has been deleted"."""


@dataclass(frozen=True)
class Recommendation:
    run: str
    """It is empty if the choice was among several runs."""
    metric: str
    """It is empty if nothing could be compared, and the last good checkpoint was taken."""
    best: Result | None
    """It is never flagged, deleted or worse than its base at its task, so there may be none."""
    tied: tuple[Result, ...] = ()
    base: str | None = None
    changes: tuple[Change, ...] = ()
    exam: Scorecard = field(default_factory=Scorecard)
    """That of the best, beside the base's."""
    passed_over: PassedOver | None = None
    """A checkpoint that measures better but must not be shipped."""
    unmeasured: int = 0
    """How many checkpoints have no value to compare, and so might be better."""
    in_place_of: str | None = None
    """The default metric, if the run was tuned for something else."""
    only_last: int | None = None
    """How many checkpoints were compared, if the run has more."""

    @property
    def sentences(self) -> list[str]:
        """The advice in words, with the headline first."""
        return list(self._sentences(("gained", "lost", "unchanged")))

    @property
    def reasons(self) -> list[str]:
        """The same without the changes from the base."""
        return list(self._sentences(()))

    @property
    def is_no_better_than_base(self) -> bool:
        """The best has not gained on the measure that chose it, or has gained on none."""
        logged_gain = self.best and self.best.measurement.readings.get("trainer_gain")
        if self.metric in trainer.NAMES and (logged_gain or 0) > 0:
            return False
        on_target = [change for change in self.changes if change.metric == self.metric]
        return bool(self.changes) and all(c.outcome != "gained" for c in on_target or self.changes)

    def changed(self, outcome: str) -> str:
        """The changes with this outcome, as a list in words."""
        losses = [str(change) for change in self.changes if change.outcome == outcome]
        scores = (each for each in self.exam.scores if each.outcome == outcome and each.is_real)
        said = {change.metric for change in self.changes} | _SAID_AS_LOSSES
        return ", ".join([*losses, *(each.words for each in scores if each.metric not in said)])

    def to_json(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "tied": [result.checkpoint for result in self.tied],
            "changes": list(map(asdict, self.changes)),
            "passed_over": self.passed_over and self.passed_over.result.checkpoint,
            "gained": self.exam.gained,
            "lost": self.exam.lost,
            "unmeasured": self.unmeasured,
        }

    def _sentences(self, outcomes: Sequence[str]) -> Iterator[str]:
        yield self._headline()
        if self.best:
            yield from self._details(self.best, outcomes)
        if better := self.passed_over:
            but = "measures better, but " if self.best else ""
            yield f"Passed over: {self._name(better.result)} {but}{better.reason}."
        if self.unmeasured:
            yield f"{self.unmeasured:,} more had no comparable value."
        if self.only_last:
            yield f"Only the last {self.only_last:,} were compared. `screener rank` compares all."

    def _details(self, best: Result, outcomes: Sequence[str]) -> Iterator[str]:
        if best.probe and (state := verdict_in_words(best)) != NO_FAULT:
            yield state
        if self.tied:
            yield f"Within the noise of it: {name_some(map(self._name, self.tied), 8)}."
        if self.in_place_of:
            yield self._why_this_metric(catalog.title(self.in_place_of))
        if best.probe and (self.run or self.base):
            yield self._against_base()
        changes = {outcome: text for outcome in outcomes if (text := self.changed(outcome))}
        for outcome, text in changes.items():
            yield f"{_LABELS[outcome]}: {text}."
        if any("±" in text for text in changes.values()):
            yield "A lower loss is better, and ± is the 95% interval of its change."
        if not best.probe:
            yield "It was not probed. Run `screener check` on it before you ship it."

    def _headline(self) -> str:
        of_run = f" of {self.run}" if self.run else ""
        if self.best is None:
            unfit = "flagged, deleted or worse than its base"
            return f"Ship nothing: every checkpoint{of_run} that was measured is {unfit}."
        name, title = self._name(self.best), catalog.title(self.metric)
        if not self.metric:
            return f"Ship {name}: it is the last good checkpoint{of_run}."
        among = f"the sound checkpoints{of_run}"
        if self.is_no_better_than_base:
            return f"Among {among}, {name} has the best {title}, but it is no better than its base."
        worse = [each.title for each in self.exam.abilities if _is_much_worse(each)]
        cost = f" Its cost is a large loss in {listed(worse)}." if worse else ""
        return f"Ship {name}: among {among}, it has the best {title}.{cost}"

    def _name(self, result: Result) -> str:
        return short_name(result) if self.run else result.checkpoint

    def _why_this_metric(self, default: str) -> str:
        if self.metric in trainer.NAMES:
            return f"That is the trainer's own measure of the task, so it replaces {default}."
        return f"The run does not improve {default}, so it goes by the text that gained most."

    def _against_base(self) -> str:
        if self.base is None:
            return "There is no base to compare it with. Screen the run with --base."
        if not self.changes:
            return f"Its base, {self.base}, was not measured alike."
        return f"It is compared with its base, {self.base}."


def _is_much_worse(score: Score) -> bool:
    return score.outcome == "lost" and (score.change or 0) < -_LARGE_LOSS


def short_name(result: Result) -> str:
    return result.measurement.location.name_in_run or "the final model"
