"""Finds each base model and measures it once. A failure is remembered until it is worth a retry."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

from screener.core.clock import utc_now
from screener.core.errors import ScreenerError, StoreError, TransientError, UnreadableError
from screener.core.location import Location
from screener.daemon.watches import Watch
from screener.db.database import Database
from screener.judge.judgement import Result
from screener.measure.measurer import Measures, current_fingerprint
from screener.screening import judging
from screener.screening.screener import stored_measurement
from screener.sources.targets import resolve

log = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_KEPT = 200  # An org's repos may name thousands. One that is dropped is found in the store.


@dataclass(frozen=True)
class NoBase:
    reason: str
    transient: bool
    retry_at: datetime
    failures: int


def backoff(failures: int) -> timedelta:
    """For outages: quick at first, and never more than five minutes late once one is over."""
    return timedelta(seconds=min(2**failures if failures < 9 else 300, 300))


class Bases:
    def __init__(self, database: Database, measurer: Measures, stop: threading.Event) -> None:
        self._database = database
        self._measurer = measurer
        self._stop = stop
        self._locations: dict[str, Location] = {}
        self._results: dict[tuple[str, str], Result] = {}
        self._failures: dict[str, NoBase] = {}
        self._screening = threading.Lock()

    def locate(self, target: str) -> Location | NoBase:
        found = self._locations.get(target) or self._attempt(target, lambda: resolve(target))
        if isinstance(found, Location):
            _keep(self._locations, target, found)
        return found

    def at_hand(self, target: str, watch: Watch) -> Result | NoBase | None:
        """What is known without any waiting."""
        return self._results.get((target, watch.recipe.digest)) or self._recent_failure(target)

    def screen(self, target: str, watch: Watch) -> Result | NoBase:
        with self._screening:
            if known := self.at_hand(target, watch):
                return known
            location = self.locate(target)
            if isinstance(location, NoBase):
                return location
            found = self._attempt(target, lambda: self._screen(location, watch))
            if isinstance(found, Result):
                _keep(self._results, (target, watch.recipe.digest), found)
                self._failures.pop(target, None)
            return found

    def _screen(self, base: Location, watch: Watch) -> Result:
        fingerprint = current_fingerprint(base)
        with self._database.reading() as connection:
            measurement = stored_measurement(connection, base, fingerprint, watch.recipe, None)
        if measurement is None:
            log.info("Measuring the base %s.", base.name)
            measurement = self._measurer.measure(base, watch.recipe)
        if measurement.maybe_unfinished:
            raise UnreadableError(measurement.unreadable or "Its weights are incomplete.")
        if measurement.worth_retrying or self._stop.is_set():
            raise TransientError("Its forward pass failed. Try `screener check` on it.")
        with self._database.transaction() as connection:
            return judging.record_base(connection, measurement, watch.criteria.policy)

    def _attempt(self, target: str, work: Callable[[], T]) -> T | NoBase:
        if failure := self._recent_failure(target):
            return failure
        try:
            return work()
        except StoreError:
            raise
        except ScreenerError as error:
            earlier = self._failures.get(target)
            failures = earlier.failures + 1 if earlier else 1
            reason = f"The base {target} cannot be read. {error}"
            if not (earlier and earlier.reason == reason) and not self._stop.is_set():
                log.warning("%s", reason)
            retry_at = utc_now() + backoff(failures)
            failure = NoBase(reason, isinstance(error, TransientError), retry_at, failures)
            _keep(self._failures, target, failure)
            self._locations.pop(target, None)
            return failure

    def _recent_failure(self, target: str) -> NoBase | None:
        failure = self._failures.get(target)
        return failure if failure and utc_now() < failure.retry_at else None


K = TypeVar("K")


def _keep(cache: dict[K, T], key: K, value: T) -> None:
    if key not in cache and len(cache) >= _MOST_KEPT:
        cache.clear()
    cache[key] = value
