"""Metrics of the forward pass."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_PROBE = Depth.PROBE

FAILURES = ("probe_failed", "probe_skipped", "unloadable")
"""The ways in which there can be no pass. Each is 0 after one."""

OWN_TEXT = "your own text"
"""The evidence of a loss that was not taken on the built-in text."""

METRICS = (
    Metric(
        "hidden_dispersion",
        _PROBE,
        "how far apart the model's final states for different words lie. It falls in a collapse",
        "higher",
        title="dispersion",
    ),
    Metric(
        "hidden_dispersion_across",
        _PROBE,
        "how far apart the final states of different passages' last tokens lie",
        "higher",
    ),
    Metric(
        "hidden_dispersion_standardized",
        _PROBE,
        "the dispersion of the final states once each dimension has been standardized",
        "higher",
    ),
    Metric(
        "rogue_share",
        _PROBE,
        "the share of the states' mean cosine that one dimension gives",
        "lower",
    ),
    Metric(
        "bits_per_byte_{domain}",
        _PROBE,
        "how badly the model predicts the {domain} passages, in bits per byte",
        "lower",
        title="{domain} loss",
    ),
    Metric("nonfinite_outputs", _PROBE, "sequences whose states or loss are not finite", "lower"),
    Metric("probe_failed", _PROBE, "1 if the forward pass crashed or ran out of memory", "lower"),
    Metric("probe_skipped", _PROBE, "1 if a model that predicts text could not be run", "lower"),
    Metric("unloadable", _PROBE, "1 if transformers refuses the folder", "lower"),
    Metric(
        "context_gain",
        _PROBE,
        "the nats a token that context saves, on the text that suits the model best",
        "higher",
    ),
    Metric(
        "overconfidence",
        _PROBE,
        "the nats a token by which its loss exceeds its own uncertainty, on that text",
        "lower",
    ),
    Metric(
        "prior_gain",
        _PROBE,
        "the nats a token that its mean prediction saves over a uniform guess",
        "higher",
    ),
    Metric(
        "word_likeness",
        _PROBE,
        "how alike its input rows for forms such as day and days are. It grows with training",
    ),
    Metric(
        "garbled_share", _PROBE, "the share of texts that decode to other text", "lower", version=2
    ),
    Metric("largest_activation", _PROBE, "the largest absolute value between the layers"),
    Metric("probe_tokens", _PROBE, "tokens that the forward pass read"),
)


def weights_of(metric: str) -> str:
    """The vector that weights a metric's passages in its mean. Without one they count alike."""
    return f"{metric}.weights"


def closer_look_at(fingerprint: str, vector: str) -> str:
    """The vector that holds this checkpoint's values on the longer text of a closer look."""
    return f"{fingerprint}:{vector}"
