"""Screens checkpoints again when their base on this machine has changed or appeared."""

from contextlib import suppress

from screener.core.errors import ScreenerError
from screener.daemon.watches import Watch
from screener.db import queue
from screener.db.database import Database
from screener.measure.measurer import current_fingerprint
from screener.screening.bases import is_on_disk
from screener.sources.targets import resolve


def requeue_for_new_bases(database: Database, watch: Watch) -> bool:
    """Returns whether there were any."""
    with database.reading() as connection:
        in_use = queue.bases_in_use(connection, watch.key)
    outdated = []
    for target, fingerprint in in_use:
        with suppress(ScreenerError):  # One that has gone leaves its verdicts as they are.
            if is_on_disk(target) and current_fingerprint(resolve(target)) != fingerprint:
                outdated.append((target, fingerprint))
    for target, fingerprint in outdated:
        with database.transaction() as connection:
            queue.retry_with_base(connection, watch.key, target, fingerprint)
    return bool(outdated)
