from dataclasses import replace
from datetime import timedelta, timezone

import pytest

from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.db import results
from screener.db.database import Database
from screener.judge.judgement import Comparison, Finding, Result
from screener.measure.measurement import Description, Signature
from tests.support.measurements import START, measured


@pytest.fixture
def connection(tmp_path):
    with Database(tmp_path / "store.duckdb").transaction() as connection:
        yield connection


def save(connection, measurement, verdict=Verdict.OK, minute=0):
    return results.save(connection, Result(measurement, verdict, START + timedelta(minutes=minute)))


def test_a_result_comes_back_as_it_was_saved(connection):
    measurement = measured(
        5,
        run='it\'s "é"; DROP TABLE results',
        output_epsilon=0.1 + 0.2,
        description=Description("safetensors", "Llama", 10**12, "x", "org/b", True, (1, 2)),
        signature=Signature("f", "t", {"a": {"w": 2**64 - 1}}, {"body:x": (0.1, -2e-300)}),
        saved_at=START.astimezone(timezone(timedelta(hours=9))),
    )
    measurement.readings.record("hidden_dispersion", 0.3, stderr=0.01, evidence="e", sampled=True)
    measurement.readings.skip(["gap_code"], "no tokenizer")
    compared = (Comparison("hidden_dispersion", 0.3, "peak", 0.9, "sft/1"), Comparison("x", None))
    finding = Finding("collapsed", Severity.CRITICAL, "m", compared, "c", "a")
    result = Result(measurement, Verdict.CRITICAL, START, (finding,), {"r": "why"}, "b", "good")

    saved = results.save(connection, result)

    assert results.load(connection, [saved.id, 999]) == [replace(result, id=saved.id)]


def test_saving_again_keeps_the_row_and_its_id(connection):
    first = save(connection, measured(1, output_epsilon=0.1))
    again = save(connection, measured(1, output_epsilon=0.2), Verdict.WARNING)

    assert again.id == first.id
    assert results.history(connection) == [again]
    assert connection.execute("SELECT value FROM readings").fetchall() == [(0.2,)]


def test_find_prefers_the_first_recipe(connection):
    shallow = save(connection, measured(1, depth=Depth.SAMPLE))
    deep = save(connection, measured(1))
    place, fingerprint = deep.measurement.location.key, deep.measurement.fingerprint

    assert results.find(connection, place, fingerprint, ["x", "probe", "sample"]) == deep
    assert results.find(connection, place, "other", ["probe"]) is None
    assert results.find_same_content(connection, fingerprint, "sample") == shallow
    assert results.find_same_content(connection, fingerprint, "weights") is None


def test_history_is_in_stage_and_step_order_with_no_step_last(connection):
    save(connection, measured(None, name="main"), minute=1)
    save(connection, measured(5, stage=2), minute=2)
    save(connection, measured(1000, stage=1), minute=3)
    save(connection, measured(200, stage=1), minute=4)
    save(connection, measured(7, run="other"), minute=5)

    def steps(*arguments):
        return [result.step for result in results.history(connection, *arguments)]

    assert steps() == [7, 200, 1000, 5, None]
    assert steps("sft", 2) == steps("/sft", 2) == [5, None]
    assert steps(None, 2) == [7, 200]
    assert steps("unknown") == []


def test_runs_count_each_checkpoint_once_as_it_now_stands(connection):
    save(connection, measured(1))
    save(connection, measured(2), Verdict.CRITICAL)
    save(connection, measured(2, version="rewritten"))
    save(connection, measured(3), Verdict.WARNING)
    save(connection, measured(3, depth=Depth.SAMPLE), minute=1)

    [run] = results.runs(connection)

    assert (run.checkpoints, run.flagged, run.step, run.verdict) == (3, 1, 3, Verdict.WARNING)
    assert run.last_good == "sft/checkpoint-2"
