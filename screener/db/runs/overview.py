"""As much of the store as a page shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from screener.core.verdicts import Verdict
from screener.db.alerts.incidents import Report
from screener.db.database import Connection
from screener.db.owners import IN_RUN, OwnedRun
from screener.db.rows import among, select_ids
from screener.db.runs import curves, results
from screener.db.runs.curves import History, Listed
from screener.db.runs.profiles import profiles
from screener.db.runs.results import Run
from screener.judge.judgement import Result

MAX_CHARTED_RUNS = 20
_ROWS_OF_EACH_RUN = 150
_AROUND_AN_INCIDENT = 150


@dataclass(frozen=True)
class Limits:
    """How much a page shows. The defaults are a file's, which must open at once in a browser."""

    ranked: int = 1000
    """Runs in the leaderboard."""
    problems: int = 1000
    charted: int = MAX_CHARTED_RUNS
    rows: int = 1000
    """Checkpoints in the table of a run that has the page to itself."""
    rows_of_each: int = _ROWS_OF_EACH_RUN
    compared: int | None = None
    """Checkpoints that are read whole, of all runs together, in order to pick those to ship."""


class RunHistory(NamedTuple):
    run: Run
    history: History
    table: dict[int, Listed]
    """By their places in the history: its latest saves, and its last good and first bad ones."""


@dataclass(frozen=True)
class Overview:
    runs: list[Run]
    """All of them: those in trouble first, and then the most recently screened."""
    latest: list[Result]
    """The latest checkpoint of each that is ranked."""
    charted: list[RunHistory]
    """The runs that have several checkpoints."""
    in_brief: bool
    """They have too many between them to pick those to ship."""
    omitted: list[str]
    """Sentences on what the limits left out."""


def overview(
    connection: Connection, names: Sequence[str], domain: str | None, limits: Limits
) -> Overview:
    """An overview of the runs with these names or paths, or of all runs."""
    runs = results.runs(connection, names)
    # A run that broke has often stopped, so by age alone it would be the first to be left out.
    runs.sort(key=lambda run: (run.verdict is not Verdict.OK, run.screened_at), reverse=True)
    long = [run for run in runs if run.checkpoints > 1]
    total = sum(run.checkpoints for run in long[: limits.charted])
    is_asked_for = bool(names) and len(long) == 1
    in_brief = total > (limits.compared or total) and not is_asked_for
    rows = limits.rows if len(long) == 1 and not in_brief else limits.rows_of_each
    charted = histories_of(connection, long[: limits.charted], rows)
    longest = max((len(each.history.saves) for each in charted if each.table), default=0)
    cuts = [
        (len(runs), limits.ranked, "{:,} runs are ranked: the best, the flagged and the newest"),
        (len(long), limits.charted, "{:,} runs are charted, those in trouble first"),
        (longest, rows, "the last {:,} checkpoints of a run are listed"),
    ]
    omitted = [f"Only {what.format(limit)}." for count, limit, what in cuts if count > limit]
    if in_brief:
        omitted.append("Each run's own page says which of its checkpoints to ship.")
    ranked = _to_rank(connection, [run.latest_id for run in runs], domain, limits.ranked)
    return Overview(runs, results.load(connection, ranked), charted, in_brief, omitted)


def _to_rank(connection: Connection, ids: list[int], domain: str | None, most: int) -> list[int]:
    """If there are too many, half the places go to the leaders by each loss, or else by the gap."""
    if len(ids) <= most:
        return ids
    query = f"""
        SELECT id FROM (
            SELECT id, starts_with(metric, 'gap_') AS by_gap, row_number() OVER (
                PARTITION BY metric, reference, tokenizer ORDER BY if(by_gap, -value, value), id
            ) AS place
            FROM stage_readings JOIN (
                SELECT id, unnest(stage_ids) AS stage_id, coalesce($1, domain, 'math') AS domain
                FROM judgements WHERE {among("id", ids)} AND verdict IN ('ok', 'warning')
            ) USING (stage_id)
            WHERE starts_with(metric, 'bits_per_byte_') OR metric = 'gap_' || domain
        ) GROUP BY id ORDER BY min((by_gap, place)), id LIMIT $2
    """
    leaders = select_ids(connection, query, domain, most // 2)
    return list(dict.fromkeys(leaders + ids))[:most]


def histories_of(
    connection: Connection, runs: Sequence[Run], rows: int = _ROWS_OF_EACH_RUN
) -> list[RunHistory]:
    """Each run's whole curves, and a table of about so many rows."""
    if not runs:
        return []
    lines = curves.saves_of(connection, [(OwnedRun(r.owner, r.run_key), r.latest_id) for r in runs])
    found = []
    for run, history in zip(runs, curves.histories(connection, lines), strict=True):
        saves, table = history.saves, {}
        if rows:
            places = _nearest(saves, run.latest_id, (run.first_bad, run.last_good), rows)
            history = replace(history, profiles=profiles(connection, saves))
            listed = curves.listed(connection, [saves[place].id for place in places])
            table = {place: listed[saves[place].id] for place in places}
        found.append(RunHistory(run, history, table))
    return found


def history_around(
    connection: Connection, run: OwnedRun, focus: int, report: Report, metrics: Sequence[str]
) -> History:
    """The usual curves and those of these ``metrics``, near an incident."""
    [saves] = curves.saves_of(connection, [(run, focus)])
    places = _nearest(saves, focus, (report.first_bad, report.last_good), _AROUND_AN_INCIDENT)
    [history] = curves.histories(connection, [[saves[place] for place in places]], metrics)
    return replace(history, profiles=profiles(connection, history.saves))


def last_good_id(connection: Connection, run: OwnedRun, label: str | None) -> int | None:
    """If several saves have borne the name, the last of them that was good."""
    query = f"""
        SELECT id FROM judgements WHERE {IN_RUN} AND {curves.LABEL} = $3 AND verdict IS NOT NULL
        ORDER BY verdict = 'ok' DESC, id DESC
    """
    return next(iter(select_ids(connection, query, *run, label)), None)


def _nearest(
    saves: Sequence[curves.Save], centre: int, kept: Sequence[str | None], most: int
) -> list[int]:
    """The places of the ``most`` saves around the ``centre``, and of those with ``kept`` labels."""
    middle = next((place for place, save in enumerate(saves) if save.id == centre), len(saves))
    start = min(max(middle - most // 2, 0), len(saves) - most)
    return [at for at, save in enumerate(saves) if start <= at < start + most or save.label in kept]
