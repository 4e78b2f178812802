"""The names of the metrics that lists are ordered by."""

LOSS = "bits_per_byte_"
GAP = "gap_"


def spelled(metric: str) -> str:
    """For a heading or a sentence."""
    return f"{metric.removeprefix(LOSS)} loss" if metric.startswith(LOSS) else metric
