"""What a comparison of two checkpoints found, and whether they behave alike.

docs/gate.md has the measurements behind each bar.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from screener.core.text import name_some
from screener.core.verdicts import Severity
from screener.diffing.layers import Departure, first_departure
from screener.judge.judgement import Finding, Result
from screener.judge.scorecard import Scorecard, scorecard

MAX_KL = 0.03
"""Above what rounding a small model to 8 bits gives, and below what zeroing one matrix does."""

_ROUNDING = 0.25  # Four bits move a matrix by 10 to 20%.
_CAST = 0.003  # bfloat16 moves it by 0.17%.
_STRICTER = 10
_MANY = 0.2  # Norms and biases, which have no rows, may be two thirds of a tune's tensors.
# Warnings of what the KL on the passages does not show, such as a rare token's rows.
_UNSEEN = frozenset({
    "copied_tensors", "end_token_ignored", "float16_overflow", "rows_faint", "tie_contradicted",
    "untrained_tokens", "ability_fell", "conversion_harmed", "promise_unkept", "stop_token_stale",
})  # fmt: skip
# The forward pass shows all that these do. Others, such as rope_theta, matter most on long text.
_SHOWN_BY_THE_PASS = frozenset({"model_type", "quantization", "tie_word_embeddings", "vocab_size"})
_UNUSED_BY_TEXT = re.compile(r"vision|visual|audio|speech|image|projector|connector|mtp|v_head")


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
    """Whether its rows' changes are correlated, as training makes them and rounding does not."""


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

    @property
    def exam(self) -> Scorecard:
        """What B can do, beside A."""
        return scorecard(self.b.measurement, self.a.measurement)

    @property
    def departure(self) -> Departure | None:
        """The first layer at which B's states part from A's."""
        return first_departure(self.a.measurement, self.b.measurement)

    def objections(self, max_kl: float = MAX_KL) -> list[str]:
        """Why the two cannot be taken to behave alike. Empty if they can."""
        return list(_objections(self, max_kl))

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
            "exam": asdict(self.exam),
            "departure": asdict(departure) if (departure := self.departure) else None,
            "kl": self.kl,
            "top1_agreement": self.top1_agreement,
            "findings": [asdict(finding) for finding in self.findings],
        }


def _objections(diff: Diff, max_kl: float) -> Iterator[str]:
    yield from (f"{what} could not be compared: {why}" for what, why in diff.unchecked.items())
    if keys := [each.key for each in diff.settings if _matters(each, diff)]:
        yield f"settings differ: {name_some(keys)}"
    inherited = {finding.rule for finding in diff.a.findings}
    if "idle_chat_template" in inherited:  # The same fact, as it is said of a base.
        inherited.add("untrained_tokens")
    for finding in diff.findings:
        serious = finding.severity is Severity.CRITICAL or finding.rule in _UNSEEN
        if serious and finding.rule not in inherited:
            yield f"B has the {finding.severity} finding {finding.rule}"

    rewritten = [each.name for each in diff.tensors if (each.relative_change or 0) > _ROUNDING]
    if unused := list(filter(_UNUSED_BY_TEXT.search, rewritten)):
        yield f"text cannot show what the change to {name_some(unused, 3)} does"
    if diff.kl is None or diff.top1_agreement is None:
        return
    # The allowance is for rounding. Weights that were rearranged or tuned must give like outputs.
    rewritten = rewritten or _tuned(diff)
    allowed = max_kl / _STRICTER if rewritten else max_kl
    if diff.kl > allowed:
        why = f", as {name_some(rewritten, 1)} changed by more than rounding" if rewritten else ""
        yield f"KL is {diff.kl:.2g}, and at most {allowed:.2g} is allowed{why}"
    # Two models that know little are close in KL, however unlike. Disagreement grows as its root.
    if diff.top1_agreement < (least := 1 - math.sqrt(max_kl)):
        yield f"top-1 agreement is {diff.top1_agreement:.1%}, and at least {least:.1%} is needed"


def _tuned(diff: Diff) -> list[str]:
    """The tensors that look trained, as after a lost or doubled merge. A few may by chance."""
    moved = [each for each in diff.tensors if (each.relative_change or 0) > _CAST]
    patterned = [each.name for each in moved if each.patterned]
    return patterned if len(patterned) > _MANY * len(moved) else []


def _matters(setting: SettingChange, diff: Diff) -> bool:
    if setting.key == "generation.eos_token_id":  # GGUF has room for only one of them.
        for result, own, other in ((diff.a, setting.a, setting.b), (diff.b, setting.b, setting.a)):
            if result.measurement.description.layout == "gguf":
                return not set(own) <= set(other)
    return setting.key not in _SHOWN_BY_THE_PASS
