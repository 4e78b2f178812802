"""A leaderboard as plain data, which the reports show and the Python API returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from screener.core.verdicts import Verdict
from screener.db.runs.overview import RunHistory
from screener.judge.judgement import Result
from screener.ranking.recommendation import Recommendation

PAST_BUDGET = "not probed: it is past the budget"
# These rules only warn, but each means that the model measured may not be the one that was trained.
_SAVED_WRONG = frozenset({"shadowed_weights", "tie_contradicted", "duplicate", "mixed"})
# A lower loss does not make up for these.
_LOST_ABILITY = frozenset({"ability_fell", "conversion_harmed"})
_NOT_TRAINED = {"untrained": "its weights are untrained", "head_random": "its head is untrained"}


@dataclass(frozen=True)
class Standing:
    """One row of a leaderboard."""

    result: Result
    metric: str
    group: str | None = None
    """The tokenizer family within which it is ranked; None if the metric needs no family."""
    rank: int | None = None
    tied: bool = False
    """Whether another checkpoint shares its rank, being within two standard errors."""
    value: float | None = None
    """The metric's value on the passages that every model in the list has read."""
    stderr: float | None = None
    """The error of the value or, if passages can be paired, of its difference from the leader's."""
    passages: int = 0
    unranked: str | None = None
    """The reason that it has no rank."""
    change_from_base: float | None = None
    outcome: str | None = None
    """Whether that change is ``gained``, ``lost``, or ``unchanged`` within the noise."""
    score: float | None = None
    """The evaluation score that the user gave for it. Higher is better."""
    worse: Result | None = None
    """The result of a watch entry, or of a command with other options, if its verdict is worse."""

    @property
    def key(self) -> str:
        return self.result.measurement.location.key

    @property
    def probed(self) -> bool:
        return self.result.probe is not None

    @property
    def flagged_by_others(self) -> str | None:
        if self.worse is None:
            return None
        return f"{self.worse.verdict}, by {self.worse.owner}: {self.worse.findings[0].message}"

    @property
    def unfit(self) -> str | None:
        """The reason that it must not win, whatever its value."""
        result, readings = self.result, self.result.measurement.readings
        if result.measurement.unreadable:
            return result.measurement.unreadable
        if result.verdict is Verdict.CRITICAL:
            return result.findings[0].message
        if self.worse and self.worse.verdict is Verdict.CRITICAL:
            return self.flagged_by_others
        barring = _SAVED_WRONG | _LOST_ABILITY
        flagged = [each.message for each in result.findings if each.rule in barring]
        untrained = [why for name, why in _NOT_TRAINED.items() if readings.get(name)]
        return next(iter(flagged + untrained), None)

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {
            "rank": self.rank,
            "tied": self.tied,
            "ranked_by": self.metric,
            "value": self.value,
            "stderr": self.stderr,
            "probed": self.probed,
            "unranked": self.unranked,
            "change_from_base": self.change_from_base,
            "score": self.score,
            "flagged_by_others": self.flagged_by_others,
        }


def results_of(standings: Iterable[Standing]) -> list[Result]:
    """Each result once, although a chat model may be in two lists."""
    return list({standing.key: standing.result for standing in standings}.values())


@dataclass(frozen=True)
class Agreement:
    """Spearman's ρ between a metric and the real scores, in one tokenizer family or one list."""

    family: str | None
    metric: str
    n: int
    rho: float
    low: float
    high: float
    """``low`` and ``high`` bound the 95% interval."""


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    """The metric of the first list."""
    standings: tuple[Standing, ...]
    """The rows of each list in turn, with the best first and the unranked last."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Repos and folders that gave no checkpoint, with the reason."""
    agreement: tuple[Agreement, ...] = ()
    scored_by: str | None = None
    """The name of the evaluation scores, if there are any."""
    runs: tuple[RunHistory, ...] = ()
    """The runs to chart, with the flagged ones first."""
    recommendations: tuple[Recommendation, ...] = ()
    notes: tuple[str, ...] = ()
    advice: Recommendation | None = None
    """What to ship from the first list as a whole."""
    resume_points: Mapping[str, str | None] = field(default_factory=dict)
    """For each flagged checkpoint, the latest good one that still exists."""

    @property
    def lists(self) -> list[list[Standing]]:
        """The rows grouped into lists. Ranks and values are comparable only within a list."""
        return [list(each) for _, each in groupby(self.standings, lambda s: (s.metric, s.group))]
