"""Builds a leaderboard from start to finish."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import Settings
from screener.core.text import did_you_mean, name_some
from screener.core.verdicts import Verdict
from screener.db.overview import MAX_CHARTED_RUNS, RunHistory, history_of
from screener.db.results import graver, runs_of
from screener.judge.judgement import Result
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import Recipe
from screener.ranking.agreement import agreement
from screener.ranking.budget import ORG_BUDGET, Budget, likeliest_first, parse_parameters
from screener.ranking.defaults import (
    PROSE,
    default_metrics,
    default_order,
    implied_metric,
    metric_named,
)
from screener.ranking.field import Field, Selection, find_field, screen_field
from screener.ranking.names import GAP, LOSS
from screener.ranking.notes import notes_on
from screener.ranking.ordering import Graver, MetricOf, order, why_unfit
from screener.ranking.recommendation import Recommendation
from screener.ranking.scores import Scores
from screener.ranking.shipping import change_from, recommend
from screener.ranking.standings import PAST_BUDGET, Leaderboard, Standing, results_of
from screener.screening.one_off import OneOff, open_one_off

log = logging.getLogger(__name__)

# Samples hide each other's round trips. At other depths two overlap a download with a product.
_AT_ONCE = {Depth.SAMPLE: 6}
_AT_ONCE_OTHERWISE = 2


@dataclass(frozen=True)
class _Passes:
    """Everything is read at one depth, and then some may be probed."""

    first: OneOff
    probing: OneOff
    at_once: int

    def base_of(self, result: Result) -> Result | None:
        one_off = self.probing if result.owner == self.probing.plan.ledger.owner else self.first
        return one_off.screener.base_of(result.measurement)[1].result


def build_leaderboard(
    selection: Selection,
    settings: Settings,
    *,
    by: str | None = None,
    top: int | None = None,
    budget: str | None = None,
    scores: Scores | None = None,
    scheduler: str | None = None,
) -> Leaderboard:
    """By loss, unless ``by`` names a metric or the depth is too shallow for one."""
    if not (selection.targets or selection.orgs):
        raise UsageError("There is nothing to rank. Name some checkpoints, or pass --org.")
    if (selection.branches or selection.max_bytes) and not selection.orgs:
        raise UsageError("--branches and --max-size need --org. Pick a repo of it with --include.")
    if top is not None and top < 1:
        raise UsageError(f"--top is {top}. Give 1 or more.")
    metric = metric_named(name) if (name := by or implied_metric(settings)) else None
    needs = metric.depth if metric else Depth.PROBE
    probes_an_org = bool(selection.orgs) and (settings.get("depth") or needs) == Depth.PROBE
    allowed = _budget(budget, top, probes_an_org)
    depth = _first_depth(settings.get("depth"), needs, allowed)

    with open_one_off(settings | {"depth": depth}, scheduler=scheduler) as first:
        probing = first.under(settings | {"depth": Depth.PROBE}) if allowed else first
        if metric:
            _check_measured(metric, probing.plan.recipe)
        depth = first.plan.recipe.depth
        at_once = getattr(first.measurer, "slots", _AT_ONCE.get(depth, _AT_ONCE_OTHERWISE))
        if not at_once:
            raise UsageError(f"The scheduler {scheduler} has no workers. Start some first.")
        passes = _Passes(first, probing, at_once)
        gap = _gap(settings.get("domain"), first.plan.recipe)

        field = find_field(selection, first)
        results = screen_field(list(field.entrants.values()), first, at_once)
        probed = _probe(field, results, metric, gap, allowed, passes) if allowed else {}
        everyone = [*(results | probed).values(), *field.unreadable]
        worse, runs = _stored_views(everyone, first)
        own: MetricOf = (lambda _: metric) if metric else default_metrics(everyone, {})
        standings = [
            _with_base(standing, passes.base_of(standing.result))
            for standing in default_order(everyone, own, worse)
        ]
        recommendations = tuple(_recommendations(standings, own, worse, passes, bool(metric)))

    notes = list(notes_on(standings))
    if allowed:
        passed_over = {s.key for s in standings if not (s.key in probed or why_unfit(s))}
        standings = [
            replace(s, unranked=PAST_BUDGET)
            if s.key in passed_over and s.result.metrics.get(s.metric) is None
            else s
            for s in standings
        ]
        notes.insert(0, _budget_note(allowed, len(probed), len(passed_over)))
    standings, scored_by = _scored(standings, scores, LOSS + gap.removeprefix(GAP))
    tested = [*([by] if by else []), gap, f"{gap}_centered"]
    return Leaderboard(
        standings[0].metric if standings else (metric.name if metric else LOSS + PROSE),
        tuple(standings),
        dict(sorted(field.skipped.items())),
        tuple(agreement(standings, tested)),
        scored_by,
        runs,
        recommendations,
        tuple(notes),
    )


def _budget(typed: str | None, top: int | None, probes_an_org: bool) -> Budget | None:
    """None if everything is read at one depth."""
    if typed is not None:
        return Budget(parse_parameters(typed), top or math.inf)
    if top:
        return Budget(top=top)
    return Budget(ORG_BUDGET) if probes_an_org else None


def _first_depth(given: str | None, needs: Depth, budget: Budget | None) -> str:
    depth = given or (needs if needs.reaches(Depth.EMBEDDINGS) else Depth.EMBEDDINGS)
    return Depth.EMBEDDINGS if budget and depth == Depth.PROBE else depth


def _check_measured(metric: Metric, recipe: Recipe) -> None:
    known = [each.name for each in recipe.metrics]
    if metric.name not in known:
        remedy = "--reference-text" if metric.depth is Depth.PROBE else "--domain-tokens"
        hint = did_you_mean(metric.name, known)
        raise UsageError(f"There is no {metric.name} without {remedy} for its domain.{hint}")
    if not recipe.depth.reaches(metric.depth):
        raise UsageError(f"{metric.name} needs --depth {metric.depth}, or --top to probe a few.")


def _gap(domain: str | None, recipe: Recipe) -> str:
    return f"{GAP}{domain if domain in recipe.token_domains else 'math'}"


def _probe(
    field: Field,
    results: dict[str, Result],
    metric: Metric | None,
    gap: str,
    budget: Budget,
    passes: _Passes,
) -> dict[str, Result]:
    """The leaders, if the first pass can rank them, and else those likeliest to lead."""

    def models_in(result: Result) -> list[Result]:
        base = passes.first.screener.base_of(result.measurement)[1].result
        return [result, base] if base else [result]

    probed: dict[str, Result] = {}
    while True:
        so_far = (results | probed).values()
        if metric and passes.first.plan.recipe.depth.reaches(metric.depth):
            queue = [s for s in order(so_far, metric) if s.rank or s.key in probed]
        else:
            queue = likeliest_first([Standing(result, gap) for result in so_far], gap)
            # What was named goes before what an org's listing gave.
            queue.sort(key=lambda standing: field.entrants[standing.key].fingerprint is not None)
        if not (due := budget.choose(queue, probed, models_in)):
            return probed
        log.info("Probing %d of %d, within %s.", len(probed) + len(due), len(results), budget)
        probed |= screen_field([field.entrants[key] for key in due], passes.probing, passes.at_once)


def _budget_note(budget: Budget, probed: int, passed_over: int) -> str:
    more = " Raise it to probe more: nothing is measured twice." if passed_over else ""
    return f"Probed {probed:,} of {probed + passed_over:,}, within {budget}.{more}"


def _stored_views(
    results: Sequence[Result], one_off: OneOff
) -> tuple[Graver, tuple[RunHistory, ...]]:
    """What others found, and the runs to chart as this command sees them."""
    stored = {result.id: result.measurement.location.run_key for result in results if result.id}
    if not stored:
        return {}, ()
    long = {key for key, count in Counter(stored.values()).items() if count > 1}
    with one_off.database.reading() as connection:
        runs = [r for r in runs_of(connection, one_off.plan.ledger.owner) if r.run_key in long]
        runs.sort(key=lambda run: run.verdict is Verdict.OK)
        charted = tuple(history_of(connection, run) for run in runs[:MAX_CHARTED_RUNS])
        return graver(connection, stored), charted


def _with_base(standing: Standing, base: Result | None) -> Standing:
    metric = metric_named(standing.metric)
    # What a base's trainer logged was on other data.
    change = change_from(base, standing.result, metric) if base and not metric.logged else None
    return replace(standing, change_from_base=change.amount if change else None)


def _recommendations(
    standings: Sequence[Standing], own: MetricOf, worse: Graver, passes: _Passes, asked: bool
) -> Iterator[Recommendation]:
    runs = defaultdict(list)
    for result in results_of(standings):
        runs[result.measurement.location.run_key].append(result)
    for run in runs.values():
        if found := recommend(run, passes.base_of(run[0]), own(run[0]), asked=asked, graver=worse):
            yield found


def _scored(
    standings: list[Standing], scores: Scores | None, loss: str
) -> tuple[list[Standing], str | None]:
    """With no real scores, any measured loss tests an order that is not itself by a loss."""
    if scores:
        names = scores.match([result.measurement.location for result in results_of(standings)])
        if unused := sorted(scores.by_checkpoint.keys() - names.values()):
            log.warning(
                "These have a score but match no one checkpoint here: %s.", name_some(unused)
            )
        values, name = {key: scores.by_checkpoint[n] for key, n in names.items()}, scores.name
    else:
        others = [s.result for s in standings if not s.metric.startswith(LOSS)]
        by_loss = order(others, metric_named(loss))
        values, name = {s.key: -s.value for s in by_loss if s.rank and s.value}, f"−{loss}"
    scored = [replace(standing, score=values.get(standing.key)) for standing in standings]
    return scored, name if scores or values else None
