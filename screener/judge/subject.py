"""One checkpoint as a rule sees it: each name's value, or the reason that it has none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial

from screener.core.depth import Depth
from screener.judge.base import Base
from screener.judge.baselines import Baseline, Baselines, aligned
from screener.judge.entry import Entry
from screener.judge.judgement import Comparison
from screener.judge.pairing import Pairing, kept_by_passage, noise, pair, pair_closely
from screener.judge.rules import names
from screener.judge.rules.conditions import Value
from screener.judge.rules.names import BASELINES, NOISE, Name
from screener.measure.measurement import Measurement
from screener.measure.metrics import catalog, chat, trainer
from screener.measure.metrics.catalog import STDERR
from screener.measure.readings import Basis, Reading

# Harm to one passage, or a run that is wild throughout, must not pass for noise.
_MOST_NOISE = 0.15
_DIFFERENCES = {
    "version": "metric version",
    "reference": "reference text or token list",
    "tokenizer": "tokenizer",
    "sampled": "depth",
}


@dataclass(frozen=True)
class Subject:
    entry: Entry
    baselines: Baselines
    base: Base
    finished: bool
    params: Mapping[str, float]
    leaning: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """Scope and metric → a factor for that baseline, to see whether the verdict would hold."""

    def value(self, name: Name) -> Value:
        if name.scope == "params":
            return self.params[name.key]
        if name.scope == NOISE:
            found_noise = self._values.get(str(Name(NOISE, self.metric(name))))
            return min(found_noise.value, _MOST_NOISE) if found_noise else 0.0
        if not name.is_metric:
            return self._fact(name)
        scope = "now" if name.scope == "evidence" else name.scope
        if (found := self._find(scope, self.metric(name))) is None:
            return "" if name == Name("evidence", chat.SAMPLE_ANSWERS) else None
        if name.scope == "evidence":
            return found.reading.evidence
        return found.reading.stderr if name.key.endswith(STDERR) else found.reading.value

    def metric(self, name: Name) -> str:
        return names.measured_as(name.key, self.entry.domain)

    def comparisons(self, used: Sequence[Name]) -> Iterator[Comparison]:
        """Each value that a condition looked at, beside each baseline that it had."""
        scopes: dict[str, dict[str, None]] = {}
        for name in used:
            if name.is_metric and self.metric(name) in self._values:
                scopes.setdefault(self.metric(name), {})[name.scope] = None
        for metric, named in scopes.items():
            value = self._values[metric].value
            against = [
                Comparison(metric, value, scope, found.reading.value, found.checkpoint)
                for scope in named
                if scope in BASELINES and (found := self._find(scope, metric))
            ]
            yield from against or [Comparison(metric, value)]

    def why_unknown(self, used: Sequence[Name]) -> str | None:
        """Why a condition gave NULL; None where the rule does not apply to this checkpoint."""
        missing = [name for name in used if self.value(name) is None]
        metrics = [name for name in missing if name.is_metric]
        if not all(self._applies(self.metric(name)) for name in metrics):
            return None
        # In the order written, so that an optional test at the end does not take the blame.
        for name in metrics:
            metric = self.metric(name)
            if metric not in self._values:
                return f"{metric}: {self._why_unmeasured(metric)}"
            scopes = {other.scope for other in used if other.key == name.key} - {"now", NOISE}
            if scopes and not any(self._find(scope, metric) for scope in scopes):
                return self._why_no_baseline(scopes, metric)
        for name in metrics:
            if self._find(name.scope, self.metric(name)) is None:
                return self._why_no_baseline({name.scope}, self.metric(name))
        return f"{missing[0]} is not known" if missing else "the condition gave NULL"

    @property
    def _values(self) -> dict[str, Reading]:
        return self.entry.values

    def noise(self) -> dict[str, Reading]:
        """The smallest telling change of each metric that can be paired with a baseline."""
        found = {}
        for metric in kept_by_passage(self.entry.measurement):
            if pairing := self.pairing(Name("best", metric)):
                levels = self.baselines.levels((metric, self._values[metric].basis))
                found[str(Name(NOISE, metric))] = Reading(noise(pairing, levels))
        return found

    def pairing(self, name: Name) -> Pairing | None:
        own, other, metric = self.entry.measurement, self.source(name), self.metric(name)
        return pair_closely(own, other, metric) or pair(own, other, metric)

    def source(self, name: Name) -> Measurement | None:
        """The checkpoint behind a baseline's name."""
        found = self._baseline(name.scope, self.metric(name))
        return found.measurement if found else None

    def _find(self, scope: str, metric: str) -> Baseline | None:
        own = self._values.get(metric)
        if scope == "now":
            return Baseline(own, self.entry.result.checkpoint) if own else None
        found = self._baseline(scope, metric)
        if own is None or found is None:
            return found
        closely = pair_closely(self.entry.measurement, found.measurement, metric)
        value = own.value * closely.ratio if closely else found.reading.value
        value *= self.leaning.get((scope, metric), 1)
        return found._replace(reading=replace(found.reading, value=value))

    def _baseline(self, scope: str, metric: str) -> Baseline | None:
        baselines, align = self.baselines, partial(self._align, metric)
        if scope == "base":
            return self._of_base(metric)
        if scope == "recent":
            return baselines.recent(metric, align)
        if scope == "previous":
            latest = baselines.latest.get((metric, baselines.bases.get(metric, Basis())))
            candidates = aligned(baselines.latest, metric, align)
            return (latest and align(latest)) or (candidates[-1] if candidates else None)
        lowest = scope == "best" and names.better(metric) == "lower"
        extremes = aligned(baselines.lowest if lowest else baselines.highest, metric, align)
        retired = self.base.caveat or baselines.afresh
        found = filter(None, [*extremes, None if retired else self._of_base(metric)])
        return (min if lowest else max)(found, key=lambda b: b.reading.value, default=None)

    def _align(self, metric: str, baseline: Baseline) -> Baseline | None:
        """One that read other passages is scaled to this checkpoint's, by those that they share."""
        own, theirs = self._values.get(metric), baseline.reading.basis
        if theirs == (own.basis if own else self.baselines.bases.get(metric, Basis())):
            return baseline
        if own is None or replace(theirs, reference=own.basis.reference) != own.basis:
            return None
        pairing = pair(self.entry.measurement, baseline.measurement, metric)
        return pairing and baseline._replace(reading=Reading(own.value * pairing.ratio, own.basis))

    def _of_base(self, metric: str) -> Baseline | None:
        base = None if metric in trainer.NAMES else self.base.measurement  # Another run's log.
        if base is None or (self.base.other_model and not metric.startswith("bits_per_byte_")):
            return None
        theirs = base.readings.values.get(metric)
        found = Baseline(theirs, base.location.name, base) if theirs else None
        return self._align(metric, found) if found and metric in self._values else found

    def _fact(self, name: Name) -> Value:
        if name.scope == "now":
            own: dict[str, Value] = {"domain": self.entry.domain, "finished": self.finished}
            return (_facts(self.entry.measurement) | own)[name.key]
        previous = self.baselines.previous
        other = self.base.measurement if name.scope == "base" else previous and previous.measurement
        return _facts(other).get(name.key) if other else None

    def _applies(self, metric: str) -> bool:
        if metric in names.DOMAIN_NEUTRAL:  # Still neutral, so no domain was declared.
            return False
        readings = self.entry.measurement.readings
        if readings.unchecked.get(metric) == chat.NO_TEMPLATE:
            return False
        if catalog.lookup(metric) in chat.TURNS:  # The template is looked for at every depth.
            return readings.get("has_chat_template") != 0
        if metric in trainer.NAMES or catalog.lookup(metric) in chat.GENERATED:
            return metric in self._values or metric in readings.unchecked
        if metric == "new_rows_apart":
            return metric in self._values
        if names.MOVEMENTS.get(metric) == "added_input_rows":
            return any(key.startswith("added_") for key in self._sketches)
        return True

    @property
    def _sketches(self) -> Mapping[str, tuple[float, ...]]:
        return self.entry.measurement.signature.sketches

    def _why_unmeasured(self, metric: str) -> str:
        measurement = self.entry.measurement
        if metric in names.PATTERNS and not measurement.depth.reaches(Depth.WEIGHTS):
            return "needs depth weights"
        if metric in names.LEARNING and not measurement.depth.reaches(Depth.PROBE):
            return "needs depth probe"
        if metric in (*names.PATTERNS, *names.DRIFTS, *names.LEARNING):
            return self.base.caveat or "the base is a model of another kind"
        if metric not in names.MOVEMENTS and metric not in names.COPIES:
            return measurement.readings.unchecked.get(metric, "not measured")
        part = names.MOVEMENTS.get(metric)
        if part is None or not any(key.partition(":")[0] == part for key in self._sketches):
            deep = measurement.depth.reaches(Depth.WEIGHTS)
            return "these weights could not be read" if deep else "needs depth weights"
        if metric.endswith("_from_base"):
            return self.base.caveat or "the base's tensors have other names or shapes"
        return "no earlier step with the same tensors"

    def _why_no_baseline(self, scopes: set[str], metric: str) -> str:
        reasons = []
        if scopes != {"base"}:
            reasons.append(self._why_no_earlier(metric))
        if scopes & {"base", "best", "peak"}:
            reasons.append(self._why_not_base(metric))
        return f"no comparable baseline for {metric}: {', and '.join(reasons)}"

    def _why_no_earlier(self, metric: str) -> str:
        if self.baselines.empty:
            return "no earlier checkpoint"
        theirs = self.baselines.bases.get(metric)
        if theirs is None or theirs == self._values[metric].basis:
            return "no sound earlier checkpoint has it"
        return f"earlier checkpoints differ in {self._difference(metric, theirs)}"

    def _why_not_base(self, metric: str) -> str:
        if self.base.caveat or self.base.measurement is None:
            return self.base.caveat
        theirs = self.base.measurement.readings.values.get(metric)
        if theirs is None:
            return "the base has no value for it"
        if difference := self._difference(metric, theirs.basis):
            return f"the base differs in {difference}"
        return "accept_step has retired the base"

    def _difference(self, metric: str, theirs: Basis) -> str:
        ours = self._values[metric].basis
        return " and ".join(
            _DIFFERENCES[part.name]
            for part in fields(Basis)
            if getattr(ours, part.name) != getattr(theirs, part.name)
        )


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
