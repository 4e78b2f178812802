"""Chooses the reference text that an analysis reads."""

from collections.abc import Mapping
from pathlib import Path

from screener.core.errors import UsageError
from screener.measure.metrics.catalog import check_domain_name
from screener.measure.probe.reference import load_reference


def choose_passages(users: Mapping[str, Path], domain: str | None, limit: int | None) -> list[str]:
    """Those of ``domain``, else of the user's files, else the built-in prose."""
    reference = load_reference({check_domain_name(name): path for name, path in users.items()})
    if domain is not None and domain not in reference:
        raise UsageError(
            f"Unknown domain {domain!r}. Use one of {', '.join(sorted(reference))}, or define it "
            "with --reference-text."
        )
    domains = [domain] if domain else list(users) or ["prose"]
    return [passage for name in domains for passage in reference[name].passages[:limit]]
