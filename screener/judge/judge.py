"""Judges one checkpoint against its baselines and its base."""

from collections.abc import Sequence
from dataclasses import replace

from screener.core.verdicts import Severity, Verdict
from screener.judge import base as bases
from screener.judge.baselines import Baselines
from screener.judge.copies import copies
from screener.judge.drift import drift
from screener.judge.echoes import Echoes
from screener.judge.entry import Entry, noise_in
from screener.judge.evaluation import Evaluator
from screener.judge.judgement import Finding, Result
from screener.judge.learning import learning
from screener.judge.movement import movements
from screener.judge.pairing import STANDARD_ERRORS
from screener.judge.patterns import patterns
from screener.judge.rules import messages
from screener.judge.rules.conditions import Outcome
from screener.judge.rules.names import BASELINES, COPIES, Name
from screener.judge.rules.policy import Policy
from screener.judge.rules.rule import Rule
from screener.judge.subject import Subject
from screener.measure.measurement import Measurement
from screener.measure.readings import Reading

_MOST_SEVERE_FIRST = list(reversed(Severity))


class Judge:
    def __init__(self, policy: Policy, echoes: Echoes, *, doubting: bool = False) -> None:
        self._doubting = doubting
        self._policy = policy
        self._echoes = echoes
        self._evaluator = Evaluator(policy.rules)

    def judge(
        self, entry: Entry, baselines: Baselines, base: Result | None, *, finished: bool
    ) -> Entry:
        measurement = entry.measurement
        blank = replace(
            entry.result,
            verdict=Verdict.OK,
            findings=(),
            undecided={},
            base=base.checkpoint if base else None,
        )
        if measurement.unreadable:
            findings = (unreadable_finding(measurement.unreadable),)
            result = replace(blank, verdict=Verdict.UNREADABLE, findings=findings)
            return replace(entry, result=result, derived={}, streaks=baselines.streaks)
        fair = bases.assess(measurement, base, entry.base.no_base)
        derived = movements(measurement, baselines.anchors, fair.measurement)
        derived |= copies(entry, baselines.neighbours(), self._echoes)
        derived |= _changes(measurement, baselines, fair)
        entry = replace(entry, result=blank, derived=derived)
        subject = Subject(entry, baselines, fair, finished, self._policy.params)
        subject = replace(subject, entry=replace(entry, derived=derived | subject.noise()))
        judged = self._decide(subject)
        return replace(judged, doubts=self._doubts(subject, judged)) if self._doubting else judged

    def _doubts(self, subject: Subject, judged: Entry) -> tuple[Measurement, ...]:
        """The baselines that would give another verdict, if moved within their paired errors."""
        doubts = {}
        for name in self._policy.names:
            if name.is_metric and name.scope in BASELINES and (pairing := subject.pairing(name)):
                for sign in (-1, 1):
                    factor = 1 + sign * STANDARD_ERRORS * pairing.stderr
                    leaning = replace(subject, leaning={(name.scope, subject.metric(name)): factor})
                    differs = self._decide(leaning).result.verdict is not judged.result.verdict
                    if differs and (source := subject.source(name)):
                        doubts[source.fingerprint] = source
        return tuple(doubts.values())

    def _decide(self, subject: Subject) -> Entry:
        outcomes = self._evaluator.outcomes(subject)
        streaks = self._streaks(outcomes, subject.baselines.streaks)
        holding = [rule for rule in self._policy.rules if outcomes[rule.name] is True]
        ripe = {rule.name for rule in holding if streaks.get(rule.name, 1) >= rule.in_a_row}
        findings = [
            _finding(rule, subject)
            for rule in holding
            if rule.name in ripe and ripe.isdisjoint(rule.unless)
        ]
        findings.sort(key=lambda finding: _MOST_SEVERE_FIRST.index(finding.severity))
        result = replace(
            subject.entry.result,
            verdict=_verdict(findings),
            findings=tuple(findings),
            undecided=self._undecided(outcomes, ripe, subject),
            noise=noise_in(subject.entry.derived),
        )
        held_back = _held_back(holding, ripe, subject)
        return replace(subject.entry, result=result, streaks=streaks, held_back=held_back)

    def _streaks(self, outcomes: dict[str, Outcome], before: dict[str, int]) -> dict[str, int]:
        """An undecided checkpoint neither lengthens a streak nor ends it."""
        lengths = {
            rule.name: before.get(rule.name, 0) + (outcomes[rule.name] is True)
            for rule in self._policy.rules
            if rule.in_a_row > 1 and outcomes[rule.name] is not False
        }
        return {rule: length for rule, length in lengths.items() if length}

    def _undecided(
        self, outcomes: dict[str, Outcome], fired: set[str], subject: Subject
    ) -> dict[str, str]:
        reasons = {}
        for rule in self._policy.rules:
            outcome = outcomes[rule.name]
            if isinstance(outcome, str):
                reasons[rule.name] = f"the condition failed: {outcome}"
            elif outcome is None and fired.isdisjoint(rule.unless):
                reasons[rule.name] = subject.why_unknown(rule.needed_names) or ""
        return {rule: reason for rule, reason in reasons.items() if reason}


def _changes(now: Measurement, baselines: Baselines, base: bases.Base) -> dict[str, Reading]:
    """What differs from the base, and from the last sound checkpoint."""
    origin = None if base.other_model or baselines.afresh else base.measurement
    anchors = (baselines.anchors.get(key) for key in now.signature.sketches if "body" in key)
    before = next((anchor.measurement for anchor in anchors if anchor), None)
    previous = baselines.previous.measurement if baselines.previous else None
    found = drift(now, [*filter(None, (origin, previous))]) | patterns(now, origin, before)
    return found | (learning(now, origin) if origin else {})


def unreadable_finding(reason: str) -> Finding:
    return Finding(
        "unreadable",
        Severity.CRITICAL,
        reason,
        causes="The files are damaged, unfinished, out of reach or of an unsupported kind.",
        advice="Put right what the message names. A daemon screens it again when it changes.",
    )


def _held_back(holding: Sequence[Rule], ripe: set[str], subject: Subject) -> frozenset[str]:
    serious = [rule for rule in holding if rule.severity is not Severity.NOTICE]
    # Weights from a later step would make the true steps after them look like a regression.
    named = {name.key for rule in serious for name in rule.names}
    if any(subject.value(Name("now", metric)) for metric in named.intersection(COPIES)):
        return frozenset(subject.entry.values)
    # Or the first of several bad checkpoints would become the baseline for the second.
    counting = (rule for rule in serious if rule.name not in ripe)
    return frozenset(subject.metric(name) for rule in counting for name in rule.names)


def _finding(rule: Rule, subject: Subject) -> Finding:
    comparisons = tuple(subject.comparisons(rule.names))
    values = ", ".join(dict.fromkeys(f"{c.metric} is {c.value:.4g}" for c in comparisons))
    plain = f"{' '.join(rule.when.split())}{f' ({values})' if values else ''}"
    return Finding(
        rule.name,
        rule.severity,
        messages.fill(rule.message, subject.value) or plain,
        comparisons,
        messages.fill(rule.causes, subject.value),
        messages.fill(rule.advice, subject.value),
    )


def _verdict(findings: Sequence[Finding]) -> Verdict:
    worst = findings[0].severity if findings else Severity.NOTICE
    return Verdict.OK if worst is Severity.NOTICE else Verdict(worst.value)
