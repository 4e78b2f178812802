"""Prints ranked examples, their groups, the calibration and the link with perplexity."""

import json
from collections.abc import Iterator, Sequence, Sized
from dataclasses import asdict, fields

import numpy as np

from screener.analyses.hardness.calibration import Calibration
from screener.analyses.hardness.link import FEWEST_EXAMPLES, LayerLink
from screener.analyses.hardness.ranking import REASONS, Group, Hardness
from screener.core.choices import Format
from screener.core.text import name_some
from screener.reports.tables import (
    Column,
    Row,
    Table,
    print_key,
    print_note,
    print_notes,
    print_rows,
)

_LISTED = 15  # Rows for people, unless they ask for another number.
_PREVIEW = 44  # Characters: what 80 columns leave.
_DISPERSION = Column(
    "dispersion",
    number=".4f",
    meaning="the mean cosine distance between an example's tokens. A low one may mark it as hard.",
)
_PERPLEXITY = Column(
    "perplexity", "ppl", ",.0f", "perplexity, or how much the text surprises the model."
)
_ACCURACY = Column("expected_accuracy", "acc.", ".0%", "the accuracy that your labels predict.")
_EXAMPLE_COLUMNS = (
    Column("rank", "#", "d"),
    Column("line", number="d"),
    _DISPERSION,
    _PERPLEXITY,
    _ACCURACY,
    Column("text"),
)
_GROUP_COLUMNS = (
    Column("group"),
    Column("examples", number=",d"),
    _DISPERSION,
    Column("dispersion_stderr", "s.e.", ".4f", "the standard error of the dispersion."),
    Column("within", None, ".4f", "the mean distance between two examples of the group."),
    Column("between", None, ".4f", "the mean distance from its examples to the others."),
    _PERPLEXITY,
    _ACCURACY,
)
_RHO = Column(
    "rho", "ρ", "+.2f", "Spearman's correlation with perplexity. At −1, lower always means harder."
)
_LINK_KEYS = ("layer", "rho", "rho_low", "rho_high", "bin", "examples", "perplexity", "dispersion")


def print_hardness(
    found: Hardness, output: Format, *, only: str | None = None, limit: int | None = None
) -> None:
    """``only`` is examples, groups, perplexity or calibration. ``limit`` 0 lists every row."""
    print_note(_link_verdict(found), output, style="bold")
    if found.calibration:
        print_note(_calibration_verdict(found.calibration), output)
    if output in (Format.JSON, Format.CSV):
        _print_data(found, only or "examples", limit or None, output)
    else:
        tables = dict(_tables(found, only, _LISTED if limit is None else limit or None))
        for title, table in tables.items():
            print_rows(table.rows, table.columns, output, title=title, gap=True)
        print_key([*tables.values()], output)
    print_notes(_omissions(found), output)


def _print_data(found: Hardness, part: str, limit: int | None, output: Format) -> None:
    rows: Sequence[Row]
    if part == "examples":
        rows, keys = found[:limit] if limit else found, list(found[0])
    elif part == "groups":
        rows, keys = list(map(asdict, found.groups[:limit])), [f.name for f in fields(Group)]
    elif part == "perplexity":
        rows, keys = [row for link in found.links for row in _bin_rows(link)], list(_LINK_KEYS)
    else:
        rows = [asdict(found.calibration)] if found.calibration else []
        keys = [field.name for field in fields(Calibration)]
    if output is Format.CSV:
        print_rows(rows, list(map(Column, keys)), output)
        return
    print("[", end="")  # A row at a time, since there may be millions.
    for number, row in enumerate(rows):
        print("," if number else "", json.dumps(row, allow_nan=False), sep="\n", end="")
    print("\n]")


def _bin_rows(link: LayerLink) -> list[Row]:
    shared = {key: value for key, value in asdict(link).items() if key != "bins"}
    return [shared | {"bin": number} | asdict(part) for number, part in enumerate(link.bins, 1)]


