"""The public Python API, which ``screener/__init__.py`` exports."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from os import PathLike, fspath
from os.path import abspath, expanduser
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from screener.core.errors import UsageError
from screener.core.text import did_you_mean, is_utf8
from screener.core.userfiles.patterns import check_pattern
from screener.core.userfiles.quantities import parse_size
from screener.db import results
from screener.db.database import Database
from screener.judge.judgement import Result
from screener.ranking.standings import Leaderboard


class Options(TypedDict, total=False):
    """Each means what the command-line option of the same name does."""

    base: str | PathLike[str] | Literal[False] | None
    domain: str | None
    depth: str | None
    db: str | PathLike[str] | None
    policy: Sequence[str | PathLike[str]]
    device: str
    reference_text: Mapping[str, str | PathLike[str]]
    domain_tokens: Mapping[str, str | PathLike[str]]
    input_tensor: str | None
    output_tensor: str | None


def screen(target: str | PathLike[str], **options: Unpack[Options]) -> Result:
    """Screen and judge a checkpoint. Nothing is stored unless ``db`` is given.

    A run folder is screened in order, and its last result returned. A checkpoint that cannot be
    read gets the verdict ``unreadable``; a mistake in the options raises ScreenerError.
    """
    from screener.screening.session import (
        open_screener,  # Reading history should not wait for numpy.
    )

    with open_screener(**_settled(options)) as screener:
        return screener.screen_targets([fspath(target)])[-1]


def rank(
    targets: Sequence[str | PathLike[str]] = (),
    *,
    org: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    branches: str | Sequence[str] = (),
    max_size: str | None = None,
    by: str | None = None,
    top: int | None = None,
    scores: str | PathLike[str] | None = None,
    score_name: str | None = None,
    scheduler: str | None = None,
    **options: Unpack[Options],
) -> Leaderboard:
    """Screen and order checkpoints, as ``screener rank`` does."""
    from screener.ranking.field import Selection
    from screener.ranking.leaderboard import build_leaderboard
    from screener.ranking.scores import load_scores
    from screener.screening.session import listed

    try:
        max_bytes = None if max_size is None else parse_size(max_size)
    except ValueError as error:
        raise UsageError(str(error)) from error
    for pattern in (*listed(include), *listed(exclude), *listed(branches)):
        check_pattern(pattern)
    selection = Selection(
        listed(targets), listed(org), listed(include), listed(exclude), listed(branches), max_bytes
    )
    real = None if scores is None else load_scores(_at_home(scores), score_name)
    return build_leaderboard(
        selection, _settled(options), by=by, top=top, scores=real, scheduler=scheduler
    )


def history(
    run: str | PathLike[str] | None = None,
    *,
    db: str | PathLike[str] | None = "screener.duckdb",
    limit: int | None = None,
) -> list[Result]:
    """The stored results of one run or of all, in step order; with ``limit``, the latest only."""
    if limit is not None and limit < 0:
        raise UsageError(f"The limit is {limit}. Give 0 or more.")
    with closing(Database(_database_file(db))) as database:  # noqa: SIM117
        with database.reading() as connection:
            if run is None:
                return results.history(connection, limit=limit)
            name = fspath(run)
            # A run is stored under its path as it was reached, through any links.
            spellings = (abspath(name), str(Path(name).resolve()), name)  # noqa: PTH100
            for spelling in filter(is_utf8, spellings):
                if found := results.history(connection, spelling, limit):
                    return found
            known = [stored.run for stored in results.runs(connection)]
    raise UsageError(f"{db} holds no run called {name!r}.{did_you_mean(name, known)}")


def _settled(options: Options) -> Options:
    return options | {"db": _database_file(options.get("db"))}


def _database_file(db: str | PathLike[str] | None) -> Path | None:
    return None if db is None or fspath(db) == ":memory:" else _at_home(db)


def _at_home(path: str | PathLike[str]) -> Path:
    return Path(expanduser(path))  # noqa: PTH111 (pathlib's raises on ~typo)
