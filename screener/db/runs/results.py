"""Queries on stored results and runs."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from itertools import starmap
from os.path import abspath, realpath

from screener.core.errors import UsageError
from screener.core.location import Location
from screener.core.text import did_you_mean
from screener.core.verdicts import Verdict
from screener.db.database import Connection
from screener.db.owners import IN_RUN, OwnedRun
from screener.db.rows import among, select_ids
from screener.db.runs.curves import LABEL
from screener.db.runs.reading import read
from screener.judge.entry import Entry
from screener.judge.judgement import Result
from screener.measure.metrics import abilities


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
    last_good: str | None
    screened_at: datetime
    latest_id: int
    first_bad: str | None
    owner: str


def load(connection: Connection, ids: Sequence[int]) -> list[Result]:
    """In the order asked for, each with its baseline. Unknown ids are left out."""
    entries = list(read(connection, ids))
    baselines = _baseline_ids(connection, entries)
    known = {entry.result.id: entry.measurement for entry in entries}
    others = read(connection, sorted(set(baselines.values()).difference(known)))
    known |= {entry.result.id: entry.measurement for entry in others}
    return [
        replace(result, baseline=known.get(baselines[result.id]))
        if result.id in baselines
        else result
        for result in (entry.result for entry in entries)
    ]


def _baseline_ids(connection: Connection, entries: Sequence[Entry]) -> dict[int | None, int]:
    """The base, if it was held to one. Or else the step that it fell from, or the last good one."""
    found: dict[int | None, int] = {}
    earlier = {}
    for entry in entries:
        result = entry.result
        if entry.base.id and "loss_change_from_base" in entry.derived:
            found[result.id] = entry.base.id
        elif result.probe and (name := _fell_from(result) or result.last_good):
            earlier[result.id] = name
    query = f"""
        WITH own AS (
            SELECT id AS own_id, owner, run_key, position AS own_position, name FROM judgements
            JOIN (SELECT unnest($1::BIGINT[]) AS id, unnest($2::VARCHAR[]) AS name) USING (id)
        )
        SELECT own_id, arg_max(id, (verdict = 'ok', id)) FROM own JOIN judgements
        USING (owner, run_key) WHERE name = {LABEL} AND position < own_position GROUP BY own_id
    """
    return found | dict(connection.fetch(query, [*earlier], [*earlier.values()]) if earlier else ())


def _fell_from(result: Result) -> str | None:
    compared = (each for finding in result.findings for each in finding.comparisons)
    best = (each for each in compared if each.metric in abilities.NAMES and each.baseline == "best")
    return next((each.baseline_checkpoint for each in best), None)


def current(connection: Connection, owner: str, places: Collection[str]) -> dict[str, Entry]:
    """This owner's latest result at each of these places, leaving out adopted history."""
    query = """
        SELECT arg_max(id, (screened_at, id)) FROM judgements
        WHERE owner = ? AND place IN (SELECT unnest(?)) AND NOT (superseded OR context OR pruned)
        GROUP BY place
    """
    entries = read(connection, select_ids(connection, query, owner, list(places)))
    return {entry.measurement.location.key: entry for entry in entries}


def graver(connection: Connection, ids: Collection[int]) -> dict[int, Result]:
    """By id, another owner's result for the same save, where that owner's verdict is graver."""
    query = f"""
        SELECT own.id, arg_max(other.id, (other.gravity, other.authority))
        FROM given_judgements AS own JOIN ranked_judgements AS other USING (place, save)
        WHERE {among("own.id", ids)} AND other.gravity > own.gravity
            AND other.stands AND other.unreadable IS NULL
        GROUP BY own.id
    """
    found = dict(connection.execute(query).fetchall())
    return dict(zip(found, load(connection, list(found.values())), strict=True))


def history(
    connection: Connection, run_keys: Sequence[str] | None = None, limit: int | None = None
) -> list[Result]:
    return load(connection, history_ids(connection, run_keys, limit))


def history_ids(
    connection: Connection, run_keys: Sequence[str] | None = None, limit: int | None = None
) -> list[int]:
    """In run and step order: one result for each save and recipe, by the greatest authority.

    ``limit`` keeps a run's last steps or, with no run, the results screened most recently.
    """
    recency = "screened_at" if run_keys is None else "position"
    query = f"""
        SELECT id FROM (
            SELECT id, run_key, position, screened_at FROM ranked_judgements
            WHERE place IN (
                SELECT place FROM results WHERE $1::VARCHAR[] IS NULL OR list_contains($1, run_key)
                GROUP BY place ORDER BY max({recency}) DESC, max(id) DESC LIMIT $2)
            QUALIFY row_number() OVER (PARTITION BY place, save, recipe ORDER BY authority DESC) = 1
            ORDER BY {recency} DESC, screened_at DESC, id DESC LIMIT $2
        ) ORDER BY run_key, position, screened_at, id
    """
    return select_ids(connection, query, run_keys, limit)


