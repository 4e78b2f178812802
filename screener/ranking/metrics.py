"""Chooses the metric that each checkpoint is ranked by."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import Settings, expand_home
from screener.core.text import did_you_mean
from screener.judge.judgement import Result
from screener.measure.metrics import catalog
from screener.measure.metrics.chat import CHAT
from screener.measure.metrics.definition import Metric
from screener.measure.recipe import Recipe

LOSS = "bits_per_byte_"
GAP = "gap_"
PROSE = "prose"
_ACCURACY = "preference_accuracy_"

MetricOf = Callable[[Result], Metric]


def by_run(results: Iterable[Result]) -> dict[str, list[Result]]:
    runs = defaultdict(list)
    for result in results:
        runs[result.measurement.location.run_key].append(result)
    return runs


def metric_named(name: str) -> Metric:
    if metric := catalog.lookup(name):
        return metric
    hint = did_you_mean(name, (known.name for known in catalog.expand()))
    raise UsageError(f"There is no metric {name!r}.{hint or ' `screener explain` lists them.'}")


def implied_metric(settings: Settings) -> str | None:
    """The metric that the options imply without ``--by``, or None if they imply none."""
    domain = settings.get("domain")
    if settings.get("depth") not in (None, Depth.PROBE):
        return GAP + catalog.check_domain_name(domain or "math")
    files = {
        name: expand_home(path) for name, path in (settings.get("reference_text") or {}).items()
    }
    recipe = Recipe.load(Depth.PROBE, reference_text=files)
    own = (name for name, text in recipe.reference.items() if not text.built_in)
    if not (domain := domain or recipe.task or next(own, None)):
        return None
    if not (text := recipe.reference.get(catalog.check_domain_name(domain))):
        return GAP + domain
    return (_ACCURACY if text.is_choice else LOSS) + domain


def default_metrics(results: Sequence[Result], domains: Mapping[str, str | None]) -> MetricOf:
    """Rank each run by loss on its domain, or else on the user's text, on chat or on prose.

    ``domains`` is keyed by run. A run has one metric, so that a checkpoint that lost its chat
    template cannot win a list of its own.
    """
    chosen = {key: _metric_of(run, domains.get(key)) for key, run in by_run(results).items()}
    # A run with no loss gets no rank, and is shown at the end of the longest list.
    usual = Counter(filter(None, chosen.values())).most_common(1)
    fallback = usual[0][0] if usual else LOSS + PROSE
    return lambda result: metric_named(chosen.get(result.measurement.location.run_key) or fallback)


def _metric_of(run: Sequence[Result], declared: str | None) -> str | None:
    readings = [result.measurement.readings for result in run]
    names = {name for each in readings for name in each.values}
    texts = {name.removeprefix(LOSS) for name in names if name.startswith(LOSS)}
    if declared in (*texts, *catalog.TEXT_DOMAINS):
        return f"{LOSS}{declared}"
    if own := texts - {*catalog.TEXT_DOMAINS, CHAT}:
        return LOSS + min(own)
    if choices := [name for name in names if name.startswith(_ACCURACY)]:
        return min(choices)
    # Some base models ship a template that they were never trained on.
    if CHAT in texts and not all(r.get("idle_chat_template") for r in readings):
        return LOSS + CHAT
    return LOSS + PROSE if texts else None
