"""Every receiver. A new one is a file beside this, and a row here."""

from collections.abc import Iterable, Iterator

from screener.alerts.receivers.console import Console
from screener.alerts.receivers.receiver import Receiver, Setup
from screener.alerts.receivers.slack import Slack
from screener.alerts.receivers.webhook import Webhook

RECEIVERS: tuple[type[Receiver], ...] = (
    Slack,
    Console,
    Webhook,
)


class Receivers:
    def __init__(self, setup: Setup) -> None:
        self.all = [kind(setup) for kind in RECEIVERS]
        """Messages may still wait for one that is no longer set up."""
        heard = any(each.is_set_up and each.for_people for each in self.all)
        self.active = [r for r in self.all if r.is_set_up and not (heard and type(r) is Console)]
        """Those that a new event is addressed to."""
        self.names = [receiver.name for receiver in self.active]

    def addresses(self, channels: Iterable[str | None]) -> Iterator[tuple[Receiver, str | None]]:
        """Each receiver and channel that these watch entries' channels lead to, once."""
        asked = list(channels)
        for receiver in self.active:
            for channel in dict.fromkeys(map(receiver.channel_for, asked)):
                yield receiver, channel
