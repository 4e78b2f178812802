"""Which metric to rank by, when the user names none."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from screener.core.errors import UsageError
from screener.core.text import did_you_mean
from screener.judge.judgement import Result
from screener.measure.metrics import catalog
from screener.measure.metrics.definition import Metric
from screener.ranking.ordering import MetricOf

LOSS = "bits_per_byte_"
GAP = "gap_"


def metric_named(name: str) -> Metric:
    if metric := catalog.lookup(name):
        return metric
    hint = did_you_mean(name, (known.name for known in catalog.expand()))
    raise UsageError(f"There is no metric {name!r}.{hint or ' docs/metrics.md lists them.'}")


def default_metrics(results: Sequence[Result], domains: Mapping[str, str | None]) -> MetricOf:
    """Loss on each run's own domain, given by run key, or else on chat or prose.

    A run is never split, so a checkpoint that lost its chat template cannot win a list of its own.
    """
    runs = defaultdict(list)
    for result in results:
        runs[result.measurement.location.run_key].append(result)
    chosen = {key: domains.get(key) or _natural_domain(run) for key, run in runs.items()}
    # Those with no loss get no rank, and follow the longest list.
    usual = Counter(filter(None, chosen.values())).most_common(1)
    fallback = usual[0][0] if usual else "prose"
    return lambda result: metric_named(
        LOSS + (chosen.get(result.measurement.location.run_key) or fallback)
    )


def _natural_domain(run: Sequence[Result]) -> str | None:
    readings = [result.measurement.readings for result in run]
    texts = {n.removeprefix(LOSS) for r in readings for n in r.values if n.startswith(LOSS)}
    if len(own := texts - {*catalog.TEXT_DOMAINS, "chat"}) == 1:
        return own.pop()
    # Some base models ship a template that they were never trained on.
    if "chat" in texts and not all(r.get("idle_chat_template") for r in readings):
        return "chat"
    return "prose" if texts else None
