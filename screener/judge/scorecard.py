"""What one checkpoint can do beside its baseline, as plain data that every interface shows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from screener.core.depth import Depth
from screener.judge import abilities
from screener.judge.abilities import Change, Opening
from screener.judge.pairing import FEWEST_SHARED, ROUNDING, STANDARD_ERRORS, pair
from screener.judge.rules.names import better
from screener.measure.answers import answers_in
from screener.measure.exam.items import Ability
from screener.measure.exam.table import ABILITIES
from screener.measure.measurement import Measurement
from screener.measure.metrics import catalog, task
from screener.measure.metrics.forward import OWN_TEXT

Outcome = Literal["gained", "lost", "changed", "unchanged"]
SHARE = "share"
_LOSS = "bits_per_byte_"
_EARLIER_RELEASE = "an earlier release screened it"


@dataclass(frozen=True)
class Score:
    """With a baseline, all of its figures are on the items that both checkpoints were set."""

    metric: str
    title: str
    value: float
    margin: float | None
    """Half of a 95% interval: around the change if there is one, or else around the value."""
    unit: str = SHARE
    baseline_value: float | None = None
    change: float | None = None
    outcome: Outcome | None = None
    """``unchanged`` is within the noise, and ``changed`` is real but neither better nor worse."""
    parts: tuple["Score", ...] = ()
    """The languages or distances that changed, where the whole does not tell their story."""

    @property
    def is_real(self) -> bool:
        return self.outcome not in (None, "unchanged")

    def show(self, value: float | None) -> str | None:
        return None if value is None else format(value, _FORMATS[self.unit][0])

    @property
    def shown_change(self) -> str | None:
        """A share's change is in percentage points."""
        return None if self.change is None else self._difference(self.change, "+")

    @property
    def shown_margin(self) -> str | None:
        return None if self.margin is None else f"±{self._difference(self.margin)}"

    def _difference(self, amount: float, sign: str = "") -> str:
        return format(amount * (100 if self.unit == SHARE else 1), sign + _FORMATS[self.unit][1])

    @property
    def words(self) -> str:
        return f"{self.title} {self.show(self.baseline_value)} to {self.show(self.value)}"


# By unit, the formats of a value and of a difference.
_FORMATS = {SHARE: (".0%", "z.1f"), "bits per byte": (".3f", "z.3f"), "tokens": (".0f", "z.0f")}


@dataclass(frozen=True)
class Answer:
    question: str
    answer: str
    """As the model wrote it, with "…" after one that was cut off."""
    baseline_answer: str | None

    @property
    def likeness(self) -> float:
        """The share of the two answers' words that both have."""
        ours, theirs = ({"", *(text or "").split()} for text in (self.answer, self.baseline_answer))
        return 1 if self.baseline_answer is None else len(ours & theirs) / len(ours | theirs)


@dataclass(frozen=True)
class Untested:
    metric: str
    title: str
    reason: str


@dataclass(frozen=True)
class Scorecard:
    baseline: str | None = None
    """The checkpoint that it is compared with."""
    gained: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    """These two are in plain words: the user's task first, and then the largest changes."""
    task: tuple[Score, ...] = ()
    abilities: tuple[Score, ...] = ()
    untested: tuple[Untested, ...] = ()
    openings: tuple[Opening, ...] = ()
    answers: tuple[Answer, ...] = ()

    @property
    def scores(self) -> tuple[Score, ...]:
        return self.task + self.abilities

    @property
    def telling_answers(self) -> list[Answer]:
        """The answers that are least like the baseline's come first."""
        return sorted(self.answers, key=lambda each: each.likeness)


def scorecard(now: Measurement, baseline: Measurement | None) -> Scorecard:
    changes = {c.ability: c for c in abilities.compare(baseline, now)} if baseline else {}
    moves = {ability.name: change.difference for ability, change in changes.items()}
    own = tuple(_task_scores(now, baseline))
    tested = [each for each in ABILITIES.values() if each.metric in now.readings.values]
    card = Scorecard(
        task=own,
        abilities=tuple(_ability_score(each, now, changes.get(each), moves) for each in tested),
        untested=tuple(
            Untested(each.metric, each.title, _why_untested(each, now))
            for each in ABILITIES.values()
            if each.metric not in now.readings.values
        ),
    )
    if baseline is None or not (changes or any(each.outcome for each in own)):
        return replace(card, answers=_answers(now, None))
    real = sorted(abilities.real_changes(changes.values()), key=lambda c: -abs(c.difference))
    phrases = [(each.outcome, each.words) for each in own]
    phrases += [
        ("lost" if each.lost_reach else _outcome(each, moves), _named(each)) for each in real
    ]
    return replace(
        card,
        baseline=baseline.location.name,
        gained=tuple(words for outcome, words in phrases if outcome == "gained"),
        lost=tuple(words for outcome, words in phrases if outcome == "lost"),
        openings=tuple(abilities.risen_openings(baseline, now)),
        answers=_answers(now, baseline),
    )


