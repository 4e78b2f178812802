import json
import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import screener
from screener import Finding, Severity
from screener.core.choices import Format
from screener.diffing import comparison
from screener.diffing.changes import LossChange, SettingChange, TensorChange
from screener.diffing.rounding import allowance
from screener.diffing.tensors import compare_tensors
from screener.measure.measurer import Measurer
from screener.measure.probe.prober import Prober
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.prefixes import PrefixTree
from screener.measure.probe.tasks.compare import compare
from screener.reports.diff import print_diff, render_diff
from tests.support import layouts
from tests.support.chats import save_chat
from tests.support.hub import FakeHub
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama
from tests.support.probing import CPU, REFERENCE, checkpoint_at

DOWN = "model.layers.1.mlp.down_proj.weight"
WEIGHTS = ("--depth", "weights")


@pytest.fixture(scope="module")
def diff():
    return partial(screener.diff, probe_tokens=600, device="cpu")


@pytest.fixture(scope="module")
def copied(diff, tmp_path_factory):
    return diff(*(save(trained_llama(), tmp_path_factory.mktemp("run") / "m") for _ in "ab"))


@pytest.fixture
def a(tmp_path):
    return save(trained_llama(), tmp_path / "first" / "a")


@pytest.fixture
def b(tmp_path):
    return tmp_path / "second" / "b"


def scaled(name, factor):
    model = trained_llama()
    model.get_parameter(name).data *= factor
    return model


def four_bits(change):
    return TensorChange(DOWN, change, dtype="Q4_K", allowance=allowance("Q4_K"))


def moved(tensors, beyond=0):
    return {t.name: t.relative_change for t in tensors if t.relative_change > beyond}


def tensors_of(a, b):
    tensors, unchecked, *_ = compare_tensors(checkpoint_at(a), checkpoint_at(b), threads=1)
    assert not unchecked
    return tensors


def divergence_of(models):
    return compare(*models, REFERENCE)[1]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_a_bfloat16_cast_passes_the_gate(cli, a, b, tmp_path):
    save(trained_llama().bfloat16(), b)
    outcome = cli(
        "diff", a, b, "--same", "--probe-tokens", 600, "--format", "json", "--html", "page.html"
    )

    found = outcome.json
    assert outcome.code == 0
    assert list(found) == [
        "settings",
        "tensors",
        "tune",
        "tune_doubt",
        "loss_change",
        "exam",
        "departure",
        "kl",
        "top1_agreement",
        "findings",
    ]
    assert found["settings"] == []
    assert {tuple(each) for each in found["tensors"]} == {("name", "relative_change")}
    assert all(0 < each["relative_change"] < 2**-8 for each in found["tensors"])
    losses = {domain: list(change) for domain, change in found["loss_change"].items()}
    assert losses == {domain: ["value", "stderr"] for domain in ("prose", "math", "code")}
    assert 0 < found["kl"] < 1e-4
    assert "behave alike" in outcome.err
    assert "behave alike" in (tmp_path / "page.html").read_text()
    assert not screener.history()  # Its measurements are stored, and no verdict is.


def test_the_figures_are_those_of_the_two_models_in_memory():
    networks, heads = (trained_llama(), scaled(DOWN, -1)), []
    # So little room that the logits come in many chunks, and the windows in many batches.
    models = [LanguageModel(network, tiny_tokenizer(), room=1 << 21) for network in networks]
    rows, passes = [], []
    for text in REFERENCE.values():
        for window in (w for p in models[0].encode(text.passages) for w in p.windows):
            with torch.no_grad():
                logits = [each(torch.tensor([window.ids])).logits[0] for each in networks]
            rows.append(torch.stack(logits)[:, window.scored_from - 1 : -1].log_softmax(-1))
    p, q = torch.cat(rows, dim=1).double()
    for network in networks:
        network.model.norm.register_forward_hook(lambda _, x, y: passes.append(y.shape[1]))
    networks[0].lm_head.register_forward_hook(lambda _, x, y: heads.append(y.shape[1]))

    found = divergence_of(models)

    assert found.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)
    assert found.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean())
    tokens = len(
        PrefixTree(
            w for t in REFERENCE.values() for p in models[0].encode(t.passages) for w in p.windows
        )
    )
    assert sum(passes) == pytest.approx(2 * tokens, rel=0.01)
    assert sum(heads) == pytest.approx(2 * len(p), rel=0.01)


