"""Prints and plots the dispersion at each tap."""

import math
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np

from screener.analyses.figures import BLUE, ORANGE, RED, label_layers, panels
from screener.analyses.layers.keys import TapDispersion
from screener.core.choices import Correction, Format
from screener.reports.tables import Column, Table, print_key, print_note, print_rows

_TAPS = {"attention": "the MLP's input", "feed_forward": "the block's output"}
_COLUMNS = (
    Column("layer", "block", "d"),
    Column("tap", meaning=", and ".join(f"{tap} is {at}" for tap, at in _TAPS.items()) + "."),
    Column(
        "dispersion",
        number=".3f",
        meaning="the mean cosine distance between the texts' last tokens. Higher is a better key.",
    ),
    Column("dispersion_stderr", "standard error", ".3f"),
    Column("mark", ""),
)


def print_taps(taps: Sequence[TapDispersion], correction: Correction, output: Format) -> None:
    advice = _advice(*sorted(taps[-2:], key=lambda tap: not tap.recommended))
    print_note(advice, output, style="bold")
    rows = list(map(asdict, taps))
    if output in (Format.JSON, Format.CSV):
        print_rows(rows, [Column(field.name) for field in fields(TapDispersion)], output)
    else:
        marked = [row | {"mark": "recommended" if row["recommended"] else ""} for row in rows]
        print_rows(marked, _COLUMNS, output, gap=True)
        print_key([Table(_COLUMNS, marked)], output)
    if correction.needs_sample:
        print_note(
            "With the mean subtracted, every tap is near 1. Choose a key without this correction.",
            output,
        )


def _advice(best: TapDispersion, other: TapDispersion) -> str:
    if not best.recommended or best.dispersion is None:
        return "No key is recommended: the last block's states are zero or all alike."
    tap = f"block {best.layer}'s {best.tap} tap ({_TAPS[best.tap]})"
    advice = f"As the key of a kNN language model, use {tap}."
    noise = 2 * math.hypot(best.dispersion_stderr or 0, other.dispersion_stderr or 0)
    if best.dispersion - (other.dispersion or 0) < noise:
        advice += " Its lead is within two standard errors, so try both."
    return advice


def plot_taps(
    taps: Sequence[TapDispersion], correction: Correction, model: str, path: Path
) -> None:
    with panels(path, 1, model, correction) as (panel,):
        for (name, meaning), colour in zip(_TAPS.items(), (BLUE, ORANGE), strict=True):
            points = [(t.layer, t.dispersion, t.dispersion_stderr) for t in taps if t.tap == name]
            layers, values, errors = np.array(points, float).T
            panel.errorbar(
                layers, values, errors, fmt="o-", ms=4, color=colour, label=f"{name}: {meaning}"
            )
        for tap in taps:
            if tap.recommended and tap.dispersion:
                ring = {"facecolors": "none", "edgecolors": RED, "label": "recommended key"}
                panel.scatter([tap.layer], [tap.dispersion], 160, **ring)  # type: ignore[arg-type]
        panel.set_title("Dispersion across last tokens, with bars of one standard error")
        panel.set_ylim(bottom=0)
        label_layers(panel, "block")
        panel.legend()
