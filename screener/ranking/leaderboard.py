"""Builds a leaderboard from start to finish."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import Settings
from screener.core.text import did_you_mean, name_some
from screener.core.verdicts import Verdict
from screener.db.overview import MAX_CHARTED_RUNS, RunHistory, history_of
from screener.db.results import graver, runs_of
from screener.judge.judgement import Result
from screener.measure.metrics import catalog
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import Recipe
from screener.ranking.agreement import agreement
from screener.ranking.field import Field, Selection, find_field, screen_field
from screener.ranking.ordering import change_from, order
from screener.ranking.scores import Scores
from screener.ranking.standings import Leaderboard, Standing
from screener.screening.one_off import OneOff, open_one_off

log = logging.getLogger(__name__)

DEFAULT_DOMAIN = "math"
# Samples hide each other's round trips. At other depths two overlap a download with a product.
_AT_ONCE = {Depth.SAMPLE: 6}
_AT_ONCE_OTHERWISE = 2


def build_leaderboard(
    selection: Selection,
    settings: Settings,
    *,
    by: str | None = None,
    top: int | None = None,
    scores: Scores | None = None,
    scheduler: str | None = None,
) -> Leaderboard:
    """The default depth is what ``by`` needs."""
    if not (selection.targets or selection.orgs):
        raise UsageError("There is nothing to rank. Name some checkpoints, or pass --org.")
    if (selection.branches or selection.max_bytes) and not selection.orgs:
        raise UsageError("--branches and --max-size need --org. Pick a repo of it with --include.")
    if top is not None and top < 1:
        raise UsageError(f"--top is {top}. Give 1 or more.")
    domain = settings.get("domain") or DEFAULT_DOMAIN
    name = by or f"gap_{domain}"
    needs = (catalog.lookup(name) or _unknown(name, catalog.expand())).depth
    enough = needs if needs.reaches(Depth.EMBEDDINGS) and not top else Depth.EMBEDDINGS
    depth = settings.get("depth") or enough

    with open_one_off(settings | {"depth": depth}, scheduler=scheduler) as one_off:
        probing = one_off.under(settings | {"depth": Depth.PROBE}) if top else one_off
        recipe = one_off.plan.recipe
        metric = _metric(name, probing.plan.recipe, chosen=by is not None)
        at_once = getattr(one_off.measurer, "slots", _AT_ONCE.get(recipe.depth, _AT_ONCE_OTHERWISE))
        if not at_once:
            raise UsageError(f"The scheduler {scheduler} has no workers. Start some first.")

        field = find_field(selection, one_off)
        results = screen_field(list(field.entrants.values()), one_off, at_once)
        probed = {}
        if top:
            shallow = recipe.depth.reaches(metric.depth)
            first = metric if shallow else _metric(f"gap_{domain}", recipe, chosen=False)
            probed = _probe_leaders(field, results, first, top, probing, at_once)
        standings = [
            _with_base(standing, metric, probing if _key(standing) in probed else one_off)
            for standing in order([*(results | probed).values(), *field.unreadable], metric)
        ]
        standings, runs = _with_stored_views(standings, one_off)

    loss = f"bits_per_byte_{domain}"
    standings = list(_scored(standings, scores) if scores else _scored_by_loss(standings, loss))
    tested = [name, f"gap_{domain}", f"gap_{domain}_centered", loss]
    has_scores = scores or any(standing.score is not None for standing in standings)
    return Leaderboard(
        metric.name,
        tuple(standings),
        dict(sorted(field.skipped.items())),
        tuple(agreement(standings, [m for m in tested if scores or m != loss])),
        (scores.name if scores else f"−{loss}") if has_scores else None,
        runs,
    )


def _metric(name: str, recipe: Recipe, *, chosen: bool) -> Metric:
    metric = next((metric for metric in recipe.metrics if metric.name == name), None)
    if metric is None and not chosen:
        raise UsageError(f"There is no {name}. Pass --domain-tokens for that domain, or --by.")
    metric = metric or _unknown(name, recipe.metrics)
    if not recipe.depth.reaches(metric.depth):
        raise UsageError(f"{name} needs --depth {metric.depth}, or --top to probe the leaders.")
    return metric


def _unknown(name: str, known: list[Metric]) -> Metric:
    hint = did_you_mean(name, (metric.name for metric in known))
    raise UsageError(f"There is no metric {name!r}.{hint or ' docs/metrics.md lists them.'}")


def _probe_leaders(
    field: Field,
    results: dict[str, Result],
    metric: Metric,
    top: int,
    one_off: OneOff,
    threads: int,
) -> dict[str, Result]:
    """Each group's first ``top``. One that the probe finds broken makes room for the next."""
    probed: dict[str, Result] = {}
    while True:
        places: Counter[str | None] = Counter()
        due = []
        for standing in order((results | probed).values(), metric):
            places[standing.group] += 1
            if standing.rank and places[standing.group] <= top and _key(standing) not in probed:
                due.append(field.entrants[_key(standing)])
        if not due:
            return probed
        probed |= screen_field(due, one_off, threads)


def _with_stored_views(
    standings: list[Standing], one_off: OneOff
) -> tuple[list[Standing], tuple[RunHistory, ...]]:
    """Adds what others found, and gives the runs to chart as this command sees them."""
    stored = {s.result.id: s.result.measurement.location.run_key for s in standings if s.result.id}
    if not stored:
        return standings, ()
    long = {key for key, count in Counter(stored.values()).items() if count > 1}
    with one_off.database.reading() as connection:
        worse = graver(connection, stored)
        runs = [r for r in runs_of(connection, one_off.plan.ledger.owner) if r.run_key in long]
        runs.sort(key=lambda run: run.verdict is Verdict.OK)
        charted = tuple(history_of(connection, run) for run in runs[:MAX_CHARTED_RUNS])
    return [replace(s, graver=worse.get(s.result.id or 0)) for s in standings], charted


def _with_base(standing: Standing, metric: Metric, one_off: OneOff) -> Standing:
    base = one_off.screener.base_of(standing.result.measurement)[1].result
    change = change_from(base, standing.result, metric) if base else None
    return replace(standing, change_from_base=change)


def _scored(standings: list[Standing], scores: Scores) -> Iterator[Standing]:
    names = scores.match([standing.result.measurement.location for standing in standings])
    for standing in standings:
        name = names.get(_key(standing))
        yield replace(standing, score=None if name is None else scores.by_checkpoint[name])
    if unused := sorted(scores.by_checkpoint.keys() - names.values()):
        log.warning("These have a score but match no one checkpoint here: %s.", name_some(unused))


def _scored_by_loss(standings: list[Standing], loss: str) -> Iterator[Standing]:
    for standing in standings:
        value = standing.result.measurement.readings.get(loss)
        yield replace(standing, score=None if value is None else -value)


def _key(standing: Standing) -> str:
    return standing.result.measurement.location.key
