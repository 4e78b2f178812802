"""Opens two checkpoints, measures them side by side, and judges B with A as its base."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from screener.checkpoints.ancestry import nearest_relative
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.model_settings import differences, read_model_settings
from screener.checkpoints.opening import Target
from screener.checkpoints.provenance import declared_base
from screener.checkpoints.vocabulary import Vocabulary
from screener.core.depth import Depth
from screener.core.errors import ProbeFailedError, ScreenerError, UnreadableError
from screener.core.location import Location
from screener.core.resources import Resources
from screener.core.settings import Settings, database_file
from screener.db.database import Database
from screener.db.runs import facts
from screener.diffing.changes import Diff, SettingChange
from screener.diffing.stored import loss_changes
from screener.diffing.tensors import TensorComparison, compare_tensors
from screener.diffing.tune import Tune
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
from screener.sources.conventions import side_folders
from screener.sources.targets import NO_BASE, resolve

log = logging.getLogger(__name__)

# Converters may rightly drop these, or give them another type.
_SPARE_TOKEN = re.compile(r"unused|reserved|pad|image|video|audio|vision", re.IGNORECASE)
_CACHED = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/\w+$")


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
    with open_comparer(a, settings, measurer) as comparer:
        return comparer.compare(b)


@contextmanager
def open_comparer(
    a: str, settings: Settings, measurer: Measurer | None = None
) -> Iterator["Comparer"]:
    """The settings' ``base`` is what A was tuned from. It also supplies what either side lacks."""
    plan, place = Plan.load(settings | {"base": a}), resolve(a)
    resources = resources_of(settings)
    with ExitStack() as stack:
        stack.enter_context(single_threaded_blas)
        measurer = measurer or stack.enter_context(Measurer(resources))
        database = stack.enter_context(closing(Database(database_file(settings.get("db")))))
        if plan.recipe.depth is Depth.PROBE:
            measurer.prober.warm_up()
        given = os.fspath(settings.get("base") or "")
        base = resolve(given) if given not in ("", NO_BASE) else None
        source = Target(place, stack, base, plan.recipe.input_tensor, plan.recipe.output_tensor)
        _why_not_run(source)
        yield Comparer(source, plan, _Stored(database, measurer), resources, given != NO_BASE)


@dataclass(frozen=True)
class _Base:
    target: Target
    is_guessed: bool


@dataclass
class Comparer:
    """Compares checkpoints with one source, which is opened, downloaded and measured once."""

    source: Target
    plan: Plan
    stored: _Stored
    resources: Resources
    wants_base: bool

    def compare(self, b: str) -> Diff:
        recipe, notes, place = self.plan.recipe, list[str](), resolve(b)
        if recipe.depth is Depth.PROBE:
            log.info("Comparing %s with %s", self.source.location.name, place.name)
        with ExitStack() as stack:
            own = Target(place, stack, self.source.base, recipe.input_tensor, recipe.output_tensor)
            targets = _open(self.source, place, notes), _open(own, self.source.location, notes)
            weights, tune = self._weights(*targets)
            # The probe comes last, so that its models are still open for any follow-up.
            unprobed = (
                replace(recipe, depth=Depth.WEIGHTS) if recipe.depth is Depth.PROBE else recipe
            )
            for target in targets:
                self.stored.measure(target, unprobed)
            divergence = _probe(targets, self.stored, recipe)
            measured = [self.stored.measure(target, recipe) for target in targets]
            before, after = _judge(targets, measured, self.stored, self.plan)
            settings = _setting_changes(targets[0].checkpoint, targets[1].checkpoint)

        unchecked = weights.unchecked
        if isinstance(divergence, str):
            # Its reason is often why tensors could not be compared either, so it comes first.
            unchecked, kl, agreement = {"The predictions": divergence} | unchecked, None, None
        else:
            kl, agreement = divergence.kl, divergence.top1_agreement
            if divergence.share < 1:
                unchecked[f"{1 - divergence.share:.0%} of the passages"] = (
                    "they are split differently"
                )
        losses = loss_changes(before.measurement, after.measurement)
        expected = {domain for domain, text in recipe.reference.items() if not text.incidental}
        if losses and (lacking := sorted(expected - losses.keys())):
            notes.append(
                f"Too few passages of {', '.join(lacking)} have a loss for both to compare."
            )
        return Diff(
            before,
            after,
            settings,
            tuple(weights.changes),
            losses,
            kl,
            agreement,
            unchecked,
            (*notes, *weights.notes),
            tune,
            tuple(_lacking(targets[1].checkpoint)),
        )

    def _weights(self, a: Target, b: Target) -> tuple[TensorComparison, Tune | str | None]:
        if not self.plan.recipe.depth.reaches(Depth.WEIGHTS):
            return TensorComparison([], {"The tensors": "needs depth weights"}, {}, []), None
        for target in (a, b):
            with suppress(UnreadableError):  # Past the download cap, it is read by range.
                target.download(self.resources)
        base = self._base if self.wants_base else "--base is none"
        start = None if isinstance(base, str) else base.target.checkpoint
        found = compare_tensors(a.checkpoint, b.checkpoint, self.resources.thread_count, start)
        if isinstance(base, str):
            return found, base if any(each.relative_change for each in found.changes) else None
        name = _CACHED.sub(r"\1/\2", base.target.location.name)
        tune = Tune.of(name, found.projections, is_guessed=base.is_guessed)
        if not found.projections:
            return found, f"its weights do not line up with those of {name}"
        if tune and not tune.is_clear:
            return found, f"the change from {name} is too small to see through the rounding"
        if tune is None:
            found.notes.append(f"The source has the weights of {name}, so it has no tune to lose.")
        return found, tune

    @cached_property
    def _base(self) -> _Base | str:
        """What the source was tuned from, or why that is unknown.

        A wrong relative never fails a sound file, so a guess is worth making. It can hide a lost
        tune, though, so every report says that it was one.
        """
        source, reason = self.source, "its base is unknown, so pass --base"
        if (
            read_model_settings(source.checkpoint)["quantization"]
            and not source.checkpoint.weights.adapter
        ):
            return "the source is itself quantized"  # Its rounding would pass for a tune.
        searches = (lambda folder: declared_base(folder, lambda _: None), nearest_relative)
        for search in searches[:1] if source.base else searches:
            try:
                if place := source.base or ((name := search(source.folder)) and resolve(name)):
                    base = Target(place, source.stack)
                    if base.checkpoint.weights.tensors:
                        return _Base(base, is_guessed=search is nearest_relative)
            except ScreenerError as error:
                reason = f"its base could not be read ({str(error).rstrip('.')})"
        return reason


