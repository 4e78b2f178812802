"""The score task: the probe's metrics, all from one forward pass over the text and the exam."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import numpy as np

from screener.core.errors import UnsupportedError
from screener.core.text import name_some
from screener.measure.exam.table import ABILITIES
from screener.measure.geometry import dispersion
from screener.measure.metrics.chat import CHAT, NO_TEMPLATE
from screener.measure.metrics.forward import FAILURES, OWN_TEXT, weights_of
from screener.measure.metrics.task import SCORED
from screener.measure.probe.budgets import FIRST_LOOK, FIRST_LOOK_ON_GPU, own_text_budget
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.runtime.allotment import Claim, allot
from screener.measure.probe.runtime.batches import GREEDY, LOSS, Outcome, forward
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import Passage, Window
from screener.measure.probe.runtime.prefixes import PrefixTree
from screener.measure.probe.runtime.turns import Turn, encode_turns
from screener.measure.probe.tasks import turn_metrics
from screener.measure.probe.tasks.exam import Exam
from screener.measure.probe.tasks.profile import Profile
from screener.measure.probe.tasks.soundness import (
    Calibration,
    record_word_likeness,
    watching_activations,
)
from screener.measure.probe.tasks.tokenizer import examine_tokenizer
from screener.measure.probe.tasks.turn_metrics import Scored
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
# Each text's part of the budget, on the scale of the abilities' shares.
_SHARES = {"prose": 330, "math": 150, "code": 150, CHAT: 130}
_OWN_SHARE = 1000
# Some templates write pages of their own. Three of these and their answers fit the least budget.
_LONGEST_INCIDENTAL_PROMPT = 110


def measure(
    model: LanguageModel,
    reference: Mapping[str, ReferenceText],
    budget: float | None = None,
    abilities: Sequence[str] = (),
    run: Callable[..., list[Outcome]] = forward,
    *,
    follow_up: bool = False,
) -> Readings:
    """A ``follow_up`` reads more text, and leaves out what more text would not change."""
    readings = Readings()
    exam, chosen = _prepare(model, reference, budget, abilities, readings)
    texts = {domain: chosen[_loss(domain)] for domain in reference if _loss(domain) in chosen}
    plain = {domain: some for domain, some in texts.items() if not reference[domain].incidental}
    calibration = Calibration(plain)
    profile = Profile(model, [p.windows[0] for p in plain.get(_STATES_DOMAIN, [])[:3] if p.windows])

    tokens = len(PrefixTree(_windows(chosen)))
    pictures = exam.show_pictures(chosen)
    exam.watch_openings(chosen)
    statistics = {**LOSS, **GREEDY, **turn_metrics.STATISTICS}
    statistics |= {"entropy": calibration, "openings": exam.keep_openings}
    with_states = {window for each in texts.get(_STATES_DOMAIN, ()) for window in each.windows[:1]}
    with ExitStack() as watching:
        if not follow_up:
            examine_tokenizer(model, {d: reference[d].passages for d in plain}, readings)
            watching.enter_context(watching_activations(model.body, readings))
            watching.enter_context(profile.watching())
        outcomes = iter(run(model, _windows(chosen), statistics, with_states))
    scored: dict[str, Mapping[Any, Sequence[Outcome]]] = {
        metric: {part: list(islice(outcomes, len(part.windows))) for part in parts if part.windows}
        for metric, parts in chosen.items()
    }
    scored |= pictures

    calibration.record(readings)
    profile.record(readings)
    record_word_likeness(model, readings)
    # A digest covers only the passages read, so means over other text are never compared.
    read = {d: (scored[_loss(d)], reference[d].first(len(some))) for d, some in texts.items()}
    _record_texts(model, read, readings)
    if CHAT in reference:
        unread = readings.unchecked.get(_loss(CHAT), "the chat text holds no turns")
        readings.skip(turn_metrics.TURN_METRICS, unread if model.template else NO_TEMPLATE)
    exam.mark(scored)
    _count_nonfinite(scored, readings)
    readings.record("probe_tokens", tokens, evidence=model.hardware)
    for metric in FAILURES:
        readings.record(metric, 0)
    return readings


def text_windows(
    model: LanguageModel,
    reference: Mapping[str, ReferenceText],
    budget: float | None,
    abilities: Sequence[str],
) -> list[Window]:
    """The part of the reference text that ``measure`` would read."""
    _, chosen = _prepare(model, reference, budget, abilities, Readings())
    return _windows({name: chosen[name] for name in map(_loss, reference) if name in chosen})


def _prepare(
    model: LanguageModel,
    reference: Mapping[str, ReferenceText],
    budget: float | None,
    abilities: Sequence[str],
    readings: Readings,
) -> tuple[Exam, dict[str, list[Any]]]:
    """The exam, and the passages and questions that the budget has room for, by metric."""
    claims = {}
    for domain, text in reference.items():
        if isinstance(found := encode_text(model, domain, text), str):
            readings.skip(_metrics(domain, text), found)
        else:
            share = _SHARES[domain] if text.built_in else _OWN_SHARE
            claims[_loss(domain)] = Claim(found, share, required=True)
    exam = Exam(model, [ABILITIES[name] for name in abilities], readings)
    own = {_loss(domain) for domain, text in reference.items() if not text.built_in}
    return exam, _choose(model, claims | exam.claims, own, budget)


def _windows(chosen: Mapping[str, Sequence[Any]]) -> list[Window]:
    return [window for parts in chosen.values() for part in parts for window in part.windows]


def _choose(
    model: LanguageModel, claims: Mapping[str, Claim], own: set[str], budget: float | None
) -> dict[str, list[Any]]:
    """The user's own text comes on top of the default budget, but within one that they have set."""
    if budget:
        return allot(claims, budget)
    built_in = {metric: claim for metric, claim in claims.items() if metric not in own}
    users = {metric: claim for metric, claim in claims.items() if metric in own}
    if model.device.type == "cuda":
        return allot(built_in, FIRST_LOOK_ON_GPU) | allot(users, math.inf)
    own_budget = own_text_budget(model.network.num_parameters())
    return allot(built_in, FIRST_LOOK) | allot(users, own_budget)


