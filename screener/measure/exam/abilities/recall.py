"""Repeating a list of words from far back, at distances up to the context that a config promises.

The distance is made by skipping positions, so it costs no tokens.
"""

from collections.abc import Iterator
from itertools import takewhile

from screener.measure.exam.items import Ability, Examinee, Item, Marks, means_by_group
from screener.measure.exam.marking import EXACT

_WORDS = "river glass horse paper king salt window music garden stone doctor train winter bread"
# Models park their attention on the first tokens of a text, and on the first after a jump. With no
# sentence in either place, sound models fail at distances that they manage in real text.
_EARLIER = f"Here is a list to learn.\n{_WORDS}"
_AFTER_JUMP = " That was the list. It rained, and we went home.\n"
_NEAR = 16
_CUE = 2
_PARTS = (1 / 16, 1 / 4, 1 / 2, 3 / 4)


def _distances(examinee: Examinee) -> list[int]:
    reach = min(examinee.context, examinee.longest_jump)
    return [_NEAR, *(n for part in _PARTS if (n := int(reach * part)) > 4 * _NEAR)]


def _items(examinee: Examinee) -> Iterator[Item]:
    words = _WORDS.split()
    for count in range(_CUE, len(words)):
        for distance in _distances(examinee):
            yield Item(
                _AFTER_JUMP + " ".join(words[:count]),
                (f" {words[count]}",),
                group=str(distance),
                earlier=_EARLIER,
                distance=distance * (distance > _NEAR),
            )


def _shortfall(marks: Marks) -> str:
    """A sound public model fades by half of its context, so it must fail from a quarter on."""
    scores = sorted((int(group), score) for group, score in means_by_group(marks).items())
    near = scores[0][1]
    lost = list(takewhile(lambda each: each[1] < near / 5, reversed(scores)))
    if near < 0.5 or len(lost) < 3:
        return ""
    reach, failing = scores[-len(lost) - 1][0], lost[-1][0]
    return f"recall fails past {reach:,} tokens, and is {lost[-1][1]:.0%} at {failing:,}"


ABILITY = Ability(
    "recall",
    "recall",
    "its chance of repeating a word from earlier in its context",
    _items,
    EXACT,
    share=140,
    fewest=12,
    shortfall=_shortfall,
    suspects="Recall suffers from short training texts, or a changed rope setting or window.",
    leeway=2,
)
