"""How the daemon is doing, read from the store, so that it works from any process."""

from dataclasses import dataclass
from datetime import datetime

from screener.daemon.lock import daemon_is_running
from screener.db import incidents, outbox, watched
from screener.db.database import Database
from screener.db.incidents import Incident
from screener.db.outbox import Backlog
from screener.db.watched import Remark, SourceStatus


@dataclass(frozen=True)
class Status:
    read_at: datetime
    running: bool | None
    sources: list[SourceStatus]
    remarks: list[Remark]
    open_incidents: list[Incident]
    unsent: list[Backlog]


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
