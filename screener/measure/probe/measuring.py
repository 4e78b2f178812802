"""The probe's metrics, all from one forward pass."""

from collections.abc import Mapping, Sequence

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from screener.core.errors import UnsupportedError
from screener.core.text import name_some
from screener.measure.geometry import dispersion
from screener.measure.probe.batches import forward
from screener.measure.probe.model import LanguageModel
from screener.measure.probe.passages import Passage, encode
from screener.measure.probe.reference import ReferenceText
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


def measure(
    network: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    reference: Mapping[str, ReferenceText],
    tokenizer_family: str = "",
) -> Readings:
    """Probe a loaded float32 model in this process. Its training mode is left as it was."""
    was_training = network.training
    try:
        model = LanguageModel(network.eval(), tokenizer)
        readings, nonfinite = Readings(), {}
        for domain, text in reference.items():
            nonfinite[domain] = _measure_domain(model, domain, text, tokenizer_family, readings)
    finally:
        network.train(was_training)
    evidence = name_some(f"{count} in {domain}" for domain, count in nonfinite.items() if count)
    readings.record("nonfinite_outputs", sum(nonfinite.values()), evidence=evidence)
    return readings


def _measure_domain(
    model: LanguageModel, domain: str, text: ReferenceText, family: str, readings: Readings
) -> int:
    """Record one domain's metrics, and return how many of its sequences were not finite."""
    loss = f"bits_per_byte_{domain}"
    wants_states = domain == _STATES_DOMAIN
    metrics = [loss, *_STATE_METRICS] if wants_states else [loss]
    passages = [
        p for p in encode(model.tokenizer, text.passages, model.context_length) if p.windows
    ]
    if not _tokens_usable(model, passages):
        readings.skip(metrics, f"the tokenizer cannot spell the {domain} reference text")
        return 0

    windows = [window for passage in passages for window in passage.windows]
    owners = [number for number, passage in enumerate(passages) for _ in passage.windows]
    bits, states, nonfinite = np.zeros(len(passages)), [], 0
    for index, outcome in forward(model, windows):
        bits[owners[index]] += outcome.bits
        nonfinite += not outcome.finite
        # A passage's later windows are neither independent of its first nor of a like length.
        if wants_states and windows[index] is passages[owners[index]].windows[0]:
            states.append(outcome.states)
    if nonfinite:
        readings.skip(metrics, f"outputs on the {domain} reference text are not finite")
        return nonfinite

    value, stderr = dispersion.ratio_of_sums(bits, [p.scored_bytes for p in passages])
    readings.record(loss, value, stderr=stderr, reference=text.digest)
    if wants_states:
        _record_states(states, text.digest, family, readings)
    return 0


def _tokens_usable(model: LanguageModel, passages: Sequence[Passage]) -> bool:
    ids = [token for p in passages for w in p.windows for token in w.ids[w.text_from :]]
    highest = max((max(w.ids) for p in passages for w in p.windows), default=0)
    if highest >= model.rows:
        raise UnsupportedError(
            f"the tokenizer gives token {highest:,}, but the model has {model.rows:,} rows"
        )
    return bool(ids) and ids.count(model.tokenizer.unk_token_id) <= _MAX_UNKNOWN_SHARE * len(ids)


def _record_states(
    sequences: Sequence[dispersion.States], digest: str, family: str, readings: Readings
) -> None:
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
