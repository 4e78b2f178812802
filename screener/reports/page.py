"""The HTML pages: of the store, of a leaderboard and of an incident."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from screener.core.errors import UsageError
from screener.core.verdicts import Verdict
from screener.db.database import Database
from screener.db.runs import run_states
from screener.db.runs.overview import MAX_CHARTED_RUNS, Limits, RunHistory, overview
from screener.db.work import watched
from screener.judge.judgement import Result
from screener.ranking.leaderboard import Leaderboard, results_of
from screener.ranking.metrics import metric_title
from screener.ranking.recommendation import Recommendation
from screener.ranking.stored import (
    MOST_RESULTS,
    domains_to_rank_by,
    stored_board,
    stored_recommendation,
)
from screener.reports import charts, exam
from screener.reports.diff import diff_view
from screener.reports.incident_detail import IncidentDetail
from screener.reports.leaderboard import expected_sign
from screener.reports.problems import Problem, critical_first, find_problems
from screener.reports.rendering import render
from screener.reports.results import unchecked_notes

# A live page is asked for again and again, of a store that the daemon needs. So it shows less, and
# with several runs it leaves their detail to links.
_LIVE = Limits(ranked=300, problems=50, rows=300, rows_of_each=0, compared=250)
_CURVES_IN_BRIEF = 4
_WORST_FIRST = (Verdict.CRITICAL, Verdict.UNREADABLE, Verdict.WARNING, Verdict.OK)


def render_leaderboard(board: Leaderboard) -> str:
    results = results_of(board.standings)
    flagged = [Problem.of_result(result) for result in results if result.verdict is not Verdict.OK]
    advice = {each.run: each for each in board.recommendations}
    is_cut = len(board.runs) == MAX_CHARTED_RUNS
    return render(
        "leaderboard.html",
        counts=_count([result.verdict for result in results]),
        problems=critical_first(flagged),
        runs=[_card(each, advice.get(each.run.run), results) for each in board.runs],
        omitted=[f"At most {MAX_CHARTED_RUNS} runs are charted."] if is_cut else [],
        bases=(),
        deleted=(),
        **_board_view(board),
    )


def render_store(
    database: Database,
    runs: Sequence[str] = (),
    domain: str | None = None,
    *,
    root: str | None = None,
    limits: Limits | None = None,
) -> str:
    """Show what needs attention, each run's history and a leaderboard of the latest saves."""
    limits = limits or (_LIVE if root else Limits())
    with database.reading() as connection:
        stored = overview(connection, runs, domain, limits)
        domains = domains_to_rank_by(connection, stored.latest, domain)
    with database.reading() as connection:  # The daemon gets a turn in between.
        sources, deleted = watched.statuses(connection), run_states.deleted(connection)
        problems = find_problems(
            connection, stored.runs, sources, deleted, limits.problems, only_these=bool(runs)
        )
    compared = limits.compared or MOST_RESULTS
    picks = {
        run.run_key: stored_recommendation(database, run.run_key, domain, compared)
        for run, *_ in ([] if stored.in_brief else stored.charted)
    }
    gone = {run.latest_id for run in stored.runs if (run.owner, run.run_key) in deleted}
    bases = {run.latest_id for run in stored.runs if run.owner.startswith("base ") and not runs}
    states = [
        "deleted" if run.latest_id in gone else run.verdict
        for run in stored.runs
        if run.latest_id not in bases
    ]
    return render(
        "store.html",
        root=root,
        named=[run.run for run in stored.runs] if runs else [],
        counts=_count(states),
        problems=[problem.checked_on_disk() for problem in problems.shown],
        problem_count=problems.total,
        past=[problem.checked_on_disk() for problem in problems.past],
        sources=[] if runs else sources,
        deleted=gone,
        runs=[_card(each, picks.get(each.run.run_key), stored.latest) for each in stored.charted],
        omitted=stored.omitted,
        bases=bases,
        **_board_view(stored_board(stored.latest, domains, domain)),
    )


def render_incident(detail: IncidentDetail, *, root: str | None = None) -> str:
    changes = detail.diff and diff_view(detail.diff)
    return render("incident.html", root=root, detail=detail, changes=changes)


def check_writable(path: Path) -> None:
    """Refuse an unwritable path before any work is done, without changing the file."""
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


def _count(states: Sequence[str]) -> list[tuple[str, int]]:
    counts = Counter(states)
    return [(state, counts[state]) for state in (*_WORST_FIRST, "deleted") if counts[state]]


def _card(
    charted: RunHistory, recommendation: Recommendation | None, known: Sequence[Result]
) -> tuple[Any, ...]:
    """The values that ``templates/runs.html`` shows for one run."""
    run, history, table = charted
    most = None if table else _CURVES_IN_BRIEF
    latest = next((result for result in known if result.id == run.latest_id), None)
    return (
        charted,
        charts.trends(history, run.first_bad and run.last_good, most=most),
        charts.layer_charts(history),
        recommendation,
        exam.ExamView.of(latest) if latest and latest.exam.scores else None,
    )


def _board_view(board: Leaderboard) -> dict[str, Any]:
    results = results_of(board.standings)
    leaders = exam.of_leaders(results)
    examined = (result for result in results if result.exam.scores)
    return {
        "leaders": leaders,
        "only_exam": exam.ExamView.of(next(examined)) if len(leaders[0]) == 1 else None,
        "grid_key": exam.GRID_KEY,
        "board": board,
        "metric_title": metric_title,
        "worst_first": _WORST_FIRST,
        "histograms": [r for r in results if any(r.measurement.description.cosine_histogram)],
        "widths": charts.epsilon_against_width(results),
        "unchecked": unchecked_notes(results, rules=False),
        "expected_sign": expected_sign,
    }
