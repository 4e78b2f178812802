"""Shows a release's gate: as a table, as JUnit XML, and as a section for a model card."""

from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import PurePosixPath
from xml.etree import ElementTree

from screener.core.choices import Format
from screener.core.text import printable
from screener.diffing.changes import Diff
from screener.diffing.release import Candidate, Release
from screener.diffing.tune import Tune
from screener.reports.diff import caveats, tune_in_words
from screener.reports.exam import GRID_KEY, side_by_side
from screener.reports.tables import (
    Column,
    Row,
    print_json,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

_COLUMNS = (
    Column("file"),
    Column("outcome", "gate"),
    Column("type"),
    Column("tune", "tune kept", "z.0%"),
    Column("prose_loss", "prose loss", "+z.1%"),
    Column("top1_agreement", "same token", ".0%"),
)
_NEARLY_WHOLE = 0.97
_KEY = (
    "Type is the most common type among the file's tensors. "
    "Tune kept is the share of the source's change from its base that is in the file. Prose loss "
    "is the change from the source, and lower is better. Same token is how often the two predict "
    "the same next token."
)


def print_release(release: Release, output: Format) -> None:
    if output is Format.JSON:
        print_json(release.to_json())
    print_note(verdict(release), output, style="ok" if release.passed else "critical")
    if output is not Format.JSON:
        print_rows([_row(each) for each in release.candidates], _COLUMNS, output, gap=True)
        print_notes([_KEY, *_rounded_away(release)], output, style="dim")
    if release.source_faults:
        print_section(f"The source, {release.source}", release.source_faults, output)
    for candidate in release.candidates:
        if lines := [*map(_sentence, candidate.objections), *_details(candidate)]:
            print_section(candidate.name, lines, output)


def verdict(release: Release) -> str:
    total, failed = len(release.candidates), sum(bool(c.objections) for c in release.candidates)
    if release.source_faults:
        return f"The release fails: its source, {release.source}, is itself broken."
    if failed:
        return (
            f"The release fails: {failed} of {total} could not be shown to match {release.source}."
        )
    doubts = dict.fromkeys(doubt for diff in release.diffs if (doubt := diff.tune_doubt))
    return " ".join([f"The release passes: {total} of {total} match {release.source}.", *doubts])


def _rounded_away(release: Release) -> list[str]:
    shares = (diff.tune.whole for diff in release.diffs if isinstance(diff.tune, Tune))
    return [
        f"A merge in bfloat16 can keep only {share.after_cast:.0%} of so small a tune."
        for share in shares
        if share.after_cast < _NEARLY_WHOLE
    ][:1]


def _row(candidate: Candidate) -> Row:
    row = {"file": candidate.name, "outcome": candidate.outcome}
    if (diff := candidate.diff) is None:
        return row
    kept = diff.tune.whole.value if isinstance(diff.tune, Tune) else None
    tune = "unchecked" if diff.tune_doubt else kept
    return row | {
        "type": _type(diff),
        "tune": tune,
        "prose_loss": diff.relative_loss("prose"),
        "top1_agreement": diff.top1_agreement,
    }


def _type(diff: Diff) -> str:
    return str(diff.b.measurement.description.settings.get("quantization") or "float")


def _details(candidate: Candidate) -> Iterator[str]:
    if diff := candidate.diff:
        if candidate.objections:
            yield from tune_in_words(diff)
        if lost := diff.exam.lost:
            passes = "" if candidate.objections else ", though by too little to fail"
            yield f"Lost beyond the noise{passes}: {'; '.join(lost)}."
        elif diff.exam.baseline and not candidate.objections:
            yield "No ability fell beyond the noise."
        yield from caveats(diff, candidate.objections)


def _sentence(objection: str) -> str:
    """A tensor's or a file's name keeps its own case."""
    if objection.partition(" ")[0].isalpha():
        objection = objection[0].upper() + objection[1:]
    return f"{objection.rstrip('.')}."


def as_markdown(release: Release) -> str:
    return _printed(lambda: print_release(release, Format.MARKDOWN))


def model_card(release: Release) -> str:
    """Files go by their own names alone, since a card is public and their folders are not."""
    names = [PurePosixPath(each.name).name for each in release.candidates]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    named = dict(zip(names, release.candidates, strict=True))

    def write() -> None:
        print("## How these files compare with the original")
        if release.source_faults:
            print_note("The original is itself broken, so the release fails.", Format.MARKDOWN)
        rows = [{**_row(each), "file": name} for name, each in named.items()]
        print_rows(rows, _COLUMNS, Format.MARKDOWN)
        print_note(_KEY.replace("source", "original"), Format.MARKDOWN)
        cards = {name: c.diff.exam for name, c in named.items() if c.diff and c.diff.exam.scores}
        if cards:
            columns, scores = side_by_side(cards, baseline="original")
            print_rows(scores, columns, Format.MARKDOWN)
            print_notes([GRID_KEY, "Measured by screener gate."], Format.MARKDOWN)

    return _printed(write)


def junit(release: Release) -> str:
    """One test for the source, and one for each candidate."""
    cases = [(release.source, "failure", release.source_faults, list[str]())]
    for each in release.candidates:
        kind = "failure" if each.diff else "error"
        cases.append((each.name, kind, [*each.objections], [*_details(each)]))
    counts = {
        f"{kind}s": str(sum(bool(reasons) for _, own, reasons, _ in cases if own == kind))
        for kind in ("failure", "error")
    }
    suite = ElementTree.Element("testsuite", counts, name="screener gate", tests=str(len(cases)))
    for name, kind, reasons, details in cases:
        # XML cannot hold most control characters, even escaped.
        case = ElementTree.SubElement(suite, "testcase", classname="release", name=printable(name))
        if reasons:
            fault = ElementTree.SubElement(case, kind, message=printable(reasons[0]))
            fault.text = "\n".join(map(printable, reasons))
        if details:
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, details))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _printed(write: Callable[[], None]) -> str:
    with redirect_stdout(StringIO()) as text:
        write()
    return text.getvalue().lstrip()