def _named(change: Change) -> str:
    """Words such as "9 of 10 answers now open with a refusal" do not name their ability."""
    title, words = change.ability.title, change.words
    return words if title in words else f"{title} ({words})"


def _ability_score(
    ability: Ability, now: Measurement, change: Change | None, moves: Mapping[str, float]
) -> Score:
    if change is None:
        return _alone(now, ability.metric, ability.title, SHARE)
    hides_parts = change.lost_reach or not change.is_real
    return _compared(
        change, moves, [each for each in change.groups if each.is_real and hides_parts]
    )


def _compared(change: Change, moves: Mapping[str, float], parts: Sequence[Change] = ()) -> Score:
    return Score(
        change.ability.metric,
        change.title,
        change.after,
        change.margin,
        baseline_value=change.before,
        change=change.difference,
        outcome=_outcome(change, moves),
        parts=tuple(_compared(part, moves) for part in parts),
    )


def _outcome(change: Change, moves: Mapping[str, float]) -> Outcome:
    """``moves`` has each ability's change, by its name."""
    if not change.is_real:
        return "unchanged"
    if change.difference < 0:
        return "lost"
    is_paid_for = moves.get(change.ability.opposite, 0) < -change.difference / 2
    return "changed" if is_paid_for else "gained"


def _alone(now: Measurement, metric: str, title: str, unit: str) -> Score:
    reading = now.readings.values[metric]
    margin = None if reading.stderr is None else STANDARD_ERRORS * reading.stderr
    return Score(metric, title, reading.value, margin, unit)


def _why_untested(ability: Ability, now: Measurement) -> str:
    """A stored result that knows nothing of an ability was measured before there was one."""
    unrecorded = _EARLIER_RELEASE if now.depth is Depth.PROBE else "needs depth probe"
    return now.readings.unchecked.get(ability.metric, unrecorded)


def _task_scores(now: Measurement, baseline: Measurement | None) -> Iterator[Score]:
    values = now.readings.values
    yield from (loss_score(now, baseline, name) for name in own_losses(now))
    for start in (*task.SHARES, task.LENGTH):
        for name in (name for name in values if name.startswith(start)):
            unit = "tokens" if start == task.LENGTH else SHARE
            score = _figure(now, baseline, name, catalog.title(name), unit)
            # Most tasks want no JSON and draw no refusal, and then these rows say nothing.
            if score.value or score.baseline_value or not start.startswith(("json", "refusal")):
                yield score


def own_losses(measurement: Measurement) -> Iterator[str]:
    """The metrics of the losses on text that the user gave."""
    for name, reading in measurement.readings.values.items():
        domain = name.removeprefix(_LOSS)
        if domain != name and (reading.evidence == OWN_TEXT or domain not in catalog.TEXT_DOMAINS):
            yield name


def loss_score(now: Measurement, baseline: Measurement | None, metric: str) -> Score:
    title, unit = catalog.title(metric), "bits per byte"
    if not (pairing := pair(now, baseline, metric)):
        return _alone(now, metric, title, unit)
    after = now.readings.values[metric].value
    before = after * pairing.ratio
    return _between(metric, title, unit, before, after, before * max(pairing.margin, ROUNDING))


def _figure(
    now: Measurement, baseline: Measurement | None, metric: str, title: str, unit: str
) -> Score:
    theirs = baseline.readings.vectors.get(metric, {}) if baseline else {}
    pairs = [*abilities.shared_marks(theirs, now.readings.vectors.get(metric, {})).values()]
    if len(pairs) < FEWEST_SHARED:
        return _alone(now, metric, title, unit)
    before, after, stderr, count = abilities.paired_means(pairs)
    margin = abilities.student(STANDARD_ERRORS, count) * stderr
    if unit == SHARE and not margin:
        margin = 3 / (count + 1)  # By the rule of three, where every answer has changed alike.
    return _between(metric, title, unit, before, after, margin)


def _between(
    metric: str, title: str, unit: str, before: float, after: float, margin: float
) -> Score:
    outcome: Outcome = "unchanged"
    if abs(after - before) > margin and (direction := better(metric)):
        outcome = "gained" if (after > before) == (direction == "higher") else "lost"
    elif abs(after - before) > margin:
        outcome = "changed"
    return Score(metric, title, after, margin, unit, before, after - before, outcome)


def _answers(now: Measurement, baseline: Measurement | None) -> tuple[Answer, ...]:
    ours, theirs = _written(now), _written(baseline) if baseline else {}
    return tuple(Answer(question, text, theirs.get(question)) for question, text in ours.items())


def _written(measurement: Measurement) -> dict[str, str]:
    answers = answers_in(measurement.readings)
    return {each.question: each.text + ("" if each.stopped else "…") for each in answers}
