"""The profile by layer, from the forward pass. Layers count from 0, as in the tensors' names."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

DISPERSION, ACTIVATION, ATTENTION = "layer_dispersion", "layer_activation", "layer_attention_logit"
IN_USE, OUTPUT = "layer_experts_in_use", "layer_expert_output"
PROFILE = {
    DISPERSION: "dispersion",
    ACTIVATION: "activation size",
    ATTENTION: "largest attention logit",
    IN_USE: "number of experts in use",
    OUTPUT: "largest expert output over the median one",
}
"""Each vector, whose labels are layers, and what it holds in words."""
FALLING = frozenset({DISPERSION, IN_USE})
"""Trouble makes these smaller, and the others larger."""

EXPERT_LOADS, EXPERT_OUTPUTS, STATE_SKETCH = "expert_load", "expert_output", "layer_sketch"
BULKY = frozenset({EXPERT_LOADS, EXPERT_OUTPUTS, STATE_SKETCH})
"""Vectors with many values for each layer. Their labels read ``layer.number``."""

METRICS = (
    Metric("largest_attention_logit", Depth.PROBE, "the largest attention logit in any layer"),
    Metric(
        "expert_variety",
        Depth.PROBE,
        "the experts in use over those that one token takes, in the worst layer",
        "higher",
    ),
    Metric("layer_tokens", Depth.PROBE, "tokens that the profile by layer was taken on"),
)
