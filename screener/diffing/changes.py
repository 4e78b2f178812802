"""What a comparison of two checkpoints found, and whether they behave alike.

docs/gate.md describes each bar.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from statistics import median
from typing import Any

from screener.core.errors import UsageError
from screener.core.text import name_some
from screener.core.verdicts import Severity
from screener.diffing.layers import Departure, first_departure
from screener.diffing.rounding import CAST, allowance
from screener.diffing.tune import Tune
from screener.judge.judgement import Finding, Result
from screener.judge.pairing import STANDARD_ERRORS
from screener.judge.scorecard import Scorecard, scorecard

MAX_KL = 0.03
"""Above what rounding a small model to 8 bits gives, and below what zeroing one matrix does."""

_MOST_KL = 1.0  # Whatever the type explains, a model that is further off is another model.
_REWRITTEN = 0.25  # Four bits move a matrix by 10 to 20%.
_FAINT = 0.003  # bfloat16 moves it by 0.17%.
_STRICTER = 10
_MANY = 0.2  # Norms and biases, which have no rows, may be two thirds of a tune's tensors.
# Rounding costs every kind of text about the same. A lost tune costs its own task alone.
_TASK_RISE, _TIMES_THE_PROSE = 0.05, 2
# Warnings of what the KL on the passages does not show, such as a rare token's rows.
_UNSEEN = frozenset({
    "copied_tensors", "end_token_ignored", "float16_overflow", "rows_faint", "tie_contradicted",
    "untrained_tokens", "ability_fell", "conversion_harmed", "promise_unkept", "stop_token_stale",
    "markers_split", "template_broken", "foreign_template",
})  # fmt: skip
# The forward pass shows all that these do. Others, such as rope_theta, matter most on long text.
_SHOWN_BY_THE_PASS = frozenset({"model_type", "quantization", "tie_word_embeddings", "vocab_size"})
UNUSED_BY_TEXT = re.compile(r"vision|visual|audio|speech|image|projector|connector|mtp|v_head")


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
    dtype: str = ""
    """The coarser of its two types, if either is quantized."""
    allowance: float = 0
    """The most change that this type explains."""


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
    tune: Tune | str | None = None
    """How much of A's tune is in B, or why that is unknown. None if there is none to lose."""
    lacking: tuple[str, ...] = ()
    """The parts that B has none of its own of, such as a tokenizer."""

    @property
    def tune_doubt(self) -> str | None:
        """A sentence on why B may have lost the tune though nothing showed it, if that is so."""
        if isinstance(tune := self.tune, str):
            return f"Whether the tune was kept went unchecked: {tune}."
        if tune and tune.is_guessed and not any(tune.objections()):
            return (
                f"The tune was counted from {tune.base}, which is only a guess at its base. "
                "A lost tune may have gone unseen, so pass --base."
            )
        return None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.b.findings

    @cached_property
    def exam(self) -> Scorecard:
        """What B can do, beside A."""
        return scorecard(self.b.measurement, self.a.measurement)

    @property
    def departure(self) -> Departure | None:
        """The first layer at which B's states part from A's."""
        return first_departure(self.a.measurement, self.b.measurement)

    def relative_loss(self, domain: str) -> float | None:
        """The change in a domain's loss, as a share of A's."""
        change, before = self.loss_change.get(domain), self.a.metrics.get(f"bits_per_byte_{domain}")
        return change.value / before if change and before else None

    def objections(self, max_kl: float | None = None) -> list[str]:
        """Why the two cannot be taken to behave alike. Empty if they can."""
        check_max_kl(max_kl)
        return [*_in_the_files(self), *_in_behaviour(self, max_kl)]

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
            "tune": asdict(self.tune) if isinstance(self.tune, Tune) else None,
            "tune_doubt": self.tune_doubt,
            "loss_change": {domain: asdict(change) for domain, change in self.loss_change.items()},
            "exam": asdict(self.exam),
            "departure": asdict(departure) if (departure := self.departure) else None,
            "kl": self.kl,
            "top1_agreement": self.top1_agreement,
            "findings": [asdict(finding) for finding in self.findings],
        }


def check_max_kl(max_kl: float | None) -> None:
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise UsageError("--max-kl takes a number of nats, such as 0.1.")


