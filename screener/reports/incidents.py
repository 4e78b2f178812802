"""Prints incidents: a list, with why any messages are held up, or one of them whole."""

import math
from collections.abc import Sequence
from typing import Any

from screener.alerts.receivers.webhook import incident_json
from screener.core.text import printable
from screener.db.outbox import Backlog
from screener.reports.charts import Chart
from screener.reports.diff import print_caveats, print_changes
from screener.reports.dossier import Dossier
from screener.reports.formats import Format
from screener.reports.tables import Column, Row, print_json, print_note, print_rows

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
    Column("base", number="#.4g"),
    Column("good", "last good", "#.4g"),
    Column("bad", "bad", "#.4g"),
    Column("better"),
]
_POINT_KEYS = ("metric", "checkpoint", "position", "value", "verdict", "abandoned")
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS, _MOST_CURVES, _EXCERPT = 20, 8, 150


def print_incidents(rows: Sequence[Row], backlog: Sequence[Backlog], output: Format) -> None:
    if output is not Format.TABLE:
        print_rows(rows, _FULL, output)
    elif rows:
        print_rows([_in_brief(row) for row in rows], _BRIEF, output)
        for row in rows:
            if row["state"] == "open":
                _print_details(row)
        print_note("`screener alerts ID` shows one whole.", output, style="dim", gap=True)
    if not rows:
        print_note("No incidents.", output)
    for entry in backlog:
        where = entry.destination or "`screener watch`"
        note = f"Messages waiting for {where}: {entry.waiting:,}. {entry.error or ''}"
        print_note(note.strip(), output, style="warning")


def print_dossier(dossier: Dossier, output: Format) -> None:
    """CSV gets the points of its curves."""
    if output is Format.JSON:
        print_json(_dossier_json(dossier))
    elif output is Format.CSV:
        print_rows(_points(dossier), [*map(Column, _POINT_KEYS)], output)
    else:
        _print_story(dossier, output)
        _print_evidence(dossier, output)
        for index, (purpose, line) in enumerate(dossier.commands):
            print_note(f"{purpose}:", output, gap=not index)
            # Never wrapped or escaped, so that it can be pasted.
            print(f"{'' if output is Format.TABLE else chr(10)}    {printable(line)}")


def _in_brief(row: Row) -> Row:
    state = "accepted" if row["accepted"] and row["state"] != "open" else row["state"]
    return {**row, "opened": row["opened_at"][:10], "state": state}


def _print_details(row: Row) -> None:
    print()
    print_note(f"{row['id']}. {row['checkpoint'] or row['subject']}", Format.TABLE, style="bold")
    lines = [f"{finding['rule']}: {finding['message']}" for finding in row["findings"]]
    if row["last_good"]:
        gone = "" if row["go_back_to"] == row["last_good"] else " (gone)"
        lines.append(f"Last good checkpoint: {row['last_good']}{gone}")
    if row["silenced_until"]:
        lines.append(f"Silenced until {row['silenced_until']}")
    for line in lines:
        print_note(line, Format.TABLE, indent=2)


def _print_story(dossier: Dossier, output: Format) -> None:
    trouble, incident = dossier.trouble, dossier.trouble.incident
    title = f"{incident.severity.capitalize()}: {trouble.headline} ({trouble.where})"
    print_note(title, output, style=incident.severity.replace("notice", "bold"))
    state = f"Incident {incident.id}, {dossier.state}. Opened {trouble.since:%Y-%m-%d %H:%M} UTC."
    if trouble.silenced_until:
        state += f" Silenced until {trouble.silenced_until:%Y-%m-%d %H:%M} UTC."
    print_note(state, output, style="dim")
    for sections in (trouble.guidance, trouble.evidence):
        for index, section in enumerate(sections):
            label = f"{section.label}: " if trouble.guidance else ""
            print_note(label + "; ".join(section.lines), output, gap=not index)


def _print_evidence(dossier: Dossier, output: Format) -> None:
    if dossier.curves:
        print(end="\n" if output is Format.TABLE else "")
        rows = [_curve(dossier, chart) for chart in dossier.curves[:_MOST_CURVES]]
        print_rows(rows, [c for c in _CURVES if any(r[c.key] is not None for r in rows)], output)
    for checkpoint, answers in dossier.answers:
        print_note(f"How {checkpoint} answers", output, style="bold", gap=True)
        for line in answers.splitlines():
            print_note(line, output, indent=2)
    if diff := dossier.diff:
        title = f"What changed from {diff.a.checkpoint} (A) to {diff.b.checkpoint} (B)"
        print_note(title, output, style="bold", gap=True)
        print_changes(diff, output)
        print_caveats(diff, None, output)
    elif dossier.no_diff:
        print_note(dossier.no_diff, output, gap=True)
    if dossier.compared:
        title = f"{dossier.worsened} of {dossier.compared} passages got worse"
        print_note(title, output, style="bold", gap=True)
    for change, text in dossier.passages:
        loss = f"{change.domain}, {change.a:.2f} to {change.b:.2f} bits per byte"
        print_note(f"{loss}: {_excerpt(text)}", output, indent=2)


def _excerpt(text: str) -> str:
    """Both ends, since a conversation's answer comes last."""
    line, half = " ".join(text.split()), _EXCERPT // 2
    return line if len(line) <= _EXCERPT else f"{line[:half]} … {line[-half:]}"


def _curve(dossier: Dossier, chart: Chart) -> Row:
    line = [point for point in chart.points if not point.abandoned_at] or chart.points
    size = math.ceil(len(line) / _MOST_BARS)
    values = [point.y for point in line[::-size][::-1]]
    bars = (_BARS[min(int(chart.y.share(y) * len(_BARS)), len(_BARS) - 1)] for y in values)
    report, at = dossier.trouble.incident.report, {p.label: p.y for p in chart.points}
    return {
        "curve": chart.title,
        "trend": "".join(bars),
        "base": next((mark.at for mark in chart.y_marks), None),
        "good": at.get(report.last_good or ""),
        "bad": at.get(report.checkpoint or ""),
        "better": chart.better,
    }


def _points(dossier: Dossier) -> list[Row]:
    return [
        dict(
            zip(
                _POINT_KEYS,
                (c.metric, p.label, p.x, p.y, p.kind, bool(p.abandoned_at)),
                strict=True,
            )
        )
        for c in dossier.curves
        for p in c.points
    ]


def _dossier_json(dossier: Dossier) -> dict[str, Any]:
    diff = dossier.diff
    return incident_json(dossier.trouble.incident) | {
        "curves": _points(dossier),
        "diff": diff and {"a": diff.a.checkpoint, "b": diff.b.checkpoint, **diff.to_json()},
        "passages": [change._asdict() | {"text": text} for change, text in dossier.passages],
        "answers": dict(dossier.answers),
        "commands": [command._asdict() for command in dossier.commands],
    }
