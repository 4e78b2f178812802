"""The pages. The slow tests open them in a real browser, at a phone's width."""

import html
import re
import shutil
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from screener.alerts.incidents import Route, set_condition, update_run
from screener.core.verdicts import Verdict
from screener.daemon.pages import page_at
from screener.db.alerts import incidents
from screener.db.database import Database
from screener.db.owners import OwnedRun, base_owner
from screener.db.runs import facts, judgements
from screener.db.runs.overview import Limits
from screener.db.work import watched
from screener.judge.entry import BaseRef
from screener.judge.fold import Criteria
from screener.measure.measurement import Description
from screener.measure.probe.reference import load_reference, passages_by_id
from screener.ranking.leaderboard import Leaderboard
from screener.ranking.ordering import order
from screener.reports.axes import linear_axis
from screener.reports.incident_detail import read_incident_detail
from screener.reports.page import render_incident, render_leaderboard, render_store
from tests.ranking.losses import PROSE, probed
from tests.support import ledgers
from tests.support.browser import DESK
from tests.support.measurements import START, measured

HOSTILE = '<img src=x onerror="document.title=1">'
HEALTHY, COLLAPSED, NAN = (
    {"hidden_dispersion": 0.5, "bits_per_byte_prose": 1.0, "nonfinite_values": 0},
    {"hidden_dispersion": 0.05, "bits_per_byte_prose": 2.0, "nonfinite_values": 0},
    {"nonfinite_values": 1},
)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "screener.duckdb")) as database:
        yield database


def steps(values, *numbers):
    return [(number, values) for number in numbers]


def save(database, saves, run="sft", *, alerting=True, base=None, criteria=ledgers.DEFAULT):
    """An hour apart, in this order."""
    with database.transaction() as connection:
        for hour, (step, values) in enumerate(saves):
            measurement = measured(step, run=run, saved_at=START + timedelta(hours=hour), **values)
            judgements.record(connection, ledgers.OWNER, measurement, BaseRef(id=base and base.id))
        ledgers.judge(connection, f"/{run}", criteria)
        if alerting:
            update_run(connection, OwnedRun(ledgers.OWNER, f"/{run}"), Route("runs"))


def column(page, table, selector="td.name"):
    return [text.strip() for text in page.locator(f"{table} {selector}").all_inner_texts()]


def fact(card, label):
    return card.locator(f"dt:text-is('{label}') + dd").text_content()


@pytest.mark.slow
def test_the_page_works_offline_sorts_and_keeps_names_as_text(database, cli, visit):
    described = Description(tokenizer_family="f", cosine_histogram=(0, 5, 9, 1))
    shape = {"width": 768, "input_epsilon": 0.3, "description": described}
    save(database, [(10, HEALTHY | shape), (20, HEALTHY | shape), (30, COLLAPSED | shape)])
    for name, gap in [("nine", 9.0), (HOSTILE, 10.0), ("two", 2.0)]:
        save(database, [(1, shape | {"gap_math": gap})], name)
    assert cli("report").out == "screener-report.html\n"
    page = visit(Path("screener-report.html").read_text())

    def runs():
        return [name.partition("/")[0] for name in column(page, ".leaderboard")]

    assert runs() == [HOSTILE, "nine", "two", "sft"]
    assert page.locator("img").count() == 0
    page.get_by_role("button", name="math gap").click()
    assert runs() == ["two", "nine", HOSTILE, "sft"]
    page.get_by_role("button", name="math gap").click()
    assert runs() == [HOSTILE, "nine", "two", "sft"]
    page.locator(".leaderboard").get_by_role("button", name="checkpoint").click()
    assert runs()[-2:] == ["sft", "two"]
    page.get_by_role("button", name="#").click()
    assert runs() == [HOSTILE, "nine", "two", "sft"]

    chart = page.locator("[data-metric=hidden_dispersion]")
    good, bad = (chart.locator(f"circle.{kind}").last.bounding_box() for kind in ("ok", "critical"))
    marked = chart.locator("line.good").bounding_box()["x"]
    assert bad["x"] > good["x"] == pytest.approx(marked, abs=5)
    assert bad["y"] > good["y"]
    assert "higher is better" in chart.inner_text()
    chart.locator("circle.critical").click()
    assert page.inner_text("#tip") == "sft/checkpoint-30: 0.05"
    assert column(page, ".run .legend", "span") == ["By step", "ok", "critical", "last good"]

    page.get_by_text("Embedding geometry").click()
    assert page.locator("#histograms figure").count() == 4
    assert page.locator("#widths circle.published").count() == 45
    assert page.locator("#widths text").first.bounding_box()["height"] > 8


