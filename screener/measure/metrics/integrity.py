"""Counts of ways in which a checkpoint was saved wrong. Zero means checked and not found."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_FAULTS = {
    "truncated_files": "weights files that end before their data does",
    "missing_files": "files or tensors that the index lists in vain",
    "shadowed_weight_sets": "sets of weights that a loader would ignore",
    "ungathered_tensors": "weights saved as an empty placeholder or a flat fragment",
    "mismatched_tensors": "tensors that are absent, extra or misshapen, by the config or the base",
    "wrapped_tensors": "tensors with a training wrapper's prefix in their name",
    "unloadable_tensors": "wrapped tensors in a folder that is loaded by name",
    "adapter_inert": "1 if the adapter leaves its base unchanged",
    "adapter_base_missing": "1 if the model that an adapter applies to was not found",
    "adapter_beside_weights": "1 if an adapter lies beside the full weights that were screened",
    "head_missing": "1 if the config calls for a head of its own and none is stored",
    "head_unmeasured": "1 if there is no output head to measure, for any reason",
    "head_random": "1 if the head looks freshly drawn while other weights are trained",
    "tie_contradicted": "1 if the config ties two stored matrices that differ",
    "untrained": "1 if the embeddings cannot be told from a random initialisation",
    "tokens_without_rows": "tokens whose id lies past the input matrix",
    "used_tokens_without_rows": "those of them that text, chat or padding needs",
    "untrained_used_tokens": "end and chat-template tokens whose rows never trained",
    "idle_chat_template": "1 if only the template uses those, in a model published as a base",
    "untrained_added_tokens": "added tokens, of up to 128 read, whose rows never trained",
    "stale_stop_tokens": "stop ids that the tokenizer does not end a text with",
    "faint_input_share": "share of common words whose input row is next to zero",
    "tokenizer_damaged": "1 if the tokenizer's files cannot be read",
    "tokenizer_truncation": "the length at which tokenizer.json cuts every text, or 0",
    "undeclared_quantization": "quantized tensors, where the config declares none",
}
_ODDITIES = {
    "dead_tensors": "block matrices and norms that are zero, wholly or in long stretches",
    "fresh_tensors": "block matrices and norms that are still as drawn, in a trained model",
    "wild_tensors": "tensors whose values are out of all proportion",
    "copied_tensors": "block matrices or experts that are exact copies of others",
    "negative_norm_share": "share of norm weights that are negative",
    "slice_correlation": "usual correlation between two equal slices of a matrix",
}

METRICS = (
    *(Metric(name, Depth.SAMPLE, meaning, "lower") for name, meaning in _FAULTS.items()),
    *(Metric(name, Depth.WEIGHTS, meaning, "lower") for name, meaning in _ODDITIES.items()),
    Metric("published_base", Depth.SAMPLE, "1 if its model card shows a published base model"),
    Metric("quantized", Depth.SAMPLE, "1 if the weights are stored quantized"),
    Metric("declares_float16", Depth.SAMPLE, "1 if the config's dtype is float16"),
    Metric(
        "output_residual_share",
        Depth.SAMPLE,
        "share of the head's variance outside its 8 strongest directions",
        "higher",
    ),
    Metric(
        "output_distinct_share",
        Depth.SAMPLE,
        "share of the head's squared values outside its mean row",
        "higher",
    ),
)
