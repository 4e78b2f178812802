"""Metrics of the embedding matrices and of the other tensors' values."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_SAMPLE, _WEIGHTS = Depth.SAMPLE, Depth.WEIGHTS
_OVERLAP = "how much the token vectors of the {} overlap, from 0 for unrelated ones to about 1"
_ROOM = "how many nearly unrelated directions fit in the {}, as a power of ten"
_APART = "how far the head's vectors for {domain} tokens lie from each other and from the rest"

METRICS = (
    Metric("scored_rows", _SAMPLE, "the head's rows that have a token and are not zero"),
    Metric("width", _SAMPLE, "the length of a token's vector"),
    Metric("output_cosine_mean", _SAMPLE, "the mean cosine between the head's rows", "lower"),
    Metric("output_cosine_std", _SAMPLE, "the standard deviation of those cosines", "lower"),
    Metric("output_epsilon", _SAMPLE, _OVERLAP.format("output head"), "lower", title="ε"),
    Metric(
        "output_epsilon_centered",
        _SAMPLE,
        "how much the head's token vectors overlap once their common part is taken away",
        "lower",
        title="centered ε",
    ),
    Metric("input_epsilon", _SAMPLE, _OVERLAP.format("input embedding"), "lower", title="input ε"),
    Metric("output_capacity_log10", _SAMPLE, _ROOM.format("head"), "higher", title="capacity"),
    Metric(
        "input_capacity_log10",
        _SAMPLE,
        _ROOM.format("input embedding"),
        "higher",
        title="input capacity",
    ),
    Metric("gap_{domain}", _SAMPLE, _APART, "higher", title="{domain} gap"),
    Metric(
        "gap_{domain}_centered",
        _SAMPLE,
        f"{_APART}, once their common part is taken away",
        "higher",
        title="centered {domain} gap",
    ),
    Metric(
        "output_row_norm",
        _SAMPLE,
        "the median length of the head's token vectors, which should change only slowly",
        title="size of the head",
    ),
    Metric("input_row_norm", _SAMPLE, "the median length of the input embedding's token vectors"),
    Metric("output_directions", _SAMPLE, "how many directions the head's rows span", "higher"),
    Metric("output_zero_share", _SAMPLE, "the share of tokens whose output row is zero", "lower"),
    Metric("input_zero_share", _SAMPLE, "the share of tokens whose input row is zero", "lower"),
    Metric("nonfinite_values", _SAMPLE, "NaN or infinite values among those read", "lower"),
    Metric("nonfinite_tensors", _WEIGHTS, "tensors that hold a NaN or infinite value", "lower"),
    Metric(
        "body_norm",
        _WEIGHTS,
        "the norm of all matrices but the embeddings, which should change only slowly",
        title="size of the weights",
    ),
)