def test_each_page_gives_the_verdict_and_escapes_names(database):
    save(database, [(1, HEALTHY), (2, COLLAPSED)], HOSTILE)
    results = [probed(1, run=HOSTILE, prose=1), probed(2, run=HOSTILE, prose=2)]
    board = render_leaderboard(Leaderboard(PROSE.name, tuple(order(results, PROSE))))
    store, incident = render_store(database), render_incident(read_incident_detail(database, 1))
    for page in (store, incident, board):
        assert "<img" not in page
        assert f"{HOSTILE}/checkpoint-1" in html.unescape(page)
    assert "1 thing needs attention" in store
    assert "card problem critical" in incident


def test_an_unknown_run_or_domain_and_an_unwritable_path_are_named(database, cli):
    save(database, [(1, {"gap_math": 1.0})])
    assert "No run is called other" in cli("report", "sft", "other").err
    assert "Cannot write absent/page.html" in cli("report", "--html", "absent/page.html").err
    mistyped = cli("report", "--domain", "maths")
    assert (mistyped.code, "Did you mean 'math'?" in mistyped.err) == (2, True)


@pytest.mark.parametrize("alerting", [True, False], ids=["watched", "checked"])
@pytest.mark.parametrize(
    ("saves", "story", "abandoned"),
    [
        (
            steps(HEALTHY, *range(100, 700, 100), 250) + steps(COLLAPSED, 350, 450),
            ("350", "250"),
            4,
        ),
        (steps(HEALTHY, 100, 200) + steps(COLLAPSED, 300, 400) + steps(HEALTHY, 250, 350), (), 2),
        (
            [(100, HEALTHY), (200, NAN), *steps(HEALTHY, 300, 800), *steps(COLLAPSED, 900, 1000)],
            ("900", "800"),
            0,
        ),
        (steps(HEALTHY, 1, 2) + steps(COLLAPSED, *range(3, 18)), ("3", "2"), 0),
    ],
    ids=["resumed and collapsed", "recovered", "an old fault", "longer than is listed"],
)
@pytest.mark.slow
def test_the_page_tells_a_runs_story_as_its_alert_does(visit, saves, story, abandoned, alerting):
    save(database := Database(None), saves, alerting=alerting)
    with database.reading() as connection:
        reports = [incident.report for incident in incidents.listed(connection, only_open=True)]
    told = tuple(name.rpartition("-")[2] for r in reports for name in (r.first_bad, r.last_good))
    assert told == (story if alerting else ())

    page = visit(render_store(database, limits=Limits(rows=10)))

    assert page.locator(".run h3 .badge").inner_text() == ("critical" if story else "ok")
    assert page.locator(".problem.critical").count() == bool(story)
    if story:
        card = page.locator(".problem").first
        named = fact(card, "Bad checkpoints") + fact(card, "Go back to")
        assert tuple(re.findall(r"checkpoint-(\d+)", named)) == story
        assert card.locator("dd").nth(2).bounding_box()["y"] < page.viewport_size["height"]
    chart = page.locator("[data-metric=hidden_dispersion]")
    assert chart.locator("circle.abandoned").count() == abandoned
    assert chart.locator("polyline").count() == 1 + bool(abandoned)
    assert chart.locator("line.good").count() == bool(story)


@pytest.mark.slow
def test_every_broken_run_is_told_of_however_few_are_charted(database, visit):
    for run in "ab":
        save(database, [(1, HEALTHY), (2, COLLAPSED)], run, alerting=False)
    save(database, steps(HEALTHY, 1, 2), "newest")
    page = visit(render_store(database, limits=Limits(charted=1)))
    assert [fact(card, "Go back to")[:14] for card in page.locator(".problem").all()] == [
        "b/checkpoint-1",
        "a/checkpoint-1",
    ]
    assert column(page, ".run h3", ".badge") == ["critical"]


