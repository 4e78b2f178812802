"""What a reader must know of a leaderboard's order. Every report shows the same notes."""

from collections.abc import Iterator, Sequence

from screener.core.text import name_some
from screener.measure.metrics import trainer
from screener.ranking.comparing import passages_of
from screener.ranking.names import GAP, spelled
from screener.ranking.standings import Standing


def notes_on(standings: Sequence[Standing]) -> Iterator[str]:
    ranked = [standing for standing in standings if standing.rank]
    metrics = list(dict.fromkeys(standing.metric for standing in ranked))
    if len(metrics) > 1:
        yield "Each list has its own text, so compare only within it."
    for metric in metrics:
        members = [standing for standing in ranked if standing.metric == metric]
        cut = (s for s in members if s.passages < len(passages_of(s.result.measurement, metric)))
        if first := next(cut, None):
            yield (
                f"Some read more text than others, so {spelled(metric)} is on the "
                f"{first.passages} passages that all have read. --probe-tokens reads more."
            )
        if metric in trainer.NAMES and len({s.result.run for s in members}) > 1:
            yield f"Each run's {metric} is on its own data, so it orders only runs that share it."
        if metric.startswith(GAP):
            yield (
                "This is the dispersion paper's ranking, from the output head alone. It is not an "
                "order of quality: at depth probe, rank orders by measured loss."
            )
            if same := [s.result.checkpoint for s in members if s.change_from_base == 0]:
                yield f"The gap cannot tell {name_some(same, 3)} from the base."
