"""Shows a diff, in the terminal or as a page."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from screener.core.choices import Format
from screener.core.text import name_some
from screener.diffing.changes import Diff
from screener.diffing.tune import Tune
from screener.judge.changes.scripts import drifted_rows
from screener.reports.exam import ExamView, print_exam
from screener.reports.line import line_in_words
from screener.reports.rendering import render
from screener.reports.results import print_findings
from screener.reports.tables import (
    Column,
    Row,
    print_json,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

_IN_LAYER = re.compile(r"(?:(.*?)\.)?(\d{1,4})\.(.+)")
_DETAIL = re.compile(r"\.\d+(?=\.)|\.(weight|bias)$")  # An expert's number, or the parameter.
_LEVELS = (1e-300, 0.001, 0.01, 0.1, 0.5)
_LEGEND = {
    "·": "equal",
    "▁": "under 0.1%",
    "▂": "under 1%",
    "▄": "under 10%",
    "▆": "under 50%",
    "█": "more",
    "?": "not compared",
}
_LAYERS_ACROSS = 40
_SETTINGS = [Column("key", "setting"), Column("a", "A"), Column("b", "B")]
_LOSSES = [
    Column("domain", "bits/byte"),
    Column("a", "A", ".3f"),
    Column("b", "B", ".3f"),
    Column("relative", "change", "+.2%"),
    Column("stderr", "±", ".2%"),
]

Change = float | None
HeatMap = dict[str, dict[int, Change]]
"""Maps a kind of tensor and a layer to the largest change there."""


def print_diff(diff: Diff, objections: Sequence[str] | None, output: Format) -> None:
    """``objections`` is None unless the user asked for the gate."""
    if output is Format.JSON:
        print_json(diff.to_json())
    elif output is Format.CSV:
        print_rows(diff.to_json()["tensors"], [Column("name"), Column("relative_change")], output)
    else:
        print_note(f"A: {diff.a.checkpoint}", output, style="bold")
        print_note(f"B: {diff.b.checkpoint}", output, style="bold")
        print_changes(diff, output)
        print_findings(diff.b, output, spaced=True)
    print_notes(caveats(diff, objections), output, style="dim")
    if objections is not None:
        style = "critical" if objections else "ok"
        print_section(_verdict(objections), objections, output, style=style)


def render_diff(diff: Diff, objections: Sequence[str] | None) -> str:
    changes, verdict = diff_view(diff, objections), _verdict(objections or ())
    return render("diff.html", diff=diff, objections=objections, verdict=verdict, changes=changes)


def diff_view(diff: Diff, objections: Sequence[str] | None = None) -> dict[str, Any]:
    """The values that ``templates/changes.html`` shows."""
    return {
        "exam": _exam(diff),
        "summary": _summary(diff),
        "tables": _tables(diff),
        "maps": _heat_maps(diff),
        "legend": _LEGEND.values(),
        "level": _level,
        "percent": _percent,
        "largest": _largest,
        "notes": caveats(diff, objections),
    }


def print_changes(diff: Diff, output: Format) -> None:
    view = _exam(diff)
    for line in (*view.changes, *_summary(diff)):
        print_note(line, output)
    print_exam(view, "The exam", output)
    tables = _tables(diff)
    for stack, kinds in _heat_maps(diff).items():
        count = max(max(layers) for layers in kinds.values()) + 1
        for first in range(0, count, _LAYERS_ACROSS):
            tables.append(_strips(stack, kinds, range(first, min(first + _LAYERS_ACROSS, count))))
    for columns, rows in tables:
        print_rows(rows, columns, output, gap=True)
    if diff.tensors:
        print_note("  ".join(map(" ".join, _LEGEND.items())), output, style="dim", gap=True)


def _exam(diff: Diff) -> ExamView:
    card = diff.exam
    return ExamView(replace(card, baseline=card.baseline and "A"), "A", "B")


def _summary(diff: Diff) -> list[str]:
    lines = [] if diff.settings else ["The settings that both give are the same."]
    if changes := [t.relative_change for t in diff.tensors if t.relative_change is not None]:
        top = diff.tensors[0]
        most = f", {top.name} most: by {_percent(changes[0])}" if changes[0] else ""
        lines.append(f"{sum(map(bool, changes)):,} of {len(changes):,} tensors differ{most}.")
    if drift := drifted_rows(diff.b.measurement, diff.a.measurement):
        rows, usual = drift["script_drift"], drift["usual_drift"].value
        stands_out = rows.value > max(_LEVELS[2], 2 * usual)
        lines += [f"In the output head, {rows.evidence}."] if stands_out else []
    if departure := diff.departure:
        lines.append(
            f"B's states first depart from A's in layer {departure.layer}, by about "
            f"{departure.distance:.0%}. "
            f"They leave the last layer {departure.final_distance:.0%} apart."
        )
    lines += [*tune_in_words(diff), *line_in_words(diff.b)]
    if diff.kl is not None:
        lines.append(f"KL is {diff.kl:.2g} nats, and top-1 agreement {diff.top1_agreement:.1%}.")
    return lines


def tune_in_words(diff: Diff) -> list[str]:
    if not isinstance(tune := diff.tune, Tune):
        return []
    by_distance = sorted(tune.by_kind.items(), key=lambda each: -abs(each[1].value - 1))
    kinds = name_some((f"{kind} {share.words}" for kind, share in by_distance), 8)
    return [f"It has {tune.whole.words} of the change from {tune.base}. By kind: {kinds}."]


def _tables(diff: Diff) -> list[tuple[list[Column], list[Row]]]:
    as_json = partial(json.dumps, ensure_ascii=False)
    settings: list[Row] = [
        {"key": s.key, "a": as_json(s.a), "b": as_json(s.b)} for s in diff.settings
    ]
    losses: list[Row] = []
    for domain, change in diff.loss_change.items():
        a, b = (each.metrics[f"bits_per_byte_{domain}"] for each in (diff.a, diff.b))
        relative, stderr = (x / a if a else None for x in astuple(change))
        losses.append({"domain": domain, "a": a, "b": b, "relative": relative, "stderr": stderr})
    return [table for table in ((_SETTINGS, settings), (_LOSSES, losses)) if table[1]]


def _heat_maps(diff: Diff) -> dict[str, HeatMap]:
    """A map for each stack of layers. The tensors outside any stack are under the key ""."""
    maps: defaultdict[str, HeatMap] = defaultdict(lambda: defaultdict(dict))
    for tensor in sorted(diff.tensors, key=lambda tensor: tensor.name):
        stack, layer, kind = "", 0, tensor.name
        if found := _IN_LAYER.fullmatch(tensor.name):
            stack, layer, kind = found[1] or "layers", int(found[2]), found[3]
        cells = maps[stack][_DETAIL.sub("", kind)]
        cells[layer] = _largest([tensor.relative_change, cells.get(layer, 0)])
    return dict(sorted(maps.items(), reverse=True))


def _strips(stack: str, kinds: HeatMap, layers: range) -> tuple[list[Column], list[Row]]:
    marks, wide = list(_LEGEND), 2 if stack and len(layers) <= _LAYERS_ACROSS // 2 else 1
    ruler = "".join(f"{layer:<{5 * wide}}" for layer in layers[::5]).rstrip() if stack else ""
    rows: list[Row] = [
        {
            "kind": kind,
            "strip": "".join(
                (marks[_level(cells[n])] if n in cells else " ") * wide for n in layers
            ),
            "most": _percent(_largest([cells.get(layer, 0) for layer in layers])),
        }
        for kind, cells in kinds.items()
    ]
    heading = stack or "other tensors"
    return [Column("kind", heading), Column("strip", ruler), Column("most", "at most", "")], rows


def _largest(changes: Sequence[Change]) -> Change:
    return None if None in changes else max(filter(None, changes), default=0)


def _level(change: Change) -> int:
    """The index of the change's entry in the legend."""
    return len(_LEGEND) - 1 if change is None else bisect_right(_LEVELS, change)


def _percent(change: Change) -> str:
    return "?" if change is None else f"{float(f'{100 * change:.3g}'):g}%"


def caveats(diff: Diff, objections: Sequence[str] | None) -> list[str]:
    notes = list(diff.notes)
    if isinstance(diff.tune, str) and objections is not None:
        notes.append(f"Whether it holds the tune went unchecked: {diff.tune}.")
    if flagged := [each.rule for each in diff.a.findings if each.severity != "notice"]:
        notes.append(f"{diff.a.checkpoint} has findings of its own: {', '.join(flagged)}.")
    if objections is None:  # Otherwise the gate's objections include these.
        notes += [f"{what} could not be compared: {why}" for what, why in diff.unchecked.items()]
    return notes


def _verdict(objections: Sequence[str]) -> str:
    return "Not the same" if objections else "The two behave alike"
