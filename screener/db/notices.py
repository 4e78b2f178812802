"""What befell the store, left in its outbox for the next daemon to send."""

from pathlib import Path

from screener.core.verdicts import Severity
from screener.db import outbox
from screener.db.database import Connection
from screener.db.incidents import Report
from screener.db.outbox import Event, Snapshot
from screener.judge.judgement import Finding


def leave(connection: Connection, store: Path, message: str) -> None:
    """It opens no incident, since nothing would ever resolve one."""
    report = Report((Finding("database", Severity.WARNING, message),))
    news = Snapshot(0, "operational", str(store), Severity.WARNING, True, report)
    # There may be no default channel, so it borrows a watch entry's.
    routes = connection.execute("SELECT source FROM routes ORDER BY channel NULLS FIRST").fetchall()
    event = Event("opened", routes[0][0] if routes else str(store), (news,))
    outbox.enqueue(connection, event, event.id)
