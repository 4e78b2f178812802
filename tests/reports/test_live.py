"""The pages and metrics as the daemon serves them."""

import html
import re
import shutil
import threading
from contextlib import closing
from datetime import timedelta
from http.client import HTTPConnection

import pytest

from screener.alerts import responses
from screener.alerts.incidents import Route, end_first_scan, set_condition, update_run
from screener.daemon import prometheus
from screener.daemon.http import Server
from screener.daemon.pages import page_at
from screener.daemon.watchdog import Watchdog
from screener.db.alerts import incidents
from screener.db.database import Database
from screener.db.owners import OwnedRun, watch_owner
from screener.db.runs.overview import Limits
from screener.db.work import watched
from screener.reports.page import render_store
from tests.reports.test_page import COLLAPSED, HEALTHY, NAN, save, steps
from tests.support import ledgers
from tests.support.measurements import START, measured


@pytest.fixture
def database():
    with closing(Database(None)) as database:
        yield database


def words(page):
    body = page.partition("<main>")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def shown(database, address="/"):
    return words(page_at(address, database, public=False)[1])


def get(server, address):
    with closing(HTTPConnection("127.0.0.1", server.server_port, timeout=30)) as connection:
        connection.request("GET", address)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def serve(database, screened=dict):
    return Server(("127.0.0.1", 0), database, Watchdog(database.clock, 60), screened, bool)


@pytest.mark.parametrize(
    "address",
    ["/run?name=%00", "/run?name=a%00b", "/run?name=%ff%ed%a0%80", "/run?name=", "/incidents/%00"],
)
def test_a_name_that_no_run_can_have_is_not_found(database, address):
    save(database, steps(HEALTHY, 1))
    with (server := serve(database)).serving():
        assert get(server, address)[0] == 404


def test_a_bug_gets_an_answer_and_is_logged(database, caplog):
    with (server := serve(database, screened=lambda: 1 / 0)).serving():
        assert get(server, "/metrics") == (500, "This is a bug. The daemon's log has more.\n")
    assert "ZeroDivisionError" in caplog.text


def test_a_page_is_never_one_that_was_made_before_it_was_asked_for(database):
    with (server := serve(database)).serving():
        save(database, steps(HEALTHY, 1))
        assert "Nothing needs attention" in get(server, "/")[1]
        save(database, steps(NAN, 2))
        assert "1 thing needs attention" in get(server, "/")[1]


def test_each_of_many_requests_at_once_gets_its_own_page(database):
    for run in "ab":
        save(database, steps(HEALTHY, 1), run)
    titles, pages = {}, serve(database)

    def ask(number):
        _, page = pages.pages.get(f"/run?name={'ab'[number % 2]}", is_refresh=number > 3)
        titles[number] = re.search("<h1>(.*)</h1>", page)[1]

    threads = [threading.Thread(target=ask, args=[number]) for number in range(8)]
    with pages:
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert titles == dict(enumerate("abababab"))


def test_a_store_past_the_limits_is_counted_whole_and_shows_its_best_and_worst(database):
    save(database, steps(NAN, 1), "oldest")
    for number, loss in enumerate([1.0, 3.0, 1.5, 2.0, 2.5, 2.6]):
        values = HEALTHY | {"bits_per_byte_prose": loss, "probe_tokens": 9}
        save(database, steps(values, 1), f"repo{number}")
    with database.transaction() as connection:
        for number in range(3):
            set_condition(connection, f"behind:{number}", "It is behind.", Route("runs"))

    page = render_store(database, root="./", limits=Limits(ranked=4, problems=2))

    ranked = re.findall(r'td class="name" data-value="(\w+)/', page)
    assert ranked == ["repo0", "repo2", "repo5", "oldest"]
    assert words(page).startswith("4 things need attention 7 runs: 1 critical 6 ok")
    assert re.findall(r"card problem (\w+)", page) == ["warning", "critical"]
    assert "Only 2 are shown" in page
    assert "Only 4 runs are ranked" in page


def test_many_long_runs_leave_what_to_ship_to_their_own_pages(database):
    for run in "ab":
        save(database, steps(HEALTHY | {"probe_tokens": 9}, 1, 2, 3), run)

    def page(compared, *runs):
        return words(render_store(database, runs, root="./", limits=Limits(compared=compared)))

    assert page(6).count("Ship checkpoint") == 2
    assert "Ship checkpoint" not in page(5)
    assert "Each run's own page says which" in page(5)
    assert "checkpoints of a, it has the best" in page(5, "a")
    assert "Only the last 2 were compared" in page(2, "a")


