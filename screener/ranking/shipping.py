"""Says which of a run's checkpoints to ship."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from screener.core.verdicts import Verdict
from screener.judge import abilities
from screener.judge.judgement import Result
from screener.judge.scorecard import Scorecard, scorecard
from screener.measure.metrics import catalog, task
from screener.measure.metrics.chat import CHAT
from screener.measure.metrics.definition import Metric
from screener.ranking.comparing import difference, on_shared_passages
from screener.ranking.leaderboard import Standing
from screener.ranking.metrics import LOSS, PROSE, metric_named
from screener.ranking.ordering import WorseVerdicts, having, order, run_order
from screener.ranking.recommendation import Change, PassedOver, Recommendation

_QUALITIES = (LOSS, "preference_")
_SCORES = ("ability_", "exam_score", *task.SHARES)
_HELD_OUT = ("trainer_eval_loss", "trainer_eval_reward")


def recommend(
    run: Sequence[Result],
    base: Result | None,
    metric: Metric,
    *,
    asked: bool = True,
    worse: WorseVerdicts | None = None,
    deleted: Collection[str] = (),
    abandoned: Collection[str] = (),
    always: bool = False,
) -> Recommendation | None:
    """Pick the run's best checkpoint, if it has several and the metric measures quality.

    Unless the user ``asked`` for the metric, it is replaced if the run was tuned for another.
    ``deleted`` holds the location keys of those that are no longer there, and ``abandoned`` of
    those that training went back from. With ``always`` there is an answer for any run: if nothing
    can be compared, it is the last good checkpoint.
    """
    is_quality = metric.name.startswith(_QUALITIES + _SCORES) or (metric.logged and metric.better)
    is_measured = is_quality and having(metric.name, run)
    if not (always or (is_measured and len(run) > 1)):
        return None
    standings = [Standing(r, metric.name, worse=(worse or {}).get(r.id or 0)) for r in run]
    flagged = {s.key: why for s in standings if (why := _why_flagged(s))}
    barred = dict.fromkeys(abandoned, "is of an attempt that was abandoned")
    if asked and base and is_measured:
        losers = (s.key for s in standings if _outcome(base, s.result, metric) == "lost")
        barred |= dict.fromkeys(losers, f"is worse than its base by {catalog.title(metric.name)}")
    barred |= dict.fromkeys(deleted, "has been deleted") | flagged
    healthy = sorted((s.result for s in standings if s.key not in flagged), key=run_order)
    if is_measured:
        target = metric if asked else _training_target(run, healthy, base, metric)
    elif held_out := _held_out(healthy):
        target = metric = held_out
    else:
        left = [result for result in healthy if result.measurement.location.key not in barred]
        return Recommendation(run[0].run, "", _last(left), base=base.checkpoint if base else None)

    free = order([s.result for s in standings if s.key not in barred], target)
    leaders = [standing.result for standing in free if standing.rank == 1]
    if base:  # The sort is stable, so only a real loss of ability changes their order.
        leaders.sort(key=lambda result: _ability_lost(base, result))
    best = leaders[0] if leaders else None
    others = order([s.result for s in standings if s.key in barred], target)
    excluded = (PassedOver(s.result, barred[s.key]) for s in others)
    return Recommendation(
        run[0].run,
        target.name,
        best,
        tied=tuple(leaders[1:]),
        base=base.checkpoint if base else None,
        changes=tuple(_changes(base, best, target)) if base and best else (),
        exam=scorecard(best.measurement, base.measurement) if base and best else Scorecard(),
        passed_over=next((r for r in excluded if not best or _gains(best, r.result, target)), None),
        unmeasured=sum(standing.rank is None for standing in free),
        in_place_of=None if target == metric else metric.name,
    )


def recommend_across(
    standings: Sequence[Standing], base_of: Callable[[Result], Result | None], worse: WorseVerdicts
) -> Recommendation | None:
    """Pick the best of one list of a leaderboard, whichever run it is of."""
    metric = metric_named(standings[0].metric)
    found = recommend([standing.result for standing in standings], None, metric, worse=worse)
    if found and (best := found.best) and (base := base_of(best)):
        changes = tuple(_changes(base, best, metric))
        exam = scorecard(best.measurement, base.measurement)
        found = replace(found, base=base.checkpoint, changes=changes, exam=exam)
    return found and replace(found, run="", unmeasured=0)


def change_from(base: Result, result: Result, metric: Metric) -> Change | None:
    """The change from the base, or None if the two values are not comparable."""
    if len(having(metric.name, [base, result])) < 2:
        return None
    before, after = on_shared_passages([base.measurement, result.measurement], metric.name)
    if before is None or after is None:
        return None
    amount, stderr, significant = difference(before, after, metric.name)
    improved = (amount < 0) == (metric.better == "lower")
    outcome = "unchanged" if not significant else "gained" if improved else "lost"
    return Change(metric.name, before.readings.values[metric.name].value, amount, stderr, outcome)


def _training_target(
    run: Sequence[Result], healthy: Sequence[Result], base: Result | None, default: Metric
) -> Metric:
    """The metric that the run improves. By prose loss, a tune on code is best at its first step."""
    measured = having(default.name, healthy)
    if default.name not in (LOSS + PROSE, LOSS + CHAT) or not measured:
        return default
    start, end = having(default.name, [base, *measured] if base else measured)[0], measured[-1]
    held_out, has_gained = _held_out(run), _gains(start, end, default)
    evaluated = len(having(held_out.name, healthy)) if held_out else 0
    # The trainer's evaluation is of the real task, so it decides unless it missed most saves.
    if held_out and evaluated and (not has_gained or 2 * evaluated >= len(healthy)):
        return held_out
    if has_gained:
        return default
    gains = [change for change in _changes(start, end, default) if change.outcome == "gained"]
    losses = {c.metric: c.amount / c.base_value for c in gains if c.metric.startswith(LOSS)}
    return metric_named(min(losses, key=losses.__getitem__, default=default.name))


def _ability_lost(base: Result, result: Result) -> float:
    """In tenths of a score, since smaller losses should not outweigh the task."""
    changes = abilities.compare(base.measurement, result.measurement)
    return max(
        (-each.difference // 0.1 for each in changes if each.is_real and each.difference < 0),
        default=0,
    )


def _last(run: Sequence[Result]) -> Result | None:
    """A final model sorts after every step, but may be left from before the run was resumed."""
    steps = [result for result in run if result.step is not None]
    candidates = [*steps[-1:], *run[len(steps) :]]
    return max(reversed(candidates), key=_saved_at, default=None)


def _saved_at(result: Result) -> datetime:
    return result.measurement.saved_at or result.screened_at


def _held_out(run: Sequence[Result]) -> Metric | None:
    """The trainer's own evaluation, if it can tell checkpoints apart."""
    return next((metric_named(name) for name in _HELD_OUT if len(having(name, run)) > 1), None)


def _why_flagged(standing: Standing) -> str | None:
    judged = standing.worse or standing.result
    if judged.verdict is not Verdict.OK:
        whose = f" by `{judged.owner}`" if standing.worse else ""
        return f"is flagged{whose}. {judged.findings[0].headline}"
    return standing.unfit and f"is unfit: {standing.unfit}"


def _gains(start: Result, end: Result, metric: Metric) -> bool:
    return _outcome(start, end, metric) == "gained"


def _outcome(start: Result, end: Result, metric: Metric) -> str | None:
    return change.outcome if (change := change_from(start, end, metric)) else None


def _changes(base: Result, result: Result, first: Metric) -> Iterator[Change]:
    others = (name for name in result.measurement.readings.values if name.startswith(_QUALITIES))
    metrics = dict.fromkeys([first, *map(metric_named, others)])
    return filter(None, (change_from(base, result, m) for m in metrics if not m.logged))
