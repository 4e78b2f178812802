"""Whether two checkpoints behave alike. docs/gate.md has the measurements behind each bar."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from screener.core.text import name_some
from screener.core.verdicts import Severity

if TYPE_CHECKING:
    from screener.diffing.changes import Diff, SettingChange

MAX_KL = 0.03
"""Above what rounding a small model to 8 bits gives, and below what zeroing one matrix does."""

_ROUNDING = 0.25  # Four bits move a matrix by 10 to 20%.
_CAST = 0.003  # bfloat16 moves it by 0.17%.
_STRICTER = 10
_MANY = 0.2  # Norms and biases, which have no rows, may be two thirds of a tune's tensors.
# Warnings of what the passages do not show, such as a rare token's rows.
_UNSEEN = frozenset({
    "copied_tensors", "end_token_ignored", "float16_overflow", "rows_faint", "tie_contradicted",
    "untrained_tokens",
})  # fmt: skip
# The forward pass shows all that these do. Others, such as rope_theta, matter most on long text.
_SHOWN_BY_THE_PASS = frozenset({"model_type", "tie_word_embeddings", "vocab_size"})
_UNUSED_BY_TEXT = re.compile(r"vision|visual|audio|speech|image|projector|connector|mtp|v_head")


def objections(diff: "Diff", max_kl: float) -> Iterator[str]:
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


def _tuned(diff: "Diff") -> list[str]:
    """As when a merge is lost, doubled or scaled wrong. A few matrices may look so by chance."""
    moved = [each for each in diff.tensors if (each.relative_change or 0) > _CAST]
    patterned = [each.name for each in moved if each.patterned]
    return patterned if len(patterned) > _MANY * len(moved) else []


def _matters(setting: "SettingChange", diff: "Diff") -> bool:
    if setting.key == "generation.eos_token_id":  # GGUF has room for only one of them.
        for result, own, other in ((diff.a, setting.a, setting.b), (diff.b, setting.b, setting.a)):
            if result.measurement.description.layout == "gguf":
                return not set(own) <= set(other)
    return setting.key not in _SHOWN_BY_THE_PASS
