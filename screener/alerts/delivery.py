"""Empties the outbox: at least once to each destination, and in order within an incident."""

import logging
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from screener.alerts import announcements, chart, sending
from screener.alerts.failures import DeliveryError
from screener.alerts.receivers import slack
from screener.alerts.routing import Destinations
from screener.db import outbox
from screener.db.database import Database
from screener.db.outbox import Delivery, Event, Receipt

log = logging.getLogger(__name__)
T = TypeVar("T")

SLACK_INTERVAL = 1.0  # Slack's limit for one channel.
# One request a minute troubles nobody, and alerts resume within a minute of an outage's end.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 60.0
# A short Retry-After is waited out, so that `watch --once` does not leave the message behind.
_LONGEST_WAIT, _MOST_WAITS = 30.0, 3
# After this many failures a message goes behind the others, in case the fault is its own.
_TRIES_PER_TURN = 3
# A request in flight at shutdown gets this long, since abandoning it may mean sending it twice.
_GRACE_SECONDS = 2.0


@dataclass
class _Lane:
    """A Slack channel or a webhook. Kept in memory, so a new process tries everything at once."""

    ready_at: float = 0.0
    failures: int = 0
    backing_off: bool = False
    error: str | None = None

    def succeeded(self, pause: float) -> None:
        self.failures, self.backing_off, self.error = 0, False, None
        self.ready_at = time.monotonic() + pause

    def failed(self, error: DeliveryError) -> None:
        if str(error) != self.error:
            log.warning("An alert is waiting: %s", error)
        self.error = str(error)
        self.failures += 1
        asked = error.retry_after
        self.backing_off = asked is None or asked > _LONGEST_WAIT or self.failures > _MOST_WAITS
        backoff = min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2 ** min(self.failures - 1, 16))
        self.ready_at = time.monotonic() + max(asked or 0, backoff)


class _InterruptedError(Exception):
    pass


class Courier:
    """Call ``deliver_due`` from one thread at a time."""

    def __init__(self, database: Database, destinations: Destinations) -> None:
        self._database = database
        self._destinations = destinations
        self._lanes: defaultdict[tuple[str, str | None], _Lane] = defaultdict(_Lane)
        self._unrecorded: tuple[Delivery, Receipt] | None = None
        self._charts: list[tuple[Event, Receipt, _Lane]] = []

    def deliver_due(self, stop: threading.Event) -> int:
        """Send what can be sent now, and return how many deliveries still wait."""
        self._record_sent()
        failed: set[int] = set()
        try:
            while not stop.is_set():
                if next_up := self._choose(failed):
                    self._deliver(*next_up, failed, stop)
                elif self._charts:
                    self._upload_chart(*self._charts.pop(0), stop)
                else:
                    break
        except _InterruptedError:
            log.info("Stopped during a delivery. What is unconfirmed stays in the outbox.")
        with self._database.reading() as connection:
            return sum(entry.waiting for entry in outbox.backlog(connection))

    def _choose(self, failed: set[int]) -> tuple[Delivery, Event] | None:
        """An idle daemon comes here every few seconds, so look before opening to write."""
        with self._database.reading() as connection:
            backlog = outbox.backlog(connection)
            unaddressed = any(entry.destination is None for entry in backlog)
            has_news = unaddressed or bool(announcements.overdue(connection))
        if not (has_news or backlog):
            return None
        with self._database.transaction() if has_news else self._database.reading() as connection:
            if has_news:
                announcements.publish_overdue(connection)
                outbox.dispatch(connection, self._destinations.names)
            now = time.monotonic()
            ready = [
                (max(now, lane.ready_at), delivery.failures // _TRIES_PER_TURN, index, delivery)
                for index, delivery in enumerate(outbox.next_in_line(connection))
                if id(lane := self._lane(delivery)) not in failed
                and not (lane.backing_off and lane.ready_at > now)
            ]
            if not ready:
                return None
            delivery = min(ready)[-1]
            return delivery, outbox.load(connection, delivery.event_id)

    def _lane(self, delivery: Delivery) -> _Lane:
        is_slack = delivery.destination == "slack"
        channel = self._destinations.bot_channel(delivery.channel) if is_slack else None
        return self._lanes[delivery.destination, channel and channel.removeprefix("#")]

    def _deliver(
        self, delivery: Delivery, event: Event, failed: set[int], stop: threading.Event
    ) -> None:
        lane = self._lane(delivery)
        if (pause := lane.ready_at - time.monotonic()) > 0:
            # Not all of it at once: meanwhile another lane may get something to send.
            stop.wait(min(pause, 1.0))
            return
        try:
            receipt = _unless_stopped(
                lambda: sending.send(self._destinations, event, delivery), stop
            )
        except DeliveryError as error:
            lane.failed(error)
            if lane.backing_off:
                failed.add(id(lane))
            with self._database.transaction() as connection:
                outbox.mark_failed(connection, delivery, str(error))
            return
        lane.succeeded(SLACK_INTERVAL if delivery.destination == "slack" else 0)
        log.info("Sent %s for %s to %s.", event.type, event.source, delivery.destination)
        if event.trends and receipt.ts:
            in_thread = delivery.parent.ts and delivery.parent.channel == receipt.channel
            self._charts.append((event, delivery.parent if in_thread else receipt, lane))
        self._unrecorded = (delivery, receipt)
        self._record_sent()

    def _record_sent(self) -> None:
        """On a full disk this fails until there is room, and meanwhile nothing is sent again."""
        if self._unrecorded:
            with self._database.transaction() as connection:
                outbox.mark_sent(connection, *self._unrecorded)
            self._unrecorded = None

    def _upload_chart(
        self, event: Event, thread: Receipt, lane: _Lane, stop: threading.Event
    ) -> None:
        """A chart gets one try, after every message: it must never hold an alert back."""
        title = ", ".join(trend.metric for trend in event.trends)
        try:
            png = _unless_stopped(lambda: chart.render(event.trends), stop)
            if lane.error or stop.wait(max(0, lane.ready_at - time.monotonic())):
                return
            _unless_stopped(
                lambda: slack.upload_chart(self._destinations, png, title, thread), stop
            )
        except (DeliveryError, OSError, subprocess.SubprocessError) as error:
            log.warning("An alert went without its chart: %s", error)
        else:
            lane.succeeded(SLACK_INTERVAL)


def _unless_stopped(work: Callable[[], T], stop: threading.Event) -> T:
    """A blocked socket cannot be woken, so wait for it in a thread that exit does not wait for."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="delivery", daemon=True)
    thread.start()
    while thread.is_alive() and not stop.is_set():
        thread.join(0.1)
    thread.join(_GRACE_SECONDS)
    if not outcome.done():
        raise _InterruptedError
    return outcome.result()