def run_keys(connection: Connection, name: str) -> list[str]:
    """The key of the run at this path or, failing that, of each run with this name."""
    known = connection.execute("SELECT DISTINCT run_key, run FROM results").fetchall()
    # A run is stored under its path as it was reached, through any links.
    paths = (abspath(name), realpath(name))  # noqa: PTH100
    found = {key for key, _ in known if key in paths}
    found = found or {key for key, run in known if name.rstrip("/") in (run, key)}
    if not found:
        hint = did_you_mean(name, (run for _, run in known)) or " `screener history` lists them."
        raise UsageError(f"No run is called {name}.{hint}")
    return sorted(found)


def runs(connection: Connection, names: Sequence[str] = ()) -> list[Run]:
    """The runs with these names or paths, or all of them, sorted by name."""
    keys = {key for name in names for key in run_keys(connection, name)}
    return [run for run in _runs(connection, "runs") if run.run_key in keys or not names]


def runs_of(connection: Connection, owner: str) -> list[Run]:
    """The runs as one owner sees them."""
    return _runs(connection, "(FROM owned_runs WHERE owner = ?)", owner)


def _runs(connection: Connection, source: str, *values: str) -> list[Run]:
    columns = ", ".join(field.name for field in fields(Run))
    found = connection.fetch(f"SELECT {columns} FROM {source} ORDER BY run, run_key", *values)
    return [replace(run, verdict=Verdict(run.verdict)) for run in starmap(Run, found)]


def domains_declared(connection: Connection, ids: Collection[int]) -> dict[int, str | None]:
    """By id, the domain that each of these was judged for."""
    query = f"SELECT id, domain FROM judgements WHERE {among('id', ids)}"
    return dict(connection.execute(query).fetchall())


def check_domain(connection: Connection, domain: str | None) -> None:
    if domain and domain not in (known := _domains(connection)):
        hint = did_you_mean(domain, known) or f" Screen with --domain {domain} first."
        raise UsageError(f"Nothing is stored for the domain {domain!r}.{hint}")


def _domains(connection: Connection) -> list[str]:
    """The domains for which any loss or gap is stored."""
    query = """
        SELECT DISTINCT regexp_extract(metric, '^(?:bits_per_byte|gap)_(.+?)(?:_centered)?$', 1)
        FROM (SELECT DISTINCT metric FROM stage_readings) ORDER BY 1
    """
    return [domain for (domain,) in connection.execute(query).fetchall() if domain]


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: str | None = None
    """The last good one or, if that is gone, the latest good one that is left."""
    rotating: bool = False
    """Earlier saves have been deleted since it was written, so this one may be next."""


@dataclass(frozen=True)
class ResumeCandidates:
    good: Sequence[str] = ()
    """The stored locations of those that are left as far as the store knows, the latest first."""
    rotating: bool = False
    position: str = ""
    saved_at: datetime | None = None
    """These two are those of the first."""

    def as_polled(self) -> ResumePoint:
        return self._first(lambda _: False)

    def on_disk(self) -> ResumePoint:
        """Look on the disk. Call it with the store closed, since a network disk can hang."""
        return self._first(is_deleted)

    def _first(self, is_gone: Callable[[Location], bool]) -> ResumePoint:
        for stored in self.good:
            if not is_gone(location := Location(**json.loads(stored))):
                return ResumePoint(location.label, self.rotating)
        return ResumePoint(None, self.rotating)


def is_deleted(at: Location) -> bool:
    """False on a machine that cannot see where the run was kept, since it cannot tell."""
    if at.source != "dir" or os.path.exists(at.key):  # noqa: PTH110
        return False
    above = os.path.dirname(at.run_key).rstrip("/")  # noqa: PTH120
    was_named_from_here = at.run != at.run_key == os.path.realpath(at.run)
    return was_named_from_here or any(map(os.path.isdir, (at.run_key, above)))


_IS_LEFT = "NOT (overwritten OR superseded) AND gone_at IS NULL"


def gone(connection: Connection, run: OwnedRun) -> set[int]:
    """The ids of the results whose saves the store knows to have been overwritten or deleted."""
    query = f"SELECT id FROM judgements WHERE {IN_RUN} AND NOT ({_IS_LEFT})"
    return set(select_ids(connection, query, *run))


