"""`screener demo`, on a tiny model and on the real one."""

import re
from pathlib import Path

import pytest

from screener.demo import tuning
from tests.support.models import save, trained_llama
from tests.support.slack import FakeSlack


@pytest.mark.slow
def test_a_real_run_goes_wrong_under_watch_and_pages_nobody(cli, monkeypatch, measurer):
    save(trained_llama(), "tiny")
    monkeypatch.setattr(tuning, "MISTAKE", 20_000)  # A tiny model bears far more.
    for name in (".screener-demo", "screener.duckdb", "runs/tune/checkpoint-99/old", "notes.txt"):
        (left := Path("screener-demo", name)).parent.mkdir(parents=True, exist_ok=True)
        left.write_text("from the last time")
    with FakeSlack() as slack:
        for name, value in slack.webhook_environment.items():
            monkeypatch.setenv(name, value)
        outcome = cli("demo", "--model", "tiny")

    assert (outcome.code, slack.messages) == (0, []), outcome.err
    story = ["Step 8", "Runs, but", "Step 12", "Critical: ", "Go back to: runs/tune/checkpoint-8"]
    at = 0
    for words in [*story, "training loss went from", "incident.html"]:
        at = outcome.out.index(words, at)
    assert "Step 16" not in outcome.out
    assert "checkpoint-12" in Path("screener-demo/incident.html").read_text()
    assert left.exists()
    monkeypatch.chdir("screener-demo")
    assert "checkpoint-8" in cli("alerts", 1).out


@pytest.mark.slow
@pytest.mark.public
def test_the_real_model_loses_its_recall_while_its_training_loss_falls(cli, measurer):
    told = cli("demo").out
    before, after = re.search(r"training loss went from (\S+) to (\S+)\.", told).groups()
    assert float(after) < float(before)
    assert re.search(r"Warning: The model has lost ability.*ability_fell: [^\n]*recall", told, re.S)


def test_it_refuses_a_folder_of_the_users_and_a_model_that_is_not_one(cli, measurer):
    Path("mine/base").mkdir(parents=True)
    refused = cli("demo", "--dir", "mine")
    assert (refused.code, "holds something else" in refused.err) == (2, True)
    assert Path("mine/base").exists()

    failed = cli("demo", "--model", "mine")
    assert (failed.code, "Cannot load" in failed.err) == (3, True)
