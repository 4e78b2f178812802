"""Finds a base in the store for a trainer's save that names none.

A model's measurement is a fact, which a one-off command may take from anybody, as it takes a run's
history, and the daemon only from itself. What somebody gave as a base is their option, and another
run's output may be a sibling, so those are only pointed out.
"""

import logging
import shlex
from collections.abc import Callable

from screener.db import relatives
from screener.db.database import Database
from screener.db.owned_run import is_watch
from screener.measure.measurement import Measurement
from screener.screening.bases import Base

log = logging.getLogger(__name__)


class Recogniser:
    def __init__(self, database: Database, owner: str, locate: Callable[[str], Base]) -> None:
        self._database, self._locate = database, locate
        self._watching = is_watch(owner)
        self._runs_told_of: set[str] = set()

    def base_of(self, own: Measurement) -> str | None:
        if not own.signature.sketches or not (own.location.step or own.description.finished):
            return None
        with self._database.reading() as connection:
            near = relatives.near(connection, own, watched_only=self._watching)
        if found := next(filter(self._is_there, (r for r in near if r.standalone)), None):
            return found.target
        if own.location.run_key not in self._runs_told_of:
            self._point_out(own, next(filter(self._is_there, near), None))
        return None

    def _is_there(self, relative: relatives.Relative) -> bool:
        return self._locate(relative.target).fingerprint == relative.fingerprint

    def _point_out(self, own: Measurement, relative: relatives.Relative | None) -> None:
        if relative:
            self._runs_told_of.add(own.location.run_key)
            log.warning(
                "%s names no base, but began within %s of %s. If that is its base, %s.",
                own.location.run,
                f"{relative.distance:.2%}",
                relative.target,
                "give it in the watch entry"
                if self._watching
                else f"pass --base {shlex.quote(relative.target)}",
            )
