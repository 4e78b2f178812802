"""From a real daemon's alert to its page, and to the commands that it offers."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from screener.core.errors import UsageError
from screener.daemon.config import load_config
from tests.support.browser import PHONE, browser, fits
from tests.support.daemons import query, request, wait_until, write_checkpoint, write_config

__all__ = ["browser"]
RUN = "runs/it's [a] run"


@pytest.fixture
def jumped(cli, measurer, slack):
    """Incident 1: the weights jump at step 30, after the trainer has deleted step 20."""
    write_config({"dir": "runs", "base": "none"}, page_url="https://lab.test/screener/")
    for step in (10, 20):
        write_checkpoint(RUN, step, age=900 - 10 * step)
    cli("watch", "--once")
    shutil.rmtree(f"{RUN}/checkpoint-20")
    write_checkpoint(RUN, 30, scale=4, age=600)
    cli("watch", "--once")


def paste(cli, monkeypatch, option):
    """The line that `alerts 1` printed, from another folder."""
    [line] = [line for line in cli("alerts", 1).out.splitlines() if f" {option} " in line]
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(Path.cwd().parent)
        assert cli(*shlex.split(line)[1:]).code == 0


def test_the_alert_and_the_incident_need_no_file_that_is_gone(jumped, cli, slack):
    [alert] = slack.messages
    assert alert.title == f"Critical: The weights have blown up ({RUN}, step 30)"
    assert f"Go back to: {RUN}/checkpoint-10 (the latest good one that is left)" in alert.text
    assert f"that is left). The last good checkpoint, {RUN}/checkpoint-20" in alert.text
    assert "<https://lab.test/screener/incidents/1|" in alert.text
    assert "\nhttps://lab.test/screener/incidents/1\n" in alert.payload["text"]

    shutil.rmtree(f"{RUN}/checkpoint-30")
    whole = cli("alerts", 1, "--format", "json", "--html", "incident.html").json
    assert (whole["go_back_to"], whole["diff"]["a"]) == (f"{RUN}/checkpoint-10", whole["last_good"])
    for tensor in whole["diff"]["tensors"]:  # Times 4 is a change of 3.
        expected = 3 if "proj" in tensor["name"] else 0
        assert tensor["relative_change"] == pytest.approx(expected, rel=0.6, abs=0.01)
    assert [p["position"] for p in whole["curves"] if p["metric"] == "body_norm"] == [10, 20, 30]
    assert "level-5" in Path("incident.html").read_text().partition("<main>")[2]
    for output in ("table", "markdown", "csv"):
        assert re.search("body_norm|size of the weights", cli("alerts", 1, "--format", output).out)


def test_an_accepted_change_is_the_new_level_until_that_is_taken_back(
    jumped, cli, slack, monkeypatch
):
    paste(cli, monkeypatch, "--accept")
    write_checkpoint(RUN, 40, scale=4)
    cli("watch", "--once")
    assert query("SELECT DISTINCT verdict FROM checkpoints") == [("ok",)]
    assert "accepted" in cli("alerts").out
    paste(cli, monkeypatch, "--unaccept")
    cli("watch", "--once")
    paste(cli, monkeypatch, "--accept")
    write_checkpoint(RUN, 50, scale=16)  # New trouble, before the daemon has seen the acceptance.
    cli("watch", "--once")
    told = [message.title.partition(":")[0] for message in slack.messages]
    assert told[:3] == ["Critical", "Accepted", "Reopened (critical)"]
    assert sorted(told[3:]) == ["Accepted", "Critical"]
    assert query("SELECT step FROM checkpoints WHERE verdict <> 'ok'") == [(50,)]


def test_what_was_accepted_does_not_excuse_the_run_after_a_rollback(jumped, cli):
    cli("alerts", 1, "--accept")
    cli("watch", "--once")
    write_checkpoint(RUN, 25, age=300)
    write_checkpoint(RUN, 35, scale=4)
    cli("watch", "--once")
    assert query("SELECT step FROM checkpoints WHERE verdict <> 'ok'") == [(35,)]


def test_a_fault_can_be_silenced_but_not_accepted(cli, measurer, slack, monkeypatch):
    write_config()
    write_checkpoint(RUN, 10, nan=True)
    cli("watch", "--once")
    assert "--accept" not in cli("alerts", 1).out
    for arguments, cause in [
        ([1, "--accept"], "cannot be accepted"),
        ([1, "--unaccept"], "has not been accepted"),
        ([1, "--silence", "90"], "not a duration"),
        ([1, "--open"], "take no incident"),
        ([10**30], "There is no incident"),
        (["--accept"], "Name the incident"),
    ]:
        refused = cli("alerts", *arguments)
        assert (refused.code, cause in refused.err) == (2, True)
    paste(cli, monkeypatch, "--silence")
    assert cli("alerts", "--format", "json").json[0]["silenced_until"]


def test_a_fault_whose_rule_also_looks_at_a_baseline_cannot_be_accepted(cli, measurer):
    when = "now.nonfinite_values > 0 AND coalesce(now.width = previous.width, true)"
    Path("mine.yaml").write_text(f"rules: [{{name: nonfinite_weights, when: '{when}'}}]")
    write_config({"dir": "runs", "policy": "mine.yaml"})
    write_checkpoint(RUN, 10, age=60)
    write_checkpoint(RUN, 20, nan=True)
    cli("watch", "--once")
    assert '"previous"' in query("SELECT comparisons FROM findings")[0][0]
    assert "--accept" not in cli("alerts", 1).out
    assert "cannot be accepted" in cli("alerts", 1, "--accept").err


@pytest.mark.parametrize("url", ["lab.test", "https://me:pw@lab.test", "https://lab.test/a|b>"])
def test_a_page_url_that_cannot_be_linked_to_is_refused(url):
    write_config(page_url=url)
    with pytest.raises(UsageError, match=r"page_url.*expected an address"):
        load_config(Path("screener.yaml"))


@pytest.mark.slow
def test_the_live_page_stays_current_and_an_alert_links_to_its_incident(
    watching, slack, browser, caplog
):
    caplog.set_level("INFO", "screener")
    write_config({"dir": "runs", "base": "none"}, listen=0)
    for step in (10, 20):
        write_checkpoint(RUN, step)
    page = browser.new_page(viewport=PHONE, permissions=["clipboard-read"])
    page.clock.install()
    with watching() as daemon:
        wait_until(lambda: daemon.screened["ok"] == 2)
        page.goto(url := re.search(r"Listening on (\S+)", caplog.text)[1])
        assert page.inner_text("h1") == "Nothing needs attention"
        page.locator(".checkpoints").get_by_role("button", name="Checkpoint").click()

        write_checkpoint(RUN, 30, scale=4)
        link = re.search(r"<(http\S+)\|", slack.wait_for(1)[0].text)[1]
        page.clock.fast_forward(11_000)
        page.get_by_text("1 thing needs attention").wait_for()
        assert page.locator(".checkpoints td.name").last.inner_text() == "checkpoint-30"

        page.get_by_role("link", name="Open incident 1").click()
        assert (page.url, page.inner_text("h1")) == (link, "The weights have blown up")
        assert fits(page)
        page.get_by_role("button", name="Copy").first.click()
        copied = page.evaluate("navigator.clipboard.readText()")
        assert shlex.split(copied)[:4] == ["screener", "alerts", "1", "--accept"]
        page.get_by_role("link", name=RUN).click()
        assert page.inner_text("h1") == RUN
        for path in ("incidents/2", "incidents/x", "run?name=other", "run"):
            assert request(f"{url}/{path}")[0] == 404
    page.clock.fast_forward(11_000)
    page.get_by_text("The daemon is not answering").wait_for()
