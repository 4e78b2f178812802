"""The probe's metrics, all from one forward pass."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import numpy as np

from screener.core.text import name_some
from screener.measure.geometry import dispersion
from screener.measure.metrics.forward import weights_of
from screener.measure.probe.batches import LOSS, Outcome, forward
from screener.measure.probe.model import LanguageModel
from screener.measure.probe.passages import Passage, default_budget, within_budget
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.soundness import Calibration, record_round_trip, watching_activations
from screener.measure.readings import Readings

_STATES_DOMAIN = "prose"
_STATE_METRICS = (
    "hidden_dispersion",
    "hidden_dispersion_across",
    "hidden_dispersion_standardized",
    "rogue_share",
)
# An unknown token stands for any text at no cost, so past this share the loss is flattered.
_MAX_UNKNOWN_SHARE = 0.05

Scored = Mapping[Passage, Sequence[Outcome]]
"""Each passage's outcomes, one for each of its windows."""


def measure(
    model: LanguageModel,
    reference: Mapping[str, ReferenceText],
    tokenizer_family: str = "",
    budget: float | None = None,
    run: Callable[..., list[Outcome]] = forward,
) -> Readings:
    readings, encoded = Readings(), {}
    for domain, text in reference.items():
        passages: Sequence[Passage] = model.encode(text.passages)
        if _spelled(passages, model.tokenizer.unk_token_id):
            encoded[domain] = passages
        else:
            readings.skip(
                _metrics(domain), f"the tokenizer cannot spell the {domain} reference text"
            )
    chosen = within_budget(encoded, budget or default_budget(model.network.num_parameters()))
    windows = [w for passages in chosen.values() for p in passages for w in p.windows]
    calibration, nonfinite = Calibration(chosen), {}
    with watching_activations(model.body, readings):
        outcomes = iter(run(model, windows, {**LOSS, "entropy": calibration}))
    calibration.record(readings)
    record_round_trip(model.tokenizer, {d: reference[d].passages for d in chosen}, readings)

    for domain, passages in chosen.items():
        scored = {p: list(islice(outcomes, len(p.windows))) for p in passages if p.windows}
        nonfinite[domain] = sum(not each.finite for some in scored.values() for each in some)
        if nonfinite[domain]:
            readings.skip(
                _metrics(domain), f"outputs on the {domain} reference text are not finite"
            )
            continue
        # Of the passages that were read, so that a mean is never compared with one over others.
        digest = ReferenceText.of(reference[domain].passages[: len(passages)]).digest
        _record_loss(f"bits_per_byte_{domain}", scored, digest, readings)
        if domain == _STATES_DOMAIN:
            _record_states(scored, digest, tokenizer_family, readings)

    evidence = name_some(f"{count} in {domain}" for domain, count in nonfinite.items() if count)
    readings.record("nonfinite_outputs", sum(nonfinite.values()), evidence=evidence)
    readings.record("probe_tokens", sum(len(w.ids) for w in windows), evidence=model.hardware)
    return readings


def _metrics(domain: str) -> list[str]:
    return [f"bits_per_byte_{domain}", *(_STATE_METRICS if domain == _STATES_DOMAIN else ())]


def _spelled(passages: Sequence[Passage], unknown: int | None) -> bool:
    ids = [token for p in passages for w in p.windows for token in w.ids[w.text_from :]]
    return bool(ids) and sum(token == unknown for token in ids) <= _MAX_UNKNOWN_SHARE * len(ids)


def _record_loss(name: str, scored: Scored, digest: str, readings: Readings) -> None:
    bits = {passage: sum(each.bits for each in some) for passage, some in scored.items()}
    value, stderr = dispersion.ratio_of_sums([*bits.values()], [p.scored_bytes for p in bits])
    readings.record(name, value, stderr=stderr, reference=digest)
    readings.record_vector(name, {p.id: bits[p] / p.scored_bytes for p in bits if p.scored_bytes})
    readings.record_vector(weights_of(name), {p.id: p.scored_bytes for p in bits})


def _record_states(scored: Scored, digest: str, family: str, readings: Readings) -> None:
    # A passage's later windows are neither independent of its first nor of a like length.
    sequences = [some[0].states for some in scored.values()]
    each = {p.id: dispersion.dispersion(some[0].states) for p, some in scored.items()}
    readings.record_vector("hidden_dispersion", each)
    share, dimension = dispersion.rogue_share(sequences)
    estimates = (
        dispersion.dispersion_within(sequences),
        dispersion.dispersion_across(np.stack([states[-1] for states in sequences])),
        dispersion.dispersion_within(dispersion.standardize(sequences)),
        share,
    )
    for name, (value, stderr) in zip(_STATE_METRICS, estimates, strict=True):
        if np.isfinite(value):
            evidence = f"dimension {dimension}" if name == "rogue_share" else ""
            readings.record(
                name, value, stderr=stderr, evidence=evidence, reference=digest, tokenizer=family
            )
    readings.skip(_STATE_METRICS, "the final states are zero, all alike or too few to compare")
