"""Prints incidents, and why any of their messages are held up."""

from collections.abc import Sequence

from screener.db.outbox import Backlog
from screener.reports.formats import Format
from screener.reports.tables import Column, Row, print_note, print_rows

_ID = Column("id", number="d")
_BRIEF = [_ID, *map(Column, ("opened", "state", "severity", "subject", "delivery"))]
_FULL = [
    _ID,
    *map(Column, ("opened_at", "resolved_at", "state", "severity", "subject", "rules")),
    *map(Column, ("checkpoint", "last_good", "message", "delivery")),
]


def print_incidents(rows: Sequence[Row], backlog: Sequence[Backlog], output: Format) -> None:
    if output is not Format.TABLE:
        print_rows(rows, _FULL, output)
    elif rows:
        print_rows([{**row, "opened": row["opened_at"][:10]} for row in rows], _BRIEF, output)
        for row in rows:
            if row["state"] == "open":
                _print_details(row)
    if not rows:
        print_note("No incidents.", output)
    for entry in backlog:
        where = entry.destination or "`screener watch`"
        note = f"Messages waiting for {where}: {entry.waiting:,}. {entry.error or ''}"
        print_note(note.strip(), output, style="warning")


def _print_details(row: Row) -> None:
    print()
    print_note(f"{row['id']}. {row['checkpoint'] or row['subject']}", Format.TABLE, style="bold")
    lines = [f"{finding['rule']}: {finding['message']}" for finding in row["findings"]]
    if row["last_good"]:
        gone = "" if row["go_back_to"] == row["last_good"] else " (gone)"
        lines.append(f"Last good checkpoint: {row['last_good']}{gone}")
    if row["silenced_until"]:
        lines.append(f"Silenced until {row['silenced_until']}")
    for line in lines:
        print_note(line, Format.TABLE, indent=2)
