"""Builds a leaderboard from start to finish."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import Settings
from screener.core.text import did_you_mean, name_some
from screener.core.verdicts import Verdict
from screener.db.runs.overview import MAX_CHARTED_RUNS, RunHistory, histories_of
from screener.db.runs.results import graver, runs_of
from screener.judge.judgement import Result
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import Recipe
from screener.ranking.agreement import agreement
from screener.ranking.budget import ORG_BUDGET, Budget, likeliest_first, parse_parameters
from screener.ranking.leaderboard import PAST_BUDGET, Leaderboard, Standing, results_of
from screener.ranking.metrics import (
    GAP,
    LOSS,
    PROSE,
    MetricOf,
    by_run,
    default_metrics,
    implied_metric,
    metric_named,
)
from screener.ranking.ordering import WorseVerdicts, default_order, notes_on, order
from screener.ranking.scores import Scores
from screener.ranking.selection import Candidates, Selection, find_candidates, screen_candidates
from screener.ranking.shipping import change_from, recommend, recommend_across
from screener.screening.one_off import OneOff, open_one_off

log = logging.getLogger(__name__)

# Sampling mostly waits on the network. At other depths, one model downloads while one is measured.
_SAMPLES_AT_ONCE, _OTHERS_AT_ONCE = 6, 2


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
    """Rank by loss, unless ``by`` names a metric or the depth is too shallow to give a loss."""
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
        recipe, domain = first.plan.recipe, settings.get("domain")
        usual = _SAMPLES_AT_ONCE if recipe.depth is Depth.SAMPLE else _OTHERS_AT_ONCE
        if not (at_once := getattr(first.measurer, "slots", usual)):
            raise UsageError(f"The scheduler {scheduler} has no workers. Start some first.")
        gap = f"{GAP}{domain if domain in recipe.token_domains else 'math'}"

        def owner_of(result: Result) -> OneOff:
            return probing if result.owner == probing.plan.ledger.owner else first

        def base_of(result: Result) -> Result | None:
            return owner_of(result).base_of(result)

        found = find_candidates(selection, first)
        results = screen_candidates(list(found.entrants.values()), first, at_once)
        probe = partial(screen_candidates, one_off=probing, at_once=at_once)
        probed = (
            _probe_within(allowed, found, results, metric, gap, first, probe) if allowed else {}
        )
        everyone = [*(results | probed).values(), *found.unreadable]
        worse, runs = _stored_views(everyone, first)
        metric_of: MetricOf = (lambda _: metric) if metric else default_metrics(everyone, {})
        standings = [
            _with_base(standing, base_of(standing.result))
            for standing in default_order(everyone, metric_of, worse)
        ]
        recommendations = [
            recommend(run, base_of(run[0]), metric_of(run[0]), asked=bool(metric), worse=worse)
            for run in by_run(results_of(standings)).values()
        ]
        advice = recommendations[0] if len(recommendations) == 1 else None
        if len(recommendations) > 1:
            advice = recommend_across(Leaderboard("", tuple(standings)).lists[0], base_of, worse)
        flagged = (result for result in everyone if result.verdict is not Verdict.OK)
        resume_points = {r.checkpoint: owner_of(r).resumable(r).last_good for r in flagged}

    notes = list(notes_on(standings))
    if allowed:
        passed_over = {s.key for s in standings if not (s.key in probed or s.unfit)}
        standings = [
            replace(s, unranked=PAST_BUDGET)
            if s.key in passed_over and s.result.metrics.get(s.metric) is None
            else s
            for s in standings
        ]
        more = " Raise it to probe more: nothing is measured twice." if passed_over else ""
        total = len(probed) + len(passed_over)
        notes.insert(0, f"Probed {len(probed):,} of {total:,}, within {allowed}.{more}")
    standings, scored_by = _scored(standings, scores, LOSS + gap.removeprefix(GAP))
    tested = [*([by] if by else []), gap, f"{gap}_centered"]
    return Leaderboard(
        standings[0].metric if standings else (metric.name if metric else LOSS + PROSE),
        tuple(standings),
        dict(sorted(found.skipped.items())),
        tuple(agreement(standings, tested)),
        scored_by,
        runs,
        tuple(filter(None, recommendations)),
        tuple(notes),
        advice,
        resume_points,
    )


def _budget(typed: str | None, top: int | None, probes_an_org: bool) -> Budget | None:
    """The limit on probing, or None if every checkpoint is read at the same depth."""
    if typed is not None:
        return Budget(parse_parameters(typed), top or math.inf)
    if top:
        return Budget(top=top)
    return Budget(ORG_BUDGET) if probes_an_org else None


def _first_depth(given: str | None, needs: Depth, budget: Budget | None) -> str:
    """Under a budget, a cheap first pass chooses which checkpoints to probe."""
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


def _probe_within(
    budget: Budget,
    found: Candidates,
    results: dict[str, Result],
    metric: Metric | None,
    gap: str,
    first: OneOff,
    probe: Callable[..., dict[str, Result]],
) -> dict[str, Result]:
    """Probe the leaders, if the first pass could rank them, or else those likeliest to lead."""

    def models_in(result: Result) -> list[Result]:
        return [result, base] if (base := first.base_of(result)) else [result]

    probed: dict[str, Result] = {}
    while True:
        so_far = (results | probed).values()
        if metric and first.plan.recipe.depth.reaches(metric.depth):
            queue = [s for s in order(so_far, metric) if s.rank or s.key in probed]
        else:
            queue = likeliest_first([Standing(result, gap) for result in so_far], gap)
            # Checkpoints that the user named go before those that an org's listing gave.
            queue.sort(key=lambda standing: found.entrants[standing.key].fingerprint is not None)
        if not (due := budget.choose(queue, probed, models_in)):
            return probed
        log.info("Probing %d of %d, within %s.", len(probed) + len(due), len(results), budget)
        probed |= probe([found.entrants[key] for key in due])


def _stored_views(
    results: Sequence[Result], one_off: OneOff
) -> tuple[WorseVerdicts, tuple[RunHistory, ...]]:
    """Load other owners' worse verdicts on these results, and the runs to chart."""
    stored = {result.id: result.measurement.location.run_key for result in results if result.id}
    if not stored:
        return {}, ()
    long = {key for key, count in Counter(stored.values()).items() if count > 1}
    with one_off.database.reading() as connection:
        runs = [r for r in runs_of(connection, one_off.plan.ledger.owner) if r.run_key in long]
        runs.sort(key=lambda run: run.verdict is Verdict.OK)
        charted = tuple(histories_of(connection, runs[:MAX_CHARTED_RUNS]))
        return graver(connection, stored), charted


def _with_base(standing: Standing, base: Result | None) -> Standing:
    metric = metric_named(standing.metric)
    # The base's trainer logged its metrics on other data, so those are not compared.
    change = change_from(base, standing.result, metric) if base and not metric.logged else None
    if change is None:
        return standing
    return replace(standing, change_from_base=change.amount, outcome=change.outcome)


def _scored(
    standings: list[Standing], scores: Scores | None, loss: str
) -> tuple[list[Standing], str | None]:
    """Attach the user's scores. Without any, a measured loss stands in to test other metrics."""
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