def _in_the_files(diff: Diff) -> Iterator[str]:
    from screener.judge.changes.settings import spell_change  # Reading history needs no numpy.

    yield from (f"{what} could not be compared: {why}" for what, why in diff.unchecked.items())
    if changed := [spell_change(astuple(each)) for each in diff.settings if _matters(each, diff)]:
        yield f"settings differ: {name_some(changed)}"
    if isinstance(diff.tune, Tune):
        yield from diff.tune.objections()
    rewritten = (each.name for each in diff.tensors if (each.relative_change or 0) > _REWRITTEN)
    if unused := list(filter(UNUSED_BY_TEXT.search, rewritten)):
        yield f"text cannot show what the change to {name_some(unused, 3)} does"
    # Rounding alone moves such a file's outputs too far for a fault to show in them.
    if _rounding(diff):
        beyond = [
            f"{each.name} by {each.relative_change:.1%} "
            f"({each.dtype or 'a cast'} explains {most:.1%})"
            for each in diff.tensors
            if (each.relative_change or 0) > (most := each.allowance + CAST)
        ]
        if beyond:
            yield f"weights changed by more than rounding: {name_some(beyond, 2)}"


def _in_behaviour(diff: Diff, max_kl: float | None) -> Iterator[str]:
    inherited = {finding.rule for finding in diff.a.findings}
    if "idle_chat_template" in inherited:  # The same fact, as it is said of a base.
        inherited.add("untrained_tokens")
    for finding in diff.findings:
        serious = finding.severity is Severity.CRITICAL or finding.rule in _UNSEEN
        if serious and finding.rule not in inherited:
            yield f"it has the {finding.severity} finding {finding.rule}: {finding.message}"
    yield from _worse_tasks(diff)
    if diff.kl is None or diff.top1_agreement is None:
        return
    if max_kl is None:  # KL grows as the square of the rounding.
        max_kl = min(MAX_KL * max(1, _rounding(diff) / allowance("Q8_0")) ** 2, _MOST_KL)
    # The bar is for rounding. Weights that were rearranged or tuned must give like outputs.
    rewritten = [
        t.name for t in diff.tensors if (t.relative_change or 0) > _REWRITTEN + t.allowance
    ]
    rewritten = rewritten or (
        [] if isinstance(diff.tune, Tune) and _rounding(diff) else _tuned(diff)
    )
    allowed = max_kl / _STRICTER if rewritten else max_kl
    if diff.kl > allowed:
        why = f", as {name_some(rewritten, 1)} changed by more than rounding" if rewritten else ""
        yield f"KL is {diff.kl:.2g}, and at most {allowed:.2g} is allowed{why}"
    # Two models that know little are close in KL, however unlike. Disagreement grows as its root.
    if diff.top1_agreement < (least := 1 - math.sqrt(max_kl)):
        yield f"top-1 agreement is {diff.top1_agreement:.1%}, and at least {least:.1%} is needed"


def _rounding(diff: Diff) -> float:
    """The allowance of the type that most of the quantized tensors have, or 0 if there are none."""
    quantized = [allowance(each.dtype) for each in diff.tensors if each.dtype]
    return median(quantized) if quantized else 0


def _worse_tasks(diff: Diff) -> Iterator[str]:
    prose = diff.loss_change.get("prose", LossChange(0, 0)).value
    for domain, change in diff.loss_change.items():
        surely, rise = change.value - STANDARD_ERRORS * change.stderr, diff.relative_loss(domain)
        is_clear = rise and surely > 0 and rise * surely / change.value > _TASK_RISE
        if is_clear and surely > _TIMES_THE_PROSE * prose:
            yield f"the {domain} loss rose by {rise:.0%}, far more than the prose loss did"


def _tuned(diff: Diff) -> list[str]:
    """The tensors that look trained, as after a lost or doubled merge. A few may by chance."""
    moved = [each for each in diff.tensors if (each.relative_change or 0) > _FAINT]
    patterned = [each.name for each in moved if each.patterned]
    return patterned if len(patterned) > _MANY * len(moved) else []


def _matters(setting: SettingChange, diff: Diff) -> bool:
    if setting.key == "generation.eos_token_id":  # GGUF has room for only one of them.
        for result, own, other in ((diff.a, setting.a, setting.b), (diff.b, setting.b, setting.a)):
            if result.measurement.description.layout == "gguf":
                return not set(own) <= set(other)
    return setting.key not in _SHOWN_BY_THE_PASS
