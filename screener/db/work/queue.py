"""The work queue: every checkpoint that a source holds, and how far screening it has come."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from screener.core.location import Location, position_of
from screener.db.database import Connection, to_stored
from screener.sources.discovery import Sighting


class State(StrEnum):
    WAITING = "waiting"
    DONE = "done"
    GONE = "gone"
    SET_ASIDE = "set_aside"


@dataclass
class QueuedCheckpoint:
    """A claimed row. Whoever holds it changes its fields, and ``release`` stores them."""

    source: str
    location: Location
    claimed_fingerprint: str
    fingerprint: str
    size_bytes: int
    complete: bool
    first_scan: bool
    urgent: bool
    """It is a live save, or may be where a live run went bad."""
    bisects: bool
    """Its verdict decides which save is next."""
    recorded: bool
    attempts: int
    delays: int
    interruptions: int
    changed_at: datetime
    due_at: datetime
    others_due: bool
    state: State = State.WAITING
    awaited_base: str | None = None
    reason: str | None = None
    was_screened: bool = False
    """Whether anybody has a result for its place, which is otherwise not worth looking for."""
    settings: str = ""
    """Those of its source, when it was taken up."""


Held = dict[str, tuple[str, bool]]
"""Place → its fingerprint, and whether it was complete."""

_FRESH_START = (
    "state = 'waiting', attempts = 0, delays = 0, interruptions = 0, "
    "awaited_base = NULL, reason = NULL"
)
# Equal content waits for the copy that is being measured, and then reuses its measurement.
_CLAIMABLE = """
    state = 'waiting' AND NOT running AND list_contains($1::VARCHAR[], source)
    AND place NOT IN (SELECT unnest($2::VARCHAR[]))
    AND fingerprint NOT IN (SELECT fingerprint FROM queue WHERE running)
"""
_SIGHTED = """
    SELECT unnest(from_json($rows, '[{"place": "VARCHAR", "fingerprint": "VARCHAR",
        "location": "VARCHAR", "run_key": "VARCHAR", "position": "VARCHAR", "size_bytes": "BIGINT",
        "complete": "BOOLEAN", "changed_at": "TIMESTAMP", "saved_at": "TIMESTAMP"}]'),
        recursive := true)