def _tables(found: Hardness, only: str | None, listed: int | None) -> Iterator[tuple[str, Table]]:
    if only in (None, "examples"):
        yield _examples(found, listed)
    if only == "groups" or (only is None and len(found.groups) > 1):
        yield _groups(found, listed)
    if only in (None, "perplexity") and found.links:
        yield _links(found.links)


def _examples(found: Hardness, listed: int | None) -> tuple[str, Table]:
    rows = [
        dict(row, text=_preview(row["text"]))
        for row in found[: min(listed or len(found), len(found.ranked))]
    ]
    noun = "example" if len(found.ranked) == 1 else "examples"
    title = f"Lowest dispersion in layer {found.layer}: {_some_of(rows, found.ranked)} {noun}"
    return title, Table(_filled(_EXAMPLE_COLUMNS, found), rows)


def _groups(found: Hardness, listed: int | None) -> tuple[str, Table]:
    rows = list(map(asdict, found.groups[:listed]))
    column = found.examples.columns.group
    kind = f"groups by {column}" if column else "automatic slices"
    return f"{_some_of(rows, found.groups)} {kind}", Table(_filled(_GROUP_COLUMNS, found), rows)


def _links(links: Sequence[LayerLink]) -> tuple[str, Table]:
    bins = [
        Column(str(number), f"ppl {part.perplexity:,.0f}", ".4f")
        for number, part in enumerate(links[0].bins)
    ]
    rows = [
        asdict(link) | {str(number): part.dispersion for number, part in enumerate(link.bins)}
        for link in links
    ]
    title = "Mean dispersion in each fifth of the examples, by perplexity"
    return title, Table([Column("layer", number="d"), *bins, _RHO], rows)


def _filled(columns: Sequence[Column], found: Hardness) -> list[Column]:
    return [c for c in columns if found.calibration or c.key != "expected_accuracy"]


def _some_of(shown: Sized, whole: Sized) -> str:
    return f"{len(shown):,}" + ("" if len(shown) == len(whole) else f" of {len(whole):,}")


def _preview(text: str) -> str:
    line = " ".join(text[: 10 * _PREVIEW].split())
    return line if len(line) <= _PREVIEW else f"{line[: _PREVIEW - 1]}…"


def _omissions(found: Hardness) -> list[str]:
    scores = found.scores
    kinds = {f"Not ranked, {reason}": scores.status == status for status, reason in REASONS.items()}
    kinds[f"Scored on the first {scores.tokens.max():,} tokens only"] = scores.truncated
    notes = []
    for what, mask in kinds.items():
        if len(indices := np.flatnonzero(mask)):
            lines = name_some(found.examples[index].line for index in indices.tolist())
            notes.append(f"{what}: {'line' if len(indices) == 1 else 'lines'} {lines}.")
    return notes


def _link_verdict(found: Hardness) -> str:
    link = next((link for link in found.links if link.layer == found.layer), None)
    if link is None or link.rho is None or link.rho_low is None or link.rho_high is None:
        return (
            "Whether low dispersion means hard is unchecked: that takes "
            f"{FEWEST_EXAMPLES} or more examples that differ."
        )
    figures = f"(ρ {link.rho:+.2f}, 95% interval {link.rho_low:+.2f} to {link.rho_high:+.2f})"
    if link.rho_high < 0:
        return (
            "The first examples tend to be the hard ones: lower dispersion goes with higher "
            f"perplexity here {figures}."
        )
    if link.rho_low > 0:
        why = "lower dispersion goes with lower perplexity here"
    else:
        why = "no link between dispersion and perplexity shows here"
    return f"Do not read this ranking as hardness: {why} {figures}."


def _calibration_verdict(fit: Calibration) -> str:
    figures = (
        f"On {fit.labelled:,} labels, the cross-validated squared error is {fit.error:.3f}, "
        f"against {fit.baseline_error:.3f} with no information. "
        f"The difference has a standard error of {fit.gain_stderr:.3f}."
    )
    if fit.informative:
        return f"Expected accuracy on all examples: {fit.expected_accuracy:.0%}. {figures}"
    return (
        "Dispersion is not shown to predict accuracy, so go by the labels' own "
        f"{fit.accuracy:.0%}. {figures}"
    )
