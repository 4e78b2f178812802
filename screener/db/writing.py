"""Turns entries into rows, a batch to a statement."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from screener.db.database import Connection
from screener.db.times import to_stored
from screener.judge.entry import Entry

_Row = dict[str, Any]
_DETAIL_TABLES = ("readings", "findings", "tensor_digests", "sketches")
# What JSON must be read as. Every other column is read as text, which DuckDB casts on insertion.
_JSON_TYPES = {
    "id": "BIGINT",
    "value": "DOUBLE",
    "stderr": "DOUBLE",
    "tensors": "VARCHAR[]",
    "digests": "UBIGINT[]",
    "sketch": "DOUBLE[]",
}


def write(connection: Connection, entries: Sequence[Entry]) -> list[Entry]:
    """Replace the entries that have an id, add the others, and return them all with ids."""
    if stored := [entry.result.id for entry in entries if entry.result.id is not None]:
        connection.execute(f"DELETE FROM results WHERE {among('id', stored)}")
        for table in _DETAIL_TABLES:
            _delete(connection, table, entries)
    entries = _with_ids(connection, entries)
    _insert(connection, "results", map(_result_row, entries))
    makers = (_reading_rows, _finding_rows, _digest_rows, _sketch_rows)
    for table, make_rows in zip(_DETAIL_TABLES, makers, strict=True):
        _insert(connection, table, chain.from_iterable(map(make_rows, entries)))
    return entries


def revise(connection: Connection, judged: Sequence[tuple[Entry, Entry]]) -> None:
    """Given entries as stored and as judged since, write only what the judging changed."""

    def differing(part: Callable[[Entry], object]) -> dict[int | None, Entry]:
        return {new.result.id: new for old, new in judged if part(old) != part(new)}

    if rows := [{"id": n} | _verdict_row(entry) for n, entry in differing(_verdict_row).items()]:
        settings = ", ".join(f"{column} = new.{column}" for column in rows[0] if column != "id")
        table, text = _as_table(rows)
        query = f"UPDATE results SET {settings} FROM ({table}) AS new WHERE results.id = new.id"
        connection.execute(query, [text])

    entries = differing(lambda entry: entry.result.findings).values()
    _delete(connection, "findings", entries)
    _insert(connection, "findings", chain.from_iterable(map(_finding_rows, entries)))

    whole = differing(lambda entry: entry.distrusted.intersection(entry.values))
    partly = [e for n, e in differing(lambda entry: entry.derived).items() if n not in whole]
    _delete(connection, "readings", whole.values())
    _delete(connection, "readings", partly, only="derived")
    rows = [row for entry in whole.values() for row in _reading_rows(entry)]
    rows += (row for entry in partly for row in _reading_rows(entry, only_derived=True))
    _insert(connection, "readings", rows)


def among(column: str, numbers: Iterable[int]) -> str:
    """A filter with its numbers spelled out, which lets DuckDB skip blocks that hold none."""
    if not (ordered := sorted(map(int, numbers))):
        return "false"
    listed = ", ".join(map(str, ordered))
    return f"({column} BETWEEN {ordered[0]} AND {ordered[-1]} AND {column} IN ({listed}))"


def _with_ids(connection: Connection, entries: Sequence[Entry]) -> list[Entry]:
    count = sum(entry.result.id is None for entry in entries)
    rows = connection.execute(f"SELECT nextval('result_ids') FROM range({count})").fetchall()
    ids = iter(sorted(number for (number,) in rows))
    return [
        entry if entry.result.id else replace(entry, result=replace(entry.result, id=next(ids)))
        for entry in entries
    ]


def _delete(
    connection: Connection, table: str, entries: Iterable[Entry], only: str = "true"
) -> None:
    if ids := [entry.result.id for entry in entries if entry.result.id is not None]:
        connection.execute(f"DELETE FROM {table} WHERE {among('result_id', ids)} AND {only}")


def _insert(connection: Connection, table: str, rows: Iterable[_Row]) -> None:
    if listed := list(rows):
        query, text = _as_table(listed)
        connection.execute(f"INSERT INTO {table} BY NAME {query}", [text])


def _as_table(rows: list[_Row]) -> tuple[str, str]:
    """A query and its one JSON parameter, which binds far faster than a list for each column."""
    shape = json.dumps([{column: _JSON_TYPES.get(column, "VARCHAR") for column in rows[0]}])
    # A file name that is not UTF-8 holds lone surrogates, which DuckDB refuses.
    text = json.dumps(rows, ensure_ascii=False).encode(errors="replace").decode()
    return f"SELECT unnest(from_json(?, '{shape}'), max_depth := 2)", text


def _result_row(entry: Entry) -> _Row:
    result, measurement, location = entry.result, entry.measurement, entry.measurement.location
    return {
        "id": result.id,
        "checkpoint": location.name,
        "place": location.key,
        "fingerprint": measurement.fingerprint,
        "recipe": measurement.recipe,
        "revision": location.commit,
        "run": location.run,
        "run_key": location.run_key,
        "stage": location.stage,
        "step": location.step,
        "position": entry.position,
        "superseded": entry.superseded,
        "abandoned_at": entry.abandoned_at and str(to_stored(entry.abandoned_at)),
        "pruned": entry.pruned,
        "depth": measurement.depth,
        "base_id": entry.base_id,
        "no_base": entry.no_base,
        "unreadable": measurement.unreadable,
        "parameters": measurement.description.parameters,
        "bytes_read": int(measurement.bytes_read),
        "saved_at": measurement.saved_at and str(to_stored(measurement.saved_at)),
        "screened_at": str(to_stored(result.screened_at)),
        "files_digest": measurement.signature.files_digest,
        "tensors_digest": measurement.signature.tensors_digest,
        "location": vars(location),
        "description": vars(measurement.description),
        "unchecked": measurement.readings.unchecked,
        **_verdict_row(entry),
    }


def _verdict_row(entry: Entry) -> _Row:
    result = entry.result
    return {
        "verdict": result.verdict,
        "base": result.base,
        "domain": entry.domain,
        "finished": entry.finished,
        "last_good": result.last_good,
        "undecided": dict(result.undecided),
        "streaks": dict(entry.streaks),
    }


def _reading_rows(entry: Entry, only_derived: bool = False) -> Iterator[_Row]:
    distrusted = entry.distrusted
    for ordinal, (metric, reading) in enumerate(entry.values.items()):
        if only_derived and metric not in entry.derived:
            continue
        yield {
            "result_id": entry.result.id,
            "ordinal": ordinal,
            "metric": metric,
            "value": reading.value,
            "stderr": reading.stderr,
            "evidence": reading.evidence,
            "derived": metric in entry.derived,
            "trusted": metric not in distrusted,
            **vars(reading.basis),
        }


def _finding_rows(entry: Entry) -> Iterator[_Row]:
    for ordinal, finding in enumerate(entry.result.findings):
        yield {
            "result_id": entry.result.id,
            "ordinal": ordinal,
            **vars(finding),
            "comparisons": [vars(comparison) for comparison in finding.comparisons],
        }


def _digest_rows(entry: Entry) -> Iterator[_Row]:
    for file, digests in entry.measurement.signature.tensor_digests.items():
        yield {
            "result_id": entry.result.id,
            "file": file,
            "tensors": list(digests),
            "digests": list(digests.values()),
        }


def _sketch_rows(entry: Entry) -> Iterator[_Row]:
    for part, sketch in entry.measurement.signature.sketches.items():
        if all(map(math.isfinite, sketch)):
            yield {"result_id": entry.result.id, "part": part, "sketch": list(map(float, sketch))}
