"""How far the daemon has come with each run, and which verdicts it still owes a second look."""

from dataclasses import dataclass
from datetime import datetime

from screener.core.clock import utc_now
from screener.db.database import Connection
from screener.db.times import from_stored, to_stored


@dataclass(frozen=True)
class RunProgress:
    run_key: str
    stale: int
    """Results that were stored after later steps had been judged."""
    ended: bool
    screened: int
    unscreened: int
    due: int
    """How many of the unscreened are in hand or could be taken now."""
    saved_at: datetime | None
    """When its newest checkpoint appeared."""
    found_at: datetime | None
    """When that checkpoint was queued."""


def load(connection: Connection, source: str, run_key: str | None = None) -> list[RunProgress]:
    rows = connection.execute(
        """
        SELECT run_key, stale, ended, count(*) FILTER (recorded),
               count(*) FILTER (state = 'waiting' AND NOT recorded),
               count(*) FILTER (state = 'waiting' AND NOT recorded AND due_at <= $1),
               max(changed_at), arg_max(queued_at, changed_at)
        FROM run_progress LEFT JOIN queue USING (source, run_key)
        WHERE source = $2 AND ($3 IS NULL OR run_key = $3) GROUP BY ALL
        """,
        [to_stored(utc_now()), source, run_key],
    ).fetchall()
    return [
        RunProgress(key, stale, ended, screened, unscreened, due, _aware(saved), _aware(found))
        for key, stale, ended, screened, unscreened, due, saved, found in rows
    ]


def _aware(moment: datetime | None) -> datetime | None:
    return from_stored(moment) if moment else None


def note_result(connection: Connection, source: str, run_key: str, result_id: int | None) -> bool:
    """Count the result as stale if a later step was judged without it. Returns whether so."""
    [(updated,)] = connection.execute(
        """
        UPDATE run_progress SET stale = stale + 1 WHERE source = $1 AND run_key = $2
        AND (SELECT max(position) FROM results WHERE run_key = $2)
            > (SELECT position FROM results WHERE id = $3)
        """,
        [source, run_key, result_id],
    ).fetchall()
    return bool(updated)


def mark_judged(connection: Connection, source: str, run_key: str, *, ended: bool) -> None:
    connection.execute(
        "UPDATE run_progress SET stale = 0, ended = ? WHERE source = ? AND run_key = ?",
        [ended, source, run_key],
    )


def unfinished_name(connection: Connection, run_key: str) -> str | None:
    """The run's name, unless a checkpoint says that training ended or the final model is there."""
    rows = connection.execute(
        """
        SELECT arg_max(run, position) FROM results WHERE run_key = ? GROUP BY run_key
        HAVING (arg_max(description, position)->>'finished') IS DISTINCT FROM 'true'
           AND (arg_max_null(step, position) IS NOT NULL OR count(step) = 0)
        """,
        [run_key],
    ).fetchall()
    return str(rows[0][0]) if rows else None
