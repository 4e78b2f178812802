"""When an ability counts as fallen, and what is then said."""

import random
from dataclasses import replace

import pytest

from screener.judge.fold import Criteria, judge_entries, judge_run
from screener.judge.rules.policy import load_policy
from screener.measure.exam.abilities.tool_calls import NO_TOOLS
from tests.support.measurements import examined

DEFAULT = Criteria(load_policy([]))
MATURE = {"word_likeness": 0.7, "end_of_turn_probability": 0.9}


def findings(*steps, base=None, **given):
    run = [examined(100 * n, marks, **given) for n, marks in enumerate(steps, start=1)]
    origin = base and examined(None, base, run="base")
    return {f.rule: f for f in judge_run(run, DEFAULT, origin)[-1].findings}


def recall(*scores):
    distances = ("16", "2000", "4000", "6000")
    return {"recall": {n: [score] * 6 for n, score in zip(distances, scores, strict=True)}}


def test_a_slow_slide_is_held_to_the_runs_best():
    steps = [{"knowledge": [score] * 20} for score in (0.5, 0.8, 0.7, 0.6, 0.5)]
    assert not findings(*steps[:-1])
    fell = findings(*steps)["ability_fell"]
    assert "knowledge 80% to 50%" in fell.message
    assert fell.comparisons[0].baseline_checkpoint == "sft/checkpoint-200"


def test_refusals_are_named_with_the_opening_that_rose():
    base = examined(None, {"helpfulness": [1] * 8}, run="base")
    tune = examined(100, {"helpfulness": [0.1] * 8})
    base.readings.record_vector("openings", {"The": 0.4})
    tune.readings.record_vector("openings", {"I": 0.9})
    [finding] = judge_run([tune], DEFAULT, base)[0].findings
    assert "9 of 10 answers now open with a refusal" in finding.message
    assert "more answers open with “I” (0% to 90%)" in finding.message
    assert "too many refusals" in finding.causes


def test_one_distance_or_language_is_enough():
    fell = findings(recall(0.9, 0.9, 0.9, 0), base=recall(0.9, 0.9, 0.9, 0.9))["ability_fell"]
    assert "recall now fails past 4,000 tokens" in fell.message
    kept = {name: [0.4] * 3 for name in ("French", "German", "Russian")}
    before, after = ({"languages": kept | {"Hindi": [score] * 3}} for score in (0.4, 0.1))
    assert "(Hindi) 40% to 10%" in findings(after, base=before)["ability_fell"].message


def test_lucky_guesses_are_nothing_to_lose():
    draw = random.Random(0)
    steps = [{"knowledge": [float(draw.random() < 0.25) for _ in range(40)]} for _ in range(60)]
    run = [examined(n, marks) for n, marks in enumerate(steps, start=1)]
    for each in run:
        values = each.readings.values
        values["ability_knowledge"] = replace(values["ability_knowledge"], stderr=0.07)
    assert not any(result.findings for result in judge_run(run, DEFAULT))


def test_a_fall_must_clear_the_runs_own_wobble():
    def run(*scores):
        return findings(*({"code": [score] * 10} for score in scores))

    assert run(0.8, 0.8, 0.8, 0.8, 0.8, 0.52)
    assert not run(0.8, 0.62, 0.8, 0.62, 0.8, 0.52)


def test_a_template_that_has_lost_its_tools_has_lost_the_ability():
    base, tune = examined(None, {"tool_calls": [0.9] * 6}, run="base"), examined(100, {})
    tune.readings.skip(["ability_tool_calls"], NO_TOOLS)
    [finding] = judge_run([tune], DEFAULT, base)[0].findings
    assert "tool calls 90% to 0%" in finding.message


def test_steps_from_before_the_exam_raise_nothing():
    assert not findings({}, {"knowledge": [0.3] * 20})


@pytest.mark.parametrize(
    ("after", "doubted"),
    [([0.9] * 6, False), ([0.9, 0.9, 0.9, 0.9, 0, 0], True), ([0.1] * 6, False)],
)
def test_only_an_ability_near_its_bar_is_tested_further(after, doubted):
    base = examined(None, {"memory": [0.9] * 6, "code": [0.5] * 4}, run="base")
    tune = examined(100, {"memory": after, "code": [0.48] * 4})
    [entry] = judge_entries([tune], DEFAULT, base, doubting=True)
    assert [doubt.metric for doubt in entry.doubts] == ["ability_memory"] * doubted


@pytest.mark.parametrize(
    ("marks", "words"),
    [
        (recall(0.9, 0, 0, 0), "recall fails past 16 tokens"),
        ({"vision": [0.27] * 6}, "cannot see pictures"),
        ({"helpfulness": [0.1] * 8}, "9 of 10 ordinary requests get a refusal"),
    ],
)
def test_a_promise_is_unkept_unless_the_base_broke_it_first(marks, words):
    assert words in findings(marks, **MATURE)["promise_unkept"].message
    assert not findings(marks, base=marks, **MATURE)


@pytest.mark.parametrize("scores", [(0.9, 0.9, 0, 0), (0.2, 0, 0, 0)])
def test_fading_far_off_or_never_recalling_is_no_broken_promise(scores):
    assert not findings(recall(*scores), **MATURE)


def test_refusing_the_users_own_prompts_is_a_fall():
    base, tune = examined(None, {}, run="base"), examined(100, {})
    for each, share in ((base, 0), (tune, 1)):
        each.readings.record("refusal_share_support", share)
        each.readings.record_vector("refusal_share_support", dict.fromkeys("abcdef", share))
    [finding] = judge_run([tune], DEFAULT, base)[0].findings
    assert "support prompts that it does not refuse 100% to 0%" in finding.message
