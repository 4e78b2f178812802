"""Which of a watch entry's findings are told, and in which channel."""

from dataclasses import dataclass

from screener.core.verdicts import Severity


@dataclass(frozen=True)
class Route:
    source: str
    channel: str | None = None
    min_severity: Severity = Severity.WARNING
