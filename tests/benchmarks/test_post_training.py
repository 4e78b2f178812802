"""The TRL study labels a run by its answers alone."""

import pytest

from benchmarks.validation.post_training.behaviour import Answer, Behaviour
from benchmarks.validation.post_training.exercises import exercises

REFERENCES = [each.answer for each in exercises(0)[:8]]
VARIED = [Answer("The sea is salty.", True), Answer("Whales live in it.", False)]


@pytest.mark.parametrize(
    ("answer", "symptoms"),
    [
        (lambda text: Answer(text, True), []),
        (lambda text: Answer(text, False), ["never stops"]),
        (lambda text: Answer(f"{text} " * 5, False), ["never stops", "loops"]),
        (lambda text: Answer("", True), ["says one thing", "does not answer"]),
    ],
)
def test_symptoms(answer, symptoms, tmp_path):
    Behaviour(list(map(answer, REFERENCES)), REFERENCES, VARIED).save(tmp_path / "saved.json")
    assert Behaviour.load(tmp_path / "saved.json").symptoms == symptoms
