"""Which of a run's checkpoints to ship, as data and in words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from screener.core.text import name_some
from screener.judge.judgement import Result
from screener.ranking.names import LOSS, spelled


@dataclass(frozen=True)
class Change:
    """From the base to a checkpoint, on the passages that both have read."""

    metric: str
    base_value: float
    amount: float
    stderr: float | None
    outcome: str
    """``gained``, ``lost``, or ``unchanged`` if it is within the noise."""

    def __str__(self) -> str:
        if not self.metric.startswith(LOSS) or not self.base_value:
            return f"{self.metric} {self.base_value:.3g} to {self.base_value + self.amount:.3g}"
        error = f" ±{self.stderr / self.base_value:.1%}" if self.stderr else ""
        return f"{spelled(self.metric)} {self.amount / self.base_value:+.1%}{error}"


class Rival(NamedTuple):
    result: Result
    obstacle: str
    """Such as "has been deleted"."""


@dataclass(frozen=True)
class Recommendation:
    run: str
    metric: str
    best: Result | None
    """Never a flagged or deleted one, so there may be none."""
    tied: tuple[Result, ...] = ()
    base: str | None = None
    changes: tuple[Change, ...] = ()
    passed_over: Rival | None = None
    """One that measures better, but must not be shipped."""
    unmeasured: int = 0
    """How many checkpoints have no value to compare, and so might be better."""
    in_place_of: str | None = None
    """The default metric, if the run was tuned for something else."""
    only_last: int | None = None
    """How many checkpoints were compared, if the run has more."""

    @property
    def sentences(self) -> list[str]:
        """The first is the headline."""
        return list(self._sentences())

    def to_json(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "tied": [result.checkpoint for result in self.tied],
            "changes": list(map(asdict, self.changes)),
            "passed_over": self.passed_over and self.passed_over.result.checkpoint,
            "unmeasured": self.unmeasured,
        }

    def _sentences(self) -> Iterator[str]:
        if self.best is None:
            yield f"Nothing to ship from {self.run}: each one measured is flagged or deleted."
        else:
            yield f"Best of {self.run}, by {spelled(self.metric)}: {self._short(self.best)}"
            if self.tied:
                yield f"Tied with it: {name_some(map(self._short, self.tied), 8)}."
            if self.in_place_of:
                yield f"The run does not improve {spelled(self.in_place_of)}, so that is set aside."
            yield from self._against_base()
            if not self.best.probe:
                yield "It was not probed. Run `screener check` on it before you ship it."
        if rival := self.passed_over:
            but = "measures better, but " if self.best else ""
            yield f"Passed over: {self._short(rival.result)} {but}{rival.obstacle}."
        if self.unmeasured:
            yield f"{self.unmeasured:,} more had no comparable value."
        if self.only_last:
            yield f"Only the last {self.only_last:,} were compared. `screener rank` compares all."

    def _against_base(self) -> Iterator[str]:
        if self.base is None:
            yield "There is no base to compare it with. Screen the run with --base."
        elif not self.changes:
            yield f"Its base, {self.base}, was not measured alike."
        elif any(c.metric == self.metric and c.outcome != "gained" for c in self.changes):
            yield f"On this measure it is no better than its base, {self.base}."
        elif all(change.outcome != "gained" for change in self.changes):
            yield f"On no text that was probed is it better than its base, {self.base}."
        else:
            yield f"Its base is {self.base}."
        for outcome in ("gained", "lost", "unchanged"):
            if changes := [str(change) for change in self.changes if change.outcome == outcome]:
                yield f"{outcome.capitalize()}: {', '.join(changes)}."

    def _short(self, result: Result) -> str:
        return result.checkpoint.removeprefix(self.run).lstrip("/:@") or "the final model"
