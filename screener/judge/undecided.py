"""Says why a rule's condition was neither true nor false."""

from dataclasses import fields

from screener.core.depth import Depth
from screener.judge.rules.evaluation import Unknown
from screener.judge.rules.names import DOMAIN_NEUTRAL
from screener.judge.subject import Subject
from screener.measure.metrics import chat, derived, line, trainer
from screener.measure.readings import Basis

_DIFFERENCES = {
    "version": "metric version",
    "reference": "reference text or token list",
    "tokenizer": "tokenizer",
    "sampled": "depth",
}
_UNLIKE = "no sound earlier checkpoint was measured alike"
_TURNS = {metric.name for metric in chat.TURNS}
_OPTIONAL = {*trainer.NAMES, *(metric.name for metric in chat.GENERATED)}
_OF_SOME_MODELS = {
    "new_rows_apart",
    "script_drift",
    "usual_drift",
    "expert_variety",
    "slice_correlation",
}


def why_undecided(subject: Subject, missing: Unknown) -> str | None:
    """None where the rule does not apply to this checkpoint, as a chat rule to a base model."""
    scopes: dict[str, set[str]] = {}
    for name in missing:
        if name.is_metric:
            scopes.setdefault(subject.metric(name), set()).add(name.scope)
    if not all(_applies(subject, metric) for metric in scopes):
        return None
    # The first one takes the blame, and not an optional test at the end of the condition.
    for metric, lacking in scopes.items():
        if metric not in subject.entry.values:
            return f"{metric}: {_why_unmeasured(subject, metric)}"
        if baselines := lacking - {"now"}:
            return _why_no_baseline(subject, baselines, metric)
    return f"{missing[0]} is not known" if missing else "the condition gave NULL"


def _applies(subject: Subject, metric: str) -> bool:
    readings = subject.entry.measurement.readings
    # A name that is still neutral means that no domain was declared.
    if metric in DOMAIN_NEUTRAL or readings.unchecked.get(metric) == chat.NO_TEMPLATE:
        return False
    if metric in _OF_SOME_MODELS:
        return metric in subject.entry.values
    if metric in _TURNS:  # The template is looked for at every depth.
        return readings.get("has_chat_template") != 0
    if metric in _OPTIONAL:
        return metric in subject.entry.values or metric in readings.unchecked
    part = derived.METRICS[metric].part if metric in derived.METRICS else None
    return not (part and part.startswith("added")) or _is_sketched(subject, part)


def _is_sketched(subject: Subject, part: str) -> bool:
    return any(key.startswith(f"{part}:") for key in subject.entry.measurement.signature.sketches)


def _why_unmeasured(subject: Subject, metric: str) -> str:
    measurement = subject.entry.measurement
    if metric in line.NAMES:
        return _why_no_line(subject)
    if not (found := derived.METRICS.get(metric)):
        return measurement.readings.unchecked.get(metric, "not measured")
    if metric.endswith("_fall") and measurement.depth.reaches(found.depth):
        return f"no earlier checkpoint took the exam, and {subject.base.caveat or 'nor the base'}"
    if metric in ("layer_departure", "head_growth") and measurement.depth.reaches(found.depth):
        caveat = subject.base.caveat or "it has no step to hold it to its base by"
        return f"no earlier checkpoint, and {caveat}" if subject.baselines.empty else _UNLIKE
    if not (found.part and _is_sketched(subject, found.part)):
        if not measurement.depth.reaches(found.depth):
            return f"needs depth {found.depth}"
        if found.part or not found.needs_base:
            return "these weights could not be read"
    if found.needs_base:
        return subject.base.caveat or "the base is a model of another kind"
    return "no earlier step with the same tensors"


def _why_no_line(subject: Subject) -> str:
    measurement = subject.entry.measurement
    if not measurement.depth.reaches(Depth.PROBE):
        return f"needs depth {Depth.PROBE}"
    if failed := measurement.readings.values.get(line.TAKEN):
        return failed.evidence
    return subject.base.caveat or "the line from its base was not walked"


def _why_no_baseline(subject: Subject, scopes: set[str], metric: str) -> str:
    reasons = []
    if scopes != {"base"}:
        reasons.append(_why_no_earlier(subject, metric))
    if scopes & {"base", "best", "peak"}:
        reasons.append(_why_not_base(subject, metric))
    return f"no comparable baseline for {metric}: {', and '.join(reasons)}"


def _why_no_earlier(subject: Subject, metric: str) -> str:
    if subject.baselines.empty:
        return "no earlier checkpoint"
    theirs = subject.baselines.latest_basis(metric)
    if theirs and (difference := _difference(subject.entry.values[metric].basis, theirs)):
        return f"earlier checkpoints differ in {difference}"
    return "no sound earlier checkpoint has it"


def _why_not_base(subject: Subject, metric: str) -> str:
    if subject.base.caveat or subject.base.measurement is None:
        return subject.base.caveat
    theirs = subject.base.measurement.readings.values.get(metric)
    if theirs is None:
        return "the base has no value for it"
    if difference := _difference(subject.entry.values[metric].basis, theirs.basis):
        return f"the base differs in {difference}"
    return "accept_step has retired the base"


def _difference(ours: Basis, theirs: Basis) -> str:
    return " and ".join(
        _DIFFERENCES[part.name]
        for part in fields(Basis)
        if getattr(ours, part.name) != getattr(theirs, part.name)
    )
