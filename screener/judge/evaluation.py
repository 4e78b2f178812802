"""Evaluates a policy's conditions for one checkpoint after another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from screener.judge.rules import conditions
from screener.judge.rules.conditions import Outcome
from screener.judge.rules.rule import Rule
from screener.judge.subject import Subject


class Evaluator:
    """A query costs ten times as much as one more row in it, but a checkpoint's baselines wait on
    the verdicts before it. So a replay may assume that outcomes stay as they are, and check a
    whole stretch of checkpoints afterwards.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        # Planned apart: fault counts stay at zero for a whole run, so their last answer holds.
        groups: dict[bool, list[Rule]] = {}
        for rule in rules:
            groups.setdefault(all(name.scope == "now" for name in rule.names), []).append(rule)
        self._groups = [_Group(group) for group in groups.values()]
        self._assuming = False
        self._last: dict[str, Outcome] = {}
        self.unchanged_for = 0
        """How many checkpoints in a row have had the outcomes of the one before."""

    def outcomes(self, subject: Subject) -> dict[str, Outcome]:
        found: dict[str, Outcome] = {}
        for group in self._groups:
            found.update(zip(group.rules, group.answer(subject, self._assuming), strict=True))
        self.unchanged_for = self.unchanged_for + 1 if found == self._last else 0
        self._last = found
        return found

    @contextmanager
    def assuming_no_change(self) -> Iterator[None]:
        """Nothing that is judged in the block may be kept unless `assumption_held`."""
        self._assuming = True
        try:
            yield
        finally:
            self._assuming = False

    def assumption_held(self) -> bool:
        confirmed = [group.confirm() for group in self._groups]
        return all(confirmed)


class _Group:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = [rule.name for rule in rules]
        names = dict.fromkeys(name for rule in rules for name in rule.names)
        self._program = conditions.program(tuple(rule.when for rule in rules), tuple(names))
        self._inputs = ""
        self._outcomes: list[Outcome] = []
        self._assumed: list[str] = []

    def answer(self, subject: Subject, assuming: bool) -> list[Outcome]:
        inputs = self._program.inputs(subject.value)
        if inputs != self._inputs:
            if assuming:
                self._assumed.append(inputs)
            else:
                self._inputs, [self._outcomes] = inputs, self._program.evaluate([inputs])
        return self._outcomes

    def confirm(self) -> bool:
        assumed, self._assumed = self._assumed, []
        return all(outcomes == self._outcomes for outcomes in self._program.evaluate(assumed))
