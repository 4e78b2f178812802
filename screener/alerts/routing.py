"""Where alerts go. Credentials come from the environment and stay in memory."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from screener.core.errors import UsageError
from screener.core.verdicts import Severity

_SLACK_API = "https://slack.com/api/"


@dataclass(frozen=True)
class Route:
    """How one watch entry's alerts are handled."""

    source: str
    channel: str | None = None
    min_severity: Severity = Severity.WARNING


@dataclass(frozen=True)
class Destinations:
    slack_token: str | None = field(default=None, repr=False)
    slack_webhook: str | None = field(default=None, repr=False)
    webhook: str | None = field(default=None, repr=False)
    channel: str | None = None
    """For watch entries that name none."""
    slack_api: str = _SLACK_API

    @classmethod
    def from_environment(cls, channel: str | None = None) -> "Destinations":
        token = _variable("SLACK_BOT_TOKEN")
        if token and not re.fullmatch(r"[\w.-]+", token, re.ASCII):
            raise UsageError(
                "SLACK_BOT_TOKEN is not a token. Set it to the app's bot token, "
                "with no quotes or spaces."
            )
        return cls(
            slack_token=token,
            slack_webhook=_url("SLACK_WEBHOOK_URL"),
            webhook=_url("SCREENER_WEBHOOK_URL"),
            channel=channel or _variable("SLACK_CHANNEL"),
            slack_api=_url("SLACK_API_URL") or _SLACK_API,
        )

    @property
    def names(self) -> list[str]:
        """The destinations that a new event is addressed to."""
        for_people = "slack" if self.slack_token or self.slack_webhook else "console"
        return [for_people, "webhook"] if self.webhook else [for_people]

    def addresses(self, channels: Iterable[str | None]) -> list[tuple[str, str | None]]:
        """Each destination and channel that these watch entries' channels lead to, once."""
        distinct = list(dict.fromkeys(map(self.bot_channel, channels)))
        return [
            (n, channel) for n in self.names for channel in (distinct if n == "slack" else [None])
        ]

    def bot_channel(self, channel: str | None) -> str | None:
        """Where the bot posts for a watch entry. A Slack webhook has only its own channel."""
        return (channel or self.channel) if self.slack_token else None


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _url(name: str) -> str | None:
    url = _variable(name)
    if url and not _is_url(url):
        raise UsageError(
            f"{name} is not a URL. Set it to the whole address, from https:// on, "
            "with no quotes or spaces."
        )
    return url


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return bool(re.fullmatch(r"https?://[!#-~]+", text) and parts.hostname and parts.port != 0)
    except ValueError:
        return False
