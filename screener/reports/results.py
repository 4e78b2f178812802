"""Prints results, as ``check`` and ``history`` show them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from screener.alerts.wording import advice_for
from screener.core.choices import Format
from screener.core.depth import Depth
from screener.core.text import listed, name_some
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Finding, Result
from screener.judge.summary import verdict_in_words, was_run, what_was_tested
from screener.measure.metrics import abilities, catalog
from screener.measure.metrics.chat import NO_TEMPLATE
from screener.ranking.metrics import LOSS, by_run
from screener.reports import exam
from screener.reports.columns import WORST_FIRST, metric_columns, result_row, shown_verdict
from screener.reports.line import print_line
from screener.reports.tables import (
    Column,
    Table,
    print_json,
    print_key,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

_CSV_KEYS = ("checkpoint", "revision", "run", "step", "depth", "verdict", "rules", "screened_at")
_CLASS_KEYS = ("input_epsilon_class", "output_epsilon_class")
_BLIND_SPOTS = {
    Depth.SAMPLE: "Only a sample of the embeddings was read: loss, collapse and the other tensors",
    Depth.EMBEDDINGS: "Only the embeddings were read: loss, collapse and the other tensors",
    Depth.WEIGHTS: "There was no forward pass: loss and collapse",
}
_STATES = {
    "critical": ("is broken", "are broken"),
    "unreadable": ("cannot be read",) * 2,
    "warning": ("needs a look", "need a look"),
    "unchecked": ("was not run on text", "were not run on text"),
    "ok": ("shows no fault", "show no fault"),
}
_ALONE = "no earlier checkpoint, and no base"
_UNREADABLE_BASE = re.compile(r"The base (.+?) cannot be read")
_MOST_METRICS = 4  # With a name and a verdict, they fit in 80 columns.


def print_results(results: Sequence[Result], output: Format, domain: str | None = None) -> None:
    """Print the answer, each checkpoint's findings, the exam and what went unchecked."""
    if output in (Format.JSON, Format.CSV):
        _print_for_programs(results, output)
        for result in results:
            if result.measurement.unreadable:
                print_note(f"{result.checkpoint}: {result.measurement.unreadable}", output)
        return
    readable = [result for result in results if result.verdict is not Verdict.UNREADABLE]
    table = _table(results, domain)
    if len(results) == 1:
        _print_one(results[0], output)
    elif readable:
        print_note(in_a_sentence(results), output, style="bold")
        _print_captioned(results, table, output)
    for result in results:
        print_findings(result, output, named=len(results) > 1)
    if len(results) == len(readable) == 1:
        print_rows(table.rows, table.columns, output, gap=True)
    print_key([table], output)
    latest = [run[-1] for run in by_run(readable).values()]
    if len(latest) == 1:
        exam.print_exam(exam.ExamView.of(latest[0]), f"The exam: {exam.title(latest[0])}", output)
        print_line(latest[0], output)
    else:
        exam.print_side_by_side(latest, output)
    print_notes(unchecked_notes(results, rules=True), output, style="dim")


def in_a_sentence(results: Sequence[Result], whole: str = "{:,} checkpoints") -> str:
    counts = Counter(map(shown_verdict, results))
    parts = [f"{n:,} {words[n > 1]}" for state, words in _STATES.items() if (n := counts[state])]
    return f"Of {whole.format(len(results))}, {listed(parts)}."


def _table(results: Sequence[Result], domain: str | None) -> Table:
    metrics = metric_columns(results, domain, _MOST_METRICS)
    rows = [result_row(result, metrics) for result in results]
    return Table([Column("checkpoint"), Column("verdict"), *metrics], rows)


def _print_one(result: Result, output: Format) -> None:
    if result.verdict is not Verdict.UNREADABLE:
        print_note(f"{result.checkpoint}: {verdict_in_words(result)}", output, style=result.verdict)
        for line in filter(None, (*exam.ExamView.of(result).changes, what_was_tested(result))):
            print_note(line, output, indent=2)


def _print_captioned(results: Sequence[Result], table: Table, output: Format) -> None:
    """Under each row go its verdict in words, and what it gained and lost."""
    remarks, said = [], ("", "")
    for result in results:
        lines = exam.ExamView.of(result).changes
        # The saves of one run are mostly tested alike, which is said once.
        if (tested := what_was_tested(result)) and (result.run, tested) != said:
            lines.append(tested)
        remarks.append(lines)
        said = result.run, tested
    rows = [{**row, "why": verdict_in_words(r)} for r, row in zip(results, table.rows, strict=True)]
    caption = Column("why", "does it work?")
    print_rows(rows, table.columns, output, caption=caption, remarks=remarks, gap=True)


