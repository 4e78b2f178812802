"""What a one-off command must know before it changes a verdict in a shared store."""

from screener.db.database import Connection


def is_watched(connection: Connection, run_key: str) -> bool:
    """Whether a daemon judges this run, and so raises and resolves incidents by its verdicts."""
    query = "SELECT 1 FROM queue JOIN sources USING (source) WHERE active AND run_key = ? LIMIT 1"
    return connection.execute(query, [run_key]).fetchone() is not None


def discard_changes(connection: Connection) -> None:
    connection.execute("ROLLBACK; BEGIN")
