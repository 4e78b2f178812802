"""The public Python API, which ``screener/__init__.py`` exports."""

from collections.abc import Sequence
from contextlib import closing
from os import fspath
from typing import Unpack

from screener.core.errors import UsageError
from screener.core.settings import PathArgument, Settings, as_list, database_file, expand_home
from screener.core.userfiles.quantities import check_pattern, parse_size
from screener.db.database import Database
from screener.db.runs import results
from screener.diffing.changes import Diff
from screener.diffing.release import Release, check_release
from screener.judge.judgement import Result
from screener.ranking.leaderboard import Leaderboard


def screen(target: PathArgument, **settings: Unpack[Settings]) -> Result:
    """Screen and judge a checkpoint. Nothing is stored unless ``db`` is given.

    A run folder is screened in order, and its last result returned. A checkpoint that cannot be
    read gets the verdict ``unreadable``; a mistake in the options raises ScreenerError.
    """
    from screener.screening.one_off import open_one_off  # Reading history needs no numpy.

    with open_one_off(settings) as one_off:
        return one_off.screen_targets([fspath(target)], earlier=True)[-1]


def diff(a: PathArgument, b: PathArgument, **settings: Unpack[Settings]) -> Diff:
    """What changed from one checkpoint to another. Raises ScreenerError if either is unreadable."""
    from screener.diffing.comparison import compare

    return compare(fspath(a), fspath(b), settings)


def gate(
    source: PathArgument,
    candidates: PathArgument | Sequence[PathArgument],
    *,
    max_kl: float | None = None,
    **settings: Unpack[Settings],
) -> Release:
    """Compare each file of a release with its source, as ``screener gate`` does."""
    return check_release(fspath(source), list(as_list(candidates)), settings, max_kl)


def rank(
    targets: Sequence[PathArgument] = (),
    *,
    org: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    branches: str | Sequence[str] = (),
    max_size: str | None = None,
    by: str | None = None,
    top: int | None = None,
    budget: str | None = None,
    scores: PathArgument | None = None,
    score_name: str | None = None,
    scheduler: str | None = None,
    **settings: Unpack[Settings],
) -> Leaderboard:
    """Screen and order checkpoints, as ``screener rank`` does."""
    from screener.ranking.building import build_leaderboard
    from screener.ranking.scores import load_scores
    from screener.ranking.selection import Selection

    try:
        max_bytes = None if max_size is None else parse_size(max_size)
    except ValueError as error:
        raise UsageError(str(error)) from error
    for pattern in (*as_list(include), *as_list(exclude), *as_list(branches)):
        check_pattern(pattern)
    selection = Selection(
        as_list(targets),
        as_list(org),
        as_list(include),
        as_list(exclude),
        as_list(branches),
        max_bytes,
    )
    real = None if scores is None else load_scores(expand_home(scores), score_name)
    return build_leaderboard(
        selection, settings, by=by, top=top, budget=budget, scores=real, scheduler=scheduler
    )


def history(
    run: PathArgument | None = None,
    *,
    db: PathArgument | None = "screener.duckdb",
    limit: int | None = None,
) -> list[Result]:
    """The stored results of one run or of all, in step order; with ``limit``, the latest only."""
    if limit is not None and limit < 0:
        raise UsageError(f"The limit is {limit}. Give 0 or more.")
    with closing(Database(database_file(db))) as database, database.reading() as connection:
        keys = None if run is None else results.run_keys(connection, fspath(run))
        return results.history(connection, keys, limit)
