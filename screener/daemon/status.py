"""How the daemon is doing, read from the store, so that it works from any process."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from screener.core.choices import Format
from screener.core.userfiles.quantities import format_duration
from screener.daemon.lock import daemon_is_running
from screener.db.alerts import incidents, outbox
from screener.db.alerts.incidents import Incident
from screener.db.alerts.outbox import Backlog
from screener.db.database import Database
from screener.db.work import watched
from screener.db.work.watched import SourceNote, SourceStatus
from screener.reports.tables import Column, print_json, print_note, print_notes, print_rows

_COUNTS = ("done", "waiting", "set_aside", "gone")
_MEANINGS = {
    "set_aside": "set aside: it could not be screened. `screener watch --retry` tries it again.",
    "gone": "gone: it was deleted before it could be screened.",
}
_MOST_NOTES = 10
_DAEMON = {
    True: "The daemon is running.",
    False: "The daemon is not running.",
    None: "Cannot tell whether the daemon is running.",
}


@dataclass(frozen=True)
class Status:
    read_at: datetime
    running: bool | None
    sources: list[SourceStatus]
    remarks: list[SourceNote]
    open_incidents: list[Incident]
    unsent: list[Backlog]

    @property
    def unsent_alerts(self) -> int:
        """The messages that wait in the outbox, and the news that is held back for now."""
        # A silenced incident's news is always overdue, and is not meant to go out.
        now = self.read_at
        held = sum(i.first_scan or (i.due_at or now) > now for i in self.open_incidents)
        return held + sum(backlog.waiting for backlog in self.unsent)


def read_status(database: Database) -> Status:
    with database.reading() as connection:
        return Status(
            connection.now,
            daemon_is_running(database.path) if database.path else None,
            watched.statuses(connection),
            watched.remarks(connection),
            incidents.listed(connection, only_open=True),
            outbox.backlog(connection),
        )


def print_status(status: Status, output: Format) -> None:
    rows = [_source_row(source) for source in status.sources]
    names = {source.source: source.name for source in status.sources}
    if output is Format.JSON:
        notes = [vars(remark) | {"source": names[remark.source]} for remark in status.remarks]
        print_json(
            {
                "running": status.running,
                "sources": rows,
                "notes": notes,
                "open_incidents": [_incident_row(each) for each in status.open_incidents],
                "unsent_alerts": status.unsent_alerts,
            }
        )
        return
    if output is not Format.CSV:
        for row, source in zip(rows, status.sources, strict=True):
            row["last_scan"] = _ago(source.scanned_at, status.read_at)
    counts = [Column(key, key.replace("_", " "), ",") for key in _COUNTS]
    print_note(_DAEMON[status.running], output, style="ok" if status.running else "warning")
    if rows or output is Format.CSV:
        print_rows(rows, [Column("source"), Column("last_scan", "last scan"), *counts], output)
    if output is not Format.CSV:
        said = (text for key, text in _MEANINGS.items() if any(row[key] for row in rows))
        print_notes(said, output, style="dim")
    failing = [f"{source.name}: {source.problem}" for source in status.sources if source.problem]
    _print_list("Unreadable sources", failing, output)
    remarks = [f"{r.name} ({r.state.replace('_', ' ')}): {r.reason}" for r in status.remarks]
    _print_list("Not settled", remarks, output)
    unsent = [
        f"{each.waiting:,} for {each.destination or 'the next daemon'}. {each.error or ''}"
        for each in status.unsent
    ]
    _print_list("Unsent alerts", unsent, output)
    incidents = [
        "{severity}: {subject}: {message}".format(**_incident_row(incident))
        for incident in reversed(status.open_incidents)
    ]
    _print_list("Open incidents", incidents, output)
    if not incidents:
        caveat = (
            "" if status.sources else " Nothing is watched. See `screener history` for results."
        )
        print_note(f"No open incidents.{caveat}", output, gap=True)


def _source_row(source: SourceStatus) -> dict[str, Any]:
    scanned_at = source.scanned_at and source.scanned_at.isoformat(timespec="seconds")
    counts = {key: getattr(source, key) for key in _COUNTS}
    return {"source": source.name, "last_scan": scanned_at, **counts, "problem": source.problem}


def _incident_row(incident: Incident) -> dict[str, Any]:
    findings = incident.report.findings
    return {
        "id": incident.id,
        "subject": incident.subject,
        "severity": incident.severity.value,
        "opened_at": incident.opened_at.isoformat(timespec="seconds"),
        "message": findings[0].message if findings else "",
    }


def _ago(moment: datetime | None, now: datetime) -> str:
    return f"{format_duration(max(now, moment) - moment)} ago" if moment else "never"


def _print_list(title: str, lines: list[str], output: Format) -> None:
    if not lines:
        return
    print_note(title, output, style="bold", gap=True)
    for line in lines[:_MOST_NOTES]:
        print_note(line, output, indent=2)
    if len(lines) > _MOST_NOTES:
        more = len(lines) - _MOST_NOTES
        print_note(f"and {more:,} more; --format json lists them all.", output, indent=2)
