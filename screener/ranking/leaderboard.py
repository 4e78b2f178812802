"""Builds a leaderboard from start to finish."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.text import did_you_mean, name_some
from screener.judge.judgement import Result
from screener.measure.metrics import catalog
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import Recipe
from screener.ranking.agreement import agreement
from screener.ranking.field import Field, Selection, find_field, screen_field
from screener.ranking.ordering import change_from, order
from screener.ranking.scores import Scores
from screener.ranking.standings import Leaderboard, Standing
from screener.screening.screener import Screener
from screener.screening.session import open_screener

log = logging.getLogger(__name__)

DEFAULT_DOMAIN = "math"
# Samples hide each other's round trips. At other depths two overlap a download with a product.
_AT_ONCE = {Depth.SAMPLE: 6}
_AT_ONCE_OTHERWISE = 2


def build_leaderboard(
    selection: Selection,
    options: Mapping[str, Any],
    *,
    by: str | None = None,
    top: int | None = None,
    scores: Scores | None = None,
    scheduler: str | None = None,
) -> Leaderboard:
    """``options`` go to ``open_screener``. The default depth is what ``by`` needs."""
    if not (selection.targets or selection.orgs):
        raise UsageError("There is nothing to rank. Name some checkpoints, or pass --org.")
    if (selection.branches or selection.max_bytes) and not selection.orgs:
        raise UsageError("--branches and --max-size need --org. Pick a repo of it with --include.")
    if top is not None and top < 1:
        raise UsageError(f"--top is {top}. Give 1 or more.")
    domain = options.get("domain") or DEFAULT_DOMAIN
    name = by or f"gap_{domain}"
    needs = (catalog.lookup(name) or _unknown(name, catalog.expand())).depth
    enough = needs if needs.reaches(Depth.EMBEDDINGS) and not top else Depth.EMBEDDINGS
    depth = options.get("depth") or enough

    with ExitStack() as stack:
        cluster = None
        if scheduler:
            from screener.measure.cluster import ClusterMeasurer

            cluster = stack.enter_context(ClusterMeasurer(scheduler))
        screener = stack.enter_context(
            open_screener(**{**options, "depth": depth}, measurer=cluster)
        )
        probing = replace(screener, recipe=screener.recipe.with_probe()) if top else screener
        metric = _metric(name, probing.recipe, chosen=by is not None)
        at_once = cluster.slots if cluster else _AT_ONCE.get(depth, _AT_ONCE_OTHERWISE)
        if not at_once:
            raise UsageError(f"The scheduler {scheduler} has no workers. Start some first.")

        field = find_field(selection, screener)
        results = screen_field(list(field.entrants.values()), screener, at_once)
        probed = {}
        if top:
            shallow = screener.recipe.depth.reaches(metric.depth)
            first = metric if shallow else _metric(f"gap_{domain}", screener.recipe, chosen=False)
            probed = _probe_leaders(field, results, first, top, probing, at_once)
        standings = [
            _with_base(standing, metric, probing if _key(standing) in probed else screener)
            for standing in order([*(results | probed).values(), *field.unreadable], metric)
        ]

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
    screener: Screener,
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
        probed |= screen_field(due, screener, threads)


def _with_base(standing: Standing, metric: Metric, screener: Screener) -> Standing:
    base = screener.base_of(standing.result.measurement)
    if isinstance(base, str):
        return standing
    return replace(standing, change_from_base=change_from(base, standing.result, metric))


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
