"""Measures a checkpoint further when its verdict calls for it.

If the verdict depends on which text or items were read, more are read, by the checkpoint and by its
baselines. If a tune has ended, the line from its base is walked. If a finding quotes sample
answers, the model answers a few questions. Each adds a stage to that checkpoint alone and changes
no mean, so a run's values remain one series.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from screener.core.errors import ChangedError, GoneError, TransientError, UnreadableError
from screener.judge.entry import BaseRef, Entry
from screener.judge.judge import ASKS_FOR_ANSWERS, has_line
from screener.judge.rules.policy import Policy
from screener.measure.assembly import assemble
from screener.measure.exam.table import ABILITIES
from screener.measure.measurement import Measurement, Stage
from screener.measure.measurer import current_fingerprint
from screener.measure.metrics.chat import SAMPLE_ANSWERS
from screener.measure.metrics.forward import closer_look_at
from screener.measure.metrics.line import TAKEN
from screener.measure.readings import Readings
from screener.measure.recipe import Line, Recipe, digest_of

log = logging.getLogger(__name__)

CANNOT_READ = (UnreadableError, TransientError, GoneError)
"""The errors that end one checkpoint of a batch, and not the batch."""

_TOKENS = 8000  # Enough for all of the built-in text.
_LOSS = "bits_per_byte_"


@dataclass(frozen=True)
class CloserLook:
    recipe: Recipe
    policy: Policy
    measure: Callable[[Measurement, Recipe], Measurement]
    """Measures the same checkpoint under another recipe."""
    preview: Callable[[Measurement, BaseRef], Iterable[Entry]]
    """Judges a save, with its doubts, and stores nothing. It may add the steps that follow."""
    stop: threading.Event = field(default_factory=threading.Event)
    stored_stages: Callable[[Measurement], Sequence[Stage]] = lambda _: ()
    """Those of a save that was read back from the store, with any that were added to it."""
    always_line: bool = False

    def take(self, save: Measurement, base: BaseRef) -> list[tuple[Measurement, BaseRef]]:
        """Returns the save, with any stages that were added to it.

        The daemon screens a backlog from the newest step down, so a save may put later verdicts in
        doubt by becoming their baseline. Those that were then measured further follow it.
        """
        key = save.location.key
        found = {key: (save, base)}
        looks = (
            (self._has_more_text, self._probe_more),
            (lambda _: bool(base.target and save.readings.get("probe_tokens")), self._walk_line),
            (self._can_answer, self._ask),
        )
        for is_possible, look in looks:
            for entry in self.preview(*found[key]) if is_possible(save) else ():
                place = entry.measurement.location.key
                try:
                    if more := look(found.get(place, (entry.measurement,))[0], entry):
                        found[place] = more, entry.base
                except CANNOT_READ:  # An alert on the first look is better than none.
                    if self.stop.is_set():
                        raise
        if self.always_line and TAKEN not in found[key][0].readings.values:
            log.warning(
                "%s has no headroom figure: that needs a base and a probe.", save.location.name
            )
        return list(found.values())

    def _has_more_text(self, save: Measurement) -> bool:
        """A budget that the user has set is never exceeded."""
        return bool(save.readings.get("probe_tokens")) and not self.recipe.probe_tokens

    def _probe_more(self, save: Measurement, judged: Entry) -> Measurement | None:
        # Deleted baselines are left out even if their longer probes are stored, so that other
        # owners' measurements can save time but never change the verdict.
        doubted = {doubt.baseline.fingerprint: doubt.baseline for doubt in judged.doubts}
        baselines = list(filter(_still_exists, doubted.values()))
        if all(_was_probed_with(save, each) for each in baselines) or not _still_exists(save):
            return None
        log.info("%s is near a rule's bar, so it is tested further.", save.location.name)
        stages = self._stages(save, self.recipe)
        probes: list[Stage] = []
        longer = self._longer({doubt.metric for doubt in judged.doubts})
        for each in (save, *baselines):
            probes += self._stages(each, longer)
            if not probes[-1].readings.get("probe_tokens"):
                return None
        return self._assemble(save, *stages, _join(stages[-1].readings, *probes))

    def _longer(self, metrics: set[str]) -> Recipe:
        """Only the abilities and the texts that are in doubt are read again."""
        doubted = [each for each in ABILITIES.values() if each.metric in metrics]
        others = metrics - {each.metric for each in doubted}
        domains = {each.domain for each in doubted} | set(map(_text_of, others))
        texts = {n: text for n, text in self.recipe.reference.items() if domains & {n, ""}}
        return replace(
            self.recipe,
            probe_tokens=_TOKENS,
            abilities=tuple(each.name for each in doubted),
            reference=texts,
        ).only("probe")

    def _walk_line(self, save: Measurement, judged: Entry) -> Measurement | None:
        origin, is_wanted = judged.origin, judged.wants_line or self.always_line
        if not (is_wanted and origin and origin.readings.get("probe_tokens")):
            return None
        if has_line(save, origin, judged.domain) or not all(map(_still_exists, (save, origin))):
            return None
        log.info("Testing %s with its update scaled down and up.", save.location.name)
        line = Line(origin.location, origin.fingerprint, judged.domain)
        return self._add(save, replace(self.recipe, line=line).only("line"))

    def _can_answer(self, save: Measurement) -> bool:
        readings = save.readings
        return (
            ASKS_FOR_ANSWERS in self.policy.names
            and bool(readings.get("has_chat_template") and readings.get("probe_tokens"))
            and readings.get("template_broken") == 0
            and not readings.get("nonfinite_outputs")
        )

    def _ask(self, save: Measurement, judged: Entry) -> Measurement | None:
        is_wanted = judged.wants_answers and SAMPLE_ANSWERS not in save.readings.values
        if not (is_wanted and self._can_answer(save) and _still_exists(save)):
            return None
        log.info("%s has a finding, so it is asked a few questions.", save.location.name)
        return self._add(save, self.recipe.only("answers"))

    def _add(self, save: Measurement, follow_up: Recipe) -> Measurement:
        stages = save.stages or self.stored_stages(save) or self._stages(save, self.recipe)
        # A line from a former base gives way to the new one.
        kept = (s for s in stages if not (follow_up.line and TAKEN in s.readings.values))
        return self._assemble(save, *kept, *self._stages(save, follow_up))

    def _stages(self, save: Measurement, recipe: Recipe) -> tuple[Stage, ...]:
        again = self.measure(save, recipe)
        if again.fingerprint != save.fingerprint or not again.stages:
            raise ChangedError(f"{save.location.name} has changed since it was measured.")
        return again.stages

    def _assemble(self, save: Measurement, *stages: Stage) -> Measurement:
        return assemble(save.location, self.recipe, stages).described_as(save.description)


def _text_of(metric: str) -> str:
    """The domain that a metric is taken on, or "" if that is not known."""
    if metric.startswith("hidden_dispersion"):
        return "prose"
    return metric.removeprefix(_LOSS) if metric.startswith(_LOSS) else ""


def _still_exists(save: Measurement) -> bool:
    with suppress(*CANNOT_READ):
        return current_fingerprint(save.location) == save.fingerprint
    return False


def _was_probed_with(save: Measurement, other: Measurement) -> bool:
    prefix = closer_look_at(other.fingerprint, "")
    return any(name.startswith(prefix) for name in save.readings.vectors)


def _join(first_look: Readings, own: Stage, *others: Stage) -> Stage:
    """One stage that holds all of these longer probes, and is keyed by the content of them all."""
    first, more = (each.values["probe_tokens"] for each in (first_look, own.readings))
    readings = Readings({"probe_tokens": replace(first, value=first.value + more.value)})
    for stage in (own, *others):
        for name, vector in stage.readings.vectors.items():
            readings.record_vector(closer_look_at(stage.fingerprint, name), vector)
    contents = sorted((stage.fingerprint, stage.borrowed or "") for stage in others)
    return replace(own, recipe=digest_of(own.recipe, contents), readings=readings, bytes_read=0)
