"""Prints the list of incidents, or one incident in detail."""

import math
from collections.abc import Sequence

from screener.alerts.receivers.webhook import incident_json
from screener.alerts.wording import stopped_too_soon
from screener.core.choices import Format
from screener.core.text import printable
from screener.db.alerts.outbox import Backlog
from screener.reports.charts import Chart
from screener.reports.columns import is_share
from screener.reports.diff import answer_of, caveats, print_changes
from screener.reports.incident_detail import IncidentDetail
from screener.reports.tables import (
    Column,
    Row,
    Table,
    print_json,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

_NONE = "No incidents. Only `watch` opens them, and `screener history` shows every verdict."
_ID = Column("id", number="d")
_BRIEF = [_ID, *map(Column, ("opened", "state", "severity", "subject", "delivery"))]
_FULL = [
    _ID,
    *map(Column, ("opened_at", "resolved_at", "state", "severity", "subject", "rules")),
    *map(Column, ("checkpoint", "last_good", "message", "delivery")),
]
_CURVES = [
    Column("curve"),
    Column("trend", "oldest to newest"),
    Column("base", number=""),
    Column("good", "last good", ""),
    Column("bad", "bad save", ""),
    Column("better", "better is"),
]
_POINT_KEYS = ("metric", "checkpoint", "position", "value", "verdict", "abandoned")
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS, _MOST_CURVES, _EXCERPT = 20, 8, 150


def print_incidents(rows: Sequence[Row], backlog: Sequence[Backlog], output: Format) -> None:
    if output is not Format.TABLE:
        print_rows(rows, _FULL, output)
    elif rows:
        count = sum(row["state"] == "open" for row in rows)
        lead = (
            f"{count:,} incidents are" if count > 1 else f"{'One' if count else 'No'} incident is"
        )
        print_note(f"{lead} open.", output, style="bold")
        print_rows([_in_brief(row) for row in rows], _BRIEF, output, gap=True)
        for row in rows:
            if row["state"] == "open":
                _print_open(row)
        print_note("`screener alerts ID` shows the details of one.", output, style="dim", gap=True)
    if not rows:
        print_note(_NONE, output)
    for entry in backlog:
        where = entry.destination or "`screener watch`"
        note = f"Messages waiting for {where}: {entry.waiting:,}. {entry.error or ''}"
        print_note(note.strip(), output, style="warning")


def print_incident_detail(detail: IncidentDetail, output: Format) -> None:
    """Print one incident. As CSV, that is the points of its curves."""
    if output is Format.JSON:
        diff = detail.diff
        evidence = {
            "curves": _points(detail),
            "diff": diff and {"a": diff.a.checkpoint, "b": diff.b.checkpoint, **diff.to_json()},
            "passages": [change._asdict() | {"text": text} for change, text in detail.passages],
            "answers": dict(detail.answers),
            "commands": [{"purpose": why, "line": line} for why, line in detail.commands],
        }
        print_json(incident_json(detail.problem.incident) | evidence)
    elif output is Format.CSV:
        print_rows(_points(detail), [*map(Column, _POINT_KEYS)], output)
    else:
        _print_summary(detail, output)
        _print_evidence(detail, output)
        for index, (purpose, line) in enumerate(detail.commands):
            print_note(f"{purpose}:", output, gap=not index)
            # The command is never wrapped or escaped, so that it can be pasted.
            print(f"{'' if output is Format.TABLE else chr(10)}    {printable(line)}")


def _in_brief(row: Row) -> Row:
    state = row["state"]
    if row["accepted"]:
        state = "open, accepted" if state == "open" else "accepted"
    state = "ended" if row["deleted"] or row["unwatched"] else state
    return {**row, "opened": row["opened_at"][:10], "state": state}


def _print_open(row: Row) -> None:
    lines = [f"{finding['rule']}: {finding['message']}" for finding in row["findings"]]
    is_harmed = not stopped_too_soon(finding["rule"] for finding in row["findings"])
    if is_harmed and row["unscreened"]:
        lines.append("Go back to: not known yet")
    elif is_harmed and row["last_good"]:
        gone = "" if row["go_back_to"] == row["last_good"] else " (gone)"
        lines.append(f"Last good checkpoint: {row['last_good']}{gone}")
        if gone:
            base = f"{row['base']} (the base)" if row["base"] else "nothing"
            lines.append(f"Go back to: {row['go_back_to'] or base}")
    if row["silenced_until"]:
        lines.append(f"Silenced until {row['silenced_until']}")
    print_section(f"{row['id']}. {row['checkpoint'] or row['subject']}", lines, Format.TABLE)


def _print_summary(detail: IncidentDetail, output: Format) -> None:
    problem, incident = detail.problem, detail.problem.incident
    title = f"{incident.severity.capitalize()}: {problem.headline} ({problem.where})"
    print_note(title, output, style=incident.severity.replace("notice", "bold"))
    state = f"Incident {incident.id}, {detail.state}. Opened {problem.since:%Y-%m-%d %H:%M} UTC."
    if incident.is_open and incident.report.accepted:
        state += " It was accepted, and ends when the daemon finds nothing else wrong."
    if problem.silenced_until:
        state += f" Silenced until {problem.silenced_until:%Y-%m-%d %H:%M} UTC."
    print_note(state, output, style="dim")
    for sections in (problem.guidance, problem.evidence):
        label = "{}: " if problem.guidance else ""
        print_notes((label.format(each.label) + "; ".join(each.lines) for each in sections), output)


def _print_evidence(detail: IncidentDetail, output: Format) -> None:
    if curves := detail.curves[:_MOST_CURVES]:
        rows = [_curve(detail, chart) for chart in curves]
        print_rows(rows, Table(_CURVES, rows).filled().columns, output, gap=True)
        print_notes((f"{chart.title}: {chart.meaning}." for chart in curves), output, style="dim")
    for checkpoint, answers in detail.unpaired_answers:
        print_section(f"How {checkpoint} answers", answers.splitlines(), output)
    if diff := detail.diff:
        title = f"What changed from {diff.a.checkpoint} (A) to {diff.b.checkpoint} (B)"
        print_section(title, [answer_of(diff)], output)
        print_changes(diff, output)
        print_notes(caveats(diff, None), output, style="dim")
    elif detail.why_no_diff:
        print_note(detail.why_no_diff, output, gap=True)
    if detail.compared:
        lines = (
            f"{change.domain}, {change.a:.2f} to {change.b:.2f} bits per byte: {_excerpt(text)}"
            for change, text in detail.passages
        )
        print_section(f"{detail.worsened} of {detail.compared} passages got worse", lines, output)


def _excerpt(text: str) -> str:
    """Keep both ends of a long passage, because a conversation's answer comes last."""
    line, half = " ".join(text.split()), _EXCERPT // 2
    return line if len(line) <= _EXCERPT else f"{line[:half]} … {line[-half:]}"


def _curve(detail: IncidentDetail, chart: Chart) -> Row:
    line = [point for point in chart.points if not point.abandoned_at] or chart.points
    size = math.ceil(len(line) / _MOST_BARS)
    values = [point.y for point in line[::-size][::-1]]
    bars = (_BARS[min(int(y), len(_BARS) - 1)] for y in chart.y.place(values, 0, len(_BARS), 6))
    report, at = detail.problem.incident.report, {p.label: p.y for p in chart.points}
    shown = {
        "base": next((mark.at for mark in chart.y_marks), None),
        "good": at.get(report.last_good or ""),
        "bad": at.get(report.checkpoint or ""),
    }
    number = ".0%" if is_share(chart.metric) else "#.4g"
    cells = {key: format(value, number) for key, value in shown.items() if value is not None}
    return {"curve": chart.title, "trend": "".join(bars), **cells, "better": chart.better}


def _points(detail: IncidentDetail) -> list[Row]:
    points = (
        (chart.metric, point.label, point.x, point.y, point.kind, bool(point.abandoned_at))
        for chart in detail.curves
        for point in chart.points
    )
    return [dict(zip(_POINT_KEYS, point, strict=True)) for point in points]
