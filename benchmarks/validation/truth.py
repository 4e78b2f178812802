"""What really happened in each run, from its plan and its held-out loss alone."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from benchmarks.validation.plan import Fault, Run
from benchmarks.validation.workspace import DISPERSION, INFORMATION, Losses

HARM = 0.10
"""Held-out loss this far above its best is harm, whatever caused it."""

COLLAPSE = 0.5
"""A harmed model has collapsed if its states or predictions keep less of their variety."""

RISE = 0.03
"""The training loss shows trouble once a logged value stands this far above the lowest so far."""

UNDER_ADAPTED_SHARE = 0.25
"""A tune is under-adapted if it gains less than this share of what the proper tune gains."""


class Label(StrEnum):
    HEALTHY = "healthy"
    HARMED = "harmed"
    UNDER_ADAPTED = "under-adapted"
    UNTRAINED_TOKENS = "untrained tokens"
    MILD = "mild"
    """A fault was injected and did little. A warning here is neither a hit nor a false alarm."""


@dataclass(frozen=True)
class Truth:
    step: int
    label: Label
    harm: float
    """The most that prose or domain loss stands above its best so far, the base included."""
    gain: float | None
    """How far the declared domain's loss has fallen from the base's."""
    collapsed: bool = False


def label_run(run: Run, losses: Mapping[str, Mapping[int, Losses]]) -> Iterator[Truth]:
    """One for each of the run's own checkpoints. ``losses`` is by run name, then by step."""
    shared = losses[run.trunk.name] if run.trunk else {}
    history = {step: at for step, at in shared.items() if step <= run.start} | {**losses[run.name]}
    for step in run.saves:
        so_far = [at for earlier, at in history.items() if earlier <= step]
        domains = history[step].keys() - {DISPERSION, INFORMATION}
        harm = max(_rise([at[d] for at in so_far]) for d in domains)
        gain = _gain(history, step, run.domain)
        # Random weights have more dispersion than any trained ones, so the best model is the mark.
        best, now = min(so_far, key=lambda at: at["prose"]), history[step]
        narrowed = any(now[key] < COLLAPSE * best[key] for key in now.keys() - domains)
        collapsed = narrowed and _rise([at["prose"] for at in so_far]) >= HARM
        yield Truth(step, _label(run, harm, gain, losses), harm, gain, collapsed)


def loss_shows_at(training_losses: Mapping[int, float]) -> int | None:
    """The step at which someone who watched the training loss would see it diverge."""
    steps, losses = [*training_losses], [*training_losses.values()]
    return next((step for n, step in enumerate(steps) if _rise(losses[: n + 1]) >= RISE), None)


def _label(
    run: Run, harm: float, gain: float | None, losses: Mapping[str, Mapping[int, Losses]]
) -> Label:
    if harm >= HARM:
        return Label.HARMED
    if run.fault is None:
        return Label.HEALTHY
    if run.fault in (Fault.FROZEN_TOKENS, Fault.UNSEEN_TOKENS):
        return Label.UNTRAINED_TOKENS
    if gain is not None and run.control:
        proper = losses[run.control]
        if gain < UNDER_ADAPTED_SHARE * (_gain(proper, max(proper), run.domain) or 0):
            return Label.UNDER_ADAPTED
    return Label.MILD


def _rise(series: list[float]) -> float:
    finite = [loss for loss in series if math.isfinite(loss)]
    return series[-1] / min(finite) - 1 if math.isfinite(series[-1]) else math.inf


def _gain(history: Mapping[int, Losses], step: int, domain: str | None) -> float | None:
    return 1 - history[step][domain] / history[0][domain] if domain else None
