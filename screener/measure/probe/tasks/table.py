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
    host_bytes: float = 0
    """How much of the host's memory it is worth spending to keep a model's weights resident."""


TASKS = {
    "score": Task(measure),
    # Each token reads every weight. This much is about what a large model's streamed pass takes.
    "generate": Task(generate, host_bytes=1.6e9),
    "answer_prompts": Task(answer_prompts, host_bytes=1.6e9),
    "compare": Task(compare),
    "line": Task(walk_line),
}
