"""The stores that earlier releases wrote. `released/regenerate.py` says what they hold."""

import gzip
import json
import os
import re
from pathlib import Path

import duckdb
import pytest

from screener.db.alerts import outbox
from screener.db.database import Database
from screener.db.runs.reading import read
from screener.judge.changes.repeated_weights import part_hashes
from screener.measure.measurer import current_fingerprint
from screener.sources.targets import resolve
from tests.support.daemons import query, write_checkpoint, write_config
from tests.support.slack import FakeSlack

RELEASED = Path(__file__).with_name("released")
DAMAGE = {
    "runs/recovered/checkpoint-200": {"nan": True},
    "runs/broken/checkpoint-200": {"scale": 4},
    "unwatched/checkpoint-5": {"nan": True},
}
WATCHED = {"dir": "runs", "base": "pretrained/checkpoint-0"}


def replace_everywhere(old, new):
    with duckdb.connect("screener.duckdb") as engine:
        texts = """
            SELECT table_name, column_name FROM duckdb_columns()
            JOIN duckdb_tables() USING (table_name)
            WHERE data_type IN ('VARCHAR', 'JSON')
        """
        for table, column in engine.execute(texts).fetchall():
            engine.execute(
                f'UPDATE {table} SET "{column}" = replace("{column}", $1, $2) '
                f'WHERE contains("{column}", $1)',
                [old, new],
            )


@pytest.fixture(autouse=True, params=[3, 4])
def released(request):
    """The store, as if written in the test's folder. Gives what its release read back from it."""
    packed = (RELEASED / f"schema-{request.param}.duckdb.gz").read_bytes()
    Path("screener.duckdb").write_bytes(gzip.decompress(packed))
    replace_everywhere("/tmp/released", str(Path.cwd()))
    return json.loads((RELEASED / f"schema-{request.param}.json").read_text())


@pytest.fixture
def slack(monkeypatch):
    with FakeSlack(interval=0) as server:
        for name, value in server.webhook_environment.items():
            monkeypatch.setenv(name, value)
        yield server


def put_checkpoints_back(times):
    """A fingerprint rests on paths and inodes, so the store is given the new ones."""
    folders = {Path(file).parent for file in times}
    for folder in folders:
        step = int(folder.name.partition("-")[2])
        write_checkpoint(folder.parent, step, **DAMAGE.get(str(folder), {}))
    for file, time in times.items():
        os.utime(file, ns=(time, time))
    stored = dict(query("SELECT place, fingerprint FROM judgements"))
    for folder in folders:
        old, new = stored[str(folder.absolute())], current_fingerprint(resolve(str(folder)))
        replace_everywhere(old, new)


def test_it_opens_whole(cli, released):
    def like(found, expected):
        return [{key: row[key] for key in old} for row, old in zip(found, expected, strict=True)]

    for name in released.get("files", ()):  # No checkpoint is advised unless it is there.
        Path(name).parent.mkdir(parents=True, exist_ok=True)
    for command in ("history", "alerts"):
        assert like(cli(command, "--format", "json").json, released[command]) == released[command]
    for name, table in released["tables"].items():
        columns = [list(row[:2]) for row in query(f"DESCRIBE {name}")]
        assert (name, columns[: len(table["columns"])]) == (name, table["columns"])
        assert (name, query(f"SELECT count(*) FROM {name}")) == (name, [(table["rows"],)])
    pretrained = ("pretrained", "ok", None, "pretrained/checkpoint-0")
    if "files" in released:  # Since schema 4 it is also checked at a depth that it cannot reach.
        pretrained = ("pretrained", "warning", "pretrained/checkpoint-0", None)
    assert query("SELECT run, verdict, first_bad, last_good FROM runs ORDER BY run") == [
        pretrained,
        ("runs/broken", "critical", "runs/broken/checkpoint-200", "runs/broken/checkpoint-100"),
        ("runs/recovered", "ok", None, "runs/recovered/checkpoint-300"),
        ("unwatched", "critical", "unwatched/checkpoint-5", None),
    ]
    assert "Known." in cli("silence", "list").out


