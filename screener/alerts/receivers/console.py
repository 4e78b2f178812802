"""Prints events on standard output. On stderr they would break a stream of JSON logs."""

from screener.alerts.receivers.receiver import DeliveryError, Receiver, Setup
from screener.alerts.wording import compose
from screener.db.outbox import Delivery, Event, Receipt


class Console(Receiver):
    name = "console"

    def __init__(self, setup: Setup) -> None:
        self.is_set_up = True

    def send(self, event: Event, delivery: Delivery) -> Receipt:
        try:
            print("\n  ".join(compose(event).lines), flush=True)
        except (OSError, ValueError) as error:
            raise DeliveryError(f"Cannot print alerts ({error}). Check standard output.") from None
        return Receipt()
