"""The release gate: the share of a tune, the command's reports, and the GitHub Action."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import peft
import pytest
import torch
import yaml

import screener
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.tasks.compare import compare
from tests.support import layouts, llama_cpp
from tests.support.chats import chat_llama, chat_tokenizer, save_chat
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama
from tests.support.probing import REFERENCE

ROOT = Path(__file__).parents[2]
QUICK = ("--probe-tokens", 600)


def tuned(times=lambda name: 1, size=0.01):
    """Wide enough for a share to show through four bits, whose rounding is nine times the tune."""
    model = tiny_llama(hidden_size=256, intermediate_size=512, num_hidden_layers=4)
    model.bfloat16().float()
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            update = torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
            weight.data += update * times(name) * size * weight.norm().item() / update.norm()
    return model


def as_gguf(model, path, kind, tokenizer=None):
    types = {name: kind for name, each in layouts.gguf_state(model).items() if each.ndim == 2}
    return layouts.save_gguf(model, path, tokenizer or tiny_tokenizer(), types)


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    root = tmp_path_factory.mktemp("origin")
    return save(tuned(lambda _: 0), root / "a" / "base"), save(tuned(), root / "b" / "merged")


def of_weights(source, candidate, **settings):
    diff = screener.diff(source, candidate, depth="weights", **settings)
    return diff, [each for each in diff.objections() if "predictions" not in each]


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize(
    ("times", "share", "words"),
    [
        (lambda name: 1, 1, None),
        (lambda name: 0, 0, "the tune is lost"),
        (lambda name: 2, 2, "applied 2.0 times over"),
        (lambda name: 0.5, 0.5, "not whole"),
        (lambda name: "v_proj" not in name, None, "% in self_attn.v_proj"),
        (lambda name: "3.mlp.up" not in name, None, "mlp.up_proj"),
    ],
)
def test_the_share_of_a_tune_shows_through_rounding(origin, tmp_path, kind, times, share, words):
    base, merged = origin
    diff, objections = of_weights(
        merged, as_gguf(tuned(times), tmp_path / "a.gguf", kind), base=base
    )
    assert share is None or diff.tune.whole.value == pytest.approx(share, abs=0.03)
    assert words in objections[0] if words else objections == []


def test_weight_decay_is_not_taken_for_rounding(origin, tmp_path):
    model = tuned(size=0.003)
    for weight in model.parameters():
        weight.data *= 0.99
    source = save(model, tmp_path / "decayed" / "m")
    diff, objections = of_weights(
        source, as_gguf(model, tmp_path / "a.gguf", "Q4_0"), base=origin[0]
    )
    assert (objections, diff.tune.whole.value) == ([], pytest.approx(1, abs=0.08))


@pytest.mark.parametrize(("size", "passes"), [(0.0015, True), (0.0002, False)])
def test_a_cast_may_drop_a_part_of_a_small_tune_but_not_most(origin, tmp_path, size, passes):
    source = save(tuned(size=size), tmp_path / "a" / "m")
    cast = save(tuned(size=size).bfloat16(), tmp_path / "b" / "m")
    diff, objections = of_weights(source, cast, base=origin[0])
    assert diff.tune.whole.value < 0.95
    assert objections == [] if passes else "rounds it away" in objections[0]


def test_the_base_is_looked_for_and_its_absence_is_said(origin, tmp_path, monkeypatch, cli):
    base, merged = origin
    lost = as_gguf(tuned(lambda _: 0), tmp_path / "lost.gguf", "Q4_0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache := tmp_path / "cache"))
    shown = cli("gate", merged, lost, "--depth", "weights").out
    assert "went unchecked: its base is unknown" in shown

    shutil.copytree(base, cache / "models--org--base" / "snapshots" / "abc")
    shutil.copytree(merged, cache / "models--org--copy" / "snapshots" / "abc")
    assert of_weights(merged, lost)[1] == ["the tune is lost: these are the weights of org/base"]
    shown = cli("gate", merged, as_gguf(tuned(), tmp_path / "a.gguf", "Q4_0"), *QUICK).out
    assert "org/base, which is only a guess" in shown.splitlines()[0]
    assert re.search(r"passes +Q4_0 +unchecked", shown)


def test_a_file_may_not_borrow_what_a_release_must_have(tmp_path):
    source = save_chat(tmp_path / "s" / "m")
    no_tokenizer = save(chat_llama(), tmp_path / "t" / "m", tokenizer=False)
    (shutil.copytree(source, no_config := tmp_path / "c" / "m") / "config.json").unlink()
    whole = layouts.save_gguf(chat_llama(), tmp_path / "f" / "a.gguf", chat_tokenizer())
    no_tokens, no_epsilon = (
        llama_cpp.rewrite(whole, tmp_path / "f" / f"{name}.gguf", {key: None})
        for name, key in (
            ("b", "tokenizer.ggml.tokens"),
            ("c", "llama.attention.layer_norm_rms_epsilon"),
        )
    )
    files = [no_tokenizer, no_config, no_tokens, no_epsilon]
    release = screener.gate(source, files, probe_tokens=600)
    for each, words in zip(
        release.candidates, ["no tokenizer", "no config", "no tokenizer", "epsilon"], strict=True
    ):
        assert words in each.objections[0]


def test_added_tokens_that_no_text_holds_are_compared(tmp_path):
    def saved(name, *added):
        (tokenizer := tiny_tokenizer()).add_tokens(list(added))
        folder = save(tiny_llama(vocab_size=800), tmp_path / name / "m", tokenizer=False)
        tokenizer.save_pretrained(folder)
        return folder

    source = saved("a", "<think>", "</think>")
    assert of_weights(source, saved("same", "<think>", "</think>"), base=False)[1] == []
    for wrong in (saved("swapped", "</think>", "<think>"), saved("gone")):
        assert "id of <think> went from 768" in of_weights(source, wrong, base=False)[1][0]


def test_a_marker_of_the_normal_type_fails(tmp_path):
    right = layouts.save_gguf(chat_llama(), tmp_path / "f" / "a.gguf", chat_tokenizer())
    types = {"tokenizer.ggml.token_type": lambda old: [1] * len(old)}
    wrong = llama_cpp.rewrite(right, tmp_path / "f" / "b.gguf", types)
    good, bad = screener.gate(save_chat(tmp_path / "s" / "m"), [right, wrong]).candidates
    assert good.objections == ()
    assert "token type of <|im_start|> went from special to normal" in bad.objections[0]
    assert "markers_split" in {finding.rule for finding in screener.screen(wrong).findings}


def test_a_quantized_file_is_compared_with_its_base(origin, tmp_path):
    file = as_gguf(tuned(lambda _: 0), tmp_path / "base-Q4_0.gguf", "Q4_0")
    rule = {"name": "near", "severity": "notice", "message": "It is near its base."}
    rule["when"] = "now.body_moved_from_base BETWEEN 0.06 AND 0.12"
    Path("policy.yaml").write_text(yaml.safe_dump({"rules": [rule]}))
    found = screener.screen(file, base=origin[0], depth="weights", policy="policy.yaml")
    assert "near" in {finding.rule for finding in found.findings}
    assert not [reason for reason in found.undecided.values() if "another kind" in reason]


def test_the_source_runs_once_for_all_candidates():
    source, *others = (LanguageModel(trained_llama(), tiny_tokenizer()) for _ in range(3))
    first = compare(source, others[0], REFERENCE, source="same")[1]
    passes = []
    source.network.model.norm.register_forward_hook(lambda *_: passes.append(1))
    again = compare(source, others[1], REFERENCE, due=(False, True), source="same")[1]
    assert (again, passes) == (first, [])
    compare(source, others[1], REFERENCE, due=(False, False), source="another")
    assert passes


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """An adapter, its merge, a right GGUF, and one of the base with a hostile name."""
    root = tmp_path_factory.mktemp("release")
    base = save(trained_llama(), root / "a" / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=0.1, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(trained_llama(), config)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(adapter := root / "b" / "adapter")
    merged = model.merge_and_unload()
    files = (
        save(merged, root / "c" / "merged"),
        as_gguf(merged, root / "dist" / "right Q8_0.gguf", "Q8_0"),
        as_gguf(trained_llama(), root / "dist" / "$(touch ran)|<b>&\x01[x](y).gguf", "Q8_0"),
    )
    return adapter, *files


def test_one_command_checks_a_release_and_writes_its_reports(cli, release):
    reports = ("--markdown", "a.md", "--junit", "a.xml", "--model-card", "card.md")
    outcome = cli("gate", *release, "absent.gguf", *reports, *QUICK)
    assert outcome.code == 1
    assert outcome.out.startswith("The release fails: 2 of 4")

    markdown, card = Path("a.md").read_text(), Path("card.md").read_text()
    assert markdown.startswith("The release fails: 2 of 4")
    assert r"\$(touch ran)\|\<b\>\&\\x01\[x\](y).gguf | fails | Q8_0 |" in markdown
    assert "| right Q8_0.gguf | passes | Q8_0 | 100% |" in card
    assert str(release[0].parents[1]) not in card

    suite = ElementTree.parse("a.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "1", "1"]
    assert "the tune is lost" in suite.find("testcase/failure").get("message")


def test_exit_codes_and_json(cli, release, tmp_path):
    found = cli("gate", *release[:3], "--format", "json", *QUICK)
    assert (found.code, found.json["passed"]) == (0, True)
    assert found.json["candidates"][1]["diff"]["tune"]["by_kind"]["mlp.up_proj"]["value"] > 0.9
    assert cli("gate", *release[:2], "absent.gguf", *QUICK).code == 3
    assert cli("gate", "./absent", release[1]).code == 3
    assert cli("gate", *release[:2], "--max-kl", "-1").code == 2

    (broken := trained_llama()).model.layers[0].mlp.down_proj.weight.data.zero_()
    copies = [save(broken, tmp_path / name / "m") for name in "ab"]
    outcome = cli("gate", *copies, *QUICK)
    assert (outcome.code, "is itself broken" in outcome.out) == (1, True)


def run_action(tmp_path, **inputs):
    """Runs the gate's step as GitHub's runner does, with its inputs put in the environment."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: each.get("default") for name, each in action["inputs"].items()} | inputs
    files = {name: tmp_path / name for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_ACTION_PATH": ROOT, **files}
    for step in action["runs"]["steps"]:
        assert "${{" not in step["run"]
        if "if" in step and inputs["screener"]:
            continue
        given = {
            key: inputs[value.strip("${} ").removeprefix("inputs.")]
            for key, value in step["env"].items()
        }
        environment = os.environ | {key: str(value) for key, value in (runner | given).items()}
        (script := tmp_path / "step.sh").write_text(step["run"])
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            break
    return done, *(path.read_text() if path.exists() else "" for path in files.values())


@pytest.mark.slow
def test_the_action_writes_the_jobs_summary(release, tmp_path):
    adapter, merged, right, _ = release
    given = {"screener": Path(sys.executable).with_name("screener"), "source": adapter}
    candidates, arguments = f"{merged}\r\n\n  {right.parent}/*.gguf\n", "--probe-tokens\n600"
    done, summary, outputs = run_action(
        tmp_path, **given, candidates=candidates, arguments=arguments
    )
    assert (done.returncode, summary[:25]) == (1, "The release fails: 1 of 3"), done.stdout
    assert not Path("ran").exists()
    written = dict(line.split("=", 1) for line in outputs.splitlines())
    assert ElementTree.parse(written["junit"]).find("testsuite").get("failures") == "1"
    assert Path(written["model-card"]).read_text().startswith("## ")

    done, summary, _ = run_action(tmp_path, **given | {"source": "./gone"}, candidates=merged)
    assert (done.returncode, "was not checked" in summary) == (3, True)


@pytest.mark.slow
def test_actionlint_accepts_the_manuals_workflow_and_shellcheck_the_steps(tmp_path):
    tools = Path(sys.prefix) / "actionlint" / "bin"
    if not (tools.exists() or os.environ.get("CI")):
        pytest.skip("It needs actionlint, which .ci/run installs.")
    workflow = (ROOT / "docs" / "gate.md").read_text().partition("```yaml\n")[2].partition("```")[0]
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    (tmp_path / ".github" / "workflows" / "release.yml").write_text(workflow)
    (tmp_path / ".github" / "screener").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path / ".github" / "screener")
    linted = subprocess.run([tools / "actionlint"], capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")
    for step in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]:
        command = [tools / "shellcheck", "--shell=bash", "-"]
        assert (
            subprocess.run(command, input=step["run"], capture_output=True, text=True).stdout == ""
        )