@pytest.mark.slow
def test_open_incidents_come_first_and_the_newest_leads(database, visit):
    save(database, steps(HEALTHY, 1, 2), "fine")
    with database.transaction() as connection:
        set_condition(connection, "stalled:/fine", "fine has saved nothing for 3h.", Route("runs"))
        set_condition(connection, "unreadable:/x", "There is no folder x.", Route("x"))
    page = visit(render_store(database))
    assert page.locator("h1").inner_text() == "2 things need attention"
    assert column(page, ".problem", "summary b") == [
        "There is no folder x",
        "fine has saved nothing for 3h",
    ]
    assert page.locator("main .card").first.get_attribute("data-key") == "2"
    assert visit(render_store(database, ["fine"])).locator(".problem").count() == 1


@pytest.mark.slow
def test_it_says_when_there_is_no_good_checkpoint_or_it_is_gone(database, visit, tmp_path):
    run = str(tmp_path / "sft")[1:]
    for step in (1, 2, 3):
        Path(f"sft/checkpoint-{step}").mkdir(parents=True)
    save(database, [*steps(HEALTHY, 1, 2), (3, COLLAPSED)], run)

    def advice():
        card = visit(render_store(database)).locator(".problem").first
        return f"{fact(card, 'Go back to')} {fact(card, 'What to try')}".replace(f"{run}/", "")

    assert advice().startswith("checkpoint-2 (the last good checkpoint). Resume from the last good")
    shutil.rmtree("sft/checkpoint-2")
    assert re.match(
        r"checkpoint-1 .* checkpoint-2, is gone.* Resume from checkpoint-1 at", advice()
    )
    shutil.rmtree("sft/checkpoint-1")
    assert re.match(r"nothing.* is gone, and no other is left. Start again at a lower", advice())
    save(database, [(1, NAN)], "never good")
    assert advice().startswith("nothing. No good checkpoint was seen.")
    assert "last good" not in advice()


@pytest.mark.slow
def test_runs_are_ranked_by_the_domain_that_they_were_screened_for(database, visit):
    for run, math, code in [("a", 2.0, 1.0), ("b", 1.0, 2.0)]:
        saves = [(1, {"gap_math": math, "gap_code": code})]
        save(database, saves, run, criteria=Criteria(ledgers.DEFAULT.policy, "code"))
    page = visit(render_store(database))
    assert column(page, ".leaderboard") == ["b/checkpoint-1", "a/checkpoint-1"]


@pytest.mark.slow
def test_a_run_gets_a_sortable_table_its_trainers_curves_and_what_to_ship(database, visit):
    def values(loss):
        return HEALTHY | {"bits_per_byte_prose": loss, "trainer_loss": 3 * loss, "probe_tokens": 9}

    save(database, [(90, values(1.02)), (100, values(1.0)), (110, values(1.01))])
    page = visit(render_store(database, ["sft"]))
    assert "checkpoint-100" in page.locator(".ship b").inner_text()
    assert column(page, ".run figcaption", "b")[:2] == ["Prose loss", "Training loss"]
    for heading, steps in [("Checkpoint", [90, 100, 110]), ("prose loss", [100, 110, 90])]:
        page.locator(".checkpoints").get_by_role("button", name=heading).click()
        assert column(page, ".checkpoints") == [f"checkpoint-{step}" for step in steps]


@pytest.mark.slow
def test_an_empty_store_says_what_is_watched_and_what_to_do(database, visit):
    with database.transaction():
        pass
    assert "screener watch --dir" in visit(render_store(database)).inner_text("main")
    with database.transaction() as connection:
        watched.activate(connection, "/runs", "runs", "")
    page = visit(render_store(database))
    assert column(page, "#sources") == ["runs"]
    assert "screener status" in page.inner_text("main")
    assert page.locator("svg").count() == 0


@pytest.mark.parametrize("name", ["x_" * 29 + "x", "実験\u3000一 می\u200cروم"])
@pytest.mark.slow
def test_a_name_wraps_reads_as_on_disk_and_stays_in_view(database, visit, name):
    save(database, [(1, HEALTHY | {"gap_math": 1.0}), (2, COLLAPSED | {"gap_math": 1.0})], name)
    assert name in visit(render_incident(read_incident_detail(database, 1))).inner_text("main")
    page = visit(render_store(database))
    assert name in page.locator(".run h3").inner_text()
    for table in (".leaderboard", ".checkpoints"):
        box = page.locator(f"{table} td.name").first.bounding_box()
        assert 0 < box["x"] < box["x"] + box["width"] < 390


