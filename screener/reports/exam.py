"""Lays the exam out in tables, which the terminal, Markdown and the pages all show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from screener.core.choices import Format
from screener.judge.judgement import Result
from screener.judge.scorecard import Answer, Score, Scorecard
from screener.judge.summary import quoted, risen_openings, what_changed, what_was_not_tested
from screener.measure.metrics import catalog
from screener.reports.tables import (
    MARKS,
    Column,
    Row,
    Table,
    print_note,
    print_notes,
    print_rows,
    print_section,
)

OUTCOMES = {"gained": "✓ better", "lost": "✗ worse", "changed": "changed", "unchanged": "noise"}
_MOST_ANSWERS = 3
_MOST_SIDE_BY_SIDE = 6  # They fit in 80 columns.
_SCORES = "A percentage is the model's chance of being right, so higher is better."
_LOSSES = "A loss is in bits per byte, and lower is better."
_ALONE = "± is the 95% interval of the score."
_COMPARED = (
    "Both are scored on the items that they share. A change is in percentage points, and ± is its "
    "95% interval. Noise means that the change is under two points, or cannot be told from chance."
)
_CHANGED = "Changed means that it is real but no gain, as when a model refuses every request."
_GRID_MARKS = MARKS | {"changed": "~"}
GRID_KEY = (
    f"{_SCORES} ✓ is better and ✗ is worse than its baseline, by more than the noise, on the items "
    "that they share. ~ is a real change that is no gain."
)


@dataclass(frozen=True)
class ExamView:
    """One scorecard, under the names by which the reader knows its two checkpoints."""

    card: Scorecard
    before: str
    after: str

    @classmethod
    def of(cls, result: Result) -> "ExamView":
        return cls(result.exam, "base" if result.exam.baseline == result.base else "before", "now")

    @property
    def table(self) -> Table:
        """The user's own task comes first."""
        card = self.card
        rows = [row for score in card.scores for row in _rows(score)]
        if card.baseline:  # Then ± is of the change, which a score with no baseline lacks.
            rows = [row if row["change"] else {**row, "margin": None} for row in rows]
        columns = [
            Column("title", "task and abilities" if card.task else "ability"),
            Column("before", self.before, ""),
            Column("after", self.after if card.baseline else "score", ""),
            Column("change", "change", ""),
            Column("margin", "±", ""),
            Column("outcome", "result"),
        ]
        return Table(columns, rows).filled()

    @property
    def key(self) -> str:
        losses = [_LOSSES for score in self.card.task[:1] if score.unit == "bits per byte"]
        changed = {_CHANGED for score in self.card.scores if score.outcome == "changed"}
        return " ".join([_SCORES, *losses, _COMPARED if self.card.baseline else _ALONE, *changed])

    @property
    def meanings(self) -> dict[str, str]:
        metrics = ((score.title, catalog.lookup(score.metric)) for score in self.card.scores)
        return {title: f"{metric.meaning}." for title, metric in metrics if metric}

    @property
    def openings(self) -> str:
        return risen_openings(self.card)

    @property
    def untested(self) -> str:
        return what_was_not_tested(self.card)

    @property
    def changes(self) -> list[str]:
        base = self.card.baseline if self.before == "base" else None
        return [f"{label}: {text}" for label, text in what_changed(self.card, base).items()]

    @property
    def sentences(self) -> list[str]:
        return [*self.changes, *filter(None, [self.openings])]

    def sides(self, answer: Answer) -> dict[str, str]:
        if answer.baseline_answer is None:
            return {self.after: answer.answer}
        if answer.baseline_answer == answer.answer:
            return {"both": answer.answer}
        return {self.before: answer.baseline_answer, self.after: answer.answer}


def print_exam(view: ExamView, heading: str, output: Format) -> None:
    if not view.card.scores:
        return
    columns, rows = view.table
    print_rows(rows, columns, output, title=heading, gap=True)
    changed = {score.title for score in view.card.scores if score.is_real or score.parts}
    meanings = (f"{name}: {text}" for name, text in view.meanings.items() if name in changed)
    print_notes([view.key, *meanings], output, style="dim")
    if view.openings:
        print_note(view.openings, output, gap=True)
    for answer in view.card.telling_answers[:_MOST_ANSWERS]:
        sides = view.sides(answer)
        width = max(map(len, sides)) + 1
        lines = (f"{side + ':':{width}} {quoted(text)}" for side, text in sides.items())
        print_section(answer.question, lines, output)