def test_damage_is_located_measured_and_judged(diff, a, b, capsys):
    found = diff(a, save(scaled(DOWN, -30), b))

    assert moved(found.tensors) == {DOWN: pytest.approx(31)}
    loss, name = found.loss_change["prose"], "bits_per_byte_prose"
    assert loss.value == pytest.approx(found.b.metrics[name] - found.a.metrics[name])
    assert 0 < 3 * loss.stderr < loss.value
    seen = [c for finding in found.findings for c in finding.comparisons]
    assert any(c.baseline_checkpoint == found.a.checkpoint for c in seen)
    assert not found.same

    print_diff(found, found.objections(), Format.TABLE)
    lines = capsys.readouterr().out.splitlines()
    assert ["mlp.down_proj", "··██", "3100%"] in map(str.split, lines)
    assert ["mlp.up_proj", "····", "0%"] in map(str.split, lines)


class SmallBudget(Prober):
    """Gives tiny models the budget of large ones, and notes its tasks."""

    def __init__(self):
        super().__init__(CPU)
        self.tasks = []

    def run(self, task, *checkpoints, **options):
        self.tasks.append(task)
        if "budget" in options:
            options["budget"] = options["budget"] or 600
        return super().run(task, *checkpoints, **options)


def under_rule(a, b, condition, message="It fired."):
    """The diff under a policy of one rule, and the probe's tasks."""
    rule = {"name": "mine", "severity": "warning", "when": condition, "message": message}
    Path("policy.yaml").write_text(json.dumps({"extends": [], "rules": [rule]}))
    with Measurer(CPU, prober := SmallBudget()) as measurer:
        return comparison.compare(str(a), str(b), {"policy": "policy.yaml"}, measurer), prober.tasks


def test_a_verdict_near_its_bar_gets_a_closer_look(a, b):
    save(scaled(DOWN, 0.5), b)
    loss = "bits_per_byte_prose"
    far, tasks = under_rule(a, b, f"now.{loss} > 9 * base.{loss}")
    assert tasks == ["compare"]

    bar = far.b.metrics[loss] / far.a.metrics[loss]
    near, tasks = under_rule(a, b, f"now.{loss} > {bar} * base.{loss}")
    assert tasks == ["compare", "score", "score"]
    assert near.b.probe["tokens"] > 4000 > far.b.probe["tokens"]
    assert near.loss_change.keys() == far.loss_change.keys()


def test_a_finding_that_asks_for_answers_gets_them(a, b):
    message = "It said: {evidence.sample_answers}"
    found, tasks = under_rule(save_chat(a), save_chat(b), "now.probe_tokens > 0", message)
    assert tasks == ["compare", "generate", "generate"]
    assert "it answered" in found.findings[0].message


def test_models_on_the_hub_give_what_their_folders_give(diff, a, b):
    on_disk = diff(a, save(scaled(DOWN, 2), b))
    with FakeHub() as hub:
        hub.publish("org/m", a)
        commit = hub.publish("org/m", b, branch="tuned")
        for found in (diff("org/m", "org/m@tuned"), diff(a, "org/m@tuned")):
            assert (found.b.revision, found.unchecked) == (commit, {})
            assert moved(found.tensors) == {DOWN: pytest.approx(1)}
            assert (found.kl, found.loss_change) == (on_disk.kl, on_disk.loss_change)


def test_gguf_is_compared_under_transformers_names_and_by_its_own_settings(diff, a):
    model = trained_llama()
    edit(a / "generation_config.json", eos_token_id=[0, 7])
    types = {name: "Q8_0" for name, weight in layouts.gguf_state(model).items() if weight.ndim == 2}
    found = diff(a, layouts.save_gguf(model, a.parent / "q8" / "m.gguf", tiny_tokenizer(), types))
    assert found.objections() == []
    assert {t.name for t in found.tensors} == set(model.state_dict())
    assert 0.002 < found.tensors[0].relative_change < 0.01

    model.config.rms_norm_eps = 0.01
    beside = layouts.save_gguf(model, a / "m.gguf", tiny_tokenizer())
    settings = diff(a, beside, depth="sample").to_json()["settings"]
    assert {"key": "rms_norm_eps", "a": 1e-6, "b": 0.01} in settings