@pytest.mark.slow
def test_a_base_is_no_run_and_what_went_unchecked_takes_one_line(database, visit):
    with database.transaction() as connection:
        origin = measured(None, run="base", name="model", **HEALTHY)
        base = ledgers.record(connection, origin, owner=base_owner("f", "runs"))
    for run in "ab":
        save(database, steps(HEALTHY, 1, 2), run, base=base)
    broken = measured(1, run="c", **NAN)
    for metric in ("gap_math", "gap_code", "output_epsilon", "input_epsilon", "body_norm"):
        broken.readings.skip([metric], f"NaN in what {metric} reads")
    with database.transaction() as connection:
        ledgers.record(connection, broken, base=base)

    page = visit(render_store(database))
    page.set_viewport_size(DESK)

    assert page.inner_text("#counts") == "3 runs: 1 critical 2 ok"
    assert page.locator(".run").first.locator("line.base").count() == 2
    assert page.locator("#unchecked p").count() >= 5
    assert len(page.inner_text("#unchecked").strip().splitlines()) == 1


def test_long_step_numbers_get_short_labels():
    axis = linear_axis([50_000, 1_500_000], whole=True)
    assert [axis.label(tick) for tick in axis.ticks] == ["0", "500k", "1000k", "1500k"]


@pytest.mark.slow
def test_an_incident_shows_the_passages_and_answers_that_got_worse(database, visit, cli):
    texts = {"a": "It stays.", "b": f"def f():\n\treturn {HOSTILE}", "c": "It slips."}
    answer = f'Asked "Hi", it answered "{HOSTILE}" and did not stop.'
    with database.transaction() as connection:
        facts.save_passages(connection, texts)
        for step, values, losses in [(1, HEALTHY, (1, 1, 1)), (2, COLLAPSED, (1, 3.5, 1.5))]:
            measurement = measured(step, **values)
            measurement.readings.record_vector(
                "bits_per_byte_prose", dict(zip(texts, losses, strict=True))
            )
            if values is COLLAPSED:
                measurement.readings.record("sample_answers", 1, evidence=answer)
            ledgers.record(connection, measurement)
        update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), Route("runs"))

    printed = cli("alerts", 1, "--html", "incident.html").out
    page = visit(Path("incident.html").read_text())

    for shown in (printed, page.inner_text("main")):
        assert "2 of 3 passages got worse" in shown
        assert answer in shown
    assert column(page, "#passages", "pre") == [texts["b"].expandtabs(4), texts["c"]]
    assert column(page, "#passages", ".badge") == ["+250%", "+50%"]
    assert "+100.00%" in page.inner_text("#changes")
    assert page.locator("img").count() == 0


@pytest.mark.parametrize("public", [False, True])
def test_a_public_port_serves_built_in_passages_but_not_the_users_own(database, public):
    label, built_in = next(iter(passages_by_id(load_reference({})).items()))
    texts = {label: built_in, "own": "A patient's notes."}
    with database.transaction() as connection:
        facts.save_passages(connection, texts)
        for step, values in [(1, HEALTHY), (2, COLLAPSED)]:
            measurement = measured(step, **values)
            measurement.readings.record_vector("bits_per_byte_prose", dict.fromkeys(texts, step))
            ledgers.record(connection, measurement)
        update_run(connection, OwnedRun(ledgers.OWNER, "/sft"), Route("runs"))

    page = html.unescape(page_at("/incidents/1", database, public=public)[1])

    assert built_in[:40] in page
    assert (texts["own"] in page, "`screener alerts 1`" in page) == (not public, public)


@pytest.mark.slow
def test_a_phone_shows_what_a_leaderboard_is_ordered_by_without_scrolling(visit):
    results = [
        probed(1, run="an-org/a-long-name", prose=1),
        probed(2, prose=1.1, wobble=0.1),
        probed(3, prose=3, verdict=Verdict.CRITICAL),
    ]
    page = visit(render_leaderboard(Leaderboard(PROSE.name, tuple(order(results, PROSE)))))
    heading = page.locator(".leaderboard th", has_text="prose loss").bounding_box()
    frame = page.locator(".scroll").first.bounding_box()
    assert heading["x"] + heading["width"] <= frame["x"] + frame["width"] + 8  # Its padding.
