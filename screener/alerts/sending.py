"""Hands one event to one destination."""

from collections.abc import Iterable

from screener.alerts.failures import DeliveryError, unreachable
from screener.alerts.receivers import slack, webhook
from screener.alerts.routing import Destinations
from screener.alerts.wording import compose
from screener.db.outbox import Delivery, Event, Receipt


def send(destinations: Destinations, event: Event, delivery: Delivery) -> Receipt:
    """Raises DeliveryError and nothing else, so that one odd reply cannot stop all alerts."""
    try:
        if delivery.destination == "slack":
            return slack.send(destinations, event, delivery)
        if delivery.destination == "webhook":
            webhook.send(destinations.webhook, event)
        else:
            # Not on stderr, where it would break a stream of JSON logs.
            print("\n  ".join(compose(event).lines), flush=True)
    except DeliveryError:
        raise
    except Exception as error:
        raise unreachable(delivery.destination, error) from None
    return Receipt()


def send_tests(destinations: Destinations, channels: Iterable[str | None]) -> dict[str, str | None]:
    """Try each destination and channel once, past the outbox. Name → error, or None if it works."""
    event = Event("test", "screener")
    outcomes: dict[str, str | None] = {}
    for destination, channel in destinations.addresses(channels):
        name = f"{destination} {channel}" if channel else destination
        try:
            send(destinations, event, Delivery(event.id, destination, channel))
            outcomes[name] = None
        except DeliveryError as error:
            outcomes[name] = str(error)
    return outcomes
