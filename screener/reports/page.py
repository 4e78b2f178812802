"""The HTML pages: of the store, of a leaderboard and of an incident."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from screener.core.errors import UsageError
from screener.core.verdicts import Severity, Verdict
from screener.db.database import Database
from screener.db.owners import OwnedRun, is_watch
from screener.db.runs import run_states
from screener.db.runs.overview import MAX_CHARTED_RUNS, Limits, RunHistory, overview
from screener.db.runs.results import Run, is_deleted
from screener.db.work import watched
from screener.judge.judgement import Result
from screener.judge.summary import verdict_in_words, what_was_tested
from screener.ranking.leaderboard import Leaderboard, Standing, results_of
from screener.ranking.recommendation import Recommendation
from screener.ranking.stored import (
    MOST_RESULTS,
    domains_to_rank_by,
    stored_board,
    stored_recommendation,
)
from screener.reports import charts, exam, leaderboard
from screener.reports.columns import WORST_FIRST, metric_column, shown_verdict
from screener.reports.diff import diff_view
from screener.reports.incident_detail import IncidentDetail
from screener.reports.problems import Problem, critical_first, find_problems
from screener.reports.rendering import render
from screener.reports.results import unchecked_notes
from screener.reports.tables import Column, Table

# A live page is asked for again and again, of a store that the daemon needs. So it shows less, and
# with several runs it leaves their detail to links.
_LIVE = Limits(ranked=300, problems=50, rows=300, rows_of_each=0, compared=250)
_CURVES_IN_BRIEF, _MOST_METRICS = 4, 4


class RunCard(NamedTuple):
    """What ``templates/runs.html`` shows of one run."""

    run: Run
    latest: str
    """Whether its latest checkpoint works, and what was tested."""
    recommendation: Recommendation | None
    exam: exam.ExamView | None
    curves: list[charts.Chart]
    layers: list[charts.LayerChart]
    checkpoints: Table | None
    """None where the page leaves the detail to a link."""


def render_leaderboard(board: Leaderboard) -> str:
    results = results_of(board.standings)
    flagged = [
        Problem.of_result(result, board.resume_points.get(result.checkpoint))
        for result in results
        if result.verdict is not Verdict.OK
    ]
    advice = {each.run: each for each in board.recommendations if each is not board.advice}
    is_cut = len(board.runs) == MAX_CHARTED_RUNS
    return render(
        "leaderboard.html",
        answer=leaderboard.answer_of(board),
        counts=_count([shown_verdict(result) for result in results]),
        problems=critical_first(flagged),
        agreement=leaderboard.agreement_tables(board),
        agreement_in_words=leaderboard.agreement_in_words,
        runs=[_card(each, advice.get(each.run.run), results) for each in board.runs],
        omitted=[f"At most {MAX_CHARTED_RUNS} runs are charted."] if is_cut else [],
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
    unwatched_and_gone = set(_gone_from_disk(stored.latest))
    with database.reading() as connection:  # The daemon gets a turn in between.
        sources = watched.statuses(connection)
        deleted = {*run_states.deleted(connection), *unwatched_and_gone}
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
        db=f" --db {shlex.quote(str(database.path))}" if database.path else "",
        **_board_view(stored_board(stored.latest, domains, domain), bases, gone),
    )


def _gone_from_disk(latest: Sequence[Result]) -> Iterator[OwnedRun]:
    """The daemon records which of its runs were deleted. Nobody does so for a command's."""
    for result in latest:
        at, owner = result.measurement.location, result.owner or ""
        if not is_watch(owner) and is_deleted(at) and not Path(at.run_key).exists():
            yield OwnedRun(owner, at.run_key)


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
    return [(state, counts[state]) for state in (*WORST_FIRST, "deleted") if counts[state]]


def _card(
    charted: RunHistory, recommendation: Recommendation | None, known: Sequence[Result]
) -> RunCard:
    run, history, listed = charted
    most = None if listed else _CURVES_IN_BRIEF
    curves = charts.trends(history, run.first_bad and run.last_good, most=most)
    latest = next((result for result in known if result.id == run.latest_id), None)
    return RunCard(
        run,
        f"{verdict_in_words(latest)} {what_was_tested(latest)}" if latest else "",
        recommendation,
        exam.ExamView.of(latest) if latest and latest.exam.scores else None,
        curves,
        charts.layer_charts(history),
        _checkpoints(charted, [chart.metric for chart in curves]) if listed else None,
    )


def _checkpoints(charted: RunHistory, metrics: Sequence[str]) -> Table:
    _, history, listed = charted
    changed = [metric for metric in metrics if not charts.is_flat(history, metric)]
    shown = (changed or metrics)[: _MOST_METRICS + 1]
    rows = [
        {
            "checkpoint": name or "final",
            "checkpoint.order": place,
            "remark": "abandoned" if history.saves[place].abandoned_at else None,
            "verdict": history.saves[place].verdict,
            "finding": finding and finding.headline,
            **{metric: history.value(metric, place) for metric in shown},
        }
        for place, (name, finding) in reversed(listed.items())
    ]
    columns = [Column("checkpoint"), Column("verdict"), *map(metric_column, shown)]
    return Table([*columns, Column("finding")], rows).filled()


def _board_view(
    board: Leaderboard, bases: Collection[int] = (), deleted: Collection[int] = ()
) -> dict[str, Any]:
    def remark(standing: Standing) -> str:
        findings = (f for f in standing.result.findings if f.severity is not Severity.NOTICE)
        headlines = {finding.message: f"{finding.headline}." for finding in findings}
        why = next(iter(headlines.values()), None)
        if reason := standing.unranked:  # Where that is a finding, its card has the rest.
            why = f"Not ranked. {headlines.get(reason) or reason[0].upper() + reason[1:]}"
        states = ("A base.", bases), ("Deleted.", deleted)
        facts = [words for words, ids in states if standing.result.id in ids]
        return " ".join(filter(None, (*facts, standing.flagged_by_others or why)))

    lists = []
    for standings in board.lists:
        columns, rows = leaderboard.list_table(standings, _MOST_METRICS)
        rows = [{**row, "remark": remark(s)} for row, s in zip(rows, standings, strict=True)]
        lists.append((leaderboard.list_title(standings), Table(columns, rows)))
    results = results_of(board.standings)
    leaders = exam.of_leaders(results)
    examined = (result for result in results if result.exam.scores)
    return {
        "board": board,
        "lists": lists,
        "leaders": leaders,
        "only_exam": exam.ExamView.of(next(examined)) if len(leaders[0]) == 1 else None,
        "grid_key": exam.GRID_KEY,
        "histograms": [r for r in results if any(r.measurement.description.cosine_histogram)],
        "widths": charts.epsilon_against_width(results),
        "unchecked": unchecked_notes(results, rules=False),
    }