def test_copies_of_its_checkpoints_can_still_be_found():
    with Database(Path("screener.duckdb")).reading() as connection:
        marks = dict(connection.execute("SELECT id, marks FROM judgements").fetchall())
        entries = list(read(connection, list(marks), list(marks)))
    assert any(marks.values())
    assert all(part_hashes(e.measurement.signature) == set(marks[e.result.id]) for e in entries)


def test_a_daemon_sends_what_waited_repeats_nothing_and_keeps_its_baselines(cli, slack):
    write_config({"dir": "runs", "base": "none"}, ended_after="36500d")
    write_checkpoint("runs/recovered", 400, scale=4)  # Bad only beside the steps that are stored.
    write_checkpoint("runs/broken", 300)
    assert cli("watch", "--once").code == 0

    titles = [message.text.partition("\n")[0][2:] for message in slack.messages]
    assert sorted(re.sub(r": .* \(", " (", title) for title in titles) == [
        "Critical (runs/recovered, step 400)",
        "Critical, now over (runs/broken, step 200)",
        "Recovered: runs/broken",
    ]
    assert "last good checkpoint, runs/recovered/checkpoint-300, is gone" in str(slack.messages)


@pytest.mark.parametrize("released", [4], indirect=True)
def test_new_rules_judge_it_again_but_nothing_is_lost_or_told_again(cli, released, slack):
    put_checkpoints_back(released["files"])
    Path("new.yaml").write_text(
        "extends: [default]\nrules: [{name: new, severity: warning, when: now.step > 1000}]"
    )
    write_config(WATCHED | {"policy": "new.yaml"}, ended_after="36500d")
    criteria = "SELECT DISTINCT criteria FROM run_states WHERE starts_with(owner, 'watch ')"
    told = "told->['state', 'severity', 'results', 'thread', 'reopened']"
    kept = ("FROM stages", "FROM stage_readings", f"SELECT id, {told} FROM incidents ORDER BY id")
    [old_criteria], before = query(criteria), list(map(query, kept))

    assert cli("watch", "--once").code == 0
    assert cli("check", "runs/recovered", "--depth", "weights", "--base", WATCHED["base"]).code == 1
    cli("check", "pretrained/checkpoint-0", "--depth", "probe")

    assert old_criteria not in query(criteria)
    for old, new in zip(before, map(query, kept), strict=True):
        assert [row for row in old if row not in new] == []
    assert len(query("FROM events")) == 2
    [waited] = slack.messages
    assert "(runs/broken, step 200)" in waited.title
    assert "Go back to: runs/broken/checkpoint-100" in waited.text

    write_checkpoint("runs/new", 10, nan=True)
    cli("watch", "--once")
    assert query("SELECT max(id) FROM incidents") == [(3,)]
    assert query("SELECT count(*) - count(DISTINCT id) FROM judgements") == [(0,)]


@pytest.mark.parametrize("released", [4], indirect=True)
def test_an_alert_that_waited_keeps_its_resume_point():
    with Database(Path("screener.duckdb")).reading() as connection:
        [delivery] = outbox.next_in_line(connection, "slack")
        [incident] = outbox.load(connection, delivery.event_id).incidents
    assert incident.resume_point.checkpoint == "runs/broken/checkpoint-100"


@pytest.mark.slow
def test_a_run_whose_base_is_gone_keeps_the_stored_one(cli):
    write_config(WATCHED, ended_after="36500d")
    write_checkpoint("runs/broken", 300, scale=4)
    cli("watch", "--once")
    found = query("SELECT verdict, base FROM results WHERE run = 'runs/broken' AND step = 300")
    assert found == [("critical", "pretrained/checkpoint-0")]


@pytest.mark.parametrize("depth", ["weights", "probe"])
@pytest.mark.slow
def test_a_one_off_command_has_its_steps_for_history(cli, depth):
    folder = write_checkpoint("runs/recovered", 400, scale=4)
    [result] = cli("check", folder, "--depth", depth, "--format", "json").json
    assert (result["verdict"], result["last_good"]) == ("critical", "runs/recovered/checkpoint-300")


@pytest.mark.slow
def test_its_incidents_are_shown_whole(cli):
    for number, run in enumerate(["recovered", "broken"], start=1):
        whole = cli("alerts", number, "--format", "json", "--html", "page.html").json
        assert whole["diff"]["a"] == f"runs/{run}/checkpoint-100"
