"""What delivery needs of a receiver."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from screener.core.errors import TransientError
from screener.db.outbox import Delivery, Event, Receipt


class DeliveryError(TransientError):
    """Even a misconfigured receiver is transient: its messages wait for someone to fix it."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass(frozen=True)
class Setup:
    """Credentials are not here. Each receiver reads its own from the environment."""

    channel: str | None = None
    """For watch entries that name none."""
    deadline: float = 10.0
    """Seconds for the whole of a request."""
    trackers: frozenset[str] = frozenset()
    """Those that any watch entry names."""


class Receiver(Protocol):
    name: ClassVar[str]
    """In the store and on the command line."""
    for_people: ClassVar[bool] = False
    """While no such receiver is set up, the console stands in."""
    interval: ClassVar[float] = 0.0
    """Seconds between two messages to one channel."""
    is_set_up: bool

    def __init__(self, setup: Setup) -> None: ...

    def send(self, event: Event, delivery: Delivery) -> Receipt:
        """Raises DeliveryError, also if it is not set up."""

    def channel_for(self, asked: str | None) -> str | None:
        """Where a watch entry's messages go, if it has channels. Each waits and fails alone."""
        return None

    def send_chart(self, event: Event, thread: Receipt) -> None:
        """Called once no message waits, if the event has trends and its receipt names a thread."""
        return