def print_history(
    results: Sequence[Result],
    fates: Mapping[int | None, str | None],
    output: Format,
    domain: str | None = None,
) -> None:
    """Print a table for each run, and the findings on each checkpoint.

    ``fates`` says, by id, which saves were overwritten, abandoned or deleted.
    """
    if output is Format.JSON:
        print_json([result.to_json() | {"fate": fates.get(result.id)} for result in results])
        return
    if output is Format.CSV:
        rows = [flat_row(result) | {"fate": fates.get(result.id)} for result in results]
        print_rows(rows, [*csv_columns(results), Column("fate")], output)
        return
    tables = []
    # A save that was also screened less deeply would otherwise be shown twice.
    probed = {_save_of(result) for result in results if was_run(result)}
    shown = (result for result in results if was_run(result) or _save_of(result) not in probed)
    runs = sorted(by_run(shown).values(), key=lambda run: WORST_FIRST.index(shown_verdict(run[-1])))
    if len(runs) > 1:
        answer = in_a_sentence([run[-1] for run in runs], "the latest saves of {:,} runs")
        print_note(answer, output, style="bold")
    for run in runs:
        names = [_name_in_history(result, fates.get(result.id)) for result in run]
        columns, cells = _table(run, domain)
        rows = [
            {**row, "checkpoint": name, "depth": result.depth}
            for result, name, row in zip(run, names, cells, strict=True)
        ]
        depths = [Column("depth")] if {result.depth for result in run} != {Depth.PROBE} else []
        tables.append(Table([*columns[:2], *depths, *columns[2:]], rows))
        print_section(run[-1].run, [f"{names[-1]}: {verdict_in_words(run[-1])}"], output)
        print_rows(rows, tables[-1].columns, output, gap=True)
        findings = (
            f"{name}: {' '.join(map(_in_brief, result.findings))}"
            for result, name in zip(run, names, strict=True)
            if result.findings
        )
        print_notes(findings, output)
        exam.print_by_step(run, output)
    print_key(tables, output)


def _in_brief(finding: Finding) -> str:
    return f"{finding.headline} ({finding.severity}, {finding.rule})."


def _save_of(result: Result) -> tuple[str, str, Verdict]:
    return result.measurement.location.key, result.measurement.version, result.verdict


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
    return result.to_json() | result.metrics | {"rules": rules}


def print_findings(result: Result, output: Format, *, named: bool) -> None:
    if reason := result.measurement.unreadable:
        reason = reason if result.checkpoint in reason else f"{result.checkpoint}: {reason}"
        print_note(f"unreadable: {reason}", output, style=Verdict.UNREADABLE, gap=named)
        return
    if result.findings:
        print_note(result.checkpoint if named else "Findings", output, style="bold", gap=True)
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
        note if len(names) == len(readable) else f"{name_some(names, 3)}: {note}"
        for note, names in notes.items()
    ]


def _probe_notes(results: Sequence[Result]) -> list[str]:
    counts, notes = defaultdict(set), []
    for probe in (probes := [*filter(None, (result.probe for result in results))]):
        counts["on {device}, in {precision}".format(**probe)].add(probe["tokens"])
    for how, each in counts.items():
        tokens = " to ".join(f"{count:,}" for count in sorted({min(each), max(each)}))
        notes.append(f"Probed {tokens} tokens {how}.")
    is_one_run = len(by_run(results)) == 1
    if is_one_run and probes and (noise := probes[-1]["smallest_change"].get(f"{LOSS}prose")):
        notes.append(f"A change in prose loss of under {noise:.1%} would not show.")
    return notes


def _notes_on(result: Result, rules: bool) -> list[str]:
    notes = []
    if blind_spot := _BLIND_SPOTS.get(result.depth):
        notes.append(f"{blind_spot} are unchecked.")
    unmeasured = defaultdict(list)
    for name, reason in result.unchecked.items():
        metric = catalog.lookup(name)
        if (
            metric
            and not reason.startswith(("needs depth", "does not apply", NO_TEMPLATE))
            and "capacity" not in name
            and not (metric in abilities.METRICS and (rules or not was_run(result)))
        ):
            unmeasured[reason.rstrip(".")].append(catalog.title(name))
    notes += [f"Not measured: {name_some(names, 3)} ({why})." for why, names in unmeasured.items()]
    return notes + (_rules_not_applied(result, unmeasured) if rules else [])


def _rules_not_applied(result: Result, said: Collection[str]) -> list[str]:
    """One sentence for each reason that has not been ``said``. JSON has every rule's own."""
    by_reason, notes = defaultdict(list), []
    for rule, reason in result.undecided.items():
        why = reason.partition(": ")[2].rstrip(".") or reason
        if base := _UNREADABLE_BASE.search(reason):
            notes = [f"It was not compared with its base, {base[1]}, which cannot be read."]
        elif "needs depth" not in reason and why not in said:
            by_reason[why].append(rule)
    if _ALONE in by_reason:
        for why in [why for why in by_reason if why == "no base" or why.startswith("no earlier")]:
            del by_reason[why]
        notes.append(
            "It was judged alone, so nothing says whether it has become worse. "
            "--base names a model to compare it with."
        )
    for why, names in by_reason.items():
        which = f"The rule {names[0]}" if len(names) == 1 else f"{len(names)} rules"
        notes.append(f"{which} could not be applied: {why}.")
    return notes
