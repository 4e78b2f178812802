"""Measures how much of A's tune is in B, even where rounding is far larger than the tune.

Rounding is unrelated to the update that training made. So B − A, projected on that update, shows
only what B lacks of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from screener.core.text import name_some

# Every report imports this module, so what needs numpy is loaded only to measure.
if TYPE_CHECKING:
    from numpy.typing import NDArray

_TOLERANCE, _STANDARD_ERRORS = 0.1, 5
_HALF = 0.5


@dataclass(frozen=True)
class Share:
    value: float
    """1 if B has all of the update, 0 if it has none, and 2 if it has it twice."""
    stderr: float
    after_cast: float
    """What A itself would keep in bfloat16, which drops the smallest parts of an update."""

    def is_off(self, tolerance: float) -> bool:
        margin = tolerance + _STANDARD_ERRORS * self.stderr
        return not min(self.after_cast, 1) - margin <= self.value <= 1 + margin

    @property
    def words(self) -> str:
        return f"{self.value:z.0%}"


@dataclass(frozen=True)
class Projection:
    """Sums over some of a tensor's values, which add up over tensors."""

    update: float = 0
    """The squared length of the update."""
    in_b: float = 0
    in_cast: float = 0
    variance: float = 0
    unexplained: float = 0
    """The relative change that is left once the share is allowed for."""

    @classmethod
    def of(cls, base: "NDArray[Any]", a: "NDArray[Any]", b: "NDArray[Any]") -> "Projection":
        import ml_dtypes
        import numpy as np

        cast = a.astype(ml_dtypes.bfloat16)
        base, a, b, cast = (each.astype(np.float64) for each in (base, a, b, cast))
        # Weight decay and rounding both shrink a matrix, so what lies along the base is left out.
        update, change = (x - base * (x @ base / (base @ base or 1)) for x in (a - base, b - a))
        if not 1e-12 * (a @ a) < (size := update @ update) < math.inf:
            return cls()
        along = change @ update
        rest = np.square(change - update * along / size)
        unexplained = math.sqrt(rest.sum() / (a @ a))
        sums = [size, size + along, size + (cast - a) @ update, rest @ update**2, unexplained]
        return cls(*np.array(sums).tolist())


def _share(parts: list[Projection]) -> Share:
    size = sum(each.update for each in parts)
    return Share(
        float(sum(each.in_b for each in parts) / size),
        float(math.sqrt(sum(each.variance for each in parts)) / size),
        float(sum(each.in_cast for each in parts) / size),
    )


@dataclass(frozen=True)
class Tune:
    base: str
    whole: Share
    by_kind: Mapping[str, Share]
    strays: Mapping[str, Share]
    """Single tensors whose share is far from whole, as when one layer missed a merge."""
    is_guessed: bool = False
    """Whether nothing named the base. If it is only a relative, a lost tune can look whole."""

    @classmethod
    def of(
        cls, base: str, projections: Mapping[str, Projection], *, is_guessed: bool = False
    ) -> "Tune | None":
        """None if A does not differ from the base."""
        from screener.measure.tensors.names import kind_of

        if not (tuned := {name: each for name, each in projections.items() if each.update}):
            return None
        kinds = defaultdict(list)
        for name, each in sorted(tuned.items()):
            kinds[kind_of(name).removesuffix(".weight")].append(each)
        singly = {name: _share([each]) for name, each in tuned.items()}
        return cls(
            base,
            _share([*tuned.values()]),
            {kind: _share(parts) for kind, parts in kinds.items()},
            {name: share for name, share in singly.items() if share.is_off(_HALF)},
            is_guessed,
        )

    @property
    def is_clear(self) -> bool:
        """Whether a whole tune could be told from a lost one through the rounding."""
        return _TOLERANCE + _STANDARD_ERRORS * self.whole.stderr < 1

    def objections(self) -> Iterator[str]:
        whole, noise = self.whole, _STANDARD_ERRORS * self.whole.stderr
        off = {kind: each for kind, each in self.by_kind.items() if each.is_off(_TOLERANCE)}
        parts = [f"{each.words} in {name}" for name, each in (off or self.strays).items()]
        if not whole.is_off(_TOLERANCE) and whole.value + noise < _HALF:
            yield f"the tune is so small that bfloat16 rounds it away, and {whole.words} is left"
        elif whole.is_off(_TOLERANCE) and whole.value > 1:
            yield f"the tune is applied {whole.value:.1f} times over, counting from {self.base}"
        elif whole.is_off(_TOLERANCE) and whole.value < _TOLERANCE + noise:
            yield f"the tune is lost: these are the weights of {self.base}"
        elif parts or whole.is_off(_TOLERANCE):
            yield f"the tune is not whole: it has {name_some(parts, 4) or whole.words}"
