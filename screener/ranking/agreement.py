"""Tests whether each metric orders checkpoints as their evaluation scores do."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from screener.measure.geometry.correlation import effective_size, spearman, spearman_interval
from screener.ranking.leaderboard import Agreement, Standing
from screener.ranking.metrics import LOSS
from screener.ranking.ordering import run_order

_MIN_CHECKPOINTS = 4  # The interval is undefined for fewer.
_GENERAL_METRICS = (
    "output_epsilon",
    "output_epsilon_centered",
    "input_epsilon",
    "input_capacity_log10",
    "output_capacity_log10",
    "hidden_dispersion",
    "hidden_dispersion_across",
    "hidden_dispersion_standardized",
    "rogue_share",
)


class _Point(NamedTuple):
    run: str
    position: str
    value: float
    score: float


def agreement(standings: Iterable[Standing], first: Sequence[str]) -> list[Agreement]:
    """Test each loss that orders a list, then in each tokenizer family ``first`` and the rest."""
    # The points are keyed by content, so that copies count once.
    losses = defaultdict[str, dict[str, _Point]](dict)
    families = defaultdict[str | None, dict[str, dict[str, _Point]]](dict)
    for standing in standings:
        if standing.score is None or standing.unfit:
            continue
        measurement = standing.result.measurement
        signature = measurement.signature
        content = signature.files_digest or signature.tensors_digest or measurement.fingerprint
        place = measurement.location.run_key, run_order(standing.result)
        if standing.metric.startswith(LOSS) and standing.rank and standing.value is not None:
            losses[standing.metric][content] = _Point(*place, standing.value, standing.score)
        family = families[measurement.description.tokenizer_family]
        for metric in (*first, *_GENERAL_METRICS):
            if (value := measurement.readings.get(metric)) is not None:
                family.setdefault(metric, {})[content] = _Point(*place, value, standing.score)

    tests = [(None, metric, points) for metric, points in losses.items()] + [
        (name, metric, points)
        for name, metrics in families.items()
        for metric, points in metrics.items()
        if metric not in losses
    ]
    found = (_test(name, metric, points.values()) for name, metric, points in tests)
    return [each for each in found if each]


def _test(family: str | None, metric: str, points: Collection[_Point]) -> Agreement | None:
    runs, _, values, scores = zip(*sorted(points), strict=True)
    if len(points) < _MIN_CHECKPOINTS or (rho := spearman(values, scores)) is None:
        return None
    interval = spearman_interval(rho, effective_size(values, scores, runs))
    return Agreement(family, metric, len(points), rho, *interval)
