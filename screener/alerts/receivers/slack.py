"""Posts to Slack: as a bot, to an incoming webhook, or to a workflow's."""

import json
import re
import subprocess
from typing import Any
from urllib.parse import urlsplit

from screener.alerts import chart
from screener.alerts.receivers import slack_layout
from screener.alerts.receivers.posting import Reply, post, url_variable, variable
from screener.alerts.receivers.receiver import DeliveryError, Receiver, Setup
from screener.alerts.wording import compose
from screener.core.errors import UsageError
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


class _RefusedError(DeliveryError):
    def __init__(self, reply: Reply, where: str) -> None:
        said = str(reply.fields.get("error", reply.text))
        # Anything but an error code, such as a proxy's page, might quote the URL.
        self.code = said if re.fullmatch(r"[a-z_]{1,60}", said) else f"HTTP {reply.status}"
        fixes = (fix for codes, fix in _FIXES.items() if re.fullmatch(codes, self.code))
        fix = next(fixes, "If that lasts, check Slack's status.")
        super().__init__(f"Slack answered {self.code} for {where}. {fix}", reply.retry_after)


class Slack(Receiver):
    name = "slack"
    for_people = True
    interval = 1.0

    def __init__(self, setup: Setup) -> None:
        self._token, self._webhook = variable("SLACK_BOT_TOKEN"), url_variable("SLACK_WEBHOOK_URL")
        if self._token and not re.fullmatch(r"[\w.-]+", self._token, re.ASCII):
            raise UsageError(
                "SLACK_BOT_TOKEN is not a token. Set it to the app's bot token, "
                "with no quotes or spaces."
            )
        self._api = (url_variable("SLACK_API_URL") or "https://slack.com/api").rstrip("/")
        self._channel, self._deadline = setup.channel or variable("SLACK_CHANNEL"), setup.deadline
        self.is_set_up = bool(self._token or self._webhook)

    def channel_for(self, asked: str | None) -> str | None:
        """A webhook has only its own."""
        return (asked or self._channel) if self._token else None

    def send(self, event: Event, delivery: Delivery) -> Receipt:
        message = compose(event)
        try:
            return self._post(slack_layout.rich_payload(event, message), event, delivery)
        except _RefusedError as refusal:
            if refusal.code not in _BAD_PAYLOAD:
                raise
        return self._post(slack_layout.plain_payload(message), event, delivery)

    def send_chart(self, event: Event, thread: Receipt) -> None:
        try:
            png = chart.render(event.trends)
        except (OSError, subprocess.SubprocessError) as error:
            raise DeliveryError(f"It could not be drawn: {error}") from None
        file = {"filename": "trend.png", "length": len(png)}
        place = self._call("files.getUploadURLExternal", "a chart", data=file)
        reply = post(str(place.get("upload_url")), to="Slack", deadline=self._deadline, data=png)
        if not reply.is_success:
            raise _RefusedError(reply, "a chart")
        title = ", ".join(trend.metric for trend in event.trends)
        files = json.dumps([{"id": place.get("file_id"), "title": title}])
        shared = {"files": files, "channel_id": thread.channel, "thread_ts": thread.ts}
        self._call("files.completeUploadExternal", "a chart", data=shared)

    def _post(self, payload: dict[str, Any], event: Event, delivery: Delivery) -> Receipt:
        if channel := self.channel_for(delivery.channel):
            return self._post_as_bot(channel, payload, event, delivery.parent)
        if self._webhook:
            return self._post_to_webhook(self._webhook, payload)
        raise DeliveryError(
            "SLACK_BOT_TOKEN needs a channel. Set SLACK_CHANNEL, or name one in the config."
            if self._token
            else "Slack is no longer set up. Set SLACK_BOT_TOKEN or SLACK_WEBHOOK_URL, "
            "or run `screener alerts --discard slack`."
        )

    def _post_as_bot(
        self, channel: str, payload: dict[str, Any], event: Event, parent: Receipt
    ) -> Receipt:
        def chat(**place: object) -> Receipt:
            posted = self._call("chat.postMessage", channel, json=payload | place)
            return Receipt(posted.get("channel"), posted.get("ts"))

        if parent.ts and parent.channel:
            # A reply alone notifies only the thread's followers, and worse news is for everyone.
            urgent = event.type in ("escalated", "reopened") and event.incidents[0].is_open
            try:
                return chat(channel=parent.channel, thread_ts=parent.ts, reply_broadcast=urgent)
            except _RefusedError as refusal:
                if not re.search("thread|channel|archived|cannot_reply", refusal.code):
                    raise
            # The thread or its channel is gone, so the follow-up must stand alone.
        return chat(channel=channel)

    def _post_to_webhook(self, url: str, payload: dict[str, Any]) -> Receipt:
        if urlsplit(url).path.startswith(("/triggers/", "/workflows/")):
            payload = {"text": payload["text"]}  # A workflow takes flat variables.
        reply = post(url, to="Slack", deadline=self._deadline, json=payload)
        # Success is "ok", JSON or nothing. A page is from a proxy or a mistyped address.
        if not reply.is_success or reply.fields.get("ok") is False or reply.text.startswith("<"):
            raise _RefusedError(reply, "the webhook")
        return Receipt()

    def _call(self, method: str, where: str, **body: Any) -> dict[str, Any]:
        url, login = f"{self._api}/{method}", {"Authorization": f"Bearer {self._token}"}
        reply = post(url, to="Slack", deadline=self._deadline, headers=login, **body)
        if not (reply.is_success and reply.fields.get("ok")):
            raise _RefusedError(reply, where)
        return reply.fields
