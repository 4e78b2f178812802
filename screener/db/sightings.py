"""What anybody has seen of a run. That a save exists is a fact, whoever recorded it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from screener.db import rows
from screener.db.database import Connection


@dataclass(frozen=True)
class Seen:
    """The latest save at one place and position."""

    id: int
    """Of the row of whoever saw it last."""
    run_key: str
    stages: list[rows.Row]
    """The id, recipe, lender and depth of each stage of its content, the deepest last."""
    own: rows.Row | None
    """The asking owner's row for it, if it has one."""


def other_saves(connection: Connection, owner: str, asked: Collection[int]) -> list[Seen]:
    """In order, the saves of the runs that these rows are in, except those of the rows."""
    these = rows.among("id", asked)
    query = f"""
        SELECT id, run_key, place, fingerprint FROM judgements
        WHERE run_key IN (SELECT run_key FROM judgements WHERE {these})
            AND NOT (superseded OR context)
        WINDOW saves AS (PARTITION BY place, position)
        QUALIFY NOT bool_or({these}) OVER saves
            AND row_number() OVER (saves ORDER BY screened_at DESC, id DESC) = 1
        ORDER BY position
    """
    if not (saves := rows.select(connection, query)):
        return []
    of_saves = (
        f"(SELECT fingerprint FROM judgements WHERE {rows.among('id', (s['id'] for s in saves))})"
    )
    stages = defaultdict(list)
    for stage in rows.select(
        connection,
        f"""
        SELECT id, fingerprint, recipe, borrowed, depth FROM stages
        WHERE reusable AND fingerprint IN {of_saves}
        ORDER BY list_position(['sample', 'embeddings', 'weights', 'probe'], depth), id
        """,
    ):
        stages[stage["fingerprint"]].append(stage)
    query = f"""
        SELECT id, place, fingerprint, context, stage_ids, base_target, base_id FROM judgements
        WHERE owner = ? AND NOT superseded AND fingerprint IN {of_saves}
    """
    own = {(row["place"], row["fingerprint"]): row for row in rows.select(connection, query, owner)}
    return [
        Seen(
            s["id"], s["run_key"], stages[s["fingerprint"]], own.get((s["place"], s["fingerprint"]))
        )
        for s in saves
    ]
