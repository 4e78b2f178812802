"""Stored stages are found by their digests, so a stage that has not changed must keep its own."""

from screener.core.depth import Depth
from screener.measure.metrics import catalog
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import STAGES, Recipe
from screener.measure.stages import RUNNERS


def test_only_the_stage_that_gains_a_metric_is_measured_again(monkeypatch):
    before = Recipe.load(Depth.PROBE).stages
    monkeypatch.setattr(catalog, "METRICS", (*catalog.METRICS, Metric("new", Depth.WEIGHTS, "")))
    after = Recipe.load(Depth.PROBE).stages
    assert [name for name in before if before[name] != after[name]] == ["weights"]


def test_a_budget_changes_only_the_stage_that_reads_the_text():
    usual, other = (Recipe.load(Depth.PROBE, probe_tokens=n).stages for n in (None, 100))
    assert [name for name in usual if usual[name] != other[name]] == ["probe"]


def test_every_stage_can_be_run():
    assert RUNNERS.keys() == STAGES.keys()
