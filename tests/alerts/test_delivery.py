import logging
import re
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

from screener.alerts.delivery import Courier, address
from screener.alerts.incidents import Route, set_route
from screener.alerts.receivers import slack_layout, table
from screener.alerts.receivers.receiver import Receiver, Setup
from screener.alerts.receivers.table import Receivers
from screener.alerts.wording import compose
from screener.core.errors import StoreError, UsageError
from screener.core.retries import Retries
from screener.core.verdicts import Severity
from screener.db.alerts import outbox, silences
from screener.db.alerts.incidents import Report
from screener.db.alerts.outbox import Event, Receipt, Snapshot
from tests.support.slack import (
    JSON_HOOK,
    NO_PROXY,
    SLACK_HOOK,
    TOKEN,
    WORKFLOW_REPLIES,
    FakeSlack,
    Fault,
    payload_error,
    text_objects,
)
from tests.support.verdicts import COLLAPSED, LOSS_ROSE, NONFINITE

HOSTILE = "<!channel> <@U123> <https://evil.test|click> @here *a* &lt; \x1b[2J\nforged"


@pytest.fixture(params=["webhook", "bot"])
def either_slack(request, slack, use):
    use(getattr(slack, f"{request.param}_environment"))
    return slack


def backlog(verdicts):
    with verdicts.database.reading() as connection:
        return outbox.backlog(connection)


def courier_for(database):
    receivers = Receivers(Setup())
    address(database, receivers)
    return Courier(database, receivers.active[0], Retries())


def whole_incident(verdicts, after_each=lambda: None, **given):
    verdicts.screen(100, LOSS_ROSE, **given)
    after_each()
    verdicts.screen(200, NONFINITE, **given)
    after_each()
    verdicts.screen(300, **given)
    after_each()


def test_a_bot_threads_follow_ups_and_broadcasts_only_worse_news(verdicts, slack, use, deliver):
    use(slack.bot_environment)
    whole_incident(verdicts, deliver)
    assert deliver() == 0
    alert, worse, over = slack.messages
    assert (alert.thread_ts, worse.thread_ts, over.thread_ts) == (None, alert.ts, alert.ts)
    assert (worse.payload["reply_broadcast"], over.payload["reply_broadcast"]) == (True, False)


def test_a_webhook_gets_follow_ups_that_name_their_run(verdicts, slack, use, deliver):
    use(slack.webhook_environment)
    whole_incident(verdicts, deliver)
    assert [message.title for message in slack.messages] == [
        "Warning: Loss is 12% above its best (sft, step 100)",
        "Escalated (critical): 3 values are NaN (sft, step 200)",
        "Recovered: sft",
    ]


def test_without_slack_alerts_go_to_the_console(verdicts, deliver, capsys):
    verdicts.screen(100, COLLAPSED, run=HOSTILE)
    assert deliver() == deliver() == 0
    printed = capsys.readouterr().out
    assert printed.count("Critical: Hidden states have collapsed") == 1
    assert "\x1b" not in printed
    assert "\nforged" not in printed


