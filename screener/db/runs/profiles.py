"""A run's profile by layer, at some of its saves."""

from collections import defaultdict
from collections.abc import Sequence

from screener.core.verdicts import Verdict
from screener.db.database import Connection
from screener.db.rows import among
from screener.db.runs.curves import Profiles, Save
from screener.measure.metrics.layers import PROFILE

_MOST_SAVES = 40
# As with any curve, only values that were measured as the latest were make a trend.
_VALUES = """
    WITH taken AS (
        SELECT id, stage_id, reference FROM stage_readings JOIN (
            SELECT id, unnest(stage_ids) AS stage_id FROM judgements WHERE {these}
        ) USING (stage_id) WHERE metric = 'layer_tokens'
    )
    SELECT name, label::INTEGER, id, value FROM stage_vectors JOIN taken USING (stage_id)
    WHERE list_contains($1, name) AND value > 0
        AND reference = (SELECT arg_max(reference, list_position($2, id)) FROM taken)
"""


def profiles(connection: Connection, saves: Sequence[Save]) -> Profiles:
    """Evenly spaced saves of the run's present attempt, and its first that was not ok."""
    live = [place for place, save in enumerate(saves) if not save.abandoned_at]
    bad = [place for place in live if saves[place].verdict is not Verdict.OK]
    chosen = {*live[:: -(len(live) // _MOST_SAVES + 1)], *bad[:1]}
    places = {saves[place].id: place for place in sorted(chosen)}
    found: Profiles = defaultdict(lambda: defaultdict(dict))
    if len(places) > 1:
        query = _VALUES.format(these=among("id", places))
        rows = connection.execute(query, [list(PROFILE), list(places)]).fetchall()
        for name, layer, number, value in sorted(rows, key=lambda row: (row[1], places[row[2]])):
            found[name][layer][places[number]] = value
    return found
