from dataclasses import replace

import pytest

from screener.core.verdicts import Verdict
from screener.db.database import Database
from screener.measure.metrics import catalog
from screener.ranking import stored
from screener.ranking.shipping import recommend
from tests.ranking.losses import PROSE, probed
from tests.support import ledgers

BASE = probed(0, run="base", prose=1, code=1, math=1)


def test_the_best_step_comes_with_its_ties_and_what_it_gained_and_lost():
    levels = {10: 0.95, 20: 0.9, 30: 0.901, 40: 0.93}
    run = [probed(step, prose=level, code=1.04, math=1.001) for step, level in levels.items()]
    assert recommend(run, BASE, PROSE).sentences == [
        "Ship checkpoint-20: among the sound checkpoints of sft, it has the best prose loss.",
        "Within the noise of it: checkpoint-30.",
        "It is compared with its base, base/checkpoint-0.",
        "Gained: prose loss -10.0% ±0.0%.",
        "Lost: code loss +4.0% ±0.0%.",
        "Not clearly changed: math loss +0.1% ±0.0%.",
        "A lower loss is better, and ± is the 95% interval of its change.",
    ]


@pytest.mark.parametrize("verdict", [Verdict.WARNING, Verdict.CRITICAL])
def test_a_flagged_checkpoint_is_never_advised(verdict):
    flagged = [probed(2, prose=0.8, verdict=verdict), probed(3, prose=0.9, verdict=verdict)]
    advice = recommend([probed(1, prose=0.9), *flagged], BASE, PROSE)
    assert (advice.best.step, advice.tied) == (1, ())
    assert "checkpoint-2 measures better, but is flagged. It is bad." in advice.sentences[-1]

    advice = recommend(flagged, BASE, PROSE)
    assert advice.best is None
    assert advice.sentences[0].startswith("Ship nothing: every checkpoint of sft")


def test_nor_is_one_that_somebody_else_flagged_or_that_is_gone():
    run = [replace(probed(step, prose=1 - step / 10), id=step) for step in (1, 2, 3)]
    worse = {2: probed(2, verdict=Verdict.WARNING)}
    advice = recommend(run, None, PROSE, worse=worse, deleted=["/sft/checkpoint-3"])
    assert advice.best.step == 1
    assert "checkpoint-3 measures better, but has been deleted" in advice.sentences[-1]


def test_a_run_that_never_beats_its_base_is_said_not_to():
    advice = recommend([probed(1, prose=1.01), probed(2, prose=1.02)], BASE, PROSE, asked=False)
    assert "no better than its base" in advice.sentences[0]


@pytest.mark.parametrize("base", [BASE, None])
@pytest.mark.parametrize(
    ("log", "asked", "metric", "step"),
    [
        (None, False, "bits_per_byte_code", 3),
        ("trainer_eval_loss", False, "trainer_eval_loss", 2),
        ("trainer_eval_loss", True, "bits_per_byte_prose", 1),
    ],
)
def test_a_tune_for_other_text_is_judged_by_what_it_is_for(base, log, asked, metric, step):
    run = [
        probed(
            n,
            prose=0.98 + n / 100,
            code=1 - n / 10,
            math=1 - n / 50,
            logged={log: x} if log else (),
        )
        for n, x in ((1, 3.0), (2, 2.0), (3, 2.5))
    ]
    advice = recommend(run, base, PROSE, asked=asked)
    assert (advice.metric, advice.best.step) == (metric, step)
    assert ("prose loss" in advice.sentences[1]) != asked


def test_geometry_is_no_ground_for_advice_and_nor_is_one_checkpoint():
    run = [probed(step, prose=1, logged={"gap_math": step / 10}) for step in (1, 2)]
    assert recommend(run, None, catalog.lookup("gap_math")) is None
    assert recommend(run[:1], None, PROSE) is None


def test_advice_on_the_end_of_a_long_stored_run_says_so():
    database = Database(None)
    with database.transaction() as connection:
        for step in (1, 2, 3):
            ledgers.record(connection, probed(step, prose=1 + step / 1000).measurement)
    assert stored.stored_recommendation(database, "/sft").best.step == 1

    advice = stored.stored_recommendation(database, "/sft", limit=2)
    assert (advice.best.step, advice.sentences[-1][:15]) == (2, "Only the last 2")


def test_nothing_is_advised_if_every_step_is_worse_than_the_base_at_its_task():
    run = [probed(step, prose=1.03) for step in (10, 20)]
    advice = recommend(run, BASE, PROSE)
    assert advice.best is None
    assert "is worse than its base by prose loss" in advice.sentences[-1]


def test_a_held_out_loss_decides_even_where_the_default_text_gains_too():
    run = [
        probed(step, prose=prose, logged={"trainer_eval_loss": held_out, "trainer_gain": 0.7})
        for step, prose, held_out in ((1, 0.9, 2.0), (2, 0.95, 1.0), (3, 0.96, 0.6))
    ]
    advice = recommend(run, BASE, PROSE, asked=False)
    assert advice.sentences[0].startswith("Ship checkpoint-3")
    assert advice.sentences[0].endswith("the best held-out loss.")
