"""What ranking yields. Plain data, so that reports can show it without knowing how it was made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from screener.db.overview import RunHistory
from screener.judge.judgement import Result
from screener.ranking.recommendation import Recommendation

PAST_BUDGET = "not probed: it is past the budget"


@dataclass(frozen=True)
class Standing:
    result: Result
    metric: str
    """What its list is ordered by."""
    group: str | None = None
    """The tokenizer family within which it is ranked; None if the metric needs no family."""
    rank: int | None = None
    tied: bool = False
    """Whether another checkpoint shares its rank, being within two standard errors."""
    value: float | None = None
    """Of the metric, on the passages that all of its list have read."""
    stderr: float | None = None
    """Of the value or, where passages can be paired, of its difference from the leader's."""
    passages: int = 0
    unranked: str | None = None
    """Why it has no rank."""
    change_from_base: float | None = None
    score: float | None = None
    """Its real score, with higher better."""
    graver: Result | None = None
    """What a watch entry, or a command with other options, made of it, if that was worse."""

    @property
    def key(self) -> str:
        return self.result.measurement.location.key

    @property
    def probed(self) -> bool:
        return self.result.probe is not None

    @property
    def flagged_by_others(self) -> str | None:
        if self.graver is None:
            return None
        return f"{self.graver.verdict}, by {self.graver.owner}: {self.graver.findings[0].message}"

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
    """Each once, though a chat model may stand in two lists."""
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
    """With ``low``, the 95% interval."""


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    """Of the first list."""
    standings: tuple[Standing, ...]
    """List by list, the best first; those with no rank follow their list."""
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Repos and folders that gave no checkpoint, with the reason."""
    agreement: tuple[Agreement, ...] = ()
    scored_by: str | None = None
    """What the real scores are, if there are any."""
    runs: tuple[RunHistory, ...] = ()
    """Some of the runs that have several of the checkpoints, those in trouble first."""
    recommendations: tuple[Recommendation, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def lists(self) -> list[list[Standing]]:
        """Ranks and values compare only within one of these."""
        return [list(each) for _, each in groupby(self.standings, lambda s: (s.metric, s.group))]
