"""Runs' curves, read as arrays. A whole result costs fifty times as much to read as its points."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from screener.core.location import Location
from screener.core.verdicts import Severity, Verdict
from screener.db.database import Connection
from screener.db.owners import OwnedRun
from screener.db.rows import among
from screener.judge.judgement import Finding

if TYPE_CHECKING:
    import numpy as np

# These are charted in order, after the run's own domain and prose. A star matches any domain.
CHARTED = """
    trainer_loss trainer_eval_loss trainer_reward trainer_eval_reward exam_score hidden_dispersion
    trainer_margin trainer_grad_norm end_of_turn_probability bits_per_byte_* trainer_kl
    trainer_entropy trainer_clipped_share trainer_chosen_reward trainer_chosen_logp
    preference_accuracy_* entropy repeat_probability body_norm output_row_norm output_epsilon gap_*
""".split()  # noqa: SIM905

LABEL = """
    if(revision IS NOT NULL AND step IS NULL,
       checkpoint || ' (commit ' || revision[:8] || ')', checkpoint)
"""
"""``Location.label``, in SQL."""

_SAVES = f"""
    SELECT turn, id, {LABEL}, step, verdict, abandoned_at, base_id, domain
    FROM judgements JOIN (
        SELECT unnest($1::VARCHAR[]) AS owner, unnest($2::VARCHAR[]) AS run_key,
               unnest($3::BIGINT[]) AS centre, generate_subscripts($3::BIGINT[], 1) - 1 AS turn
    ) USING (owner, run_key)
    WHERE verdict IS NOT NULL AND (NOT superseded OR id = centre) ORDER BY turn, position, id
"""
# As in a whole result, a deeper stage overrides a shallower one, and the trainer's log both.
_VALUES = """
    WITH known AS MATERIALIZED (SELECT DISTINCT metric FROM stage_readings), line AS (
        SELECT slot, id, stage_ids, description->'logged' AS logged FROM judgements JOIN (
            SELECT unnest(ids) AS id, generate_subscripts(ids, 1) - 1 AS slot
            FROM (SELECT $1::JSON::BIGINT[] AS ids)
        ) USING (id)
    ), found AS (
        SELECT slot, turn, ordinal, metric, value,
               hash(version, reference, tokenizer, sampled) AS basis
        FROM stage_readings JOIN (
            SELECT slot, unnest(stage_ids) AS stage_id, generate_subscripts(stage_ids, 1) AS turn
            FROM line
        ) USING (stage_id)
        WHERE metric IN (FROM known WHERE regexp_full_match(metric, $2))
        UNION ALL
        SELECT slot, 100, 0, entry.key, entry.value.value, hash(entry.value.objective) FROM (
            SELECT slot, unnest(map_entries(from_json(logged,
                '"MAP(VARCHAR, STRUCT(value DOUBLE, objective VARCHAR))"'))) AS entry FROM line)
        WHERE regexp_full_match(entry.key, $2) AND entry.value.value IS NOT NULL
        UNION ALL
        SELECT slot, 101, ordinal, metric, value, 0
        FROM derived_readings JOIN line ON id = result_id WHERE regexp_full_match(metric, $2)
    )
    SELECT metric, list(slot) AS slots, list(turn) AS turns, list(value) AS values,
           list(basis) AS bases
    FROM found GROUP BY metric ORDER BY min(ordinal), metric
"""
_VERDICTS = {verdict.value: verdict for verdict in Verdict}


class Save(NamedTuple):
    id: int
    label: str
    step: int | None
    verdict: Verdict
    abandoned_at: datetime | None
    base_id: int | None
    domain: str | None


class Curve(NamedTuple):
    values: "np.ndarray"
    """One for each save, and NaN where there is none."""
    comparable: "np.ndarray"
    """The places of those that were measured as the latest was, since a new text is no trend."""
    base: float | None
    """The base's value, if that too was measured alike."""


Profiles = dict[str, dict[int, dict[int, float]]]
"""By signal, by layer and by a save's place in its history."""


@dataclass(frozen=True)
class History:
    saves: list[Save]
    """In step order."""
    curves: dict[str, Curve]
    profiles: Profiles = field(default_factory=dict)

    def value(self, metric: str, place: int) -> float | None:
        value = float(self.curves[metric].values[place])
        return None if math.isnan(value) else value


class Listed(NamedTuple):
    """What a table shows of a save, beside its values."""

    name: str
    finding: Finding | None


def saves_of(connection: Connection, runs: Sequence[tuple[OwnedRun, int]]) -> list[list[Save]]:
    """Each run's saves in step order, with the given one even if it has been saved over."""
    columns = [run.owner for run, _ in runs], [run.key for run, _ in runs], [n for _, n in runs]
    saves: list[list[Save]] = [[] for _ in runs]
    for turn, number, label, step, verdict, *rest in connection.execute(_SAVES, columns).fetchall():
        saves[turn].append(Save(number, label, step, _VERDICTS[verdict], *rest))
    return saves


def histories(
    connection: Connection, runs: Sequence[list[Save]], also: Sequence[str] = ()
) -> list[History]:
    """The charted metrics of these saves, and ``also`` these, in one pass over the store."""
    import numpy as np  # Commands that only print results start faster without it.

    ids, edges = [], [0]
    for saves in runs:  # Each run's saves are followed by its base.
        ids += [save.id for save in saves]
        ids.append(next((save.base_id for save in reversed(saves) if save.base_id), 0))
        edges.append(len(ids))
    found = [History(saves, {}) for saves in runs]
    wanted = "|".join(re.escape(name).replace(r"\*", ".*") for name in (*CHARTED, *also))
    columns = connection.execute(_VALUES, [json.dumps(ids), wanted]).fetchnumpy()
    for metric, slots, turns, read, read_bases in zip(*columns.values(), strict=True):
        values, bases = np.full(len(ids), np.nan), np.zeros(len(ids), np.uint64)
        for turn in np.unique(turns):
            these = turns == turn
            values[slots[these]], bases[slots[these]] = read[these], read_bases[these]
        for history, (start, end) in zip(found, pairwise(edges), strict=True):
            if (places := np.flatnonzero(~np.isnan(values[start : end - 1]))).size:
                alike = bases[start:end] == bases[start + places[-1]]
                base = (
                    float(values[end - 1]) if alike[-1] and np.isfinite(values[end - 1]) else None
                )
                history.curves[metric] = Curve(values[start : end - 1], places[alike[places]], base)
    return found


def listed(connection: Connection, ids: Sequence[int]) -> dict[int, Listed]:
    query = f"""
        SELECT id, location, rule, severity, message FROM judgements
        LEFT JOIN (FROM judgement_findings WHERE ordinal = 0) ON id = result_id
        WHERE {among("id", ids)}
    """
    return {
        number: Listed(
            Location(**json.loads(location)).name_in_run,
            rule and Finding(rule, Severity(severity), message),
        )
        for number, location, rule, severity, message in connection.execute(query).fetchall()
    }
