"""Shows a diff, in the terminal or as a page."""

import difflib
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import islice
from typing import Any

from screener.alerts.wording import advice_for
from screener.core.choices import Format
from screener.core.text import listed, name_some
from screener.core.verdicts import Severity, Verdict
from screener.diffing.changes import MAX_KL, Diff
from screener.diffing.tune import Tune
from screener.judge.changes.scripts import drifted_rows
from screener.judge.changes.settings import spell_change
from screener.judge.scorecard import Score, loss_score
from screener.ranking.metrics import LOSS
from screener.reports.exam import OUTCOMES, ExamView, print_exam
from screener.reports.line import line_in_words
from screener.reports.rendering import render
from screener.reports.results import print_findings
from screener.reports.tables import (
    Column,
    Row,
    Table,
    print_json,
    print_key,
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
_MOST_SUBJECTS, _MOST_TEMPLATE_LINES = 5, 40
_LOSSES = [
    Column("domain", "loss on", meaning="how badly each predicts that text. Lower is better."),
    Column("a", "A", ".3f"),
    Column("b", "B", ".3f"),
    Column("relative", "change", "+.2%"),
    Column("margin", "±", ".2%", "the 95% interval of the change."),
    Column("outcome", "result"),
]
_MOVED = "This shows how far each tensor moved. A large move is not in itself good or bad."

Change = float | None
HeatMap = dict[str, dict[int, Change]]
"""Maps a kind of tensor and a layer to the largest change there."""


def print_diff(diff: Diff, objections: Sequence[str] | None, output: Format) -> None:
    """``objections`` is None unless the user asked for the gate."""
    if objections is not None:
        style = "critical" if objections else "ok"
        print_section(_verdict(diff, objections), objections, output, style=style, gap=False)
    if output is Format.JSON:
        print_json(diff.to_json())
    elif output is Format.CSV:
        print_rows(diff.to_json()["tensors"], [Column("name"), Column("relative_change")], output)
    else:
        names = [f"A: {diff.a.checkpoint}", f"B: {diff.b.checkpoint}"]
        print_section(answer_of(diff, objections), names, output, gap=objections is not None)
        print_findings(diff.b, output, named=False)
        print_changes(diff, output)
    print_notes(caveats(diff, objections), output, style="dim")


def render_diff(diff: Diff, objections: Sequence[str] | None) -> str:
    changes, verdict = diff_view(diff, objections), _verdict(diff, objections or ())
    findings = [(each, advice_for(each, last_good=None, left=None)) for each in diff.findings]
    view = {"objections": objections, "verdict": verdict, "findings": findings, "changes": changes}
    return render("diff.html", root=None, diff=diff, **view)


def diff_view(diff: Diff, objections: Sequence[str] | None = None) -> dict[str, Any]:
    """The values that ``templates/changes.html`` shows."""
    return {
        "answer": answer_of(diff, objections),
        "exam": _exam(diff),
        "losses": _losses(diff),
        "settings": _settings(diff),
        "template": _template_lines(diff),
        "summary": _summary(diff),
        "moved": _MOVED,
        "maps": _heat_maps(diff),
        "legend": _LEGEND.values(),
        "level": _level,
        "percent": _percent,
        "largest": _largest,
        "notes": caveats(diff, objections),
    }


def answer_of(diff: Diff, objections: Sequence[str] | None = None) -> str:
    """Whether the change matters. A gate has said that already, so then it gives only the facts."""
    a, b = diff.a, diff.b
    if b.verdict is Verdict.CRITICAL:
        both = "Both are" if a.verdict is Verdict.CRITICAL else "B is"
        return f"{both} broken. {b.findings[0].headline}."
    if a.verdict is Verdict.CRITICAL:
        return f"Only A is broken. {a.findings[0].headline}."
    known = {finding.rule for finding in a.findings}
    new = [f for f in b.findings if f.severity is Severity.WARNING and f.rule not in known]
    if compared := _better_and_worse(diff):
        matters = "The change matters: " if objections is None else ""
        return f"{matters}B is {compared}.{' It needs a look.' if new else ''}"
    look = f" B needs a look. {new[0].headline}." if new else ""
    if not diff.loss_change:
        return f"Whether B is better or worse is not known, since no loss was compared.{look}"
    alike = "B is neither better nor worse than A at anything that was tested"
    if objections is not None or new:
        return f"{alike}.{look}"
    if differences := diff.objections():
        return f"{alike}, but they are not the same: {differences[0].rstrip('.')}."
    return f"The change does not matter: {alike}."


def _better_and_worse(diff: Diff) -> str:
    """The losses come first, and a subject that the exam also scores is named once."""
    subjects: dict[str, str | None] = {}
    for score in (*_loss_scores(diff), *diff.exam.scores):
        for each in (score, *score.parts):
            if each.outcome in ("gained", "lost"):
                subjects.setdefault(each.title.removesuffix(" loss"), each.outcome)
    better, worse = (
        _a_few([title for title in subjects if subjects[title] == outcome])
        for outcome in ("gained", "lost")
    )
    if better and worse:
        return f"better than A at {better}, but worse at {worse}"
    return f"{'better' if better else 'worse'} than A at {better or worse}" if subjects else ""


def _a_few(titles: Sequence[str]) -> str:
    return (
        listed(titles) if len(titles) <= _MOST_SUBJECTS else name_some(titles, _MOST_SUBJECTS - 1)
    )


def print_changes(diff: Diff, output: Format) -> None:
    view, losses = _exam(diff), _losses(diff)
    print_notes(view.changes, output)
    print_exam(view, "The exam", output)
    if losses.rows:
        print_rows(losses.rows, losses.columns, output, gap=True)
        print_key([losses], output)
    print_section("The settings", _settings(diff), output)
    if lines := _template_lines(diff):
        print_section("The chat template, from A (-) to B (+)", lines, output)
    if summary := _summary(diff):
        print_section("The weights and the predictions", summary, output)
    for stack, kinds in _heat_maps(diff).items():
        count = max(max(layers) for layers in kinds.values()) + 1
        for first in range(0, count, _LAYERS_ACROSS):
            columns, rows = _strips(stack, kinds, range(first, min(first + _LAYERS_ACROSS, count)))
            print_rows(rows, columns, output, gap=True)
    if diff.tensors:
        print_notes(["  ".join(map(" ".join, _LEGEND.items())), _MOVED], output, style="dim")


def _exam(diff: Diff) -> ExamView:
    card = diff.exam
    return ExamView(replace(card, baseline=card.baseline and "A"), "A", "B")


def _summary(diff: Diff) -> list[str]:
    lines = []
    if changes := [t.relative_change for t in diff.tensors if t.relative_change is not None]:
        top = diff.tensors[0]
        most = f" {top.name} moved most, by {_percent(changes[0])}." if changes[0] else ""
        lines.append(f"{sum(map(bool, changes)):,} of {len(changes):,} tensors differ.{most}")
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
        lines.append(
            f"The two choose the same next token {diff.top1_agreement:.1%} of the time. Their KL "
            f"divergence is {diff.kl:.2g} nats a token, and 8-bit rounding gives under {MAX_KL}."
        )
    return lines


def tune_in_words(diff: Diff) -> list[str]:
    if not isinstance(tune := diff.tune, Tune):
        return []
    by_distance = sorted(tune.by_kind.items(), key=lambda each: -abs(each[1].value - 1))
    kinds = name_some((f"{kind} {share.words}" for kind, share in by_distance), 8)
    return [f"It has {tune.whole.words} of the change from {tune.base}. By kind: {kinds}."]


def _loss_scores(diff: Diff) -> list[Score]:
    a, b = diff.a.measurement, diff.b.measurement
    return [loss_score(b, a, LOSS + domain) for domain in diff.loss_change]


def _losses(diff: Diff) -> Table:
    rows: list[Row] = [
        {
            "domain": domain,
            "a": before,
            "b": score.value,
            "relative": score.value / before - 1,
            "margin": (score.margin or 0) / before,
            "outcome": OUTCOMES.get(score.outcome or ""),
        }
        for domain, score in zip(diff.loss_change, _loss_scores(diff), strict=True)
        if (before := score.baseline_value)
    ]
    return Table(_LOSSES, rows)


def _settings(diff: Diff) -> list[str]:
    changes = (spell_change(astuple(setting)) for setting in diff.settings)
    return [f"{change}." for change in changes] or ["The settings that both give are the same."]


def _template_lines(diff: Diff) -> list[str]:
    """Many templates are one long line, so each statement counts as a line of its own."""
    kept = [each.measurement.readings.values.get("has_chat_template") for each in (diff.a, diff.b)]
    texts = [reading.evidence for reading in kept if reading and reading.evidence]
    if len(texts) < 2:
        return []
    a, b = ([*filter(None, re.split(r"(?<=%\})|\n", text))] for text in texts)
    after_headers = islice(difflib.unified_diff(a, b, n=1), 3, None)
    lines = ["…" if line.startswith("@@") else line for line in after_headers]
    more = len(lines) - _MOST_TEMPLATE_LINES
    return lines if more <= 0 else [*lines[:_MOST_TEMPLATE_LINES], f"… and {more:,} more lines"]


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


def _strips(stack: str, kinds: HeatMap, layers: range) -> Table:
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
    columns = [Column("kind", heading), Column("strip", ruler), Column("most", "at most", "")]
    return Table(columns, rows)


def _largest(changes: Sequence[Change]) -> Change:
    return None if None in changes else max(filter(None, changes), default=0)


def _level(change: Change) -> int:
    """The index of the change's entry in the legend."""
    return len(_LEGEND) - 1 if change is None else bisect_right(_LEVELS, change)


def _percent(change: Change) -> str:
    return "?" if change is None else f"{float(f'{100 * change:.3g}'):g}%"


def caveats(diff: Diff, objections: Sequence[str] | None) -> list[str]:
    notes = list(diff.notes)
    if diff.tune_doubt and objections is not None:
        notes.append(diff.tune_doubt)
    if flagged := [each.rule for each in diff.a.findings if each.severity != "notice"]:
        notes.append(f"{diff.a.checkpoint} has findings of its own: {', '.join(flagged)}.")
    if objections is None:  # Otherwise the gate's objections include these.
        notes += [f"{what} could not be compared: {why}" for what, why in diff.unchecked.items()]
    return notes


def _verdict(diff: Diff, objections: Sequence[str]) -> str:
    if objections:
        return "Not the same, so the gate fails"
    unsure = ", but it is not known whether B kept the tune" if diff.tune_doubt else ""
    return f"The two behave alike{unsure}"
