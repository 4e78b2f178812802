"""Settings with their files read and checked: what to measure, how to judge it, and for whom."""

import os
import shlex
from dataclasses import dataclass, replace

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.resources import Resources
from screener.core.settings import MACHINE_KEYS, Settings, as_list, expand_home
from screener.core.text import did_you_mean
from screener.core.userfiles.quantities import parse_size
from screener.db.owners import is_watch
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from screener.measure.recipe import Recipe
from screener.screening.ledger import Ledger
from screener.sources.targets import NO_BASE


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    ledger: Ledger
    base: str | None
    """The base that the user gave, if any."""
    compares: bool
    """Whether checkpoints are compared with their base at all."""
    default_base: str | None = None
    """The base of a checkpoint that names none."""
    headroom: bool = False
    """Whether the line from the base is walked at every save, and not only at a run's end."""

    @classmethod
    def load(
        cls, settings: Settings, *, owner: str | None = None, default_base: str | None = None
    ) -> "Plan":
        """With no ``owner``, commands that are given the same settings are the same owner."""
        for key in settings.keys() - Settings.__annotations__.keys():
            hint = did_you_mean(key, Settings.__annotations__)
            raise UsageError(f"There is no option {key!r}.{hint}")
        depth, domain = settings.get("depth") or Depth.PROBE, settings.get("domain")
        if depth not in list(Depth):
            raise UsageError(f"{depth!r} is not a depth. Use one of: {', '.join(Depth)}.")
        texts, tokens = settings.get("reference_text") or {}, settings.get("domain_tokens") or {}
        recipe = Recipe.load(
            Depth(depth),
            reference_text={name: expand_home(path) for name, path in texts.items()},
            domain_tokens={name: expand_home(path) for name, path in tokens.items()},
            input_tensor=settings.get("input_tensor"),
            output_tensor=settings.get("output_tensor"),
            probe_tokens=settings.get("probe_tokens"),
        )
        recipe.check_domain(domain)
        policy = load_policy(as_list(settings.get("policy")), settings.get("params"))
        given = settings.get("base")
        base = NO_BASE if given is False else given and os.fspath(given)
        spelled = _spell(settings | {"depth": depth, "base": base or default_base})
        ledger = Ledger(owner or spelled, Criteria(policy, domain or recipe.task))
        compares = base != NO_BASE
        return cls(
            recipe,
            ledger,
            (base or None) if compares else None,
            compares,
            default_base,
            bool(settings.get("headroom")),
        )

    @property
    def watched(self) -> bool:
        """Whether the owner is a watch entry, whose verdicts raise alerts."""
        return is_watch(self.ledger.owner)


def resources_of(settings: Settings) -> Resources:
    usual, threads = settings.get("resources") or Resources(), settings.get("threads")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise UsageError(f"There cannot be {threads!r} threads. Give a count above 0.")
    try:
        memory = parse_size(given) if (given := settings.get("memory")) else usual.memory_bytes
    except ValueError as error:
        raise UsageError(f"The memory limit: {error}") from error
    device = settings.get("device") or usual.device
    return replace(usual, device=device, threads=threads or usual.threads, memory_bytes=memory)


def _spell(settings: Settings) -> str:
    """The settings as a command line that means the same in any working directory."""

    def anchored(value: object) -> str:
        path = expand_home(str(value))
        return str(path.absolute() if os.path.exists(path) else value)  # noqa: PTH110

    words = ["--depth", str(settings["depth"])]
    for key, given in sorted(settings.items()):
        if key in ("depth", *MACHINE_KEYS) or not given:
            continue
        if given is True:
            words.append(f"--{key}")
            continue
        values = given if isinstance(given, list | tuple) else [given]
        if isinstance(given, dict):
            values = [f"{name}={anchored(value)}" for name, value in sorted(given.items())]
        for value in values:
            is_path = key in ("base", "policy")
            words += [f"--{key.replace('_', '-')}", anchored(value) if is_path else str(value)]
    return shlex.join(words)
