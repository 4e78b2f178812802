"""Measurements, stage by stage. They are found by content, and belong to nobody."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from screener.core.depth import Depth
from screener.db import rows
from screener.db.database import Connection, from_stored
from screener.measure.measurement import Description, Measurement, Signature, Stage
from screener.measure.metrics.layers import BULKY
from screener.measure.readings import Basis, Reading, Readings

_VECTORS = ("stage_vectors", "stage_tensor_vectors")
_DETAILS = ("stage_readings", "stage_digests", "stage_sketches", *_VECTORS)
_READINGS = """
SELECT stage_id, metric, value, stderr, evidence, version, reference, tokenizer, sampled
FROM stage_readings WHERE $these ORDER BY rowid
"""
# The labels are the same for a whole run, so they come as one string that is parsed once.
_VECTOR = """
SELECT stage_id, name, to_json([r[2] FOR r IN found]), [r[3] FOR r IN found]
FROM (SELECT stage_id, name, list_sort(list(row(rowid, label, value))) AS found
      FROM $table WHERE $these GROUP BY ALL)
"""
_DIGESTS = "SELECT stage_id, file, to_json(tensors), digests FROM stage_digests WHERE $these"
_SKETCHES = "FROM stage_sketches WHERE $these"
_parsed = lru_cache(maxsize=256)(json.loads)
_shared_basis = lru_cache(maxsize=256)(Basis)


def find(connection: Connection, fingerprint: str, recipes: Iterable[str]) -> list[Stage]:
    query = "SELECT id FROM stages WHERE fingerprint = ? AND list_contains(?, recipe) AND reusable"
    return load(connection, rows.select_ids(connection, query, fingerprint, list(recipes)))


def find_of_copy(connection: Connection, scanned: Stage, recipe: str) -> list[Stage]:
    """A probe that ran to its end on another save with this stage's content, if there is one."""
    query = """
        SELECT id FROM stages
        WHERE recipe = ? AND reusable AND depth = 'probe' AND borrowed IS NOT DISTINCT FROM ?
            AND fingerprint IN (SELECT fingerprint FROM stages WHERE content = ?)
        ORDER BY id LIMIT 1
    """
    ids = rows.select_ids(connection, query, recipe, scanned.borrowed, scanned.content)
    return load(connection, ids)


def of_result(connection: Connection, owner: str, save: Measurement) -> list[Stage]:
    """The stages of this owner's latest row for the save, unless they have been pruned."""
    query = """
        SELECT unnest(arg_max(stage_ids, id)) FROM judgements
        WHERE owner = ? AND place = ? AND fingerprint = ? AND recipe = ? AND NOT pruned
    """
    key = save.location.key, save.fingerprint, save.recipe
    return load(connection, rows.select_ids(connection, query, owner, *key))


def load(connection: Connection, ids: Sequence[int]) -> list[Stage]:
    """In the order asked for."""
    if not ids:
        return []
    found = details(connection, ids, ids)
    stages = {}
    for row in rows.select(connection, f"FROM stages WHERE {rows.among('id', ids)}"):
        readings, signature = found[row["id"]]
        readings.unchecked = json.loads(row["unchecked"])
        stages[row["id"]] = Stage(
            row["fingerprint"],
            row["recipe"],
            Depth(row["depth"]),
            readings,
            signature | Signature(row["files_digest"], row["tensors_digest"]),
            description_from(row["description"]),
            saved_at=row["saved_at"] and from_stored(row["saved_at"]),
            **{key: row[key] for key in ("borrowed", "step", "place", "bytes_read", "content")},
        )
    return [stages[number] for number in ids]


def details(
    connection: Connection, ids: Collection[int], with_tensors: Collection[int]
) -> dict[int, tuple[Readings, Signature]]:
    """The stages' readings. Detail by tensor is most of the bytes, so only some stages get it."""
    readings = {number: Readings() for number in ids}
    for row in _fetch(connection, _READINGS, ids):
        readings[row[0]].values[row[1]] = _reading(row[2:])
    for table, wanted in zip(_VECTORS, (ids, with_tensors), strict=True):
        for number, name, *lists in _fetch(connection, _VECTOR.replace("$table", table), wanted):
            readings[number].vectors[name] = _labelled(*lists)
    digests: defaultdict[int, dict[str, dict[str, int]]] = defaultdict(dict)
    for number, file, *lists in _fetch(connection, _DIGESTS, with_tensors):
        digests[number][file] = _labelled(*lists)
    sketches: defaultdict[int, dict[str, tuple[float, ...]]] = defaultdict(dict)
    for number, part, sketch in _fetch(connection, _SKETCHES, with_tensors):
        sketches[number][part] = tuple(sketch)
    return {
        number: (found, Signature(tensor_digests=digests[number], sketches=sketches[number]))
        for number, found in readings.items()
    }


