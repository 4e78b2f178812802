"""What ``adapter_config.json`` says about how an adapter's tensors change its base."""

import math
import re

from screener.checkpoints.config import Config

# With these, the update is not simply scale · B · A on the base as it is stored.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "use_bdlora",
    "use_qalora",
)
_INITS_THAT_REWRITE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# peft takes patterns as regular expressions. One from a stranger could backtrack for ever, so
# only those with a few simple repeats are run.
_REPEAT = re.compile(r"[*+?{|]")
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_MAX_REPEATS = 4
_MAX_PATTERNS = 2_000  # One for each matrix of a dense 405B model makes 882.


def merges_plainly(config: Config) -> bool:
    return (
        config.get("peft_type") == "LORA"
        and not any(config.get(variant) for variant in _VARIANTS)
        and not str(config.get("init_lora_weights")).startswith(_INITS_THAT_REWRITE_THE_BASE)
    )


def lora_scale(config: Config, module: str, rank: int) -> float | None:
    """None if the config does not tell. The rank comes from the factors, whatever its pattern."""
    alpha = config.get("lora_alpha", 8)
    patterns = config.get("alpha_pattern")
    patterns = patterns if isinstance(patterns, dict) else {}
    if len(patterns) > _MAX_PATTERNS:
        return None
    for pattern, value in patterns.items():
        if (matches := _matches(pattern, module)) is not False:
            alpha = value if matches else None
            break
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        return None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def trained_tokens(config: Config, module: str) -> list[int]:
    """The ids of the rows that are stored for this module; empty if the config does not tell."""
    ids = config.get("trainable_token_indices") or config.get("token_indices")
    if isinstance(ids, dict):
        ids = next((own for ending, own in ids.items() if module.endswith(ending)), None)
    valid = isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids)
    return list(ids or ()) if valid else []


def _matches(pattern: str, module: str) -> bool | None:
    if len(_REPEAT.findall(pattern)) > _MAX_REPEATS or _REPEATED_GROUP.search(pattern):
        return None
    try:
        return re.match(rf"(.*\.)?({pattern})$", module) is not None
    except (re.error, OverflowError, RecursionError):
        return None
