"""Takes one claimed checkpoint to its outcome: a result, a later try, gone or set aside."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar

from screener.alerts.incidents import end_first_scan
from screener.core.errors import (
    ChangedError,
    GoneError,
    ScreenerError,
    SourceUnavailableError,
    StoreError,
    UnreadableError,
)
from screener.core.location import Location
from screener.core.retries import Retries
from screener.daemon import verdicts
from screener.daemon.bases import Bases, NoBase
from screener.daemon.settling import QUIET, last_write
from screener.daemon.watches import Watch
from screener.db import outbox, queue
from screener.db.database import Connection, Database
from screener.db.queue import Job, State
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement
from screener.measure.measurer import (
    Measures,
    current_fingerprint,
    unreadable,
    with_current_provenance,
)
from screener.screening.screener import stored_measurement
from screener.sources.targets import NO_BASE

log = logging.getLogger(__name__)
T = TypeVar("T")

# Long enough in all for a busy GPU or a full memory to pass.
RETRIES = (timedelta(seconds=2), timedelta(minutes=1), timedelta(minutes=15))
# The daemon also dies for reasons that are no checkpoint's fault, so it takes many to blame one.
MOST_INTERRUPTIONS = 10
_SECONDS_BETWEEN_COMMITS = 1.0


@dataclass(frozen=True)
class _Outcome:
    measurement: Measurement
    base: Result | str = ""
    """The base's result, or why there is none."""


class _NotYetError(Exception):
    def __init__(self, until: datetime, reason: str | None) -> None:
        self.until, self.reason = until, reason


