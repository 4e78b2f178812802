"""How far the daemon has come with each run."""

from dataclasses import dataclass
from datetime import datetime

from screener.db.database import Connection
from screener.db.owned_run import IN_RUN, OwnedRun
from screener.db.times import from_stored, to_stored


@dataclass(frozen=True)
class RunProgress:
    run_key: str
    unscreened: int
    due: int
    """How many are in hand or could be taken now."""
    saved_at: datetime | None
    """When its newest checkpoint appeared."""
    found_at: datetime | None
    """When that checkpoint was queued."""


def load(connection: Connection, source: str, run_key: str | None = None) -> list[RunProgress]:
    rows = connection.execute(
        """
        SELECT run_key, count(*) FILTER (state = 'waiting' AND NOT recorded),
               count(*) FILTER (state = 'waiting' AND due_at <= $1),
               max(changed_at), arg_max(queued_at, changed_at)
        FROM run_progress LEFT JOIN queue USING (source, run_key)
        WHERE source = $2 AND ($3 IS NULL OR run_key = $3) GROUP BY ALL
        """,
        [to_stored(connection.now), source, run_key],
    ).fetchall()
    return [
        RunProgress(key, unscreened, due, _aware(saved), _aware(found))
        for key, unscreened, due, saved, found in rows
    ]


def _aware(moment: datetime | None) -> datetime | None:
    return from_stored(moment) if moment else None


def unfinished_name(connection: Connection, run: OwnedRun) -> str | None:
    """The run's name, unless a checkpoint says that training ended or the final model is there."""
    rows = connection.execute(
        f"""
        SELECT arg_max(run, position) FROM judgements WHERE {IN_RUN} GROUP BY run_key
        HAVING (arg_max(description, position)->>'finished') IS DISTINCT FROM 'true'
           AND (arg_max_null(step, position) IS NOT NULL OR count(step) = 0)
        """,
        run,
    ).fetchall()
    return str(rows[0][0]) if rows else None
