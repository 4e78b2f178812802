"""Lays a leaderboard out for the terminal and the page, and prints it."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from screener.core.choices import Format
from screener.core.text import name_some
from screener.core.verdicts import Verdict
from screener.judge.pairing import STANDARD_ERRORS
from screener.measure.metrics import catalog
from screener.ranking.leaderboard import PAST_BUDGET, Agreement, Leaderboard, Standing, results_of
from screener.ranking.metrics import GAP, LOSS
from screener.ranking.recommendation import Recommendation
from screener.reports import columns
from screener.reports.exam import print_side_by_side
from screener.reports.results import csv_columns, flat_row, unchecked_notes
from screener.reports.tables import (
    MARKS,
    Column,
    Table,
    print_json,
    print_key,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

_CSV_KEYS = (
    "rank",
    "tied",
    "unranked",
    "tokenizer_family",
    "change_from_base",
    "score",
    "ranked_by",
    "value",
    "stderr",
    "probed",
    "best_of_run",
)
_AGREEMENT_COLUMNS = (
    Column("metric"),
    Column("n", "models", "d"),
    Column(
        "rho",
        "ρ",
        "+.2f",
        "how well the metric's order agrees with the scores', from −1 to 1. At 0 it says nothing.",
    ),
    Column("interval", "95% interval", ""),
    Column("expected", meaning="the sign that ρ has if the metric works."),
    Column("result", meaning="noise means that the interval includes 0, so nothing is shown."),
)
_PLACE = Column(
    "place", "#", "", "the rank. In a tie, such as =2, each is within the noise of the first."
)
_ERROR = Column(
    "margin",
    "±",
    ".3f",
    "the 95% interval. For a loss, it is the interval of the difference from the top row.",
)
_CHANGE = Column("change_from_base", "vs base", "+.3f", "the change from its own base.")
_SCORE = Column("score", number=".3f", meaning="the score that the order is tested against.")
_NAME_THE_TASK = (
    "These runs were not trained on such text, so each run's best step, below, is chosen by "
    "another measure. To compare the runs at your task, pass held-out data with --reference-text."
)
_AGREES = "✓ agrees"
_MOST_HYPERPARAMETERS, _MOST_IN_A_TERMINAL = 4, 2


def answer_of(board: Leaderboard) -> list[str]:
    """What to ship or, where the metric cannot tell, what leads. The headline comes first."""
    if board.advice:
        runs = (each for each in board.recommendations if each is not board.advice)
        is_off_task = any(each.in_place_of for each in runs)
        return [*board.advice.sentences, *([_NAME_THE_TASK] if is_off_task else [])]
    if not (leader := next((standing for standing in board.standings if standing.rank), None)):
        return ["Nothing could be ranked."]
    leads = f"{leader.result.checkpoint} leads by {catalog.title(leader.metric)}"
    if len(board.lists[0]) == 1:
        return [f"{leads}, with nothing to compare it with."]
    return [f"{leads}. That does not say which to ship: for that, rank by loss at depth probe."]


def print_leaderboard(board: Leaderboard, output: Format) -> None:
    headline, *details = answer_of(board)
    print_section(headline, details, output, gap=False)
    if output in (Format.JSON, Format.CSV):
        _print_for_programs(board, output)
    else:
        _print_tables(board, output)

    unranked = {
        standing.result.checkpoint: standing.unranked
        for standing in board.standings
        if standing.unranked and standing.unranked not in (PAST_BUDGET, standing.flagged_by_others)
    }
    warned = {
        standing.result.checkpoint: standing.result.findings[0].message
        for standing in board.standings
        if standing.rank and standing.result.verdict is Verdict.WARNING
    }
    others = {s.result.checkpoint: why for s in board.standings if (why := s.flagged_by_others)}
    for title, reasons in (
        ("Warnings", warned),
        ("Flagged by others", others),
        ("Not ranked", unranked),
        ("Skipped", board.skipped),
    ):
        if reasons:
            lines = (why if name in why else f"{name}: {why}" for name, why in reasons.items())
            print_section(title, lines, output)
    _print_agreement(board, output)
    for recommendation in board.recommendations:
        if recommendation is not board.advice:
            print_recommendation(recommendation, output, gap=True)
    if output not in (Format.JSON, Format.CSV):
        print_side_by_side(results_of(filter(_is_listed, board.standings)), output)
    print_notes(board.notes, output)
    ranked = results_of(standing for standing in board.standings if standing.rank)
    print_notes(unchecked_notes(ranked, rules=False), output, style="dim")


def print_recommendation(recommendation: Recommendation, output: Format, *, gap: bool) -> None:
    headline, *details = recommendation.sentences
    print_section(headline, details, output, gap=gap)


def _print_for_programs(board: Leaderboard, output: Format) -> None:
    best = {r.best.checkpoint: r.to_json() for r in board.recommendations if r.best}
    rows = [s.to_json() | {"best_of_run": best.get(s.result.checkpoint)} for s in board.standings]
    if output is Format.JSON:
        print_json(rows)
        return
    results = [standing.result for standing in board.standings]
    rows = [
        flat_row(result) | row | {"best_of_run": row["best_of_run"] is not None}
        for result, row in zip(results, rows, strict=True)
    ]
    print_rows(rows, [*map(Column, _CSV_KEYS), *csv_columns(results)], output)


def _is_listed(standing: Standing) -> bool:
    return standing.result.verdict is not Verdict.UNREADABLE and standing.unranked != PAST_BUDGET


def _print_tables(board: Leaderboard, output: Format) -> None:
    lists = [list(filter(_is_listed, standings)) for standings in board.lists]
    lists.append([standing for standing in board.standings if standing.unranked == PAST_BUDGET])
    tables = []
    for standings in filter(None, lists):
        owners = {standing.result.checkpoint.rpartition("/")[0] for standing in standings}
        prefix = owners.pop() if len(owners) == 1 else ""
        tables.append(table := list_table(standings, _MOST_IN_A_TERMINAL))
        rows = [
            {**row, "checkpoint": row["checkpoint"].removeprefix(prefix and f"{prefix}/")}
            for row in table.rows
        ]
        what = list_title(standings)
        title = f"In {prefix}, {what[0].lower()}{what[1:]}" if prefix else what
        print_rows(rows, table.columns, output, title=title, gap=True)
    print_key(tables, output)


def list_title(standings: Sequence[Standing]) -> str:
    first = standings[0]
    family = f", tokenizer family {first.group[:8]}" if first.group else ""
    if first.unranked == PAST_BUDGET:
        return f"Not probed, so not ranked{family}"
    return f"By {catalog.title(first.metric)}{family}"


def list_table(standings: Sequence[Standing], most_metrics: int) -> Table:
    """In a sweep, the hyperparameters that differ take the place of further metrics."""
    results, metric = [standing.result for standing in standings], standings[0].metric
    domain = metric.removeprefix(LOSS).removeprefix(GAP)
    swept = columns.hyperparameter_columns(results, _MOST_HYPERPARAMETERS)
    room = max(most_metrics - 2 * len(swept), 0)  # Their headings are about twice as wide.
    metrics = columns.metric_columns(results, domain, room, metric)
    is_mixed = len({standing.probed for standing in standings if standing.rank}) > 1
    shown = [
        *(_PLACE, Column("checkpoint"), Column("verdict")),
        *(columns.metric_column(metric, "value"), _ERROR, _CHANGE, *swept, *metrics, _SCORE),
        *([Column("probed")] if is_mixed else []),
    ]
    return Table(shown, [_row(n, each, metrics) for n, each in enumerate(standings)]).filled()


def _row(place: int, standing: Standing, metrics: Sequence[Column]) -> dict[str, Any]:
    return {
        **columns.result_row(standing.result, metrics),
        **columns.hyperparameter_cells(standing.result),
        "place": standing.rank and f"{'=' if standing.tied else ''}{standing.rank}",
        "place.order": place,
        "value": standing.value,
        "margin": STANDARD_ERRORS * standing.stderr if standing.stderr else None,
        "change_from_base": standing.change_from_base,
        "change_from_base.mark": MARKS.get(standing.outcome or ""),
        "score": standing.score,
        "probed": "yes" if standing.probed else "no",
    }


def agreement_tables(board: Leaderboard) -> dict[str, Table]:
    """By title."""
    tables = {}
    for family, found in groupby(board.agreement, lambda agreement: agreement.family):
        where = f", tokenizer family {family[:8]}" if family else ""
        title = f"Spearman agreement with {board.scored_by}{where}"
        tables[title] = Table(_AGREEMENT_COLUMNS, [*map(_agreement_row, found)])
    return tables


def _agreement_row(agreement: Agreement) -> dict[str, Any]:
    """A loss agrees with a score by falling, so its expected sign is negative."""
    metric = catalog.lookup(agreement.metric)
    signs = {"higher": "positive", "lower": "negative"}
    expected = signs.get(metric.better or "") if metric else None
    found = "positive" if agreement.low > 0 else "negative" if agreement.high < 0 else "noise"
    if expected and found != "noise":
        found = _AGREES if found == expected else "✗ reversed"
    return asdict(agreement) | {
        "interval": f"{agreement.low:+.2f} to {agreement.high:+.2f}",
        "expected": expected,
        "result": found,
    }


def agreement_in_words(table: Table) -> str:
    if agreeing := [catalog.title(row["metric"]) for row in table.rows if row["result"] == _AGREES]:
        return f"The order agrees with that of {name_some(agreeing, 3)}."
    return "No metric here clearly agrees with that order."


def _print_agreement(board: Leaderboard, output: Format) -> None:
    if board.scored_by and not board.agreement:
        note = f"Too few comparable checkpoints have a score to test against {board.scored_by}."
        print_note(note, output, gap=True)
    for title, table in (tables := agreement_tables(board)).items():
        print_section(title, [agreement_in_words(table)], output)
        print_rows(table.rows, table.columns, output, aside=True)
    print_key([*tables.values()], output)
