"""Orders results, comparing only what is comparable."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from screener.core.location import position_of
from screener.core.text import name_some
from screener.judge.judgement import Result
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS
from screener.measure.measurement import Measurement
from screener.measure.metrics import catalog, trainer
from screener.measure.metrics.chat import CHAT
from screener.measure.metrics.definition import Metric
from screener.ranking.comparing import difference, on_shared_passages, passages_of
from screener.ranking.leaderboard import Standing
from screener.ranking.metrics import GAP, LOSS, PROSE, MetricOf, metric_named

WorseVerdicts = Mapping[int, Result]
"""Maps a result's id to another owner's worse verdict on the same save."""

_BARELY_TRAINED = "it is barely trained: its digits' rows lie almost as far apart as random ones"
# Random rows give a math gap of 2, and pretraining brings it down: each small public model that
# was tried gives under 1.4. Wider ones may give more, so only the first figure is proof alone.
_RANDOM_GAP, _EARLY_GAP, _SETTLED_GAP = 1.9, 1.7, 1.5


def order(
    results: Iterable[Result], metric: Metric | MetricOf, worse: WorseVerdicts | None = None
) -> list[Standing]:
    """Make a list for each metric, and each tokenizer family if it matters, the longest first."""
    metric_of = metric if callable(metric) else lambda _: metric
    by_metric = defaultdict(list)
    for result in sorted(results, key=lambda r: (r.run, run_order(r), r.checkpoint)):
        by_metric[metric_of(result)].append(result)

    lists: defaultdict[tuple[Metric, str | None], list[Standing]] = defaultdict(list)
    for each, members in by_metric.items():
        readings = [result.measurement.readings.values.get(each.name) for result in members]
        by_family = any(reading and reading.basis.tokenizer for reading in readings)
        early = _barely_trained(members) if each.name.startswith(GAP) else ()
        for result in members:
            family = result.measurement.description.tokenizer_family if by_family else None
            standing = Standing(result, each.name, family, worse=(worse or {}).get(result.id or 0))
            why = _why_unranked(standing) or (_BARELY_TRAINED if standing.key in early else None)
            lists[each, family].append(replace(standing, unranked=why))
    ranked = [_rank(standings, each) for (each, _), standings in lists.items()]
    ranked.sort(key=lambda members: -sum(standing.rank is not None for standing in members))
    return [standing for members in ranked for standing in members]


def default_order(
    results: Sequence[Result], metric_of: MetricOf, worse: WorseVerdicts | None = None
) -> list[Standing]:
    """If any model is ranked by prose, chat models join that list too, so that it holds all."""
    chat, prose = metric_named(LOSS + CHAT), metric_named(LOSS + PROSE)

    def ranked_by(metric: Metric) -> list[Result]:
        return [result for result in having(metric.name, results) if metric_of(result) == metric]

    if not ranked_by(prose):
        return order(results, metric_of, worse)
    joined = order(results, lambda r: prose if metric_of(r) == chat else metric_of(r), worse)
    # A single chat model gets no list of its own, which it would lead however bad it was.
    return joined + order(chats, chat, worse) if len(chats := ranked_by(chat)) > 1 else joined


def notes_on(standings: Sequence[Standing]) -> Iterator[str]:
    """Yield the caveats that every report shows with this order."""
    ranked = [standing for standing in standings if standing.rank]
    metrics = list(dict.fromkeys(standing.metric for standing in ranked))
    if len(metrics) > 1:
        yield "Each list has its own text, so compare only within it."
    for metric in metrics:
        members = [standing for standing in ranked if standing.metric == metric]
        if first := next(filter(_read_more, members), None):
            yield (
                f"Some read more text than others, so {catalog.title(metric)} is on the "
                f"{first.passages} passages that all have read. --probe-tokens reads more."
            )
        if metric in trainer.NAMES and len({s.result.run for s in members}) > 1:
            yield (
                f"Each run's {catalog.title(metric)} is on its own data, so it orders only runs "
                "that share it."
            )
        if metric.startswith(GAP):
            yield (
                "This is the dispersion paper's ranking, from the output head alone. It is not an "
                "order of quality: at depth probe, rank orders by measured loss."
            )
            if same := [s.result.checkpoint for s in members if s.change_from_base == 0]:
                yield f"The gap cannot tell {name_some(same, 3)} from the base."


def having(metric: str, results: Iterable[Result]) -> list[Result]:
    return [result for result in results if metric in result.measurement.readings.values]


def run_order(result: Result) -> str:
    measurement = result.measurement
    return position_of(measurement.location, measurement.saved_at or result.screened_at)


def _barely_trained(in_run_order: Sequence[Result]) -> set[str]:
    """Find the first steps of pretraining, which would win a ranking by the gap.

    Their gap is that of random rows, or near it in a run whose gap later settles.
    """
    keys, settles = set(), defaultdict[str, bool](bool)
    for result in reversed(in_run_order):
        at, gap = result.measurement.location, result.measurement.readings.values.get("gap_math")
        if gap and gap.basis.reference == BUILT_IN_DOMAINS["math"].digest:
            if gap.value > (_EARLY_GAP if settles[at.run_key] else _RANDOM_GAP):
                keys.add(at.key)
            settles[at.run_key] |= gap.value < _SETTLED_GAP
    return keys


def _read_more(standing: Standing) -> bool:
    """Whether it was probed on more passages than its list is ranked on."""
    return standing.passages < len(passages_of(standing.result.measurement, standing.metric))


def _why_unranked(standing: Standing) -> str | None:
    result, metric = standing.result, standing.metric
    if standing.unfit or metric in result.measurement.readings.values:
        return standing.unfit
    why = (
        "its trainer logged none at this step" if metric in trainer.NAMES else "it was not measured"
    )
    return f"it has no {catalog.title(metric)}: {result.unchecked.get(metric, why)}"


def _rank(members: list[Standing], metric: Metric) -> list[Standing]:
    name = metric.name
    fit = [standing for standing in members if standing.unranked is None]
    contenders, others = [], []
    comparable = on_shared_passages([standing.result.measurement for standing in fit], name)
    for standing, measurement in zip(fit, comparable, strict=True):
        if measurement:
            contenders.append((standing, measurement))
        else:
            why = f"its {catalog.title(name)} is of other text, another objective or release"
            others.append(replace(standing, unranked=why))
    contenders.sort(
        key=lambda each: each[1].readings.values[name].value, reverse=metric.better != "lower"
    )

    ranked: list[Standing] = []
    rank = 1
    firsts: dict[object, Measurement] = {}
    for place, (standing, measurement) in enumerate(contenders, 1):
        # Compare with the leader of the tie above, or a long gentle slope would be one tie.
        # Also compare with its first model of the same kind, against which the noise is smaller.
        described = measurement.description
        kind = described.tokenizer_family, described.architecture, described.parameters
        above = contenders[rank - 1][1], firsts.get(kind)
        if any(other and difference(other, measurement, name).significant for other in above):
            rank, firsts = place, {}
        firsts.setdefault(kind, measurement)
        reading, passages = measurement.readings.values[name], passages_of(measurement, name)
        stderr = reading.stderr
        if passages:
            stderr = difference(contenders[0][1], measurement, name).stderr if ranked else None
        ranked.append(
            replace(standing, rank=rank, value=reading.value, stderr=stderr, passages=len(passages))
        )
    sharing = Counter(standing.rank for standing in ranked)
    # If the ranked values are on fewer passages, a value on all of them would be misleading.
    is_cut = any(map(_read_more, ranked))
    unfit = [
        replace(standing, value=None if is_cut else standing.result.measurement.readings.get(name))
        for standing in members
        if standing.unranked is not None
    ]
    return [*(replace(s, tied=sharing[s.rank] > 1) for s in ranked), *others, *unfit]
