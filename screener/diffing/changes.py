"""What a comparison of two checkpoints found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from screener.diffing.gate import MAX_KL, objections
from screener.judge.judgement import Finding, Result


@dataclass(frozen=True)
class SettingChange:
    key: str
    a: Any
    b: Any


@dataclass(frozen=True)
class TensorChange:
    name: str
    relative_change: float | None
    """‖B − A‖ / ‖A‖. None if the two could not be compared."""
    patterned: bool = False
    """Whether its rows changed alike, as in a tune. Each row's rounding is its own."""


@dataclass(frozen=True)
class LossChange:
    value: float
    """B's bits per byte less A's, on the passages that both read."""
    stderr: float


@dataclass(frozen=True)
class Diff:
    a: Result
    b: Result
    """Judged with A as its base."""
    settings: tuple[SettingChange, ...]
    tensors: tuple[TensorChange, ...]
    """The largest change first."""
    loss_change: Mapping[str, LossChange]
    kl: float | None
    """KL(A ‖ B), in nats for each token."""
    top1_agreement: float | None
    unchecked: Mapping[str, str]
    """What could not be compared → why."""
    notes: tuple[str, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.b.findings

    def objections(self, max_kl: float = MAX_KL) -> list[str]:
        """Why the two cannot be taken to behave alike. Empty if they can."""
        return list(objections(self, max_kl))

    @property
    def same(self) -> bool:
        return not self.objections()

    def to_json(self) -> dict[str, Any]:
        """The object that ``--format json`` prints."""
        return {
            "settings": [asdict(setting) for setting in self.settings],
            "tensors": [
                {"name": t.name, "relative_change": t.relative_change} for t in self.tensors
            ],
            "loss_change": {domain: asdict(change) for domain, change in self.loss_change.items()},
            "kl": self.kl,
            "top1_agreement": self.top1_agreement,
            "findings": [asdict(finding) for finding in self.findings],
        }
