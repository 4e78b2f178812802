"""Which abilities have fallen from their best, and which the model's own files promise in vain."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from screener.core.text import listed
from screener.judge import abilities
from screener.judge.abilities import Change
from screener.judge.pairing import wobble
from screener.judge.rules.names import better
from screener.judge.subject import Subject
from screener.measure.exam.items import Ability
from screener.measure.exam.table import ABILITIES
from screener.measure.measurement import Measurement
from screener.measure.metrics.derived import FALL
from screener.measure.readings import Reading

# A score below this is too low for a share of it to mean much.
_LEAST_SCALE = 0.4
# This is wide, because the best of many saves is also the luckiest.
_LUCKY_ERRORS, _MOST_LUCK = 3, 0.3
_TASK = {
    "preference_accuracy_": "right choices on {}",
    "exact_share_": "exact answers on {}",
    "json_share_": "valid JSON on {}",
    "refusal_share_": "{} prompts that it does not refuse",
}
_MOST_NAMED = 3
_NO_FALL = "no ability fell by more than its noise"


@dataclass(frozen=True, eq=False)
class Fall:
    """An ability, or one of its languages or distances, that scores less than it did."""

    metric: str
    change: Change
    whole: Change
    baseline: Measurement
    wobble: float
    """How far the run's own scores swing from step to step, as a share."""

    @property
    def is_real(self) -> bool:
        change = self.change
        noise = math.hypot(change.margin, self.wobble * change.before)
        return change.is_real and -change.difference > noise

    @property
    def size(self) -> float:
        return self._share(0) if self.is_real else 0

    @property
    def least(self) -> float:
        """With ``most``, the range in which further items would be likely to put its size."""
        return self._share(-self.change.stderr) if self.is_real else 0

    @property
    def most(self) -> float:
        return self._share(min(self.change.stderr, -self.change.difference / 3))

    @property
    def words(self) -> str:
        return (self.whole if self.whole.lost_reach else self.change).words

    def _share(self, error: float) -> float:
        change = self.change
        scale = max(change.before, _LEAST_SCALE) * change.ability.leeway
        return max(0, error - change.difference) / scale


def find_falls(subject: Subject) -> list[Fall] | None:
    """From the base or the run's best, the largest first. None if nothing could be compared."""
    now, falls, compared = subject.entry.measurement, [], False
    for ability in ABILITIES.values():
        best = found.measurement if (found := subject.baseline("best", ability.metric)) else None
        if best and (whole := abilities.compare_one(ability, best, now)):
            compared, swing = True, wobble(subject.levels(ability.metric))
            parts = (whole, *whole.groups) if _has(best, ability) else ()
            falls += [
                Fall(ability.metric, p, whole, best, swing) for p in parts if p.difference < 0
            ]
    falls += _task_falls(subject)
    return sorted(falls, key=lambda fall: -fall.size) if compared or falls else None


def _task_falls(subject: Subject) -> Iterator[Fall]:
    """The shares of the user's own task count as abilities. They are held to the base alone."""
    now = subject.entry.measurement
    for metric in now.readings.values:
        start = next((start for start in _TASK if metric.startswith(start)), None)
        if start and (found := subject.baseline("base", metric)) and (base := found.measurement):
            marks = [each.readings.vectors.get(metric, {}) for each in (base, now)]
            if better(metric) == "lower":
                marks = [{label: 1 - mark for label, mark in each.items()} for each in marks]
            ability = Ability(metric, _TASK[start].format(metric.removeprefix(start)), "")
            if (change := abilities.compare_marks(ability, *marks)) and change.difference < 0:
                yield Fall(metric, change, change, base, 0)


def fall_sizes(
    falls: Sequence[Fall], size: Callable[[Fall], float] = attrgetter("size")
) -> dict[str, float]:
    skills = (fall for fall in falls if not fall.change.ability.is_style)
    return {FALL: max(map(size, falls), default=0), "skill_fall": max(map(size, skills), default=0)}


def worst_of(falls: Sequence[Fall]) -> list[Fall]:
    """One for each of the few abilities that fell about as far as any."""
    worst: dict[Ability, Fall] = {}
    for fall in falls:
        if fall.size > falls[0].size / 2:
            worst.setdefault(fall.change.ability, fall)
    return [*worst.values()][:_MOST_NAMED]


def ability_changes(
    now: Measurement, base: Measurement | None, falls: Sequence[Fall] | None
) -> dict[str, Reading]:
    found, lacking, worst = {}, dict(_shortfalls(now)), worst_of(falls or ())
    for ability, _ in _shortfalls(base) if base else ():
        lacking.pop(ability, None)  # A tune cannot be blamed for what its base never had.
    if any(ability.metric in now.readings.values for ability in ABILITIES.values()):
        found["unkept_promises"] = Reading(len(lacking), evidence="; ".join(lacking.values()))
        found["ability_suspects"] = _suspects([*(fall.change.ability for fall in worst), *lacking])
    if falls is not None:
        titles = [fall.change.ability.title for fall in worst]
        found["fallen_abilities"] = Reading(len(titles), evidence=listed(titles))
        evidence = _in_words(worst, now) or "; ".join(lacking.values()) or _NO_FALL
        found |= {
            name: Reading(size, evidence=evidence) for name, size in fall_sizes(falls).items()
        }
    if base and (changes := abilities.compare(base, now)):
        largest = max(abs(part.difference) for c in changes for part in (c, *c.groups))
        found["ability_change_from_base"] = Reading(largest)
    return found


def _has(measurement: Measurement, ability: Ability) -> bool:
    """Whether it clearly does better than guessing. Lucky guesses are nothing to lose."""
    score = measurement.readings.values[ability.metric]
    luck = min(_LUCKY_ERRORS * (score.stderr or 0), _MOST_LUCK)
    return not ability.guess or score.value - luck > ability.guess


def _shortfalls(measurement: Measurement) -> Iterator[tuple[Ability, str]]:
    for ability in ABILITIES.values():
        if (marks := abilities.marks_of(measurement, ability)) and (
            why := ability.shortfall(marks)
        ):
            yield ability, why


def _suspects(harmed: Iterable[Ability]) -> Reading:
    sentences = dict.fromkeys(ability.suspects for ability in harmed if ability.suspects)
    return Reading(len(sentences), evidence=" ".join(sentences))


def _in_words(worst: Sequence[Fall], now: Measurement) -> str:
    phrases = [fall.words for fall in worst]
    in_openings = next((fall for fall in worst if fall.change.ability.by_opening), None)
    if in_openings and (risen := abilities.risen_openings(in_openings.baseline, now)):
        phrases.append(f"more answers open with {abilities.openings_in_words(risen)}")
    return "; ".join(phrases)
