"""Prints a leaderboard."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from screener.core.verdicts import Verdict
from screener.measure.metrics import catalog
from screener.measure.metrics.catalog import STDERR
from screener.ranking.ordering import gap_warnings
from screener.ranking.standings import CAVEAT, Agreement, Leaderboard, Standing
from screener.reports.formats import Format
from screener.reports.results import csv_columns, flat_row, print_unchecked
from screener.reports.tables import Column, print_json, print_note, print_rows

_CSV_KEYS = ("rank", "tied", "unranked", "tokenizer_family", "change_from_base", "score")
_AGREEMENT_COLUMNS = (
    Column("metric"),
    Column("n", number="d"),
    Column("rho", "ρ", "+.2f"),
    Column("interval", "95% interval", ""),
    Column("expected"),
)


def print_leaderboard(board: Leaderboard, output: Format) -> None:
    results = [standing.result for standing in board.standings]
    if output is Format.JSON:
        print_json([standing.to_json() for standing in board.standings])
    elif output is Format.CSV:
        rows = [flat_row(s.result) | s.to_json() for s in board.standings]
        print_rows(rows, [*map(Column, _CSV_KEYS), *csv_columns(results)], output)
    else:
        shown = [s for s in board.standings if s.result.verdict is not Verdict.UNREADABLE]
        for index, (_, group) in enumerate(groupby(shown, lambda standing: standing.group)):
            if index and output is Format.TABLE:
                print()
            _print_group(list(group), board.metric, output)

    unranked = {s.result.checkpoint: s.unranked for s in board.standings if s.unranked}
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
            print_note(title, output, style="bold", gap=True)
            for name, reason in reasons.items():
                print_note(reason if name in reason else f"{name}: {reason}", output, indent=2)
    _print_agreement(board, output)
    print_unchecked([s.result for s in board.standings if s.rank], output, rules=False)
    for note in gap_warnings(board):
        print_note(note, output, style="warning")
    print_note(CAVEAT, output, style="dim")


def _print_group(standings: Sequence[Standing], metric: str, output: Format) -> None:
    owners = {standing.result.checkpoint.rpartition("/")[0] for standing in standings}
    prefix = owners.pop() if len(owners) == 1 else ""
    rows = [_row(standing, prefix) for standing in standings]
    matrix = "input" if metric.startswith("input_") else "output"
    value = Column(metric, "gap" if metric.startswith("gap_") else "value", ".3f")
    optional = [
        Column(metric + STDERR, "±", ".3f"),
        Column("change_from_base", "Δ base", "+.3f"),
        Column(f"{matrix}_epsilon", "ε", ".3f"),
        Column(f"{matrix}_epsilon_class", "class"),
        Column(f"{matrix}_capacity_log10", "cap.", ".1f"),
        Column("score", number=".3f"),
    ]
    filled = [c for c in optional if c.key != metric and _has_values(c, rows)]
    columns = [Column("place", "#", ""), Column("checkpoint"), value, *filled, Column("verdict")]
    title = f"In {prefix}, by {metric}" if prefix else f"By {metric}"
    if family := standings[0].group:
        title += f", tokenizer family {family[:8]}"
    print_rows(rows, columns, output, title=title)


def _has_values(column: Column, rows: Sequence[dict[str, Any]]) -> bool:
    blanks = (None, 0) if column.key.endswith(STDERR) else (None,)
    return any(row.get(column.key) not in blanks for row in rows)


def _row(standing: Standing, prefix: str) -> dict[str, Any]:
    name = standing.result.checkpoint
    return (flat_row(standing.result) | standing.to_json()) | {
        "place": standing.rank and f"{'=' if standing.tied else ''}{standing.rank}",
        "checkpoint": name.removeprefix(f"{prefix}/") if prefix else name,
    }


def expected_sign(agreement: Agreement) -> str:
    """The sign that ρ has if the metric works: a loss agrees with a score by falling."""
    metric = catalog.lookup(agreement.metric)
    if metric is None or metric.better is None:
        return "–"
    return "positive" if metric.better == "higher" else "negative"


def _print_agreement(board: Leaderboard, output: Format) -> None:
    if board.scored_by and not board.agreement:
        note = (
            f"No tokenizer family has enough scored checkpoints to test against {board.scored_by}."
        )
        print_note(note, output, gap=True)
    for family, found in groupby(board.agreement, lambda agreement: agreement.family):
        where = f", tokenizer family {family[:8]}" if family else ""
        print_note(
            f"Spearman agreement with {board.scored_by}{where}", output, style="bold", gap=True
        )
        rows = [
            asdict(a) | {"interval": f"{a.low:+.2f} to {a.high:+.2f}", "expected": expected_sign(a)}
            for a in found
        ]
        print_rows(rows, _AGREEMENT_COLUMNS, output, aside=True)
