"""Looks at a source, and queues what is new or changed there."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import filterfalse
from pathlib import PurePosixPath

from screener.alerts.incidents import end_first_scan
from screener.core.errors import ScreenerError, StoreError
from screener.core.text import is_utf8, printable
from screener.daemon.rebasing import requeue_for_new_bases
from screener.daemon.watches import Watch
from screener.db import incidents, queue, watched
from screener.db.database import Connection, Database
from screener.db.rewind import rewind
from screener.db.watched import Listing
from screener.sources.buckets.scanning import BucketScanner
from screener.sources.buckets.urls import is_bucket
from screener.sources.discovery import Scan, Sighting
from screener.sources.local.directories import DirectoryScanner, local_folder, locate
from screener.sources.scanning import Scanner
from screener.sources.steps import place

log = logging.getLogger(__name__)


class Poller(ABC):
    """``on_news`` is called for anything new in the queue, and ``on_progress`` in a long poll."""

    def __init__(
        self,
        watch: Watch,
        database: Database,
        stop: threading.Event,
        on_news: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.watch = watch
        self.error: ScreenerError | None = None
        """Why the last poll failed."""
        self._database = database
        self._stop = stop
        self._on_news, self._on_progress = on_news, on_progress
        self.has_polled = False
        self.queued_digest = False
        """Whether the last poll that succeeded left a message to send."""

    def poll(self) -> None:
        """Raises StoreError only. A source that cannot be read is recorded as failing."""
        try:
            self._look()
            if requeue_for_new_bases(self._database, self.watch):
                self._on_news()
        except StoreError:
            raise
        except ScreenerError as error:
            self._fail(error)
        except Exception as error:  # Logged alone, it would leave the source looking healthy.
            log.exception("Polling %s failed.", self.watch.entry.name)
            self._fail(ScreenerError(f"Unexpected {error!r}. Please report this as a bug."))
        else:
            if not self._stop.is_set():
                self._succeed()

    @abstractmethod
    def _look(self) -> None: ...

    def _succeed(self) -> None:
        with self._database.transaction() as connection:
            self._follow_clock(connection)
            watched.mark_scanned(connection, self.watch.key)
            # Any poll can end the first scan, by finding its last checkpoint replaced or deleted.
            held = incidents.awaiting_digest(connection, self.watch.route.source)
            self.queued_digest = bool(held) and queue.first_scan_is_over(connection, self.watch.key)
            if self.queued_digest:
                end_first_scan(connection, self.watch.route)
        if self.error:
            log.info("%s can be read again.", self.watch.entry.name)
        self.error, self.has_polled = None, True

    def _fail(self, error: ScreenerError) -> None:
        if str(error) != str(self.error):
            log.warning("%s", error, extra={"source": self.watch.entry.name})
        self.error = error
        with self._database.transaction() as connection:
            self._follow_clock(connection)
            watched.mark_failing(connection, self.watch.key, str(error))

    def _follow_clock(self, connection: Connection) -> None:
        """Before the time of the last poll, which would show a step back, is overwritten."""
        if rewind(connection):
            log.warning("The clock has been set back. What waits keeps its turn.")
            self._on_news()

    def _store(self, connection: Connection, scan: Scan, known: queue.Held) -> bool:
        """Bring the queue in line with a scan of the ``known`` places. Returns if any is new."""
        source = self.watch.key
        news = [s for s in scan.sightings if _is_news(s, *known.pop(s.location.key, ("", False)))]
        queue.forget(connection, source, known.keys() & {s.location.key for s in scan.repeats})
        queue.withdraw(connection, source, known.keys())
        if news:
            first_scan = not watched.was_scanned(connection, source)
            queue.offer(
                connection, source, news, first_scan=first_scan, just_changed=self.has_polled
            )
        return bool(news)


class FolderPoller(Poller):
    _skipped: Listing | None = None

    @cached_property
    def _scanner(self) -> Scanner:
        entry = self.watch.entry
        return DirectoryScanner(str(entry.dir), entry.include, entry.exclude)

    def _scan(self) -> Scan:
        cap = self.watch.entry.max_size
        return to_screen(self._scanner.scan(), cap, self._database.clock.now())

    def _look(self) -> None:
        source, scan = self.watch.key, self._scan()
        listing = Listing(skipped=scan.skipped, refused=scan.notices)
        with self._database.transaction() as connection:
            has_news = self._store(connection, scan, queue.held(connection, source))
            if listing != self._skipped:
                watched.save_listing(connection, source, listing)
        for name in listing.skipped.keys() - (self._skipped.skipped if self._skipped else {}):
            log.warning("Skipping %s: %s", name, listing.skipped[name])
        self._skipped = listing
        if has_news:
            self._on_news()


class BucketPoller(FolderPoller):
    _queued: Sequence[Sighting] = ()

    @cached_property
    def _scanner(self) -> BucketScanner:
        entry = self.watch.entry
        return BucketScanner(str(entry.dir), entry.include, entry.exclude)

    def _scan(self) -> Scan:
        """A job may have seen a save change or go, which an older listing must not undo."""
        with self._database.reading() as connection:
            held = queue.held(connection, self.watch.key)
        now_at = {place: fingerprint for place, (fingerprint, _) in held.items()}
        self._scanner.doubt(
            {s.location for s in self._queued if now_at.get(s.location.key) != s.fingerprint}
        )
        self._queued = (scan := super()._scan()).sightings
        return scan


def _is_news(sighting: Sighting, fingerprint: str, was_complete: bool) -> bool:
    """The writer's last file is no part of the fingerprint, but may say that the run has ended."""
    return sighting.fingerprint != fingerprint or (sighting.complete and not was_complete)


def to_screen(scan: Scan, cap: int | None, now: datetime) -> Scan:
    """The scan without what cannot be queued, and with the checkpoints that could not be listed."""
    unlisted = {sighting.location.name: sighting for sighting in _unlisted_checkpoints(scan, now)}
    skipped = {printable(name): why for name, why in scan.skipped.items() if name not in unlisted}
    kept = []
    for sighting in (*scan.sightings, *unlisted.values()):
        location = sighting.location
        if cap is not None and sighting.size_bytes > cap:
            skipped[printable(location.name)] = f"Its weights are past max_size, {cap:,} bytes."
        elif not is_utf8(location.key):
            skipped[printable(location.name)] = "Its path is not valid UTF-8. Rename it."
        else:
            kept.append(sighting)
    return replace(scan, sightings=kept, skipped=skipped)


def _unlisted_checkpoints(scan: Scan, now: datetime) -> Iterator[Sighting]:
    """A step's folder that we may not enter is screened anyway, so that its result says so."""
    for name in filterfalse(is_bucket, scan.skipped):
        with suppress(ScreenerError):
            _, _, step = place(PurePosixPath(local_folder(name).path), None)
            if step is not None:
                location = locate(local_folder(name), None)
                yield Sighting(location, "unlisted", now, complete=True, size_bytes=0)
