"""Why a delivery failed, in words that cannot hold a credential."""

from collections.abc import Mapping
from urllib.error import URLError

from screener.core.errors import TransientError

TIMEOUT_SECONDS = 10
_LONGEST_RETRY_AFTER = 3600.0


class DeliveryError(TransientError):
    """Even a misconfigured destination is transient: its messages wait for someone to fix it."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def unreachable(destination: str, error: Exception) -> DeliveryError:
    """An exception's own text may quote the URL or a header, so only the system's is used."""
    cause = error.reason if isinstance(error, URLError) else error
    reason = getattr(cause, "strerror", None) or type(cause).__name__
    return DeliveryError(
        f"Cannot reach {destination} ({reason}). Check the network and the address."
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    value = next((v for name, v in headers.items() if name.lower() == "retry-after"), "").strip()
    return min(float(value), _LONGEST_RETRY_AFTER) if value.isdecimal() else None
