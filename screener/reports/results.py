"""Prints results, as ``check`` and ``history`` show them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from screener.alerts.wording import advice_for
from screener.core.choices import Format
from screener.core.depth import Depth
from screener.core.text import name_some
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Result
from screener.judge.summary import verdict_in_words, was_run, what_was_tested
from screener.measure.metrics import abilities, catalog
from screener.measure.metrics.chat import NO_TEMPLATE
from screener.ranking.metrics import by_run
from screener.reports import exam
from screener.reports.line import print_line
from screener.reports.tables import Column, print_json, print_note, print_notes, print_rows

_CSV_KEYS = ("checkpoint", "revision", "run", "step", "depth", "verdict", "rules", "screened_at")
_CLASS_KEYS = ("input_epsilon_class", "output_epsilon_class")
_BLIND_SPOTS = {
    Depth.SAMPLE: "Only a sample of the embeddings was read: loss, collapse and the other tensors",
    Depth.EMBEDDINGS: "Only the embeddings were read: loss, collapse and the other tensors",
    Depth.WEIGHTS: "There was no forward pass: loss and collapse",
}
_ALONE = "no earlier checkpoint, and no base"
# The legend of each column, keyed by the last word of its heading.
_MEANINGS = {
    "exam": "exam: the mean score of six abilities; higher is better.",
    "bpb": "bpb: loss in bits per byte; lower is better.",
    "±": "±: the error; = marks a tie.",
    "noise": "noise: a change in loss must be larger than this to show.",
    "disp.": "disp.: how far apart the hidden states lie.",
    "ε": "ε: how much the token vectors overlap.",
    "class": "class: a paper's name for that ε, and not a grade.",
    "gap": "gap: how far a domain's tokens stand apart.",
    "cap.": "cap.: the directions that the vectors have room for.",
}


def print_results(results: Sequence[Result], output: Format, domain: str | None = None) -> None:
    """Print a table, each checkpoint's findings, the exam and what went unchecked."""
    if output in (Format.JSON, Format.CSV):
        _print_for_programs(results, output)
        for result in results:
            if result.measurement.unreadable:
                print_note(f"{result.checkpoint}: {result.measurement.unreadable}", output)
        return
    if readable := [result for result in results if result.verdict is not Verdict.UNREADABLE]:
        print_table(results, output, domain)
    for result in results:
        print_findings(result, output, spaced=bool(readable))
    latest = [run[-1] for run in by_run(readable).values()]
    if len(latest) == 1:
        exam.print_exam(exam.ExamView.of(latest[0]), f"The exam: {exam.title(latest[0])}", output)
        print_line(latest[0], output)
    else:
        exam.print_side_by_side(latest, output)
    print_legend(_metric_columns(readable, domain), output)
    print_notes(unchecked_notes(results, rules=True), output, style="dim")


def print_table(results: Sequence[Result], output: Format, domain: str | None = None) -> None:
    """Print each checkpoint's main figures, its verdict, and what it gained and lost."""
    rows = [row_for_people(result) | {"why": verdict_in_words(result)} for result in results]
    remarks, said = [], ("", "")
    for result in results:
        lines = exam.ExamView.of(result).changes
        # The saves of one run are mostly tested alike, which is said once.
        if (tested := what_was_tested(result)) and (result.run, tested) != said:
            lines.append(tested)
        remarks.append(lines)
        said = result.run, tested
    columns = [Column("checkpoint"), Column("verdict"), *_metric_columns(results, domain)]
    print_rows(rows, columns, output, caption=Column("why", "does it work?"), remarks=remarks)


def print_legend(columns: Sequence[Column], output: Format) -> None:
    meanings = dict.fromkeys(_MEANINGS.get(column.heading.split()[-1]) for column in columns)
    if legend := " ".join(filter(None, meanings)):
        print_note(legend, output, style="dim", gap=True)


def row_for_people(result: Result) -> dict[str, Any]:
    unchecked = result.verdict is Verdict.OK and not was_run(result)
    return flat_row(result) | ({"verdict": "unchecked"} if unchecked else {})


def print_history(
    results: Sequence[Result],
    fates: Mapping[int | None, str | None],
    output: Format,
    domain: str | None = None,
) -> None:
    """Print a table for each run, and the rules that fired on each checkpoint.

    ``fates`` says, by id, which saves were overwritten, abandoned or deleted.
    """
    if output is Format.JSON:
        print_json([result.to_json() | {"fate": fates.get(result.id)} for result in results])
        return
    if output is Format.CSV:
        rows = [flat_row(result) | {"fate": fates.get(result.id)} for result in results]
        print_rows(rows, [*csv_columns(results), Column("fate")], output)
        return
    for index, run in enumerate(by_run(results).values()):
        rows = [
            row_for_people(r) | {"checkpoint": _name_in_history(r, fates.get(r.id))} for r in run
        ]
        usual = [c for c in _metric_columns(run, domain) if c.key not in _CLASS_KEYS]
        varying = [c for c in usual if len({c.show(row) for row in rows}) > 1]
        columns = [Column("checkpoint"), Column("depth"), Column("verdict"), *(varying or usual)]
        print_rows(rows, columns, output, title=run[-1].run, gap=index > 0)
        for row in rows:
            if row["rules"]:
                print_note(f"{row['checkpoint']}: {row['rules']}", output, indent=2)
        exam.print_by_step(run, output)


