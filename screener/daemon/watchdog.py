"""Tells when work that should advance does not. It needs no store and no wall clock."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from screener.core.clock import Clock
from screener.core.errors import DamagedStoreError, ScreenerError, StoreError
from screener.core.retries import Retries
from screener.core.userfiles.quantities import spell_duration

log = logging.getLogger(__name__)

PATIENCE = 600.0
"""Seconds. Every request's deadline is far shorter, so only a hang takes this long."""
_LONGEST_BLINK = 60.0  # The alarms look every second.


class HungError(ScreenerError):
    """Work has neither ended nor failed. Of all faults, only this one calls for a restart."""


@dataclass(frozen=True)
class Fault:
    task: str
    error: ScreenerError
    alarming: bool
    """It has lasted, or will not pass by itself."""

    @property
    def kind(self) -> str:
        """One failing store fails every task, and is told once."""
        if isinstance(self.error, StoreError):
            return "damage" if isinstance(self.error, DamagedStoreError) else "database"
        return self.task


class Watchdog:
    def __init__(self, clock: Clock, tolerance: float) -> None:
        """A task must go on failing for ``tolerance`` seconds before that is alarming."""
        self.clock, self.tolerance = clock, tolerance
        self.tasks: set[Task] = set()
        self._ticking = threading.Lock()
        self._awake, self._looked_at = 0.0, clock.monotonic()

    def now(self) -> float:
        """Seconds on watch. Time that the process spent suspended is held against no task."""
        with self._ticking:
            before, self._looked_at = self._looked_at, self.clock.monotonic()
            self._awake += min(self._looked_at - before, _LONGEST_BLINK)
            return self._awake

    def faults(self) -> list[Fault]:
        tasks = sorted(self.tasks.copy(), key=lambda task: task.name)
        return [fault for task in tasks if (fault := task.fault())]

    def alarms(self) -> dict[str, str]:
        return {fault.kind: str(fault.error) for fault in self.faults() if fault.alarming}


class Task:
    """Says how some work is going. It can be late only once it has called ``advance``."""

    def __init__(self, watchdog: Watchdog, name: str, patience: float = PATIENCE) -> None:
        self.name = name
        self.error: ScreenerError | None = None
        self._watchdog, self._patience = watchdog, patience
        self._expected_at = float("inf")
        self._first_failure = self._last_failure = 0.0
        watchdog.tasks.add(self)

    def advance(self, rest: float = 0) -> None:
        """It is alive, and will say so again after ``rest`` seconds and some work."""
        self._expected_at = self._watchdog.now() + rest

    def end(self) -> None:
        self._watchdog.tasks.discard(self)

    def report(self, failure: BaseException | None) -> None:
        """How the last try went. A failure is logged when it starts."""
        if failure is None:
            self.error = None
            return
        bug = ScreenerError(f"{self.name} failed with {failure!r}. Please report this as a bug.")
        error = failure if isinstance(failure, ScreenerError) else bug
        if all(str(error) != str(task.error) for task in self._watchdog.tasks.copy()):
            log.error("%s", error, exc_info=failure if error is bug else None)
        self._last_failure = self._watchdog.now()
        if self.error is None:
            self._first_failure = self._last_failure
        self.error = error

    def fault(self) -> Fault | None:
        error = self.error
        if self._watchdog.now() - self._expected_at >= self._patience:
            limit = spell_duration(timedelta(seconds=self._patience))
            hang = f"{self.name} has made no progress for {limit}. Check its disk, then restart."
            return Fault(self.name, error or HungError(hang), alarming=True)
        if error is None:
            return None
        lasted = self._last_failure - self._first_failure >= self._watchdog.tolerance
        return Fault(self.name, error, lasted or isinstance(error, DamagedStoreError))


class Routine(Task):
    """Work that is done again and again on a thread of its own, so that it holds up no other."""

    def __init__(
        self,
        watchdog: Watchdog,
        name: str,
        work: Callable[[], float | None],
        interval: float,
        *,
        at_once: bool = True,
    ) -> None:
        """``work`` returns the seconds until its next turn, if not ``interval``."""
        super().__init__(watchdog, name)
        self._work, self._interval, self._at_once = work, interval, at_once
        self._woken = threading.Event()

    def wake(self) -> None:
        """Take a turn now or, if one is under way, straight after it."""
        self._woken.set()

    def run(self, retries: Retries, stop: threading.Event) -> None:
        """Until woken with ``stop`` set."""
        pause, failures = 0 if self._at_once else self._interval, 0
        while not stop.is_set():
            self.advance(pause)
            self._watchdog.clock.wait(self._woken, pause)
            self._woken.clear()
            if stop.is_set():
                break
            self.advance()
            try:
                asked = self._work()
            except BaseException as error:  # Even SystemExit: nothing else would do this work.
                self.report(error)
                failures += 1
                pause = min(retries.pause(failures), self._interval)
            else:
                self.report(None)
                pause, failures = self._interval if asked is None else asked, 0
