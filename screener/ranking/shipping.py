"""Says which of a run's checkpoints to ship."""

from collections.abc import Collection, Iterator, Sequence

from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.measure.metrics.definition import Metric
from screener.ranking.comparing import difference, on_common_ground
from screener.ranking.defaults import LOSS, metric_named
from screener.ranking.ordering import Graver, order
from screener.ranking.recommendation import Change, Recommendation, Rival
from screener.ranking.standings import Standing


def recommend(
    run: Sequence[Result],
    base: Result | None,
    metric: Metric,
    *,
    graver: Graver | None = None,
    deleted: Collection[str] = (),
) -> Recommendation | None:
    """None unless the run has several checkpoints, and the metric was measured on one.

    ``deleted`` holds the location keys of those that are no longer there.
    """
    if len(run) < 2 or all(result.metrics.get(metric.name) is None for result in run):
        return None
    standings = order(run, metric, graver)
    barred = {s.key: why for s in standings if (why := _why_barred(s, deleted))}
    free = order([s.result for s in standings if s.key not in barred], metric)
    leaders = [standing.result for standing in free if standing.rank == 1]
    best = leaders[0] if leaders else None
    rivals = (Rival(s.result, barred[s.key]) for s in standings if s.key in barred)
    return Recommendation(
        run[0].run,
        metric.name,
        best,
        tied=tuple(leaders[1:]),
        base=base and base.checkpoint,
        changes=tuple(_changes(base, best, metric)) if base and best else (),
        passed_over=next((r for r in rivals if not best or _beats(r.result, best, metric)), None),
        unmeasured=sum(standing.rank is None for standing in free),
    )


def change_from(base: Result, result: Result, metric: Metric) -> Change | None:
    """None unless the two values are comparable."""
    both = [base.measurement, result.measurement]
    if any(metric.name not in measurement.readings.values for measurement in both):
        return None
    before, after = on_common_ground(both, metric.name)
    if before is None or after is None:
        return None
    amount, stderr, clear = difference(before, after, metric.name)
    improved = (amount < 0) == (metric.better == "lower")
    outcome = "unchanged" if not clear else "gained" if improved else "lost"
    return Change(metric.name, before.readings.values[metric.name].value, amount, stderr, outcome)


def _why_barred(standing: Standing, deleted: Collection[str]) -> str | None:
    flagged = standing.graver or standing.result
    if flagged.verdict is not Verdict.OK:
        return f"is flagged. {flagged.findings[0].headline}"
    return "has been deleted" if standing.key in deleted else None


def _beats(rival: Result, best: Result, metric: Metric) -> bool:
    change = change_from(best, rival, metric)
    return change is not None and change.outcome == "gained"


def _changes(base: Result, result: Result, first: Metric) -> Iterator[Change]:
    losses = (n for n in result.measurement.readings.values if n.startswith(LOSS))
    metrics = dict.fromkeys([first, *map(metric_named, losses)])
    return filter(None, (change_from(base, result, metric) for metric in metrics))
