"""Finds each base, has it screened once, and notices when it changes or comes within reach."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from cachetools import LRUCache

from screener.core.clock import Clock
from screener.core.errors import ScreenerError, StoreError, TransientError, UnreadableError
from screener.core.location import Location
from screener.core.retries import Retries
from screener.core.settings import at_home
from screener.judge.judgement import Result
from screener.screening.locks import Locks

_MOST_KEPT = 200  # An org's repos may name thousands. One that is dropped is found in the store.
# What is on this machine is looked at every time. The Hub is asked again after this many seconds.
_HUB_PATIENCE = 300.0


@dataclass(frozen=True)
class Base:
    """What is known of the model that a target names."""

    location: Location | None = None
    fingerprint: str = ""
    result: Result | None = None
    error: ScreenerError | None = None
    """Why it has no result, or only one that another try might better."""
    failures: int = 0
    expires: float = 0.0
    """When it is worth looking again, by the monotonic clock."""


def is_on_disk(target: str) -> bool:
    return os.path.exists(at_home(target))  # noqa: PTH110 (never raises)


class Bases:
    """Threads may share one."""

    def __init__(
        self,
        find: Callable[[str], tuple[Location, str]],
        screen: Callable[[Location, str], Result],
        clock: Clock,
        retries: Retries,
    ) -> None:
        """``find`` gives a target's place and fingerprint, which are what ``screen`` takes."""
        self._find, self._screen = find, screen
        self._clock, self._retries = clock, retries
        self._known: LRUCache[str, Base] = LRUCache(_MOST_KEPT)
        self._using_known = threading.Lock()
        self._locks = Locks()

    def locate(self, target: str) -> Base:
        """As it is now, with its result only if that is at hand."""
        with self._locks.on("locate", target):
            with self._using_known:
                known = self._known.get(target, Base())
            holds = self._clock.monotonic() < known.expires
            if holds and not is_on_disk(target):
                return known
            try:
                location, fingerprint = self._find(target)
            except ScreenerError as error:
                return self._failed(target, Base(failures=known.failures), error)
            if fingerprint == known.fingerprint and known.error and holds:
                return known
            result = known.result if fingerprint == known.fingerprint and not known.error else None
            expires = self._clock.monotonic() + _HUB_PATIENCE
            return self._keep(
                target, Base(location, fingerprint, result, None, known.failures, expires)
            )

    def screened(self, target: str) -> Base:
        """With a result, an error or both."""
        with self._locks.on("screen", target):
            base = self.locate(target)
            if base.location is None or base.result or base.error:
                return base
            try:
                result = self._screen(base.location, base.fingerprint)
            except StoreError:
                raise
            except ScreenerError as error:
                return self._failed(target, base, error)
            if reason := result.measurement.unreadable:
                unreadable = UnreadableError(
                    f"The base {base.location.name} is unreadable: {reason}"
                )
                return self._failed(target, base, unreadable)
            base = replace(base, result=result)
            if result.measurement.worth_retrying:
                failed = TransientError("Its forward pass failed. Try `screener check` on it.")
                return self._failed(target, base, failed)
            return self._keep(target, replace(base, failures=0))

    def _failed(self, target: str, base: Base, error: ScreenerError) -> Base:
        failures = base.failures + 1
        pause = self._retries.pause(failures + 1, getattr(error, "retry_after", None))
        expires = self._clock.monotonic() + pause
        return self._keep(target, replace(base, error=error, failures=failures, expires=expires))

    def _keep(self, target: str, base: Base) -> Base:
        with self._using_known:
            self._known[target] = base
        return base
