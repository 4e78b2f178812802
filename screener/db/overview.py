"""The recent part of the store, as the report page shows it."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import abspath, realpath

from screener.core.errors import UsageError
from screener.core.text import did_you_mean
from screener.core.verdicts import Verdict
from screener.db import results
from screener.db.database import Connection
from screener.judge.judgement import Result

# A page of this size opens at once in a browser, and holds the database for well under a second.
MAX_RUNS = 1000
MAX_CHARTED_RUNS = 20
MAX_CHECKPOINTS_PER_RUN = 150


@dataclass(frozen=True)
class Overview:
    latest: list[Result]
    """Each run's latest checkpoint."""
    runs: list[list[Result]]
    """Runs of several checkpoints, each in step order."""
    omitted: str
    """A sentence on what the limits left out, if anything."""


def named_runs(runs: Sequence[results.Run], name: str) -> list[results.Run]:
    """The run at this path or, failing that, those of this name."""
    keys = (abspath(name), realpath(name))  # noqa: PTH100
    found = [run for run in runs if run.run_key in keys]
    found = found or [run for run in runs if name.rstrip("/") in (run.run, run.run_key)]
    if not found:
        hint = did_you_mean(name, (run.run for run in runs)) or " `screener history` lists them."
        raise UsageError(f"No run is called {name}.{hint}")
    return found


def overview(connection: Connection, names: Sequence[str] = ()) -> Overview:
    """Of the runs with these names or paths, or of all; the most recently screened first."""
    runs = results.runs(connection)
    if names:
        runs = list(dict.fromkeys(run for name in names for run in named_runs(runs, name)))
    runs.sort(key=lambda run: run.screened_at, reverse=True)
    # A run that broke has often stopped, so by age alone it would be the first to be left out.
    long = [run for run in runs[:MAX_RUNS] if run.checkpoints > 1]
    long.sort(key=lambda run: run.verdict is Verdict.OK)
    charted = []
    for run in long[:MAX_CHARTED_RUNS]:
        query = (
            "SELECT id FROM checkpoints WHERE run_key = ? ORDER BY position DESC, id DESC LIMIT ?"
        )
        rows = connection.execute(query, [run.run_key, MAX_CHECKPOINTS_PER_RUN]).fetchall()
        charted.append(results.load(connection, [number for (number,) in reversed(rows)]))

    longest = max((run.checkpoints for run in long[:MAX_CHARTED_RUNS]), default=0)
    limits = [
        (len(runs), MAX_RUNS, "the latest {:,} runs are listed"),
        (len(long), MAX_CHARTED_RUNS, "{:,} runs are charted, those in trouble first"),
        (longest, MAX_CHECKPOINTS_PER_RUN, "the latest {:,} checkpoints of a run are charted"),
    ]
    omitted = [f"Only {what.format(limit)}." for count, limit, what in limits if count > limit]
    latest = results.load(connection, [run.latest_id for run in runs[:MAX_RUNS]])
    return Overview(latest, charted, " ".join(omitted))
