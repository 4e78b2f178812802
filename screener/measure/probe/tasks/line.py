"""The line task: the loss at base + scale × (tune − base), for a few scales.

A loss that still falls past the tune shows that more of the same training would help. One that is
lowest well before it shows an update that went too far.
"""

from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from screener.core.errors import UnsupportedError
from screener.measure.geometry.dispersion import Estimate, ratio_of_sums
from screener.measure.metrics.line import SCALES, TAKEN, along_line
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.runtime.allotment import Claim, allot
from screener.measure.probe.runtime.batches import Outcome, forward
from screener.measure.probe.runtime.blending import blended
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import Passage
from screener.measure.probe.runtime.prefixes import PrefixTree
from screener.measure.probe.tasks.score import encode_text
from screener.measure.probe.tasks.turn_metrics import answer_bits
from screener.measure.readings import Readings

_TOKENS = 1000  # The same passages are read at each scale, so a few show a small change.
_TASK_SHARE = 4
_PROSE = "prose"
_NEGLIGIBLE = 1e-4
# A smaller update is worth naming if it keeps this much of the gain and of the lost prose.
_GAIN_KEPT, _PROSE_SAVED = 0.85, 0.4

Bits = Mapping[float, NDArray[np.float64]]
"""By scale, each passage's loss."""


def walk_line(
    tune: LanguageModel,
    base: LanguageModel,
    reference: Mapping[str, ReferenceText],
    domain: str | None,
    basis: str,
) -> Readings:
    """With no ``domain``, the task is taken to be the text on which the tune has gained most."""
    if tune.tokenizer_family != base.tokenizer_family:
        raise UnsupportedError("the tune and its base have different tokenizers")
    passages = _choose(tune, reference, domain)
    bits: dict[str, dict[float, NDArray[np.float64]]] = {name: {} for name in passages}

    def read(scale: float) -> None:
        windows = [w for some in passages.values() for each in some for w in each.windows]
        with blended(tune, base, scale):
            outcomes = iter(forward(tune, windows))
        for name, some in passages.items():
            found = [_bits(p, [*islice(outcomes, len(p.windows))], reference[name]) for p in some]
            bits[name][scale] = np.array(found)

    read(0)
    read(1)
    task = domain or min(bits, key=lambda name: bits[name][1].sum() / bits[name][0].sum())
    passages = {name: some for name, some in passages.items() if name in (task, _PROSE)}
    for scale in sorted(set(SCALES) - {0, 1}):
        read(scale)

    readings = Readings()
    for name, some in passages.items():
        size = sum(passage.scored_bytes for passage in some)
        losses = {f"{scale:g}": bits[name][scale].sum() / size for scale in SCALES}
        readings.record_vector(along_line(name), losses)
    _record(task, bits[task], bits.get(_PROSE), readings)
    tokens = len(PrefixTree(w for some in passages.values() for p in some for w in p.windows))
    readings.record(TAKEN, tokens, evidence=task, reference=basis)
    return readings


def _choose(
    model: LanguageModel, reference: Mapping[str, ReferenceText], domain: str | None
) -> dict[str, list[Passage]]:
    claims = {}
    for name, text in reference.items():
        if text.is_choice or (domain and name not in (domain, _PROSE)):
            continue
        if not isinstance(found := encode_text(model, name, text), str):
            readable = [passage for passage in found if passage.windows]
            claims[name] = Claim(readable, _TASK_SHARE if name == domain else 1, required=True)
    if not claims or (domain and domain not in claims):
        raise UnsupportedError(f"it has no {domain or 'reference'} text that the model can read")
    return allot(claims, _TOKENS * (1 if domain else 2))


def _bits(passage: Passage, outcomes: Sequence[Outcome], text: ReferenceText) -> float:
    if text.conversations:
        return answer_bits(passage, outcomes)[0]
    return sum(outcome.bits for outcome in outcomes)


def _fall(bits: Bits, start: float, end: float) -> Estimate:
    """The share by which the loss falls from one scale to another."""
    return ratio_of_sums(bits[start] - bits[end], bits[start])


def _record(task: str, bits: Bits, prose: Bits | None, readings: Readings) -> None:
    gain, further = _fall(bits, 0, 1), _fall(bits, 1, SCALES[-1])
    readings.record("tune_gain", gain.value, stderr=gain.stderr, evidence=task)
    more, size = "an update 1.5 times as large", _percent(abs(further.value))
    if abs(further.value) < max(further.stderr, _NEGLIGIBLE):
        words = f"the {task} loss has levelled off: {more} would hardly change it"
    elif further.value > 0:
        words = f"the {task} loss is still falling: {more} would gain another {size}"
    else:
        words = f"the {task} loss has stopped falling: {more} would raise it by {size}"
    readings.record("headroom", further.value, stderr=further.stderr, evidence=words)

    smaller = [scale for scale in SCALES if 0 < scale < 1]
    best = min(smaller, key=lambda scale: bits[scale].sum())
    over = _fall(bits, 1, best)
    side = "lower" if over.value > 0 else "higher"
    words = f"at {best:g} of this update, the {task} loss is {_percent(abs(over.value))} {side}"
    readings.record("overshoot", over.value, stderr=over.stderr, evidence=words)

    readings.record("prose_regained", 0)
    if prose and gain.value > 0 and (lost := prose[1].sum() - prose[0].sum()) > 0:
        for scale in reversed(smaller):
            kept = _fall(bits, 0, scale).value / gain.value
            back = min(1, (prose[1].sum() - prose[scale].sum()) / lost)
            if kept >= _GAIN_KEPT and back >= _PROSE_SAVED:
                price = f"for {1 - kept:.0%} of the gain" if kept < 1 else f"at no cost in {task}"
                words = f"{back:.0%} of the lost prose comes back at {scale:g} of this update,"
                saved = _fall(prose, 1, scale).value
                readings.record("prose_regained", saved, evidence=f"{words} {price}")


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
