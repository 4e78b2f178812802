"""Empties the outbox: at least once to each receiver, and in order within an incident."""

import logging
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from screener.alerts import announcements
from screener.alerts.freshness import as_it_stands
from screener.alerts.receivers.receiver import DeliveryError, Receiver
from screener.alerts.receivers.table import Receivers
from screener.core.retries import Retries
from screener.db.alerts import outbox
from screener.db.alerts.outbox import Backlog, Delivery, Event, Receipt
from screener.db.database import Database

log = logging.getLogger(__name__)

# One request a minute troubles nobody, and alerts resume within a minute of an outage's end.
LONGEST_BACKOFF = 60.0
_STUCK_AFTER = 300.0
# A short Retry-After is waited out, so that `watch --once` does not leave the message behind.
_LONGEST_WAIT, _MOST_WAITS = 30.0, 3
# After this many failures a message goes behind the others, in case the fault is its own.
_TRIES_PER_TURN = 3


def address(database: Database, receivers: Receivers) -> list[Backlog]:
    """Queue what has come due, for each receiver. Returns what waits."""
    # An idle daemon comes here every few seconds, so look before opening to write.
    with database.reading() as connection:
        if not (
            outbox.has_new(connection)
            or announcements.overdue(connection)
            or announcements.missed(connection, receivers.names)
        ):
            return outbox.backlog(connection)
    with database.transaction() as connection:
        announcements.publish_missed(connection, receivers.names)
        announcements.publish_overdue(connection)
        outbox.dispatch(connection, receivers.names)
        return outbox.backlog(connection)


def deliver_once(
    database: Database, receivers: Receivers, stop: threading.Event, retries: Retries = Retries()
) -> int:
    """Send what can be sent now, to all receivers at once. Returns how many messages still wait."""

    def drain(receiver: Receiver) -> None:
        courier, pause = Courier(database, receiver, retries), None
        while not database.clock.wait(stop, pause or 0):
            if (pause := courier.step(one_pass=True)) is None:
                return

    awaited = {entry.destination for entry in address(database, receivers)}
    with ThreadPoolExecutor(len(receivers.all), "delivery") as pool:
        list(pool.map(drain, (each for each in receivers.all if each.name in awaited)))
    with database.reading() as connection:
        return sum(entry.waiting for entry in outbox.backlog(connection))


def send(receiver: Receiver, event: Event, delivery: Delivery) -> Receipt:
    """Raises only DeliveryError, so that one odd event cannot stop all the others."""
    try:
        return receiver.send(event, delivery)
    except DeliveryError:
        raise
    except Exception as bug:  # Its text might hold a credential.
        raise DeliveryError(f"Sending failed with {type(bug).__name__}. Please report it.") from bug


@dataclass
class _Channel:
    """A channel's backoff. It is kept in memory, so a new process tries everything at once."""

    ready_at: float = float("-inf")
    failures: int = 0
    failing_since: float = 0.0
    error: DeliveryError | None = None

    @property
    def is_worth_waiting_for(self) -> bool:
        if self.error is None:
            return True
        asked = self.error.retry_after
        return asked is not None and asked <= _LONGEST_WAIT and self.failures <= _MOST_WAITS


class Courier:
    """Serves one receiver, so that a slow one holds up no other."""

    def __init__(self, database: Database, receiver: Receiver, retries: Retries) -> None:
        self.stuck: DeliveryError | None = None
        """The error of a channel that has refused everything for minutes."""
        self._database, self._clock = database, database.clock
        self.receiver, self._retries = receiver, retries
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)
        self._unrecorded: dict[Delivery, Receipt] = {}
        self._charts: list[tuple[Event, Receipt, _Channel]] = []

    def step(self, *, one_pass: bool = False) -> float | None:
        """Send one thing if it is time. Returns the seconds until the next, if any waits."""
        self._record_sent()
        with self._database.reading() as connection:
            waiting = outbox.next_in_line(connection, self.receiver.name)
        now = self._clock.monotonic()
        failing = [channel for channel in map(self._channel, waiting) if channel.error]
        self.stuck = next((c.error for c in failing if now - c.failing_since >= _STUCK_AFTER), None)
        turns = [
            (max(0, channel.ready_at - now), delivery.failures // _TRIES_PER_TURN, index)
            for index, delivery in enumerate(waiting)
            if (channel := self._channel(delivery)).is_worth_waiting_for or not one_pass
        ]
        pause, _, index = min(turns, default=(None, 0, 0))
        if pause == 0:
            self._deliver(waiting[index])
        elif self._charts and len(failing) == len(waiting):
            return self._send_chart(now)
        return pause

    def _channel(self, delivery: Delivery) -> _Channel:
        name = self.receiver.channel_for(delivery.channel) or ""
        return self._channels[name.removeprefix("#")]

    def _deliver(self, delivery: Delivery) -> None:
        channel = self._channel(delivery)
        event, delivery, covered = as_it_stands(self._database, delivery)
        needless = {replace(delivery, event_id=each): Receipt() for each in covered}
        if event is None:
            self._unrecorded = needless
            self._record_sent()
            return
        try:
            receipt = send(self.receiver, event, delivery)
        except DeliveryError as error:
            self._back_off(channel, error)
            with self._database.transaction() as connection:
                outbox.mark_failed(connection, delivery, str(error))
            return
        channel.failures, channel.error = 0, None
        channel.ready_at = self._clock.monotonic() + self.receiver.interval
        log.info(
            "Sent a message about %s to %s (%s).", event.source, delivery.destination, event.type
        )
        if event.trends and receipt.ts:
            in_thread = delivery.parent.ts and delivery.parent.channel == receipt.channel
            self._charts.append((event, delivery.parent if in_thread else receipt, channel))
        self._unrecorded = needless | {delivery: receipt}
        self._record_sent()

    def _back_off(self, channel: _Channel, error: DeliveryError) -> None:
        if str(error) != str(channel.error):
            log.warning("A message is waiting: %s", error)
        now = self._clock.monotonic()
        channel.failing_since = channel.failing_since if channel.error else now
        channel.failures, channel.error = channel.failures + 1, error
        backoff = min(self._retries.pause(channel.failures), LONGEST_BACKOFF)
        channel.ready_at = now + max(backoff, error.retry_after or 0)

    def _record_sent(self) -> None:
        """On a full disk this fails until there is room, and meanwhile nothing is sent again."""
        if self._unrecorded:
            with self._database.transaction() as connection:
                for delivery, receipt in self._unrecorded.items():
                    outbox.mark_sent(connection, delivery, receipt)
            self._unrecorded = {}

    def _send_chart(self, now: float) -> float:
        """A chart gets one try, after every message: it must never hold an alert back."""
        event, thread, channel = self._charts[0]
        if channel.ready_at > now and not channel.error:
            return channel.ready_at - now
        del self._charts[0]
        try:
            if not channel.error:
                self.receiver.send_chart(event, thread)
                channel.ready_at = self._clock.monotonic() + self.receiver.interval
        except DeliveryError as error:
            log.warning("An alert went without its chart: %s", error)
        return 0
