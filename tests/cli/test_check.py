import csv
import io
import json
import shutil
import subprocess
import sys

import pytest

import screener
from tests.support.models import save, trained_llama

QUICK = ("--depth", "embeddings")


@pytest.fixture
def model(tmp_path):
    save(trained_llama(), tmp_path / "good")
    return "good"


@pytest.fixture
def broken(tmp_path):
    model = trained_llama()
    model.lm_head.weight.data[-1, 0] = float("nan")
    save(model, tmp_path / "broken")
    return "broken"


def test_a_full_check_gives_every_metric_a_value_or_a_reason(cli, model):
    outcome = cli("check", model, "--format", "json")

    (result,) = outcome.json
    assert outcome.code == 0
    assert (result["checkpoint"], result["depth"], result["verdict"]) == ("good", "probe", "ok")
    missing = {name for name, value in result["metrics"].items() if value is None}
    assert missing == set(result["unchecked"])
    due = {name for name, why in result["unchecked"].items() if "no chat template" not in why}
    assert due == {
        "input_capacity_log10",
        "output_capacity_log10",
        "ability_vision",
        "expert_variety",
        "word_likeness",
    }
    assert (
        0 < result["metrics"]["hidden_dispersion_stderr"] < result["metrics"]["hidden_dispersion"]
    )


def test_a_shallow_check_says_what_it_did_not_see(cli, model):
    assert "loss, collapse and the other tensors are unchecked" in cli("check", model, *QUICK).out
    (result,) = cli("check", model, *QUICK, "--format", "json").json
    assert result["unchecked"]["bits_per_byte_prose"] == "needs depth probe"


def test_the_table_fits_80_columns_and_explains_findings(cli, model, broken):
    outcome = cli("check", model, broken, *QUICK)

    answer, table, findings, *_ = outcome.out.split("\n\n")
    assert answer == "Of 2 checkpoints, 1 is broken and 1 was not run on text."
    assert max(map(len, table.splitlines())) <= 80
    assert [line.split()[:2] for line in table.splitlines()[2:]] == [
        ["good", "unchecked"],
        ["Not", "known:"],
        ["broken", "critical"],
        ["Broken.", "Weights"],
    ]
    assert "1 in lm_head.weight" in findings
    assert "Try: " in findings


@pytest.mark.parametrize(
    ("targets", "code"),
    [
        (["good"], 0),
        (["good", "broken"], 1),
        (["./nowhere", "good"], 3),
        (["./nowhere", "broken"], 1),
    ],
)
def test_exit_codes_and_one_bad_target_stops_nothing(cli, model, broken, targets, code):
    outcome = cli("check", *targets, *QUICK, "--format", "json")
    assert outcome.code == code
    assert [result["checkpoint"] for result in outcome.json] == targets


def test_a_model_that_could_not_be_run_has_not_passed(cli, tmp_path):
    mute = save(trained_llama(), tmp_path / "mute", tokenizer=False)
    assert cli("check", mute).code == 3
    assert cli("check", mute, "--fail-on", "warning").code == 1
    assert cli("check", mute, "--depth", "weights").code == 0


def test_an_empty_list_of_incidents_does_not_pass_for_health(cli, broken):
    cli("check", broken, *QUICK)
    assert all("`screener history`" in cli(command).out for command in ("alerts", "status"))


def test_fail_on_warning_widens_the_exit_code(cli, model, tmp_path):
    rule = "rules: [{name: wide, severity: warning, when: now.width > 8, message: Wide.}]"
    (tmp_path / "policy.yaml").write_text(rule)
    arguments = ("check", model, *QUICK, "--policy", "policy.yaml")
    assert cli(*arguments).code == 0
    assert cli(*arguments, "--fail-on", "warning").code == 1


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["./god"], 3, "Did you mean 'good'?"),
        (["corrupt"], 3, "header"),
        (["good", "--base", "./nowhere"], 3, "no file or folder"),
        (["good", "--base", "corrupt"], 3, "The base corrupt is unreadable"),
        (["good", "--domain", "maths"], 2, "Unknown domain 'maths'"),
        (["good", "--device", "gpu"], 2, "not a device"),
        (["good", "--reference-text", "heldout.txt"], 2, "DOMAIN=FILE"),
        (["good", "--reference-text", "My Text=a.txt"], 2, "cannot name a domain"),
        (["good", "--reference-text", "law=absent.txt"], 2, "absent.txt"),
        (["good", "--policy", "absent.yaml"], 2, "absent.yaml"),
        (["good", "--db", "notes.txt"], 3, "or is no database"),
    ],
)
def test_bad_input_gets_one_line(cli, model, tmp_path, arguments, code, words):
    (tmp_path / "notes.txt").write_text("not a database " * 1000)
    save(trained_llama(), tmp_path / "corrupt")
    with (tmp_path / "corrupt/model.safetensors").open("r+b") as file:
        file.seek(8)
        file.write(b"garbage")

    outcome = cli("check", *arguments, *QUICK)

    (line,) = (outcome.out + outcome.err).splitlines()
    assert (outcome.code, words in line) == (code, True), line