def test_a_missing_source_needs_attention_at_once_and_only_once(database):
    save(database, steps(HEALTHY, 1))
    with database.transaction() as connection:
        watched.activate(connection, "/runs", "runs", "")
        watched.mark_failing(connection, "/runs", "There is no folder runs.", missing=True)
    assert shown(database).startswith("1 thing needs attention 1 run: 1 ok There is no folder runs")
    with database.transaction() as connection:
        set_condition(connection, "unreadable:/runs", "runs has lost runs.", Route("runs"))
    assert shown(database).startswith("1 thing needs attention 1 run: 1 ok runs has lost runs")


@pytest.mark.parametrize("state", ["open", "accepted", "unwatched"])
def test_no_page_advises_a_checkpoint_of_a_run_whose_folder_is_gone(database, tmp_path, state):
    folder = tmp_path / "runs" / "sft"
    (folder / "checkpoint-1").mkdir(parents=True)
    run = str(folder)[1:]
    worse = HEALTHY | {"bits_per_byte_prose": 1.5}
    save(database, [(1, HEALTHY), (2, worse)], run, alerting=state != "unwatched")
    addresses = ["/", f"/run?name={folder}", *(["/incidents/1"] if state != "unwatched" else [])]
    advice = f"Go back to {run}/checkpoint-1"
    assert all(advice in shown(database, address) for address in addresses)
    if state == "accepted":
        with database.transaction() as connection:
            responses.accept(connection, incidents.load(connection, 1), accepted=True)
            ledgers.judge(connection, str(folder))
            update_run(connection, OwnedRun(ledgers.OWNER, str(folder)), Route("runs"))

    shutil.rmtree(folder)

    for address in addresses:
        assert advice not in shown(database, address)
        assert "Resume from" not in shown(database, address)


def test_an_alert_that_is_held_for_a_first_scan_counts_as_unsent(database):
    def unsent():
        text = prometheus.render(database, {}).decode()
        return float(re.search(r"^screener_unsent_alerts (.*)", text, re.MULTILINE)[1])

    save(database, [(1, HEALTHY), (2, COLLAPSED)], alerting=False)
    assert unsent() == 0
    with database.transaction() as connection:
        update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), Route("runs"), first_scan=True)
    assert unsent() == 1
    with database.transaction() as connection:
        end_first_scan(connection, Route("runs"))
    assert unsent() == 1


def test_mid_resume_the_old_attempt_is_drawn_as_abandoned(database):
    save(database, steps(HEALTHY, 25, 50) + steps(COLLAPSED, 75, 100, 125, 150))
    with database.transaction() as connection:
        again = measured(75, version="b", saved_at=START + timedelta(days=1), **HEALTHY)
        ledgers.record(connection, again)
        update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), Route("runs"))
    page = page_at("/run?name=sft", database, public=False)[1]
    chart = page.partition('data-metric="hidden_dispersion"')[2].partition("</figure>")[0]
    assert re.findall(r'<circle class="(.*?)"', chart) == ["ok"] * 3 + ["critical abandoned"] * 3
    assert re.findall(r"<polyline(.*?) points", chart) == ["", ' class="abandoned"']
    assert 'class="band' not in chart


@pytest.mark.parametrize("lost", [False, True])
def test_the_runs_of_a_lost_source_are_said_to_be_out_of_reach(database, lost):
    owner = watch_owner("/runs")
    with database.transaction() as connection:
        watched.activate(connection, "/runs", "runs", "")
        for step, values in [(1, HEALTHY), (2, NAN)]:
            ledgers.record(connection, measured(step, **values), owner=owner)
        update_run(connection, OwnedRun(owner, "/sft"), Route("runs"))
        watched.mark_scanned(
            connection, "/runs", {"/runs": "The folder runs is empty."} if lost else {}
        )
    for address in ("/", "/run?name=sft", "/incidents/1"):
        assert ("Out of reach" in shown(database, address)) == lost
    assert ("The folder runs is empty" in shown(database, "/run?name=sft")) == lost
