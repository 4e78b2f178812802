"""Keeps the daemon's stored waits their length when the wall clock is set back."""

from datetime import timedelta

from screener.db.database import Connection
from screener.db.times import to_stored

# Each records something that has happened, so one in the future shows that the clock stepped back.
_PAST = {
    "sources": ("scanned_at", "failing_since"),
    "queue": ("changed_at", "queued_at"),
    "run_progress": ("served_at",),
    "listings": ("checked_at",),
}
_COLUMNS = [(table, column) for table, columns in _PAST.items() for column in columns]
_LATEST = ", ".join(f"(SELECT max({column}) FROM {table})" for table, column in _COLUMNS)


def ahead(connection: Connection) -> timedelta | None:
    """How far the store is ahead of the clock, which the clock has stepped back by at least."""
    query = f"SELECT greatest({_LATEST}) - ?"
    [(lead,)] = connection.execute(query, [to_stored(connection.now)]).fetchall()
    return lead if lead and lead > timedelta() else None


def rewind(connection: Connection) -> bool:
    """Returns whether the clock had stepped back. Silences keep the times that they show."""
    if lead := ahead(connection):
        for table in ("queue", "incidents"):
            connection.execute(f"UPDATE {table} SET due_at = due_at - ?", [lead])
        for table, column in _COLUMNS:
            query = f"UPDATE {table} SET {column} = $1 WHERE {column} > $1"
            connection.execute(query, [to_stored(connection.now)])
    return bool(lead)
