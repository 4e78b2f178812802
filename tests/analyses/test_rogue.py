import csv
import io
from pathlib import Path

import numpy as np
import pytest
import torch

from screener.analyses.rogue.dimensions import Share, find_rogues
from screener.analyses.rogue.printing import print_rogues
from screener.core.choices import Correction, Format
from screener.measure.probe.reference import load_reference
from screener.measure.probe.runtime.model import LanguageModel
from tests.support.brute_force import pair_cosines, units
from tests.support.hub import FakeHub
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama

QUICK = ("--passages", 4, "--format", "json")


def encoded(texts):
    return [torch.tensor([ids[:128]]) for ids in tiny_tokenizer()(texts)["input_ids"]]


def test_each_layer_matches_transformers_hidden_states(cli, folder):
    found = cli("rogue", folder, *QUICK).json

    with torch.no_grad():
        passes = [
            trained_llama()(ids, output_hidden_states=True).hidden_states
            for ids in encoded(list(load_reference({})["prose"].passages[:4]))
        ]
    assert [layer["layer"] for layer in found] == [0, 1, 2]
    for layer, parts in zip(found, zip(*passes, strict=True), strict=True):
        rows = torch.cat(parts, dim=1)[0].numpy()
        first, second = np.triu_indices(len(rows), 1)
        products = (units(rows)[first] * units(rows)[second]).mean(axis=0)
        assert layer["expected_cosine"] == pytest.approx(pair_cosines(rows).mean(), abs=1e-5)
        assert layer["top_dimensions"] == [
            {"dimension": d, "share": pytest.approx(products[d] / products.sum(), abs=1e-4)}
            for d in np.argsort(-products)[:5]
        ]
        assert layer["ablation"] is None


