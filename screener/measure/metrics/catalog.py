"""Looks metrics up by name."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.measure.metrics import (
    abilities,
    chat,
    forward,
    geometric,
    integrity,
    layers,
    line,
    task,
    trainer,
)
from screener.measure.metrics.definition import Metric

METRICS = (
    *geometric.METRICS,
    *forward.METRICS,
    *layers.METRICS,
    *line.METRICS,
    *abilities.METRICS,
    *integrity.METRICS,
    *chat.METRICS,
    *task.METRICS,
    *trainer.METRICS,
)
ON_DEMAND = frozenset({*line.NAMES, *(metric.name for metric in chat.GENERATED)})
"""Those that a result has only if a further look was taken."""
GAP_DOMAINS = ("math", "code")
TEXT_DOMAINS = ("prose", "math", "code", chat.CHAT)
STDERR = "_stderr"
"""Suffix under which a metric's standard error is reported."""

_DOMAIN = r"[a-z][a-z0-9_]{0,39}(?<!_centered)(?<!_stderr)"


def check_domain_name(domain: str) -> str:
    """Domain names become parts of metric names, and so of SQL identifiers."""
    if not re.fullmatch(_DOMAIN, domain):
        raise UsageError(
            f"{domain!r} cannot name a domain: use up to 40 lower-case letters, digits and "
            "underscores, start with a letter, and do not end in _centered or _stderr."
        )
    return domain


@cache
def lookup(name: str) -> Metric | None:
    """The metric of this name, for any domain, or None if there is none."""
    for metric in METRICS:
        if match := re.fullmatch(metric.name.replace("{domain}", f"({_DOMAIN})"), name):
            return _for_domain(metric, match[1]) if match.groups() else metric
    return None


def expand(
    gap_domains: Iterable[str] = GAP_DOMAINS,
    text_domains: Iterable[str] = TEXT_DOMAINS,
    task_domains: Iterable[str] = (),
) -> list[Metric]:
    """Every metric, with one entry for each domain of those that take a domain."""
    gaps, texts, tasks = list(gap_domains), list(text_domains), list(task_domains)
    expanded = []
    for metric in METRICS:
        if "{domain}" in metric.name:
            domains = (
                tasks if metric in task.METRICS else texts if metric.depth is Depth.PROBE else gaps
            )
            expanded += [_for_domain(metric, domain) for domain in domains]
        else:
            expanded.append(metric)
    return expanded


def title(name: str) -> str:
    """What a heading or a sentence calls the metric, such as "prose loss"."""
    metric = lookup(name)
    return (metric and metric.title) or name.replace("_", " ")


def _for_domain(metric: Metric, domain: str) -> Metric:
    texts = metric.name, metric.meaning, metric.title
    name, meaning, heading = (text.format(domain=domain) for text in texts)
    return replace(metric, name=name, meaning=meaning, title=heading)
