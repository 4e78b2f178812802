"""Puts the parts together: sources that are polled, a queue that is drained, alerts that go out."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from screener.alerts.alarm import Alarm
from screener.alerts.delivery import Courier, address, deliver_once
from screener.alerts.incidents import Route, end_first_scan, set_condition, set_route
from screener.alerts.receivers.receiver import Setup, variable
from screener.alerts.receivers.table import Receivers
from screener.alerts.tracking import queue_results
from screener.core.errors import CredentialsError, StoreError, UnreadableError, UsageError
from screener.core.retries import Retries
from screener.daemon import background, digest, endings, lanes, logs, unwatched, upkeep
from screener.daemon.config import Config
from screener.daemon.dispatch import LONGEST_SLEEP, Dispatcher
from screener.daemon.isolation import IsolatedMeasurer
from screener.daemon.jobs import JobRunner
from screener.daemon.keeping import keeping
from screener.daemon.lanes import AnyMeasurer, Lanes
from screener.daemon.lock import sole_daemon
from screener.daemon.polling import BucketPoller, FolderPoller, Poller
from screener.daemon.reloading import LOOK_EVERY, Reloader
from screener.daemon.watchdog import Task, Watchdog
from screener.daemon.watches import Watch
from screener.db.alerts import outbox, tracked
from screener.db.database import Connection, Database
from screener.db.file import backups
from screener.db.runs import facts
from screener.db.work import bookmarks, queue, watched
from screener.measure.cluster import ClusterMeasurer
from screener.measure.probe.reference import passages_by_id

if TYPE_CHECKING:
    from screener.daemon.scheduling import Scheduler

log = logging.getLogger(__name__)

_MAIL, _TRACKING, _UPKEEP = "Queueing alerts", "Queueing results", "Upkeep"
_RELOADING, _BULLETINS = "Reloading the config", "Announcing endings and digests"
# All times are in seconds.
_MAIL_EVERY, _REVIEW_EVERY, _BACKUP_CHECK_EVERY, _HOUR = 15.0, 30.0, 60.0, 3600.0
# Long enough for a backup or a notebook to let go of the store.
_TOLERANCE = 120.0
# A push of several branches sends a webhook for each, and one poll serves them all.
_WEBHOOK_DELAY = 1.0
# Once running, short waits for a locked file are repeated, so that a stop is never far off.
_RUNNING_PATIENCE = 3.0
# What is in flight at a stop gets this long, since abandoning an alert may mean sending it twice.
_GRACE = 2.0
# A poll that is told to stop does so after its present request.
_POLL_GRACE = 30.0


class Daemon:
    """One thread calls ``run``, and any other may call ``stop``. It uses the database's clock."""

    def __init__(
        self,
        config: Config | Reloader,
        database: Database,
        *,
        once: bool = False,
        retries: Retries = Retries(),
    ) -> None:
        self._reloader = config if isinstance(config, Reloader) else Reloader(lambda: config)
        self.config, self._watches = self._reloader.config, self._reloader.watches
        self.database, self._clock = database, database.clock
        self._once, self._retries = once, retries
        self._stop, self._news = threading.Event(), threading.Event()
        self._receivers = Receivers(_setup(self.config, self._watches))
        self.watchdog = Watchdog(self._clock, 0 if once else _tolerance(self._watches))
        self._wake: Callable[..., None] = lambda *_: None
        """Wakes a routine by name, once the scheduler runs."""
        self._threads: list[Future[None]] = []
        self._stops: dict[object, threading.Event] = {}
        """Of the parts that a reload may end: pollers by key, alarms by receiver and channel."""
        self._couriers: list[Courier] = []
        self._served_at: str | None = None
        self._screened: Counter[str] = Counter()
        self._lanes = Lanes(
            make_measurer,
            self._runner,
            lambda lane: Dispatcher(
                lane, database, self.watchdog, retries, self._on_news, one_pass=once
            ),
            warm=not once,
        )
        self._lanes.switch(self._lanes.prepare(self.config, self._watches))
        self.pollers = {watch.key: self._poller(watch) for watch in self._watches}

    @property
    def screened(self) -> Counter[str]:
        """The number of results stored since the start, by verdict."""
        return self._screened.copy()

    def run(self, *, retry: bool = False) -> None:
        """Run until stopped or, with ``once``, until what is there has been screened."""
        with ExitStack() as cleanup:
            cleanup.callback(self._lanes.close)
            cleanup.enter_context(sole_daemon(self.database.path))
            self.resume(retry=retry)
            cleanup.enter_context(keeping(self.database, self.resume))
            self.database.on_failure = self._on_store_failure
            cleanup.callback(self._wind_down)
            if self._once:
                self._supervise_one_pass()
                return
            if self.config.listen:
                from screener.daemon.http import Server

                parts = (self.database, self.watchdog, lambda: self.screened, self.poll_early)
                server = Server(self.config.listen, *parts)
                self._served_at = cleanup.enter_context(server.serving())
                with self.database.transaction() as connection:
                    outbox.set_page_url(connection, self.config.page_url or self._served_at)
            self.database.patience = _RUNNING_PATIENCE
            self._run_routines()

    def stop(self) -> None:
        for event in (self._stop, self._news, *self._stops.copy().values()):
            event.set()

    def reload(self) -> None:
        """Load the config again now, whether or not its files have changed."""
        self._reloader.request()
        self._wake(_RELOADING)

    def poll_early(self, repo: str) -> bool:
        """Poll the entries that cover this repo. Returns whether there are any."""
        polls = [
            poller.task.name
            for poller in self.pollers.values()
            if repo.lower() == (poller.watch.entry.repo or "").lower()
            or repo.partition("/")[0].lower() == (poller.watch.entry.org or "/").lower()
        ]
        for name in polls:
            self._wake(name, _WEBHOOK_DELAY)
        return bool(polls)

    def _runner(self, measurer: AnyMeasurer) -> JobRunner:
        runner = JobRunner(
            self.database,
            measurer,
            self._stop,
            eager=self._once,
            on_mail=lambda: self._wake(_MAIL),
            retries=self._retries,
        )
        runner.screened = self._screened
        return runner

    def _poller(self, watch: Watch) -> Poller:
        stop = self._stops[watch.key] = threading.Event()
        given = (watch, self.database, self.watchdog, stop, self._on_news)
        if watch.entry.dir:
            return (FolderPoller if watch.entry.folder else BucketPoller)(*given)
        from screener.daemon.hub_polling import HubPoller  # The Hub's client is slow to import.

        return HubPoller(*given)

    def resume(self, *, retry: bool = False) -> None:
        """Record the config's entries in the store, and recover what an earlier daemon left."""
        with self.database.transaction() as connection:
            self._record(connection, self.config, self._watches)
            queue.recover(connection)
            tracked.recall_waiting(connection)
            if retry:
                queue.retry_failed(connection)
        self._say_what_is_watched()

    def _record(self, connection: Connection, config: Config, watches: Sequence[Watch]) -> None:
        watched.deactivate_all(connection)
        for watch in watches:
            watched.activate(connection, watch.key, watch.entry.name, watch.settings)
            set_route(connection, watch.route)
            facts.save_passages(connection, passages_by_id(watch.plan.recipe.reference))
        watched.set_config(connection, self._reloader.entries_from)
        outbox.set_page_url(connection, config.page_url or self._served_at)
        set_condition(connection, "config", None, Route("the config", _own_channel(config)))
        marks = endings.bookmarks_for(watches)
        if config.digest:
            marks.append(digest.NAME)
            set_route(connection, Route(digest.NAME, config.digest.channel or _own_channel(config)))
        bookmarks.keep_only(connection, marks)

    def _say_what_is_watched(self) -> None:
        names = ", ".join(watch.entry.name for watch in self._watches)
        log.info("Watching %s. Alerts go to: %s.", names, ", ".join(self._receivers.names))

    def _run_routines(self) -> None:
        """The routines read the daemon's parts at each run, so a reload can replace those."""
        from screener.daemon.scheduling import Scheduler  # A single pass needs no APScheduler.

        scheduler, task = Scheduler(self._clock, self._retries), partial(Task, self.watchdog)
        for name in lanes.NAMES:
            scheduler.add(task(name), partial(self._lanes.step, name), LONGEST_SLEEP)
        for receiver in self._receivers.all:
            name = f"Delivery to {receiver.name}"
            self._couriers.append(courier := Courier(self.database, receiver, self._retries))
            scheduler.add(task(name), partial(_deliver, courier, task(name)), _HOUR, at_once=False)
        scheduler.add(task(_MAIL), self._address_mail, _MAIL_EVERY)
        scheduler.add(task(_TRACKING), self.queue_results, _MAIL_EVERY)
        scheduler.add(task(_UPKEEP), self._review, _REVIEW_EVERY, at_once=False)
        scheduler.add(task(_BULLETINS), self._announce, _REVIEW_EVERY, at_once=False)
        scheduler.add(task("Pruning"), self._prune, _HOUR)
        back_up = partial(backups.keep_fresh, self.database)
        scheduler.add(task("Backing up"), back_up, _BACKUP_CHECK_EVERY, at_once=False)
        look = partial(self._look_for_changes, scheduler)
        scheduler.add(task(_RELOADING), look, LOOK_EVERY, at_once=False)
        self._wake = scheduler.wake
        self._start_parts(scheduler, list(self.pollers.values()))
        self._threads += scheduler.run(self._stop)

    def _start_parts(self, scheduler: "Scheduler", pollers: Sequence[Poller]) -> None:
        """Start these pollers, and the alarms and measurers that the config now calls for."""
        for poller in pollers:
            every = poller.watch.entry.interval.total_seconds()
            scheduler.add(poller.task, partial(self._poll, poller), every, poller.watch.cron)
        # A poll must come first, or sources would look stalled or unreadable.
        for name in (_UPKEEP, _BULLETINS):
            scheduler.wake(name, self._review_every)
        addresses = self._receivers.addresses(watch.route.channel for watch in self._watches)
        wanted = {(receiver.name, channel): receiver for receiver, channel in addresses}
        for key in self._stops.keys() - wanted.keys() - self.pollers.keys():
            self._stops.pop(key).set()
        for key, receiver in wanted.items():
            if key not in self._stops:
                stop = self._stops[key] = threading.Event()
                alarm = Alarm(self.watchdog.alarms, receiver, key[1], self.database)
                self._threads.append(background.start(partial(alarm.run, stop), "alarm"))
        background.start(self._lanes.warm_up, "warm-up")

    def _look_for_changes(self, scheduler: "Scheduler") -> None:
        self._reloader.look(self._clock.monotonic(), partial(self._take, scheduler), self._refuse)
        self._lanes.close_unused()

    def _take(self, scheduler: "Scheduler", config: Config, loaded: list[Watch]) -> None:
        """Put a changed config in force. Whatever could refuse it comes before the first change."""
        setup, receivers = _setup(config, loaded), self._receivers
        if setup != _setup(self.config, self._watches):
            receivers = Receivers(setup)
        known = {watch.key: watch for watch in self._watches}
        watches = [known.get(watch.key, watch) for watch in loaded]
        new_lanes = self._lanes.prepare(config, watches)
        self._end_changed_pollers(scheduler, loaded)
        with self.database.transaction() as connection:
            self._record(connection, config, loaded)
            if [w.trackers for w in loaded] != [w.trackers for w in self._watches]:
                tracked.recall_waiting(connection)
            # All judging is done in transactions, so none of it mixes the two policies.
            for watch, new in zip(watches, loaded, strict=True):
                watch.become(new)
        if config.log_format != self.config.log_format:
            logs.configure(config.log_format)
        self.config, self._watches, self._receivers = config, watches, receivers
        self.watchdog.tolerance = _tolerance(watches)
        for courier, receiver in zip(self._couriers, receivers.all, strict=True):
            courier.receiver = receiver
        self._lanes.switch(new_lanes)
        added = {w.key: self._poller(w) for w in watches if w.key not in self.pollers}
        self.pollers = self.pollers | added
        self._start_parts(scheduler, list(added.values()))
        log.info("The config was loaded again.")
        self._say_what_is_watched()
        self._on_news()
        self._wake(_MAIL)

    def _end_changed_pollers(self, scheduler: "Scheduler", loaded: Sequence[Watch]) -> None:
        """The others keep their schedules. A poll under old settings must not be stored late."""
        same = [(watch.entry, watch.settings) for watch in loaded]
        kept = {k: p for k, p in self.pollers.items() if (p.watch.entry, p.watch.settings) in same}
        ended, self.pollers = [p for key, p in self.pollers.items() if key not in kept], kept
        for poller in ended:
            self._stops.pop(poller.watch.key).set()
        polls = [scheduler.remove(poller.task.name) for poller in ended]
        wait(filter(None, polls), _POLL_GRACE)

    def _refuse(self, problem: str) -> None:
        with self.database.transaction() as connection:
            route = Route("the config", _own_channel(self.config))
            set_condition(connection, "config", problem, route, reasons=(problem,))
        self._wake(_MAIL)

    def _on_news(self) -> None:
        self._news.set()
        for name in (*self._lanes.dispatchers, _TRACKING):
            self._wake(name)

    def _on_store_failure(self, error: StoreError) -> None:
        for dispatcher in self._lanes.dispatchers.values():
            dispatcher.note_failure(error)

    def _poll(self, poller: Poller) -> float | None:
        """A failure or a partial upload cannot wait for the next tick of a cron schedule."""
        if poller.poll():
            self._wake(_MAIL)
        is_settled = not (poller.error or poller.saw_partial_upload)
        return None if is_settled else poller.watch.entry.interval.total_seconds()

    def _address_mail(self) -> None:
        for backlog in address(self.database, self._receivers):
            self._wake(f"Delivery to {backlog.destination}")

    def queue_results(self) -> None:
        for watch in self._watches:
            entry = watch.entry
            for target in watch.trackers:
                if queue_results(self.database, watch.key, entry.name, target, entry.behind_after):
                    self._wake(f"Delivery to {target.tracker}")

    @property
    def _review_every(self) -> float:
        quickest = min(watch.entry.interval for watch in self._watches).total_seconds()
        return max(min(quickest, _REVIEW_EVERY), 1)

    def _review(self) -> float:
        if upkeep.review(self.database, self._watches) | self._end_unwatched():
            self._wake(_MAIL)
        self._on_news()
        return self._review_every

    def _end_unwatched(self) -> bool:
        """An entry that is yet to be polled may take a run over, so it is waited for."""
        with self.database.transaction() as connection:
            for status in watched.statuses(connection):
                if not (poller := self.pollers.get(status.source)):  # A reload is under way.
                    return False
                failing_for = connection.now - (status.failing_since or connection.now)
                if not (poller.has_polled or failing_for > poller.watch.entry.unreadable_after):
                    return False
            return unwatched.end_incidents(connection, self._reloader.entries_from, once=self._once)

    def _announce(self) -> float:
        config = self.config
        queued = endings.announce_endings(self.database, self._watches, eager=self._once)
        if keys := config.digest:
            queued |= digest.send_if_due(self.database, keys.cron, keys.timezone or config.timezone)
        if queued:
            self._wake(_MAIL)
        return self._review_every

    def _prune(self) -> None:
        upkeep.prune(self.database, self.config.retention)

    def _supervise_one_pass(self) -> None:
        """A single pass sends no alarms, so its first fault ends it."""
        self._threads.append(outcome := background.start(self._one_pass, "pass"))
        while not (faults := self.watchdog.faults()) and not outcome.done():
            wait([outcome], 0.1)
        if faults := faults or self.watchdog.faults():
            raise faults[0].error
        outcome.result()

    def _one_pass(self) -> None:
        for poller in self.pollers.values():
            poller.task.advance()
            poller.poll()
            poller.task.end()
        self._drain_queue()
        if self._stop.is_set():
            return
        self._review()
        self._drain_queue()  # A run that has just ended may need one more look.
        self.queue_results()
        self._prune()
        with self.database.transaction() as connection:
            for watch in self._watches:
                end_first_scan(connection, watch.route)
            left = sum(status.waiting for status in watched.statuses(connection))
        self._announce()
        unsent = deliver_once(self.database, self._receivers, self._stop, self._retries)
        if left or unsent:
            log.warning("Left for the next run: %d to screen again, %d to send.", left, unsent)
        backups.keep_fresh(self.database)
        lasting = (UnreadableError, CredentialsError, UsageError)
        errors = [p.error for p in self.pollers.values() if isinstance(p.error, lasting)]
        if len(errors) == len(self.pollers):
            raise errors[0]

    def _drain_queue(self) -> None:
        task = Task(self.watchdog, "Screening")
        task.advance()
        while not self._stop.is_set():
            self._news.clear()
            pauses = [pause for pause in map(self._lanes.step, lanes.NAMES) if pause is not None]
            if self._stop.is_set() or not pauses:
                break
            task.advance(min(pauses))
            self._clock.wait(self._news, min(pauses))
        task.end()

    def _wind_down(self) -> None:
        self.stop()
        self._lanes.close()
        wait(self._threads, _GRACE)
        for dispatcher in self._lanes.dispatchers.values():
            dispatcher.join(_GRACE)


def _deliver(courier: Courier, refusals: Task) -> float | None:
    pause = courier.step()
    refusals.report(courier.stuck)
    return pause


def _setup(config: Config, watches: Sequence[Watch]) -> Setup:
    trackers = frozenset(each.tracker for watch in watches for each in watch.trackers)
    return Setup(config.channel, trackers=trackers)


def _tolerance(watches: Sequence[Watch]) -> float:
    return min(_TOLERANCE, *(watch.entry.unreadable_after.total_seconds() for watch in watches))


def _own_channel(config: Config) -> str | None:
    """For a message that is about no entry. With no default channel, the first entry's serves."""
    if config.channel or variable("SLACK_CHANNEL"):
        return None
    return next((entry.channel for entry in config.watch if entry.channel), None)


def make_measurer(config: Config, *, warm: bool) -> AnyMeasurer:
    resources = config.resources.to_resources()
    if config.scheduler:
        return ClusterMeasurer(config.scheduler, resources)
    return IsolatedMeasurer(resources, config.resources.nice, config.log_format, warm=warm)
