"""What describes a metric."""

from dataclasses import dataclass
from typing import Literal

from screener.core.depth import Depth


@dataclass(frozen=True)
class Metric:
    name: str
    """May hold ``{domain}``, which stands for each domain in use."""
    depth: Depth
    """The shallowest depth that gives it."""
    meaning: str
    """Tables, charts and the manual all show this, so it explains the term to a newcomer."""
    better: Literal["lower", "higher"] | None = None
    version: int = 1
    """Raised whenever the definition changes, so that old and new values are never compared."""
    logged: bool = False
    """Whether it is the trainer's, in which case a result has it only if the log does."""
    title: str = ""
    """What a heading or a sentence calls it, if its name with spaces will not do."""

    @property
    def explanation(self) -> str:
        direction = f" {self.better.capitalize()} is better." if self.better else ""
        return f"{self.meaning}.{direction}"
