"""What an exam is made of: abilities, and the items that test them."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from screener.core.conversations import Prompt
from screener.measure.exam.marking import CHOICE, Marking
from screener.measure.exam.pictures import Picture

if TYPE_CHECKING:  # Every command imports the table of abilities, and templates bring numpy.
    from screener.measure.chat.template import AnswerFrame, ChatTemplate


@dataclass(frozen=True)
class Item:
    """A prompt and its answers. Tokens that several items begin with are computed only once.

    So a run of items that each go on from the last one's right answer costs as much as its last.
    """

    prompt: "str | Prompt | AnswerFrame"
    """Plain text to continue, messages for the chat template, or what a template has written."""
    right: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    group: str = ""
    """A part of the ability that may fail by itself, such as a language or a distance."""
    earlier: str = ""
    """Text that comes ``distance`` positions before a plain prompt, with no tokens in between."""
    distance: int = 0
    picture: Picture | None = None
    name: str = ""
    """What identifies it, if its text differs from one template to another."""

    @cached_property
    def label(self) -> str:
        """Its name in a stored vector, by which any two checkpoints are paired on it."""
        parts = self.prompt, self.right, self.wrong, self.earlier, self.distance, self.picture
        return f"{self.group}:{hashlib.sha256(repr(self.name or parts).encode()).hexdigest()[:8]}"


Marks = Mapping[str, float]
"""Each item's mark, by its label."""


def group_of(label: str) -> str:
    return label.rpartition(":")[0]


def means_by_group(marks: Marks) -> dict[str, float]:
    groups = defaultdict(list)
    for label, mark in marks.items():
        groups[group_of(label)].append(mark)
    return {group: fmean(some) for group, some in groups.items()}


@dataclass(frozen=True)
class Examinee:
    """What an ability may know of the model, to choose its items."""

    context: int
    """The number of tokens that its config promises."""
    longest_jump: int
    """The longest distance that skipping positions can stand in for."""
    template: "ChatTemplate | None"


@dataclass(frozen=True)
class Ability:
    name: str
    title: str
    """Its name in a sentence, such as "other languages"."""
    meaning: str
    """What its score is, for a reader who has not seen the items."""
    items: Callable[[Examinee], Iterable[Item]] = lambda _: ()
    """The most telling come first, since the budget cuts them off. It raises UnsupportedError,
    with the reason, for a model that cannot be tested."""
    marking: Marking = CHOICE
    share: int = 0
    """Its part of the budget: about as many tokens as a chat model spends on it by default."""
    fewest: int = 3
    """With fewer items than this it is not tested at all."""
    for_chat: bool = False
    for_pictures: bool = False
    by_opening: bool = False
    """Whether it is marked on an answer's first words, and so cannot test one that thinks."""
    domain: str | None = None
    """The reference text that is read in place of items. It is marked by the byte."""
    guess: float = 0
    """About what a model scores by guessing."""
    leeway: float = 1
    """How much further than others it may fall, since sound tunes move some scores more."""
    is_style: bool = False
    """Whether a tune for one task may rightly give it up."""
    opposite: str = ""
    """The name of an ability whose loss would raise this score, which is then no gain."""
    failure: str = ""
    """What a wrong answer does, to follow "9 of 10 answers", if that says more than a score."""
    shortfall: Callable[[Marks], str] = lambda _: ""
    """In words, how these marks fall short of what the model's own files promise, if they do."""
    lost_if: str = ""
    """A reason for not testing it which means that a model does not have it at all."""
    suspects: str = ""
    """A sentence on what usually harms it, if that is particular to this ability."""
    version: int = 1
    """Raised whenever the items or their marking change, so that checkpoints are measured again."""

    @property
    def metric(self) -> str:
        return f"ability_{self.name}"
