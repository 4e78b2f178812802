"""Metrics of the user's own task: their conversations, multiple-choice questions or prompts."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_PROBE = Depth.PROBE

SCORED = (
    Metric(
        "preference_margin_{domain}",
        _PROBE,
        "the bits per byte by which {domain}'s chosen answers beat the rejected ones",
        "higher",
        title="{domain}: margin",
    ),
    Metric(
        "preference_accuracy_{domain}",
        _PROBE,
        "the share of {domain}'s pairs or multiple-choice questions that it gets right",
        "higher",
        title="{domain}: right choices",
    ),
    Metric(
        "exact_share_{domain}",
        _PROBE,
        "the share of {domain}'s answers that greedy decoding would write exactly, and then stop",
        "higher",
        title="{domain}: exact answers",
    ),
)
GENERATED = (
    Metric(
        "json_share_{domain}",
        _PROBE,
        "the share of its finished answers on {domain} that are a JSON object or array",
        "higher",
        title="{domain}: valid JSON",
    ),
    Metric(
        "refusal_share_{domain}",
        _PROBE,
        "the share of its answers on {domain} that open with a refusal",
        "lower",
        title="{domain}: refusals",
    ),
    Metric(
        "answer_length_{domain}",
        _PROBE,
        "the mean number of tokens in its answers on {domain}",
        title="{domain}: tokens an answer",
    ),
)

METRICS = (*SCORED, *GENERATED)
_, *SHARES, LENGTH = (metric.name.removesuffix("{domain}") for metric in METRICS)
"""What their names begin with."""
