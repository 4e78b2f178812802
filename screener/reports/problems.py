"""What needs attention: open incidents, and flagged runs that no daemon watches."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from screener.alerts import wording
from screener.alerts.incidents import report_of
from screener.core.verdicts import Severity, Verdict
from screener.db.alerts import incidents, silences
from screener.db.alerts.incidents import Incident, Report
from screener.db.alerts.outbox import Snapshot
from screener.db.database import Connection
from screener.db.owners import OwnedRun, watch_owner
from screener.db.runs import results, timeline
from screener.db.runs.results import ResumePoint, Run, resume_candidates
from screener.db.work.watched import SourceStatus
from screener.judge.episodes import Episode, find_episodes
from screener.judge.judgement import Finding, Result

_MOST_PAST_INCIDENTS = 10
_OUT_OF_REACH = wording.MessageSection(
    "Out of reach",
    ("Its source has lost runs, as after an unmount. A checkpoint that is gone may come back.",),
)


@dataclass(frozen=True)
class Problem:
    incident: Snapshot
    """Its id is 0 if a one-off command found the problem and no daemon did."""
    since: datetime
    silenced_until: datetime | None = None
    is_out_of_reach: bool = False
    """Its source has lost runs, so what seems to be deleted may only be unmounted."""

    @classmethod
    def of(
        cls, connection: Connection, incident: Incident, sources: Sequence[SourceStatus] = ()
    ) -> "Problem":
        snapshot, since = Snapshot.of(connection, incident), incident.opened_at
        if not incident.is_open:
            return cls(snapshot, since)
        silence = silences.covering(silences.active(connection), incident)
        is_lost = any(each.lost and watch_owner(each.source) == incident.owner for each in sources)
        return cls(snapshot, since, silence.expires_at if silence else None, is_lost)

    @classmethod
    def of_result(cls, result: Result, resume_point: str | None = None) -> "Problem":
        name, serious = result.measurement.location.label, _serious(result)
        report = Report(serious, name, result.step, 1, name, result.last_good, result.base)
        snapshot = replace(_unnumbered(result.run, report), resume_point=ResumePoint(resume_point))
        return cls(snapshot, result.screened_at)

    def checked_on_disk(self) -> "Problem":
        return replace(self, incident=self.incident.on_disk())

    @property
    def headline(self) -> str:
        return self.incident.report.findings[0].headline

    @property
    def where(self) -> str:
        return wording.where(self.incident)

    @property
    def guidance(self) -> list[wording.MessageSection]:
        sections = list(wording.guidance(self.incident)) if self.incident.kind == "run" else []
        return [*sections, _OUT_OF_REACH] if self.is_out_of_reach else sections

    @property
    def evidence(self) -> list[wording.MessageSection]:
        return list(map(wording.evidence, self.incident.report.findings))


class Problems(NamedTuple):
    shown: list[Problem]
    total: int
    past: list[Problem]
    """The latest incidents that are over."""


def find_problems(
    connection: Connection,
    runs: Sequence[Run],
    sources: Sequence[SourceStatus],
    deleted: Collection[OwnedRun],
    most: int,
    *,
    only_these: bool,
) -> Problems:
    """Failing sources, open incidents from the newest, and then the other flagged runs."""
    keys = {key for run in runs for key in (run.run_key, f"stalled:{run.run_key}")}
    known = incidents.listed(connection)[::-1]
    ongoing = [each for each in known if each.is_open and (each.key in keys or not only_these)]
    alerted = {each.key for each in ongoing}
    owners = {run.owner for run in runs}
    relevant = [s for s in sources if not only_these or watch_owner(s.source) in owners]
    failing = [s for s in relevant if s.problem and f"unreadable:{s.source}" not in alerted]
    ended = {*deleted, *(each.run for each in known if each.report.unwatched)}
    flagged = [
        run
        for run in runs
        if run.verdict is not Verdict.OK
        and run.run_key not in alerted
        and (run.owner, run.run_key) not in ended
    ]
    # Each costs queries, so the gravest are chosen first and only they are looked into.
    troubles: list[Incident | Run] = [*ongoing, *flagged]
    gravest = sorted(troubles, key=_is_mild)[:most]
    ids = {each.id for each in gravest if isinstance(each, Incident)}
    shown = [
        *(_of_source(connection, source) for source in failing),
        *(Problem.of(connection, each, sources) for each in ongoing if each.id in ids),
        *critical_first(_of_runs(connection, [each for each in gravest if isinstance(each, Run)])),
    ]
    total = len(shown) + len(troubles) - len(gravest)
    over = [each for each in known if each.kind == "run" and each.key in keys and not each.is_open]
    past = [Problem.of(connection, each) for each in over[:_MOST_PAST_INCIDENTS]]
    return Problems(shown, total, past)


def critical_first(problems: Sequence[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda each: each.incident.severity is not Severity.CRITICAL)


def _is_mild(trouble: Incident | Run) -> bool:
    if isinstance(trouble, Run):
        return trouble.verdict is Verdict.WARNING
    return trouble.severity is not Severity.CRITICAL


def _of_runs(connection: Connection, runs: Sequence[Run]) -> list[Problem]:
    """Each run's latest problem, unless judging it again has just cleared that."""
    # A checkpoint with no past is the whole story, and an org may have hundreds of them.
    alone = {run for run in runs if run.checkpoints == 1 and not run.last_good}
    episodes = {
        run: episode
        for run in runs
        if run not in alone
        for episode in find_episodes(timeline.load(connection, _owned(run)), Severity.WARNING)[-1:]
    }
    focus = {run: run.latest_id for run in alone} | {r: e.focus.id for r, e in episodes.items()}
    # Loading many results at once costs little more than loading one.
    loaded = {result.id: result for result in results.load(connection, [*focus.values()])}
    return [
        _of_episode(connection, run, episodes[run], loaded[focus[run]])
        if run in episodes
        else Problem.of_result(loaded[focus[run]])
        for run in runs
        if run in focus
    ]


def _of_source(connection: Connection, source: SourceStatus) -> Problem:
    """The page says so at once, though an alert waits to see whether it lasts."""
    report = Report((Finding("source_up", Severity.WARNING, source.problem or ""),))
    snapshot = Snapshot(0, "operational", source.name, Severity.WARNING, True, report)
    return Problem(snapshot, source.failing_since or connection.now)


def _of_episode(connection: Connection, run: Run, episode: Episode, focus: Result) -> Problem:
    report = report_of(episode, _serious(focus))
    good = resume_candidates(connection, _owned(run), report.last_good)
    return Problem(replace(_unnumbered(run.run, report), candidates=good), focus.screened_at)


def _owned(run: Run) -> OwnedRun:
    return OwnedRun(run.owner, run.run_key)


def _serious(result: Result) -> tuple[Finding, ...]:
    return tuple(each for each in result.findings if each.severity is not Severity.NOTICE)


def _unnumbered(run: str, report: Report) -> Snapshot:
    return Snapshot(0, "run", run, report.findings[0].severity, True, report)
