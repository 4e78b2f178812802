"""Thins out old results."""

from datetime import datetime

from screener.db.database import Connection
from screener.db.times import to_stored

_KEPT_POSITIONS = 9  # As many as a rule's `recent` looks back over.

# A run's last positions, the bases, and whichever rows hold a metric's latest, lowest or highest.
_OLD_AND_SPARE = f"""
WITH latest AS (
    SELECT id FROM results WHERE NOT superseded AND abandoned_at IS NULL
    QUALIFY dense_rank() OVER (PARTITION BY run_key ORDER BY position DESC) <= {_KEPT_POSITIONS}
), extremes AS (
    SELECT unnest([
        arg_max(id, position), arg_min(id, (value, -id)), arg_max(id, (value, id))
    ]) AS id
    FROM readings JOIN results ON result_id = id
    WHERE trusted AND NOT superseded AND abandoned_at IS NULL
    GROUP BY run_key, metric, version, precision, reference, tokenizer, sampled
), old AS (
    SELECT id FROM results WHERE screened_at < ? AND id NOT IN (FROM latest)
        AND id NOT IN (SELECT base_id FROM results WHERE base_id IS NOT NULL)
)
SELECT id, id NOT IN (FROM extremes) AS spare FROM old
"""


def prune(connection: Connection, before: datetime) -> int:
    """Drop the readings of results screened earlier, and return how many were newly pruned.

    Each keeps its row, its findings and its hash of the whole weights, so it is not screened or
    alerted on again and a copy of it is still noticed.
    """
    connection.execute(f"CREATE OR REPLACE TEMP TABLE old AS {_OLD_AND_SPARE}", [to_stored(before)])
    for table in ("readings", "tensor_digests", "sketches"):
        connection.execute(
            f"DELETE FROM {table} WHERE result_id IN (SELECT id FROM temp.old WHERE spare)"
        )
    [(count,)] = connection.execute(
        "UPDATE results SET pruned = true WHERE NOT pruned AND id IN (SELECT id FROM temp.old)"
    ).fetchall()
    connection.execute("DROP TABLE temp.old")
    return int(count)
