"""Silences: runs and sources that nobody wants to hear about for a while."""

from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from screener.db.database import Connection
from screener.db.incidents import Incident
from screener.db.times import from_stored, to_stored


@dataclass(frozen=True)
class Silence:
    id: int
    pattern: str
    reason: str
    expires_at: datetime

    def covers(self, incident: Incident) -> bool:
        return any(map(self.matches, (incident.subject, incident.key, incident.source)))

    def matches(self, name: str) -> bool:
        """The name itself, a folder or org above it, or a shell-style pattern."""
        inside = f"{name}/".startswith(f"{self.pattern}/")
        return inside or fnmatchcase(name, self.pattern) or fnmatchcase(name, f"{self.pattern}/*")


def add(connection: Connection, pattern: str, expires_at: datetime, reason: str = "") -> Silence:
    connection.execute("DELETE FROM silences WHERE expires_at <= ?", [to_stored(connection.now)])
    rows = connection.execute(
        "INSERT INTO silences (pattern, reason, expires_at) VALUES (?, ?, ?) RETURNING id",
        [pattern, reason, to_stored(expires_at)],
    ).fetchall()
    return Silence(rows[0][0], pattern, reason, expires_at)


def remove(connection: Connection, silence_id: int) -> bool:
    """Whether there was one."""
    query = "DELETE FROM silences WHERE id = ? RETURNING id"
    return bool(connection.execute(query, [silence_id]).fetchall())


def active(connection: Connection) -> list[Silence]:
    rows = connection.execute(
        "SELECT id, pattern, reason, expires_at FROM silences WHERE expires_at > ? ORDER BY id",
        [to_stored(connection.now)],
    ).fetchall()
    return [Silence(row[0], row[1], row[2], from_stored(row[3])) for row in rows]


def covering(silences: list[Silence], incident: Incident) -> Silence | None:
    """The one that lasts longest."""
    found = (silence for silence in silences if silence.covers(incident))
    return max(found, key=lambda silence: silence.expires_at, default=None)


def known_names(connection: Connection) -> list[str]:
    """Every run and watch entry that a pattern could match."""
    query = """
        SELECT run FROM results UNION SELECT run_key FROM results UNION SELECT source FROM routes
    """
    return [name for (name,) in connection.execute(query).fetchall()]
