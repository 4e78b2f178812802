"""Tests a tokenizer by what it does: how it splits text, and whether it gives the text back."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from screener.core.conversations import asking
from screener.measure.chat.template import AnswerFrame, ChatTemplate
from screener.measure.faults.counts import record_names
from screener.measure.faults.template import MARKER
from screener.measure.metrics.chat import NO_TEMPLATE
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.readings import Readings
from screener.measure.splits import SAMPLES, Split, record_splits

_ROUND_TRIPS = 8


class _Trip(NamedTuple):
    text: str
    ids: list[int]
    back: str

    @property
    def words(self) -> str:
        return f"{self.text[:40]!r} came back as {self.back[:40]!r}"


def examine_tokenizer(
    model: LanguageModel, domains: Mapping[str, Sequence[str]], readings: Readings
) -> None:
    tokenizer = model.tokenizer
    readers = {"transformers": tokenizer}
    # transformers rebuilds most tokenizers from their class, and other engines go by the file.
    with suppress(Exception):  # The tokenizers library raises bare Exceptions.
        if model.tokenizer_json:
            as_saved = Tokenizer.from_buffer(model.tokenizer_json)
            readers["tokenizer.json"] = PreTrainedTokenizerFast(tokenizer_object=as_saved)
    record_splits({name: _splits(reader) for name, reader in readers.items()}, readings)

    if model.template and model.tokenizer_json:
        record_names(readings, "split_markers", _split_markers(tokenizer, model.template))
    readings.skip(["split_markers"], "it has no tokenizer.json" if model.template else NO_TEMPLATE)

    shares = list(_garbled_shares(tokenizer, domains))
    scripts = [
        trip
        for trip in _spelt(tokenizer, _trips(tokenizer, SAMPLES.values()))
        if not trip.text.isascii()
    ]
    if shares:
        # One domain is enough, since the model may know only one. But no script may turn to noise.
        share, example = max(min(shares), _share(scripts, filter(_gains_letters, scripts)))
        readings.record("garbled_share", share, evidence=example)


def _splits(tokenizer: PreTrainedTokenizerBase) -> dict[str, Split]:
    added = set(tokenizer.get_added_vocab().values()) - {tokenizer.unk_token_id}
    return {
        kind: Split(tuple(tokenizer.convert_ids_to_tokens(trip.ids)), trip.back == trip.text)
        for kind, trip in zip(SAMPLES, _trips(tokenizer, SAMPLES.values()), strict=True)
        if added.isdisjoint(trip.ids)  # A word that was added on purpose rightly splits anew.
    }


def _split_markers(tokenizer: PreTrainedTokenizerBase, template: ChatTemplate) -> list[str]:
    """The markers in a prompt that have a token of their own, and are not read as it."""
    [frame] = template.frames([asking("Hello")])
    text = frame.before + frame.after if isinstance(frame, AnswerFrame) else ""
    vocabulary, read = tokenizer.get_vocab(), tokenizer.encode(text, add_special_tokens=False)
    markers = dict.fromkeys(MARKER.findall(text))
    return [each for each in markers if each in vocabulary and vocabulary[each] not in read]


def _garbled_shares(
    tokenizer: PreTrainedTokenizerBase, domains: Mapping[str, Sequence[str]]
) -> Iterator[tuple[float, str]]:
    for texts in domains.values():
        if trips := _spelt(tokenizer, _trips(tokenizer, texts[:_ROUND_TRIPS])):
            changed = [trip for trip in trips if _is_garbled(trip.text, trip.back)]
            if changed and not _has_capitals(tokenizer):
                changed = [trip for trip in changed if _is_garbled(trip.text.lower(), trip.back)]
            yield _share(trips, changed)


def _trips(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> list[_Trip]:
    given = list(texts)
    encoded = tokenizer(given, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return [
        _Trip(text, ids, str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)))
        for text, ids in zip(given, encoded["input_ids"], strict=True)
    ]


def _spelt(tokenizer: PreTrainedTokenizerBase, trips: Iterable[_Trip]) -> list[_Trip]:
    return [trip for trip in trips if tokenizer.unk_token_id not in trip.ids]


def _share(trips: Sequence[_Trip], garbled: Iterable[_Trip]) -> tuple[float, str]:
    found = list(garbled)
    return (len(found) / len(trips), found[0].words) if found else (0, "")


def _is_garbled(text: str, back: str) -> bool:
    """Many tokenizers rightly lose some spacing, accents and other forms of a character."""
    ours, theirs = ([c for c in _letters(each) if c.isascii()] for each in (text, back))
    return ours != theirs or 2 * len(back.split()) < len(text.split())


def _gains_letters(trip: _Trip) -> bool:
    """A small tokenizer may drop what it cannot spell, but puts nothing else in its place."""
    return not set(_letters(trip.back.lower())) <= set(_letters(trip.text.lower()))


def _letters(text: str) -> Iterator[str]:
    return filter(str.isalnum, unicodedata.normalize("NFKD", text))


def _has_capitals(tokenizer: PreTrainedTokenizerBase) -> bool:
    return any(
        len(p) > 1 and p.isascii() and p.isalpha() and p.istitle() for p in tokenizer.get_vocab()
    )