def test_a_rescan_adds_nothing_and_an_overwrite_is_screened_again(cli, model, tmp_path):
    for spelling in (model, tmp_path / model, f"./{model}/"):
        cli("check", spelling, *QUICK)
    assert len(cli("history", "--format", "json").json) == 1

    save(trained_llama(tied=True), tmp_path / model)
    cli("check", model, *QUICK)
    first, second = cli("history", model, "--format", "json").json
    assert first["metrics"]["output_epsilon"] != second["metrics"]["output_epsilon"]


def test_a_run_folder_is_screened_in_step_order(cli, tmp_path):
    for step in (100, 20):
        model = trained_llama()
        model.model.norm.weight.data *= 1 + step / 1e4
        save(model, tmp_path / f"runs/sft/checkpoint-{step}")

    results = cli("check", "runs/sft", *QUICK, "--format", "json").json

    assert [(r["run"], r["step"]) for r in results] == [("runs/sft", 20), ("runs/sft", 100)]
    assert [result.step for result in screener.history(tmp_path / "runs/sft")] == [20, 100]
    assert "checkpoint-100" in cli("history", "runs/sft").out
    assert "Did you mean 'runs/sft'?" in cli("history", "runs/stf").err


def test_steps_given_out_of_order_are_judged_in_order(cli, tmp_path):
    for step, scale in ((20, 1), (100, 5)):
        model = trained_llama()
        for weight in model.model.layers.parameters():
            weight.data *= scale
        save(model, tmp_path / f"run/checkpoint-{step}")

    as_a_shell_sorts_them = ("run/checkpoint-100", "run/checkpoint-20")
    late, early = cli(
        "check", *as_a_shell_sorts_them, "--depth", "weights", "--format", "json"
    ).json

    assert (late["verdict"], late["last_good"]) == ("critical", early["checkpoint"])


@pytest.mark.slow
def test_a_check_under_another_policy_leaves_a_daemons_verdict_alone(cli, broken, tmp_path):
    watch = [sys.executable, "-m", "screener", "watch", "--dir", broken, *QUICK, "--once"]
    subprocess.run(watch, check=True, capture_output=True)
    rule = "extends: []\nrules: [{name: wide, severity: critical, when: now.width > 9999}]"
    (tmp_path / "lax.yaml").write_text(rule)

    assert cli("check", broken, *QUICK, "--policy", "lax.yaml").code == 0
    assert [result.verdict for result in screener.history()] == ["critical"]


def test_the_base_is_found_from_the_config_unless_told_not_to(cli, model, tmp_path):
    config = save(trained_llama(), tmp_path / "tune") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": "good"}))

    assert screener.screen("tune", depth="embeddings").base == "good"
    assert (
        cli("check", "tune", *QUICK, "--base", "none", "--format", "json").json[0]["base"] is None
    )


def test_the_database_is_the_one_that_the_config_names(cli, model, tmp_path):
    (tmp_path / "screener.yaml").write_text("database: kept.duckdb")
    cli("check", model, *QUICK)
    assert [path.name for path in tmp_path.glob("*.duckdb")] == ["kept.duckdb"]

    (tmp_path / "screener.yaml").write_text("databse: kept.duckdb")
    assert "Did you mean 'database'?" in cli("history").err


def test_a_name_stays_text_in_every_format(cli, tmp_path):
    name = "=SUM(A1)|[red]<b>\x1b[2J"
    save(trained_llama(), tmp_path / name)

    def printed(output):
        return cli("check", name, *QUICK, "--format", output).out

    assert "[red]<b>\\x1b[2J" in printed("table")
    assert next(csv.DictReader(io.StringIO(printed("csv"))))["checkpoint"].startswith("'=SUM")
    assert r"=SUM(A1)\|\[red\]\<b\>" in printed("markdown")
    assert json.loads(printed("json"))[0]["checkpoint"] == name


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        (["--help"], {"numpy", "duckdb", "pydantic", "rich", "torch"}),
        (["check", "good", "--depth", "weights"], {"torch", "transformers", "huggingface_hub"}),
    ],
)
def test_the_fast_paths_import_nothing_heavy(model, arguments, heavy):
    command = [sys.executable, "-X", "importtime", "-m", "screener", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & heavy


def test_reading_stored_results_does_not_load_numpy():
    code = "import sys, screener.api; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_api_keeps_nothing_by_default_and_exports_what_it_lists(model, tmp_path):
    result = screener.screen(tmp_path / model, depth="embeddings")

    assert isinstance(result, screener.Result)
    assert result.verdict is screener.Verdict.OK
    assert not list(tmp_path.glob("*.duckdb"))
    assert all(getattr(screener, name).__name__ == name for name in screener.__all__)
    with pytest.raises(screener.ScreenerError, match="not a depth"):
        screener.screen(model, depth="deep")


def test_the_checkpoint_to_go_back_to_still_exists(cli, model, broken):
    for step, source in enumerate([model, model, broken]):
        shutil.copytree(source, f"run/checkpoint-{step}")
    for left in ("run/checkpoint-1", "run/checkpoint-0", None):
        said = cli("check", "run", *QUICK).out
        assert f"Last good checkpoint: {left}" in said if left else "last good" not in said.lower()
        if left:
            shutil.rmtree(left)
