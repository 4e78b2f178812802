"""Metrics of the line from a base through its tune, on which the task's loss is measured."""

from screener.core.depth import Depth
from screener.measure.metrics.definition import Metric

_PROBE = Depth.PROBE

SCALES = (0, 0.5, 0.75, 1, 1.5)
"""The shares of the update that are tried. 0 is the base, and 1 the tune."""
TAKEN = "line_tokens"
"""Its reference names the base and the domain. If it is 0, its evidence says why."""

METRICS = (
    Metric(TAKEN, _PROBE, "tokens read for each size of the update that was tried"),
    Metric(
        "tune_gain", _PROBE, "the share by which the tune has lowered its task's loss", "higher"
    ),
    Metric("headroom", _PROBE, "the share that half as much update again would gain", "lower"),
    Metric("overshoot", _PROBE, "the share that a smaller update would gain", "lower"),
    Metric("prose_regained", _PROBE, "the share of prose loss that a smaller update cheaply saves"),
)
NAMES = frozenset(metric.name for metric in METRICS)


def line_reference(base_fingerprint: str, domain: str | None) -> str:
    return f"{base_fingerprint} {domain or ''}".rstrip()


def along_line(domain: str) -> str:
    """The vector that holds a domain's bits per byte at each scale."""
    return f"line_{domain}"