@pytest.mark.slow
def test_the_chart_goes_in_the_thread_and_matplotlib_stays_out(on_disk, slack, use, request):
    use(slack.bot_environment | {"PYTHONPATH": str(request.config.rootpath)})
    on_disk.screen(100)
    on_disk.screen(150, reference="other text")
    on_disk.screen(200, COLLAPSED)
    script = """if True:
        import pathlib, sys, threading
        from screener.alerts.delivery import Database, deliver_once
        from screener.alerts.receivers.table import Receivers, Setup
        from tests.support.clock import MovableClock
        database = Database(pathlib.Path("screener.duckdb"), clock=MovableClock(skips=True))
        deliver_once(database, Receivers(Setup()), threading.Event())
        assert "matplotlib" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    (alert,), (upload,) = slack.messages, slack.uploads
    assert on_disk.events[0].trends[0].positions == (100, 200)
    assert (upload.channel_id, upload.thread_ts) == (alert.channel, alert.ts)
    assert upload.content.startswith(b"\x89PNG")


def test_a_refused_chart_costs_no_alert(verdicts, slack, use, deliver, monkeypatch, caplog):
    use(slack.bot_environment)
    monkeypatch.setattr("screener.alerts.chart.render", lambda trends: b"picture")
    slack.upload_error = "missing_scope"
    for step, findings in [(100, []), (200, [COLLAPSED]), (300, [])]:
        verdicts.screen(step, *findings)
    assert (deliver(), len(slack.messages)) == (0, 2)
    assert "files:write" in caplog.text


@pytest.mark.parametrize(
    ("error", "status", "why"),
    [
        ("internal_error", 500, "internal_error"),
        ("service_unavailable", None, "service_unavailable"),
        (f"<h1>Cannot POST {SLACK_HOOK} {TOKEN}</h1>", 502, "HTTP 502"),
        ("no_service", 404, "SLACK_WEBHOOK_URL"),
        ("not_in_channel", None, "Invite the bot"),
        ("token_revoked", None, "SLACK_BOT_TOKEN"),
        ("restricted_action_read_only_channel", None, "admin"),
    ],
)
def test_a_refusal_keeps_the_messages_in_order_and_says_why(
    verdicts, either_slack, deliver, caplog, error, status, why
):
    caplog.set_level(logging.DEBUG)
    verdicts.screen(100, LOSS_ROSE)
    verdicts.screen(200)
    either_slack.fail_next(error, status)
    assert (deliver(), len(either_slack.requests)) == (2, 1)
    (waiting,) = backlog(verdicts)
    assert why in waiting.error
    assert not re.search(f"{SLACK_HOOK}|{TOKEN}", waiting.error + caplog.text)
    assert deliver() == 0
    assert [message.title[:7] for message in either_slack.messages] == ["Warning", "Recover"]


def test_a_dropped_connection_is_retried_by_the_outbox_alone(verdicts, either_slack, deliver):
    verdicts.screen(100, NONFINITE)
    either_slack.fail_next("drop")
    assert (deliver(), len(either_slack.requests)) == (1, 1)
    assert deliver() == 0


@pytest.mark.parametrize("fault", ["hang", "drip"])
@pytest.mark.parametrize("way", ["webhook", "bot", "json"])
def test_a_request_has_a_deadline_for_the_whole_of_it(verdicts, slack, use, deliver, way, fault):
    use(getattr(slack, f"{way}_environment"))
    verdicts.screen(100, NONFINITE)
    slack.fail_next(fault)
    assert deliver(deadline=0.1) == 1
    assert "no whole answer within 0.1 s" in backlog(verdicts)[0].error


def test_the_proxy_variables_are_honoured(verdicts, slack, use, deliver):
    use(slack.webhook_environment | {"http_proxy": slack.url, "no_proxy": "", "NO_PROXY": ""})
    verdicts.screen(100, NONFINITE)
    deliver()
    use({"no_proxy": "127.0.0.1"})
    deliver()
    # A proxy is asked for the whole URL, and a server for the path.
    assert [path for path, _ in slack.requests] == [slack.url + SLACK_HOOK, SLACK_HOOK]


def test_a_courier_backs_off_but_a_new_one_tries_at_once(verdicts, either_slack, deliver):
    verdicts.screen(100, NONFINITE)
    either_slack.fail_next("ratelimited", 429, headers={"retry-after": "600"})
    courier = courier_for(verdicts.database)
    assert [round(courier.step(), -2) for _ in range(3)] == [0, 600, 600]
    assert len(either_slack.requests) == 1
    assert deliver() == 0


def test_backoff_doubles_up_to_a_minute_and_lasting_refusal_is_noticed(verdicts, slack, use, clock):
    use(slack.webhook_environment)
    slack.outage = Fault("no_service", 404)
    verdicts.screen(100, NONFINITE)
    courier, waits = courier_for(verdicts.database), []
    while not courier.stuck:
        if wait := courier.step():
            waits.append(wait)
            clock.advance(seconds=wait)
    assert waits == pytest.approx([1, 2, 4, 8, 16, 32, 60, 60, 60, 60], abs=0.9)
    assert "no_service" in str(courier.stuck)


def test_a_short_retry_after_is_waited_out(verdicts, slack, use, deliver, clock):
    use(slack.webhook_environment)
    verdicts.screen(100, NONFINITE)
    slack.fail_next("rate_limited", 429, headers={"Retry-After": "25"})
    started = clock.monotonic()
    assert deliver() == 0
    assert slack.messages[0].at - started >= 25


def test_each_channel_gets_one_message_a_second(verdicts, slack, use, deliver):
    use(slack.bot_environment)
    for run in "ab":
        verdicts.screen(100, NONFINITE, run=run)
    verdicts.screen(100, NONFINITE, run="c", route=Route("math runs", "#math"))
    assert (deliver(), slack.rate_limited) == (0, 0)
    assert [message.channel for message in slack.messages] == ["CALERTS", "CMATH", "CALERTS"]


@pytest.mark.parametrize("path", WORKFLOW_REPLIES)
def test_a_workflow_gets_flat_text_once(verdicts, slack, use, deliver, path):
    use(slack.webhook_environment | {"SLACK_WEBHOOK_URL": slack.url + path})
    verdicts.screen(100, NONFINITE)
    assert deliver() == deliver() == 0
    assert [message.title for message in slack.messages] == [
        "Critical: 3 values are NaN (sft, step 100)"
    ]


@pytest.mark.parametrize("body", ["<html>Sign in to this network</html>", '{"ok": false}'])
def test_a_200_that_is_no_acceptance_is_not_a_delivery(verdicts, slack, use, deliver, body):
    use(slack.webhook_environment)
    verdicts.screen(100, NONFINITE)
    slack.fail_next(body, 200)
    assert deliver() == 1


def test_a_receiver_that_is_set_up_later_hears_once_of_what_is_still_open(
    verdicts, slack, use, deliver
):
    whole_incident(verdicts, run="over")
    verdicts.screen(100, LOSS_ROSE)
    verdicts.screen(200, NONFINITE)
    deliver()
    use(slack.bot_environment | slack.json_environment)
    assert deliver() == deliver() == 0
    verdicts.screen(300)
    deliver()
    alert, over = slack.messages
    assert (alert.title, over.thread_ts) == ("Critical: 3 values are NaN (sft, step 200)", alert.ts)
    assert [event["type"] for event in slack.events] == ["opened", "resolved"]


def test_a_late_receiver_gets_a_digest_as_it_now_stands(verdicts, slack, use, deliver):
    for run in "abc":
        verdicts.screen(100, NONFINITE, run=run, first_scan=True)
    verdicts.end_first_scan()
    verdicts.screen(200, run="b")
    deliver()
    use(slack.json_environment)
    deliver()
    [digest] = slack.events
    assert [incident["run"] for incident in digest["incidents"]] == ["a", "c"]


def test_a_late_receiver_waits_for_a_silence_to_end(verdicts, slack, use, deliver, clock):
    verdicts.screen(100, NONFINITE)
    deliver()
    with verdicts.database.transaction() as connection:
        silences.add(connection, "sft", connection.now + timedelta(hours=1))
    use(slack.webhook_environment)
    assert (deliver(), len(slack.messages)) == (0, 0)
    clock.advance(hours=1)
    assert (deliver(), len(slack.messages)) == (0, 1)


def test_a_new_receiver_is_a_class_and_a_row(verdicts, deliver, monkeypatch):
    heard = []

    class Pager(Receiver):
        name, is_set_up = "pager", True

        def __init__(self, setup):
            pass

        def send(self, event, delivery):
            heard.append(event.type)
            return Receipt()

    monkeypatch.setattr(table, "RECEIVERS", (*table.RECEIVERS, Pager))
    whole_incident(verdicts)
    assert (deliver(), heard) == (0, ["opened", "escalated", "resolved"])


def test_a_mistyped_channel_holds_only_its_own_messages_until_corrected(
    verdicts, slack, use, deliver
):
    use(slack.bot_environment)
    verdicts.screen(100, NONFINITE, run="a", route=Route("math runs", "#mth"))
    verdicts.screen(100, NONFINITE, run="b")
    assert deliver() == 1
    assert "channel_not_found for #mth" in backlog(verdicts)[0].error
    with verdicts.database.transaction() as connection:
        set_route(connection, Route("math runs", "#math"))
    assert deliver() == 0
    assert [message.channel for message in slack.messages] == ["CALERTS", "CMATH"]


def test_a_follow_up_outlives_its_thread(verdicts, slack, use, deliver):
    use(slack.bot_environment)
    verdicts.screen(100, NONFINITE)
    deliver()
    verdicts.screen(200)
    slack.fail_next("is_archived")
    assert (deliver(), slack.messages[1].thread_ts) == (0, None)


def test_a_bot_with_no_channel_says_so(verdicts, slack, use, deliver):
    use(slack.bot_environment | {"SLACK_CHANNEL": ""})
    verdicts.screen(100, NONFINITE)
    assert deliver() == 1
    assert "SLACK_CHANNEL" in backlog(verdicts)[0].error


@pytest.mark.parametrize("error", ["invalid_blocks", "msg_blocks_too_long"])
def test_a_rejected_payload_falls_back_to_plain_text(verdicts, either_slack, deliver, error):
    verdicts.screen(100, COLLAPSED)
    either_slack.fail_next(error)
    assert deliver() == 0
    (message,) = either_slack.messages
    assert "blocks" not in message.payload
    assert "dispersion 0.05, peak 0.31" in message.text


def test_names_stay_text_and_secrets_stay_out(verdicts, either_slack, deliver):
    finding = replace(COLLAPSED, message=f"{HOSTILE} {TOKEN} https://cdn.test/w?Signature=abc")
    verdicts.screen(100, finding, run=HOSTILE)
    deliver()
    payload = either_slack.messages[0].payload
    shown = list(text_objects(payload["blocks"]))
    assert {text["type"] for text in shown} == {"plain_text"}
    for text in (payload["text"], *(text["text"] for text in shown)):
        assert not re.search(f"[<>\x1b]|\nforged|{TOKEN}|Signature", text)
    assert "&amp;lt;" in payload["text"]
    assert "://" not in payload["text"]
    assert not any(payload.get(k) for k in ("mrkdwn", "link_names", "unfurl_links", "unfurl_media"))


@given(st.text('<&a🔥\n"\\', max_size=5), st.integers(0, 3000), st.sampled_from([1, 40]))
def test_any_text_fits_slacks_limits_after_escaping(piece, repeats, count):
    text = piece * repeats
    findings = (replace(COLLAPSED, rule=text, message=text, causes=text),) * 6
    report = Report(findings, text, 1, 2, text, text, text, text)
    incident = Snapshot(1, "run", text, Severity.CRITICAL, True, report)
    event = Event("opened" if count == 1 else "digest", text, (incident,) * count)
    event = replace(event, page_url="https://lab.test")
    payload = slack_layout.rich_payload(event, compose(event))
    assert payload_error(payload) is None
    assert len(payload["text"]) <= 4000
    assert not re.search("&(?!amp;|lt;|gt;)", str(payload))


def test_the_json_webhook_keeps_its_event_id_and_fails_apart_from_slack(
    verdicts, slack, use, deliver
):
    with FakeSlack() as program:
        use(slack.webhook_environment | program.json_environment)
        verdicts.screen(100, COLLAPSED)
        slack.fail_next("internal_error", 500, times=2)
        program.fail_next("drop")
        assert [deliver() for _ in range(3)] == [2, 1, 0]
    first, again = program.events
    assert (first, len(slack.messages)) == (again, 1)
    assert first["id"] == program.requests[0][1]["Idempotency-Key"]
    (incident,) = first["incidents"]
    assert (first["type"], incident["run"], incident["step"]) == ("opened", "sft", 100)
    assert incident["findings"][0]["comparisons"][0]["baseline_value"] == 0.31


def test_a_login_in_the_webhook_url_becomes_basic_auth(verdicts, slack, use, deliver):
    url = slack.url.replace("://", "://me:p%40ss@") + JSON_HOOK
    use(slack.json_environment | {"SCREENER_WEBHOOK_URL": url})
    verdicts.screen(100, NONFINITE)
    assert deliver() == 0
    assert slack.requests[0][1]["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("variable", ["SCREENER_WEBHOOK_URL", "SLACK_WEBHOOK_URL"])
def test_a_signed_url_is_sent_as_it_is_spelled(verdicts, slack, use, deliver, variable):
    path = "/run?sp=%2Ftriggers%2Fmanual&sig=a%2Bb%7E%3D"
    use(NO_PROXY | {variable: slack.url + path})
    verdicts.screen(100, NONFINITE)
    deliver()
    assert slack.requests[0][0] == path


@pytest.mark.parametrize("status", [302, 307])
@pytest.mark.parametrize("way", ["webhook", "bot", "json"])
def test_a_redirect_is_not_followed_and_is_no_delivery(verdicts, slack, use, deliver, way, status):
    use(getattr(slack, f"{way}_environment"))
    slack.outage = Fault("moved", status, {"Location": f"{slack.url}/page"})
    verdicts.screen(100, NONFINITE)
    assert (deliver(), len(slack.requests)) == (1, 1)


def test_an_endless_reply_is_cut_before_the_deadline(verdicts, either_slack, deliver):
    verdicts.screen(100, NONFINITE)
    either_slack.fail_next("flood")
    assert deliver() == 1
    assert "Slack answered HTTP 200" in backlog(verdicts)[0].error


def test_an_upload_has_a_deadline_too(verdicts, slack, use, deliver, monkeypatch, caplog):
    use(slack.bot_environment)
    monkeypatch.setattr("screener.alerts.chart.render", lambda trends: b"picture")
    slack.upload_error = "drip"
    verdicts.screen(100)
    verdicts.screen(200, COLLAPSED)
    assert (deliver(deadline=1), len(slack.messages), slack.uploads) == (0, 1, [])
    assert "without its chart: Cannot reach Slack (no whole answer within 1 s)" in caplog.text


def test_one_event_that_is_always_refused_does_not_block_the_rest(verdicts, slack, use, deliver):
    use(slack.json_environment)
    for run in "ab":
        verdicts.screen(100, NONFINITE, run=run)
    slack.fail_next("cannot_parse", 422, times=3)
    assert [deliver() for _ in range(4)] == [2, 2, 2, 0]
    assert [event["incidents"][0]["run"] for event in slack.events] == ["b", "a"]


def test_a_database_that_cannot_record_a_delivery_causes_no_repeat(on_disk, slack, use):
    use(slack.webhook_environment)
    on_disk.screen(100, NONFINITE)
    lock, answer = FileLock("screener.duckdb.lock", thread_local=False), slack.answer
    slack.answer = lambda *request: lock.acquire() and answer(*request)
    courier = courier_for(on_disk.database)
    for _ in range(2):
        with pytest.raises(StoreError):
            courier.step()
    lock.release()
    assert (courier.step(), len(slack.messages)) == (None, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SLACK_WEBHOOK_URL", '"https://hooks.test/secret"'),
        ("SLACK_WEBHOOK_URL", "hooks.test/secret"),
        ("SCREENER_WEBHOOK_URL", "https://hooks.test:secret/"),
        ("SLACK_BOT_TOKEN", "Bearer secret"),
    ],
)
def test_a_malformed_credential_is_named_but_not_shown(use, name, value):
    use({name: value})
    with pytest.raises(UsageError, match=name) as refused:
        Receivers(Setup())
    assert "secret" not in str(refused.value)


def test_credentials_are_trimmed(use):
    use({"SLACK_BOT_TOKEN": f"{TOKEN}\r\n", "SLACK_WEBHOOK_URL": "", "SCREENER_WEBHOOK_URL": " "})
    assert Receivers(Setup()).names == ["slack"]
