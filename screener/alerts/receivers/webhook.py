"""Posts events as JSON, for programs that stop a job or page someone."""

import json
from base64 import b64encode
from dataclasses import asdict
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from screener.alerts.failures import TIMEOUT_SECONDS, DeliveryError, retry_after, unreachable
from screener.alerts.wording import compose
from screener.db.outbox import Event, Snapshot


class _NoRedirects(HTTPRedirectHandler):
    """urllib would follow one with a GET, dropping the event and reporting success."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def incident_json(incident: Snapshot) -> dict[str, Any]:
    """As the webhook and ``screener alerts --format json`` give it."""
    report = asdict(incident.report)
    return {
        "id": incident.id,
        "kind": incident.kind,
        "state": "open" if incident.is_open else "resolved",
        "severity": incident.severity.value,
        "run": incident.subject if incident.kind == "run" else None,
        "findings": report.pop("findings"),
        **report,
    }


def event_json(event: Event) -> dict[str, Any]:
    return {
        "id": event.id,
        "type": event.type,
        "created_at": event.created_at.isoformat(timespec="seconds"),
        "source": event.source,
        "text": "\n".join(compose(event).lines),
        "incidents": [incident_json(incident) for incident in event.incidents],
    }


def send(url: str | None, event: Event) -> None:
    if url is None:
        raise DeliveryError(
            "SCREENER_WEBHOOK_URL is no longer set. Set it, "
            "or run `screener alerts --discard webhook`."
        )
    try:
        build_opener(_NoRedirects).open(_request(url, event), timeout=TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        passing = error.code in (408, 429) or error.code >= 500
        fix = "If that lasts, check the receiver." if passing else "Check SCREENER_WEBHOOK_URL."
        raise DeliveryError(
            f"The webhook answered HTTP {error.code}. {fix}", retry_after(dict(error.headers))
        ) from None
    except (OSError, HTTPException) as error:
        raise unreachable("the webhook", error) from None


def _request(url: str, event: Event) -> Request:
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "screener",
        "Idempotency-Key": event.id,
    }
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
    body = json.dumps(event_json(event)).encode()
    return Request(parts._replace(netloc=host).geturl(), body, headers)
