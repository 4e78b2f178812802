"""Prints and plots each layer's rogue dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from screener.analyses.figures import BLUE, GREY, ORANGE, RED, label_layers, panels
from screener.analyses.rogue.dimensions import FIRING_RATIO, REMOVED, TOP, RogueLayer
from screener.core.choices import Correction, Format
from screener.core.text import listed
from screener.reports.tables import Column, Table, print_json, print_key, print_note, print_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN = 3  # Of the top dimensions, in a table or a plot.
_MARKS = {"position_zero": "z", "punctuation": "p"}
_R2_KEYS = [f"r2_without_top_{count}" for count in REMOVED]
_MEANINGS = {
    "expected_cosine": "the mean cosine between two tokens' states. At 1, they all point one way.",
    "top_0": (
        "the dimension that adds most to the cosine, and its share. z and p mark one that is over "
        f"{FIRING_RATIO:g} times its usual size on position zero or on punctuation."
    ),
    "r2_without_top_1": (
        "how well the cosines agree with the full ones when the top dimension is left out, and so "
        "on for 3 and 5. At 1, those dimensions decide nothing."
    ),
}
_COLUMNS = [
    Column(key, title, number, _MEANINGS.get(key, ""))
    for key, title, number in (
        ("layer", None, "d"),
        ("expected_cosine", "cosine", ".3f"),
        *((f"top_{place}", f"top {place + 1}", None) for place in range(_SHOWN)),
        *((f"r2_without_top_{count}", f"r²({count})", ".2f") for count in REMOVED),
    )
]
_ABLATION_COLUMNS = (
    Column("layer", number="d"),
    *(Column(f"top_{place}", f"top {place + 1}", ".2g") for place in range(TOP)),
    Column("median", "ordinary median", ".2g", "of five other dimensions, drawn at random."),
    Column("most", "ordinary most", ".2g"),
)


def print_rogues(layers: Sequence[RogueLayer], correction: Correction, output: Format) -> None:
    print_note(_answer(layers, centered=correction.needs_sample), output, style="bold")
    if output is Format.JSON:
        print_json(list(map(asdict, layers)))
    elif output is Format.CSV:
        rows = [row for layer in layers for row in _dimension_rows(layer)]
        print_rows(rows, list(map(Column, rows[0])), output)
    else:
        tables = [Table(_COLUMNS, list(map(_summary, layers)))]
        print_rows(tables[0].rows, _COLUMNS, output, gap=True)
        if layers[0].ablation:
            tables.append(Table(_ABLATION_COLUMNS, list(map(_ablation_row, layers))))
            title = "How far the predictions move with one dimension zeroed (KL divergence, nats)"
            print_rows(tables[1].rows, _ABLATION_COLUMNS, output, title=title, gap=True)
        print_key(tables, output)
    if correction.needs_sample:
        print_note(
            "With the mean subtracted, the expected cosine is near 0. So the shares are of the "
            "states' squared length.",
            output,
            gap=True,
        )


def _answer(layers: Sequence[RogueLayer], *, centered: bool) -> str:
    def share(layer: RogueLayer) -> float:
        return sum(top.share or 0 for top in layer.top_dimensions[:_SHOWN])

    whole = "the states' squared length" if centered else "the mean cosine between tokens"
    if not (ruled := [layer for layer in layers if share(layer) > 0.5]):
        if any(layer.expected_cosine is None for layer in layers):
            return "Not known: some layers' states are zero or not finite."
        return f"No rogue dimensions: in no layer do {_SHOWN} of them make up most of {whole}."
    # A large share of a cosine that is near 0 does not lower the dispersion.
    worst = max(ruled, key=lambda at: share(at) * (1 if centered else at.expected_cosine or 0))
    dimensions = listed([str(top.dimension) for top in worst.top_dimensions[:_SHOWN]])
    effect = "" if centered else ", which lowers its dispersion"
    others = f" A few dimensions do so in {len(ruled)} of the {len(layers)} layers."
    return (
        f"In layer {worst.layer}, dimensions {dimensions} make up most of {whole} "
        f"({share(worst):.0%}){effect}.{others if len(ruled) > 1 else ''}"
    )


def _summary(layer: RogueLayer) -> dict[str, Any]:
    row = asdict(layer)
    for place, top in enumerate(layer.top_dimensions):
        share = "   –" if top.share is None else f"{top.share:4.0%}"
        marks = "".join(_MARKS[f.on] for f in layer.firing if f.dimension == top.dimension)
        row[f"top_{place}"] = f"{top.dimension:>4}:{share} {marks}".rstrip()
    return row


def _ablation_row(layer: RogueLayer) -> dict[str, Any]:
    tops = [trial.kl for trial in layer.ablation or () if trial.top]
    ordinary = [t.kl for t in layer.ablation or () if not t.top and t.kl is not None]
    return {
        "layer": layer.layer,
        **{f"top_{place}": kl for place, kl in enumerate(tops)},
        "median": float(np.median(ordinary)) if ordinary else None,
        "most": max(ordinary, default=None),
    }


def _dimension_rows(layer: RogueLayer) -> list[dict[str, Any]]:
    """One for each top dimension, and for each ordinary one that was zeroed."""
    shares = {top.dimension: top.share for top in layer.top_dimensions}
    kls = {trial.dimension: trial.kl for trial in layer.ablation or ()}
    ratios = {(firing.dimension, firing.on): firing.ratio for firing in layer.firing}
    return [
        {key: getattr(layer, key) for key in ("layer", "expected_cosine", *_R2_KEYS)}
        | {"dimension": dimension, "top": dimension in shares, "share": shares.get(dimension)}
        | {f"{kind}_ratio": ratios.get((dimension, kind)) for kind in _MARKS}
        | {"kl": kls.get(dimension)}
        for dimension in shares | kls
    ]


def plot_rogues(
    layers: Sequence[RogueLayer], correction: Correction, model: str, path: Path
) -> None:
    shares = partial(_draw_shares, centered=correction.needs_sample)
    drawings: list[Callable[[Axes, Sequence[RogueLayer]], None]] = [shares, _draw_survival]
    drawings += [_draw_ablation] if layers[0].ablation else []
    with panels(path, len(drawings), model, correction) as axes:
        for draw, panel in zip(drawings, axes, strict=True):
            draw(panel, layers)
            label_layers(panel)
            panel.set_xlim(layers[0].layer - 0.6, layers[-1].layer + 0.6)
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_shares(panel: "Axes", layers: Sequence[RogueLayer], *, centered: bool) -> None:
    numbers = [layer.layer for layer in layers]
    wholes = np.array([1 if centered else layer.expected_cosine or 0 for layer in layers])
    panel.bar(numbers, wholes, color=GREY, label="all others")
    below = np.zeros(len(layers))
    for place, colour in enumerate((RED, ORANGE, BLUE)):
        tops = [layer.top_dimensions[place] for layer in layers]
        parts = wholes * [top.share or 0 for top in tops]
        bars = panel.bar(numbers, parts, bottom=below, color=colour, label=f"top {place + 1}")
        if len(layers) <= 16:  # More bars are too narrow for a number, as a low one is too flat.
            roomy = parts > 0.06 * wholes.max()
            names = [str(t.dimension) if fits else "" for t, fits in zip(tops, roomy, strict=True)]
            panel.bar_label(bars, names, label_type="center", color="white", fontsize=7)
        below = below + parts
    whole = "Squared length of a state" if centered else "Expected cosine between tokens"
    panel.set_title(f"{whole}, by dimension")


def _draw_survival(panel: "Axes", layers: Sequence[RogueLayer]) -> None:
    numbers = [layer.layer for layer in layers]
    for count, key, colour in zip(REMOVED, _R2_KEYS, (RED, ORANGE, BLUE), strict=True):
        values = np.array([getattr(layer, key) for layer in layers], float)
        panel.plot(numbers, values, "o-", ms=4, color=colour, label=f"top {count}")
    panel.set_ylim(-0.03, 1.03)
    panel.set_title("Variance in cosine that survives (r²) without the top dimensions")


def _draw_ablation(panel: "Axes", layers: Sequence[RogueLayer]) -> None:
    for top, colour, name, shift in ((True, RED, "top", -0.1), (False, BLUE, "ordinary", 0.1)):
        trials = [(at.layer, t.kl) for at in layers for t in at.ablation or () if t.top is top]
        numbers, kls = np.array(trials, float).reshape(-1, 2).T
        panel.plot(numbers + shift, kls, "o", ms=4, alpha=0.7, color=colour, label=name)
    panel.set_yscale("log", nonpositive="mask")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter("")
    panel.set_title("KL divergence of the predictions with one dimension zeroed, in nats")
