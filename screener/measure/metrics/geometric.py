"""Metrics of the embedding matrices and of the other tensors' values."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_SAMPLE, _WEIGHTS = Depth.SAMPLE, Depth.WEIGHTS

METRICS = (
    Metric("scored_rows", _SAMPLE, "output rows that have a token and a non-zero norm"),
    Metric("width", _SAMPLE, "embedding width d"),
    Metric("output_cosine_mean", _SAMPLE, "mean cosine between output rows", "lower"),
    Metric("output_cosine_std", _SAMPLE, "spread of the cosines between output rows", "lower"),
    Metric("output_epsilon", _SAMPLE, "ε of the output rows", "lower"),
    Metric("output_epsilon_centered", _SAMPLE, "ε of the centered output rows", "lower"),
    Metric("input_epsilon", _SAMPLE, "ε of the input rows", "lower"),
    Metric("output_capacity_log10", _SAMPLE, "log10 capacity of the output rows", "higher"),
    Metric("input_capacity_log10", _SAMPLE, "log10 capacity of the input rows", "higher"),
    Metric("gap_{domain}", _SAMPLE, "{domain} dispersion gap", "higher"),
    Metric("gap_{domain}_centered", _SAMPLE, "{domain} dispersion gap, centered", "higher"),
    Metric("output_row_norm", _SAMPLE, "median norm of the output rows"),
    Metric("input_row_norm", _SAMPLE, "median norm of the input rows"),
    Metric("output_directions", _SAMPLE, "directions that the centered output rows span", "higher"),
    Metric("output_zero_share", _SAMPLE, "share of tokens whose output row is zero", "lower"),
    Metric("input_zero_share", _SAMPLE, "share of tokens whose input row is zero", "lower"),
    Metric("nonfinite_values", _SAMPLE, "NaN or infinite values among those read", "lower"),
    Metric("nonfinite_tensors", _WEIGHTS, "tensors, of all, that hold such a value", "lower"),
    Metric("body_norm", _WEIGHTS, "norm of all matrices other than the embeddings"),
)
