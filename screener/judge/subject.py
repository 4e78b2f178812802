"""One checkpoint as a rule sees it: the value of each name, found when it is first asked for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from screener.judge.base import Base
from screener.judge.baselines import Baseline, Baselines
from screener.judge.entry import Entry
from screener.judge.judgement import Comparison
from screener.judge.pairing import Pairing, kept_by_passage, noise, pair, pair_closely
from screener.judge.rules import names
from screener.judge.rules.evaluation import Unknown
from screener.judge.rules.names import BASELINES, NOISE, NOISES, Name, Value
from screener.judge.rules.policy import Policy
from screener.judge.rules.rule import Rule
from screener.measure.measurement import Measurement
from screener.measure.metrics import abilities, chat, derived, trainer
from screener.measure.metrics.catalog import STDERR
from screener.measure.readings import Basis, Reading

# Harm to one passage, or a run that is wild throughout, must not pass for noise.
_MOST_NOISE = 0.15
_OPTIONAL_SENTENCES = (
    chat.SAMPLE_ANSWERS,
    "quantized",
    "ability_suspects",
    "headroom",
    "prose_regained",
)
_NOISE_OF = {scope: baseline for baseline, scope in NOISES.items()}


@dataclass(eq=False)
class Subject(dict[Name, Any]):
    """Maps a name to its value, or to an `Unknown` if it has none."""

    entry: Entry
    baselines: Baselines
    base: Base
    finished: bool
    policy: Policy
    shifts: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """Scope and metric → a factor for that baseline, to see whether the verdict would hold."""

    fallen: Sequence[str] = ()
    """The metrics of the abilities that ``ability_fall`` stands for."""

    def __post_init__(self) -> None:
        # These are most of what the rules ask for, and far cheaper to fill in at once.
        values, own = self.entry.values, self.policy.own_metrics
        self.update(self.policy.param_values)
        self.update({own[metric]: values[metric].value for metric in own if metric in values})

    def __missing__(self, name: Name) -> Any:
        value = self.value(name)
        self[name] = found = Unknown([name]) if value is None else value
        return found

    def value(self, name: Name) -> Value:
        scope, key = name
        if scope == "params":
            return self.policy.params[key]
        if key in names.FACTS:
            return self._fact(scope, key)
        metric = names.measured_as(key, self.entry.domain)
        if scope in _NOISE_OF:
            return min(self._noise(_NOISE_OF[scope], metric) or 0.0, _MOST_NOISE)
        if scope in BASELINES:
            reading = found.reading if (found := self.baseline(scope, metric)) else None
        else:
            reading = self.entry.values.get(metric)
        if reading is None:
            return "" if scope == "evidence" and key in _OPTIONAL_SENTENCES else None
        if scope == "evidence":
            return reading.evidence
        return reading.stderr if key.endswith(STDERR) else reading.value

    def metric(self, name: Name) -> str:
        return names.measured_as(name.key, self.entry.domain)

    def grounds(self, rule: Rule) -> list[Name]:
        """The values that the rule's finding rests on."""
        used = rule.condition.evidence
        is_of_falls = any(name.key == derived.FALL for name in used)
        return [*(Name("best", metric) for metric in self.fallen if is_of_falls), *used]

    def comparisons(self, used: Sequence[Name]) -> Iterator[Comparison]:
        """Each value that a condition looked at, beside each baseline that it had."""
        scopes: dict[str, dict[str, None]] = {}
        for name in used:
            if name.is_metric and self.metric(name) in self.entry.values:
                scopes.setdefault(self.metric(name), {})[name.scope] = None
        for metric, named in scopes.items():
            value = self.entry.values[metric].value
            against = [
                Comparison(metric, value, scope, found.reading.value, found.checkpoint)
                for scope in named
                if scope in BASELINES and (found := self.baseline(scope, metric))
            ]
            yield from against or [Comparison(metric, value)]

    def noise(self) -> dict[str, Reading]:
        """For each metric that can be paired with its best, the smallest change that stands out."""
        return {
            str(Name(NOISE, metric)): Reading(found)
            for metric in kept_by_passage(self.entry.measurement)
            if metric not in abilities.NAMES and (found := self._noise("best", metric))
        }

    def pairing(self, scope: str, metric: str) -> Pairing | None:
        own = self.entry.measurement
        if metric not in own.readings.vectors or not (found := self._unpaired(scope, metric)):
            return None
        return pair_closely(own, found.measurement, metric) or pair(own, found.measurement, metric)

    def baseline(self, scope: str, metric: str) -> Baseline | None:
        """If the two were probed again on more text, the value follows their ratio there."""
        own, found = self.entry.values.get(metric), self._unpaired(scope, metric)
        if own is None or found is None or metric not in self.entry.measurement.readings.vectors:
            return found
        closely = pair_closely(self.entry.measurement, found.measurement, metric)
        value = own.value * closely.ratio if closely else found.reading.value
        value *= self.shifts.get((scope, metric), 1)
        return found._replace(reading=replace(found.reading, value=value))

    def _noise(self, scope: str, metric: str) -> float | None:
        if pairing := self.pairing(scope, metric):
            return noise(pairing, self.levels(metric))
        return None

    def levels(self, metric: str) -> list[float]:
        own = self.entry.values.get(metric)
        return self.baselines.levels(metric, own.basis) if own else []

    def _unpaired(self, scope: str, metric: str) -> Baseline | None:
        baselines, align = self.baselines, partial(self._align, metric)
        if scope == "base":
            return self._of_base(metric)
        if scope == "recent":
            return baselines.recent(metric, align)
        if scope == "previous":
            return baselines.previous_value(metric, align)
        lowest = scope == "best" and names.better(metric) == "lower"
        found = baselines.extremes(metric, align, lowest=lowest)
        if not (self.base.caveat or baselines.afresh) and (base := self._of_base(metric)):
            found.append(base)
        return (min if lowest else max)(found, key=lambda b: b.reading.value, default=None)

    def _align(self, metric: str, baseline: Baseline) -> Baseline | None:
        """One that read other passages is scaled to this checkpoint's, by those that they share."""
        own, theirs = self.entry.values.get(metric), baseline.reading.basis
        ours = own.basis if own else self.baselines.latest_basis(metric) or Basis()
        if theirs is ours or theirs == ours:
            return baseline
        if own is None or replace(theirs, reference=ours.reference) != ours:
            return None
        pairing = pair(self.entry.measurement, baseline.measurement, metric)
        return pairing and baseline._replace(reading=Reading(own.value * pairing.ratio, ours))

    def _of_base(self, metric: str) -> Baseline | None:
        base = None if metric in trainer.NAMES else self.base.measurement  # Another run's log.
        if base is None or (self.base.other_model and not metric.startswith("bits_per_byte_")):
            return None
        theirs = base.readings.values.get(metric)
        found = Baseline(theirs, base.location.name, base) if theirs else None
        return self._align(metric, found) if found and metric in self.entry.values else found

    def _fact(self, scope: str, key: str) -> Value:
        if scope == "now":
            own: dict[str, Value] = {"domain": self.entry.domain, "finished": self.finished}
            return own[key] if key in own else _facts(self.entry.measurement)[key]
        previous = self.baselines.previous
        other = self.base.measurement if scope == "base" else previous and previous.measurement
        return _facts(other).get(key) if other else None


def _facts(measurement: Measurement) -> dict[str, Value]:
    location, description = measurement.location, measurement.description
    return {
        "checkpoint": location.name,
        "run": location.run,
        "stage": location.stage,
        "step": location.step,
        "depth": measurement.depth.value,
        "layout": description.layout,
        "architecture": description.architecture,
        "parameters": description.parameters,
        "finished": description.finished,
    }
