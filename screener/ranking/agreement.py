"""Whether each metric orders a family's checkpoints as their real scores do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from screener.measure.geometry.correlation import spearman
from screener.measure.geometry.intervals import spearman_interval
from screener.ranking.ordering import why_unfit
from screener.ranking.standings import Agreement, Standing

MIN_CHECKPOINTS = 4
"""The fewest for which the interval is defined."""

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
    """For the metrics in ``first``, then the general ones. Copies of one model count once."""
    families: defaultdict[str | None, dict[str, Standing]] = defaultdict(dict)
    for standing in standings:
        measurement = standing.result.measurement
        if standing.score is not None and not why_unfit(standing.result):
            signature = measurement.signature
            content = signature.files_digest or signature.tensors_digest or measurement.fingerprint
            families[measurement.description.tokenizer_family][content] = standing

    found = []
    for family, members in families.items():
        for metric in dict.fromkeys([*first, *_GENERAL_METRICS]):
            pairs = [
                (value, standing.score)
                for standing in members.values()
                if (value := standing.result.measurement.readings.get(metric)) is not None
                and standing.score is not None
            ]
            if len(pairs) >= MIN_CHECKPOINTS:
                rho = spearman([value for value, _ in pairs], [score for _, score in pairs])
                if rho is not None:
                    n = len(pairs)
                    found.append(Agreement(family, metric, n, rho, *spearman_interval(rho, n)))
    return found
