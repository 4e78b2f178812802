"""A result in brief: a sentence for people, and numbers for their charts."""

import math

from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Result
from screener.measure.metrics import catalog, integrity

# In nats. Public models gain 2 or more from context, and those that have learnt nothing about 0.
_LEAST_CONTEXT_GAIN = 0.5
_READ = {
    Depth.SAMPLE: "a sample of its embeddings",
    Depth.EMBEDDINGS: "its embeddings",
    Depth.WEIGHTS: "its weights",
    Depth.PROBE: "its weights",
}


def was_run(result: Result) -> bool:
    """Without a loss, no verdict can say that a model works."""
    return any(name.startswith("bits_per_byte_") for name in result.measurement.readings.values)


def in_plain_words(result: Result) -> str:
    """Whether the model works, and why."""
    if result.verdict is Verdict.UNREADABLE:
        return "Not known: it cannot be read."
    if result.verdict is Verdict.OK:
        return _with_no_fault(result)
    first, *others = (each for each in result.findings if each.severity is not Severity.NOTICE)
    why = f"{first.headline} (and {len(others)} more)." if others else f"{first.headline}."
    if result.verdict is Verdict.CRITICAL:
        return f"Broken. {why}"
    return f"Runs, but needs a look. {why}" if was_run(result) else f"Needs a look. {why}"


def _with_no_fault(result: Result) -> str:
    if not was_run(result):
        return f"Not known: it was not run on text. No fault shows in {_READ[result.depth]}."
    gain = result.measurement.readings.get("context_gain")
    if gain is None:
        return "Runs, and no fault was found."
    if gain < _LEAST_CONTEXT_GAIN:
        return "Runs, but has learnt little: context hardly helps it to predict text."
    if result.findings:  # Such as that it never ends its turn, which only a base model may do.
        return f"Works on plain text, with a notice. {result.findings[0].headline}."
    odds = f"{math.exp(gain):,.{0 if gain > 2 else 1}f}"
    return f"Works: no fault found, and context makes the right next token {odds}× as likely."


def chart_values(result: Result) -> dict[str, float]:
    """Less what the trainer has logged itself, and the counts of faults, which are mostly zero."""
    return {
        name: reading.value
        for name, reading in result.measurement.readings.values.items()
        if not ((metric := catalog.lookup(name)) and (metric.logged or metric in integrity.METRICS))
    }
