"""Puts the parts together: polls on a schedule, a queue that is drained, alerts that are sent."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, timedelta
from functools import partial

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler

from screener.alerts.alarm import StoreAlarm
from screener.alerts.delivery import Courier
from screener.alerts.incidents import end_first_scan, set_route
from screener.alerts.routing import Destinations
from screener.core.clock import utc_now
from screener.core.depth import Depth
from screener.core.errors import ScreenerError, StoreError, UnreadableError
from screener.daemon import upkeep
from screener.daemon.config import Config
from screener.daemon.dispatch import Dispatcher
from screener.daemon.isolation import IsolatedMeasurer
from screener.daemon.jobs import JobRunner
from screener.daemon.lock import sole_daemon
from screener.daemon.polling import FolderPoller, Poller
from screener.daemon.watches import Watch
from screener.db import queue, watched
from screener.db.database import Database
from screener.measure.cluster import ClusterMeasurer

log = logging.getLogger(__name__)

_REVIEW_EVERY = timedelta(seconds=30)
_PRUNE, _PRUNE_EVERY = "\0prune", timedelta(hours=1)
# Idle, the courier looks only for silences that have expired.
_COURIER_IDLE_SECONDS, _COURIER_BUSY_SECONDS = 15.0, 1.0
# A push of several branches sends a webhook for each, and one poll serves them all.
_WEBHOOK_DELAY = timedelta(seconds=1)
# Once running, short waits for a locked file are repeated, so that a stop is never far off.
_RUNNING_PATIENCE_SECONDS = 3.0


class Daemon:
    """``run`` it on one thread. Any other may ``stop`` it."""

    def __init__(self, config: Config, database: Database, *, once: bool = False) -> None:
        self.config, self.database = config, database
        self._once = once
        self._stop, self._mail = threading.Event(), threading.Event()
        self._watches = [Watch.load(entry) for entry in config.entries]
        self._destinations = Destinations.from_environment(config.channel)
        self._courier = Courier(database, self._destinations)
        self._alarm = StoreAlarm(
            self._destinations,
            str(database.path),
            [watch.route.channel for watch in self._watches],
            min(entry.unreadable_after for entry in config.entries),
        )
        self._measurer = _measurer(config, once)
        self.runner = JobRunner(
            database, self._measurer, self._stop, eager=once, on_mail=self._mail.set
        )
        self._dispatcher = Dispatcher(
            database, self._watches, self.runner, lambda: self._measurer.slots, self._stop
        )
        self.pollers = [self._poller(watch) for watch in self._watches]
        self._scheduler = BackgroundScheduler(
            timezone=UTC,
            # A thread for every job, so that a source that hangs holds up no other.
            executors={"default": ThreadPoolExecutor(len(self.pollers) + 3)},
            # By default, a tick that is a second late is dropped.
            job_defaults={"misfire_grace_time": None},
        )
        self._poll_again: set[str] = set()
        self._faults: dict[str, str] = {}

    def run(self, *, retry: bool = False) -> None:
        """Until stopped or, with ``once``, until what is there has been screened."""
        with ExitStack() as cleanup:
            cleanup.callback(self._measurer.close)
            cleanup.enter_context(sole_daemon(self.database.path))
            self._resume(retry)
            if not self._once:
                self.database.patience = _RUNNING_PATIENCE_SECONDS
                self._serve(cleanup)
                self._schedule()
                # Waiting here would deadlock with a job that is changing the schedule.
                cleanup.callback(self._scheduler.shutdown, wait=False)
            cleanup.callback(self._wind_down)
            if self._once:
                self._run_once()
            else:
                courier = threading.Thread(target=self._deliver, name="courier", daemon=True)
                courier.start()
                if isinstance(self._measurer, IsolatedMeasurer):
                    self._measurer.warm_up()
                self._dispatcher.run()
                self._measurer.close()
                courier.join()

    def stop(self) -> None:
        self._stop.set()
        self._mail.set()
        self._dispatcher.wake()

    def faults(self) -> list[str]:
        """What is wrong with the daemon itself. Outages elsewhere are left out."""
        hung = [f"Listing {p.watch.entry.name} hangs." for p in self.pollers if upkeep.is_hung(p)]
        return sorted({*hung, *self._faults.values()})

    def poll_early(self, repo: str) -> bool:
        """Returns whether any entry covers the repo."""
        entries = {
            watch.key: watch.entry
            for watch in self._watches
            if repo.lower() == (watch.entry.repo or "").lower()
            or repo.partition("/")[0].lower() == (watch.entry.org or "/").lower()
        }
        for key in entries.keys() - self._poll_again:
            self._poll_again.add(key)
            self._scheduler.modify_job(key, next_run_time=utc_now() + _WEBHOOK_DELAY)
        return bool(entries)

    def _poller(self, watch: Watch) -> Poller:
        if watch.entry.dir:
            return FolderPoller(watch, self.database, self._stop, self._dispatcher.wake)
        from screener.daemon.hub_polling import HubPoller  # The Hub's client is slow to import.

        return HubPoller(watch, self.database, self._stop, self._dispatcher.wake)

    def _resume(self, retry: bool) -> None:
        with self.database.transaction() as connection:
            watched.deactivate_all(connection)
            for watch in self._watches:
                watched.activate(connection, watch.key, watch.entry.name, watch.settings)
                set_route(connection, watch.route)
            queue.recover(connection)
            if retry:
                queue.retry_failed(connection)
        names = ", ".join(watch.entry.name for watch in self._watches)
        log.info("Watching %s. Alerts go to: %s.", names, ", ".join(self._destinations.names))

    def _serve(self, cleanup: ExitStack) -> None:
        if self.config.listen:
            from screener.daemon.http import serve

            cleanup.enter_context(serve(self, *self.config.listen))

    def _schedule(self) -> None:
        for poller in self.pollers:
            self._every(poller.watch.entry.interval, poller.watch.key, partial(self._poll, poller))
        quickest = min(watch.entry.interval for watch in self._watches)
        review_every = max(min(quickest, _REVIEW_EVERY), timedelta(seconds=1))
        # Not at once: what looks stalled or unreadable after a restart is for a poll to say.
        self._every(review_every, "\0review", self._review, at_once=False)
        self._every(review_every, "\0alarm", self._alarm.tell, at_once=False)
        self._every(_PRUNE_EVERY, _PRUNE, self._prune)
        self._scheduler.start()

    def _every(
        self, interval: timedelta, name: str, task: Callable[[], None], *, at_once: bool = True
    ) -> None:
        self._scheduler.add_job(
            self._guarded,
            "interval",
            args=[name, task],
            id=name,
            seconds=interval.total_seconds(),
            next_run_time=utc_now() + (timedelta() if at_once else interval),
        )

    def _guarded(self, name: str, task: Callable[[], object]) -> None:
        """A failure is logged when it starts, and shows in the health check while it lasts."""
        try:
            task()
        except Exception as error:
            is_store = isinstance(error, StoreError)
            fault = str(error if is_store else ScreenerError(f"Unexpected {error!r}."))
            if fault not in list(self._faults.values()):
                log.error("%s", fault, exc_info=not is_store)
            self._faults[name] = fault
            self._alarm.note(name, fault if is_store else None)
            if name == _PRUNE:  # Or a moment's trouble would show for an hour.
                self._scheduler.modify_job(name, next_run_time=utc_now() + _REVIEW_EVERY)
        else:
            self._clear_fault(name)

    def _clear_fault(self, name: str) -> None:
        self._faults.pop(name, None)
        self._alarm.note(name, None)

    def _poll(self, poller: Poller) -> None:
        """The scheduler skips a tick that finds a poll running, so a webhook's is made up here."""
        key = poller.watch.key
        while True:
            self._poll_again.discard(key)
            poller.poll()
            if poller.queued_digest:
                self._mail.set()
            if key not in self._poll_again or self._stop.wait(_WEBHOOK_DELAY.total_seconds()):
                return

    def _review(self) -> None:
        if upkeep.review(self.database, self.pollers):
            self._mail.set()

    def _prune(self) -> None:
        upkeep.prune(self.database, self.config.retention)

    def _deliver(self) -> None:
        def send_all() -> None:
            while self._courier.deliver_due(self._stop):
                self._clear_fault("\0courier")
                if self._stop.wait(_COURIER_BUSY_SECONDS):
                    return

        while not self._stop.is_set():
            self._mail.clear()
            self._guarded("\0courier", send_all)
            failing = "\0courier" in self._faults
            self._mail.wait(_COURIER_BUSY_SECONDS if failing else _COURIER_IDLE_SECONDS)

    def _run_once(self) -> None:
        for poller in self.pollers:
            poller.poll()
        self._dispatcher.run(one_pass=True)
        if self._stop.is_set():
            return
        self._review()
        self._prune()
        with self.database.transaction() as connection:
            for watch in self._watches:
                end_first_scan(connection, watch.route)
            left = sum(status.waiting for status in watched.statuses(connection))
        unsent = self._courier.deliver_due(self._stop)
        if left or unsent:
            log.warning("Left for the next run: %d to screen again, %d to send.", left, unsent)
        errors = [p.error for p in self.pollers if isinstance(p.error, UnreadableError)]
        if len(errors) == len(self.pollers):
            raise errors[0]

    def _wind_down(self) -> None:
        self.stop()
        self._measurer.close()
        self._dispatcher.join()


def _measurer(config: Config, once: bool) -> ClusterMeasurer | IsolatedMeasurer:
    resources = config.resources.to_resources()
    if config.scheduler:
        return ClusterMeasurer(config.scheduler, resources)
    warm = not once and any(entry.depth is Depth.PROBE for entry in config.entries)
    return IsolatedMeasurer(resources, config.resources.nice, config.log_format, warm=warm)
