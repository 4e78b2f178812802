"""Two checkpoints' abilities, compared and put into words."""

import random
from dataclasses import replace

import pytest
from scipy import stats

from screener.judge import abilities
from screener.judge.scorecard import scorecard
from screener.measure.exam.table import ABILITIES
from screener.measure.metrics.forward import closer_look_at
from tests.support.measurements import examined


def changes(before, after):
    return abilities.compare(examined(100, before), examined(200, after))


def in_words(changes):
    return "; ".join(each.words for each in abilities.real_changes(changes))


def test_the_error_is_that_of_a_paired_t_test_on_the_shared_items():
    draw = random.Random(0)
    before = [draw.random() for _ in range(30)]
    after = [mark * draw.uniform(0.7, 1) for mark in before[:20]]
    [change] = changes({"arithmetic": before}, {"arithmetic": after})
    expected = stats.ttest_rel(after, before[:20])
    assert change.items == 20
    assert change.before == pytest.approx(sum(before[:20]) / 20)
    assert change.difference / change.stderr == pytest.approx(expected.statistic)
    assert change.is_real


@pytest.mark.parametrize("count", [6, 12, 100])
@pytest.mark.parametrize("normal", [2, 3])
def test_few_items_widen_the_margin_as_students_t_does(normal, count):
    exact = stats.t.isf(stats.norm.sf(normal), count - 1)
    assert abilities.student(normal, count) == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("after", [[0.9, 0.1, 0.9, 0.3], [0.505] * 4])
def test_scatter_and_rounding_are_no_real_change(after):
    [change] = changes({"arithmetic": [0.5] * 4}, {"arithmetic": after})
    assert not change.is_real
    assert in_words([change]) == ""


def test_the_largest_change_is_named_first():
    before = {"knowledge": [0.8] * 4, "arithmetic": [0.41] * 4, "code": [0.5] * 4}
    after = {"knowledge": [0.85] * 4, "arithmetic": [0.58] * 4, "code": [0.5] * 4}
    card = scorecard(examined(200, after), examined(100, before))
    assert (card.gained, card.lost) == (("arithmetic 41% to 58%", "knowledge 80% to 85%"), ())


@pytest.mark.parametrize(("helpfulness", "outcome"), [(0.95, "gained"), (0.1, "changed")])
def test_refusing_everything_is_no_gain_in_declining(helpfulness, outcome):
    before = examined(100, {"declining": [0.1] * 4, "helpfulness": [1] * 4})
    after = examined(200, {"declining": [0.9] * 4, "helpfulness": [helpfulness] * 4})
    card = scorecard(after, before)
    assert {each.title: each.outcome for each in card.abilities}["declining"] == outcome
    assert bool(card.gained) == (outcome == "gained")


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ((0.9, 0.9, 0.9), (0.9, 0.9, 0), "recall now fails past 2,000 tokens"),
        ((0.9, 0.9, 0.1), (0.9, 0, 0.1), "recall now fails past 16 tokens"),
        ((0.9, 0.9, 0.9), (0, 0, 0), "recall 90% to 0%"),
        ((0.9, 0.9, 0.9), (0.9, 0, 0.9), "recall 90% to 60%"),
        ((0.9, 0.9, 0), (0.9, 0.9, 0.9), "recall 60% to 90%"),
    ],
)
def test_recall_says_how_far_it_still_reaches(before, after, words):
    def marks(scores):
        return {"recall": {n: [s] * 6 for n, s in zip(("4000", "16", "2000"), scores, strict=True)}}

    shuffled = [(far, near, middle) for near, middle, far in (before, after)]
    assert in_words(changes(*map(marks, shuffled))) == words


def test_one_language_speaks_for_an_ability_that_held():
    before = {"French": [0.5] * 3, "Hindi": [0.5] * 3}
    after = {"French": [0.6, 0.7, 0.9], "Hindi": [0.1] * 3}
    found = changes({"languages": before}, {"languages": after})
    assert in_words(found) == "other languages (Hindi) 50% to 10%"


def test_an_ability_may_say_what_its_failures_do():
    ability = replace(ABILITIES["code"], failure="open with a refusal")
    change = abilities.Change(ability, 0.98, 0.12, 0.01, 10)
    assert change.words == "9 of 10 answers now open with a refusal"
    assert replace(change, before=0.8).words.endswith("refusal, up from 2")
    assert replace(change, before=0.1, after=0.9).words == "code 10% to 90%"


def test_other_versions_and_other_items_are_not_compared():
    before, after = (examined(step, {"code": [0.5] * 4}) for step in (100, 200))
    reading = before.readings.values["ability_code"]
    before.readings.values["ability_code"] = replace(
        reading, basis=replace(reading.basis, version=0)
    )
    assert abilities.compare(before, after) == []
    assert changes({"code": {"old": [1] * 4}}, {"code": {"new": [0] * 4}}) == []


def test_a_closer_look_at_the_two_replaces_the_first():
    before, after = (examined(step, {"code": [0.5] * 4}) for step in (100, 200))
    for each, mark in ((before, 0.9), (after, 0.2)):
        name = closer_look_at(each.fingerprint, "ability_code")
        after.readings.record_vector(name, {f":{n}": mark for n in range(12)})
    [change] = abilities.compare(before, after)
    assert (change.items, change.words) == (12, "code 90% to 20%")


def test_the_openings_that_rose_most_are_shown_as_text():
    before, after = (examined(step, {}) for step in (100, 200))
    before.readings.record_vector("openings", {"The": 0.3, "I": 0.003, "To": 0.02})
    after.readings.record_vector("openings", {"The": 0.36, "I": 0.46, "\n": 0.1, "To": 0.04})
    risen = abilities.risen_openings(before, after)
    assert abilities.openings_in_words(risen) == "“I” (0% to 46%), “\\n” (0% to 10%)"
