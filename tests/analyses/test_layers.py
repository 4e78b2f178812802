from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from screener.analyses.layers.keys import compare_taps, cut_sequences
from screener.analyses.rogue.dimensions import find_rogues
from screener.measure.probe.runtime.model import LanguageModel
from tests.support.brute_force import pair_cosines
from tests.support.models import save, tiny_tokenizer


def tiny(model_type, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 768, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, **sizes, **settings)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("model_type", "blocks", "norm"),
    [
        ("gpt2", "h", "ln_2"),
        ("llama", "layers", "post_attention_layernorm"),
        ("gpt_neox", "layers", "post_attention_layernorm"),
    ],
)
def test_taps_are_the_mlps_input_and_the_blocks_output(texts, model_type, blocks, norm):
    network = tiny(model_type, intermediate_size=64)
    for name, weight in network.named_parameters():  # Or no tap would differ from its norm.
        if weight.ndim == 1 and name.endswith("weight"):
            weight.data.uniform_(0.1, 3)
    model = LanguageModel(network, tiny_tokenizer())
    rows = compare_taps(model, texts["prose"])

    seen = []
    for block in getattr(network.base_model, blocks):
        for module in (getattr(block, norm), block):
            module.register_forward_hook(lambda _, __, output: seen.append(output[0, -1]))
    with torch.no_grad():
        for window in cut_sequences(model, texts["prose"]):
            network(torch.tensor([window.ids]))
    expected = [1 - pair_cosines(torch.stack(seen[tap::4]).numpy()).mean() for tap in range(4)]

    assert [row.dispersion for row in rows] == pytest.approx(expected, abs=1e-5)
    attention_wins = expected[2] > expected[3]
    assert [row.recommended for row in rows] == [False, False, attention_wins, not attention_wins]


def test_passages_are_not_all_cut_at_their_full_stop(texts):
    model = LanguageModel(tiny("gpt2"), tiny_tokenizer())
    windows = cut_sequences(model, [f"{text}." for text in texts["prose"]])
    assert len({window.ids[-1] for window in windows}) > len(windows) / 2


def test_rows_table_and_plot(cli, folder):
    rows = cli("layers", folder, "--format", "json").json
    corrected = cli("layers", folder, "--format", "json", "--correction", "standardization")
    table = cli("layers", folder, "--plot", "taps.png").out

    assert [(row["layer"], row["tap"]) for row in rows] == [
        (layer, tap) for layer in (1, 2) for tap in ("attention", "feed_forward")
    ]
    (best,) = (row for row in rows if row["recommended"])
    assert f"use block 2's {best['tap']} tap" in table.splitlines()[0]
    assert best["dispersion"] < 0.8
    assert [row["dispersion"] for row in corrected.json] == pytest.approx([1] * 4, abs=0.05)
    assert "every tap is near 1" in corrected.err
    assert Path("taps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("model_type", "settings", "name"),
    [("opt", {"ffn_dim": 64}, "OPTForCausalLM"), ("mamba", {}, "MambaForCausalLM")],
)
def test_blocks_with_no_mlp_are_refused_by_name(cli, tmp_path, texts, model_type, settings, name):
    network = tiny(model_type, **settings)
    outcome = cli("layers", save(network, tmp_path / "model"))

    assert (outcome.code, outcome.err.count("\n")) == (3, 1)
    assert f"taps of {name} were not found" in outcome.err
    assert len(find_rogues(LanguageModel(network, tiny_tokenizer()), texts["prose"][:2])) == 3


def test_one_passage_is_too_few(cli, folder):
    Path("short.txt").write_text("One sentence makes a single passage.\n")
    outcome = cli("layers", folder, "--reference-text", "prose=short.txt")
    assert outcome.code == 2
    assert "makes 1 of the 3 or more passages" in outcome.err


@pytest.mark.public
@pytest.mark.slow
def test_distilgpt2s_attention_tap_is_far_more_dispersed(cli):
    rows = cli("layers", "distilbert/distilgpt2", "--passages", 16, "--format", "json").json

    assert [row["dispersion"] for row in rows[-2:]] == pytest.approx([0.72, 0.12], abs=0.08)
    assert [row["recommended"] for row in rows[-2:]] == [True, False]