def _record_texts(
    model: LanguageModel, read: Mapping[str, tuple[Scored, ReferenceText]], readings: Readings
) -> None:
    chats = {}
    for domain, (scored, text) in read.items():
        if not scored or not all(each.finite for some in scored.values() for each in some):
            fault = "are not finite" if scored else "are too few"
            reason = f"outputs on the {domain} reference text {fault}"
            readings.skip(_metrics(domain, text), reason)
        elif text.conversations:
            bits = {
                passage: turn_metrics.answer_bits(passage, some)[0]
                for passage, some in scored.items()
            }
            if not text.is_choice:
                _record_loss(_loss(domain), bits, text, readings)
            if not text.built_in:
                turn_metrics.record_task(domain, scored, text, readings)
            if model.template and not isinstance(text.conversations[0].prompt, str):
                chats[domain] = scored, text.digest
        else:
            bits = {passage: sum(each.bits for each in some) for passage, some in scored.items()}
            _record_loss(_loss(domain), bits, text, readings)
            if domain == _STATES_DOMAIN:
                _record_states(scored, text.digest, model.tokenizer_family, readings)
    turn_metrics.record_turns(chats, readings)


def _count_nonfinite(
    scored: Mapping[str, Mapping[Any, Sequence[Outcome]]], readings: Readings
) -> None:
    counts = {
        metric.removeprefix(_loss("")): sum(not o.finite for some in parts.values() for o in some)
        for metric, parts in scored.items()
    }
    evidence = name_some(f"{count} in {name}" for name, count in counts.items() if count)
    readings.record("nonfinite_outputs", sum(counts.values()), evidence=evidence)


def _loss(domain: str) -> str:
    return f"bits_per_byte_{domain}"


def encode_text(model: LanguageModel, domain: str, text: ReferenceText) -> Sequence[Passage] | str:
    """The passages, or the reason that the model cannot read them."""
    if text.incidental and not model.template:
        return NO_TEMPLATE
    if text.conversations:
        try:
            longest = _LONGEST_INCIDENTAL_PROMPT if text.incidental else model.context_length
            passages = encode_turns(model, text.conversations, longest)
        except UnsupportedError as error:
            return f"the {domain} conversations cannot be read: {error}"
    else:
        passages = model.encode(text.passages)
    if not _spelled(passages, model.tokenizer.unk_token_id):
        return f"the tokenizer cannot spell the {domain} reference text"
    return passages


def _metrics(domain: str, text: ReferenceText) -> list[str]:
    names = [_loss(domain), *(_STATE_METRICS if domain == _STATES_DOMAIN else ())]
    return names + [metric.name.format(domain=domain) for metric in SCORED if text.is_task]


def _spelled(passages: Sequence[Passage], unknown: int | None) -> bool:
    """Many tokenizers' unknown token is also a template's marker, so only answers count."""
    spans = (
        w.ids[w.scored_from :][: w.answer_tokens] if isinstance(w, Turn) else w.ids[w.text_from :]
        for passage in passages
        for w in passage.windows
    )
    ids = [token for span in spans for token in span]
    return bool(ids) and sum(token == unknown for token in ids) <= _MAX_UNKNOWN_SHARE * len(ids)


def _record_loss(
    name: str, bits: Mapping[Passage, float], text: ReferenceText, readings: Readings
) -> None:
    value, stderr = dispersion.ratio_of_sums([*bits.values()], [p.scored_bytes for p in bits])
    evidence = "" if text.built_in else OWN_TEXT
    readings.record(name, value, stderr=stderr, evidence=evidence, reference=text.digest)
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
