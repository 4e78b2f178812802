"""Keeps the first steps of pretraining out of a ranking by the gap, which they would win."""

from collections import defaultdict
from collections.abc import Sequence

from screener.judge.judgement import Result
from screener.measure.embeddings.domains import BUILT_IN_DOMAINS

BARELY_TRAINED = "it is barely trained: its digits' rows lie almost as far apart as random ones"

# Random rows give a math gap of 2, and pretraining brings it down: each small public model that
# was tried gives under 1.4. Wider ones may give more, so only the first figure is proof alone.
_RANDOM_GAP, _EARLY_GAP, _SETTLED_GAP = 1.9, 1.7, 1.5


def barely_trained(results: Sequence[Result]) -> set[str]:
    """The keys of those whose gap is that of random rows, or near it in a run where it settles.

    The results are in run order.
    """
    keys, settles = set(), defaultdict[str, bool](bool)
    for result in reversed(results):
        at, gap = result.measurement.location, result.measurement.readings.values.get("gap_math")
        if gap and gap.basis.reference == BUILT_IN_DOMAINS["math"].digest:
            if gap.value > (_EARLY_GAP if settles[at.run_key] else _RANDOM_GAP):
                keys.add(at.key)
            settles[at.run_key] |= gap.value < _SETTLED_GAP
    return keys
