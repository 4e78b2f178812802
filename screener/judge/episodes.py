"""Cuts a run into stretches of trouble. The cut depends on the verdicts, not on their arrival."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import NOT_PROBED
from screener.judge.timeline import Point

_SEVERITIES, _DEPTHS = list(Severity), list(Depth)
# A value that sits on its threshold passes this many times in a row by chance once in 32.
STEADY_CHECKPOINTS = 5


def worst(severities: Collection[Severity]) -> Severity:
    return max(severities, key=_SEVERITIES.index)


def broken_rules(point: Point, threshold: Severity) -> set[str]:
    return {rule for rule, severity in point.fired.items() if severity.reaches(threshold)}


def clears(point: Point, rules: Collection[str], depth: Depth) -> bool:
    """Whether a quiet checkpoint was examined well enough to show that these rules now hold."""
    return point.depth.reaches(depth) and point.undecided.isdisjoint(rules)


@dataclass
class Episode:
    """Bad checkpoints with no lasting proof of health between them."""

    points: list[Point] = field(default_factory=list)
    rules: set[str] = field(default_factory=set)
    depth: Depth = Depth.SAMPLE
    unproven: set[str] = field(default_factory=set)
    """The rules that no later quiet checkpoint has been shown to pass."""
    recovery: Point | None = None
    fresh_trouble: Point | None = None
    relapse: Point | None = None
    """The latest return of the same trouble, soon after a recovery."""
    quiet_since_recovery: int = 0

    def add(self, point: Point, rules: set[str]) -> None:
        self.points.append(point)
        self.rules |= rules
        self.unproven |= rules
        if point.verdict is not Verdict.UNREADABLE:
            self.depth = max(self.depth, point.depth, key=_DEPTHS.index)

    def weigh(self, quiet: Point) -> None:
        if quiet.superseded and quiet.written_at < self.points[-1].written_at:
            return  # The trouble was saved over it.
        self.unproven = {rule for rule in self.unproven if not clears(quiet, [rule], self.depth)}
        if not self.unproven:
            self.recovery = quiet

    def returns_at(self, point: Point, rules: set[str]) -> bool:
        """Whether this is the same trouble again. After a restart it would be new trouble."""
        return (
            self.quiet_since_recovery < STEADY_CHECKPOINTS
            and rules <= self.rules
            and worst(point.fired.values()) is self.severity
            and not any(
                bad.superseded or bad.abandoned_at != point.abandoned_at for bad in self.points
            )
        )

    def reopen(self, point: Point) -> None:
        self.relapse, self.recovery, self.quiet_since_recovery = point, None, 0

    @property
    def flapping(self) -> bool:
        return self.relapse is not None and self.quiet_since_recovery < STEADY_CHECKPOINTS

    @property
    def ids(self) -> set[int]:
        return {point.id for point in self.points}

    @property
    def severity(self) -> Severity:
        return worst([severity for point in self.points for severity in point.fired.values()])

    @property
    def first_bad(self) -> Point:
        """Where it first went wrong, if there is more to it than going unprobed."""
        wrong = (p for p in self.points if broken_rules(p, Severity.WARNING) - {NOT_PROBED})
        return next(wrong, self.points[0]) if NOT_PROBED in self.rules else self.points[0]

    @property
    def focus(self) -> Point:
        """The checkpoint to describe: where the trouble first was as bad as it got."""
        start = max(
            (self.points.index(p) for p in (self.fresh_trouble, self.relapse) if p), default=0
        )
        return max(self.points[start:], key=lambda p: _SEVERITIES.index(worst(p.fired.values())))

    def left_behind(self, point: Point, rules: set[str]) -> bool:
        """Whether this is a remnant of the trouble, in a run resumed from before it began."""
        recovery = self.recovery
        return (
            recovery is not None
            and rules <= self.rules
            and point.written_at < recovery.written_at
            and any(recovery.location.key == bad.location.key for bad in self.points)
        )


def _is_old_news(rules: set[str], episodes: Sequence[Episode]) -> bool:
    """A run that is known to go unprobed must still be able to recover from other trouble."""
    known = rules == {NOT_PROBED} and any(NOT_PROBED in episode.rules for episode in episodes)
    return known and episodes[-1].rules != rules


def find_episodes(points: Sequence[Point], threshold: Severity) -> list[Episode]:
    """In training order. Only the last can lack a recovery."""
    episodes: list[Episode] = []
    follows_quiet = False
    for point in points:
        current = episodes[-1] if episodes and episodes[-1].recovery is None else None
        rules = broken_rules(point, threshold)
        if not rules or _is_old_news(rules, episodes):
            if current:
                current.weigh(point)
            if episodes and episodes[-1].recovery:
                episodes[-1].quiet_since_recovery += 1
            follows_quiet = True
            continue
        episode = next((e for e in episodes[-2:] if e.left_behind(point, rules)), current)
        if episode is None and episodes and episodes[-1].returns_at(point, rules):
            (episode := episodes[-1]).reopen(point)
        elif episode is None:
            episodes.append(episode := Episode())
        elif follows_quiet and episode is current and rules.isdisjoint(episode.unproven):
            # Otherwise an incident that can never be cleared would swallow all later ones.
            episode.fresh_trouble = point
        elif episode.rules == {NOT_PROBED} != rules:  # So would a run that is never probed.
            episode.fresh_trouble = point
        episode.add(point, rules)
        follows_quiet = False
    return episodes
