"""Loads rule packs, layers them and checks every rule."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from screener.core.errors import UsageError
from screener.core.paths import nearest_path
from screener.core.text import did_you_mean
from screener.core.userfiles.documents import read_yaml
from screener.core.verdicts import Severity
from screener.judge.rules import conditions, messages
from screener.judge.rules.names import Name, mistake_in
from screener.judge.rules.rule import Rule

PACKS = Path(str(files("screener.policies")))
CASES_SUFFIX = ".tests.yaml"
ACCEPT_STEP = "accept_step"
"""The one param that screener itself reads: baselines start afresh at this step."""
_MAX_FILES = 50
_KEYS_BUT_WHEN = {key.name for key in fields(Rule)} - {"when"}


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...]
    """Those that are enabled, in the order they were first defined."""
    params: Mapping[str, float]
    domains: tuple[str, ...] = ()
    origins: Mapping[str, str] = field(default_factory=dict)
    """Rule → the file that last set it."""

    @cached_property
    def names(self) -> frozenset[Name]:
        """Everything that its conditions and messages refer to."""
        return frozenset(name for rule in self.rules for name in (*rule.names, *rule.text_names))

    @property
    def accept_step(self) -> float:
        return self.params[ACCEPT_STEP]


def load_policy(sources: Sequence[str] = (), params: Mapping[str, float] | None = None) -> Policy:
    """Layer built-in packs and files, later over earlier, and then ``params`` over them all."""
    layers = _Layers()
    for source in sources or ["default"]:
        layers.add(find_pack(source, Path()))
    return layers.finish(", ".join(sources), params or {})


def built_in_packs() -> list[str]:
    return sorted(p.stem for p in PACKS.glob("*.yaml") if not p.name.endswith(CASES_SUFFIX))


def find_pack(source: str, folder: Path) -> Path:
    """A built-in pack by its bare name, or else a file, relative to ``folder``."""
    if source in built_in_packs():
        return PACKS / f"{source}.yaml"
    path = folder / Path(source).expanduser()
    if not path.exists():
        hint = did_you_mean(source, built_in_packs()) or nearest_path(path)
        raise UsageError(
            f"There is no policy file {path}.{hint} "
            f"Give a path, or a built-in pack: {', '.join(built_in_packs())}."
        )
    return path


def find_cases(source: str) -> tuple[Path, list[str]]:
    """Given either of NAME.yaml and NAME.tests.yaml, the cases and the policy that they test."""
    path = find_pack(source, Path())
    document = read_yaml(path)
    if not (isinstance(document, dict) and "cases" in document):
        if not (cases := path.with_suffix(CASES_SUFFIX)).exists():
            raise UsageError(f"{path} has no cases. Write some in {cases}: see docs/policies.md.")
        return cases, [source]
    beside = path.with_name(path.name.replace(CASES_SUFFIX, ".yaml"))
    return path, [str(beside)] if beside != path and beside.exists() else []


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


class _Layers:
    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}
        self._settings: dict[str, dict[str, Any]] = {}
        self._params: dict[str, float] = {ACCEPT_STEP: 0}
        self._domains: list[str] = []
        self._rule_files: dict[str, Path] = {}
        self._new_params: dict[str, Path] = {}
        self._added: set[Path] = set()

    def add(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        real = path.resolve()
        if real in extended_by:
            raise UsageError(f"{path} extends itself, directly or not. Break the circle.")
        if real in self._added:  # A second helping would undo what was set in between.
            return
        if len(self._added) + len(extended_by) >= _MAX_FILES:
            raise UsageError(f"{path}: a policy can layer {_MAX_FILES} files. Merge some.")
        pack = _read_pack(path)
        for source in pack.get("extends", ()):
            try:
                parent = find_pack(source, path.parent)
            except UsageError as error:
                raise UsageError(f"{path}, extends: {error}") from error
            self.add(parent, (*extended_by, real))
        self._added.add(real)
        self._domains += pack.get("domains", ())
        params = {name.lower(): float(value) for name, value in pack.get("params", {}).items()}
        if not _is_built_in(path):
            self._new_params |= {name: path for name in params if name not in self._params}
        self._params |= params
        for number, settings in enumerate(pack.get("rules", ()), start=1):
            self._add_rule(str(settings.get("name") or number), settings, path)

    def _add_rule(self, name: str, settings: dict[str, Any], path: Path) -> None:
        where = f"{path}, rule {name}"
        if self._rule_files.get(name) == path:
            raise UsageError(f"{where}: defined twice. Rename or merge them.")
        if name == "unreadable":
            raise UsageError(f"{where}: screener keeps this name for itself. Rename the rule.")
        inherited = self._settings.get(name, {})
        if not inherited and settings.keys() <= _KEYS_BUT_WHEN:
            hint = (
                did_you_mean(name, self._rules)
                or " To change a default rule, add 'extends: [default]'."
            )
            raise UsageError(f"{where}: it has no 'when', and overrides no rule.{hint}")
        if _is_built_in(path):
            settings = inherited | settings
        else:
            from screener.judge.rules.pack_schema import checked_rule

            settings = checked_rule(inherited, settings, where)
        # A pack that is layered over a user's file may keep that file's condition.
        built_in = _is_built_in(path) and (not inherited or self._rules[name].built_in)
        typed: dict[str, Any] = {
            "severity": Severity(settings["severity"]),
            "unless": tuple(settings.get("unless", ())),
        }
        self._rules[name] = Rule(**settings | typed, built_in=built_in)
        self._settings[name], self._rule_files[name] = settings, path

    def finish(self, where: str, params: Mapping[str, float]) -> Policy:
        enabled = tuple(rule for rule in self._rules.values() if rule.enabled)
        if not enabled:
            raise UsageError(f"{where} has no rules. Add 'extends: [default]', or some rules.")
        for rule in self._rules.values():
            if not rule.built_in and (mistake := next(self._mistakes(rule), None)):
                raise UsageError(f"{self._rule_files[rule.name]}, rule {rule.name}, {mistake}")
        self._check_params_are_used()
        origins = {
            name: path.stem if _is_built_in(path) else str(path)
            for name, path in self._rule_files.items()
        }
        settled = override(self._params, params, "params")
        return Policy(enabled, settled, tuple(self._domains), origins)

    def _mistakes(self, rule: Rule) -> Iterator[str]:
        part = "when"
        try:
            for name in rule.names:
                if name.scope == "evidence":
                    raise ValueError(f"{name} is for messages only. Use now.{name.key}.")
                self._check_name(name)
            conditions.check_type(rule.when)
            for part in ("message", "causes", "advice"):
                for name in messages.names_in(getattr(rule, part)):
                    self._check_name(name)
        except ValueError as error:
            yield f"{part}: {error}"
        others = self._rules.keys() - {rule.name}
        for other in rule.unless:
            if other not in others:
                yield f"unless: there is no other rule {other!r}.{did_you_mean(other, others)}"
        if rule.name in self._outranking(rule):
            yield "unless: these rules would silence one another. Break the circle."

    def _outranking(self, rule: Rule) -> set[str]:
        found: set[str] = set()
        waiting = list(rule.unless)
        while waiting:
            if (name := waiting.pop()) in self._rules and name not in found:
                found.add(name)
                waiting += self._rules[name].unless
        return found

    def _check_name(self, name: Name) -> None:
        if mistake := mistake_in(name, self._params, self._domains):
            raise ValueError(mistake)

    def _check_params_are_used(self) -> None:
        """A mistyped param would otherwise leave the real one at its default, silently."""
        names = (name for rule in self._rules.values() for name in (*rule.names, *rule.text_names))
        used = {ACCEPT_STEP} | {name.key for name in names if name.scope == "params"}
        for param, path in self._new_params.items():
            if param not in used:
                hint = did_you_mean(param, used) or " Remove it."
                raise UsageError(f"{path}, params: no rule uses {param!r}.{hint}")


def _is_built_in(path: Path) -> bool:
    return path.parent == PACKS


def _read_pack(path: Path) -> dict[str, Any]:
    if _is_built_in(path):
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        return dict(yaml.load(path.read_bytes(), loader))
    # Importing pydantic takes longer than screening a small model, so only users' files pay for it.
    from screener.judge.rules.pack_schema import checked_pack

    return checked_pack(read_yaml(path) or {}, str(path))
