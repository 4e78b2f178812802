"""Each page and table leads with its answer, explains its terms and shows what has changed."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import screener
from screener.alerts.wording import guidance
from screener.core.choices import Format
from screener.core.location import Location
from screener.core.verdicts import Severity, Verdict
from screener.db.alerts.incidents import Report
from screener.db.alerts.outbox import Snapshot
from screener.db.database import Database
from screener.db.runs.results import is_deleted
from screener.diffing.stored import stored_diff
from screener.judge.judgement import Finding
from screener.judge.rules.messages import for_objective
from screener.judge.rules.policy import load_policy
from screener.judge.scorecard import SHARE, Score, Scorecard
from screener.reports.diff import answer_of
from screener.reports.exam import side_by_side
from screener.reports.page import render_store
from screener.reports.results import print_history
from tests.ranking.losses import probed
from tests.reports.test_live import serve
from tests.reports.test_page import COLLAPSED, HEALTHY, column, steps
from tests.reports.test_page import save as record
from tests.support.browser import barriers
from tests.support.chats import CHATML, save_chat
from tests.support.models import save, trained_llama

QUICK = ("--probe-tokens", "600")


@pytest.mark.parametrize(
    ("b", "answer"),
    [
        ({"prose": 1, "code": 1}, "The change does not matter: B is neither better nor worse"),
        ({"prose": 1, "code": 0.8}, "The change matters: B is better than A at code."),
        ({"prose": 1.05, "code": 0.8}, "B is better than A at code, but worse at prose."),
        ({"prose": 3, "verdict": Verdict.CRITICAL}, "B is broken. It is bad."),
        ({"prose": 1.2, "verdict": Verdict.WARNING}, "worse than A at prose. It needs a look."),
        ({}, "Whether B is better or worse is not known"),
    ],
)
def test_a_diff_says_whether_the_change_matters(b, answer):
    diff = stored_diff(probed(1, prose=1, code=1), probed(2, **b))
    assert answer in answer_of(replace(diff, unchecked={}))


@pytest.mark.slow
def test_a_diff_shows_the_templates_lines_and_prints_its_heat_map(cli, visit):
    save_chat(Path("a/m"))
    save_chat(Path("b/m"), "{% set mood = '<b>' %}" + CHATML, rope_theta=500_000)
    told = cli("diff", "a/m", "b/m", "--depth", "weights", "--html", "diff.html").out
    page = visit(Path("diff.html").read_text())
    for shown in (told, page.inner_text("main")):
        assert "+{% set mood = '<b>' %}\n" in shown
        assert "rope_theta went from 10,000 to 500,000" in shown
        assert "characters (" not in shown
    page.emulate_media(media="print")
    adjust = "cell => getComputedStyle(cell).printColorAdjust"
    assert page.locator(".cell").first.evaluate(adjust) == "exact"
    page.emulate_media(media="screen")


def test_the_history_of_several_runs_leads_with_a_count_and_then_the_worst(capsys):
    runs = [probed(1, run="fine", prose=1), probed(1, run="hot", prose=3, verdict=Verdict.CRITICAL)]
    print_history(runs, {}, Format.TABLE)
    answer, _, first, *_ = capsys.readouterr().out.splitlines()
    assert answer == "Of the latest saves of 2 runs, 1 is broken and 1 shows no fault."
    assert first == "hot"


def test_a_grid_shows_the_baseline_that_the_largest_change_was_measured_from():
    def card(before, after, outcome):
        score = Score(
            "ability_recall", "recall", after, 0.04, SHARE, before, after - before, outcome
        )
        return Scorecard("base", abilities=(score,))

    cards = {"a": card(0.74, 0.73, "unchanged"), "b": card(0.68, 0.55, "lost")}
    [row] = side_by_side(cards | {"c": card(0.74, 0.8, "changed")}).rows
    assert [*row.values()] == ["recall", "68%", "73%", "✗ 55%", "~ 80%"]


def test_history_shows_the_columns_that_changed_and_marks_real_changes(capsys):
    same = {"output_epsilon": 0.7, "gap_math": 1.3, "hidden_dispersion": 0.5}
    base = probed(0, run="base", prose=1, chat=1, logged=same).measurement
    run = [
        probed(step, prose=1, chat=chat, logged=same | {"trainer_eval_loss": 3 / step})
        for step, chat in ((1, 0.999), (2, 0.8))
    ]
    print_history([replace(result, baseline=base) for result in run], {}, Format.TABLE)
    _, table, key = capsys.readouterr().out.strip().split("\n\n")
    heading, _, first, second = table.splitlines()
    assert re.split("  +", heading.strip()) == [
        "checkpoint",
        "verdict",
        "chat loss",
        "held-out loss",
    ]
    assert ("✓" in first, "✓ 0.800" in second) == (False, True)
    assert [line.partition(":")[0] for line in key.splitlines()] == [
        "chat loss",
        "held-out loss",
        "✓ ✗",
    ]
    assert "Lower is better" in key


@pytest.fixture
def sweep():
    """Three final models, as Trainer.save_model leaves them. The last is broken."""
    for rate, scale in ((1e-5, 0.7), (1e-4, 1), (1e-2, torch.nan)):
        (model := trained_llama()).lm_head.weight.data *= scale
        folder = save(model, Path(f"sweep/run-{rate:g}"))
        arguments = transformers.TrainingArguments(
            folder, learning_rate=rate, lr_scheduler_type="cosine", hub_token="hf_secret"
        )
        torch.save(arguments, Path(folder, "training_args.bin"))
    return sorted(Path("sweep").iterdir())


@pytest.mark.slow
def test_a_sweeps_leaderboard_says_what_to_ship_and_what_differed(cli, sweep, visit):
    told = cli("rank", *sweep, "--base", "none", "--html", "board.html", *QUICK).out
    page = visit(Path("board.html").read_text())
    for answer in (told, page.inner_text("h1")):
        assert answer.startswith("Ship sweep/run-0.0001: ")
    assert column(page, ".leaderboard", "[data-label='learning rate']") == [
        "0.0001",
        "1e-05",
        "0.01",
    ]
    assert "lr scheduler" not in page.inner_text("main")
    assert "Not ranked. Weights hold NaN" in column(page, ".leaderboard")[-1]
    assert "is within the noise of the first" in page.inner_text(".terms")
    page.emulate_media(color_scheme="dark")
    assert barriers(page) == []
    page.emulate_media(color_scheme="light")


def test_hyperparameters_hold_no_path_or_token(sweep):
    stated = screener.screen(sweep[0], depth="sample").to_json()["hyperparameters"]
    assert (stated["learning_rate"], stated["lr_scheduler_type"]) == (1e-4, "cosine")
    assert not re.search("secret|sweep", json.dumps(stated))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.yaml", b"optim:\r\n  lr: 3e-4\r\nname: mine\r\n", {"optim.lr": 3e-4}),
        ("args.json", b'\xef\xbb\xbf{"lr": 0.1, "clip": NaN, "n": "8"}', {"lr": 0.1, "n": 8}),
        ("training_args.bin", b"PK\x03\x04 cut short", {}),
        ("hparams.yaml", b"lr: !!python/object:os.system {}", {}),
    ],
)
def test_other_trainers_hyperparameters_are_read_or_left_out(name, content, expected):
    save(trained_llama(), Path("run/checkpoint-1"))
    Path("run", name).write_bytes(content)
    found = screener.screen("run/checkpoint-1", depth="sample")
    assert (found.verdict, found.to_json()["hyperparameters"]) == ("ok", expected)


def test_a_base_that_cannot_be_read_is_explained_once(cli):
    save(trained_llama(), Path("run/checkpoint-1"))
    Path("run/checkpoint-1/README.md").write_text("---\nbase_model: ./base\n---\n")
    save(trained_llama(), Path("base"))
    Path("base/model.safetensors").write_text("version https://git-lfs")
    outcome = cli("check", "run/checkpoint-1", *QUICK)
    assert (outcome.out + outcome.err).count("git lfs pull") == 1
    assert outcome.out.count("It was not compared with its base, ./base, which cannot be") == 1
    assert "could not be applied" not in outcome.out


@pytest.mark.parametrize(
    ("objective", "named", "unnamed"),
    [
        ("tokens", "masked", "beta"),
        ("preference", "beta", "masked"),
        ("reward", "reward", "masked"),
    ],
)
def test_causes_fit_the_trainer(objective, named, unnamed):
    [rule] = (rule for rule in load_policy(["default"]).rules if rule.name == "runaway")
    causes = for_objective(rule.causes, objective)
    assert (named in causes, unnamed in causes, "In " in causes) == (True, False, False)
    assert for_objective(rule.causes, "") == rule.causes


@pytest.mark.parametrize(("rule", "goes_back"), [("under_adapted", False), ("regressed", True)])
def test_a_tune_that_stopped_too_soon_is_not_sent_back(rule, goes_back):
    report = Report((Finding(rule, Severity.WARNING, "It is so."),), "sft/checkpoint-9", base="b")
    sections = guidance(Snapshot(1, "run", "sft", Severity.WARNING, True, report))
    assert ("Go back to" in [section.label for section in sections]) == goes_back


def test_a_run_is_gone_with_the_whole_folder_of_runs():
    Path("runs/sft/checkpoint-1").mkdir(parents=True)
    run = Path("runs/sft").resolve()
    at = Location("dir", f"{run}/checkpoint-1", "runs/sft/checkpoint-1", "runs/sft", str(run))
    assert not is_deleted(at)
    shutil.rmtree("runs")
    assert is_deleted(at)


def test_the_empty_pages_commands_name_its_store(tmp_path):
    with closing(Database(tmp_path / "my results.duckdb")) as database:
        with database.transaction():
            pass
        assert render_store(database).count("--db &#39;") == 2


@pytest.mark.slow
def test_a_live_page_says_when_it_is_paused_and_keeps_paths_whole(browser):
    run = "experiments/learning-rate-sweep/warm-up-and-cosine"
    with closing(Database(None)) as database, (server := serve(database)).serving():
        record(database, [*steps(HEALTHY, 100), (200, COLLAPSED)], run)
        page = browser.new_page(viewport={"width": 390, "height": 844})
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        assert page.inner_text("#state") == "● live"
        page.locator("h1").select_text()
        page.get_by_text("paused while text is selected").wait_for()
        page.evaluate("getSelection().removeAllRanges()")
        page.get_by_text("● live").wait_for()

        parts = page.locator(".problem .part")
        assert "learning-rate-sweep/" in parts.all_inner_texts()
        assert set(
            parts.evaluate_all("all => all.map((part) => part.getClientRects().length)")
        ) == {1}
        assert barriers(page) == []


def test_a_checked_run_whose_folder_is_gone_needs_no_attention(cli):
    (model := trained_llama()).lm_head.weight.data[0] = torch.nan
    save(model, Path("runs/sft/checkpoint-1"))
    cli("check", "runs/sft", "--depth", "weights")
    with closing(Database(Path("screener.duckdb"))) as database:
        assert "1 thing needs attention" in render_store(database)
        shutil.rmtree("runs/sft")
        assert "Nothing needs attention" in render_store(database)
