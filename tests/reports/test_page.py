"""The page in a real browser."""

import re
import shutil
from datetime import timedelta

import pytest

from screener.alerts.incidents import update_run
from screener.alerts.routing import Route
from screener.db import incidents, judgements, overview
from screener.db.database import Database
from screener.db.owned_run import OwnedRun
from screener.judge.entry import BaseRef
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from screener.measure.measurement import Description
from screener.reports.axes import linear_axis
from screener.reports.page import render_store
from tests.support import ledgers
from tests.support.measurements import START, measured

HOSTILE = '<img src=x onerror="document.title=1">'
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def store(tmp_path):
    described = Description(tokenizer_family="f", cosine_histogram=(0, 5, 9, 1))
    criteria = Criteria(load_policy())
    shape = {"width": 768, "input_epsilon": 0.3, "description": described}
    measurements = [
        measured(step, hidden_dispersion=dispersion, bits_per_byte_prose=loss, **shape)
        for step, dispersion, loss in [(10, 0.5, 1.2), (20, 0.5, 1.1), (30, 0.1, 2.0)]
    ]
    for name, gap in [("nine", 9.0), (HOSTILE, 10.0), ("two", 2.0)]:
        measurements.append(measured(1, run=name, gap_math=gap, **shape))
    with Database(tmp_path / "screener.duckdb").transaction() as connection:
        for measurement in measurements:
            ledgers.record(connection, measurement, criteria)


@pytest.fixture
def page(store, cli, tmp_path):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    assert cli("report").out == "screener-report.html\n"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True)
        trouble = []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
        page.goto((tmp_path / "screener-report.html").as_uri())
        yield page
        assert trouble == []


def test_the_page_works_offline_sorts_and_keeps_names_as_text(page):
    def runs():
        return [
            name.strip().partition("/")[0] for name in page.locator("td.name").all_inner_texts()
        ]

    assert runs() == [HOSTILE, "nine", "two", "sft"]
    assert page.locator("img").count() == 0
    page.get_by_role("button", name="gap_math").click()
    assert runs() == ["two", "nine", HOSTILE, "sft"]
    page.get_by_role("button", name="gap_math").click()
    assert runs() == [HOSTILE, "nine", "two", "sft"]

    assert "last good: sft/checkpoint-20" in page.locator(".run h3").inner_text()
    chart = page.locator(".run figure", has_text="hidden_dispersion")
    good, bad = (chart.locator(f"circle.{kind}").last.bounding_box() for kind in ("ok", "critical"))
    assert (
        bad["x"] > good["x"] == pytest.approx(chart.locator("line.good").bounding_box()["x"], abs=4)
    )
    assert bad["y"] > good["y"]
    assert page.locator("#histograms figure").count() == 4
    assert page.locator("#widths circle.published").count() == 45

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
    assert page.locator("#widths text").first.bounding_box()["height"] > 8


def test_an_unknown_run_and_an_unwritable_path_are_named(store, cli):
    assert "No run is called other" in cli("report", "sft", "other").err
    assert "Cannot write absent/page.html" in cli("report", "--html", "absent/page.html").err


def test_a_broken_run_is_charted_before_newer_healthy_ones(store, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "MAX_CHARTED_RUNS", 1)
    with Database(tmp_path / "screener.duckdb").transaction() as connection:
        ledgers.record(connection, measured(2, run="two"), Criteria(load_policy()))
        assert [run.run for run, _ in overview.overview(connection).charted] == ["sft"]


HEALTHY, COLLAPSED, NAN = (
    {"hidden_dispersion": 0.5, "bits_per_byte_prose": 1.0, "nonfinite_values": 0},
    {"hidden_dispersion": 0.05, "bits_per_byte_prose": 2.0, "nonfinite_values": 0},
    {"nonfinite_values": 1},
)


def steps(values, *numbers):
    return [(number, values) for number in numbers]


@pytest.mark.parametrize(
    ("saves", "story", "abandoned"),
    [
        (
            steps(HEALTHY, *range(100, 700, 100), 250) + steps(COLLAPSED, 350, 450),
            ("critical", "350", "250"),
            4,
        ),
        (
            steps(HEALTHY, 100, 200) + steps(COLLAPSED, 300, 400) + steps(HEALTHY, 250, 350),
            ("ok",),
            2,
        ),
        (
            [(100, HEALTHY), (200, NAN), *steps(HEALTHY, 300, 800), *steps(COLLAPSED, 900, 1000)],
            ("critical", "900", "800"),
            0,
        ),
        (steps(HEALTHY, 1, 2) + steps(COLLAPSED, *range(3, 158)), ("critical", "3", "2"), 0),
    ],
    ids=["resumed and collapsed", "recovered", "an old fault", "a long run"],
)
def test_the_page_tells_a_runs_story_as_its_alert_does(tmp_path, saves, story, abandoned):
    database, run = Database(None), OwnedRun(ledgers.OWNER, "/sft")
    with database.transaction() as connection:
        for hour, (step, values) in enumerate(saves):
            measurement = measured(step, saved_at=START + timedelta(hours=hour), **values)
            judgements.record(connection, run.owner, measurement, BaseRef())
        ledgers.judge(connection, run.key)
        update_run(connection, run, Route("runs"))
        reports = [incident.report for incident in incidents.listed(connection, only_open=True)]

    html = render_store(database)

    heading = re.search(r"<h3>.*?</h3>", html, re.S)[0]
    assert (
        *re.findall(r'badge (\w+)"', heading),
        *re.findall(r"checkpoint-(\d+)", heading),
    ) == story
    told = [name.rpartition("-")[2] for r in reports for name in (r.first_bad, r.last_good)]
    assert told == list(story[1:])
    chart = re.search(r"<figcaption>hidden_dispersion.*?</svg>", html, re.S)[0]
    assert chart.count("(abandoned)") == abandoned
    assert chart.count("<polyline") == 1 + bool(abandoned)
    assert ("last good</text>" in chart) == (story[0] != "ok")


def test_long_step_numbers_get_short_labels():
    axis = linear_axis([50_000, 1_500_000], whole=True)
    assert [axis.label(tick) for tick in axis.ticks] == ["0", "500k", "1000k", "1500k"]
