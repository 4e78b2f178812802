"""Finds rule packs, and layers them into one set of settings."""

from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from screener.core.errors import UsageError
from screener.core.text import did_you_mean, nearest_path
from screener.core.userfiles.documents import read_yaml
from screener.judge.rules.rule import Ladder

PACKS = Path(str(files("screener.policies")))
CASES_SUFFIX = ".tests.yaml"
_MAX_FILES = 50


def built_in_packs() -> list[str]:
    return sorted(p.stem for p in PACKS.glob("*.yaml") if not p.name.endswith(CASES_SUFFIX))


def is_built_in(path: Path) -> bool:
    """The test suite checks these, which spares every start a tenth of a second."""
    return path.parent == PACKS


def find_pack(source: str, folder: Path = Path()) -> Path:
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


@dataclass
class Layers:
    """What the packs say, with later files winning over earlier ones."""

    rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    params: dict[str, float] = field(default_factory=dict)
    meanings: dict[str, str] = field(default_factory=dict)
    define: dict[str, str] = field(default_factory=dict)
    ladders: dict[str, Ladder] = field(default_factory=dict)
    domains: list[str] = field(default_factory=list)
    set_in: dict[tuple[str, str], list[Path]] = field(default_factory=dict)
    """The files that set each entry, by its section and name."""
    _added: set[Path] = field(default_factory=set)

    def add(self, path: Path, extended_by: tuple[Path, ...] = ()) -> None:
        real = path.resolve()
        if real in extended_by:
            raise UsageError(f"{path} extends itself, directly or not. Break the circle.")
        if real in self._added:  # Adding it again would undo what was set in between.
            return
        if len(self._added) + len(extended_by) >= _MAX_FILES:
            raise UsageError(f"{path}: a policy can layer {_MAX_FILES} files. Merge some.")
        pack = _read(path)
        if not (pack or self._added):  # A file that was cut short must not pass for the default.
            raise UsageError(f"{path} is empty. Add some rules or params, or leave it out.")
        # A file that names no parent builds on the layers below it, or else on the default pack.
        for source in pack.get("extends", () if self._added else ["default"]):
            try:
                parent = find_pack(source, path.parent)
            except UsageError as error:
                raise UsageError(f"{path}, extends: {error}") from error
            self.add(parent, (*extended_by, real))
        self._added.add(real)
        self.domains += pack.get("domains", ())
        for section in _TYPES:
            for name, value in pack.get(section, {}).items():
                getattr(self, section)[name.lower()] = _TYPES[section](value)
                self.set_in.setdefault((section, name.lower()), []).append(path)
        for number, keys in enumerate(pack.get("rules", ()), start=1):
            self._add_rule(str(keys.get("name") or number), keys, path)

    def _add_rule(self, name: str, keys: dict[str, Any], path: Path) -> None:
        where, inherited = f"{path}, rule {name}", self.rules.get(name, {})
        if path in self.set_in.setdefault(("rules", name), []):
            raise UsageError(f"{where}: defined twice. Rename or merge them.")
        if name == "unreadable":
            raise UsageError(f"{where}: screener keeps this name for itself. Rename the rule.")
        self.set_in["rules", name].append(path)
        if is_built_in(path):
            self.rules[name] = inherited | keys
            return
        from screener.judge.rules.pack_schema import RULE_KEYS, checked_rule

        if not inherited and keys.keys() <= RULE_KEYS - {"when"}:
            hint = did_you_mean(name, self.rules) or " Add one, or extend the rule's pack."
            raise UsageError(f"{where}: it has no 'when', and overrides no rule.{hint}")
        self.rules[name] = checked_rule(inherited, keys, where)


def _ladder(rungs: list[Any]) -> Ladder:
    return [[rung] if isinstance(rung, str) else rung for rung in rungs]


_TYPES: dict[str, Any] = {"params": float, "meanings": str, "define": str, "ladders": _ladder}


def _read(path: Path) -> dict[str, Any]:
    if is_built_in(path):
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        return dict(yaml.load(path.read_bytes(), loader))
    # Importing pydantic takes longer than screening a small model, so only users' files pay for it.
    from screener.judge.rules.pack_schema import checked_pack

    return checked_pack(read_yaml(path) or {}, str(path))
