"""The HTML pages: of the store, of a leaderboard and of an incident."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from screener.core.errors import UsageError
from screener.core.verdicts import Verdict
from screener.db import incidents, watched
from screener.db.database import Database
from screener.db.overview import MAX_CHARTED_RUNS, RunHistory, overview
from screener.db.results import Run
from screener.judge.entry import Entry
from screener.ranking.names import spelled
from screener.ranking.recommendation import Recommendation
from screener.ranking.standings import Leaderboard, results_of
from screener.ranking.stored import stored_board, stored_recommendation
from screener.reports import charts
from screener.reports.diff import diff_view
from screener.reports.dossier import Dossier
from screener.reports.leaderboard import expected_sign
from screener.reports.rendering import render
from screener.reports.results import unchecked_notes
from screener.reports.troubles import Trouble, gravest_first, read_troubles

_MOST_PAST_INCIDENTS = 10
_WORST_FIRST = (Verdict.CRITICAL, Verdict.UNREADABLE, Verdict.WARNING, Verdict.OK)


class _RunCard(NamedTuple):
    run: Run
    entries: Sequence[Entry]
    curves: Sequence[charts.Chart]
    recommendation: Recommendation | None


def render_leaderboard(board: Leaderboard) -> str:
    results = results_of(board.standings)
    flagged = [Trouble.of_result(result) for result in results if result.verdict is not Verdict.OK]
    advice = {each.run: each for each in board.recommendations}
    is_cut = len(board.runs) == MAX_CHARTED_RUNS
    return render(
        "leaderboard.html",
        counts=_count([result.verdict for result in results]),
        troubles=gravest_first(flagged),
        runs=[_card(each, advice.get(each.run.run)) for each in board.runs],
        omitted=f"At most {MAX_CHARTED_RUNS} runs are charted." if is_cut else "",
        bases=(),
        **_board_view(board),
    )


def render_store(
    database: Database,
    runs: Sequence[str] = (),
    domain: str | None = None,
    *,
    root: str | None = None,
) -> str:
    """What needs attention, each longer run's history, and a board of their latest checkpoints."""
    with database.reading() as connection:
        stored = overview(connection, runs)
        board = stored_board(connection, stored.latest, domain)
        troubles = read_troubles(connection, stored.runs, stored.latest, only_these=bool(runs))
        keys = {run.run_key for run in stored.runs}
        over = [i for i in incidents.listed(connection) if i.key in keys and not i.is_open]
        past = [Trouble.of(connection, each) for each in over[::-1][:_MOST_PAST_INCIDENTS]]
        sources = [] if runs else watched.statuses(connection)
    cards = [
        _card(each, stored_recommendation(database, each.run.run_key, domain))
        for each in stored.charted
    ]
    bases = {run.latest_id for run in stored.runs if run.owner.startswith("base ") and not runs}
    return render(
        "store.html",
        root=root,
        named=[run.run for run in stored.runs] if runs else [],
        counts=_count([run.verdict for run in stored.runs if run.latest_id not in bases]),
        troubles=[trouble.checked_on_disk() for trouble in troubles],
        past=past,
        sources=sources,
        runs=cards,
        omitted=stored.omitted,
        bases=bases,
        **_board_view(board),
    )


def render_incident(dossier: Dossier, *, root: str | None = None) -> str:
    changes = dossier.diff and diff_view(dossier.diff)
    return render("incident.html", root=root, dossier=dossier, changes=changes)


def check_writable(path: Path) -> None:
    """Refuse a path before the work that the page reports on, and leave it as it was."""
    with _explain_write_errors(path):
        if path.exists():
            path.open("a").close()
        else:
            TemporaryFile(dir=path.parent).close()


def write_page(path: Path, page: str) -> None:
    with _explain_write_errors(path):
        path.write_text(page, encoding="utf-8")


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def _count(verdicts: Sequence[Verdict]) -> list[tuple[Verdict, int]]:
    counts = Counter(verdicts)
    return [(verdict, counts[verdict]) for verdict in _WORST_FIRST if counts[verdict]]


def _card(charted: RunHistory, recommendation: Recommendation | None) -> _RunCard:
    run, history = charted
    curves = charts.trends(history, run.first_bad and run.last_good)
    return _RunCard(run, history.entries, curves, recommendation)


def _board_view(board: Leaderboard) -> dict[str, Any]:
    results = results_of(board.standings)
    return {
        "board": board,
        "spelled": spelled,
        "worst_first": _WORST_FIRST,
        "histograms": [r for r in results if any(r.measurement.description.cosine_histogram)],
        "widths": charts.epsilon_against_width(results),
        "unchecked": unchecked_notes(results, rules=False),
        "expected_sign": expected_sign,
    }
