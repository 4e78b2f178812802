"""DuckDB shifts an aware time to the session's zone, so the store holds naive UTC."""

from datetime import UTC, datetime


def to_stored(moment: datetime | None) -> datetime | None:
    return moment and moment.astimezone(UTC).replace(tzinfo=None)


def from_stored(moment: datetime) -> datetime:
    return moment.replace(tzinfo=UTC)
