"""Saves and finds results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from screener.core.verdicts import Verdict
from screener.db.database import Connection
from screener.db.reading import read, select_ids
from screener.db.times import from_stored
from screener.db.writing import write
from screener.judge.entry import Entry, position_of
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement


@dataclass(frozen=True)
class Run:
    """A row of the ``runs`` view."""

    run: str
    run_key: str
    checkpoints: int
    flagged: int
    latest: str
    step: int | None
    verdict: Verdict
    """Of the latest checkpoint."""
    last_good: str | None
    screened_at: datetime
    latest_id: int


def save(connection: Connection, result: Result) -> Result:
    """Store it. The same place, fingerprint and recipe keep their row and its id."""
    number, position = locate(connection, result.measurement, result.screened_at)
    return save_entry(connection, Entry(replace(result, id=number), position)).result


def locate(
    connection: Connection, measurement: Measurement, now: datetime
) -> tuple[int | None, str]:
    """The id that it already has, if any, and its position in its run."""
    rows = connection.execute(
        "SELECT id, recipe, position, step, unreadable IS NOT NULL FROM results "
        "WHERE place = ? AND fingerprint = ?",
        [measurement.location.key, measurement.fingerprint],
    ).fetchall()
    number = next((row[0] for row in rows if row[1] == measurement.recipe), None)
    # A retry that succeeds may come under another recipe, and takes the failed attempt's row.
    if number is None and not measurement.unreadable:
        number = next((row[0] for row in rows if row[4]), None)
    # With no step, a checkpoint keeps the place in line that it had when it was first seen.
    held = [position for _, _, position, step, _ in rows if step is None]
    if held and measurement.location.step is None:
        return number, held[0]
    return number, position_of(measurement, now)


def save_entry(connection: Connection, entry: Entry) -> Entry:
    """Store an entry that `locate` has placed, as the current version of its checkpoint."""
    [entry] = write(connection, [entry])
    connection.execute(
        "UPDATE results SET superseded = NOT superseded "
        "WHERE place = ? AND position = ? AND superseded = (fingerprint = ?)",
        [entry.measurement.location.key, entry.position, entry.measurement.fingerprint],
    )
    return entry


def find(
    connection: Connection, place: str, fingerprint: str, recipes: Sequence[str]
) -> Result | None:
    """The result under the first of these recipes that has one, unless it was pruned."""
    rows = connection.execute(
        "SELECT recipe, id FROM results WHERE place = ? AND fingerprint = ? AND NOT pruned",
        [place, fingerprint],
    ).fetchall()
    ids = dict(rows)
    return next(iter(load(connection, [ids[r] for r in recipes if r in ids][:1])), None)


def was_screened(
    connection: Connection, place: str, fingerprint: str, recipes: Sequence[str]
) -> bool:
    """Whether these files have a verdict, pruned or not."""
    query = "SELECT recipe FROM results WHERE place = ? AND fingerprint = ?"
    rows = connection.execute(query, [place, fingerprint]).fetchall()
    return any(recipe in recipes for (recipe,) in rows)


def find_same_content(connection: Connection, fingerprint: str, recipe: str) -> Result | None:
    """A result for the same files at any place; a readable one if there is one."""
    query = """
        SELECT id FROM results WHERE fingerprint = ? AND recipe = ? AND NOT pruned
        ORDER BY unreadable IS NOT NULL, screened_at DESC LIMIT 1
    """
    return next(iter(load(connection, select_ids(connection, query, fingerprint, recipe))), None)


def load(connection: Connection, ids: Sequence[int]) -> list[Result]:
    """In the order asked for. Unknown ids are left out."""
    return [entry.result for entry in read(connection, ids)]


def history(
    connection: Connection, run: str | None = None, limit: int | None = None
) -> list[Result]:
    """In run and step order. ``run`` is a name or a key.

    ``limit`` keeps a run's last steps or, with no run, the results screened most recently.
    """
    latest_first = "screened_at DESC" if run is None else "position DESC, screened_at DESC"
    query = f"""
        SELECT id FROM (
            SELECT id, run_key, position, screened_at FROM results
            WHERE $1 IS NULL OR run_key IN (SELECT run_key FROM results WHERE $1 IN (run, run_key))
            ORDER BY {latest_first}, id DESC LIMIT $2
        ) ORDER BY run_key, position, screened_at, id
    """
    return load(connection, select_ids(connection, query, run, limit))


def runs(connection: Connection) -> list[Run]:
    """Every run, by name."""
    found = [Run(*row) for row in connection.execute("FROM runs ORDER BY run, run_key").fetchall()]
    return [
        replace(run, verdict=Verdict(run.verdict), screened_at=from_stored(run.screened_at))
        for run in found
    ]


def domains(connection: Connection) -> list[str]:
    """Those for which any loss or gap is stored."""
    query = """
        SELECT DISTINCT regexp_extract(metric, '^(?:bits_per_byte|gap)_(.+?)(?:_centered)?$', 1)
        FROM (SELECT DISTINCT metric FROM readings) ORDER BY 1
    """
    return [domain for (domain,) in connection.execute(query).fetchall() if domain]
