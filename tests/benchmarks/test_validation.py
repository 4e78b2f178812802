"""The validation study's labels and counts, on made-up losses and findings."""

import math
from dataclasses import replace

import pytest

from benchmarks.validation.plan import Fault, Lineage, Run
from benchmarks.validation.scoring import (
    Count,
    Outcome,
    Screened,
    false_alarms,
    harm_limits,
    hits,
    precision,
)
from benchmarks.validation.truth import Label, label_run
from screener.core.verdicts import Severity

PROSE = Run("prose", (1, 2), 1e-3, 8)
MATH = replace(PROSE, name="math", domain="math", saves=(2,))
WARNED, NOTED = {"regressed": Severity.WARNING}, {"epsilon_moved": Severity.NOTICE}


def tune(math_loss):
    return {0: {"prose": 4.0, "math": 4.0}, 2: {"prose": 4.0, "math": math_loss}}


def test_runs_are_labelled_by_held_out_loss_and_scored_against_the_labels():
    def branch(strength):
        return PROSE.branch(1, (2,), Fault.BLOW_UP, strength)

    cases = [
        (PROSE, {0: {"prose": 4.0}, 1: {"prose": 3.0}, 2: {"prose": 2.0}}, [NOTED, WARNED]),
        # Better than the base, but 20% worse than the trunk was where it branched.
        (branch(10), {2: {"prose": 3.6}}, [NOTED]),
        (branch(100), {2: {"prose": math.nan}}, [WARNED]),
        (branch(2), {2: {"prose": 3.15}}, [WARNED]),
        (MATH, tune(2.0), [{}]),
        (MATH.spoiled(Fault.STARVED, 100), tune(3.6), [WARNED]),
        (MATH.spoiled(Fault.STARVED, 2), tune(3.0), [{}]),
    ]
    losses = {run.name: at for run, at, _ in cases}
    outcomes = [
        Outcome(Lineage("tiny", 0, ()), run, tuple(map(Screened, label_run(run, losses), fired)))
        for run, _, fired in cases
    ]

    assert [outcome.ending.label for outcome in outcomes] == [
        *(Label.HEALTHY, Label.HARMED, Label.HARMED, Label.MILD),
        *(Label.HEALTHY, Label.UNDER_ADAPTED, Label.MILD),
    ]
    assert hits(outcomes, Label.HARMED) == Count(1, 2)  # A notice is not a hit.
    assert hits(outcomes, Label.HARMED, "epsilon_moved") == Count(1, 2)
    assert hits(outcomes, Label.UNDER_ADAPTED) == Count(1, 1)
    assert false_alarms(outcomes) == Count(1, 3)
    assert precision(outcomes, "regressed") == pytest.approx(2 / 3)
    assert precision(outcomes, "collapsed") is None
    assert harm_limits(outcomes[1:4]) == pytest.approx((0.05, 0.2))
