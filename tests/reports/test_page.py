"""The page in a real browser."""

import shutil

import pytest

from screener.core.depth import Depth
from screener.core.verdicts import Verdict
from screener.db import overview
from screener.db.database import Database
from screener.judge.judgement import Result
from screener.judge.rules.policy import load_policy
from screener.measure.measurement import Description
from screener.reports.axes import linear_axis
from screener.reports.charts import last_good
from screener.screening import judging
from tests.support.measurements import START, measured

HOSTILE = '<img src=x onerror="document.title=1">'
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def store(tmp_path):
    described = Description(tokenizer_family="f", cosine_histogram=(0, 5, 9, 1))
    criteria = judging.Criteria(load_policy())
    shape = {"width": 768, "input_epsilon": 0.3, "description": described}
    measurements = [
        measured(step, hidden_dispersion=dispersion, bits_per_byte_prose=loss, **shape)
        for step, dispersion, loss in [(10, 0.5, 1.2), (20, 0.5, 1.1), (30, 0.1, 2.0)]
    ]
    for name, gap in [("nine", 9.0), (HOSTILE, 10.0), ("two", 2.0)]:
        measurements.append(measured(1, run=name, gap_math=gap, **shape))
    with Database(tmp_path / "screener.duckdb").transaction() as connection:
        for measurement in measurements:
            judging.record(connection, measurement, criteria)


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
        judging.record(connection, measured(2, run="two"), judging.Criteria(load_policy()))
        assert [run[0].run for run in overview.overview(connection).runs] == ["sft"]


def test_a_checkpoint_that_was_read_less_deeply_is_not_the_last_good_one():
    run = [
        Result(measured(1), Verdict.OK, START),
        Result(measured(2, depth=Depth.SAMPLE), Verdict.OK, START),
        Result(measured(3), Verdict.CRITICAL, START),
    ]
    assert last_good(run).step == 1


def test_long_step_numbers_get_short_labels():
    axis = linear_axis([50_000, 1_500_000], whole=True)
    assert [axis.label(tick) for tick in axis.ticks] == ["0", "500k", "1000k", "1500k"]
