"""A result in brief: sentences for people, and numbers for their charts."""

from collections import defaultdict
from collections.abc import Sequence

from screener.core.depth import Depth
from screener.core.text import listed, name_some, printable
from screener.core.verdicts import Severity, Verdict
from screener.judge.abilities import openings_in_words
from screener.judge.judgement import Result
from screener.judge.scorecard import Scorecard
from screener.measure.metrics import catalog, integrity

NO_FAULT = "No fault found."

# In nats. Public models gain 2 or more from context, and those that have learnt nothing about 0.
_LEAST_CONTEXT_GAIN = 0.5
_READ = {
    Depth.SAMPLE: "a sample of its embeddings",
    Depth.EMBEDDINGS: "its embeddings",
    Depth.WEIGHTS: "its weights",
    Depth.PROBE: "its weights",
}
# A longer list is not read as a sentence. The table beside it has them all.
_MOST_NAMED, _MOST_CHANGES = 6, 4
_EXCERPT = 160


def was_run(result: Result) -> bool:
    """Without a loss, no verdict can say that a model works."""
    return any(name.startswith("bits_per_byte_") for name in result.measurement.readings.values)


def in_plain_words(result: Result) -> str:
    """The verdict, what it rests on, and what the model gained and lost."""
    changes = (f"{label}: {text}" for label, text in what_changed(result.exam, result.base).items())
    return " ".join(filter(None, (verdict_in_words(result), what_was_tested(result), *changes)))


def verdict_in_words(result: Result) -> str:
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
    if gain is not None and gain < _LEAST_CONTEXT_GAIN:
        return "Runs, but has learnt little: context hardly helps it to predict text."
    if result.findings:  # Such as that it never ends its turn, which only a base model may do.
        return f"No fault found, with a notice. {result.findings[0].headline}."
    return NO_FAULT


def what_was_tested(result: Result) -> str:
    """Empty for a model that was not run, whose verdict says so."""
    if not was_run(result):
        return ""
    card = result.exam
    titles = [each.title for each in card.abilities]
    tested = ["your task"] if card.task else []
    tested += titles if len(titles) <= _MOST_NAMED else [f"{len(titles)} abilities"]
    scope = f"on {listed(tested)}" if tested else "only for its loss on text"
    return f"Tested {scope}. {what_was_not_tested(card)}".strip()


def what_was_not_tested(card: Scorecard) -> str:
    by_reason = defaultdict(list)
    for each in card.untested:
        by_reason[each.reason].append(each.title)
    if len(by_reason) == 1 and not card.abilities:
        return f"It took no exam ({card.untested[0].reason})."
    reasons = "; ".join(f"{name_some(titles, 3)} ({why})" for why, titles in by_reason.items())
    return reasons and f"Not tested: {reasons}."


def what_changed(card: Scorecard, base: str | None = None) -> dict[str, str]:
    """A label and a sentence for the gains, and for the losses. Empty if nothing was compared."""
    if card.baseline is None:
        return {}
    baseline = "its base" if card.baseline == base else card.baseline
    changes = {
        f"{label} against {baseline}": f"{_some(phrases)}."
        for label, phrases in (("Lost", card.lost), ("Gained", card.gained))
        if phrases
    }
    return changes or {f"Against {baseline}": "no ability gained or lost beyond the noise."}


def risen_openings(card: Scorecard) -> str:
    risen = openings_in_words(card.openings)
    return risen and f"More answers now open with {risen}."


def quoted(answer: str) -> str:
    """The start of an answer, on one line."""
    line = " ".join(answer.split())
    return f"“{printable(line[:_EXCERPT])}{'…' if line[_EXCERPT:] else ''}”"


def _some(phrases: Sequence[str]) -> str:
    rest = len(phrases) - _MOST_CHANGES
    return "; ".join([*phrases[:_MOST_CHANGES], f"and {rest} more"] if rest > 1 else phrases)


def chart_values(result: Result) -> dict[str, float]:
    """Less what the trainer has logged itself, and the counts of faults, which are mostly zero."""
    return {
        name: reading.value
        for name, reading in result.measurement.readings.values.items()
        if not ((metric := catalog.lookup(name)) and (metric.logged or metric in integrity.METRICS))
    }
