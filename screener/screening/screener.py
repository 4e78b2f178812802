"""Screens checkpoints on request: reuse or measure, find the base, judge and store."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from screener.core.depth import Depth
from screener.core.errors import (
    GoneError,
    SourceUnavailableError,
    TransientError,
    UnreadableError,
    UnsupportedError,
    UsageError,
)
from screener.core.location import Location
from screener.core.text import is_utf8
from screener.core.verdicts import Verdict
from screener.db import lineage, one_off, results
from screener.db.database import Connection, Database
from screener.judge.judge import unreadable_finding
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement
from screener.measure.measurer import (
    Measures,
    current_fingerprint,
    unreadable,
    with_current_provenance,
)
from screener.measure.recipe import Recipe
from screener.screening import judging
from screener.screening.judging import Criteria
from screener.sources.targets import expand, resolve

log = logging.getLogger(__name__)

T = TypeVar("T")

CANNOT_READ = (UnreadableError, TransientError, GoneError)
"""What ends one checkpoint of a one-off batch, and not the batch."""

_MOST_WAITS = 3
_LONGEST_WAIT = 360.0  # Above the Hub's five-minute quota window; a spent allowance lasts hours.


@dataclass(frozen=True)
class Screener:
    """Threads may share one. Equal content is measured once, however many ask at a time."""

    database: Database
    measurer: Measures
    recipe: Recipe
    criteria: Criteria
    base: Location | None = None
    find_base: bool = True
    """Whether, with no ``base``, a checkpoint is compared with the one that it names."""
    default_base: str | None = None
    """What a checkpoint that names no base is taken to name."""
    stopped: threading.Event = field(default_factory=threading.Event)
    """Once set, nothing more is stored: what is still being measured will fail on our account."""
    _locks: dict[str, threading.Lock] = field(init=False, default_factory=dict)
    _measured: dict[str, Measurement] = field(init=False, default_factory=dict)
    _bases: dict[str, Result | str] = field(init=False, default_factory=dict)
    _out_of_order: set[str] = field(init=False, default_factory=set)

    def screen_targets(self, targets: Iterable[str]) -> list[Result]:
        """In the order given. A run folder gives each of its checkpoints, oldest first."""
        screened = []
        for target in targets:
            try:
                locations = self.patiently(partial(expand, target))
            except CANNOT_READ as error:
                screened.append(self.failure(target, error))
                continue
            for location in locations:
                if self.recipe.depth is Depth.PROBE:
                    log.info("Screening %s", location.name)
                screened.append(self.screen(location))
        return self.in_step_order(screened)

    def screen(self, location: Location, fingerprint: str | None = None) -> Result:
        """Pass ``fingerprint`` if a listing gave it: a stored result then costs no request."""
        if self.base:
            self._base(self.base.key)  # First, so that a wrong one is refused before the work.
        try:
            measurement = self._measure(location, self.base, fingerprint)
            found = self.base_of(measurement)
            borrows = measurement.recipe != self.recipe.digest
            if borrows and isinstance(found, Result) and _could_borrow_more(measurement, found):
                measurement = self._measure_anew(location, self.base)
        except CANNOT_READ as error:
            return self.failure(location, error)
        base, no_base = (found, "") if isinstance(found, Result) else (None, found)
        with self.database.transaction() as connection:
            watched = one_off.is_watched(connection, location.run_key)
            key = (location.key, measurement.fingerprint, [measurement.recipe])
            daemons = watched and results.was_screened(connection, *key)
            result = judging.record(connection, measurement, self.criteria, base, no_base)
            if lineage.bears_on_others(connection, result.id):
                self._out_of_order.add(location.run_key)
            if daemons:  # Its incidents rest on that verdict, given under its own base and policy.
                one_off.discard_changes(connection)
        return result

    def in_step_order(self, screened: list[Result]) -> list[Result]:
        """The same results, judged again where a baseline of theirs arrived after them."""
        rejudged: dict[int | None, Result] = {}
        while self._out_of_order:
            run_key = self._out_of_order.pop()
            with self.database.transaction() as connection:
                judging.rejudge(connection, run_key, self.criteria)
                ids = [r.id for r in screened if r.id and r.measurement.location.run_key == run_key]
                rejudged |= {result.id: result for result in results.load(connection, ids)}
                if one_off.is_watched(connection, run_key):
                    one_off.discard_changes(connection)
        return [rejudged.get(result.id, result) for result in screened]

    def base_of(self, measurement: Measurement) -> Result | str:
        """The base's result, or why there is none."""
        declared = measurement.description.declared_base or self.default_base
        target = self.base.key if self.base else declared if self.find_base else None
        if target is None or measurement.unreadable:
            return ""
        found = self._base(target)
        if isinstance(found, Result) and found.measurement.location.key == measurement.location.key:
            return "it is its own base"
        return found

    def patiently(self, request: Callable[[], T]) -> T:
        """Sit out the Hub's rate limit, which a large org will meet, or a full download folder."""
        for _ in range(_MOST_WAITS):
            try:
                return request()
            except SourceUnavailableError as error:
                if error.retry_after is None or error.retry_after > _LONGEST_WAIT:
                    raise
                resume_at = time.monotonic() + error.retry_after
                # One thread waits and says so. By the time the others get the lock, it is over.
                with self._lock("rate limit"):
                    if (seconds := resume_at - time.monotonic()) > 1:
                        log.warning("Waiting %.0f s. %s", seconds, error)
                    if self.stopped.wait(seconds):
                        raise
        return request()

    def failure(self, place: Location | str, error: Exception) -> Result:
        """Not stored, since it says nothing about any checkpoint's content."""
        location = Location("dir", place, place, place, place) if isinstance(place, str) else place
        blank = Measurement(location, "", self.recipe.digest, self.recipe.depth)
        return Result(
            unreadable(blank, self.recipe, str(error)),
            Verdict.UNREADABLE,
            datetime.now(UTC),
            (unreadable_finding(str(error)),),
        )

    def _base(self, target: str) -> Result | str:
        with self._lock(f"base {target}"):
            if target not in self._bases:
                try:
                    location = self.base or self.patiently(lambda: resolve(target))
                    self._bases[target] = self._screen_base(location)
                except (*CANNOT_READ, UsageError) as error:
                    if self.base:  # Asked for by name, so going on without it would mislead.
                        raise
                    log.warning("Going on without the base %s. %s", target, error)
                    self._bases[target] = str(error)
            return self._bases[target]

    def _screen_base(self, base: Location) -> Result:
        measurement = self._measure(base, None, None)
        if measurement.unreadable:
            raise UnreadableError(f"The base {base.name} is unreadable: {measurement.unreadable}")
        with self.database.transaction() as connection:
            return judging.record_base(connection, measurement, self.criteria.policy)

    def _measure(
        self, location: Location, base: Location | None, fingerprint: str | None
    ) -> Measurement:
        if not is_utf8(location.key):  # The store could not hold it.
            raise UnsupportedError(f"The path {location.key} is not valid UTF-8. Rename it.")
        fingerprint = fingerprint or self.patiently(lambda: current_fingerprint(location))
        with self._lock(fingerprint):
            if known := self._measured.get(fingerprint):
                return self._reuse(known, location)
            with self.database.transaction() as connection:
                stored = _stored_anywhere(connection, location, fingerprint, self.recipe, base)
            if stored:
                return self._reuse(stored, location)
            measured = self._measure_anew(location, base)
            if measured.recipe == self.recipe.digest and not measured.worth_retrying:
                self._measured[measured.fingerprint] = measured
            return measured

    def _reuse(self, earlier: Measurement, location: Location) -> Measurement:
        moved, was = _moved(earlier, location), earlier.location
        if location.commit and (was.key, was.commit) == (location.key, location.commit):
            return moved
        return self.patiently(lambda: with_current_provenance(moved))

    def _measure_anew(self, location: Location, base: Location | None) -> Measurement:
        measured = self.patiently(lambda: self.measurer.measure(location, self.recipe, base))
        if self.stopped.is_set():
            raise CancelledError
        return measured

    def _lock(self, key: str) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())


