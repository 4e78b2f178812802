"""Tells a local checkpoint that is still being written from one that was left broken."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from screener.core.clock import utc_now
from screener.db.queue import Job

# Writers go from the weights to the tokenizer and optimizer state without a pause this long.
QUIET = timedelta(seconds=2)
# Something else may write into the folder for ever, such as an evaluation's log.
_LONGEST_SAVE = timedelta(minutes=30)


def last_write(job: Job) -> datetime:
    """When the save last showed life, counting temporary files and optimizer state."""
    location = job.location
    if location.file or location.root == location.run_key:
        return job.changed_at  # The folder is the run's own, where logs never stop changing.
    folder = Path(location.root)
    # A time in the future comes from another machine's clock, and says nothing.
    horizon = (utc_now() + QUIET).timestamp()
    times = [job.changed_at.timestamp()]
    with suppress(OSError):
        for path in (folder, *folder.glob("*"), *folder.glob("*/*")):
            with suppress(OSError):
                times.append(path.lstat().st_mtime)
    latest = datetime.fromtimestamp(max(time for time in times if time <= horizon), UTC)
    return min(latest, job.changed_at + _LONGEST_SAVE)
