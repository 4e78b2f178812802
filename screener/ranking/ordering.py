"""Orders results by one metric, comparing only what is comparable."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from screener.core.order import position_of
from screener.core.text import name_some
from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS
from screener.measure.metrics.definition import Metric
from screener.measure.readings import Reading
from screener.ranking.standings import Leaderboard, Standing

# Random rows are the most dispersed of all, so these would win whatever the policy calls them.
_NOT_TRAINED = {"untrained": "its weights are untrained", "head_random": "its head is untrained"}
# Random rows give a math gap of 2, and pretraining brings it down: each small public model that
# was tried gives under 1.4. Wider ones may give more, so only the first figure is proof alone.
_RANDOM_GAP, _EARLY_GAP, _SETTLED_GAP = 1.9, 1.7, 1.5
_BARELY_TRAINED = "it is barely trained: its digits' rows lie almost as far apart as random ones"
# These only warn, but each means that what was measured may not be the model that was trained.
_SAVED_WRONG = frozenset({"shadowed_weights", "tie_contradicted", "duplicate", "mixed"})
_TIE_STANDARD_ERRORS = 2
_DIGITS = BUILT_IN_DOMAINS["math"].digest


def order(results: Iterable[Result], metric: Metric) -> list[Standing]:
    """The largest group first."""
    groups: defaultdict[str | None, list[Standing]] = defaultdict(list)
    results = sorted(results, key=lambda result: (result.run, run_order(result), result.checkpoint))
    by_family = any(r.basis.tokenizer for r in _readings(results, metric))
    early = _early_steps(results)
    for result in results:
        group = result.measurement.description.tokenizer_family if by_family else None
        reason = _why_unranked(result, metric) or early.get(result.measurement.location.key)
        groups[group].append(Standing(result, group, unranked=reason))
    ranked = [_rank(members, metric) for members in groups.values()]
    ranked.sort(key=lambda members: -sum(standing.rank is not None for standing in members))
    return [standing for members in ranked for standing in members]


def _why_unranked(result: Result, metric: Metric) -> str | None:
    if reason := why_unfit(result):
        return reason
    if metric.name not in result.measurement.readings.values:
        return f"no {metric.name}: {result.unchecked.get(metric.name, 'it was not measured')}"
    return None


def why_unfit(result: Result) -> str | None:
    """Why its geometry says nothing about its quality, if so."""
    if result.measurement.unreadable:
        return result.measurement.unreadable
    if result.verdict is Verdict.CRITICAL:
        return result.findings[0].message
    saved_wrong = (finding.message for finding in result.findings if finding.rule in _SAVED_WRONG)
    return next(saved_wrong, None) or _why_untrained(result)


def _why_untrained(result: Result) -> str | None:
    for name, reason in _NOT_TRAINED.items():
        if result.measurement.readings.get(name):
            return reason
    return _BARELY_TRAINED if (_digits_gap(result) or 0) > _RANDOM_GAP else None


def _early_steps(results: Iterable[Result]) -> dict[str, str]:
    """By key, those whose gap is still near that of random rows, in a run where it settles."""
    early, settled_at = [], defaultdict(list)
    for result in results:
        at, gap = result.measurement.location, _digits_gap(result)
        if gap is not None and gap < _SETTLED_GAP and not why_unfit(result):
            settled_at[at.run_key].append(run_order(result))
        elif gap is not None and gap > _EARLY_GAP:
            early.append(result)
    return {
        result.measurement.location.key: _BARELY_TRAINED
        for result in early
        if any(at > run_order(result) for at in settled_at[result.measurement.location.run_key])
    }


def _digits_gap(result: Result) -> float | None:
    """The math gap, unless the user chose its words."""
    gap = result.measurement.readings.values.get("gap_math")
    return gap.value if gap and gap.basis.reference == _DIGITS else None


def run_order(result: Result) -> str:
    measurement = result.measurement
    return position_of(measurement.location, measurement.saved_at or result.screened_at)


def gap_warnings(board: Leaderboard) -> list[str]:
    """Where ranking by the gap misleads on this board. Every report shows the same ones."""
    return [*pretraining_notes(board), *_blind_spot_notes(board)]


def pretraining_notes(board: Leaderboard) -> list[str]:
    """A warning if the ranked checkpoints include steps of a run that began at random."""
    steps = [standing for standing in board.standings if standing.result.step is not None]
    reasons = (_NOT_TRAINED["untrained"], _BARELY_TRAINED)
    began_at_random = {s.result.run for s in steps if s.unranked in reasons}
    runs = sorted(began_at_random & {s.result.run for s in steps if s.rank})
    if not runs or not board.metric.startswith("gap_"):
        return []
    return [
        f"The gap falls as a model pretrains, so it favours the early steps of "
        f"{name_some(runs, 3)}. Rank those by a loss, such as bits_per_byte_prose."
    ]


def _blind_spot_notes(board: Leaderboard) -> list[str]:
    """A warning if the gap ties a tune with its base only because it cannot see what was tuned."""
    same = [s.result.checkpoint for s in board.standings if s.rank and s.change_from_base == 0]
    if not same or not board.metric.startswith("gap_"):
        return []
    return [
        f"The gap reads only the head, so it cannot tell {name_some(same, 3)} from the base. "
        "Rank those by a loss, such as bits_per_byte_prose."
    ]


def change_from(base: Result, result: Result, metric: Metric) -> float | None:
    """None unless the two values are comparable."""
    pair = list(_readings([base, result], metric))
    if len(pair) == 2 and pair[0].basis == pair[1].basis:
        return pair[1].value - pair[0].value
    return None


def _rank(members: list[Standing], metric: Metric) -> list[Standing]:
    def reading(standing: Standing) -> Reading:
        return standing.result.measurement.readings.values[metric.name]

    def method(standing: Standing) -> tuple[int, str]:
        return reading(standing).basis.version, reading(standing).basis.reference

    # A store can hold one metric from several word lists or texts. The commonest is ranked.
    methods = Counter(method(standing) for standing in members if standing.unranked is None)
    usual = max(methods, key=methods.__getitem__, default=None)
    other = f"its {metric.name} was measured on other words or text, or by another release"
    members = [
        s if s.unranked or method(s) == usual else replace(s, unranked=other) for s in members
    ]
    contenders = [standing for standing in members if standing.unranked is None]
    contenders.sort(key=lambda standing: reading(standing).value, reverse=metric.better != "lower")
    # Each is compared with the first of the tie above it, or a long gentle slope would all tie.
    ranks: list[int] = []
    for place, standing in enumerate(contenders, 1):
        ties = ranks and _tied(reading(contenders[ranks[-1] - 1]), reading(standing))
        ranks.append(ranks[-1] if ties else place)
    shared = Counter(ranks)
    return [
        *(replace(s, rank=r, tied=shared[r] > 1) for s, r in zip(contenders, ranks, strict=True)),
        *(standing for standing in members if standing.unranked is not None),
    ]


def _tied(a: Reading, b: Reading) -> bool:
    return abs(a.value - b.value) <= _TIE_STANDARD_ERRORS * math.hypot(a.stderr or 0, b.stderr or 0)


def _readings(results: Iterable[Result], metric: Metric) -> Iterator[Reading]:
    return filter(None, (result.measurement.readings.values.get(metric.name) for result in results))
