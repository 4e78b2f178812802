"""Says that the database is failing, which the outbox cannot do since it lives there."""

import logging
from collections.abc import Iterable
from datetime import datetime, timedelta

from screener.alerts import sending
from screener.alerts.failures import DeliveryError
from screener.alerts.routing import Destinations
from screener.core.clock import utc_now
from screener.core.verdicts import Severity
from screener.db.incidents import Report
from screener.db.outbox import Delivery, Event, Snapshot
from screener.judge.judgement import Finding

log = logging.getLogger(__name__)

_UNSTORED = 0  # Stored incidents are numbered from 1.


class StoreAlarm:
    """Any thread may ``note``. Call ``tell`` from one at a time."""

    def __init__(
        self,
        destinations: Destinations,
        subject: str,
        channels: Iterable[str | None],
        patience: timedelta,
    ) -> None:
        self._destinations = destinations
        self._subject = subject
        self._patience = patience
        self._failures: dict[str, tuple[datetime, str]] = {}
        self._report: Report | None = None
        """Set while people have been told, or are about to be, that it is failing."""
        self._unsent: dict[tuple[str, str | None], list[Event]] = {
            address: [] for address in destinations.addresses(channels)
        }

    def note(self, task: str, failure: str | None) -> None:
        """How this task's last use of the database went."""
        if failure is None:
            self._failures.pop(task, None)
        else:
            self._failures.setdefault(task, (utc_now(), failure))

    def tell(self) -> None:
        """Send the news, and whatever an earlier call could not."""
        oldest = min(dict(self._failures).values(), default=None)
        if oldest and not self._report and utc_now() - oldest[0] >= self._patience:
            problem = f"Nothing is being screened or alerted on. {oldest[1]}"
            self._report = Report((Finding("database", Severity.WARNING, problem),))
            self._queue(self._report, is_open=True)
        elif self._report and not oldest:
            self._queue(self._report, is_open=False)
            self._report = None
        for (destination, channel), events in self._unsent.items():
            try:
                while events:
                    delivery = Delivery(events[0].id, destination, channel)
                    sending.send(self._destinations, events[0], delivery)
                    del events[0]
            except DeliveryError as error:
                log.warning("An alert is waiting: %s", error)

    def _queue(self, report: Report, *, is_open: bool) -> None:
        incident = Snapshot(
            _UNSTORED, "operational", self._subject, Severity.WARNING, is_open, report
        )
        event = Event("opened" if is_open else "resolved", self._subject, (incident,))
        for events in self._unsent.values():
            events.append(event)
