"""The profile by layer, from the forward pass. Layers count from 0, as in the tensors' names."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

PROFILE = {
    "layer_dispersion": "dispersion",
    "layer_activation": "activation size",
    "layer_attention_logit": "largest attention logit",
    "layer_experts_in_use": "number of experts in use",
    "layer_expert_output": "largest expert output over the median one",
}
"""Each vector, whose labels are layers, and what it holds in words."""
DISPERSION, ACTIVATION, ATTENTION, IN_USE, OUTPUT = PROFILE

EXPERT_LOADS, EXPERT_OUTPUTS, STATE_SKETCH = "expert_load", "expert_output", "layer_sketch"
BULKY = frozenset({EXPERT_LOADS, EXPERT_OUTPUTS, STATE_SKETCH})
"""Vectors with many values for each layer. Their labels read ``layer.number``."""

METRICS = (
    Metric("largest_attention_logit", Depth.PROBE, "largest absolute attention logit"),
    Metric(
        "expert_variety",
        Depth.PROBE,
        "experts in use over those that one token takes, in the worst layer",
        "higher",
    ),
    Metric("layer_tokens", Depth.PROBE, "tokens that the profile by layer was taken on"),
)