def test_an_adapter_is_put_on_its_own_base_and_not_on_its_merge(diff, a, b, tmp_path):
    adapter = layouts.write_adapter(tmp_path / "third" / "adapter", str(a), value=0.1)
    merged = trained_llama()
    merged.model.layers[0].self_attn.q_proj.weight.data += 2 * 0.1**2
    found = diff(save(merged, b), adapter)
    assert (moved(found.tensors, 1e-6), found.objections()) == ({}, [])

    edit(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert moved(diff(adapter, b, base=a, depth="weights").tensors, 1e-6) == {}
    guessed = diff(a, adapter, depth="weights")
    assert list(moved(guessed.tensors)) == ["model.layers.0.self_attn.q_proj.weight"]
    assert "took its base from" in guessed.notes[0]


def test_a_bare_state_dict_with_wrapped_names_and_its_tied_head_saved(diff, a, b):
    model = tiny_llama(tie_word_embeddings=True)
    b.mkdir(parents=True)
    torch.save(
        {f"module.net._orig_mod.{n}": t.clone() for n, t in model.state_dict().items()},
        b / "last.pt",
    )
    found = diff(save(model, a), b / "last.pt")
    assert (moved(found.tensors), found.kl, found.objections()) == (
        {},
        pytest.approx(0, abs=1e-6),
        [],
    )


def test_fused_experts_pair_with_separate_ones(a, b):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 768, "num_local_experts": 3}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **counts))
    save(model, a)
    model.model.layers[0].mlp.experts.gate_up_proj.data[2, 16:] *= 1.5
    rewrite(save(model, b), lambda _: model.state_dict())
    expert = "model.layers.0.block_sparse_moe.experts.2.w3.weight"
    assert moved(tensors_of(a, b)) == {expert: pytest.approx(0.5)}


@pytest.mark.parametrize("name", ["bitsandbytes-4bit", "compressed-fp8", "compressed-int4"])
def test_quantized_weights_are_expanded(tmp_path, name):
    pair = (layouts.copy_written(each, tmp_path / each) for each in ("untied", name))
    assert 0.01 < tensors_of(*pair)[0].relative_change < 0.2


def test_a_body_without_its_prefix_and_with_old_buffers(a, b):
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=768)
    model = transformers.GPT2LMHeadModel(config)
    old = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    rewrite(save(model, a), lambda _: old)
    tensors = tensors_of(a, save(model, b))
    assert (moved(tensors), len(tensors)) == ({}, len(old) - 1)


def test_other_tokenizers_get_the_loss_change_and_no_kl(diff, a, b):
    found = diff(a, save(tiny_llama(vocab_size=400), b, tokenizer=tiny_tokenizer(400)))
    assert found.loss_change["prose"].value > 0
    assert (found.kl, found.top1_agreement) == (None, None)
    assert "different tokenizers" in found.unchecked["The predictions"]
    assert not found.same


def test_added_rows_are_left_out_of_the_comparison(a, b):
    model = trained_llama()
    model.resize_token_embeddings(776)
    assert moved(tensors_of(save(model, b), a)) == {}
    both = [LanguageModel(each, tiny_tokenizer()) for each in (model, trained_llama())]
    assert divergence_of(both).kl == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "objection"),
    [
        ({}, None),
        ({"kl": 0.02, "tensors": [TensorChange(DOWN, 0.01)]}, None),
        ({"kl": 0.04}, "KL is 0.04"),
        ({"kl": 0.001, "tensors": [TensorChange(DOWN, 1.4)]}, None),
        ({"kl": 0.02, "tensors": [TensorChange(DOWN, 1.4)]}, "more than rounding"),
        ({"kl": 0.02, "tensors": [TensorChange(DOWN, 0.01, patterned=True)]}, "more than rounding"),
        ({"kl": 0.02, "tensors": [TensorChange(DOWN, 0.002, patterned=True)]}, None),
        ({"kl": 0.01, "top1_agreement": 0.01}, "top-1 agreement"),  # Two untrained models.
        ({"tensors": [TensorChange("visual.patch.weight", 2)]}, "text cannot show"),
        ({"kl": 0.4, "top1_agreement": 0.7, "tensors": [four_bits(0.08)]}, None),
        ({"kl": 1.4, "tensors": [four_bits(0.08)]}, "KL is 1.4"),
        ({"tensors": [four_bits(0.3)]}, "(Q4_K explains 21.0%)"),
        ({"tensors": [four_bits(0.08), TensorChange("norm", 0.01)]}, "norm by 1.0%"),
        ({"loss_change": {"prose": LossChange(0.2, 0.01), "math": LossChange(0.3, 0.01)}}, None),
        ({"loss_change": {"prose": LossChange(0, 0.01), "math": LossChange(0.5, 0.01)}}, "math"),
        ({"loss_change": {"prose": LossChange(0, 0.01), "math": LossChange(0.5, 0.3)}}, None),
        ({"settings": [SettingChange("rope_theta", 10_000, 11_000)]}, "differ: rope_theta"),
        ({"settings": [SettingChange("model_type", "mistral", "llama")]}, None),
        ({"unchecked": {DOWN: "only in A"}}, "could not be compared"),
    ],
)
def test_the_gate(copied, changes, objection):
    objections = replace(copied, **changes).objections()
    assert [objection in each for each in objections] == ([True] if objection else [])


