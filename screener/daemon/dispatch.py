"""Hands due checkpoints to as many threads as the measurer has room for."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from screener.core.clock import utc_now
from screener.core.errors import SourceUnavailableError, StoreError
from screener.daemon.bases import backoff
from screener.daemon.jobs import JobRunner
from screener.daemon.watches import Watch
from screener.db import queue
from screener.db.database import Database
from screener.db.queue import Job, State

log = logging.getLogger(__name__)

_LONGEST_SLEEP = 60.0
_SHORT_SLEEP = 1.0
# A single pass must end, so what stays unreachable or keeps changing is left for the next one.
_TRIES_IN_ONE_PASS = 3
_SECONDS_WITHOUT_WORKERS = 60.0
# Above the Hub's five-minute quota window. A spent allowance lasts hours.
_LONGEST_PAUSE_IN_ONE_PASS = timedelta(minutes=6)


class Dispatcher:
    def __init__(
        self,
        database: Database,
        watches: Sequence[Watch],
        runner: JobRunner,
        slots: Callable[[], int],
        stop: threading.Event,
    ) -> None:
        self._database = database
        self._watches = {watch.key: watch for watch in watches}
        self._runner = runner
        self._slots = slots
        self._stop = stop
        self._news = threading.Event()
        self._in_hand: set[threading.Thread] = set()
        self._outages: Counter[str] = Counter()
        self._paused_until: dict[str, datetime] = {}
        self._tries: Counter[str] = Counter()
        self._one_pass = self._has_worked = False
        self._had_workers_at = time.monotonic()

    def wake(self) -> None:
        self._news.set()

    def run(self, *, one_pass: bool = False) -> None:
        """Until stopped or, for one pass, until nothing is left that is worth waiting for."""
        self._one_pass, self._had_workers_at = one_pass, time.monotonic()
        while not self._stop.is_set():
            self._news.clear()
            try:
                sleep = self._step()
            except StoreError as error:
                if one_pass:
                    raise
                log.error("%s", error)
                sleep = 5 * _SHORT_SLEEP
            if sleep is None and one_pass:
                return
            if sleep is None:
                self._rest()
            self._news.wait(_LONGEST_SLEEP if sleep is None else min(sleep, _LONGEST_SLEEP))

    def join(self) -> None:
        for thread in list(self._in_hand):
            thread.join()

    def _rest(self) -> None:
        """DuckDB keeps the memory that writing took, some 25 MB, until its engine is closed."""
        if self._has_worked and self._database.path:
            self._database.close()
        self._has_worked = False

    def _step(self) -> float | None:
        """Start a job if one is due. Returns the seconds until there may be more to do."""
        busy, now = len(self._in_hand), utc_now()
        if busy and busy >= self._slots():
            return 2 * _SHORT_SLEEP  # A cluster may grow.
        paused = {key: until for key, until in dict(self._paused_until).items() if until > now}
        given_up = self._exhausted(self._outages)
        sources = [key for key in self._watches if key not in paused and key not in given_up]
        passed_over = self._exhausted(self._tries)
        with self._database.reading() as connection:
            due = queue.next_due(connection, sources, passed_over, retries=not self._one_pass)
        if due is None or due > utc_now():
            moments = [until for key, until in paused.items() if key not in given_up]
            moments += [due] if due else []
            if moments:
                return (min(moments) - utc_now()).total_seconds()
            return _LONGEST_SLEEP if busy else None
        if not self._has_workers():
            return _SHORT_SLEEP
        with self._database.transaction() as connection:
            job = queue.claim(connection, sources, passed_over)
        if job:
            thread = threading.Thread(target=self._work, args=[job], name="job", daemon=True)
            self._in_hand.add(thread)
            self._has_worked = True
            thread.start()
        return 0

    def _has_workers(self) -> bool:
        if self._slots():
            self._had_workers_at = time.monotonic()
            return True
        if time.monotonic() - self._had_workers_at > _SECONDS_WITHOUT_WORKERS:
            self._had_workers_at = time.monotonic()
            error = SourceUnavailableError("There is no worker to measure on. Start one.")
            if self._one_pass:
                raise error
            log.warning("%s", error)
        return False

    def _exhausted(self, tries: Counter[str]) -> set[str]:
        counts = dict(tries) if self._one_pass else {}
        return {key for key, count in counts.items() if count >= _TRIES_IN_ONE_PASS}

    def _work(self, job: Job) -> None:
        try:
            outage = self._runner.run(job, self._watches[job.source])
            if outage and job.location.source == "hub":
                # The source's other checkpoints would only meet the same outage, one by one.
                self._outages[job.source] += 1
                asked = timedelta(seconds=outage.retry_after or 0)
                pause = max(backoff(min(self._outages[job.source], 6)) / 2, asked)
                self._paused_until[job.source] = utc_now() + pause
                if pause > _LONGEST_PAUSE_IN_ONE_PASS:
                    self._outages[job.source] = _TRIES_IN_ONE_PASS
            else:
                self._outages.pop(job.source, None)
            if self._one_pass and job.state is State.WAITING:
                self._tries[job.location.key] += 1
        finally:
            self._in_hand.discard(threading.current_thread())
            self.wake()
