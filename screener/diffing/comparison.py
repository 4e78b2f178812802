"""Opens two checkpoints, measures them side by side, and has B judged with A as its base."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from screener.checkpoints.behaviour import behaviour_of, differences
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.lazy_base import LazyBase
from screener.checkpoints.opening import open_checkpoint
from screener.core.depth import Depth
from screener.core.errors import ProbeFailedError, UnreadableError
from screener.core.location import Location
from screener.core.resources import Resources
from screener.core.settings import Settings
from screener.db.database import Database
from screener.diffing.changes import Diff, SettingChange, TensorChange
from screener.diffing.stored import loss_changes
from screener.diffing.tensors import compare_tensors
from screener.judge.judgement import Result
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import Measurer
from screener.measure.metrics.forward import FAILURES
from screener.measure.probe.prober import Divergence, why_not
from screener.measure.recipe import Recipe
from screener.screening.one_off import Entrant, OneOff
from screener.screening.plan import Plan
from screener.sources.downloads import keep_local
from screener.sources.folders import open_folder
from screener.sources.identity import fingerprint
from screener.sources.targets import NO_BASE, resolve

log = logging.getLogger(__name__)

_PREDICTIONS = "The predictions"


@dataclass
class _Side:
    location: Location
    content: str
    checkpoint: Checkpoint
    lender: LazyBase
    note: str = ""
    probed: Sequence[Stage] = ()


@dataclass(frozen=True)
class _Opened:
    """Measures the two as they were opened here, and takes their forward passes as done.

    The base that it is given would be A, and an adapter must not be put on top of its own merge.
    """

    measurer: Measurer
    sides: Sequence[_Side]

    def measure(
        self,
        location: Location,
        recipe: Recipe,
        base: Location | None = None,
        known: Sequence[Stage] = (),
    ) -> Measurement:
        side = next(side for side in self.sides if side.location.key == location.key)
        return self.measurer.measure_open(
            location, side.content, side.checkpoint, side.lender, recipe, [*known, *side.probed]
        )


def compare(a: str, b: str, settings: Settings, measurer: Measurer | None = None) -> Diff:
    """The ``base`` of the settings only lends: an adapter's weights, a config or a tokenizer."""
    plan, places = Plan.load(settings | {"base": a}), [resolve(a), resolve(b)]
    recipe, given = plan.recipe, os.fspath(settings.get("base") or NO_BASE)
    lender = None if given == NO_BASE else resolve(given)
    resources = Resources(device=settings.get("device") or Resources.device)
    with ExitStack() as stack:
        stack.enter_context(single_threaded_blas)
        measurer = measurer or stack.enter_context(Measurer(resources))
        if recipe.depth is Depth.PROBE:
            log.info("Comparing %s with %s", *(place.name for place in places))
            measurer.warm_up()
        sides = [
            _open(place, lender, other, recipe, stack)
            for place, other in zip(places, reversed(places), strict=True)
        ]
        tensors: list[TensorChange] = []
        unchecked = {"The tensors": "needs depth weights"}
        if recipe.depth.reaches(Depth.WEIGHTS):
            for side in sides:
                _download(side.checkpoint, resources, stack)
            checkpoints = sides[0].checkpoint, sides[1].checkpoint
            tensors, unchecked = compare_tensors(*checkpoints, resources.thread_count)
        divergence = _probe(sides, measurer, recipe)
        before, after = _judge(sides, measurer, plan)
        changed = differences(*(_settings(side.checkpoint) for side in sides))

    notes = [side.note for side in sides if side.note]
    if isinstance(divergence, str):
        unchecked[_PREDICTIONS], kl, agreement = divergence, None, None
    else:
        kl, agreement = divergence.kl, divergence.top1_agreement
        if divergence.share < 1:
            unchecked[f"{1 - divergence.share:.0%} of the passages"] = "they are split differently"
    losses = loss_changes(before.measurement, after.measurement)
    expected = {domain for domain, text in recipe.reference.items() if not text.incidental}
    if losses and (lacking := sorted(expected - losses.keys())):
        notes.append(f"Too few passages of {', '.join(lacking)} have a loss for both to compare.")
    return Diff(
        before,
        after,
        tuple(SettingChange(*each) for each in changed),
        tuple(tensors),
        losses,
        kl,
        agreement,
        unchecked,
        tuple(notes),
    )


