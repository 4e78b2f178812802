"""A coloured shape on a coloured ground. No guess from the text alone does better than chance."""

from collections.abc import Iterator
from statistics import fmean

from screener.core.conversations import asking
from screener.measure.exam.cloze import gaps_in
from screener.measure.exam.items import Ability, Examinee, Item, Marks
from screener.measure.exam.pictures import COLOURS, SHAPES, Picture

_PICTURES = (
    Picture("red", "circle", "yellow"),
    Picture("green", "triangle", "blue"),
    Picture("blue", "square", "red"),
    Picture("yellow", "circle", "green"),
    Picture("red", "triangle", "green"),
    Picture("green", "square", "yellow"),
)
_BLIND = 0.4  # Guessing scores 0.28.


def _gap(right: str, choices: tuple[str, ...]) -> str:
    return "{" + "|".join(dict.fromkeys((right, *choices))) + "}"


def _items(_: Examinee) -> Iterator[Item]:
    for picture in _PICTURES:
        figure = f"{_gap(picture.colour, COLOURS)} {_gap(picture.shape, SHAPES)}"
        answer = f"A {figure} on a {_gap(picture.ground, COLOURS)}"
        yield from gaps_in(answer, asking("Describe the picture."), picture=picture)


def _shortfall(marks: Marks) -> str:
    score = fmean(marks.values())
    return f"it cannot see pictures: {score:.0%} right is a guess" if score < _BLIND else ""


ABILITY = Ability(
    "vision",
    "vision",
    "its chance of choosing the right colour or shape in a drawn picture",
    _items,
    share=250,
    fewest=6,
    for_chat=True,
    for_pictures=True,
    shortfall=_shortfall,
    suspects="Vision suffers from a wrong projector, vision tower or image processor.",
    guess=0.25,
)