def stored_measurement(
    connection: Connection,
    location: Location,
    fingerprint: str,
    recipe: Recipe,
    base: Location | None,
) -> Measurement | None:
    """An earlier measurement of the same content, from this place or any other."""
    found = _stored_anywhere(connection, location, fingerprint, recipe, base)
    return _moved(found, location) if found else None


def _stored_anywhere(
    connection: Connection,
    location: Location,
    fingerprint: str,
    recipe: Recipe,
    base: Location | None,
) -> Measurement | None:
    found = results.find(
        connection, location.key, fingerprint, [recipe.digest, recipe.digest_with(base)]
    ) or results.find_same_content(connection, fingerprint, recipe.digest)
    return None if found is None or found.measurement.worth_retrying else found.measurement


def _could_borrow_more(measurement: Measurement, base: Result) -> bool:
    """Whether it lacks a config or tokenizer that the base has, which was then out of reach."""
    ours, theirs = measurement.description, base.measurement.description
    return bool(
        (theirs.architecture and not ours.architecture)
        or (theirs.tokenizer_family and not ours.tokenizer_family)
    )


def _moved(measurement: Measurement, location: Location) -> Measurement:
    if measurement.location.key != location.key:
        return replace(measurement, location=location, bytes_read=0)
    # Some formats keep the step inside the file, where only measuring finds it.
    step = measurement.location.step if location.step is None else location.step
    return replace(measurement, location=replace(location, step=step))