def test_a_tune_is_told_from_rounding(a, b):
    torch.manual_seed(0)
    up, update = DOWN.replace("down", "up"), torch.randn(32, 8) @ torch.randn(8, 64) / 1000
    shutil.copytree(a, b)
    rewrite(b, lambda t: t | {DOWN: t[DOWN] + update, up: t[up].round(decimals=2)})
    changed = {t.name: t.patterned for t in tensors_of(a, b) if t.relative_change}
    assert changed == {DOWN: True, up: False}


@pytest.mark.parametrize(
    ("rule", "severity"),
    [("wrapper_prefix", Severity.CRITICAL), ("untrained_tokens", Severity.WARNING)],
)
def test_only_a_finding_that_is_new_fails_the_gate(copied, rule, severity):
    broken = replace(copied.b, findings=(Finding(rule, severity, ""),))
    assert not replace(copied, b=broken).same
    assert replace(copied, a=broken, b=broken).same


@pytest.mark.parametrize(
    ("name", "values", "why"),
    [
        (DOWN, torch.full((32, 64), math.nan), "the values are not finite"),
        (DOWN, torch.ones(32, 65), "the shapes differ"),
        (DOWN, torch.ones(32, 64, dtype=torch.int8), "codes that cannot be expanded differ"),
        ("v_head.summary.weight", torch.ones(1, 32), "only in B"),
    ],
)
def test_a_tensor_that_cannot_be_compared_says_why(a, b, name, values, why):
    rewrite(shutil.copytree(a, b), lambda state: state | {name: values})
    tensors, unchecked, *_ = compare_tensors(checkpoint_at(a), checkpoint_at(b), threads=1)
    assert (tensors[-1], unchecked) == (TensorChange(name, None), {name: why})


def test_a_model_that_cannot_be_run_leaves_the_other_probed(diff, a, b):
    edit(shutil.copytree(a, b) / "config.json", model_type="homemade")
    found = diff(a, b)
    assert (found.a.depth, found.loss_change, found.same) == ("probe", {}, False)
    assert "homemade" in found.unchecked["The predictions"]


def test_exit_codes(cli, a, b):
    shallow = cli("diff", a, a, *WEIGHTS, "--same")
    assert (shallow.code, "needs depth probe" in shallow.out) == (1, True)
    assert cli("diff", a, a, "--max-kl", "0.1").code == 2
    assert cli("diff", a, b, *WEIGHTS, "--same").code == 3
    with pytest.raises(screener.ScreenerError, match="no file or folder"):
        screener.diff(b, a)


def test_names_stay_text(copied, capsys):
    found = replace(copied, tensors=[TensorChange("<img src=x>\x1b[2J.7.[red]kind", None)])
    print_diff(found, None, Format.TABLE)
    page, printed = render_diff(found, None), capsys.readouterr().out
    assert ("<img" in page, "&lt;img" in page) == (False, True)
    assert ("\x1b" in printed, "[red]kind" in printed) == (False, True)


def test_a_diff_reuses_what_is_stored_and_a_check_reuses_the_diffs(cli, a, b, monkeypatch):
    save(scaled(DOWN, 1.5), b)
    fresh = cli("diff", a, b, "--db", ":memory:", "--format", "json").json
    cli("check", a, "--base", "none")
    calls, real = [], Prober.run

    def noting(prober, task, *checkpoints, **options):
        calls.append((task, options.get("due")))
        return real(prober, task, *checkpoints, **options)

    monkeypatch.setattr(Prober, "run", noting)
    for _ in range(2):
        again = cli("diff", a, b, "--format", "json").json
        assert again["kl"] == pytest.approx(fresh["kl"], rel=1e-3)
        assert again["departure"] == pytest.approx(fresh["departure"], rel=1e-3)
    cli("check", b, "--base", "none")
    assert calls == [("compare", [False, True]), ("compare", [False, False])]


def test_a_diff_stores_no_probe_of_a_model_that_does_not_load(cli, a, b):
    config = save(trained_llama(), b) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert "unloadable" in cli("diff", a, b).out
    assert cli("check", b, "--base", "none").code == 1
