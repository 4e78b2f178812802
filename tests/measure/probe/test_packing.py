"""Sequences that share one row, and answers from drafts, against plain transformers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, DiffLlamaConfig, Lfm2Config, MistralConfig

from screener.measure.probe.runtime import drafting
from screener.measure.probe.runtime.batches import forward
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import Window
from tests.support.models import tiny_llama, tiny_tokenizer

SIZES = {"vocab_size": 768, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
# Few tokens, so that prefixes are often shared.
SEQUENCES = st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=40), min_size=1, max_size=12)


def opened(config=None):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config) if config else tiny_llama(**SIZES)
    return LanguageModel(network, tiny_tokenizer())


@pytest.fixture(scope="module")
def model():
    return opened()


def assert_losses_are_transformers(model, sequences):
    windows = [Window(tuple(ids), len(ids), len(ids) // 2) for ids in sequences]
    for window, outcome in zip(windows, forward(model, windows), strict=True):
        ids, first = torch.tensor(window.ids), window.scored_from
        logits = model.network(ids[None]).logits[0, first - 1 : -1].detach()
        expected = torch.nn.functional.cross_entropy(logits, ids[first:], reduction="none")
        assert outcome.by_token["nats"] == pytest.approx(expected.numpy(), abs=1e-4)


@given(SEQUENCES, st.sampled_from([10**5, 10**9]))
def test_a_packed_pass_gives_each_sequence_its_own_loss(model, sequences, room):
    model.room = room
    assert model.can_pack(40)
    assert_losses_are_transformers(model, sequences)


@pytest.mark.parametrize(
    "config",
    [
        MistralConfig(**SIZES, sliding_window=8),
        Lfm2Config(**SIZES, layer_types=["conv", "full_attention"]),
    ],
    ids=["a sliding window", "a convolution"],
)
def test_a_model_whose_tokens_meet_in_other_ways_is_padded(config):
    model = opened(config)
    assert not model.can_pack(30)
    assert_losses_are_transformers(model, [[*range(1, 31)], [*range(1, 9), *range(50, 60)]])


def greedy(model, prompt, count):
    ids = model.network.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt) :].tolist()


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 767)), min_size=3, max_size=3))
def test_a_draft_never_changes_an_answer(model, mistakes):
    prompts = [(5, 6, 7, 8), (5, 6, 9), (11,)]
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    drafts = [[*e[:at], token, *e[at:]] for e, (at, token) in zip(expected, mistakes, strict=True)]
    drafting._ANSWERED.clear()
    assert drafting.answer(model, prompts, drafts, (), 12) == expected


def test_an_answer_that_was_given_before_takes_one_pass():
    model, prompts, passes = opened(), [(21, 22, 23)], []
    first = drafting.answer(model, prompts, [()], (), 20)
    model.body.norm.register_forward_hook(lambda *_: passes.append(1))
    assert (drafting.answer(model, prompts, [()], (), 20), len(passes)) == (first, 1)
    assert first == [greedy(model, prompts[0], 20)]


def test_a_layer_that_attends_twice_remembers_each_turn_apart(monkeypatch):
    monkeypatch.setattr(drafting, "_REMEMBERED_BYTES", 1)
    model, prompts = opened(DiffLlamaConfig(**SIZES | {"num_key_value_heads": 2})), [(5, 6), (9, 8)]
    assert model.can_pack(8)
    expected = [greedy(model, prompt, 6) for prompt in prompts]
    assert drafting.answer(model, prompts, [(), ()], (), 6) == expected
