"""Builds a policy from its packs, and checks what users have written in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from screener.core.errors import UsageError
from screener.core.text import did_you_mean
from screener.core.verdicts import Severity
from screener.judge.rules import messages
from screener.judge.rules.conditions import Condition
from screener.judge.rules.names import Name, mistake_in
from screener.judge.rules.packs import Layers, find_pack, is_built_in
from screener.judge.rules.rule import Role, Rule, outranking

ACCEPT_STEP = "accept_step"
"""The one param that screener itself reads."""
_ACCEPTING = "The step at which baselines start afresh, after a change that was meant. 0 is none."


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...]
    """Those that are enabled, in the order they were first defined."""
    params: Mapping[str, float]
    definitions: Mapping[str, str]
    domains: tuple[str, ...] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    """Rule → the file that last set it."""
    meanings: Mapping[str, str] = field(default_factory=dict)
    """Param → what it sets, in a sentence."""

    @cached_property
    def names(self) -> frozenset[Name]:
        """Everything that its conditions and messages refer to."""
        return frozenset(name for rule in self.rules for name in (*rule.names, *rule.text_names))

    @cached_property
    def own_metrics(self) -> dict[str, Name]:
        return {key: Name(scope, key) for scope, key in self.names if scope == "now"}

    @cached_property
    def param_values(self) -> dict[Name, float]:
        return {Name("params", key): value for key, value in self.params.items()}

    @property
    def accept_step(self) -> float:
        return self.params[ACCEPT_STEP]


def load_policy(sources: Sequence[str] = (), params: Mapping[str, float] | None = None) -> Policy:
    """Layer built-in packs and files, later over earlier, and then ``params`` over them all."""
    layers = Layers(params={ACCEPT_STEP: 0}, meanings={ACCEPT_STEP: _ACCEPTING})
    for source in sources or ["default"]:
        layers.add(find_pack(source))
    rules = _rules(layers)
    _check_unused(layers, rules)
    enabled = tuple(rule for rule in rules if layers.rules[rule.name].get("enabled", True))
    if not enabled:
        raise UsageError(f"{', '.join(sources)} has no rules. Add some, or remove 'extends: []'.")
    last = {name: layers.set_in["rules", name][-1] for name in layers.rules}
    origins = {name: path.stem if is_built_in(path) else str(path) for name, path in last.items()}
    settled = override(layers.params, params or {}, "params")
    return Policy(enabled, settled, layers.define, tuple(layers.domains), origins, layers.meanings)


def override(
    params: Mapping[str, float], changes: Mapping[str, float], where: str
) -> dict[str, float]:
    for name, value in changes.items():
        if name not in params:
            hint = did_you_mean(name, params) or " `screener policy check` lists them."
            raise UsageError(f"{where}: the policy has no param {name!r}.{hint}")
        if not math.isfinite(value):
            raise UsageError(f"{where}: {name} is {value}. Give a finite number.")
    return {**params, **changes}


def _rules(layers: Layers) -> list[Rule]:
    roles = {name: keys.get("role") and Role(keys["role"]) for name, keys in layers.rules.items()}
    severities = {name: Severity(keys["severity"]) for name, keys in layers.rules.items()}
    for name, ladder in layers.ladders.items():
        with _mistakes_in(layers, "ladders", name):
            _check_rule_names([rule for rung in ladder for rule in rung], layers)
    above = {name: outranking(name, roles, layers.ladders.values()) for name in layers.rules}
    _check_no_circle(above, "The ladders and roles put these rules above one another")
    silencers = {name: keys.get("unless", ()) for name, keys in layers.rules.items()}
    _check_no_circle(silencers, "With 'unless', these rules would silence one another")

    rules = []
    for name, keys in layers.rules.items():
        others = [] if "unless" in keys else sorted(above[name])
        trade_offs = [other for other in others if roles[other] is Role.TRADE_OFF]
        no_milder = [other for other in others if severities[other].reaches(severities[name])]
        with _mistakes_in(layers, "rules", name, "when"):
            condition = Condition(keys["when"], layers.define)
        typed: dict[str, Any] = {
            "severity": severities[name],
            "role": roles[name],
            "condition": condition,
            "softened_by": trade_offs,
            "explained_by": [other for other in no_milder if other not in trade_offs],
        }
        rules.append(rule := Rule(**{k: v for k, v in keys.items() if k != "enabled"} | typed))
        parts = [("rules", name), *(("define", used) for used in condition.uses)]
        if not all(is_built_in(path) for part in parts for path in layers.set_in[part]):
            _check_rule(rule, layers)
    return rules


def _check_rule(rule: Rule, layers: Layers) -> None:
    def check(name: Name) -> None:
        if mistake := mistake_in(name, layers.params, layers.domains):
            raise ValueError(mistake)

    with _mistakes_in(layers, "rules", rule.name, "when"):
        for name in rule.names:
            if name.scope == "evidence":
                raise ValueError(f"{name} is for messages only. Use now.{name.key}.")
            check(name)
        rule.condition.check_type()
    for part in ("message", "causes", "advice"):
        with _mistakes_in(layers, "rules", rule.name, part):
            for name in messages.names_in(getattr(rule, part)):
                check(name)
    with _mistakes_in(layers, "rules", rule.name, "unless"):
        _check_rule_names(rule.unless, layers)


def _check_rule_names(names: Sequence[str], layers: Layers) -> None:
    for name in names:
        if name not in layers.rules:
            raise ValueError(f"there is no rule {name!r}.{did_you_mean(name, layers.rules)}")


def _check_no_circle(graph: Mapping[str, Sequence[str] | set[str]], fault: str) -> None:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise UsageError(f"{fault}: {', '.join(error.args[1][1:])}. Break the circle.") from error


def _check_unused(layers: Layers, rules: Sequence[Rule]) -> None:
    """A mistyped param or named condition would otherwise leave the real one as it was."""
    names = (name for rule in rules for name in (*rule.names, *rule.text_names))
    used = {
        "params": {ACCEPT_STEP} | {name.key for name in names if name.scope == "params"},
        "meanings": set(layers.params),
        "define": {name for rule in rules for name in rule.condition.uses},
    }
    for (section, name), (first, *_) in layers.set_in.items():
        if section in used and name not in used[section] and not is_built_in(first):
            hint = did_you_mean(name, used[section]) or " Remove it."
            raise UsageError(f"{first}, {section}: no rule uses {name!r}.{hint}")


@contextmanager
def _mistakes_in(layers: Layers, section: str, name: str, key: str = "") -> Iterator[None]:
    """Names the user's file that holds a mistake. In a built-in rule, it is a named condition's."""
    try:
        yield
    except ValueError as error:
        defining = (paths for (kind, _), paths in layers.set_in.items() if kind == "define")
        files: list[Path] = [*(path for paths in defining for path in paths)]
        files += layers.set_in[section, name]
        file = next((path for path in reversed(files) if not is_built_in(path)), files[-1])
        where = f"{file}, {section.removesuffix('s')} {name}{f', {key}' if key else ''}"
        raise UsageError(f"{where}: {error}") from error