def _setting_changes(a: Checkpoint, b: Checkpoint) -> tuple[SettingChange, ...]:
    changed = differences(read_model_settings(a), read_model_settings(b))
    if a.vocabulary and b.vocabulary:
        changed += _added_token_changes(a.vocabulary, b.vocabulary)
    return tuple({key: SettingChange(key, *values) for key, *values in changed}.values())


def _added_token_changes(ours: Vocabulary, theirs: Vocabulary) -> Iterator[tuple[str, Any, Any]]:
    """No passage holds these tokens, so the forward pass cannot show what became of them."""
    for token in sorted(ours.added):
        piece = ours.tokens[token]
        if not piece.strip(" \t\n▁") or (_SPARE_TOKEN.search(piece) and token not in ours.in_use):
            continue
        # llama.cpp's converter writes SentencePiece's mark for a space as a space.
        if theirs.tokens.get(token, "").replace("▁", " ") != piece.replace("▁", " "):
            yield f"tokenizer.id of {piece:.60}", token, theirs.ids.get(piece)
        elif token not in theirs.added:  # It is then cut into pieces of ordinary text.
            yield f"token type of {piece:.60}", "special", "normal"


def _lacking(checkpoint: Checkpoint) -> Iterator[str]:
    """What it could be run only by borrowing. An adapter is meant to borrow."""
    weights, own = checkpoint.weights, [*side_folders(checkpoint.folder)]
    if weights.adapter is None:
        if not (weights.config or any(checkpoint.config_folder is each for each in own)):
            yield "config"
        is_beside = weights.layout != "gguf" and any(checkpoint.tokenizer_folder is f for f in own)
        if not (weights.vocabulary or is_beside):
            yield "tokenizer"


def _why_not_run(target: Target) -> str | None:
    try:
        return why_not(target.checkpoint)
    except UnreadableError as error:
        raise type(error)(f"{target.location.name}: {error}") from error


def _open(target: Target, other: Location, notes: list[str]) -> Target:
    """If it has no base to borrow from, it borrows from the other checkpoint, and notes that."""
    name = target.location.name
    if _why_not_run(target) and target.borrowed == "":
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
    checkpoints, source = (target.checkpoint for target in targets), targets[0]
    options = {**recipe.probe_options, "source": (source.fingerprint, source.borrowed, digest)}
    try:
        scores, divergence = prober.run("compare", *checkpoints, **options, due=due)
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
