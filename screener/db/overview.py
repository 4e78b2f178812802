"""The recent part of the store, as the report page shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from screener.core.verdicts import Verdict
from screener.db import results
from screener.db.database import Connection
from screener.db.owned_run import IN_RUN
from screener.db.reading import read
from screener.db.results import Run
from screener.db.rows import select_ids
from screener.judge.entry import Entry
from screener.judge.judgement import Result

# A page of this size opens at once in a browser, and holds the database for well under a second.
MAX_RUNS = 1000
MAX_CHARTED_RUNS = 20
MAX_CHECKPOINTS_PER_RUN = 150


class RunHistory(NamedTuple):
    run: Run
    entries: list[Entry]
    """In step order."""


@dataclass(frozen=True)
class Overview:
    runs: list[Run]
    """Those in trouble first, and then the most recently screened."""
    latest: list[Result]
    """Each one's latest checkpoint."""
    charted: list[RunHistory]
    """Those of several checkpoints."""
    omitted: str
    """A sentence on what the limits left out, if anything."""


def overview(connection: Connection, names: Sequence[str] = ()) -> Overview:
    """Of the runs with these names or paths, or of all."""
    runs = results.runs(connection, names)
    # A run that broke has often stopped, so by age alone it would be the first to be left out.
    runs.sort(key=lambda run: (run.verdict is not Verdict.OK, run.screened_at), reverse=True)
    long = [run for run in runs[:MAX_RUNS] if run.checkpoints > 1]
    charted = [history_of(connection, run) for run in long[:MAX_CHARTED_RUNS]]
    longest = max((run.checkpoints for run, _ in charted), default=0)
    limits = [
        (len(runs), MAX_RUNS, "{:,} runs are listed, those in trouble first"),
        (len(long), MAX_CHARTED_RUNS, "{:,} runs are charted, those in trouble first"),
        (longest, MAX_CHECKPOINTS_PER_RUN, "{:,} checkpoints of a run are charted"),
    ]
    omitted = [f"Only {what.format(limit)}." for count, limit, what in limits if count > limit]
    latest = results.load(connection, [run.latest_id for run in runs[:MAX_RUNS]])
    return Overview(runs[:MAX_RUNS], latest, charted, " ".join(omitted))


def history_of(connection: Connection, run: Run) -> RunHistory:
    """The latest and, however long ago it was, the two between which its trouble began."""
    query = f"""
        SELECT id FROM (
            SELECT id, position FROM judgements
            WHERE {IN_RUN} AND verdict IS NOT NULL AND NOT superseded
            ORDER BY checkpoint IN ($3, $4) IS TRUE DESC, position DESC, id DESC LIMIT $5
        ) ORDER BY position, id
    """
    values = (run.owner, run.run_key, run.first_bad, run.last_good, MAX_CHECKPOINTS_PER_RUN)
    return RunHistory(run, list(read(connection, select_ids(connection, query, *values))))
