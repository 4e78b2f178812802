"""Screens one checkpoint, for check, rank, the callback and the daemon alike."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from cachetools import LRUCache

from screener.checkpoints.provenance import declared_base
from screener.core.errors import TransientError, UnsupportedError
from screener.core.location import Location
from screener.core.retries import Retries
from screener.core.text import is_utf8
from screener.core.verdicts import Verdict
from screener.db.database import Connection, Database
from screener.db.owners import base_owner
from screener.db.runs import facts, results
from screener.judge.entry import BaseRef, Entry
from screener.judge.fold import Criteria, judge_run
from screener.judge.judgement import Result
from screener.measure.assembly import assemble, with_provenance
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import Measures, current_fingerprint
from screener.measure.recipe import Recipe
from screener.screening.bases import Base, Bases, KeyedLocks
from screener.screening.closer_look import CloserLook
from screener.screening.ledger import Ledger
from screener.screening.plan import Plan
from screener.sources.registry import open_folder
from screener.sources.targets import resolve

T = TypeVar("T")

_MOST_UNSTORED = 64  # Above the number of threads that measure at once.


class Attempt(Protocol):
    """Makes a request of a source, and may wait out an outage."""

    def __call__(self, request: Callable[[], T], /) -> T: ...


class Screened(NamedTuple):
    """What is to be recorded of a checkpoint, in one transaction."""

    measurement: Measurement
    base: Base = Base()
    later_steps: Sequence[tuple[Measurement, BaseRef]] = ()
    """Those of the run that were measured further because this one became their baseline."""
    provisional: bool = False
    """It will be recorded again, once the rest of it or its base has been measured."""


class Screener:
    """Threads may share one. Equal content is measured once, however many ask at a time."""

    def __init__(
        self,
        database: Database,
        measurer: Measures,
        plan: Plan,
        stop: threading.Event,
        retries: Retries = Retries(),
        attempt: Attempt = lambda request: request(),
    ) -> None:
        self.bases = Bases(database, plan, stop, retries, self._find, self._screen_base)
        policy = plan.ledger.criteria.policy
        self._closer = CloserLook(
            plan.recipe,
            policy,
            self._measure_again,
            self._preview,
            stop,
            self._stored_stages,
            plan.headroom,
        )
        self._database, self._measurer, self._plan = database, measurer, plan
        self._stop, self._attempt = stop, attempt
        self._locks = KeyedLocks()
        self._unstored: LRUCache[str, list[Stage]] = LRUCache(_MOST_UNSTORED)
        """Stages that have been measured and may not have been stored yet, by fingerprint."""

    def recall(self, locations: Collection[Location]) -> dict[str, Entry]:
        """This owner's earlier results, by location key."""
        places = [location.key for location in locations if is_utf8(location.key)]
        with self._database.transaction() as connection:
            return results.current(connection, self._plan.ledger.owner, places)

    def screen(
        self,
        location: Location,
        fingerprint: str | None,
        earlier: Entry | None,
        record: Callable[[Screened], T],
        vet: Callable[[Measurement], None] = lambda _: None,
    ) -> T:
        """Measure a checkpoint, find its base, look closer if need be, and record it.

        Recording comes last, so that no alert goes out on a first look. ``vet`` may raise to
        reject a measurement. With a ``fingerprint`` from a listing, reuse costs no request.

        A probe or a new base may take long, and a broken checkpoint's alert needs neither. So a
        watch entry's new save may also be recorded provisionally before those waits.
        """
        if not is_utf8(location.key):  # The store could not hold it.
            raise UnsupportedError(f"The path {location.key} is not valid UTF-8. Rename it.")
        fingerprint = fingerprint or self._attempt(partial(current_fingerprint, location))

        def is_news(save: Measurement) -> bool:
            known = earlier and earlier.measurement.version == save.version
            return self._plan.watched and not known

        def tell_if_broken(save: Measurement) -> None:
            if is_news(save) and save.fingerprint == fingerprint and self._is_broken(save):
                record(Screened(save, self.bases.of(save, wait=False), provisional=True))

        given = self.bases.given()
        vet(measurement := self._measure(location, fingerprint, earlier, given, tell_if_broken))
        base = self.bases.of(measurement, wait=not is_news(measurement))
        if base.is_pending:
            if base.ref.id is None:
                record(self.look_closer(measurement, base)._replace(provisional=True))
            else:  # The run's former base would give a verdict that may not stand.
                tell_if_broken(measurement)
                self._store_stages(measurement.fingerprint)
            base = self.bases.of(measurement)
        return record(self.look_closer(measurement, base))

    def look_closer(self, measurement: Measurement, base: Base) -> Screened:
        (measurement, _), *later_steps = self._closer.take(measurement, base.ref)
        return Screened(measurement, base, later_steps)

    def _is_broken(self, save: Measurement) -> bool:
        """Whether it is critical on its own evidence, and not just because it is being written."""
        [alone] = judge_run([save], self._plan.ledger.criteria)
        return alone.verdict is Verdict.CRITICAL and not save.maybe_unfinished

    def _measure(
        self,
        location: Location,
        fingerprint: str,
        entry: Entry | None,
        given: Base,
        on_partial: Callable[[Measurement], None] = lambda _: None,
    ) -> Measurement:
        recipe, earlier = self._plan.recipe, entry.measurement if entry else None
        if earlier and earlier.fingerprint == fingerprint and _satisfies(earlier, recipe):
            was = earlier.location
            # Some formats keep the step inside the file, where only measuring finds it.
            step = was.step if location.step is None else location.step
            same = replace(earlier, location=replace(location, step=step))
            if location.commit is None or location.commit != was.commit:
                same = self._attempt(partial(self._with_provenance, same))
            declared = same.description.declared_base
            if same.borrowed is None or same.borrowed == self.bases.borrowed_from(given, declared):
                return same
        return self._from_stages(location, fingerprint, given, recipe, on_partial)

    def _measure_again(self, save: Measurement, recipe: Recipe) -> Measurement:
        """The stages are stored at once, since a baseline's longer probe is part of no row."""
        self._store_stages(save.fingerprint)
        again = self._from_stages(save.location, save.fingerprint, self.bases.given(), recipe)
        self._store_stages(again.fingerprint)
        return again

    def _stored_stages(self, save: Measurement) -> list[Stage]:
        with self._database.reading() as connection:
            return facts.of_result(connection, self._plan.ledger.owner, save)

    def _preview(self, save: Measurement, base: BaseRef) -> list[Entry]:
        with self._database.reading() as connection:
            return self._plan.ledger.preview(connection, save, base, later=self._plan.watched)

    def _from_stages(
        self,
        location: Location,
        fingerprint: str,
        given: Base,
        recipe: Recipe,
        on_partial: Callable[[Measurement], None] = lambda _: None,
    ) -> Measurement:
        """Reuse the stored stages of this content, and have the others measured."""

        def on_progress(so_far: Measurement) -> list[Stage]:
            self._hold_stages(so_far, stages)
            on_partial(so_far)
            with self._database.transaction() as connection:
                facts.save(connection, so_far.stages)
                return _probe_of_copy(connection, so_far.stages[-1], recipe)

        with self._locks.on(fingerprint):
            with self._database.reading() as connection:
                stages = facts.find(connection, fingerprint, recipe.stages.values())
            with self._locks.on("unstored"):
                stages += self._unstored.get(fingerprint, ())
            if any(stage.borrowed is not None for stage in stages):
                declared = self._attempt(partial(self._declared_base, location))
                source = self.bases.borrowed_from(given, declared)
                stages = [stage for stage in stages if stage.borrowed in (None, source)]
            known = {stage.recipe: stage for stage in stages}
            if all(digest in known for digest in recipe.stages.values()):
                whole = assemble(location, recipe, [known[d] for d in recipe.stages.values()])
                return self._attempt(partial(self._with_provenance, whole))
            request = (location, recipe, given.location, [*known.values()], on_progress)
            measured = self._attempt(partial(self._measurer.measure, *request))
            if self._stop.is_set() and measured.worth_retrying:
                raise TransientError("It was stopped.")  # What stops us also ends the probe.
            self._hold_stages(measured, stages)
            return replace(measured, fingerprint=measured.fingerprint or fingerprint)

    def _hold_stages(self, measured: Measurement, known: Sequence[Stage]) -> None:
        with self._locks.on("unstored"):
            held = self._unstored.setdefault(measured.fingerprint, [])
            held += [s for s in measured.stages if not (s.worth_retrying or s in [*known, *held])]

    def _store_stages(self, fingerprint: str) -> None:
        """Call it before a long wait, so that a kill loses nothing that has been measured."""
        with self._locks.on(fingerprint):
            with self._locks.on("unstored"):
                stages = self._unstored.pop(fingerprint, None)
            if stages:
                with self._database.transaction() as connection:
                    facts.save(connection, stages)

    def _declared_base(self, location: Location) -> str | None:
        # Only the measurer reads weights, since a reader's crash must not end this process.
        with open_folder(location) as folder:
            return declared_base(folder, lambda _: self._measurer.nearest_cached(location))

    def _with_provenance(self, measurement: Measurement) -> Measurement:
        with open_folder(at := measurement.location) as folder:
            return with_provenance(measurement, folder, lambda _: self._measurer.nearest_cached(at))

    def _find(self, target: str) -> tuple[Location, str]:
        location = self._attempt(partial(resolve, target))
        return location, self._attempt(partial(current_fingerprint, location))

    def _screen_base(self, location: Location, fingerprint: str) -> Result:
        """A base is judged alone, under an owner of its own, so no run's history sways it."""
        own, key = self._plan.ledger, location.key
        ledger = Ledger(base_owner(fingerprint, own.owner), Criteria(own.criteria.policy))
        with self._database.reading() as connection:
            earlier = results.current(connection, ledger.owner, [key]).get(key)
        measurement = self._measure(location, fingerprint, earlier, Base())
        with self._database.transaction() as connection:
            if measurement.stages or measurement.unreadable:  # Or it is already stored.
                ledger.record(connection, measurement, BaseRef())
            if ledger.owes(state := ledger.state(connection, location.run_key)):
                ledger.judge(connection, location.run_key, state)
            return results.current(connection, ledger.owner, [key])[key].result


def _probe_of_copy(connection: Connection, scanned: Stage, recipe: Recipe) -> list[Stage]:
    """A run's final save often has the bytes of its last checkpoint, whose probe then serves."""
    if not (scanned.content and "probe" in recipe.stages):
        return []
    own = {key: getattr(scanned, key) for key in ("fingerprint", "step", "saved_at", "place")}
    found = facts.find_of_copy(connection, scanned, recipe.stages["probe"])
    return [replace(probe, bytes_read=0, **own) for probe in found]


def _satisfies(earlier: Measurement, recipe: Recipe) -> bool:
    """A deeper measurement will do, so that lowering an entry's depth loses no finding."""
    covers = earlier.recipe == recipe.digest or not recipe.depth.reaches(earlier.depth)
    return covers and not earlier.worth_retrying
