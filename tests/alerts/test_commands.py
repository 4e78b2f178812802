import csv
from pathlib import Path

import pytest

from tests.support.slack import SLACK_HOOK, Fault
from tests.support.verdicts import COLLAPSED


def test_alerts_lists_incidents_and_their_delivery_in_every_format(
    on_disk, cli, slack, use, deliver
):
    use(slack.webhook_environment)
    on_disk.screen(100)
    on_disk.screen(200, COLLAPSED)
    assert cli("alerts", "--format", "json").json[0]["delivery"] == "waiting"

    slack.fail_next("no_service", 404)
    deliver(on_disk.database)
    table = cli("alerts").out
    for expected in ("failing", "Last good checkpoint: sft/checkpoint-100", "no_service"):
        assert expected in table
    (row,) = csv.DictReader(cli("alerts", "--format", "csv").out.splitlines())
    assert (row["rules"], row["delivery"]) == ("collapsed", "failing")

    on_disk.screen(300)
    deliver(on_disk.database)
    (row,) = cli("alerts", "--format", "json").json
    assert row["destinations"] == {"slack": {"waiting": 0, "error": None}}
    assert "| resolved | critical | sft |" in cli("alerts", "--format", "markdown").out
    assert cli("alerts", "--open", "--format", "json").json == []
    assert not any(SLACK_HOOK.encode() in f.read_bytes() for f in Path().glob("screener.duckdb*"))


def test_messages_for_a_removed_destination_wait_until_discarded(on_disk, cli, slack, use, deliver):
    use(slack.webhook_environment)
    slack.outage = Fault("no_service", 404)
    on_disk.screen(100, COLLAPSED)
    deliver(on_disk.database)
    use({"SLACK_WEBHOOK_URL": ""})
    assert deliver(on_disk.database) == 1
    assert "--discard slack" in cli("alerts").out
    assert cli("alerts", "--discard", "slak").code == 2
    assert cli("alerts", "--discard", "slack").code == 0
    assert deliver(on_disk.database) == 0
    assert cli("alerts", "--format", "json").json[0]["delivery"] == "discarded"


def test_a_test_message_goes_to_every_channel_in_the_config(cli, slack, use):
    use(slack.bot_environment | slack.json_environment)
    Path("screener.yaml").write_text(
        "watch: [{dir: a}, {dir: b, channel: '#math'}, {dir: c, channel: '#typo'}]"
    )
    outcome = cli("alerts", "--test", "--format", "json")
    assert outcome.code == 1
    assert {row["destination"]: row["result"] for row in outcome.json} == {
        "slack #alerts": "ok",
        "slack #math": "ok",
        "slack #typo": "failed",
        "webhook": "ok",
    }
    assert [event["type"] for event in slack.events] == ["test"]
    assert not Path("screener.duckdb").exists()


def test_a_test_message_without_slack_says_what_to_set(cli):
    assert "SLACK_WEBHOOK_URL" in cli("alerts", "--test").out


def test_a_silence_is_added_listed_and_removed(on_disk, cli, deliver, tmp_path, capsys):
    run = tmp_path.resolve() / "sft"
    run.mkdir()
    on_disk.screen(100, run=str(run)[1:])
    added = cli("silence", "add", "./sft/", "--for", "2h", "--reason", "a sweep")
    assert "matches nothing" not in added.out
    on_disk.screen(200, COLLAPSED, run=str(run)[1:])
    deliver(on_disk.database)
    assert cli("alerts", "--format", "json").json[0]["delivery"] == "silenced"
    (listed,) = cli("silence", "list", "--format", "json").json
    assert listed["reason"] == "a sweep"
    assert cli("silence", "remove", listed["id"]).code == 0
    deliver(on_disk.database)
    assert "Critical: Hidden states have collapsed" in capsys.readouterr().out


def test_a_silence_that_matches_nothing_says_so(on_disk, cli):
    on_disk.screen(100, run="math-sft")
    assert "Did you mean 'math-sft'?" in cli("silence", "add", "math-stf").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["add", "sft", "--for", "90"], "not a duration"),
        (["add", " "], "Name a run"),
        (["add", "sft", "--db", "typo.duckdb"], "no database"),
        (["remove", "7"], "no silence 7"),
    ],
)
def test_a_bad_silence_is_refused(on_disk, cli, arguments, cause):
    on_disk.screen(100)
    outcome = cli("silence", *arguments)
    assert outcome.code == 2
    assert cause in outcome.err
