"""Gathers the evidence on one incident from the store, for the terminal and for the page."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from screener.alerts.responses import can_accept
from screener.db.alerts import incidents
from screener.db.alerts.incidents import Incident
from screener.db.database import Connection, Database
from screener.db.runs import facts, overview
from screener.db.runs.reading import read
from screener.db.runs.results import is_deleted
from screener.db.work import watched
from screener.diffing.changes import Diff
from screener.diffing.stored import PassageChange, passage_changes, stored_diff
from screener.judge.judgement import Result
from screener.judge.pairing import ROUNDING
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.probe.reference import load_reference, passages_by_id
from screener.reports import charts
from screener.reports.problems import Problem

_MOST_PASSAGES = 5


@dataclass
class IncidentDetail:
    problem: Problem
    run_key: str | None = None
    curves: Sequence[charts.Chart] = ()
    layers: Sequence[charts.LayerChart] = ()
    diff: Diff | None = None
    """The change from the last good checkpoint, or else the base, to the bad one."""
    why_no_diff: str | None = None
    compared: int = 0
    worsened: int = 0
    """Of the ``compared`` passages that both have read, the number with a higher loss."""
    passages: Sequence[tuple[PassageChange, str]] = ()
    """The passages that got worst, each with its text."""
    answers: Sequence[tuple[str, str]] = ()
    """Each checkpoint's name, with the answers that it generated."""
    commands: Sequence[tuple[str, str]] = ()
    """Each command's purpose, and the line to paste."""

    @property
    def state(self) -> str:
        incident = self.problem.incident
        if incident.is_open:
            return "open"
        if incident.report.deleted or incident.report.unwatched:
            return "ended"
        if incident.kind == "operational" or incident.report.recovered_at:
            return "resolved"
        return "accepted" if incident.report.accepted else "withdrawn"

    @property
    def unpaired_answers(self) -> Sequence[tuple[str, str]]:
        """Empty if the diff shows the answers, which it does side by side."""
        return () if self.diff and self.diff.exam.answers else self.answers

    def without_own_text(self) -> "IncidentDetail":
        built_in = passages_by_id(load_reference({}))
        number = self.problem.incident.id
        withheld = f"Your own text is not served here. `screener alerts {number}` shows it."
        shown = [(each, built_in.get(each.label, withheld)) for each, _ in self.passages]
        return replace(self, passages=shown)


def read_incident_detail(database: Database, number: int) -> IncidentDetail:
    with database.reading() as connection:
        incident = incidents.load(connection, number)
        detail = IncidentDetail(Problem.of(connection, incident, watched.statuses(connection)))
        if incident.extent.focus:
            _add_evidence(detail, connection, incident, incident.extent.focus)
        acceptable = can_accept(connection, incident)
    detail.problem = detail.problem.checked_on_disk()
    detail.commands = list(_commands(detail, acceptable, database.path))
    return detail


def _add_evidence(
    detail: IncidentDetail, connection: Connection, incident: Incident, focus: int
) -> None:
    report = incident.report
    named = [each.metric for finding in report.findings for each in finding.comparisons]
    history = overview.history_around(connection, incident.run, focus, report, named)
    detail.run_key = incident.key
    detail.curves = charts.trends(history, report.last_good, first=named)
    detail.layers = charts.layer_charts(history)
    good = overview.last_good_id(connection, incident.run, report.last_good)
    start = good or next((save.base_id for save in history.saves[::-1] if save.base_id), None)
    ids = [start, focus] if start else [focus]
    *before, bad = [entry.result for entry in read(connection, ids, with_tensors=ids)]
    detail.answers = [
        (result.checkpoint, reading.evidence)
        for result in (bad, *before)
        if (reading := result.measurement.readings.values.get(SAMPLE_ANSWERS)) and reading.evidence
    ]
    detail.why_no_diff = _why_not_compared(bad, before)
    if detail.why_no_diff:
        return

    detail.diff = stored_diff(before[0], bad)
    changes = passage_changes(before[0].measurement, bad.measurement)
    worse = [each for each in changes if each.b > each.a * (1 + ROUNDING)]
    detail.compared, detail.worsened = len(changes), len(worse)
    # Passages from the domains that the findings name come first.
    worse.sort(key=lambda each: f"bits_per_byte_{each.domain}" not in named)
    texts = facts.load_passages(connection, [each.label for each in worse[:_MOST_PASSAGES]])
    detail.passages = [(each, texts[each.label]) for each in worse if each.label in texts]


def _why_not_compared(bad: Result, before: Sequence[Result]) -> str | None:
    if not before:
        return "There is no good checkpoint or base to compare it with."
    for result in (bad, *before):
        if result.measurement.unreadable:
            return f"{result.checkpoint} could not be read, so nothing can be compared."
        if not result.measurement.readings.values:
            return f"The measurements of {result.checkpoint} have been pruned."
    return None


def _commands(
    detail: IncidentDetail, acceptable: bool, store: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield the commands to try next. They name the store, so that they work in any folder."""
    incident = detail.problem.incident

    def alerts(*options: str) -> str:
        return shlex.join(["screener", "alerts", str(incident.id), *options, "--db", str(store)])

    if store and acceptable and not incident.report.accepted:
        purpose = "Accept it, if the change is meant. Later checkpoints are held to the new level"
        yield purpose, alerts("--accept")
    if store and incident.report.accepted:
        yield "Take the acceptance back", alerts("--unaccept")
    if store and incident.is_open:
        yield "Silence it for a day. Screening goes on", alerts("--silence", "1d")
    if detail.diff and incident.is_open and incident.go_back_to == incident.report.last_good:
        a, b = (each.measurement.location for each in (detail.diff.a, detail.diff.b))
        if all(location.source == "dir" and not is_deleted(location) for location in (a, b)):
            line = shlex.join(["screener", "diff", a.key, b.key])
            yield "Compare the files themselves, exactly", line