def planted():
    """Dimension 7 is large everywhere, 9 on position zero, and 11 on full stops and commas."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    network = GPT2LMHeadModel(GPT2Config(vocab_size=768, n_embd=32, n_layer=2, n_head=2)).eval()
    with torch.no_grad():
        network.transformer.wte.weight[:, 7] = torch.linspace(0.2, 0.5, 768)
        network.transformer.wpe.weight[:, [9, 11]] = 0.05
        network.transformer.wpe.weight[0, 9] = 5
        network.transformer.wte.weight[tiny_tokenizer().convert_tokens_to_ids([".", ","]), 11] = 1
    return LanguageModel(network, tiny_tokenizer())


def test_planted_dimensions_are_found_with_what_they_fire_on(texts):
    (layer,) = find_rogues(planted(), texts["prose"], layers=[0])

    assert layer.top_dimensions[0].dimension == 7
    assert layer.top_dimensions[0].share > 0.8
    assert {(f.dimension, f.on) for f in layer.firing} == {
        (9, "position_zero"),
        (11, "punctuation"),
    }
    assert layer.expected_cosine > 0.7
    assert layer.r2_without_top_3 < 0.1


def test_the_first_line_says_whether_there_are_rogue_dimensions(capsys, texts):
    def answer(model, correction=Correction.NONE):
        found = find_rogues(model, texts["prose"], layers=[0], correction=correction)
        print_rogues(found, correction, Format.TABLE)
        return capsys.readouterr().out.splitlines()[0]

    assert answer(planted()).startswith("In layer 0, dimensions 7, ")
    assert answer(planted(), Correction.STANDARDIZATION).startswith("No rogue dimensions")


@pytest.mark.parametrize(
    ("correction", "lowest", "highest"),
    [
        (Correction.STANDARDIZATION, 0.9, 1),
        (Correction.ALL_BUT_THE_TOP, 0.9, 1),
        (Correction.RANK, 0.9, 1),
        (Correction.MEAN_SUBTRACTION, 0, 0.1),
    ],
)
def test_centering_alone_leaves_a_dimension_that_varies_in_charge(
    texts, correction, lowest, highest
):
    network = tiny_llama()
    with torch.no_grad():
        network.model.embed_tokens.weight[:, 7].normal_(1, 0.5)
    model = LanguageModel(network, tiny_tokenizer())

    (layer,) = find_rogues(model, texts["prose"], layers=[0], correction=correction)

    assert layer.expected_cosine < 0.2
    assert lowest < layer.r2_without_top_1 < highest
    if correction is Correction.MEAN_SUBTRACTION:
        rows = network.model.embed_tokens(torch.cat(encoded(texts["prose"]), 1))[0].detach().numpy()
        share = np.square(units(rows - rows.mean(axis=0))[:, 7]).mean()
        assert layer.top_dimensions[0] == Share(7, pytest.approx(share, abs=1e-5))


def test_ablation_is_the_divergence_of_a_model_without_that_dimension(texts):
    passages = [text[:80] for text in texts["prose"][:4]]
    model = LanguageModel(trained_llama(), tiny_tokenizer())
    first, last = find_rogues(model, passages, layers=[-1, 0], ablate=True)

    def predictions(network):
        return torch.cat([network(ids).logits[0] for ids in encoded(passages)]).log_softmax(dim=1)

    for layer, name in ((first, "model.embed_tokens.weight"), (last, "model.norm.weight")):
        assert [trial.top for trial in layer.ablation] == [True] * 5 + [False] * 5
        assert len({trial.dimension for trial in layer.ablation}) == 10
        for trial in layer.ablation[::9]:
            damaged = trained_llama()
            with torch.no_grad():
                damaged.get_parameter(name)[..., trial.dimension] = 0
                p, q = predictions(model.network), predictions(damaged)
            assert trial.kl == pytest.approx((p.exp() * (p - q)).sum(dim=1).mean().item(), rel=1e-2)


def test_the_other_formats_and_the_plot(cli, folder):
    arguments = ("rogue", folder, "--passages", 2, "--ablate", "--layer", 1)
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").out)))
    table = cli(*arguments, "--plot", "rogue.svg").out

    assert [row["top"] for row in rows] == ["True"] * 5 + ["False"] * 5
    assert f"{rows[0]['dimension']}:{float(rows[0]['share']):4.0%}" in table
    assert f"{float(rows[0]['kl']):.2g}" in table
    assert "KL divergence" in Path("rogue.svg").read_text()


def test_an_adapter_on_the_hub_is_analysed_as_merged(cli, folder, tmp_path):
    import peft

    settings = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"])
    tuned = peft.get_peft_model(trained_llama(), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = cli("rogue", save(tuned.merge_and_unload(), tmp_path / "merged"), *QUICK).json

    with FakeHub() as hub:
        hub.publish("acme/base", folder)
        hub.publish("acme/adapter", tmp_path / "adapter")
        found = cli("rogue", "acme/adapter", "--base", "acme/base", *QUICK).json
        baseless = cli("rogue", "acme/adapter", "--base", "none")

    assert found[-1]["expected_cosine"] == pytest.approx(merged[-1]["expected_cosine"], abs=1e-5)
    assert baseless.code == 3
    assert "--base" in baseless.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layer", 3], "no layer 3. Use 0 to 2"),
        (["--layer", -4], "no layer -4"),
        (["--domain", "law"], "Unknown domain 'law'"),
        (["--reference-text", "prose=empty.txt"], "empty.txt holds no text"),
        (["--reference-text", "prose=short.txt"], "32 or more are needed"),
        (["--plot", "rogue.doc"], "end its name in .png"),
        (["--plot", "nowhere/rogue.png"], "no folder nowhere"),
        (["--device", "tpu"], "not a device"),
    ],
)
def test_a_mistake_gets_one_line(cli, folder, arguments, message):
    Path("empty.txt").write_text("\n")
    Path("short.txt").write_text("Too short.\n")
    outcome = cli("rogue", folder, *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


@pytest.mark.parametrize("command", [["rogue"], ["layers"], ["hardness", "examples.txt"]])
def test_a_diverged_model_is_refused(cli, tmp_path, command):
    Path("examples.txt").write_text("A sentence that is long enough.\n")
    network = tiny_llama()
    network.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    outcome = cli(command[0], save(network, tmp_path / "nan"), *command[1:])
    assert (outcome.code, outcome.out) == (3, "")
    assert "not finite" in outcome.err


def test_zero_states_give_nulls(cli, tmp_path):
    network = tiny_llama()
    network.model.norm.weight.data.zero_()
    last = cli("rogue", save(network, tmp_path / "zero"), *QUICK, "--plot", "zero.svg").json[-1]
    assert last["expected_cosine"] is last["r2_without_top_1"] is None
    assert last["top_dimensions"][0]["share"] is None
    assert cli("rogue", tmp_path / "zero", "--layer", -1).out.startswith("Not known")
