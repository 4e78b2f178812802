"""One incident whole, gathered from the store alone, for the terminal and for the page."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from screener.alerts.responses import can_accept
from screener.core.location import Location
from screener.db import incidents, overview, passages
from screener.db.database import Connection, Database
from screener.db.incidents import Incident
from screener.db.reading import read
from screener.db.way_back import is_deleted
from screener.diffing.changes import Diff
from screener.diffing.stored import PassageChange, passage_changes, stored_diff
from screener.judge.judgement import Result
from screener.judge.pairing import ROUNDING
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.probe.reference import load_reference, passages_by_id
from screener.reports import charts
from screener.reports.troubles import Trouble

_MOST_PASSAGES = 5


class Command(NamedTuple):
    purpose: str
    line: str


@dataclass(frozen=True)
class Dossier:
    trouble: Trouble
    run_key: str | None = None
    curves: Sequence[charts.Chart] = ()
    diff: Diff | None = None
    """From the last good checkpoint, or else the base, to the one that the findings are about."""
    no_diff: str = ""
    compared: int = 0
    worsened: int = 0
    """How many passages both have read, and how many of those have a higher loss."""
    passages: Sequence[tuple[PassageChange, str]] = ()
    """The worst of those, with their text."""
    answers: Sequence[tuple[str, str]] = ()
    """A checkpoint, and what it generated."""
    commands: Sequence[Command] = ()

    @property
    def state(self) -> str:
        incident = self.trouble.incident
        if incident.is_open:
            return "open"
        if incident.kind == "operational" or incident.report.recovered_at:
            return "resolved"
        return "accepted" if incident.report.accepted else "withdrawn"

    def without_own_text(self) -> "Dossier":
        built_in = passages_by_id(load_reference({}))
        number = self.trouble.incident.id
        withheld = f"Your own text is not served here. `screener alerts {number}` shows it."
        shown = [(each, built_in.get(each.label, withheld)) for each, _ in self.passages]
        return replace(self, passages=shown)


def read_dossier(database: Database, number: int) -> Dossier:
    with database.reading() as connection:
        incident = incidents.load(connection, number)
        dossier = Dossier(Trouble.of(connection, incident))
        if incident.extent.focus:
            dossier = _with_evidence(connection, incident, incident.extent.focus, dossier)
        acceptable = can_accept(connection, incident)
    dossier = replace(dossier, trouble=dossier.trouble.checked_on_disk())
    return replace(dossier, commands=list(_commands(dossier, acceptable, database.path)))


def _with_evidence(
    connection: Connection, incident: Incident, focus: int, dossier: Dossier
) -> Dossier:
    report = incident.report
    history = overview.history_around(connection, incident.run, focus, report)
    named = [each.metric for finding in report.findings for each in finding.comparisons]
    curves = charts.trends(history, report.last_good, first=named)
    dossier = replace(dossier, run_key=incident.key, curves=curves)
    good = overview.last_good_id(connection, incident.run, report.last_good)
    start = good or (history.base.id if history.base else None)
    ids = [start, focus] if start else [focus]
    *before, bad = [entry.result for entry in read(connection, ids, signed=ids)]
    answers = [
        (result.checkpoint, reading.evidence)
        for result in (bad, *before)
        if (reading := result.measurement.readings.values.get(SAMPLE_ANSWERS)) and reading.evidence
    ]
    if reason := _why_not_compared(bad, before):
        return replace(dossier, answers=answers, no_diff=reason)

    changes = passage_changes(before[0].measurement, bad.measurement)
    worse = [each for each in changes if each.b > each.a * (1 + ROUNDING)]
    # Those of the losses that the findings rest on come first.
    worst = sorted(worse, key=lambda each: f"bits_per_byte_{each.domain}" not in named)
    texts = passages.load(connection, [each.label for each in worst[:_MOST_PASSAGES]])
    return replace(
        dossier,
        answers=answers,
        diff=stored_diff(before[0], bad),
        compared=len(changes),
        worsened=len(worse),
        passages=[(each, texts[each.label]) for each in worst if each.label in texts],
    )


def _why_not_compared(bad: Result, before: Sequence[Result]) -> str | None:
    if not before:
        return "There is no good checkpoint or base to compare it with."
    for result in (bad, *before):
        if result.measurement.unreadable:
            return f"{result.checkpoint} could not be read, so nothing can be compared."
        if not result.measurement.readings.values:
            return f"The measurements of {result.checkpoint} have been pruned."
    return None


def _commands(dossier: Dossier, acceptable: bool, store: Path | None) -> Iterator[Command]:
    """Each names the store, so that it can be pasted in any folder."""
    incident = dossier.trouble.incident

    def alerts(*options: str) -> str:
        return shlex.join(["screener", "alerts", str(incident.id), *options, "--db", str(store)])

    if store and acceptable:
        purpose = "Accept it, if the change is meant. Later checkpoints are held to the new level"
        yield Command(purpose, alerts("--accept"))
    if store and incident.report.accepted:
        yield Command("Take the acceptance back", alerts("--unaccept"))
    if store and incident.is_open:
        yield Command("Silence it for a day. Screening goes on", alerts("--silence", "1d"))
    if diff := dossier.diff:
        a, b = (each.measurement.location for each in (diff.a, diff.b))
        intact = incident.go_back_to == incident.report.last_good and incident.is_open
        if intact and _is_on_disk(a) and _is_on_disk(b):
            line = shlex.join(["screener", "diff", a.key, b.key])
            yield Command("Compare the files themselves, exactly", line)


def _is_on_disk(location: Location) -> bool:
    return location.source == "dir" and not is_deleted(location)
