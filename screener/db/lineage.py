"""Picks from a run's history the few rows that bear on a verdict."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from screener.db.database import Connection
from screener.db.reading import read, select_ids
from screener.db.times import from_stored, to_stored
from screener.judge.copies import Echoes
from screener.judge.entry import Entry
from screener.judge.rollbacks import Save

_RUN = "(FROM results WHERE run_key = $1 AND NOT superseded)"
# Entry.is_on_line, in SQL.
_ON_LINE = """CASE WHEN $6::TIMESTAMP IS NULL THEN abandoned_at IS NULL
    ELSE (saved_at IS NULL OR saved_at < $6) AND coalesce(abandoned_at, $6) >= $6 END"""

# Whichever positions could supply a baseline. rules.baselines makes the final choice among them.
_LANDMARKS = f"""
WITH earlier AS MATERIALIZED (
    SELECT id, position, unreadable,
           bool_and(verdict <> 'critical') OVER (PARTITION BY position) AS sound,
           bool_and(verdict = 'ok') OVER (PARTITION BY position) AS good
    FROM {_RUN} WHERE position < $2 AND {_ON_LINE}
), usable AS MATERIALIZED (
    SELECT id, position, row_number() OVER (ORDER BY position) AS rank
    FROM earlier WHERE sound AND unreadable IS NULL AND position >= $3
), series AS (
    SELECT [max(rank), min((value, -rank))[2] * -1, max((value, rank))[2]] AS ranks
    FROM readings JOIN usable ON result_id = id
    WHERE trusted AND metric IN (SELECT unnest($4::VARCHAR[]))
    GROUP BY metric, version, precision, reference, tokenizer, sampled
), doubted AS (
    SELECT result_id, metric FROM readings WHERE derived AND NOT trusted
), anchors AS (
    SELECT max(rank) AS rank
    FROM sketches JOIN usable ON result_id = id
    ANTI JOIN doubted
        ON doubted.result_id = id AND starts_with(metric, split_part(part, ':', 1))
    GROUP BY part
), near AS MATERIALIZED (
    SELECT position FROM usable
    WHERE rank IN (FROM anchors UNION ALL SELECT max(rank) FROM usable)
    UNION ALL (SELECT DISTINCT position FROM earlier ORDER BY position DESC LIMIT $5)
), chosen AS (
    SELECT position FROM usable WHERE rank IN (SELECT unnest(ranks) FROM series)
    UNION ALL SELECT max(position) FROM earlier WHERE good
    UNION ALL FROM near
)
SELECT id, position IN (FROM near) FROM earlier WHERE position IN (FROM chosen) ORDER BY position
"""

# The first and last rows of any content that a run holds twice. A tensor that merely stays
# frozen fills every position between its first and last, and is left out.
_ECHOES = f"""
WITH run AS MATERIALIZED (
    SELECT id, position, files_digest, tensors_digest FROM {_RUN}
    WHERE step IS NOT NULL AND coalesce(files_digest, tensors_digest) IS NOT NULL
), ranked AS (
    SELECT id, dense_rank() OVER (PARTITION BY tensors_digest IS NULL ORDER BY position) AS rank
    FROM run
), held AS MATERIALIZED (
    FROM (SELECT result_id AS id, unnest(digests) AS digest FROM tensor_digests
          WHERE result_id IN (SELECT id FROM run))
    WHERE {{tensors}}
), repeated AS (
    SELECT digest FROM held GROUP BY digest HAVING count(*) > 1
)
SELECT digest, arg_min(id, (position, id)), arg_max(id, (position, id))
FROM (SELECT id, position, unnest([files_digest, tensors_digest]) AS digest FROM run)
WHERE digest IS NOT NULL AND {{wholes}}
GROUP BY digest HAVING min(position) < max(position)
UNION ALL
SELECT digest::VARCHAR, arg_min(id, rank), arg_max(id, rank)
FROM held JOIN ranked USING (id) SEMI JOIN repeated USING (digest)
GROUP BY digest HAVING max(rank) - min(rank) + 1 > count(DISTINCT rank)
"""


@dataclass(frozen=True)
class Outline:
    """What must be known of a whole run before any of it is judged."""

    first: str | None
    last: str | None
    """Its first position, and the last that no rollback has abandoned."""
    stepped: bool
    """Whether any checkpoint has a step."""
    accepted: str | None
    """The first position whose step reaches the policy's ``accept_step``."""
    domains: list[str | None]
    base_ids: list[int]
    rollbacks: dict[datetime, str]
    """When each began → the last position that it abandoned."""