class JobRunner:
    """Threads may share one. With ``eager``, what may be whole is measured without a pause."""

    def __init__(
        self,
        database: Database,
        measurer: Measures,
        stop: threading.Event,
        *,
        eager: bool = False,
        on_mail: Callable[[], None] = lambda: None,
        retries: Retries = Retries(),
    ) -> None:
        self.screened: Counter[str] = Counter()
        """By verdict, since the start."""
        self._database, self._now, self._retries = database, database.clock.now, retries
        self._measurer = measurer
        self._stop = stop
        self._eager = eager
        self._on_mail = on_mail
        self._bases = Bases(database, measurer, stop)

    def run(self, job: Job, watch: Watch) -> SourceUnavailableError | None:
        """Always releases the job. Returns the outage that held it back, if one did."""
        outcome, outage = None, None
        try:
            outcome = self._screen(job, watch)
        except _NotYetError as wait:
            job.due_at, job.reason = wait.until, wait.reason
        except ChangedError:
            job.changed_at, job.complete = self._now(), False
            job.due_at, job.reason = job.changed_at + QUIET, "It is being written."
        except GoneError as error:
            outcome = self._gone(job, watch, error)
        except (SourceUnavailableError, StoreError) as error:
            outage = error if isinstance(error, SourceUnavailableError) else None
            job.delays += 1
            pause = self._retries.pause(job.delays + 1, outage.retry_after if outage else None)
            job.due_at, job.reason = self._now() + timedelta(seconds=pause), str(error)
            log.warning("%s will be tried again: %s", job.location.name, error)
        except ScreenerError as error:
            outcome = self._failed(job, watch, str(error))
        except Exception as error:  # One strange checkpoint must not stop the daemon.
            log.exception("Screening %s failed.", job.location.name)
            outcome = self._failed(job, watch, _unexpected(error))
        self._finish(job, watch, outcome)
        return outage

    def _screen(self, job: Job, watch: Watch) -> _Outcome | None:
        if job.interruptions >= MOST_INTERRUPTIONS:
            job.state = State.SET_ASIDE
            job.reason = (
                f"The daemon died {job.interruptions} times while it screened {job.location.name}. "
                "Check the memory limit, then run `screener watch --retry`."
            )
            return _stand_in(job, watch, job.reason)
        if job.location.source == "dir":
            self._wait_for_writer(job)
        given = watch.entry.base if watch.entry.base != NO_BASE else None
        located = self._bases.locate(given) if given else None
        measurement = self._measure(job, watch, located if isinstance(located, Location) else None)
        if measurement.maybe_unfinished:
            self._wait_until_at_rest(job, watch)
        outcome = _Outcome(measurement, self._base_of(job, watch, measurement))
        if measurement.worth_retrying:
            probe = measurement.readings.values.get("probe_failed")
            _count_failure(
                job, measurement.unreadable or (probe.evidence if probe else ""), self._now()
            )
        elif job.awaited_base is None:
            job.state = State.DONE
        return outcome

    def _not_before(self, moment: datetime, reason: str | None) -> None:
        if self._now() < moment:
            raise _NotYetError(moment, reason)

    def _wait_for_writer(self, job: Job) -> None:
        with suppress(UnreadableError):  # The measurement will say why.
            if (current := current_fingerprint(job.location)) != job.fingerprint:
                job.fingerprint, job.changed_at, job.complete = current, self._now(), False
        if not (job.complete or self._eager):
            self._not_before(last_write(job, self._now()) + QUIET, None)

    def _wait_until_at_rest(self, job: Job, watch: Watch) -> None:
        settle = watch.settle_time(job.size_bytes)
        reason = "It looks half-written, and will be judged once it is at rest."
        if job.location.source == "dir":
            self._not_before(last_write(job, self._now()) + settle, reason)
        elif not (job.complete or self._eager):
            # An upload may take several commits, and only a poll shows the next.
            self._not_before(job.changed_at + settle + watch.entry.interval, reason)

    def _measure(self, job: Job, watch: Watch, base: Location | None) -> Measurement:
        location = job.location
        with self._database.reading() as connection:
            stored = stored_measurement(connection, location, job.fingerprint, watch.recipe, base)
        if stored:
            is_pinned_and_known = location.commit is not None and job.recorded
            return stored if is_pinned_and_known else with_current_provenance(stored)
        measurement = self._measurer.measure(location, watch.recipe, base)
        if self._stop.is_set() and measurement.worth_retrying:
            raise _NotYetError(self._now(), None)  # The signal that stops us also ended the probe.
        if location.source == "dir" and measurement.fingerprint not in ("", job.fingerprint):
            raise ChangedError(f"{location.name} changed while it was being read.")
        return replace(measurement, fingerprint=measurement.fingerprint or job.fingerprint)

    def _base_of(self, job: Job, watch: Watch, measurement: Measurement) -> Result | str:
        given = watch.entry.base
        target = given or measurement.description.declared_base
        if target is None or given == NO_BASE or measurement.unreadable:
            return ""
        found = self._bases.at_hand(target, watch)
        if found is None:
            if not job.recorded:
                # A base may take long to fetch, and a broken checkpoint's alert needs none.
                early = _Outcome(measurement, "the base has yet to be measured")
                self._commit(lambda connection: _record(connection, job, watch, early))
            found = self._bases.screen(target, watch)
        if isinstance(found, NoBase):
            # Checkpoints often name a path on the machine that trained them, which never appears.
            if given or found.transient:
                job.awaited_base, job.due_at, job.reason = target, found.retry_at, found.reason
            return found.reason
        is_own = found.measurement.location.key == job.location.key
        return "it is its own base" if is_own else found

    def _gone(self, job: Job, watch: Watch, error: GoneError) -> _Outcome | None:
        location = job.location
        if location.source == "dir" and Path(location.root, location.file or "").exists():
            # Either its deletion is under way, or the worker is on a machine that lacks this disk.
            return self._failed(job, watch, f"{error} Check that every worker can see the folder.")
        job.state, job.reason = State.GONE, str(error)
        log.info("%s is gone.", location.name, extra={"checkpoint": location.name})
        return None

    def _failed(self, job: Job, watch: Watch, reason: str) -> _Outcome | None:
        """Nothing was measured. Once may be chance, so only a second time is reported."""
        if self._stop.is_set():
            return None
        _count_failure(job, reason, self._now())
        return _stand_in(job, watch, reason) if job.attempts > 1 else None

    def _finish(self, job: Job, watch: Watch, outcome: _Outcome | None) -> None:
        def store(connection: Connection) -> tuple[Result | None, list[Result]]:
            result = _record(connection, job, watch, outcome) if outcome else None
            queue.release(connection, job)
            run_key = job.location.run_key
            revised = verdicts.catch_up(connection, watch, run_key, first_scan=job.first_scan)
            if job.first_scan and queue.first_scan_is_over(connection, job.source):
                end_first_scan(connection, watch.route)
            return result, revised

        try:
            result, revised = self._commit(store) or (None, [])
        except Exception as error:  # Or the job would stay claimed until the next start.
            log.exception("Judging %s failed.", job.location.name)
            _count_failure(job, _unexpected(error), self._now())
            self._commit(lambda connection: queue.release(connection, job))
            return
        if result:
            self.screened[result.verdict] += 1
            verdicts.log_verdicts(watch, [result])
        verdicts.log_verdicts(watch, revised, revised=True)

    def _commit(self, write: Callable[[Connection], T]) -> T | None:
        """Keep trying through a full disk or a locked file, so that no measurement is wasted."""
        complaint = None
        while True:
            try:
                with self._database.transaction() as connection:
                    value = write(connection)
                    has_mail = outbox.has_new(connection)
            except StoreError as error:
                if str(error) != complaint:
                    log.error("%s", error)
                complaint = str(error)
                if self._database.clock.wait(self._stop, _SECONDS_BETWEEN_COMMITS):
                    return None
            else:
                if has_mail:
                    self._on_mail()
                return value


def _record(connection: Connection, job: Job, watch: Watch, outcome: _Outcome) -> Result:
    queue.mark_recorded(connection, job)
    return verdicts.record(
        connection, watch, outcome.measurement, outcome.base, first_scan=job.first_scan
    )


def _count_failure(job: Job, reason: str, now: datetime) -> None:
    job.attempts, job.reason, job.awaited_base = job.attempts + 1, reason, None
    if job.attempts > len(RETRIES):
        job.state = State.SET_ASIDE
        log.warning("Setting %s aside: %s", job.location.name, reason)
    else:
        job.state, job.due_at = State.WAITING, now + RETRIES[job.attempts - 1]


def _stand_in(job: Job, watch: Watch, reason: str) -> _Outcome | None:
    """An unreadable result for a checkpoint that has none, so that its failure is reported."""
    if job.recorded:
        return None
    recipe = watch.recipe
    blank = Measurement(job.location, job.fingerprint, recipe.digest, recipe.depth)
    return _Outcome(unreadable(blank, recipe, reason))


def _unexpected(error: Exception) -> str:
    return str(ScreenerError(f"Unexpected {error!r}. Please report this as a bug."))