def _rows(score: Score, indent: str = "") -> Iterator[Row]:
    yield {
        "title": indent + score.title,
        "before": score.show(score.baseline_value),
        "after": score.show(score.value),
        "change": score.shown_change,
        "margin": score.shown_margin and score.shown_margin.removeprefix("±"),
        "outcome": OUTCOMES.get(score.outcome or ""),
    }
    for part in score.parts:
        yield from _rows(part, "· ")


def by_metric(cards: Sequence[Scorecard]) -> dict[str, list[Score | None]]:
    """Each score of these checkpoints, with None for one that was not tested on it."""
    scores = [{score.metric: score for score in card.scores} for card in cards]
    fullest_first = sorted(scores, key=len, reverse=True)
    return {metric: [each.get(metric) for each in scores] for s in fullest_first for metric in s}


def marked(score: Score | None) -> str:
    """A score in a grid, such as "✓ 58%"."""
    shown = (_GRID_MARKS.get(score.outcome or ""), score.show(score.value)) if score else ("–",)
    return " ".join(filter(None, shown))


def title_of(scores: Sequence[Score | None]) -> str:
    return next(filter(None, scores)).title


def side_by_side(cards: Mapping[str, Scorecard], baseline: str = "base") -> Table:
    """A column for each checkpoint, after one for their baseline if they share it."""
    is_shared = len({card.baseline for card in cards.values()}) == 1
    rows: list[Row] = []
    for scores in by_metric([*cards.values()]).values():
        # A closer look adds items, so the baseline is shown as the largest change saw it.
        paired = (each for each in scores if each and each.outcome and is_shared)
        compared = max(paired, key=lambda each: abs(each.change or 0), default=None)
        rows.append(
            {
                "title": title_of(scores),
                "before": compared and compared.show(compared.baseline_value),
                **{str(place): marked(score) for place, score in enumerate(scores)},
            }
        )
    columns = [
        Column("title", "ability"),
        Column("before", baseline, ""),
        *(Column(str(place), name, "") for place, name in enumerate(cards)),
    ]
    return Table(columns, rows).filled()


def of_leaders(results: Sequence[Result]) -> tuple[list[str], Table]:
    """The first few side by side, under letters, with a line that names each."""
    examined = (result for result in results if result.exam.scores)
    lettered = dict(zip(ascii_uppercase[:_MOST_SIDE_BY_SIDE], examined, strict=False))
    names = [f"{letter}: {title(result)}" for letter, result in lettered.items()]
    if len(bases := {result.exam.baseline for result in lettered.values()}) == 1 < len(names):
        names = [f"{letter}: {result.checkpoint}" for letter, result in lettered.items()]
        names += [f"base: {base}" for base in bases if base]
    if len(lettered) == _MOST_SIDE_BY_SIDE < len(results):
        names.append(f"These are the first {len(lettered)} of {len(results):,}.")
    return names, side_by_side({letter: result.exam for letter, result in lettered.items()})


def print_side_by_side(results: Sequence[Result], output: Format) -> None:
    names, (columns, rows) = of_leaders(results)
    if names:
        print_section("The exam", names, output)
        print_rows(rows, columns, output)
        print_note(GRID_KEY, output, style="dim")


def print_by_step(run: Sequence[Result], output: Format) -> None:
    """A few evenly spaced saves up to the last, and then what the last gained and lost."""
    if not (examined := [result for result in run if result.exam.scores]):
        return
    shown = examined[:: -math.ceil(len(examined) / _MOST_SIDE_BY_SIDE)][::-1]
    names = ("final" if each.step is None else str(each.step) for each in shown)
    columns, rows = side_by_side({name: each.exam for name, each in zip(names, shown, strict=True)})
    print_rows(rows, columns, output, title="The exam, by step", gap=True)
    print_note(GRID_KEY, output, style="dim")
    for sentence in ExamView.of(examined[-1]).sentences:
        print_note(sentence, output)


def title(result: Result) -> str:
    against = f", against {name}" if (name := result.exam.baseline) else ""
    return result.checkpoint + against
