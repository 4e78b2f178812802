"""Turns rows back into entries."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from screener.core.depth import Depth
from screener.core.location import Location
from screener.core.verdicts import Severity, Verdict
from screener.db.database import Connection
from screener.db.times import from_stored
from screener.db.writing import among
from screener.judge.entry import Entry
from screener.judge.judgement import Comparison, Finding, Result
from screener.measure.measurement import Description, Measurement, Signature
from screener.measure.readings import Basis, Reading, Readings

_PAGE = 500
_Rows = list[list[Any]]
_shared_basis = lru_cache(maxsize=256)(Basis)


def read(
    connection: Connection, ids: Sequence[int], unsigned: Collection[int] = ()
) -> Iterator[Entry]:
    """The entries in the order asked for, a page at a time. Unknown ids are left out.

    The ``unsigned`` come without tensor hashes and sketches, which are most of the bytes.
    """
    for start in range(0, len(ids), _PAGE):
        page = ids[start : start + _PAGE]
        found = _read_page(connection, page, [n for n in page if n not in unsigned])
        yield from (found[number] for number in page if number in found)


def select_ids(connection: Connection, query: str, *parameters: object) -> list[int]:
    return [number for (number,) in connection.execute(query, parameters).fetchall()]


def _read_page(
    connection: Connection, ids: Sequence[int], signed: Sequence[int]
) -> dict[int, Entry]:
    def details(table: str, of: Sequence[int], order: str) -> dict[int, _Rows]:
        query = f"FROM {table} WHERE {among('result_id', of)} ORDER BY {order}"
        grouped = defaultdict(list)
        for number, *row in connection.execute(query).fetchall():
            grouped[number].append(row)
        return grouped

    readings, findings = details("readings", ids, "ordinal"), details("findings", ids, "ordinal")
    digests = details("tensor_digests", signed, "rowid")
    sketches = details("sketches", signed, "rowid")
    cursor = connection.execute(f"FROM results WHERE {among('id', ids)}")
    columns = [column[0] for column in cursor.description]
    entries = {}
    for values in cursor.fetchall():
        row = dict(zip(columns, values, strict=True))
        number = row["id"]
        signature = _signature(row, digests[number], sketches[number])
        entries[number] = _entry(row, readings[number], findings[number], signature)
    return entries


def _entry(row: dict[str, Any], readings: _Rows, findings: _Rows, signature: Signature) -> Entry:
    measured: dict[str, Reading] = {}
    derived: dict[str, Reading] = {}
    distrusted = set()
    for _, metric, value, stderr, evidence, is_derived, trusted, *basis in readings:
        reading = Reading(value, _shared_basis(*basis), stderr, evidence)
        (derived if is_derived else measured)[metric] = reading
        if not trusted:
            distrusted.add(metric)
    result = Result(
        measurement=_measurement(row, measured, signature),
        verdict=Verdict(row["verdict"]),
        screened_at=from_stored(row["screened_at"]),
        findings=tuple(_finding(*finding[1:]) for finding in findings),
        undecided=json.loads(row["undecided"]),
        base=row["base"],
        last_good=row["last_good"],
        id=row["id"],
    )
    return Entry(
        result,
        row["position"],
        base_id=row["base_id"],
        no_base=row["no_base"],
        domain=row["domain"],
        finished=row["finished"],
        derived=derived,
        streaks=json.loads(row["streaks"]),
        held_back=frozenset(distrusted),
        superseded=row["superseded"],
        abandoned_at=row["abandoned_at"] and from_stored(row["abandoned_at"]),
        pruned=row["pruned"],
    )


def _measurement(
    row: dict[str, Any], values: dict[str, Reading], signature: Signature
) -> Measurement:
    description = json.loads(row["description"])
    description["cosine_histogram"] = tuple(description["cosine_histogram"])
    return Measurement(
        location=Location(**json.loads(row["location"])),
        fingerprint=row["fingerprint"],
        recipe=row["recipe"],
        depth=Depth(row["depth"]),
        readings=Readings(values, json.loads(row["unchecked"])),
        description=Description(**description),
        signature=signature,
        saved_at=row["saved_at"] and from_stored(row["saved_at"]),
        bytes_read=row["bytes_read"],
        unreadable=row["unreadable"],
    )


def _signature(row: dict[str, Any], digests: _Rows, sketches: _Rows) -> Signature:
    return Signature(
        files_digest=row["files_digest"],
        tensors_digest=row["tensors_digest"],
        tensor_digests={file: dict(zip(*lists, strict=True)) for file, *lists in digests},
        sketches={part: tuple(sketch) for part, sketch in sketches},
    )


def _finding(
    rule: str, severity: str, message: str, causes: str, advice: str, comparisons: str
) -> Finding:
    compared = tuple(Comparison(**fields) for fields in json.loads(comparisons))
    return Finding(rule, Severity(severity), message, compared, causes, advice)
