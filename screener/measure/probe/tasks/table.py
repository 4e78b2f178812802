"""The probe's tasks, by the name that ``Prober.run`` takes."""

from collections.abc import Callable
from dataclasses import dataclass

from screener.measure.probe.tasks.compare import compare
from screener.measure.probe.tasks.generate import answer_prompts, generate
from screener.measure.probe.tasks.line import walk_line
from screener.measure.probe.tasks.score import measure


@dataclass(frozen=True)
class Task:
    run: Callable[..., object]
    """It takes the models and then the options. The parent unpickles its result without torch."""
    makes_many_passes: bool = False
    """Then it pays to keep a model's weights in the host's memory."""


TASKS = {
    "score": Task(measure),
    "generate": Task(generate, makes_many_passes=True),
    "answer_prompts": Task(answer_prompts, makes_many_passes=True),
    "compare": Task(compare),
    "line": Task(walk_line),
}
