"""Says which of a run's checkpoints to ship."""

from collections.abc import Collection, Iterator, Sequence

from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.measure.metrics.chat import CHAT
from screener.measure.metrics.definition import Metric
from screener.ranking.comparing import difference, on_common_ground
from screener.ranking.defaults import PROSE, metric_named
from screener.ranking.names import LOSS
from screener.ranking.ordering import Graver, order, run_order, why_unfit
from screener.ranking.recommendation import Change, Recommendation, Rival
from screener.ranking.standings import Standing

_QUALITIES = (LOSS, "preference_")
_HELD_OUT = ("trainer_eval_loss", "trainer_eval_reward")


def recommend(
    run: Sequence[Result],
    base: Result | None,
    metric: Metric,
    *,
    asked: bool = True,
    graver: Graver | None = None,
    deleted: Collection[str] = (),
) -> Recommendation | None:
    """None unless the run has several checkpoints, and the metric tells how good one is.

    A metric that was not ``asked`` for gives way if the run was tuned for something else.
    ``deleted`` holds the location keys of those that are no longer there.
    """
    tells = metric.name.startswith(_QUALITIES) or (metric.logged and metric.better)
    if not tells or len(run) < 2 or not _having(metric.name, run):
        return None
    standings = [Standing(r, metric.name, graver=(graver or {}).get(r.id or 0)) for r in run]
    flagged = {s.key: why for s in standings if (why := _why_flagged(s))}
    barred = dict.fromkeys(deleted, "has been deleted") | flagged
    sound = sorted((s.result for s in standings if s.key not in flagged), key=run_order)
    aim = metric if asked else _aim(sound, base, metric)

    free = order([s.result for s in standings if s.key not in barred], aim)
    leaders = [standing.result for standing in free if standing.rank == 1]
    best = leaders[0] if leaders else None
    others = order([s.result for s in standings if s.key in barred], aim)
    rivals = (Rival(s.result, barred[s.key]) for s in others)
    return Recommendation(
        run[0].run,
        aim.name,
        best,
        tied=tuple(leaders[1:]),
        base=base.checkpoint if base else None,
        changes=tuple(_changes(base, best, aim)) if base and best else (),
        passed_over=next((r for r in rivals if not best or _gains(best, r.result, aim)), None),
        unmeasured=sum(standing.rank is None for standing in free),
        in_place_of=None if aim == metric else metric.name,
    )


def change_from(base: Result, result: Result, metric: Metric) -> Change | None:
    """None unless the two values are comparable."""
    if len(_having(metric.name, [base, result])) < 2:
        return None
    before, after = on_common_ground([base.measurement, result.measurement], metric.name)
    if before is None or after is None:
        return None
    amount, stderr, clear = difference(before, after, metric.name)
    improved = (amount < 0) == (metric.better == "lower")
    outcome = "unchanged" if not clear else "gained" if improved else "lost"
    return Change(metric.name, before.readings.values[metric.name].value, amount, stderr, outcome)


def _aim(sound: Sequence[Result], base: Result | None, default: Metric) -> Metric:
    """What the run is for. By prose alone, a tune on other text is best before it has begun."""
    measured = _having(default.name, sound)
    if default.name not in (LOSS + PROSE, LOSS + CHAT) or not measured:
        return default
    start, end = _having(default.name, [base, *measured] if base else measured)[0], measured[-1]
    if _gains(start, end, default):
        return default
    if logged := [name for name in _HELD_OUT if len(_having(name, sound)) > 1]:
        return metric_named(logged[0])
    gains = [change for change in _changes(start, end, default) if change.outcome == "gained"]
    losses = {c.metric: c.amount / c.base_value for c in gains if c.metric.startswith(LOSS)}
    return metric_named(min(losses, key=losses.__getitem__, default=default.name))


def _why_flagged(standing: Standing) -> str | None:
    judged = standing.graver or standing.result
    if judged.verdict is not Verdict.OK:
        return f"is flagged. {judged.findings[0].headline}"
    return (why := why_unfit(standing)) and f"is unfit: {why}"


def _having(metric: str, results: Sequence[Result]) -> list[Result]:
    return [result for result in results if metric in result.measurement.readings.values]


def _gains(start: Result, end: Result, metric: Metric) -> bool:
    change = change_from(start, end, metric)
    return change is not None and change.outcome == "gained"


def _changes(base: Result, result: Result, first: Metric) -> Iterator[Change]:
    others = (name for name in result.measurement.readings.values if name.startswith(_QUALITIES))
    metrics = dict.fromkeys([first, *map(metric_named, others)])
    return filter(None, (change_from(base, result, m) for m in metrics if not m.logged))
