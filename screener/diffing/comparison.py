"""Opens two checkpoints, measures them side by side, and judges B with A as its base."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import cast

from screener.checkpoints.model_settings import differences, read_model_settings
from screener.checkpoints.opening import Target
from screener.core.depth import Depth
from screener.core.errors import ProbeFailedError, UnreadableError
from screener.core.location import Location
from screener.core.settings import Settings, database_file
from screener.db.database import Database
from screener.db.runs import facts
from screener.diffing.changes import Diff, SettingChange, TensorChange
from screener.diffing.stored import loss_changes
from screener.diffing.tensors import compare_tensors
from screener.judge.entry import BaseRef, Entry
from screener.judge.fold import Criteria, judge_entries, judge_run
from screener.judge.judgement import Result
from screener.measure.faults.structure import why_unloadable
from screener.measure.geometry.blas import single_threaded_blas
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import Measurer, blank_stage
from screener.measure.probe.contents import why_not
from screener.measure.probe.prober import Divergence
from screener.measure.recipe import Recipe
from screener.measure.stages import add_answers
from screener.screening.closer_look import CloserLook
from screener.screening.plan import Plan, resources_of
from screener.sources.targets import NO_BASE, resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stored:
    """Measures only what the store lacks, and adds that to it."""

    database: Database
    measurer: Measurer

    def stages(self, target: Target, recipe: Recipe) -> list[Stage]:
        with self.database.transaction() as connection:
            found = facts.find(connection, target.fingerprint, recipe.stages.values())
        return [stage for stage in found if stage.borrowed == target.borrowed]

    def measure(self, target: Target, recipe: Recipe) -> Measurement:
        measured = self.measurer.measure_target(target, recipe, self.stages(target, recipe))
        self.add([stage for stage in measured.stages if not stage.worth_retrying])
        return measured

    def add(self, stages: Sequence[Stage]) -> None:
        with self.database.transaction() as connection:
            facts.save(connection, stages)


def compare(a: str, b: str, settings: Settings, measurer: Measurer | None = None) -> Diff:
    """The settings' ``base`` only supplies what either lacks: weights, a config or a tokenizer."""
    plan, places = Plan.load(settings | {"base": a}), [resolve(a), resolve(b)]
    recipe, given = plan.recipe, os.fspath(settings.get("base") or NO_BASE)
    base = None if given == NO_BASE else resolve(given)
    resources = resources_of(settings)
    notes: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(single_threaded_blas)
        measurer = measurer or stack.enter_context(Measurer(resources))
        database = stack.enter_context(closing(Database(database_file(settings.get("db")))))
        stored = _Stored(database, measurer)
        if recipe.depth is Depth.PROBE:
            log.info("Comparing %s with %s", *(place.name for place in places))
            measurer.prober.warm_up()
        targets = [
            _open(
                Target(place, stack, base, recipe.input_tensor, recipe.output_tensor), other, notes
            )
            for place, other in zip(places, reversed(places), strict=True)
        ]
        checkpoints = targets[0].checkpoint, targets[1].checkpoint
        tensors: list[TensorChange] = []
        unchecked = {"The tensors": "needs depth weights"}
        if recipe.depth.reaches(Depth.WEIGHTS):
            for target in targets:
                with suppress(UnreadableError):  # Past the download cap, it is read by range.
                    target.download(resources)
            tensors, unchecked = compare_tensors(*checkpoints, resources.thread_count)
        # The probe comes last, so that its models are still open for any follow-up.
        unprobed = replace(recipe, depth=Depth.WEIGHTS) if recipe.depth is Depth.PROBE else recipe
        for target in targets:
            stored.measure(target, unprobed)
        divergence = _probe(targets, stored, recipe)
        measured = [stored.measure(target, recipe) for target in targets]
        before, after = _judge(targets, measured, stored, plan)
        changed = differences(*map(read_model_settings, checkpoints))

    if isinstance(divergence, str):
        unchecked["The predictions"], kl, agreement = divergence, None, None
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


def _open(target: Target, other: Location, notes: list[str]) -> Target:
    """If it has no base to borrow from, it borrows from the other checkpoint, and notes that."""
    name = target.location.name
    try:
        cannot_run = why_not(target.checkpoint)
    except UnreadableError as error:
        raise type(error)(f"{name}: {error}") from error
    if cannot_run and target.borrowed == "":
        with suppress(UnreadableError):
            if not why_not((second_try := replace(target, base=other)).checkpoint):
                part = "base" if second_try.checkpoint.weights.adapter else "config or tokenizer"
                notes.append(f"{name} took its {part} from {other.name}. --base names another.")
                return second_try
    return target


def _probe(targets: Sequence[Target], stored: _Stored, recipe: Recipe) -> Divergence | str:
    """The divergence, or why the two cannot be run together. The same passes give their probes."""
    if recipe.depth is not Depth.PROBE:
        return "needs depth probe"
    for target in targets:
        if reason := why_not(target.checkpoint) or why_unloadable(target.checkpoint):
            return f"{target.location.name}: {reason}"
    digest, prober = recipe.stages["probe"], stored.measurer.prober
    due = [all(s.recipe != digest for s in stored.stages(each, recipe)) for each in targets]
    checkpoints = (target.checkpoint for target in targets)
    try:
        scores, divergence = prober.run("compare", *checkpoints, **recipe.probe_options, due=due)
    except (ProbeFailedError, UnreadableError) as error:
        return str(error)
    for target, readings in zip(targets, scores, strict=True):
        if readings:
            add_answers(readings, target.checkpoint, recipe, prober)
            stored.add([replace(blank_stage(target, recipe, "probe"), readings=readings)])
    return cast("Divergence | str", divergence)


def _judge(
    targets: Sequence[Target], measured: Sequence[Measurement], stored: _Stored, plan: Plan
) -> tuple[Result, Result]:
    """As in any screening, B gets a closer look near a bar, and answers if a finding wants them."""
    (a, b), criteria = measured, plan.ledger.criteria
    # A is only B's source here, and not a base from which training should have moved it.
    rules = tuple(rule for rule in criteria.policy.rules if rule.name != "equals_base")
    criteria = replace(criteria, policy=replace(criteria.policy, rules=rules))
    base = None if a.location.key == b.location.key else a
    places = {target.location.key: target for target in targets}

    def measure(save: Measurement, recipe: Recipe) -> Measurement:
        return stored.measure(places[save.location.key], recipe)

    def preview(save: Measurement, _: BaseRef) -> list[Entry]:
        return judge_entries([save], criteria, base, doubting=True)

    closer = CloserLook(plan.recipe, criteria.policy, measure, preview, always_line=plan.headroom)
    [(b, _)] = closer.take(b, BaseRef(a.location.name))
    [after] = judge_run([b], criteria, base)
    return judge_run([a], Criteria(criteria.policy))[0], after