"""
_SET_RUNNING = "UPDATE queue SET running = ? WHERE source = ? AND place = ?"
_SAME_SAVE = "source = ? AND place = ? AND fingerprint IN (?, ?)"
_BASES = """(
    SELECT source, place, base_target, base_fingerprint FROM queue JOIN judgements
    USING (place, fingerprint)
    WHERE owner = 'watch ' || source AND state IN ('done', 'set_aside')
        AND base_target IS NOT NULL AND base_fingerprint IS NOT NULL)"""
_THESE_PLACES = "source = ? AND place IN (SELECT unnest(?))"
_BATCH = 1000
# At a first scan, a run that has saved this lately is taken to be training still. Its newest save
# is then live, and so is the one before, which the newest is compared with.
_STILL_SAVING, _LIVE_SAVES = timedelta(hours=1), 2
_IS_TROUBLED = "SELECT true FROM run_states WHERE verdict <> 'ok' LIMIT 1"
# A troubled run got worse somewhere between each save and a milder one before it. The middle one of
# the saves that wait in such a gap halves it.
_MIDPOINTS = """
    WITH judged AS (
        SELECT source, run_key, position,
               max(list_position(['ok', 'warning', 'unreadable', 'critical'], judgements.verdict))
                   AS gravity
        FROM judgements JOIN run_states USING (owner, run_key)
        JOIN sources ON owner = 'watch ' || source
        WHERE run_states.verdict <> 'ok' AND judgements.verdict IS NOT NULL
            AND NOT superseded AND abandoned_at IS NULL
        GROUP BY ALL
    ), gaps AS (
        SELECT source, run_key, lag(position, 1, '') OVER run AS low, position AS high FROM judged
        WINDOW run AS (PARTITION BY source, run_key ORDER BY position)
        QUALIFY gravity > lag(gravity, 1, 1) OVER run
    )
    SELECT list(place ORDER BY position)[(count(*) + 1) // 2]
    FROM queue JOIN gaps USING (source, run_key)
    WHERE state = 'waiting' AND NOT recorded AND due_at <= $1 AND position > low AND position < high
    GROUP BY source, run_key, high
"""
_DUE_IN_ORDER = f"""
    WITH runs AS (
        SELECT source, run_key, max(position) AS newest, bool_or(live) AS is_live
        FROM queue WHERE state <> 'gone' GROUP BY ALL)
    SELECT source, location, fingerprint, fingerprint, size_bytes, complete, first_scan,
           live OR (is_live AND bisects) AS urgent, bisects,
           recorded, attempts, delays, interruptions, changed_at, due_at, count(*) OVER () > 1
    FROM (SELECT *, list_contains($4::VARCHAR[], place) AS bisects FROM queue)
    JOIN runs USING (source, run_key)
    LEFT JOIN run_progress USING (source, run_key)
    WHERE {_CLAIMABLE} AND due_at <= $3
    ORDER BY interruptions, NOT urgent, position <> newest, NOT bisects,
             served_at NULLS FIRST, if(position = newest, changed_at, NULL) DESC,
             position DESC, changed_at DESC
    LIMIT 1
"""


def held(
    connection: Connection, source: str, repo: str | None = None, ref: str | None = None
) -> Held:
    """All that a source is believed to hold, or one ref of one repo."""
    query = "SELECT place, fingerprint, complete FROM queue WHERE source = ? AND state <> 'gone'"
    values = [source]
    if repo is not None:
        query += " AND starts_with(place, ?) AND (location->>'root') = ?"
        query += " AND coalesce(location->>'ref', '') = ?"
        values += [repo, repo, ref or ""]
    return {row[0]: (row[1], row[2]) for row in connection.execute(query, values).fetchall()}


def offer(
    connection: Connection,
    source: str,
    sightings: Sequence[Sighting],
    *,
    first_scan: bool,
    just_changed: bool,
) -> None:
    """Queue new checkpoints, and start again on those whose files have changed.

    A save that has a result keeps its times when it is merely touched, so that a run which has
    ended or stalled stays so. ``just_changed`` overrules the files' own times, which a copy may
    have kept from long ago.
    """
    now = connection.now
    for start in range(0, len(sightings), _BATCH):
        rows = [_row(each, now, just_changed) for each in sightings[start : start + _BATCH]]
        values = {"rows": json.dumps(rows), "source": source, "now": now}
        query = f"""
            MERGE INTO queue USING ({_SIGHTED}) AS seen
            ON queue.source = $source AND queue.place = seen.place
            WHEN MATCHED AND recorded AND state <> 'gone'
                AND split_part(queue.fingerprint, '.', 1) = split_part(seen.fingerprint, '.', 1)
            THEN UPDATE SET {_FRESH_START}, fingerprint = seen.fingerprint, due_at = $now,
                location = seen.location, complete = seen.complete
            WHEN MATCHED THEN UPDATE SET {_FRESH_START}, recorded = false,
                fingerprint = seen.fingerprint,
                location = seen.location, run_key = seen.run_key, position = seen.position,
                size_bytes = seen.size_bytes, complete = seen.complete, first_scan = $first_scan,
                live = true, changed_at = seen.changed_at, saved_at = seen.saved_at,
                queued_at = $now, due_at = $now
            WHEN NOT MATCHED THEN INSERT (source, place, fingerprint, location, run_key, position,
                size_bytes, complete, first_scan, changed_at, saved_at, queued_at, due_at)
            VALUES ($source, seen.place, seen.fingerprint, seen.location, seen.run_key,
                seen.position, seen.size_bytes, seen.complete, $first_scan, seen.changed_at,
                seen.saved_at, $now, $now)
        """
        connection.execute(query, values | {"first_scan": first_scan})
    if first_scan:
        _mark_live(connection, source, {each.location.run_key for each in sightings})


def _mark_live(connection: Connection, source: str, run_keys: Collection[str] | None) -> None:
    """Tell the live saves of a first scan from its backlog, in these runs or in all."""
    query = """
        UPDATE queue SET live = is_live FROM (
            SELECT place, max(changed_at) OVER (PARTITION BY run_key) > $3
                AND row_number() OVER (PARTITION BY run_key ORDER BY changed_at DESC, position DESC)
                    <= $4 AS is_live
            FROM queue WHERE source = $1 AND state <> 'gone'
                AND ($2::VARCHAR[] IS NULL OR run_key IN (SELECT unnest($2::VARCHAR[])))
        ) AS ranked WHERE source = $1 AND first_scan AND queue.place = ranked.place
    """
    runs = None if run_keys is None else list(run_keys)
    connection.execute(query, [source, runs, connection.now - _STILL_SAVING, _LIVE_SAVES])


def _row(sighting: Sighting, now: datetime, just_changed: bool) -> dict[str, object]:
    at = sighting.location
    changed_at = now if just_changed else min(sighting.modified_at, now)
    return {
        "place": at.key,
        "fingerprint": sighting.fingerprint,
        "location": json.dumps(asdict(at)),
        "run_key": at.run_key,
        "position": position_of(at, sighting.modified_at),
        "size_bytes": sighting.size_bytes,
        "complete": sighting.complete,
        "changed_at": str(to_stored(changed_at)),
        "saved_at": str(to_stored(sighting.modified_at)),
    }


def withdraw(connection: Connection, source: str, places: Collection[str]) -> None:
    """These were deleted. Those that never got a result are kept, and marked as gone."""
    if places:
        values = [source, list(places)]
        connection.execute(f"DELETE FROM queue WHERE recorded AND {_THESE_PLACES}", values)
        gone = "state = 'gone', reason = 'It was deleted before it could be screened.'"
        connection.execute(f"UPDATE queue SET {gone} WHERE {_THESE_PLACES}", values)


def forget(connection: Connection, source: str, places: Collection[str]) -> None:
    """These still exist, but need no result."""
    if places:
        connection.execute(f"DELETE FROM queue WHERE {_THESE_PLACES}", [source, list(places)])


def start_over(connection: Connection, source: str) -> None:
    these = "source = $2 AND state <> 'gone'"
    query = f"UPDATE queue SET {_FRESH_START}, first_scan = true, due_at = $1 WHERE {these}"
    connection.execute(query, [connection.now, source])
    _mark_live(connection, source, None)


def retry_failed(connection: Connection) -> None:
    query = f"""
        UPDATE queue SET {_FRESH_START}, due_at = $1
        WHERE state = 'set_aside' OR (state = 'waiting' AND attempts > 0) OR (source, place) IN (
            SELECT (source, place) FROM {_BASES} WHERE base_fingerprint = '')
    """
    connection.execute(query, [connection.now])


def bases_in_use(connection: Connection, source: str) -> list[tuple[str, str]]:
    """Each base that its checkpoints were screened with, and what was found there at the time."""
    query = f"SELECT DISTINCT base_target, base_fingerprint FROM {_BASES} WHERE source = ?"
    return connection.execute(query, [source]).fetchall()


def retry_with_base(connection: Connection, source: str, target: str, fingerprint: str) -> None:
    query = f"""
        UPDATE queue SET {_FRESH_START}, due_at = $1 WHERE source = $2 AND place IN (
            SELECT place FROM {_BASES}
            WHERE source = $2 AND base_target = $3 AND base_fingerprint = $4)
    """
    connection.execute(query, [connection.now, source, target, fingerprint])


def screen_again(connection: Connection, source: str, places: Sequence[str]) -> None:
    query = f"""
        UPDATE queue SET {_FRESH_START}, due_at = $1
        WHERE source = $2 AND list_contains($3::VARCHAR[], place) AND state = '{State.DONE}'
    """
    connection.execute(query, [connection.now, source, places])


def recover(connection: Connection) -> None:
    """Release a dead daemon's claims, and end every wait except a recorded failure's back-off."""
    released = "running = false, interruptions = interruptions + 1"
    connection.execute(f"UPDATE queue SET {released} WHERE running")
    waiting = "state = 'waiting' AND (attempts = 0 OR NOT recorded)"
    connection.execute(f"UPDATE queue SET due_at = ? WHERE {waiting}", [connection.now])


def until_due(
    connection: Connection, sources: Sequence[str], passed_over: Collection[str], *, retries: bool
) -> float | None:
    """Seconds until there is work. Without ``retries``, one that has a result is not awaited."""
    awaited = "$4 OR NOT recorded OR due_at <= $3"
    query = f"SELECT min(due_at) FROM queue WHERE {_CLAIMABLE} AND ({awaited})"
    moment = connection.value(query, list(sources), list(passed_over), connection.now, retries)
    return (moment - connection.now).total_seconds() if moment else None


def until_live(connection: Connection, sources: Sequence[str]) -> float | None:
    """Seconds until a live save is due that would go before the backlog and has no result."""
    awaited = "live AND NOT recorded AND interruptions = 0"
    query = f"SELECT min(due_at) FROM queue WHERE {_CLAIMABLE} AND {awaited}"
    moment = connection.value(query, list(sources), [])
    return (moment - connection.now).total_seconds() if moment else None


def claim(
    connection: Connection, sources: Sequence[str], passed_over: Collection[str]
) -> QueuedCheckpoint | None:
    """Live saves go before the backlog. Within each, every run's newest save goes first, then any
    that narrows down where a run went bad, and then the rest, newest first. Runs take turns.

    One that was being screened when a daemon died goes last, in case it was the cause.
    """
    now, is_troubled = connection.now, connection.value(_IS_TROUBLED)
    midpoints = [place for (place,) in connection.fetch(_MIDPOINTS, now)] if is_troubled else []
    rows = connection.fetch(_DUE_IN_ORDER, list(sources), list(passed_over), now, midpoints)
    if not rows:
        return None
    job = QueuedCheckpoint(*rows[0])
    job.location = at = Location(**json.loads(rows[0][1]))
    query = "SELECT true FROM judgements WHERE place = ? LIMIT 1"
    job.was_screened = bool(connection.value(query, at.key))
    connection.execute(_SET_RUNNING, [True, job.source, at.key])
    query = """
        MERGE INTO run_progress USING (SELECT $1 AS source, $2 AS run_key) USING (source, run_key)
        WHEN MATCHED THEN UPDATE SET served_at = $3
        WHEN NOT MATCHED THEN INSERT (source, run_key, served_at) VALUES ($1, $2, $3)
    """
    connection.execute(query, [job.source, at.run_key, connection.now])
    return job


def mark_recorded(connection: Connection, job: QueuedCheckpoint) -> None:
    connection.execute(f"UPDATE queue SET recorded = true WHERE {_SAME_SAVE}", _row_of(job))


def release(connection: Connection, job: QueuedCheckpoint) -> None:
    """Store the job's outcome, unless a poll has since found it replaced or deleted."""
    connection.execute(_SET_RUNNING, [False, job.source, job.location.key])
    query = f"""
        UPDATE queue SET fingerprint = ?, complete = ?, attempts = ?, delays = ?, interruptions = 0,
            changed_at = ?, due_at = ?, state = ?, awaited_base = ?, reason = ?
        WHERE {_SAME_SAVE} AND (state <> 'gone' OR recorded)
    """
    values = [job.fingerprint, job.complete, job.attempts, job.delays, job.changed_at, job.due_at]
    values += [job.state.value, job.awaited_base, job.reason]
    connection.execute(query, [*values, *_row_of(job)])
    if job.awaited_base is not None:  # One try at a base stands for all that await it.
        query = "UPDATE queue SET due_at = ? WHERE awaited_base = ? AND state = 'waiting'"
        connection.execute(query, [job.due_at, job.awaited_base])


def _row_of(job: QueuedCheckpoint) -> list[str]:
    return [job.source, job.location.key, job.claimed_fingerprint, job.fingerprint]


def outpaced(connection: Connection, source: str, since: datetime) -> list[tuple[str, str]]:
    """The key and name of each run whose rotation has lately deleted saves before their turn."""
    query = """
        SELECT run_key, any_value(location->>'run') FROM queue JOIN (
            SELECT run_key, max(position) AS newest FROM queue
            WHERE source = $1 AND state <> 'gone' GROUP BY run_key
        ) USING (run_key)
        WHERE source = $1 AND state = 'gone' AND NOT (recorded OR first_scan)
            AND position < newest AND queued_at >= $2
        GROUP BY run_key HAVING count(*) > 1
    """
    return connection.fetch(query, source, since)


def first_scan_is_over(connection: Connection, source: str) -> bool:
    query = """
        SELECT EXISTS (FROM sources WHERE source = $1 AND scanned_at IS NOT NULL) AND NOT EXISTS (
            FROM queue WHERE source = $1 AND first_scan AND state = 'waiting'
                AND (NOT recorded OR (attempts = 0 AND awaited_base IS NULL)))
    """
    return bool(connection.value(query, source))


def prune(connection: Connection, before: datetime) -> None:
    connection.execute("DELETE FROM queue WHERE state = 'gone' AND queued_at < ?", [before])
    connection.execute(
        "DELETE FROM run_progress "
        "WHERE (source, run_key) NOT IN (SELECT (source, run_key) FROM queue) "
        "AND run_key NOT IN (SELECT run_key FROM judgements WHERE stale_since IS NOT NULL)"
    )
