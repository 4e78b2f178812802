"""Posts to Slack, by bot token or by incoming webhook."""

import logging
import re
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from slack_sdk import WebClient, WebhookClient
from slack_sdk.errors import SlackApiError, SlackClientError

from screener.alerts.failures import TIMEOUT_SECONDS, DeliveryError, retry_after, unreachable
from screener.alerts.receivers import slack_layout
from screener.alerts.routing import Destinations
from screener.alerts.wording import compose
from screener.db.outbox import Delivery, Event, Receipt

_BAD_PAYLOAD = {
    "invalid_payload",
    "invalid_blocks",
    "invalid_blocks_format",
    "msg_blocks_too_long",
    "no_text",
}
_FIXES = {
    "channel_not_found": "Check the channel's name, and invite the bot if it is private.",
    "not_in_channel": "Invite the bot to the channel.",
    "channel_is_archived|is_archived": "Unarchive the channel, or choose another.",
    "missing_scope": "Give the app the chat:write and files:write scopes, and reinstall it.",
    "invalid_auth|not_authed|account_inactive|token_.*": "Set SLACK_BOT_TOKEN to a valid token.",
    "no_service.*|no_team|no_active_hooks|invalid_token|team_disabled|HTTP (200|3..|40[134]|410)": (
        "Check that SLACK_WEBHOOK_URL or SLACK_BOT_TOKEN is current."
    ),
    "action_prohibited|restricted_action.*": "Ask a workspace admin to let the app post there.",
}
# The SDK logs URLs and replies. This logger is outside the hierarchy, and drops them.
_NO_LOG = logging.Logger("slack", level=logging.CRITICAL + 1)


class _RefusedError(DeliveryError):
    def __init__(self, status: int, reply: object, headers: Mapping[str, str], where: str) -> None:
        # Anything but an error code, such as a proxy's page, might quote the URL.
        is_code = isinstance(reply, str) and re.fullmatch(r"[a-z_]{1,60}", reply)
        self.code = str(reply) if is_code else f"HTTP {status}"
        fixes = (fix for codes, fix in _FIXES.items() if re.fullmatch(codes, self.code))
        fix = next(fixes, "If that lasts, check Slack's status.")
        super().__init__(f"Slack answered {self.code} for {where}. {fix}", retry_after(headers))


def send(destinations: Destinations, event: Event, delivery: Delivery) -> Receipt:
    message = compose(event)
    try:
        return _post(destinations, slack_layout.rich_payload(event, message), event, delivery)
    except _RefusedError as refusal:
        if refusal.code not in _BAD_PAYLOAD:
            raise
    return _post(destinations, slack_layout.plain_payload(message), event, delivery)


def upload_chart(destinations: Destinations, png: bytes, title: str, thread: Receipt) -> None:
    try:
        _client(destinations).files_upload_v2(
            file=png, filename="trend.png", title=title, channel=thread.channel, thread_ts=thread.ts
        )
    except SlackApiError as error:
        raise _refusal(error, "a chart") from None
    except (OSError, HTTPException, SlackClientError) as error:
        raise unreachable("Slack", error) from None


def _post(
    destinations: Destinations, payload: dict[str, Any], event: Event, delivery: Delivery
) -> Receipt:
    try:
        if channel := destinations.bot_channel(delivery.channel):
            return _post_as_bot(_client(destinations), channel, payload, event, delivery)
        if destinations.slack_webhook:
            return _post_to_webhook(destinations.slack_webhook, payload)
    except (OSError, HTTPException, SlackClientError) as error:
        raise unreachable("Slack", error) from None
    if destinations.slack_token:
        raise DeliveryError(
            "SLACK_BOT_TOKEN needs a channel. Set SLACK_CHANNEL, or name one in the config."
        )
    raise DeliveryError(
        "Slack is no longer set up. Set SLACK_BOT_TOKEN or SLACK_WEBHOOK_URL, "
        "or run `screener alerts --discard slack`."
    )


def _post_as_bot(
    client: WebClient, channel: str, payload: dict[str, Any], event: Event, delivery: Delivery
) -> Receipt:
    parent = delivery.parent
    if parent.ts and parent.channel:
        # A reply alone notifies only the thread's followers, and worse news is for everyone.
        urgent = event.type in ("escalated", "reopened") and event.incidents[0].is_open
        reply = {"thread_ts": parent.ts, "reply_broadcast": urgent}
        try:
            return _chat(client, parent.channel, payload | reply, where=channel)
        except _RefusedError as refusal:
            if not re.search("thread|channel|archived|cannot_reply", refusal.code):
                raise
        # The thread or its channel is gone, so the follow-up must stand alone.
    return _chat(client, channel, payload, where=channel)


def _chat(client: WebClient, channel: str, payload: dict[str, Any], where: str) -> Receipt:
    try:
        reply = client.chat_postMessage(channel=channel, **payload)
    except SlackApiError as error:
        raise _refusal(error, where) from None
    return Receipt(reply.get("channel"), reply.get("ts"))


def _post_to_webhook(url: str, payload: dict[str, Any]) -> Receipt:
    client = WebhookClient(url, timeout=TIMEOUT_SECONDS, logger=_NO_LOG, retry_handlers=[])
    reply = client.send_dict(payload)
    # A failure is returned, not raised; and a mistyped URL can redirect to a page that says 200.
    if reply.status_code != 200 or reply.body.strip() != "ok":
        raise _RefusedError(reply.status_code, reply.body.strip(), reply.headers, "the webhook")
    return Receipt()


def _client(destinations: Destinations) -> WebClient:
    # The SDK's own retry can post twice, and sleeps where a shutdown cannot reach it.
    return WebClient(
        destinations.slack_token,
        base_url=destinations.slack_api,
        timeout=TIMEOUT_SECONDS,
        logger=_NO_LOG,
        retry_handlers=[],
    )


def _refusal(error: SlackApiError, where: str) -> _RefusedError:
    reply = error.response
    return _RefusedError(reply.status_code, reply.get("error"), reply.headers, where)
