"""The profile by layer, against what transformers itself gives, and the rules that read it."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GraniteMoeConfig

import screener
from screener.measure.geometry.dispersion import dispersion
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.tasks.score import measure
from tests.support.models import save, tiny_llama, tiny_tokenizer, train, trained_llama
from tests.support.probing import REFERENCE


def vectors(model, reference=REFERENCE):
    return measure(LanguageModel(model, tiny_tokenizer()), reference).vectors


def mixture():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 768}
    config = GraniteMoeConfig(**sizes, num_attention_heads=2, num_local_experts=8)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def test_states_and_attention_are_those_of_each_passage_alone():
    model = trained_llama()
    found = vectors(model)
    windows = [
        passage.windows[0].ids[:128]
        for passage in LanguageModel(model, tiny_tokenizer()).encode(REFERENCE["prose"].passages)
    ]
    with torch.no_grad():
        states = [model(torch.tensor([w]), output_hidden_states=True) for w in windows]
    expected = sum(dispersion(each.hidden_states[1][0, 1:].numpy()) for each in states) / 3
    assert found["layer_dispersion"]["0"] == pytest.approx(expected, rel=1e-4)

    model.set_attn_implementation("eager")
    by_softmax = vectors(model)["layer_attention_logit"]
    assert found["layer_attention_logit"] == pytest.approx(by_softmax, rel=1e-4)
    model.model.layers[-1].self_attn.q_proj.weight.data *= 10
    *same, last = vectors(model)["layer_attention_logit"].values()
    assert [*same, last / 10] == pytest.approx([*by_softmax.values()], rel=1e-4)


def test_each_expert_has_its_load_and_its_output():
    model = mixture()
    before = vectors(model)
    assert sum(before["expert_load"][f"1.{n}"] for n in range(8)) == pytest.approx(2)
    model.model.layers[1].block_sparse_moe.experts.down_proj.data[5] *= 100
    after = vectors(model)
    grown = {
        name: size / before["expert_output"][name] for name, size in after["expert_output"].items()
    }
    assert grown == pytest.approx(dict.fromkeys(grown, 1) | {"1.5": 100}, rel=1e-3)


def test_a_router_that_sends_all_tokens_one_way_is_named():
    model = mixture()
    model.model.layers[1].block_sparse_moe.router.weight.data.zero_()
    variety = screener.screen(save(model, Path("model"))).measurement.readings.values
    assert variety["expert_variety"].value == pytest.approx(1)
    assert variety["expert_variety"].evidence.startswith("layer 1 uses 2.0 of its 8 experts")


@functools.cache
def _settled():
    return train(trained_llama(), steps=200, learning_rate=3e-3)


def sharpened(factor):
    model = copy.deepcopy(_settled())
    attention = model.model.layers[1].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data *= factor**0.5
    return model


def test_growing_attention_logits_name_their_layer_and_are_charted(cli):
    save(sharpened(1), Path("run/checkpoint-1000"))
    save(sharpened(25), Path("run/checkpoint-1100"))
    findings = {f["rule"]: f for f in cli("check", "run", "--format", "json").json[-1]["findings"]}
    assert "in layer 1, the largest attention logit is" in findings["layer_unstable"]["message"]
    cli("report", "--html", "page.html")
    assert (
        '<b>Largest attention logit</b> <small class="note">Layer 1,'
        in Path("page.html").read_text()
    )


def test_growth_in_step_with_the_runs_age_is_quiet():
    save(sharpened(1), Path("run/checkpoint-100"))
    save(sharpened(25), Path("run/checkpoint-10000"))
    assert "layer_unstable" not in {finding.rule for finding in screener.screen("run").findings}


def test_a_diff_names_the_first_layer_that_departs():
    model = tiny_llama(num_hidden_layers=5)
    save(model, Path("a"))
    assert screener.diff("a", save(model, Path("copy"))).departure is None
    model.model.layers[3].mlp.down_proj.weight.data *= -30
    assert screener.diff("a", save(model, Path("b"))).to_json()["departure"]["layer"] == 3
