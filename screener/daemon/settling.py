"""Tells a local checkpoint that is still being written from one that was left broken."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from screener.db.queue import Job

# Writers go from the weights to the tokenizer and optimizer state without a pause this long.
QUIET = timedelta(seconds=2)
# Something else may write into the folder for ever, such as an evaluation's log.
_LONGEST_SAVE = timedelta(minutes=30)


def last_write(job: Job, now: datetime) -> datetime:
    """When the save last showed life, counting temporary files and optimizer state."""
    # The clock may have been set back since.
    location, changed_at = job.location, min(job.changed_at, now)
    if location.file or location.root == location.run_key:
        return changed_at  # The folder is the run's own, where logs never stop changing.
    folder = Path(location.root)
    # A time in the future comes from another machine's clock, and says nothing.
    horizon = (now + QUIET).timestamp()
    times = [changed_at.timestamp()]
    with suppress(OSError):
        for path in (folder, *folder.glob("*"), *folder.glob("*/*")):
            with suppress(OSError):
                times.append(path.lstat().st_mtime)
    latest = datetime.fromtimestamp(max(time for time in times if time <= horizon), UTC)
    return min(latest, changed_at + _LONGEST_SAVE)