def _fetch(connection: Connection, query: str, ids: Collection[int]) -> list[Any]:
    these = rows.among("stage_id", ids)
    return connection.execute(query.replace("$these", these)).fetchall() if ids else []


def _labelled(labels: str, values: list[Any]) -> dict[str, Any]:
    return dict(zip(_parsed(labels), values, strict=True))


@lru_cache(maxsize=1024)
def _reading(row: tuple[Any, ...]) -> Reading:
    """Most readings are counts of faults that are zero, so stages can share them."""
    value, stderr, evidence, *basis = row
    return Reading(value, _shared_basis(*basis), stderr, evidence)


def description_from(text: str) -> Description:
    fields = json.loads(text)
    return Description(**fields | {"cosine_histogram": tuple(fields["cosine_histogram"])})


def save(connection: Connection, stages: Sequence[Stage]) -> list[int]:
    """The ids of these stages, which are stored unless equal ones already are."""
    if not stages:
        return []
    query = "SELECT recipe, borrowed, depth, id FROM stages WHERE fingerprint = ? AND reusable"
    stored = connection.execute(query, [stages[0].fingerprint]).fetchall()
    known = {tuple(key): number for *key, number in stored}
    ids = [known.get((stage.recipe, stage.borrowed, stage.depth)) for stage in stages]
    new = iter(add(connection, [s for s, number in zip(stages, ids, strict=True) if not number]))
    return [number or next(new) for number in ids]


def add(connection: Connection, stages: Sequence[Stage]) -> range:
    [first] = rows.select_ids(connection, "SELECT coalesce(max(id), 0) + 1 FROM stages")
    made = [_rows(number, stage) for number, stage in enumerate(stages, first)]
    for table in ("stages", *_DETAILS):
        spread = "stage_id, name, unnest(labels) AS label, unnest(vector) AS value"
        columns = spread if table in _VECTORS else "*"
        rows.insert(
            connection, table, (row for each in made for row in each.get(table, ())), columns
        )
    return range(first, first + len(stages))


def delete(connection: Connection, ids: Collection[int]) -> None:
    rows.delete(connection, "stages", "id", ids)
    for table in _DETAILS:
        rows.delete(connection, table, "stage_id", ids)


def _rows(number: int, stage: Stage) -> dict[str, list[rows.Row]]:
    readings, signature, of = stage.readings, stage.signature, {"stage_id": number}
    plain = ("fingerprint", "recipe", "borrowed", "depth", "step", "saved_at", "place", "content")
    own = {key: getattr(stage, key) for key in plain} | {
        "id": number,
        "reusable": not stage.worth_retrying,
        "bytes_read": int(stage.bytes_read),
        "files_digest": signature.files_digest,
        "tensors_digest": signature.tensors_digest,
        "description": vars(stage.description),
        "unchecked": readings.unchecked,
    }
    return {
        "stages": [own],
        "stage_readings": [
            of
            | {"ordinal": ordinal, "metric": metric, "value": reading.value}
            | {"stderr": reading.stderr, "evidence": reading.evidence, **vars(reading.basis)}
            for ordinal, (metric, reading) in enumerate(readings.values.items())
        ],
        **{
            table: [
                of | {"name": name, "labels": list(vector), "vector": list(vector.values())}
                for name, vector in readings.vectors.items()
                if is_bulky == (stage.depth is Depth.WEIGHTS or name in BULKY)
            ]
            for table, is_bulky in zip(_VECTORS, (False, True), strict=True)
        },
        "stage_digests": [
            of | {"file": file, "tensors": list(digests), "digests": list(digests.values())}
            for file, digests in signature.tensor_digests.items()
        ],
        "stage_sketches": [
            of | {"part": part, "sketch": list(map(float, sketch))}
            for part, sketch in signature.sketches.items()
            if all(map(math.isfinite, sketch))
        ],
    }


def save_passages(connection: Connection, texts: Mapping[str, str]) -> None:
    known = load_passages(connection, texts.keys())
    new = ({"label": label, "text": text} for label, text in texts.items() if label not in known)
    rows.insert(connection, "passages", new)


def load_passages(connection: Connection, labels: Collection[str]) -> dict[str, str]:
    query = "FROM passages WHERE label IN (SELECT unnest(?::VARCHAR[]))"
    return dict(connection.execute(query, [list(labels)]).fetchall())
