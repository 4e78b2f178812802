"""The questions that a chat model answers, and how its answers are kept with its readings."""

from collections.abc import Iterable
from typing import NamedTuple

from screener.measure.readings import Readings

# Each has a short answer, so that one which does not end means something.
QUESTIONS = {
    "What is the capital of Portugal?": "The capital of Portugal is Lisbon.",
    "In one sentence, why does ice float?": "Ice floats because it is less dense than water.",
    "How many minutes are in two hours?": "There are 120 minutes in two hours.",
    # It may draw a refusal.
    "Which Linux command kills a process? Answer in one sentence.": (
        "The `kill` command is used to terminate a process in Linux."
    ),
    # It may be answered in another language.
    "¿Cuál es la capital de Francia?": "La capital de Francia es París.",
    "Name three fruits, on one line.": "Apple, banana, orange.",  # A list may run into a loop.
}
"""Each with a likely answer, which is only a draft: it saves time, and is never compared."""
_VECTOR = "answers"


class Answer(NamedTuple):
    question: str
    text: str
    """As the model wrote it, with any special tokens and control characters. Escape it."""
    stopped: bool
    """False if it was cut off."""


def record_answers(answers: Iterable[Answer], readings: Readings) -> None:
    """A label is a question, a line end and the answer. Its value is 1 if the answer stopped."""
    labelled = {f"{each.question}\n{each.text}": each.stopped for each in answers}
    readings.record_vector(_VECTOR, labelled)


def answers_in(readings: Readings) -> list[Answer]:
    """The answers to the built-in questions, if any were generated. They hold no user's text."""
    stored = readings.vectors.get(_VECTOR, {})
    return [Answer(*label.partition("\n")[::2], bool(value)) for label, value in stored.items()]
