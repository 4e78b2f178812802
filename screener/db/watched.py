"""What the daemon remembers of each source between polls, and how each one is doing."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from screener.db import queue
from screener.db.database import Connection
from screener.db.times import from_stored, to_stored


@dataclass(frozen=True)
class Listing:
    """A folder, or one ref of a repo, as it was last listed."""

    repo: str = ""
    ref: str = ""
    commit: str = ""
    retry: bool = False
    skipped: Mapping[str, str] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    """The runs whose layout cannot be read, each with its notice."""


@dataclass(frozen=True)
class SourceStatus:
    source: str
    name: str
    scanned_at: datetime | None
    problem: str | None
    failing_since: datetime | None
    done: int
    waiting: int
    set_aside: int
    gone: int
    waiting_since: datetime | None
    """Of the oldest checkpoint that was saved since watching began and still has no result."""
    no_base_since: datetime | None
    no_base: str | None


@dataclass(frozen=True)
class Remark:
    """Why one checkpoint, folder or repo has no final result."""

    source: str
    name: str
    state: str
    reason: str


def activate(connection: Connection, source: str, name: str, settings: str) -> None:
    known = connection.execute("SELECT settings FROM sources WHERE source = ?", [source]).fetchall()
    if not known:
        connection.execute(
            "INSERT INTO sources (source, name, settings, active) VALUES (?, ?, ?, true)",
            [source, name, settings],
        )
        return
    if known != [(settings,)]:
        connection.execute("DELETE FROM listings WHERE source = ?", [source])
        connection.execute("UPDATE sources SET scanned_at = NULL WHERE source = ?", [source])
        queue.start_over(connection, source)
    connection.execute(
        "UPDATE sources SET name = ?, settings = ?, active = true WHERE source = ?",
        [name, settings, source],
    )


def deactivate_all(connection: Connection) -> None:
    connection.execute("UPDATE sources SET active = false")


def was_scanned(connection: Connection, source: str) -> bool:
    query = "FROM sources WHERE source = ? AND scanned_at IS NOT NULL"
    return bool(connection.execute(query, [source]).fetchall())


def mark_scanned(connection: Connection, source: str) -> None:
    connection.execute(
        "UPDATE sources SET scanned_at = ?, problem = NULL, failing_since = NULL WHERE source = ?",
        [to_stored(connection.now), source],
    )


def mark_failing(connection: Connection, source: str, problem: str) -> None:
    connection.execute(
        "UPDATE sources SET problem = ?, failing_since = coalesce(failing_since, ?) "
        "WHERE source = ?",
        [problem, to_stored(connection.now), source],
    )


def listings(connection: Connection, source: str) -> list[Listing]:
    """Those that were checked longest ago come first."""
    rows = connection.execute(
        "SELECT repo, ref, commit, retry, skipped, refused FROM listings WHERE source = ? "
        "ORDER BY checked_at",
        [source],
    ).fetchall()
    return [Listing(row[0], row[1], row[2], row[3], *map(json.loads, row[4:])) for row in rows]


def save_listing(connection: Connection, source: str, listing: Listing) -> None:
    forget_listing(connection, source, listing)
    connection.execute(
        "INSERT INTO listings VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [
            *(source, listing.repo, listing.ref, listing.commit),
            *(to_stored(connection.now), listing.retry),
            *(json.dumps(dict(names)) for names in (listing.skipped, listing.refused)),
        ],
    )


def forget_listing(connection: Connection, source: str, listing: Listing) -> None:
    connection.execute(
        "DELETE FROM listings WHERE source = ? AND repo = ? AND ref = ?",
        [source, listing.repo, listing.ref],
    )


def statuses(connection: Connection) -> list[SourceStatus]:
    rows = connection.execute(
        """
        SELECT source, name, scanned_at, problem, failing_since,
               count(*) FILTER (state = 'done'), count(*) FILTER (state = 'waiting'),
               count(*) FILTER (state = 'set_aside'), count(*) FILTER (state = 'gone'),
               min(queued_at) FILTER (state = 'waiting' AND NOT recorded AND NOT first_scan),
               min(queued_at) FILTER (state = 'waiting' AND awaited_base IS NOT NULL),
               arg_min(reason, queued_at) FILTER (state = 'waiting' AND awaited_base IS NOT NULL)
        FROM sources LEFT JOIN queue USING (source) WHERE active GROUP BY ALL ORDER BY name
        """
    ).fetchall()
    aware: list[list[Any]] = [
        [from_stored(value) if isinstance(value, datetime) else value for value in row]
        for row in rows
    ]
    return [SourceStatus(*row) for row in aware]


def remarks(connection: Connection) -> list[Remark]:
    """What needs a person most comes first."""
    rows = connection.execute(
        """
        SELECT source, noted.name, state, reason FROM (
            SELECT source, location->>'name' AS name, state, reason, queued_at AS noted_at
            FROM queue WHERE reason IS NOT NULL
            UNION ALL
            SELECT source, key, 'skipped', value->>'$', checked_at
            FROM listings, json_each(json_merge_patch(skipped, refused))
        ) AS noted JOIN sources USING (source) WHERE active
        ORDER BY list_position(['set_aside', 'waiting', 'skipped', 'gone'], state), noted_at DESC
        """
    ).fetchall()
    return [Remark(*row) for row in rows]
