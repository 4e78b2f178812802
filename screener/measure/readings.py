"""Measured values, and the reasons why others are missing."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat

from screener.measure.metrics import catalog


@dataclass(frozen=True)
class Basis:
    """How a value was obtained. Two values may be compared only if their bases are equal."""

    version: int = 1
    reference: str = ""
    """Digest of the reference text or of the domain's token list."""
    tokenizer: str = ""
    """The tokenizer family, for metrics that mean something only within one."""
    sampled: bool = False


@dataclass(frozen=True)
class Reading:
    value: float
    basis: Basis = Basis()
    stderr: float | None = None
    evidence: str = ""
    """What is behind the number, such as the names of the tensors that were counted."""


@dataclass
class Readings:
    """Collects a checkpoint's readings. A metric has a finite value or a reason, never both."""

    values: dict[str, Reading] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    vectors: dict[str, dict[str, float]] = field(default_factory=dict)
    """The detail behind the values: a name → a tensor or a passage → its finite value."""

    def record(
        self,
        name: str,
        value: SupportsFloat,
        *,
        stderr: float | None = None,
        evidence: str = "",
        reference: str = "",
        tokenizer: str = "",
        sampled: bool = False,
    ) -> None:
        metric = catalog.lookup(name)
        if metric is None:
            raise KeyError(f"{name} is not in the metric catalog")
        # DuckDB sorts NaN above every number, so a stored NaN would satisfy any "greater than".
        if not math.isfinite(value):
            self.skip([name], "the value is not finite")
            return
        basis = Basis(metric.version, reference=reference, tokenizer=tokenizer, sampled=sampled)
        spread = float(stderr) if stderr is not None and math.isfinite(stderr) else None
        self.values[name] = Reading(float(value), basis, spread, evidence)
        self.unchecked.pop(name, None)

    def record_vector(self, name: str, values: Mapping[str, SupportsFloat]) -> None:
        self.vectors[name] = {label: float(v) for label, v in values.items() if math.isfinite(v)}

    def skip(self, names: Iterable[str], reason: str) -> None:
        """Give the reason for each of these that has neither a value nor a reason yet."""
        for name in names:
            if name not in self.values:
                self.unchecked.setdefault(name, reason)

    def merge(self, other: "Readings") -> None:
        self.values |= other.values
        self.vectors |= other.vectors
        reasons = other.unchecked | self.unchecked
        self.unchecked = {name: why for name, why in reasons.items() if name not in self.values}

    def without(self, names: Collection[str]) -> "Readings":
        return Readings(
            {name: reading for name, reading in self.values.items() if name not in names},
            {name: reason for name, reason in self.unchecked.items() if name not in names},
            self.vectors,
        )

    def get(self, name: str) -> float | None:
        reading = self.values.get(name)
        return reading.value if reading else None
