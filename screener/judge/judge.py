"""Judges a run's checkpoints in order, each against those before it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from screener.core.verdicts import Severity, Verdict
from screener.judge import base as bases
from screener.judge.baselines import Baselines
from screener.judge.copies import Echoes, copies
from screener.judge.entry import Entry
from screener.judge.evaluation import Evaluator
from screener.judge.judgement import Finding, Result
from screener.judge.movement import movements
from screener.judge.rules import messages
from screener.judge.rules.conditions import Outcome
from screener.judge.rules.names import BASELINES, COPIES, Name, measured_as
from screener.judge.rules.policy import Policy
from screener.judge.rules.rule import Rule
from screener.judge.subject import Subject

_MOST_SEVERE_FIRST = list(reversed(Severity))


def followed_metrics(policy: Policy, domains: Iterable[str | None]) -> set[str]:
    """The metrics of which this policy needs a history."""
    historic = [n for n in policy.names if n.is_metric and n.scope in BASELINES]
    return {measured_as(name.key, domain) for domain in domains for name in historic}


class Judge:
    """Call `judge` for each row of a position, then `baselines.add` with what it returned."""

    def __init__(self, policy: Policy, baselines: Baselines, echoes: Echoes | None = None) -> None:
        self.baselines = baselines
        self._policy = policy
        self._echoes = echoes or {}
        self.evaluator = Evaluator(policy.rules)

    def judge(self, entry: Entry, base: Result | None, *, finished: bool) -> Entry:
        measurement = entry.measurement
        blank = Result(
            measurement,
            Verdict.OK,
            entry.result.screened_at,
            base=base.checkpoint if base else None,
            last_good=self.baselines.last_good,
            id=entry.result.id,
        )
        if measurement.unreadable:
            findings = (unreadable_finding(measurement.unreadable),)
            result = replace(blank, verdict=Verdict.UNREADABLE, findings=findings)
            return replace(entry, result=result, streaks=self.baselines.streaks)
        fair = bases.assess(measurement, base, entry.no_base)
        derived = movements(measurement, self.baselines.anchors, fair.measurement)
        derived |= copies(entry, self.baselines.neighbours(), self._echoes)
        entry = replace(entry, result=blank, derived=derived)
        return self._decide(Subject(entry, self.baselines, fair, finished, self._policy.params))

    def _decide(self, subject: Subject) -> Entry:
        outcomes = self.evaluator.outcomes(subject)
        streaks = self._streaks(outcomes)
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
        )
        held_back = _held_back(holding, ripe, subject)
        return replace(subject.entry, result=result, streaks=streaks, held_back=held_back)

    def _streaks(self, outcomes: dict[str, Outcome]) -> dict[str, int]:
        """An undecided checkpoint neither lengthens a streak nor ends it."""
        lengths = {
            rule.name: self.baselines.streaks.get(rule.name, 0) + (outcomes[rule.name] is True)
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
