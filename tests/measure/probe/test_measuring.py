import math
from itertools import pairwise

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from screener.core.errors import UnsupportedError
from screener.measure.probe.budgets import own_text_budget
from screener.measure.probe.reference import ReferenceText, load_reference
from screener.measure.probe.runtime import batches
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import Window, encode
from screener.measure.probe.tasks import score
from tests.support.models import END, tiny_llama, tiny_tokenizer, trained_llama
from tests.support.probing import REFERENCE, numbers, probe_model

SIZES = {
    "vocab_size": 768,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 1,
}
LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.3}
ARCHITECTURES = {
    "llama": LLAMA_LIKE,
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gemma2": LLAMA_LIKE | {"head_dim": 16, "final_logit_softcapping": 1.5},
    "cohere": LLAMA_LIKE | {"logit_scale": 0.25},
    "granite": LLAMA_LIKE | {"logits_scaling": 3.0},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 3},
    "mamba": {"state_size": 4},
}


def measure(network, tokenizer, reference, family="", room=1 << 32, budget=None):
    model = LanguageModel(network, tokenizer, room=room, tokenizer_family=family)
    return score.measure(model, reference, budget)


def build(kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def by_the_book(model, tokenizer, texts, start=()):
    """One sequence at a time, with whole logits and every pair."""
    bits = size = 0
    distances = []
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        output = model(torch.tensor([[*start, *ids]]), output_hidden_states=True)
        logits = output.logits[0, len(start) : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
        bits += loss.item() / math.log(2)
        size += len(tokenizer.decode(ids[1:]).encode())
        units = torch.nn.functional.normalize(output.hidden_states[-1][0, len(start) :].double())
        cosines = (units @ units.T)[~torch.eye(len(ids), dtype=torch.bool)]
        distances.append(1 - cosines.mean().item())
    return pytest.approx((bits / size, sum(distances) / len(distances)), rel=1e-5)


def headline(values):
    return values["bits_per_byte_prose"], values["hidden_dispersion"]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_values_match_the_models_own_outputs(kind):
    model = build(kind, **ARCHITECTURES[kind])
    expected = by_the_book(model, tiny_tokenizer(), REFERENCE["prose"].passages)
    assert headline(probe_model(model)) == expected


def test_a_start_token_is_read_but_not_measured_and_an_end_token_is_dropped():
    model, tokenizer = tiny_llama(max_position_embeddings=256), tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{END} $A {END}", special_tokens=[(END, 0)]
    )
    expected = by_the_book(model, tokenizer, REFERENCE["prose"].passages, start=[0])
    assert headline(probe_model(model, tokenizer)) == expected


@pytest.mark.parametrize("context", [2, 7, 1024])
@pytest.mark.parametrize("text", ["The end.", "語 and 😀 too", f"  a {END} b\n\tc"])
def test_bytes_are_exactly_those_of_the_scored_tokens(text, context):
    tokenizer = tiny_tokenizer()
    (passage,) = encode(tokenizer, [text], context)
    scored = [token for w in passage.windows for token in w.ids[w.scored_from :]]
    spelled = tokenizer.decode(scored)
    assert text.endswith(spelled)
    assert len(text) - len(spelled) <= 3
    assert passage.scored_bytes == len(spelled.encode())
    assert max(len(window.ids) for window in passage.windows) <= context
    assert tokenizer.eos_token_id not in scored


@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt2", {}), ("roberta", {"is_decoder": True, "intermediate_size": 48})]
)
def test_a_short_table_of_positions_is_respected(kind, settings):
    short = probe_model(build(kind, **settings, max_position_embeddings=16))
    long = probe_model(build(kind, **settings))
    assert short["bits_per_byte_code"] == pytest.approx(long["bits_per_byte_code"], rel=0.01)


def test_readings_carry_their_error_and_basis():
    model = trained_llama()
    readings = measure(model, tiny_tokenizer(), REFERENCE, "family")
    assert list(readings.unchecked) == ["split_markers", "word_likeness"]  # It is a tiny base.
    loss, spread = readings.values["bits_per_byte_code"], readings.values["hidden_dispersion"]
    assert (loss.basis.reference, loss.basis.tokenizer) == (REFERENCE["code"].digest, "")
    assert (spread.basis.reference, spread.basis.tokenizer) == (REFERENCE["prose"].digest, "family")
    assert 0 < loss.stderr < 0.2 * loss.value
    assert 0 < spread.stderr < 0.2 * spread.value


def test_nonfinite_outputs_are_counted_and_spoil_only_their_domain():
    model, tokenizer = tiny_llama(), tiny_tokenizer()
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("~")] = math.nan
    odd = ReferenceText.of(["about ~ five of them", "a clean and longer passage of text"])
    readings = measure(model, tokenizer, REFERENCE | {"odd": odd})
    count = readings.values["nonfinite_outputs"]
    assert (count.value, count.evidence) == (1, "1 in odd")
    assert list(readings.unchecked) == ["split_markers", "word_likeness", "bits_per_byte_odd"]


def test_zero_states_have_a_loss_but_no_dispersion():
    model = tiny_llama()
    model.model.norm.weight.data.zero_()
    readings = measure(model, tiny_tokenizer(), REFERENCE)
    assert "zero" in readings.unchecked["hidden_dispersion"]
    assert readings.get("bits_per_byte_prose") > 3


def test_unknown_tokens_do_not_pass_for_a_low_loss():
    backend = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?")
    readings = measure(tiny_llama(), tokenizer, REFERENCE)
    assert "cannot spell" in readings.unchecked["bits_per_byte_prose"]