def _name_in_history(result: Result, fate: str | None) -> str:
    name = result.measurement.location.name_in_run or "(final)"
    return f"{name} ({fate})" if fate else name


def _print_for_programs(results: Sequence[Result], output: Format) -> None:
    if output is Format.JSON:
        print_json([result.to_json() for result in results])
        return
    print_rows([flat_row(result) for result in results], csv_columns(results), output)


def csv_columns(results: Sequence[Result]) -> list[Column]:
    metrics = {name for result in results for name in result.metrics}
    return [Column(key) for key in (*_CSV_KEYS, *_CLASS_KEYS, *sorted(metrics))]


def flat_row(result: Result) -> dict[str, Any]:
    rules = " ".join(finding.rule for finding in result.findings)
    smallest = result.probe["smallest_change"] if result.probe else {}
    noise = {f"{metric}_noise": change for metric, change in smallest.items()}
    return result.to_json() | result.metrics | noise | {"rules": rules}


def _metric_columns(results: Sequence[Result], domain: str | None) -> list[Column]:
    """The few metrics that fit in 80 columns, leaving out those that no result has."""
    measured = {name for result in results for name in result.measurement.readings.values}
    matrix = "output" if "output_epsilon" in measured else "input"
    gap = domain if f"gap_{domain}" in measured else "math"
    text = domain if f"bits_per_byte_{domain}" in measured else "prose"
    columns = [
        Column(f"{matrix}_epsilon", "ε" if matrix == "output" else "input ε", ".3f"),
        Column(f"{matrix}_epsilon_class", "class"),
        Column(f"gap_{gap}", f"{gap} gap", ".3f"),
    ]
    if "hidden_dispersion" in measured:
        columns[:0] = [
            Column(f"bits_per_byte_{text}", f"{text} bpb", ".3f"),
            Column(f"bits_per_byte_{text}_noise", "noise", ".1%"),
            Column("hidden_dispersion", "disp.", ".3f"),
        ]
    else:
        columns.append(Column("output_epsilon_centered", "centered ε", ".3f"))
        columns.append(Column(f"{matrix}_capacity_log10", "log10 cap.", ".1f"))
    return [column for column in columns if re.sub("_(class|noise)$", "", column.key) in measured]


def print_findings(result: Result, output: Format, *, spaced: bool) -> None:
    if not result.findings:
        return
    if reason := result.measurement.unreadable:
        named = reason if result.checkpoint in reason else f"{result.checkpoint}: {reason}"
        print_note(f"unreadable: {named}", output, style=Verdict.UNREADABLE, gap=spaced)
        return
    print_note(result.checkpoint, output, style="bold", gap=True)
    for finding in result.findings:
        headline = f"{finding.severity}, {finding.rule}: {finding.message}"
        print_note(headline, output, indent=2, style=finding.severity.replace("notice", ""))
        if finding.causes and finding.severity is not Severity.NOTICE:
            print_note(f"Likely causes: {finding.causes}", output, indent=4)
        if advice := advice_for(finding, result.last_good, left=result.last_good):
            print_note(f"Try: {advice}", output, indent=4)
    if result.last_good and result.verdict is not Verdict.OK:
        print_note(f"Last good checkpoint: {result.last_good}", output, indent=2)


def unchecked_notes(results: Sequence[Result], *, rules: bool) -> list[str]:
    """Give each note once, and name its checkpoints unless it holds for all of them."""
    readable = [result for result in results if not result.measurement.unreadable]
    notes = defaultdict(list)
    for result in readable:
        for note in _notes_on(result, rules):
            notes[note].append(result.checkpoint)
    return _probe_notes(readable) + [
        note if len(names) == len(readable) else f"{note} [{name_some(names, 3)}]"
        for note, names in notes.items()
    ]


def _probe_notes(results: Sequence[Result]) -> list[str]:
    counts = defaultdict(set)
    for probe in filter(None, (result.probe for result in results)):
        counts["on {device}, in {precision}".format(**probe)].add(probe["tokens"])
    return [
        f"Probed {' to '.join(f'{n:,}' for n in sorted({min(each), max(each)}))} tokens {how}."
        for how, each in counts.items()
    ]


def _notes_on(result: Result, rules: bool) -> list[str]:
    notes = []
    if blind_spot := _BLIND_SPOTS.get(result.depth):
        notes.append(f"{blind_spot} are unchecked.")
    by_reason, undecided = defaultdict(list), defaultdict(list)
    for name, reason in result.unchecked.items():
        metric = catalog.lookup(name)
        if (
            metric
            and not reason.startswith(("needs depth", "does not apply", NO_TEMPLATE))
            and "capacity" not in name
            and not (metric in abilities.METRICS and (rules or not was_run(result)))
        ):
            by_reason[reason].append(name)
    for rule, reason in result.undecided.items():
        if rules and "needs depth" not in reason:
            undecided[reason.rpartition(": ")[2]].append(rule)
    if _ALONE in undecided:
        others = (
            why for why in list(undecided) if why == "no base" or why.startswith("no earlier")
        )
        count = sum(len(undecided.pop(why)) for why in others)
        notes.append(
            f"Judged alone, so {count} rules for a model that has got worse could not apply. "
            "Pass --base, or its run's folder."
        )
    notes += [f"Unchecked ({why}): {name_some(names, 3)}." for why, names in by_reason.items()]
    notes += [f"Not judged ({why}): {name_some(names, 4)}." for why, names in undecided.items()]
    return notes
