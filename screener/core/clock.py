"""Time, behind one object, so that a test can move it instead of waiting."""

import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime


@dataclass(frozen=True)
class Clock:
    def now(self) -> datetime:
        """For what is stored or shown. It may step either way."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Seconds, for deadlines and intervals."""
        return time.monotonic()

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Returns whether the event was set before the time was up."""
        return event.wait(seconds)
