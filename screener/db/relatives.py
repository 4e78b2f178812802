"""Finds the models in the store whose weights lie near a run's."""

import json
from typing import NamedTuple

from screener.checkpoints.ancestry import NEAR
from screener.db.database import Connection
from screener.db.times import to_stored
from screener.measure.measurement import Measurement

# Distances are from the run's first known save, since a later one may lie nearer to a sibling
# than to the base of both. What was saved after that, such as the run's own export, is left out.
_NEAR = """
WITH seen AS (
    SELECT *, starts_with(owner, 'base ') AS named FROM judgements
    WHERE NOT (superseded OR overwritten)
        AND (NOT $watched OR regexp_matches(owner, '^(base [^ ]* of )?watch '))
), sketched AS NOT MATERIALIZED (
    FROM (SELECT *, unnest(stage_ids) AS stage_id FROM seen) JOIN stage_sketches USING (stage_id)
    WHERE part = $part
), first AS (
    SELECT from_json($sketch, '["DOUBLE"]') AS ours, $saved AS began
    UNION ALL (SELECT sketch, saved_at FROM sketched WHERE run_key = $run ORDER BY 2 LIMIT 1)
    ORDER BY began LIMIT 1
)
SELECT DISTINCT place, fingerprint,
    list_distance(sketch, ours) / sqrt(list_dot_product(sketch, sketch)) AS distance,
    NOT named AND step IS NULL AND (description->>'finished') IS NULL AS standalone
FROM sketched, first
WHERE run_key <> $run AND coalesce(saved_at <= began, true) AND distance < $near
    AND (named OR step IS NULL OR (description->>'finished') = 'true')
ORDER BY distance, place
"""


class Relative(NamedTuple):
    target: str
    fingerprint: str
    distance: float
    """Relative to its own size."""
    standalone: bool
    """It was screened for its own sake, and is no trainer's output."""


def near(connection: Connection, own: Measurement, *, watched_only: bool) -> list[Relative]:
    """The nearest first. ``watched_only`` leaves out what only one-off commands have seen."""
    sketches = own.signature.sketches
    part = next((key for key in sketches if key.startswith("body:")), None)
    if part is None or own.saved_at is None:
        return []
    values = {
        "run": own.location.run_key,
        "saved": to_stored(own.saved_at),
        "watched": watched_only,
        "part": part,
        "sketch": json.dumps(sketches[part]),
        "near": NEAR,
    }
    return [Relative(*row) for row in connection.execute(_NEAR, values).fetchall()]
