"""A store that the last release wrote. `released/regenerate.py` says what it holds."""

import gzip
import json
from pathlib import Path

import pytest

from screener.db.database import Database
from screener.db.reading import read
from screener.judge.echoes import part_marks
from tests.support.daemons import query, write_checkpoint, write_config
from tests.support.slack import FakeSlack

RELEASED = Path(__file__).with_name("released")
AS_IT_WAS = json.loads((RELEASED / "schema-3.json").read_text())


@pytest.fixture(autouse=True)
def store():
    """With its paths moved into the test's folder, as if it had been written there."""
    import duckdb

    Path("screener.duckdb").write_bytes(
        gzip.decompress((RELEASED / "schema-3.duckdb.gz").read_bytes())
    )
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
                ["/tmp/released", str(Path.cwd())],
            )


def test_it_opens_whole(cli):
    def like(found, expected):
        return [{key: row[key] for key in old} for row, old in zip(found, expected, strict=True)]

    for command in ("history", "alerts"):
        assert like(cli(command, "--format", "json").json, AS_IT_WAS[command]) == AS_IT_WAS[command]
    for name, table in AS_IT_WAS["tables"].items():
        columns = [list(row[:2]) for row in query(f"DESCRIBE {name}")]
        assert (name, columns[: len(table["columns"])]) == (name, table["columns"])
        assert (name, query(f"SELECT count(*) FROM {name}")) == (name, [(table["rows"],)])
    assert query("SELECT run, verdict, first_bad, last_good FROM runs ORDER BY run") == [
        ("pretrained", "ok", None, "pretrained/checkpoint-0"),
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
    assert all(part_marks(e.measurement.signature) == set(marks[e.result.id]) for e in entries)


def test_a_daemon_sends_what_waited_repeats_nothing_and_keeps_its_baselines(cli, monkeypatch):
    write_config({"dir": "runs", "base": "none"}, ended_after="36500d")
    write_checkpoint("runs/recovered", 400, scale=4)  # Bad only beside the steps that are stored.
    write_checkpoint("runs/broken", 300)
    with FakeSlack(interval=0) as slack:
        for name, value in slack.webhook_environment.items():
            monkeypatch.setenv(name, value)
        assert cli("watch", "--once").code == 0

    titles = [message.text.partition("\n")[0][2:] for message in slack.messages]
    assert sorted(titles) == [
        "Critical: The norm of the weights has jumped to 21.1 (runs/broken, step 200)",
        "Critical: The weights have blown up (runs/recovered, step 400)",
        "Recovered: runs/broken",
    ]
    assert "last good checkpoint, runs/recovered/checkpoint-300, is gone" in str(slack.messages)


def test_a_one_off_command_has_its_steps_for_history(cli):
    folder = write_checkpoint("runs/recovered", 400, scale=4)
    [result] = cli("check", folder, "--depth", "weights", "--format", "json").json
    assert (result["verdict"], result["last_good"]) == ("critical", "runs/recovered/checkpoint-300")


def test_its_incidents_are_shown_whole(cli):
    for number, run in enumerate(["recovered", "broken"], start=1):
        whole = cli("alerts", number, "--format", "json", "--html", "page.html").json
        assert whole["diff"]["a"] == f"runs/{run}/checkpoint-100"
