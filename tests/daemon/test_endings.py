"""The one message at the end of a run."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.support.daemons import (
    checkpoint_files,
    query,
    verdicts,
    wait_until,
    write_checkpoint,
    write_config,
)
from tests.support.models import save, trained_llama
from tests.support.models import train as train_model
from tests.support.slack import Fault


@pytest.fixture
def finished(once, slack, monkeypatch):
    """One pass of a daemon that has had its first scan. Gives the finish messages so far."""
    monkeypatch.setenv("SCREENER_WEBHOOK_URL", slack.json_environment["SCREENER_WEBHOOK_URL"])

    def one_pass():
        once()
        return [event for event in slack.events if event["type"] == "finished"]

    Path("runs").mkdir()
    write_config()
    assert not one_pass()
    return one_pass


def train(run, *steps, last_step=None, nan_from=10**9):
    for step in steps:
        write_checkpoint(run, step, last_step=last_step or steps[-1], nan=step >= nan_from)


def headlines(events):
    return [event["text"].partition("\n")[0] for event in events]


def test_each_ending_is_told_once(finished, slack, cli):
    train("runs/a", 1, 2, last_step=3)
    assert not finished()

    train("runs/a", 3)
    [event] = finished()
    assert headlines([event]) == ["Finished: runs/a. Ship checkpoint-3"]
    assert "It was not probed." in slack.messages[0].text
    assert "Ship " not in cli("history", "runs/a").out  # It advises only from the probe.
    assert (event["run"], event["details"]["best"]) == ("runs/a", "runs/a/checkpoint-3")

    for name in ("config.json", "model.safetensors"):  # The script's save_model().
        shutil.copy(f"runs/a/checkpoint-3/{name}", "runs/a")
    assert len(finished()) == 1
    Path("runs/a").rename("runs/b")
    assert len(finished()) == 1

    train("runs/b", 4)
    assert headlines(finished()[1:]) == ["Finished: runs/b. Ship checkpoint-4"]


@pytest.mark.slow
def test_a_run_started_again_under_its_name_ends_again(finished):
    train("runs/a", 10, 20)
    finished()
    shutil.rmtree("runs/a")
    train("runs/a", 5, last_step=10)
    assert len(finished()) == 1

    train("runs/a", 10)

    assert headlines(finished()[1:]) == ["Finished: runs/a. Ship checkpoint-10"]


def test_what_is_flagged_or_gone_is_never_advised(finished):
    for run in ("runs/a", "runs/b"):
        train(run, 1, 2, last_step=3)
    finished()
    for name in ("a/checkpoint-2", "b/checkpoint-1", "b/checkpoint-2"):
        shutil.rmtree(f"runs/{name}")
    for run in ("runs/a", "runs/b"):
        train(run, 3, nan_from=3)

    events = sorted(finished(), key=lambda event: event["run"])

    assert headlines(events) == [
        "Finished: runs/a. Ship checkpoint-1",
        "Finished: runs/b. Ship nothing",
    ]
    assert "It is critical from runs/a/checkpoint-3 on." in events[0]["text"]
    assert events[1]["details"]["best"] is None


def overwrite_with_nan():
    shutil.rmtree("runs/a/checkpoint-2")
    train("runs/a", 2, nan_from=2)


def add_a_nan_final_model():
    for name, content in checkpoint_files(2, nan=True).items():
        Path("runs/a", name).write_bytes(content)


@pytest.mark.parametrize(
    ("change", "title", "said"),
    [
        (overwrite_with_nan, "runs/a. Ship checkpoint-1", "It is critical"),
        (lambda: shutil.rmtree("runs/a/checkpoint-2"), "runs/a. Ship checkpoint-1", ""),
        pytest.param(
            add_a_nan_final_model,
            "runs/a. Ship checkpoint-2",
            "It is critical",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda: Path("runs/a").rename("runs/b"),
            "runs/b. Ship checkpoint-2",
            "",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_message_that_waited_out_an_outage_is_true_when_sent(
    finished, slack, change, title, said
):
    slack.outage = Fault("internal_error", 500)
    train("runs/a", 1, 2)
    finished()
    change()
    slack.outage = None
    for _ in range(3):
        finished()

    [message] = (each for each in slack.messages if "Finished" in each.title)
    assert message.title == f"Finished: {title}"
    assert said in message.text


def test_runs_that_ended_before_their_entry_asked_are_old_news(finished):
    train("old/a", 1, 2)
    write_config({"dir": "runs", "announce_finish": False}, {"dir": "old"})
    finished()
    train("runs/b", 3, 4)
    assert not finished()

    write_config({"dir": "runs"}, {"dir": "old"}, depth="embeddings")

    assert not finished()
    assert len(verdicts()) == 4


@pytest.mark.slow
def test_it_waits_for_every_save_and_for_a_run_that_only_stops(watching, slack, clock, measurer):
    Path("runs").mkdir()
    write_config(settle="1s")
    with watching():
        train("runs/stops", 1, last_step=9)
        write_checkpoint("runs/ends", 2, cut=9, marker=False)
        write_checkpoint("runs/ends", 3, last_step=3)
        wait_until(lambda: any("Finished: runs/ends" in m.title for m in slack.messages))
        [(told_at,)] = query(
            "SELECT content->>'created_at' FROM events WHERE content LIKE '%Ship%'"
        )
        assert query("FROM results WHERE screened_at > ?::TIMESTAMP", told_at) == []
        assert len(verdicts()) == 3

        clock.advance(hours=25)
        [stopped] = wait_until(lambda: [m for m in slack.messages if "runs/stops" in m.title])

    assert stopped.title == "Stopped: runs/stops. Ship checkpoint-1"
    assert "did not say that it had finished" in stopped.text
    assert query("SELECT count(*) FROM bulletins") == [(2,)]


@pytest.mark.slow
def test_a_store_from_before_these_messages_has_no_backlog_of_them(finished):
    write_config(announce_finish=False)
    train("runs/a", 1, 2)  # Seen live, and not by a first scan.
    finished()
    assert not query("FROM bookmarks")  # As the upgrade leaves it.
    train("runs/b", 3, 4)  # While no daemon runs.
    write_config()

    assert not finished()
    assert len(verdicts()) == 4


@pytest.mark.slow
def test_gains_are_those_that_history_gives(finished, cli):
    from tests.support.models import save, trained_llama

    for folder, scale in [("base", 0.6), ("runs/a/checkpoint-1", 0.8), ("runs/a/checkpoint-2", 1)]:
        (model := trained_llama()).lm_head.weight.data *= scale
        save(model, folder)
    state = {"global_step": 2, "max_steps": 2}
    Path("runs/a/checkpoint-2/trainer_state.json").write_text(json.dumps(state))
    write_config(depth="probe", base="base")

    [event] = finished()

    advice = cli("history", "runs/a").out
    [gained] = (line for line in event["text"].splitlines() if line.startswith("Gained: "))
    assert "loss -" in gained
    assert gained in advice
    assert f"Ship {Path(event['details']['best']).name}:" in advice
    assert any(line.startswith("Lost: ") for line in event["text"].splitlines())


def test_a_run_that_ends_by_idling_has_its_line_walked(once):
    save(trained_llama(), Path("base"))
    tune = train_model(trained_llama(), steps=2, learning_rate=1e-4)
    for file in save(tune, Path("runs/a/checkpoint-2")).iterdir():
        os.utime(file, (time.time() - 7200,) * 2)
    walked = "SELECT count(*) FROM stage_readings WHERE metric = 'headroom'"
    for ended_after, count in (("3h", 0), ("1h", 1)):
        write_config({"dir": "runs", "base": "base"}, depth="probe", ended_after=ended_after)
        once()
        assert query(walked) == [(count,)]
