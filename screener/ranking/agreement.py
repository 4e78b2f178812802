"""Whether each metric orders a family's checkpoints as their real scores do."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from screener.measure.geometry.correlation import spearman
from screener.measure.geometry.intervals import spearman_interval
from screener.ranking.names import LOSS
from screener.ranking.ordering import why_unfit
from screener.ranking.standings import Agreement, Standing

MIN_CHECKPOINTS = 4
"""The fewest for which the interval is defined."""

_Scored = tuple[float, float]
"""A value and a real score."""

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


def agreement(standings: Iterable[Standing], first: Sequence[str]) -> list[Agreement]:
    """For each list by a loss, and then each family's metrics: ``first``, then the general ones.

    Copies of one model count once.
    """
    losses: defaultdict[str, dict[str, _Scored]] = defaultdict(dict)
    families: defaultdict[str | None, dict[str, dict[str, _Scored]]] = defaultdict(dict)
    for standing in standings:
        if standing.score is None or why_unfit(standing):
            continue
        measurement = standing.result.measurement
        signature = measurement.signature
        content = signature.files_digest or signature.tensors_digest or measurement.fingerprint
        if standing.metric.startswith(LOSS) and standing.rank and standing.value is not None:
            losses[standing.metric][content] = standing.value, standing.score
        family = families[measurement.description.tokenizer_family]
        for metric in (*first, *_GENERAL_METRICS):
            if (value := measurement.readings.get(metric)) is not None:
                family.setdefault(metric, {})[content] = value, standing.score

    found = [_test(None, metric, pairs.values()) for metric, pairs in losses.items()]
    for name, metrics in families.items():
        found += [_test(name, m, pairs.values()) for m, pairs in metrics.items() if m not in losses]
    return [each for each in found if each]


def _test(family: str | None, metric: str, pairs: Collection[_Scored]) -> Agreement | None:
    if (n := len(pairs)) < MIN_CHECKPOINTS:
        return None
    rho = spearman([value for value, _ in pairs], [score for _, score in pairs])
    return None if rho is None else Agreement(family, metric, n, rho, *spearman_interval(rho, n))