def test_tokens_past_the_last_row_are_refused():
    with pytest.raises(UnsupportedError, match="has 300 rows"):
        probe_model(tiny_llama(vocab_size=300))


def test_a_half_precision_model_is_not_passed_off_as_float32():
    with pytest.raises(UnsupportedError, match="computes in float32"):
        probe_model(tiny_llama().bfloat16())


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(UnsupportedError, match="attends to later tokens"):
        probe_model(build("bert", intermediate_size=48, initializer_range=0.2))


def test_neither_all_layers_nor_a_batchs_logits_are_held():
    model, seen = tiny_llama(), {"body": [], "head": []}
    model.model.register_forward_hook(lambda _, __, out: seen["body"].append(out))
    model.lm_head.register_forward_hook(lambda _, __, out: seen["head"].append(out[..., 0].numel()))
    measure(model, tiny_tokenizer(), {"math": load_reference({})["math"]}, room=768 * 256 * 32)
    assert all(set(output) == {"last_hidden_state"} for output in seen["body"])
    assert max(seen["head"]) <= 256 < max(out[0][..., 0].numel() for out in seen["body"])


def test_a_batch_that_runs_out_of_memory_is_halved():
    model, text = tiny_llama(), {"math": load_reference({})["math"]}
    expected, sizes = numbers(measure(model, tiny_tokenizer(), text)), []

    def exhaust(_, inputs):
        sizes.append(inputs[0].numel())
        if inputs[0].numel() > 300:
            torch.empty(2**60, dtype=torch.uint8)

    model.model.embed_tokens.register_forward_pre_hook(exhaust)
    assert numbers(measure(model, tiny_tokenizer(), text)) == pytest.approx(expected)
    failed = [size for size in sizes if size > 300]
    assert len(failed) > 2
    assert all(later <= earlier / 2 for earlier, later in pairwise(failed))


def test_short_rows_of_a_scan_are_batched_by_the_chunks_that_they_fill():
    network = build("mamba2", num_heads=4, head_dim=16, n_groups=1, state_size=8, chunk_size=256)
    rows = [[first, 5, 6, 7] for first in range(10, 250)]
    expected = network.backbone(torch.tensor(rows[-1:])).last_hidden_state[0, :3].detach()
    model, padded = LanguageModel(network, tiny_tokenizer()), []
    network.backbone.layers[0].mixer.register_forward_pre_hook(
        lambda mixer, inputs: padded.append(len(inputs[0]) * mixer.chunk_size)
    )
    found = batches.forward(model, [Window(tuple(row), 0, 1) for row in rows])
    assert max(padded) <= model.batch_tokens
    assert found[-1].states[:3] == pytest.approx(expected.numpy(), abs=1e-5)


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    assert not batches.out_of_memory(RuntimeError("shapes cannot be multiplied"))
    assert batches.out_of_memory(RuntimeError("MPS backend out of memory"))


def test_the_callers_precision_settings_neither_apply_nor_change():
    model = tiny_llama()
    expected = probe_model(model)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert probe_model(model) == expected
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="module")
def by_budget():
    model, text = trained_llama(), load_reference({})
    return {n: measure(model, tiny_tokenizer(), text, budget=n) for n in (1, 2000, 4000, 10**6)}


def test_a_larger_budget_extends_a_smaller_one(by_budget):
    for budget in (2000, 4000):
        assert budget - 300 < by_budget[budget].get("probe_tokens") <= budget
    for name in ("hidden_dispersion", *(f"bits_per_byte_{domain}" for domain in REFERENCE)):
        least, fewer, more, whole = (readings.vectors[name] for readings in by_budget.values())
        assert 3 == len(least) < len(fewer) < len(more) < len(whole)
        for some in (least, fewer, more):
            assert some == pytest.approx(dict(list(whole.items())[: len(some)]), rel=1e-4)


def test_means_over_other_passages_have_another_basis(by_budget):
    for name in ("bits_per_byte_prose", "hidden_dispersion", "rogue_share"):
        digests = [readings.values[name].basis.reference for readings in by_budget.values()]
        assert len(set(digests)) == 4
        assert digests[-1] == load_reference({})["prose"].digest


def test_each_mean_follows_from_its_passages(by_budget):
    readings = by_budget[2000]
    losses, sizes = (readings.vectors[f"bits_per_byte_code{end}"] for end in ("", ".weights"))
    bits = sum(losses[passage] * size for passage, size in sizes.items())
    assert readings.get("bits_per_byte_code") == pytest.approx(bits / sum(sizes.values()))
    spreads = readings.vectors["hidden_dispersion"].values()
    assert readings.get("hidden_dispersion") == pytest.approx(sum(spreads) / len(spreads))
    assert readings.values["probe_tokens"].evidence == "cpu, float32"


def test_the_budget_for_the_users_text_falls_with_size():
    assert [own_text_budget(n * 1e9) for n in (1.5, 3, 6.7, 70)] == [math.inf, 3000, 1500, 1500]


def test_further_statistics_share_the_pass():
    model = LanguageModel(trained_llama(), tiny_tokenizer())
    windows = [p.windows[0] for p in model.encode(REFERENCE["prose"].passages)]
    top = {"top": lambda predictions: predictions.log_probabilities.amax(dim=1)}
    for window, outcome in zip(
        windows, batches.forward(model, windows, batches.LOSS | top), strict=True
    ):
        logits = model.network(torch.tensor([window.ids])).logits[0, :-1].detach()
        assert outcome.by_token["top"] == pytest.approx(logits.log_softmax(1).amax(1), abs=1e-4)
