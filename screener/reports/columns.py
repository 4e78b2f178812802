"""Chooses the columns that say something about these checkpoints, and explains each."""

from collections.abc import Iterable, Sequence
from typing import Any

from screener.core.verdicts import Verdict
from screener.judge.judgement import Result
from screener.judge.scorecard import loss_score, own_losses
from screener.judge.summary import was_run
from screener.measure.geometry.capacity import HIGH_EPSILON, LOW_EPSILON
from screener.measure.metrics import abilities, catalog, task
from screener.ranking.metrics import GAP, LOSS
from screener.reports.tables import MARKS, Column

WORST_FIRST = (Verdict.CRITICAL, Verdict.UNREADABLE, Verdict.WARNING, "unchecked", Verdict.OK)
_MAIN = (
    f"{LOSS}chat",
    "trainer_eval_loss",
    "trainer_eval_reward",
    "trainer_reward",
    f"{LOSS}prose",
    abilities.EXAM_SCORE,
    "hidden_dispersion",
)
_GEOMETRY = (GAP, "output_", "input_")
# Any tune moves the geometry in its third digit, which says nothing.
_LEAST_CHANGE, _LEAST_GEOMETRIC_CHANGE = 0.001, 0.01
_CLASS = (
    f"ε is called low under {LOW_EPSILON} and high over {HIGH_EPSILON}. Working models come "
    "in both classes."
)
_HYPERPARAMETERS_FIRST = ("learning_rate", "lora_rank", "per_device_train_batch_size")


def is_share(metric: str) -> bool:
    return metric in abilities.NAMES or metric.startswith((abilities.EXAM_SCORE, *task.SHARES))


def metric_column(name: str, key: str | None = None) -> Column:
    if name.endswith("_class"):
        return Column(name, "class", meaning=_CLASS)
    number = ".0%" if is_share(name) else ".1f" if "capacity" in name else ".3f"
    metric = catalog.lookup(name)
    meaning = metric.explanation if metric else ""
    if name.startswith(_GEOMETRY):
        meaning += " By itself, it does not say whether a model works."
    return Column(key or name, catalog.title(name), number, meaning)


def metric_columns(
    results: Sequence[Result], domain: str | None, most: int, shown: str = ""
) -> list[Column]:
    """The task's loss first, up to ``most`` in all, and then the geometry that has changed.

    ``shown`` is a metric that the table has already.
    """
    measured = {name for result in results for name in result.measurement.readings.values}
    matrix = "output" if "output_epsilon" in measured else "input"
    gap = f"{GAP}{domain}" if f"{GAP}{domain}" in measured else f"{GAP}math"
    epsilon, capacity = f"{matrix}_epsilon", f"{matrix}_capacity_log10"
    if not any(map(was_run, results)):  # Then the geometry is what was asked for.
        names = [epsilon, f"{epsilon}_class", gap, "output_epsilon_centered", capacity]
        held = (name for name in names if name.removesuffix("_class") in measured)
        return [metric_column(name) for name in held if name != shown]

    own = [f"{LOSS}{domain}", *(name for r in results for name in own_losses(r.measurement))]
    main = [name for name in dict.fromkeys([*own, *_MAIN]) if name in measured and name != shown]
    telling = [name for name in main if name in own or _is_telling(name, results)]
    asked = {gap} - {f"{GAP}{built_in}" for built_in in catalog.GAP_DOMAINS}
    geometry = [
        name
        for name in (epsilon, capacity, gap)
        if name in measured - {shown} and (name in asked or _is_telling(name, results))
    ]
    return [metric_column(name) for name in (*(telling or main)[:most], *geometry)]


def has_changed(metric: str, values: Iterable[float]) -> bool:
    ordered = sorted(values)
    least = _LEAST_GEOMETRIC_CHANGE if metric.startswith(_GEOMETRY) else _LEAST_CHANGE
    return ordered[-1] - ordered[0] > least * max(abs(ordered[0]), abs(ordered[-1]))


def _is_telling(metric: str, results: Sequence[Result]) -> bool:
    """A value with nothing to compare it with is all that there is to show."""
    measurements = (each for r in results for each in (r.measurement, r.baseline) if each)
    values = [value for each in measurements if (value := each.readings.get(metric)) is not None]
    number = metric_column(metric).number or ""
    shown = {format(value, number) for value in values}
    return len(values) == 1 or (len(shown) > 1 and has_changed(metric, values))


def result_row(result: Result, columns: Sequence[Column]) -> dict[str, Any]:
    """A loss is marked where it differs from its baseline's by more than the noise."""
    row: dict[str, Any] = {"checkpoint": result.checkpoint, "verdict": shown_verdict(result)}
    for name in (column.key for column in columns):
        if name.endswith("_epsilon_class"):
            row[name] = result.epsilon_class(name.partition("_")[0])
        elif (value := result.measurement.readings.get(name)) is not None:
            row[name] = value
            if name.startswith(LOSS):
                outcome = loss_score(result.measurement, result.baseline, name).outcome
                row[f"{name}.mark"] = MARKS.get(outcome or "")
    return row


def shown_verdict(result: Result) -> str:
    return "unchecked" if result.verdict is Verdict.OK and not was_run(result) else result.verdict


def hyperparameter_columns(results: Sequence[Result], most: int) -> list[Column]:
    """Those that differ between the runs that state any, as in a sweep."""
    runs = {r.run: stated for r in results if (stated := r.measurement.description.hyperparameters)}
    names = {name for stated in runs.values() for name in stated}
    values = {name: {stated.get(name) for stated in runs.values()} for name in names}
    differing = sorted(
        (name for name in values if len(values[name]) > 1),
        key=lambda name: (name not in _HYPERPARAMETERS_FIRST, None in values[name], name),
    )
    return [Column(f"set.{name}", name.replace("_", " "), "") for name in differing[:most]]


def hyperparameter_cells(result: Result) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, value in result.measurement.description.hyperparameters.items():
        cells[f"set.{name}"] = f"{value:.3g}" if isinstance(value, float) else str(value)
        cells[f"set.{name}.order"] = value
    return cells
