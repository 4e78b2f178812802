"""Screens what was asked for, now: for check, rank, the Python API and the callback."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from screener.core.depth import Depth
from screener.core.errors import SourceUnavailableError, TransientError
from screener.core.location import Location
from screener.core.settings import Settings, database_file
from screener.core.verdicts import Verdict
from screener.db.database import Database
from screener.db.runs import results, run_states
from screener.judge.entry import BaseRef, Entry
from screener.judge.judge import unreadable_finding
from screener.judge.judgement import Result
from screener.measure.assembly import unreadable
from screener.measure.measurement import Measurement
from screener.measure.measurer import Measurer, Measures
from screener.screening.closer_look import CANNOT_READ
from screener.screening.history import adopt_history, earlier_saves
from screener.screening.plan import Plan, resources_of
from screener.screening.screener import Screened, Screener
from screener.sources.targets import expand

log = logging.getLogger(__name__)

T = TypeVar("T")

__all__ = ["CANNOT_READ", "CheckpointRef", "OneOff", "open_one_off"]

_MOST_WAITS = 3
_LONGEST_WAIT = 360.0  # Above the Hub's five-minute quota window; a spent allowance lasts hours.


class CheckpointRef(NamedTuple):
    location: Location
    fingerprint: str | None = None
    """Known in advance only if a listing gave it."""


class _Recorded(NamedTuple):
    id: int
    measurement: Measurement
    base: BaseRef


_Outcome = _Recorded | Result
Each = Callable[[Callable[[CheckpointRef], _Outcome], Sequence[CheckpointRef]], Iterable[_Outcome]]
"""Like ``map``, though it may use threads and give the outcomes in any order."""


@contextmanager
def open_one_off(
    settings: Settings,
    *,
    scheduler: str | None = None,
    measurer: Measures | None = None,
    default_base: str | None = None,
) -> Iterator["OneOff"]:
    """Keeps one measurer and one database for as many checkpoints as the block screens."""
    plan = Plan.load(settings, default_base=default_base)
    resources = resources_of(settings)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(database_file(settings.get("db")))))
        if scheduler:
            from screener.measure.cluster import ClusterMeasurer

            measurer = stack.enter_context(closing(ClusterMeasurer(scheduler, resources)))
        measurer = measurer or stack.enter_context(Measurer(resources))
        stop = threading.Event()
        stack.callback(stop.set)
        yield OneOff(database, measurer, plan, stop)


class OneOff:
    def __init__(
        self, database: Database, measurer: Measures, plan: Plan, stop: threading.Event
    ) -> None:
        self.database, self.measurer, self.plan = database, measurer, plan
        self.screener = Screener(database, measurer, plan, stop, attempt=self.patiently)
        self._stop = stop
        self._waiting = threading.Lock()
        self._disturbed: set[str] = set()
        """Runs in which a new save changed what the others had been compared with."""

    def under(self, settings: Settings) -> "OneOff":
        """A command with other settings, on the same store and measurer."""
        return OneOff(self.database, self.measurer, Plan.load(settings), self._stop)

    def screen_targets(self, targets: Iterable[str], *, earlier: bool = False) -> list[Result]:
        """In the order given. A run folder gives each of its checkpoints, oldest first.

        With ``earlier``, a few saves that lie before a target are screened too, as its history.
        """
        found: list[Location | Result] = []
        for target in targets:
            try:
                found += self.patiently(partial(expand, target))
            except CANNOT_READ as error:
                found.append(self.failure(target, error))
        wanted = [each for each in found if isinstance(each, Location)]
        history = list(earlier_saves(wanted)) if earlier else []
        checkpoints = [CheckpointRef(each) for each in (*history, *wanted)]
        is_slow = self.plan.recipe.depth is Depth.PROBE
        screened = iter(self.screen(checkpoints, _narrated if is_slow else map)[len(history) :])
        return [next(screened) if isinstance(each, Location) else each for each in found]

    def screen(self, checkpoints: Sequence[CheckpointRef], each: Each) -> list[Result]:
        """Each is stored as it comes, so that an interruption loses nothing finished."""
        if not checkpoints:
            return []
        earlier = self.screener.recall([checkpoint.location for checkpoint in checkpoints])
        if self.plan.base:  # It was asked for by name, so going on without it would mislead.
            base = self.screener.bases.screened(self.plan.base)
            if base.error and not base.result:
                raise base.error
        outcomes = list(each(lambda e: self._screen(e, earlier.get(e.location.key)), checkpoints))
        recorded = {each.id: each for each in outcomes if isinstance(each, _Recorded)}
        self._reconcile(recorded)
        with self.database.reading() as connection:
            judged = {result.id: result for result in results.load(connection, list(recorded))}
        return [judged[each.id] if isinstance(each, _Recorded) else each for each in outcomes]

    def resumable(self, result: Result) -> Result:
        """The result to advise from: its last good checkpoint is one that still exists, if any."""
        if result.verdict is Verdict.OK or result.last_good is None:
            return result
        run = self.plan.ledger.run(result.measurement.location.run_key)
        with self.database.reading() as connection:
            candidates = results.resume_candidates(connection, run, result.last_good)
        return replace(result, last_good=candidates.on_disk().checkpoint)

    def base_of(self, result: Result) -> Result | None:
        return self.screener.bases.of(result.measurement).result

    def patiently(self, request: Callable[[], T]) -> T:
        """Sit out the Hub's rate limit, which a large org will meet, or a full download folder."""
        clock = self.database.clock
        for _ in range(_MOST_WAITS):
            try:
                return request()
            except SourceUnavailableError as error:
                if error.retry_after is None or error.retry_after > _LONGEST_WAIT:
                    raise
                resume_at = clock.monotonic() + error.retry_after
                # One thread waits and says so. By the time the others get the lock, it is over.
                with self._waiting:
                    if (seconds := resume_at - clock.monotonic()) > 1:
                        log.warning("Waiting %.0f s. %s", seconds, error)
                    if clock.wait(self._stop, seconds):
                        raise
        return request()

    def failure(self, place: Location | str, error: Exception) -> Result:
        """An unreadable result. It is not stored, as it says nothing about any content."""
        location = Location("dir", place, place, place, place) if isinstance(place, str) else place
        measurement = unreadable(location, "", self.plan.recipe, str(error))
        findings = (unreadable_finding(str(error)),)
        return Result(measurement, Verdict.UNREADABLE, self.database.clock.now(), findings)

    def _screen(self, checkpoint: CheckpointRef, earlier: Entry | None) -> _Outcome:
        stored = None
        if earlier:
            stored = _Recorded(earlier.result.id or 0, earlier.measurement, earlier.base)
        try:
            return self.screener.screen(*checkpoint, earlier, partial(self._record, stored))
        except CANNOT_READ as error:
            return self.failure(checkpoint.location, error)

    def _record(self, stored: _Recorded | None, screened: Screened) -> _Recorded:
        measurement, base = screened.measurement, screened.base.ref
        if stored and (stored.measurement, stored.base) == (measurement, base):
            return stored
        if self._stop.is_set():  # Its base may have failed on our account.
            raise TransientError("It was stopped.")
        ledger, run_key = self.plan.ledger, measurement.location.run_key
        with self.database.transaction() as connection:
            number = ledger.record(connection, measurement, base)
            state = ledger.state(connection, run_key)
            if state.stale > 1 or state.criteria not in ("", ledger.criteria.digest):
                self._disturbed.add(run_key)
            if not ledger.should_wait(connection, state):
                ledger.judge(connection, run_key, state)
        return _Recorded(number, measurement, base)

    def _reconcile(self, recorded: dict[int, _Recorded]) -> None:
        """Make the verdicts the same in whatever order the checkpoints were screened.

        A base or a baseline may have been recorded after the checkpoint that needs it, or may have
        been measured only by somebody else.
        """

        def revisit(old: _Recorded) -> bool:
            base = self.screener.bases.of(old.measurement)
            recorded[old.id] = self._record(old, self.screener.look_closer(old.measurement, base))
            return recorded[old.id] is not old

        runs = {each.measurement.location.run_key for each in recorded.values()}
        may_differ = len(runs) > 1 or self.screener.bases.has_weighed_relatives
        for each in list(recorded.values()) if may_differ and not self.plan.base else ():
            is_undeclared = not each.measurement.description.declared_base
            if is_undeclared and self.screener.bases.of(each.measurement).ref != each.base:
                revisit(each)
        adopt_history(self.database, self.plan, {n: each[1:] for n, each in recorded.items()})
        disturbed = self._judge(runs) | self._disturbed
        for each in list(recorded.values()) if self.plan.recipe.depth is Depth.PROBE else ():
            if (run_key := each.measurement.location.run_key) in disturbed and revisit(each):
                self._judge({run_key})
        self._disturbed.clear()

    def _judge(self, run_keys: set[str]) -> set[str]:
        """Judge those of the runs that are out of date, and return their keys."""
        ledger = self.plan.ledger
        with self.database.reading() as connection:
            states = run_states.load(connection, ledger.owner)
        owed = {run_key for run_key in run_keys if ledger.owes(states[run_key])}
        for run_key in owed:
            ledger.judge_all(self.database, run_key)
        return owed


def _narrated(
    screen: Callable[[CheckpointRef], T], checkpoints: Sequence[CheckpointRef]
) -> Iterator[T]:
    for checkpoint in checkpoints:
        log.info("Screening %s", checkpoint.location.name)
        yield screen(checkpoint)