def outline(connection: Connection, run_key: str, accept_step: float) -> Outline:
    query = f"""
        SELECT min(position), max(position) FILTER (abandoned_at IS NULL), count(step) > 0,
               min(position) FILTER (step >= $2 AND $2 > 0), coalesce(list(DISTINCT domain), []),
               coalesce(list(DISTINCT base_id) FILTER (base_id IS NOT NULL), []),
               list((abandoned_at, position) ORDER BY position) FILTER (abandoned_at IS NOT NULL)
        FROM {_RUN}
    """
    [row] = connection.execute(query, [run_key, accept_step]).fetchall()
    first, last, stepped, accepted, domains, base_ids, abandoned = row
    rollbacks = {from_stored(moment): position for moment, position in abandoned or ()}
    return Outline(first, last, stepped, accepted, domains, base_ids, rollbacks)


def saves_if_disordered(connection: Connection, run_key: str) -> list[Save]:
    """The run's saves, or none if they were all made in step order and none is abandoned."""
    query = f"""
        WITH saves AS MATERIALIZED (
            SELECT stage, step, saved_at, coalesce(max(parameters), 0),
                   arg_max_null(abandoned_at, abandoned_at IS NULL) AS abandoned_at
            FROM {_RUN} WHERE step IS NOT NULL AND saved_at IS NOT NULL
            GROUP BY stage, step, saved_at
        )
        FROM saves WHERE EXISTS (
            SELECT 1 FROM saves
            QUALIFY abandoned_at IS NOT NULL OR saved_at < lag(saved_at) OVER (ORDER BY stage, step)
        )
    """
    return list(map(Save._make, connection.execute(query, [run_key]).fetchall()))


def set_abandoned(connection: Connection, run_key: str, moments: Mapping[Save, datetime]) -> None:
    """Mark these saves, and no others of the run."""
    rows = [[save.stage, save.step, str(save.saved_at), str(at)] for save, at in moments.items()]
    clear = "UPDATE results SET abandoned_at = NULL WHERE run_key = ? AND abandoned_at IS NOT NULL"
    mark = """
        UPDATE results SET abandoned_at = save[4]::TIMESTAMP
        FROM (SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS save)
        WHERE run_key = ? AND stage = save[1]::INTEGER AND step = save[2]::BIGINT
            AND saved_at = save[3]::TIMESTAMP
    """
    connection.execute(clear, [run_key])
    connection.execute(mark, [json.dumps(rows), run_key])


def bears_on_others(connection: Connection, result_id: int | None) -> bool:
    """Whether other verdicts in its run may change now that this result is stored.

    Later steps gain a baseline, a rollback parts two lines, and a copy has a twin.
    """
    query = """
        SELECT 1 FROM results AS this JOIN results AS other USING (run_key)
        WHERE this.id = $1 AND (other.position > this.position OR other.abandoned_at IS NOT NULL)
        UNION ALL SELECT 1 FROM readings
        WHERE result_id = $1 AND metric IN ('duplicate', 'mixed_tensors') AND value > 0 LIMIT 1
    """
    return connection.execute(query, [result_id]).fetchone() is not None


def current_ids(connection: Connection, run_key: str) -> list[int]:
    """A run's rows in order, without those that were overwritten."""
    return select_ids(connection, f"SELECT id FROM {_RUN} ORDER BY position, id", run_key)


def landmarks(
    connection: Connection, entry: Entry, metrics: Collection[str], *, since: str, window: int
) -> Iterator[Entry]:
    """In order: the ``window`` positions before it, and each metric's latest, lowest, highest."""
    run_key, line = entry.measurement.location.run_key, to_stored(entry.abandoned_at)
    parameters = run_key, entry.position, since, list(metrics), window, line
    is_near = dict(connection.execute(_LANDMARKS, parameters).fetchall())
    return read(connection, list(is_near), {number for number, near in is_near.items() if not near})


def echoes(connection: Connection, run_key: str) -> Echoes:
    return _echoes(connection, _ECHOES.format(wholes="true", tensors="true"), run_key)


def echoes_of(connection: Connection, entry: Entry, previous: Entry | None) -> Echoes:
    """Of one stored entry's hashes, less those that it simply kept from the previous one."""
    signature = entry.measurement.signature
    wholes = signature.files_digest or "", signature.tensors_digest or ""
    if not any(wholes):
        return {}
    kept = previous.digests if previous else {}
    changed = [int(digest) for name, digest in entry.digests.items() if kept.get(name) != digest]
    tensors = f"digest IN (SELECT unnest(from_json('{changed}', '[\"UBIGINT\"]')))"
    query = _ECHOES.format(wholes="digest IN ($2, $3)", tensors=tensors)
    return _echoes(connection, query, entry.measurement.location.run_key, *wholes)


def _echoes(connection: Connection, query: str, *parameters: str) -> Echoes:
    rows = connection.execute(query, parameters).fetchall()
    ids = sorted({number for _, *pair in rows for number in pair})
    entries = {entry.result.id: entry for entry in read(connection, ids)}
    return {digest: (entries[first], entries[last]) for digest, first, last in rows}