def _open(
    location: Location, given: Location | None, other: Location, recipe: Recipe, stack: ExitStack
) -> _Side:
    """What it lacks comes from the base that was given or that it names, or else from the other."""

    def borrowing_from(base: Location | None) -> _Side:
        lender = LazyBase(base, folder, stack)
        names = {"input_tensor": recipe.input_tensor, "output_tensor": recipe.output_tensor}
        checkpoint = open_checkpoint(folder, location.file, base=lender.open, **names)
        return _Side(location, fingerprint(folder, location.file), checkpoint, lender)

    try:
        folder = stack.enter_context(open_folder(location))
        side = borrowing_from(given)
    except UnreadableError as error:
        raise type(error)(f"{location.name}: {error}") from error
    if side.lender.fingerprint == "" and why_not(side.checkpoint):
        with suppress(UnreadableError):
            if not why_not((helped := borrowing_from(other)).checkpoint):
                lent = "base" if helped.checkpoint.weights.adapter else "config or tokenizer"
                note = f"{location.name} took its {lent} from {other.name}. --base names another."
                return replace(helped, note=note)
    return side


def _download(checkpoint: Checkpoint, resources: Resources, stack: ExitStack) -> None:
    """So that a Hub model's bytes cross the network once. Too large a one is read by range."""
    weights = checkpoint.weights
    base = weights.adapter.base.files if weights.adapter and weights.adapter.base else ()
    with suppress(UnreadableError):
        stack.enter_context(keep_local([*weights.files, *base], resources))


def _probe(sides: Sequence[_Side], measurer: Measurer, recipe: Recipe) -> Divergence | str:
    """Or why there is none. A side that is left unprobed here is then probed alone."""
    if recipe.depth is not Depth.PROBE:
        return "needs depth probe"
    for side in sides:
        if reason := why_not(side.checkpoint):
            return f"{side.location.name}: {reason}"
        if not all(file.path for file in side.checkpoint.weights.files):
            return f"{side.location.name} is past the download cap"
    try:
        both = measurer.probe_pair([side.checkpoint for side in sides], recipe)
    except (ProbeFailedError, UnreadableError) as error:
        return str(error)
    for side, readings in zip(sides, both.readings, strict=True):
        for metric in FAILURES:
            readings.record(metric, 0)
        stage = Stage(side.content, recipe.stages[Depth.PROBE], Depth.PROBE, readings)
        side.probed = [replace(stage, borrowed=side.lender.fingerprint)]
    return both.divergence


def _judge(sides: Sequence[_Side], measurer: Measurer, plan: Plan) -> tuple[Result, Result]:
    """In a store of its own, so that B is held to A and not to the earlier steps of its run."""
    # A is only B's source here, and not a base from which training should have moved it.
    criteria = plan.ledger.criteria
    rules = tuple(rule for rule in criteria.policy.rules if rule.name != "equals_base")
    criteria = replace(criteria, policy=replace(criteria.policy, rules=rules))
    plan = replace(plan, ledger=replace(plan.ledger, criteria=criteria))
    with closing(Database(None)) as database:
        one_off = OneOff(database, _Opened(measurer, sides), plan, threading.Event())
        [after] = one_off.screen([Entrant(sides[1].location)], map)
        before = one_off.screener.bases.screened(plan.base or "").result
    if reason := after.measurement.unreadable:
        raise UnreadableError(f"{after.checkpoint}: {reason}")
    assert before
    return before, after


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """llama.cpp goes by a GGUF file's own settings, whatever config lies beside it."""
    if checkpoint.weights.layout == "gguf":
        checkpoint = replace(checkpoint, config=checkpoint.weights.config, config_folder=None)
    return behaviour_of(checkpoint)
