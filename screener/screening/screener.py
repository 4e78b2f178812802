"""The steps that every command takes with a checkpoint: reuse or measure, and find the base."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from cachetools import LRUCache

from screener.checkpoints.provenance import declared_base
from screener.core.errors import GoneError, TransientError, UnreadableError, UnsupportedError
from screener.core.location import Location
from screener.core.retries import Retries
from screener.core.text import is_utf8
from screener.db import facts, results
from screener.db.database import Database
from screener.db.owned_run import base_owner
from screener.judge.entry import BaseRef, Entry
from screener.judge.fold import Criteria
from screener.judge.judgement import Result
from screener.measure.assembly import assemble, with_provenance
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import Measures, current_fingerprint
from screener.measure.recipe import Recipe
from screener.screening import closer_look, samples
from screener.screening.bases import Base, Bases
from screener.screening.ledger import Ledger
from screener.screening.locks import Locks
from screener.screening.plan import Plan
from screener.screening.recognition import Recogniser
from screener.sources.folders import open_folder
from screener.sources.targets import resolve

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_IN_HAND = 64  # Above the number of threads that measure at once.


class Attempt(Protocol):
    """Makes a request of a source, and may wait out an outage."""

    def __call__(self, request: Callable[[], T], /) -> T: ...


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
        self.database, self.plan = database, plan
        self.bases = Bases(self._find, self._screen_base, database.clock, retries)
        self._measurer, self._stop, self._attempt = measurer, stop, attempt
        self._locks = Locks()
        self._recogniser = Recogniser(database, plan.ledger.owner, self.bases.locate)
        self._in_hand: LRUCache[str, tuple[Stage, ...]] = LRUCache(_MOST_IN_HAND)
        """What has been measured and may not have been stored yet, by fingerprint."""
        self._warned_of: dict[str, str] = {}

    def recall(self, locations: Collection[Location]) -> dict[str, Entry]:
        """By place, this owner's earlier results."""
        places = [location.key for location in locations if is_utf8(location.key)]
        with self.database.transaction() as connection:
            return results.current(connection, self.plan.ledger.owner, places)

    def measure(
        self, location: Location, fingerprint: str | None = None, earlier: Entry | None = None
    ) -> Measurement:
        """Pass ``fingerprint`` if a listing gave it: an earlier result then costs no request."""
        if not is_utf8(location.key):  # The store could not hold it.
            raise UnsupportedError(f"The path {location.key} is not valid UTF-8. Rename it.")
        fingerprint = fingerprint or self._attempt(partial(current_fingerprint, location))
        given = self.bases.locate(self.plan.base) if self.plan.base else Base()
        if earlier and (same := self._unchanged(earlier.measurement, location, fingerprint, given)):
            return same
        return self._from_stages(location, fingerprint, given, self.plan.recipe)

    def base_of(self, measurement: Measurement, *, wait: bool = True) -> tuple[BaseRef, Base]:
        """Unless it may ``wait``, a base that has not been measured is left out."""
        target = self.plan.base_target(measurement.description.declared_base)
        if target is None and self.plan.compares:
            target = self._recogniser.base_of(measurement)
        if target is None or not self.plan.compares or measurement.unreadable:
            return BaseRef(target, measurement.borrowed), Base()
        base = self.bases.screened(target) if wait else self.bases.locate(target)
        found = BaseRef(target, base.fingerprint)
        if base.location and base.location.key == measurement.location.key:
            return replace(found, no_base="it is its own base"), Base()
        if base.result:
            return replace(found, id=base.result.id), base
        reason = "the base has yet to be measured"
        if base.error:
            reason = f"The base {target} cannot be read. {base.error}"
            if self._warned_of.get(target) != reason and not self._stop.is_set():
                log.warning("%s", reason)
            self._warned_of[target] = reason
        kept = self._kept_base(target, measurement.location.run_key)
        return replace(found, id=kept, no_base="" if kept else reason), base

    def look_closer(
        self, measurement: Measurement, base: BaseRef, *, later: bool = False
    ) -> list[tuple[Measurement, BaseRef]]:
        """What to record after it: itself with more text probed, if its verdict is near a bar,
        and with sample answers, if a finding asks for them.

        With ``later``, also the steps after it whose verdicts it so changes, as their baseline.
        """
        policy, found = self.plan.ledger.criteria.policy, {}

        def preview(save: Measurement) -> list[Entry]:
            with self.database.reading() as connection:
                return self.plan.ledger.preview(connection, save, base, later=later)

        if closer_look.is_possible(measurement, self.plan.recipe):
            for entry in preview(measurement):
                if entry.doubts and (closer := self._closer(entry.measurement, entry.doubts)):
                    found[closer.location.key] = closer, entry.base
        if samples.are_possible(measurement, policy):
            for entry in preview(found.get(measurement.location.key, (measurement,))[0]):
                key = entry.measurement.location.key
                latest = found.get(key, (entry.measurement,))[0]
                if samples.are_wanted(entry.result, policy) and (more := self._answered(latest)):
                    found[key] = more, entry.base
        return list(found.values())

    def _answered(self, measurement: Measurement) -> Measurement | None:
        location, recipe = measurement.location, self.plan.recipe
        # One that was read back has no stages, and its closer look could not be put with the rest.
        if not self._is_there(measurement) or (
            not measurement.stages and closer_look.was_taken(measurement, [measurement])
        ):
            return None
        log.info("%s has a finding, so it is asked a few questions.", location.name)
        given = self.bases.locate(self.plan.base) if self.plan.base else Base()
        take = partial(self._from_stages, location, measurement.fingerprint, given)
        try:
            stages = measurement.stages or take(recipe).stages
            asked = take(replace(recipe, generates=True))
        except (UnreadableError, GoneError, TransientError):
            if self._stop.is_set():
                raise
            return None  # An alert with no sample is better than none.
        if asked.fingerprint != measurement.fingerprint or not (stages and asked.stages):
            return None
        whole = assemble(location, recipe, [*stages, asked.stages[-1]])
        return whole.described_as(measurement.description)

    def _closer(
        self, measurement: Measurement, doubts: Iterable[Measurement]
    ) -> Measurement | None:
        # The files must still be there, so that what others have measured only saves time.
        recipe, baselines = self.plan.recipe, list(filter(self._is_there, doubts))
        if closer_look.was_taken(measurement, baselines) or not self._is_there(measurement):
            return None
        location, longer = measurement.location, replace(recipe, probe_tokens=closer_look.TOKENS)
        log.info("%s is near a rule's bar, so more text is probed.", location.name)
        given = self.bases.locate(self.plan.base) if self.plan.base else Base()
        probes = []
        try:
            first = self._from_stages(location, measurement.fingerprint, given, recipe)
            for each in (measurement, *baselines):
                again = self._from_stages(each.location, each.fingerprint, given, longer)
                if again.fingerprint != each.fingerprint or not again.readings.get("probe_tokens"):
                    return None
                with self.database.transaction() as connection:
                    facts.save(connection, again.stages)
                probes.append(again.stages[-1])
        except (UnreadableError, GoneError, TransientError):
            if self._stop.is_set():
                raise
            return None  # An alert on the first look is better than none.
        stages = [*first.stages, closer_look.joined(*probes)]
        closer = assemble(location, recipe, stages)
        return closer.described_as(measurement.description)

    def _is_there(self, measurement: Measurement) -> bool:
        with suppress(UnreadableError, GoneError, TransientError):
            return current_fingerprint(measurement.location) == measurement.fingerprint
        return False

    def _kept_base(self, target: str, run_key: str) -> int | None:
        """What the run was last held to. Judged with none, its trouble might seem to be over."""
        with self.database.reading() as connection:
            used = results.bases_used(connection, self.plan.ledger.run(run_key))
        # The last release did not note how a base was named.
        same = (
            number
            for named, number in used
            if Path(named or target).absolute() == Path(target).absolute()
        )
        return next(same, None)

    def _unchanged(
        self, earlier: Measurement, location: Location, fingerprint: str, given: Base
    ) -> Measurement | None:
        recipe, was = self.plan.recipe, earlier.location
        # A watch entry whose depth is lowered keeps what it has already found.
        will_do = earlier.recipe == recipe.digest or not recipe.depth.reaches(earlier.depth)
        if fingerprint != earlier.fingerprint or not will_do or earlier.worth_retrying:
            return None
        # Some formats keep the step inside the file, where only measuring finds it.
        step = was.step if location.step is None else location.step
        same = replace(earlier, location=replace(location, step=step))
        if location.commit is None or location.commit != was.commit:
            same = self._attempt(partial(_with_current_provenance, same))
        declared = same.description.declared_base
        return (
            same if same.borrowed is None or same.borrowed == self._lent(given, declared) else None
        )

    def _from_stages(
        self, location: Location, fingerprint: str, given: Base, recipe: Recipe
    ) -> Measurement:
        with self._locks.on(fingerprint):
            with self.database.reading() as connection:
                stages = facts.find(connection, fingerprint, recipe.stages.values())
            with self._locks.on("in hand"):
                stages += self._in_hand.get(fingerprint, ())
            if any(stage.borrowed is not None for stage in stages):
                lent = self._lent(given, self._attempt(partial(_declared_base, location)))
                stages = [stage for stage in stages if stage.borrowed in (None, lent)]
            known = {stage.recipe: stage for stage in stages}
            if all(digest in known for digest in recipe.stages.values()):
                whole = assemble(location, recipe, [known[d] for d in recipe.stages.values()])
                return self._attempt(partial(_with_current_provenance, whole))
            measured = self._attempt(
                partial(self._measurer.measure, location, recipe, given.location, [*known.values()])
            )
            if self._stop.is_set() and measured.worth_retrying:
                raise TransientError("It was stopped.")  # What stops us also ends the probe.
            with self._locks.on("in hand"):
                sound = tuple(stage for stage in measured.stages if not stage.worth_retrying)
                self._in_hand[measured.fingerprint] = sound
            return replace(measured, fingerprint=measured.fingerprint or fingerprint)

    def _lent(self, given: Base, declared: str | None) -> str:
        """The fingerprint of the model that a checkpoint would now borrow from."""
        if given.location is None and declared:
            return self.bases.locate(declared).fingerprint
        return given.fingerprint

    def _find(self, target: str) -> tuple[Location, str]:
        location = self._attempt(partial(resolve, target))
        return location, self._attempt(partial(current_fingerprint, location))

    def _screen_base(self, location: Location, fingerprint: str) -> Result:
        """It is judged alone, under an owner of its own."""
        own = self.plan.ledger
        ledger = Ledger(base_owner(fingerprint, own.owner), Criteria(own.criteria.policy))
        with self.database.reading() as connection:
            earlier = results.current(connection, ledger.owner, [location.key]).get(location.key)
        same = earlier and self._unchanged(earlier.measurement, location, fingerprint, Base())
        measurement = same or self._from_stages(location, fingerprint, Base(), self.plan.recipe)
        with self.database.transaction() as connection:
            if not same:
                ledger.record(connection, measurement, BaseRef())
            if ledger.owes(state := ledger.state(connection, location.run_key)):
                ledger.judge(connection, location.run_key, state)
            return results.current(connection, ledger.owner, [location.key])[location.key].result


def _with_current_provenance(measurement: Measurement) -> Measurement:
    with open_folder(measurement.location) as folder:
        return with_provenance(measurement, folder)


def _declared_base(location: Location) -> str | None:
    with open_folder(location) as folder:
        return declared_base(folder)
