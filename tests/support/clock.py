"""A clock that a test moves instead of waiting: ``Database(path, clock=MovableClock())``."""

import threading
from datetime import timedelta

from screener.core.clock import Clock

_GLANCE = 0.005


class MovableClock(Clock):
    """It also runs by itself, so that the times of files just written still look right.

    With ``skips``, a wait moves it on at once. That suits code on a single thread.
    """

    def __init__(self, *, skips=False):
        self._skips = skips
        self._lock = threading.Lock()
        self._passed = self._stepped = 0.0

    def advance(self, **duration):
        """Let time pass, as in ``advance(minutes=5)``. Waits that are then over end."""
        with self._lock:
            self._passed += timedelta(**duration).total_seconds()

    def step(self, **duration):
        """Set the wall clock forward or back, as NTP does. No time passes."""
        self._stepped += timedelta(**duration).total_seconds()

    def now(self):
        return super().now() + timedelta(seconds=self._passed + self._stepped)

    def monotonic(self):
        return super().monotonic() + self._passed

    def wait(self, event, seconds):
        end = self.monotonic() + seconds
        if self._skips and not event.is_set():
            self.advance(seconds=max(0, seconds))
        while (left := end - self.monotonic()) > 0 and not event.wait(min(left, _GLANCE)):
            pass
        return event.is_set()
