"""Orders results, comparing only what is comparable."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from screener.core.order import position_of
from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement
from screener.measure.metrics import trainer
from screener.measure.metrics.definition import Metric
from screener.ranking.comparing import difference, on_common_ground, passages_of
from screener.ranking.names import GAP
from screener.ranking.pretraining import BARELY_TRAINED, barely_trained
from screener.ranking.standings import Standing

MetricOf = Callable[[Result], Metric]
Graver = Mapping[int, Result]
"""By a result's id, another owner's worse verdict on the same save."""

# These only warn, but each means that what was measured may not be the model that was trained.
_SAVED_WRONG = frozenset({"shadowed_weights", "tie_contradicted", "duplicate", "mixed"})
_NOT_TRAINED = {"untrained": "its weights are untrained", "head_random": "its head is untrained"}


def order(
    results: Iterable[Result], metric: Metric | MetricOf, graver: Graver | None = None
) -> list[Standing]:
    """One list for each metric, or for each tokenizer family if it needs one. The longest first."""
    metric_of = metric if callable(metric) else lambda _: metric
    by_metric = defaultdict(list)
    for result in sorted(results, key=lambda r: (r.run, run_order(r), r.checkpoint)):
        by_metric[metric_of(result)].append(result)

    lists: defaultdict[tuple[Metric, str | None], list[Standing]] = defaultdict(list)
    for each, members in by_metric.items():
        readings = [result.measurement.readings.values.get(each.name) for result in members]
        by_family = any(reading and reading.basis.tokenizer for reading in readings)
        early = barely_trained(members) if each.name.startswith(GAP) else ()
        for result in members:
            family = result.measurement.description.tokenizer_family if by_family else None
            standing = Standing(
                result, each.name, family, graver=(graver or {}).get(result.id or 0)
            )
            why = _why_unranked(standing) or (BARELY_TRAINED if standing.key in early else None)
            lists[each, family].append(replace(standing, unranked=why))
    ranked = [_rank(standings, each) for (each, _), standings in lists.items()]
    ranked.sort(key=lambda members: -sum(standing.rank is not None for standing in members))
    return [standing for members in ranked for standing in members]


def why_unfit(standing: Standing) -> str | None:
    """Why it must not win, whatever its value."""
    result = standing.result
    if result.measurement.unreadable:
        return result.measurement.unreadable
    if result.verdict is Verdict.CRITICAL:
        return result.findings[0].message
    if standing.graver and standing.graver.verdict is Verdict.CRITICAL:
        return standing.flagged_by_others
    saved_wrong = [finding.message for finding in result.findings if finding.rule in _SAVED_WRONG]
    untrained = [why for name, why in _NOT_TRAINED.items() if result.measurement.readings.get(name)]
    return next(iter(saved_wrong + untrained), None)


def run_order(result: Result) -> str:
    measurement = result.measurement
    return position_of(measurement.location, measurement.saved_at or result.screened_at)


def _why_unranked(standing: Standing) -> str | None:
    result, metric = standing.result, standing.metric
    if reason := why_unfit(standing):
        return reason
    if metric not in result.measurement.readings.values:
        logged = metric in trainer.NAMES
        why = "its trainer logged none at this step" if logged else "it was not measured"
        return f"no {metric}: {result.unchecked.get(metric, why)}"
    return None


def _rank(members: list[Standing], metric: Metric) -> list[Standing]:
    name = metric.name
    fit = [standing for standing in members if standing.unranked is None]
    contenders, others = [], []
    grounds = on_common_ground([standing.result.measurement for standing in fit], name)
    for standing, measurement in zip(fit, grounds, strict=True):
        if measurement:
            contenders.append((standing, measurement))
        else:
            why = f"its {name} is of other text or another objective, or from another release"
            others.append(replace(standing, unranked=why))
    contenders.sort(
        key=lambda each: each[1].readings.values[name].value, reverse=metric.better != "lower"
    )

    ranked: list[Standing] = []
    rank = 1
    firsts: dict[object, Measurement] = {}
    for place, (standing, measurement) in enumerate(contenders, 1):
        # Each is held to the first of the tie above it, or a long gentle slope would all tie.
        # And to the first of its kind there, since errors between unlike models are far larger.
        described = measurement.description
        kind = described.tokenizer_family, described.architecture, described.parameters
        rivals = contenders[rank - 1][1], firsts.get(kind)
        if any(rival and difference(rival, measurement, name).clear for rival in rivals):
            rank, firsts = place, {}
        firsts.setdefault(kind, measurement)
        reading, passages = measurement.readings.values[name], passages_of(measurement, name)
        stderr = reading.stderr
        if passages:
            stderr = difference(contenders[0][1], measurement, name).stderr if ranked else None
        ranked.append(
            replace(standing, rank=rank, value=reading.value, stderr=stderr, passages=len(passages))
        )
    sharing = Counter(standing.rank for standing in ranked)
    unfit = [
        replace(standing, value=standing.result.measurement.readings.get(name))
        for standing in members
        if standing.unranked is not None
    ]
    # A value from more text than the ranked share would only invite comparison.
    if any(len(passages_of(s.result.measurement, name)) != s.passages for s in ranked):
        unfit = [replace(standing, value=None) for standing in unfit]
    return [*(replace(s, tied=sharing[s.rank] > 1) for s in ranked), *others, *unfit]
