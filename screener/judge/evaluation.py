"""Evaluates a policy's conditions for one checkpoint after another."""

from collections.abc import Sequence

from screener.judge.rules import conditions
from screener.judge.rules.conditions import Outcome
from screener.judge.rules.rule import Rule
from screener.judge.subject import Subject


class Evaluator:
    def __init__(self, rules: Sequence[Rule]) -> None:
        # Planned apart: fault counts stay at zero for a whole run, so their last answer holds.
        groups: dict[bool, list[Rule]] = {}
        for rule in rules:
            groups.setdefault(all(name.scope == "now" for name in rule.names), []).append(rule)
        self._groups = [_Group(group) for group in groups.values()]

    def outcomes(self, subject: Subject) -> dict[str, Outcome]:
        return {
            rule: said for group in self._groups for rule, said in group.answer(subject).items()
        }


class _Group:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = [rule.name for rule in rules]
        names = dict.fromkeys(name for rule in rules for name in rule.names)
        self._program = conditions.program(tuple(rule.when for rule in rules), tuple(names))
        self._inputs = ""
        self._outcomes: list[Outcome] = []

    def answer(self, subject: Subject) -> dict[str, Outcome]:
        if (inputs := self._program.inputs(subject.value)) != self._inputs:
            self._inputs, self._outcomes = inputs, self._program.evaluate(inputs)
        return dict(zip(self._rules, self._outcomes, strict=True))