def fates(connection: Connection, ids: Collection[int]) -> dict[int, str | None]:
    """By id, why each of these saves is no longer part of its run, as far as the store knows."""
    query = f"""
        SELECT id, CASE WHEN overwritten OR superseded THEN 'overwritten'
                        WHEN abandoned_at IS NOT NULL THEN 'abandoned'
                        WHEN gone_at IS NOT NULL THEN 'deleted' END
        FROM judgements WHERE {among("id", ids)}
    """
    return dict(connection.execute(query).fetchall())


def bad_final_model(connection: Connection, run: OwnedRun) -> str | None:
    """The run's latest final model, if it is bad and still there. Later steps do not mend it."""
    query = f"""
        SELECT arg_max({LABEL}, position) FROM judgements
        WHERE {IN_RUN} AND step IS NULL AND {_IS_LEFT}
        HAVING arg_max(verdict, position) <> 'ok'
    """
    return next((label for (label,) in connection.fetch(query, *run)), None)


def note_gone(connection: Connection, owner: str, run_keys: Collection[str]) -> None:
    """Mark the saves that a watch entry's queue no longer holds. A Hub commit outlasts a push."""
    query = """
        UPDATE judgements SET gone_at = if(gone_at IS NULL, $3, NULL)
        WHERE owner = $1 AND run_key IN (SELECT unnest($2::VARCHAR[]))
            AND (gone_at IS NOT NULL) = EXISTS (
                FROM queue WHERE 'watch ' || source = $1 AND queue.place = judgements.place
                    AND state <> 'gone' AND (revision IS NOT NULL OR split_part(
                        queue.fingerprint, '.', 1) = split_part(judgements.fingerprint, '.', 1)))
    """
    connection.execute(query, [owner, list(run_keys), connection.now])


def resume_candidates(
    connection: Connection, run: OwnedRun, last_good: str | None
) -> ResumeCandidates:
    """The last good save and the good ones before it, without those that are gone."""
    if last_good is None:
        return ResumeCandidates()
    query = f"""
        WITH saves AS MATERIALIZED (
            SELECT id, location, position, saved_at, verdict, abandoned_at, {_IS_LEFT} AS is_left,
                   place, gone_at, overwritten, $3 = {LABEL} AS is_named
            FROM judgements WHERE {IN_RUN} AND verdict IS NOT NULL
        ), good AS (
            SELECT list(location ORDER BY position DESC, is_named DESC, id DESC) AS locations,
                   max(position) AS position, arg_max(saved_at, position) AS saved_at
            FROM saves
            WHERE is_left AND position <= (SELECT max(position) FROM saves WHERE is_named) AND if(
                is_named, verdict IN ('ok', 'warning'), verdict = 'ok' AND abandoned_at IS NULL)
        ), rotated AS (  -- What went along with an abandoned attempt was cleared away by hand.
            FROM saves WHERE gone_at IS NOT NULL AND NOT overwritten AND place NOT IN (
                SELECT place FROM queue WHERE run_key = $2 AND state = 'waiting')
            QUALIFY count(abandoned_at) OVER (PARTITION BY gone_at) = 0
        )
        SELECT locations, EXISTS (
                   FROM rotated WHERE position < good.position AND gone_at >= good.saved_at),
               position, saved_at
        FROM good
    """
    [(good, rotating, position, saved_at)] = connection.fetch(query, *run, last_good)
    return ResumeCandidates(good or (), bool(rotating), position or "", saved_at)


# An entry that takes a run over queues saves whose verdicts it has inherited.
_UNJUDGED = f"""(
    SELECT place, position, saved_at FROM queue
    WHERE 'watch ' || source = $1 AND run_key = $2 AND state = 'waiting' AND NOT recorded
        AND (place, fingerprint) NOT IN (SELECT (place, fingerprint) FROM judgements WHERE {IN_RUN})
    UNION ALL SELECT place, position, saved_at FROM judgements WHERE {IN_RUN} AND verdict IS NULL)
"""


def count_unjudged(connection: Connection, run: OwnedRun) -> int:
    """How many of a watched run's saves have no verdict yet."""
    return int(connection.value(f"SELECT count(DISTINCT place) FROM {_UNJUDGED}", *run))


def count_in_doubt(
    connection: Connection, run: OwnedRun, good: ResumeCandidates, first_bad: int | None
) -> int:
    """How many of those may prove to be the first bad save, or the one to go back to.

    A lower step than the good one counts if it is newer than either, since training may have gone
    back to it.
    """
    query = f"""
        SELECT count(DISTINCT own.place)
        FROM {_UNJUDGED} AS own, (SELECT position, saved_at FROM judgements WHERE id = $5) AS bad
        WHERE own.position <= bad.position
            AND (own.position >= $3 OR own.saved_at > least($4::TIMESTAMP, bad.saved_at))
    """
    return int(connection.value(query, *run, good.position, good.saved_at, first_bad))
