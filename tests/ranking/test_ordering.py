from dataclasses import replace

import numpy as np
import pytest

from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Finding, Result
from screener.judge.rules.policy import load_policy
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS
from screener.measure.measurement import Description
from screener.measure.metrics import catalog
from screener.ranking.agreement import agreement
from screener.ranking.leaderboard import Leaderboard, Standing
from screener.ranking.ordering import order
from screener.ranking.shipping import change_from
from screener.reports.leaderboard import agreement_in_words, agreement_tables
from tests.support.measurements import START, measured

GAP = catalog.lookup("gap_math")


def result(name, gap=None, *, family="a", stderr=None, verdict=Verdict.OK, **metrics):
    description = Description(tokenizer_family=family)
    measurement = measured(None, run=name, name="m", description=description, **metrics)
    if gap is not None:
        measurement.readings.record("gap_math", gap, stderr=stderr, tokenizer=family)
    findings = () if verdict is Verdict.OK else (Finding("rule", Severity(verdict), "It is bad."),)
    return Result(measurement, verdict, START, findings)


def places(results, metric=GAP):
    return [(standing.result.run, standing.rank) for standing in order(results, metric)]


def test_gaps_are_never_compared_across_tokenizer_families():
    results = [result("x", 1.9, family="b"), result("y", 1.1), result("z", 1.2)]
    assert places(results) == [("z", 1), ("y", 2), ("x", 1)]


def test_a_metric_that_needs_no_family_gives_one_list_in_its_own_direction():
    results = [result("x", family="b", bits_per_byte_math=1), result("y", bits_per_byte_math=2)]
    assert places(results, catalog.lookup("bits_per_byte_math")) == [("x", 1), ("y", 2)]


def test_broken_untrained_and_unmeasured_checkpoints_have_no_rank():
    results = [
        result("a", 2, verdict=Verdict.CRITICAL),
        result("b", 2, untrained=1),
        result("c", 2, head_random=1, verdict=Verdict.WARNING),
        result("d"),
        result("e", 1),
    ]
    assert places(results) == [("e", 1), ("a", None), ("b", None), ("c", None), ("d", None)]


def over(words, name, gap, step=None):
    """A result whose gap was measured on this list of words."""
    measurement = measured(step, run=name, gap_math=gap, reference=words)
    return Result(measurement, Verdict.OK, START)


def test_the_first_steps_of_pretraining_do_not_win_by_the_gap():
    digits = BUILT_IN_DOMAINS["math"].digest
    gaps = {20: 1.93, 40: 1.79, 80: 1.37, 640: 1.08}  # Of a real run.
    standings = order([over(digits, "run", gap, step) for step, gap in gaps.items()], GAP)
    assert [s.result.step for s in standings if s.rank] == [80, 640]
    assert places([over("the user's words", "run", 1.93)]) == [("run", 1)]
    assert places([over(digits, "a", 1.93), over(digits, "b", 1.79)]) == [("b", 1), ("a", None)]


@pytest.mark.parametrize(
    ("rule", "rank"),
    [("shadowed_weights", None), ("tie_contradicted", None), ("mixed", None), ("forgetting", 1)],
)
def test_a_warning_costs_the_rank_if_the_checkpoint_was_saved_wrong(rule, rank):
    assert rule in {known.name for known in load_policy().rules}
    findings = (Finding(rule, Severity.WARNING, "It is odd."),)
    warned = replace(result("a", 1.3), verdict=Verdict.WARNING, findings=findings)
    assert places([warned]) == [("a", rank)]


def test_gaps_over_different_words_are_not_compared():
    results = [over("x", "a", 1.5), over("y", "b", 1.1), over("y", "c", 1.2)]
    assert places(results) == [("c", 1), ("b", 2), ("a", None)]


def test_ties_share_a_rank_and_do_not_chain():
    gaps = zip("abcd", (1.04, 1.02, 1.0, 0.9), strict=True)
    standings = order([result(name, gap, stderr=0.01) for name, gap in gaps], GAP)
    assert [(s.rank, s.tied) for s in standings] == [(1, True), (1, True), (3, False), (4, False)]


def test_the_change_from_a_base_with_another_tokenizer_is_unknown():
    assert change_from(result("base", 1.0), result("tune", 1.25), GAP).amount == 0.25
    assert change_from(result("base", 1.0, family="b"), result("tune", 1.25), GAP) is None


def agreement_of(gaps, scores):
    pairs = enumerate(zip(gaps, scores, strict=True))
    return agreement(
        [Standing(result(str(i), g), GAP.name, score=s) for i, (g, s) in pairs], ["gap_math"]
    )


def test_agreement_is_spearmans():
    (found,) = agreement_of([1, 2, 3, 4, 50], [1, 3, 2, 5, 4])
    assert (found.n, found.rho) == (5, pytest.approx(1 - 6 * 4 / 120))


def test_a_perfect_order_of_four_claims_little_and_three_claim_nothing():
    (found,) = agreement_of([1, 2, 3, 4], [1, 2, 3, 4])
    assert found.low < 0 < found.rho == found.high
    assert agreement_of([1, 2, 3], [1, 2, 3]) == []


@pytest.mark.parametrize(
    ("scores", "result", "words"),
    [
        (range(12), "✓ agrees", "The order agrees with that of math gap."),
        (range(12, 0, -1), "✗ reversed", "No metric here clearly agrees"),
        ([0, 1, 3, 2], "noise", "No metric here clearly agrees"),
    ],
)
def test_agreement_is_told_from_noise(scores, result, words):
    found = agreement_of(range(1, len(scores) + 1), scores)
    (table,) = agreement_tables(Leaderboard(GAP.name, (), agreement=found)).values()
    assert table.rows[0]["result"] == result
    assert agreement_in_words(table).startswith(words)


def test_copies_of_one_model_count_once():
    standings = [Standing(result(str(i), i), GAP.name, score=i) for i in range(4)]
    assert agreement([*standings, replace(standings[0])], ["gap_math"])[0].n == 4


def test_the_interval_covers_the_true_agreement():
    rng = np.random.default_rng(0)
    truth = 6 / np.pi * np.arcsin(0.7 / 2)  # Spearman's ρ of a bivariate normal.
    samples = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (200, 12))
    found = [agreement_of(*sample.T.tolist())[0] for sample in samples]
    assert 0.92 <= np.mean([each.low <= truth <= each.high for each in found]) < 1


def test_the_interval_allows_for_the_likeness_of_a_runs_steps():
    """Two unrelated random walks often seem to agree."""

    def covers_zero(walks):
        standings = []
        for step, (gap, score) in enumerate(walks.cumsum(axis=0).tolist()):
            measurement = measured(step, run="one", gap_math=gap)
            standings.append(
                Standing(Result(measurement, Verdict.OK, START), GAP.name, score=score)
            )
        (found,) = agreement(standings[::-1], ["gap_math"])
        return found.low <= 0 <= found.high

    samples = np.random.default_rng(0).normal(size=(200, 30, 2))
    assert 0.92 <= np.mean([*map(covers_zero, samples)]) < 1
