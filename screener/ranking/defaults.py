"""Which metric to rank by."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import Settings
from screener.core.text import did_you_mean
from screener.judge.judgement import Result
from screener.measure.metrics import catalog
from screener.measure.metrics.chat import CHAT
from screener.measure.metrics.definition import Metric
from screener.ranking.names import GAP, LOSS
from screener.ranking.ordering import Graver, MetricOf, order
from screener.ranking.standings import Standing

PROSE = "prose"


def metric_named(name: str) -> Metric:
    if metric := catalog.lookup(name):
        return metric
    hint = did_you_mean(name, (known.name for known in catalog.expand()))
    raise UsageError(f"There is no metric {name!r}.{hint or ' docs/metrics.md lists them.'}")


def implied_metric(settings: Settings) -> str | None:
    """What the options ask for, short of ``--by``. None leaves it to ``default_metrics``."""
    texts = list(settings.get("reference_text") or ())
    if settings.get("depth") not in (None, Depth.PROBE):
        return GAP + catalog.check_domain_name(settings.get("domain") or "math")
    if domain := settings.get("domain") or next(iter(texts), None):
        has_text = catalog.check_domain_name(domain) in (*texts, *catalog.TEXT_DOMAINS)
        return (LOSS if has_text else GAP) + domain
    return None


def default_metrics(results: Sequence[Result], domains: Mapping[str, str | None]) -> MetricOf:
    """Loss on each run's own domain, given by run key, or else on its own text, chat or prose.

    A run is never split, so a checkpoint that lost its chat template cannot win a list of its own.
    """
    runs = defaultdict(list)
    for result in results:
        runs[result.measurement.location.run_key].append(result)
    chosen = {key: _domain_of(run, domains.get(key)) for key, run in runs.items()}
    # Those with no loss get no rank, and follow the longest list.
    usual = Counter(filter(None, chosen.values())).most_common(1)
    fallback = usual[0][0] if usual else PROSE
    return lambda result: metric_named(
        LOSS + (chosen.get(result.measurement.location.run_key) or fallback)
    )


def default_order(
    results: Sequence[Result], metric_of: MetricOf, graver: Graver | None = None
) -> list[Standing]:
    """Among plain models, chat models are in the list by prose too, so that one list holds all."""
    chat, prose = metric_named(LOSS + CHAT), metric_named(LOSS + PROSE)

    def by_prose(result: Result) -> Metric:
        return prose if metric_of(result) == chat else metric_of(result)

    def has_own(result: Result, metric: Metric) -> bool:
        return metric_of(result) == metric and metric.name in result.measurement.readings.values

    if not any(has_own(result, prose) for result in results):
        return order(results, metric_of, graver)
    joined = order(results, by_prose, graver)
    chatty = [result for result in results if has_own(result, chat)]
    # One alone would come first, however bad.
    return joined + order(chatty, chat, graver) if len(chatty) > 1 else joined


def _domain_of(run: Sequence[Result], declared: str | None) -> str | None:
    readings = [result.measurement.readings for result in run]
    texts = {n.removeprefix(LOSS) for r in readings for n in r.values if n.startswith(LOSS)}
    if declared in (*texts, *catalog.TEXT_DOMAINS):
        return declared
    if own := texts - {*catalog.TEXT_DOMAINS, CHAT}:
        return min(own)
    # Some base models ship a template that they were never trained on.
    if CHAT in texts and not all(r.get("idle_chat_template") for r in readings):
        return CHAT
    return PROSE if texts else None
