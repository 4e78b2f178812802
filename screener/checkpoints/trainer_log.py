"""Reads `log_history`, which transformers' Trainer keeps for every trainer that is built on it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from statistics import fmean, median
from typing import Any, NamedTuple

import msgspec

_STANDARD_ERRORS = 3
_MEDIAN_STEP = 0.954  # This is the median gap between successive samples of unit Gaussian noise.


def significant_drop(
    first: Sequence[float], last: Sequence[float], *, noise_in: Sequence[float]
) -> float:
    """Returns the share by which ``last`` lies below the start of ``first``, less the noise.

    A fine-tune gains most in its first few entries, while a policy gains so slowly that only a long
    average shows it. So the start is averaged over every possible length.
    """
    steps = [abs(b - a) for a, b in pairwise(noise_in)]
    noise, end = median(steps) / _MEDIAN_STEP if steps else 0, fmean(last)
    falls = [0.0]
    for count in range(1, len(first) + 1):
        start, error = fmean(first[:count]), noise * math.sqrt(1 / count + 1 / len(last))
        if size := max(abs(start), abs(end)):
            falls.append((start - end - _STANDARD_ERRORS * error) / size)
    return max(falls)


# TRL's trainers log each metric under one of these keys.
_TRAINING_KEYS = {
    "loss": ("loss",),
    "grad_norm": ("grad_norm",),
    "entropy": ("entropy", "policy/entropy_avg"),
    "reward": ("reward", "objective/scores"),
    "kl": ("kl", "objective/kl"),
    "clipped_share": ("completions/clipped_ratio",),
    "margin": ("rewards/margins", "margin"),
    "chosen_reward": ("rewards/chosen",),
    "chosen_logp": ("logps/chosen",),
}
_ALSO_AT_THE_START = ("loss", "entropy", "chosen_logp", "clipped_share")
# One batch is noisy, so a value averages up to this many entries, within this share of the steps.
_MOST_AVERAGED, _NEAR = 5, 0.1
_MOST_SEARCHED = 200  # This many entries are searched at each end, evaluations included.
_MOST_COMMAS = 6_000_000  # No real log that is small enough to be read has this many.
_EVALUATION = re.compile(rb'"eval_')


class LoggedValue(NamedTuple):
    value: float | None
    evidence: str
    """The steps that the value comes from, or the reason that there is no value."""
    objective: str = ""
    """The kind of training. Losses and rewards are comparable only within one kind."""


class _LogEntry(NamedTuple):
    step: int
    values: dict[str, Any]


def read_log(history: bytes, step: int) -> dict[str, LoggedValue]:
    """Returns what the log, a JSON array, says of each metric for the weights at this step."""
    try:
        fits = history.count(b",") <= _MOST_COMMAS
        raw = msgspec.json.decode(history, type=list[msgspec.Raw]) if fits else []
    except (ValueError, RecursionError):
        return {}
    newest_first = list(islice(_entries(reversed(raw), step), _MOST_SEARCHED))
    oldest_first = list(islice(_entries(raw, step), _MOST_SEARCHED))
    found = {}
    for name, keys in _TRAINING_KEYS.items():
        if latest := _mean_at_edge(newest_first, keys, step):
            found[name] = latest
        if name in _ALSO_AT_THE_START and (first := _mean_at_edge(oldest_first, keys, step)):
            found[f"first_{name}"] = first
    objective = "preference" if "margin" in found else "reward" if "reward" in found else "tokens"
    evaluations = _entries((e for e in raw if _EVALUATION.search(memoryview(e))), step)
    if objective == "reward":  # A policy's loss stays near 0 however good the policy is.
        found |= _held_out_reward(evaluations, step)
    else:
        found |= _held_out_loss(evaluations, step)
    series = "reward" if objective == "reward" else "loss"
    found |= _gain(oldest_first, newest_first, series, step, found)
    if objective == "tokens":
        found |= _rise(newest_first, found)
    return {f"trainer_{name}": each._replace(objective=objective) for name, each in found.items()}


def _entries(raw: Iterable[msgspec.Raw], last_step: int) -> Iterator[_LogEntry]:
    for each in raw:
        with suppress(ValueError, RecursionError):
            values = msgspec.json.decode(each, type=dict[str, Any])
            if type(step := values.get("step")) is int and 0 <= step <= last_step:
                yield _LogEntry(step, values)


def _mean_at_edge(
    entries: Sequence[_LogEntry], keys: Sequence[str], step: int
) -> LoggedValue | None:
    """Averages the first few entries that have one of the keys."""
    key = next((key for key in keys if any(key in entry.values for entry in entries)), "")
    points = [(at, _number(values[key])) for at, values in entries if key in values]
    if not points:
        return None
    edge, value = points[0]
    if math.isnan(value):
        return _not_finite(edge)
    near = takewhile(lambda point: abs(point[0] - edge) < _NEAR * step, points[1:_MOST_AVERAGED])
    steps, values = zip(*(p for p in (points[0], *near) if not math.isnan(p[1])), strict=True)
    span = f"step {edge}" if len(steps) == 1 else f"the mean of steps {min(steps)} to {max(steps)}"
    return LoggedValue(_mean(values), span)


def _gain(
    oldest_first: Sequence[_LogEntry],
    newest_first: Sequence[_LogEntry],
    series: str,
    step: int,
    found: dict[str, LoggedValue],
) -> dict[str, LoggedValue]:
    """Returns the larger improvement of two: in the training series, or in the held-out loss."""
    sign, gains = -1 if series == "reward" else 1, []

    def between(entries: Sequence[_LogEntry], low: float, high: float) -> list[float]:
        inside = (values for at, values in entries if low * step < at <= high * step)
        logged = (values.get(key) for values in inside for key in _TRAINING_KEYS[series])
        return [sign * value for value in map(_number, logged) if not math.isnan(value)]

    if (start := between(oldest_first, 0, 1 / 3)) and (end := between(newest_first, 2 / 3, 1)):
        fall = significant_drop(start, end, noise_in=between(newest_first, 1 / 4, 1))
        gains.append(LoggedValue(fall, f"training {series}"))
    first, best, last = (found.get(f"{which}_eval_loss") for which in ("first", "best", "last"))
    if first == last:  # With no margin yet, a preference loss starts the same on any data.
        first = found.get("first_loss") if "margin" in found else None
    if first and best and first.value and best.value is not None:
        gains.append(LoggedValue((first.value - best.value) / abs(first.value), "held-out loss"))
    return {"gain": max(gains)} if gains else {}


def _rise(
    newest_first: Sequence[_LogEntry], found: dict[str, LoggedValue]
) -> dict[str, LoggedValue]:
    """Returns the larger rise from a best of two: of the training loss, or of the held-out loss."""
    logged = (_number(values.get("loss")) for _, values in newest_first)
    losses, rises = [loss for loss in logged if not math.isnan(loss)], []
    if len(losses) > (count := _MOST_AVERAGED):
        lowest = min((losses[n : n + count] for n in range(len(losses) - count + 1)), key=sum)
        rise = significant_drop(losses[:count], lowest, noise_in=losses)
        rises.append(LoggedValue(rise, "training loss"))
    best, last = (found.get(f"{which}_eval_loss") for which in ("best", "last"))
    if best and last and last.value and best.value is not None:
        rises.append(LoggedValue((last.value - best.value) / abs(last.value), "held-out loss"))
    return {"rise": max(rises)} if rises else {}


def _held_out_loss(evaluations: Iterable[_LogEntry], step: int) -> dict[str, LoggedValue]:
    sets: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for at, values in evaluations:
        # Only a real evaluation set logs a runtime, so `eval_nll_loss` is not mistaken for one.
        for prefix in ("eval", *(k[:-8] for k in values if re.fullmatch("eval_.+_runtime", k))):
            if f"{prefix}_loss" in values:
                sets[at][prefix] = _number(values[f"{prefix}_loss"])
    if not sets:
        return {}
    last = max(sets)
    # A set that was added or dropped on a resume would look like a change in the model.
    losses = {at: _mean(s.values()) for at, s in sets.items() if s.keys() == sets[last].keys()}
    if math.isnan(losses[last]):
        return {"eval_loss": _not_finite(last)}
    finite = [at for at, loss in losses.items() if not math.isnan(loss)]
    of_sets = f", the mean of {len(sets[last])} sets" if len(sets[last]) > 1 else ""
    steps = {"first": min(finite), "best": min(finite, key=losses.__getitem__), "last": last}
    found = {
        f"{k}_eval_loss": LoggedValue(losses[at], f"step {at}{of_sets}") for k, at in steps.items()
    }
    return found | {
        "eval_loss": found["last_eval_loss"] if last == step else _stale(last),
        "eval_age": LoggedValue((step - last) / max(step, 1), f"step {last}"),
    }


def _held_out_reward(evaluations: Iterable[_LogEntry], step: int) -> dict[str, LoggedValue]:
    rewards: defaultdict[int, list[float]] = defaultdict(list)
    for at, values in evaluations:
        if "eval_reward" in values:  # TRL uses this one key for every evaluation set.
            rewards[at].append(_number(values["eval_reward"]))
    if not rewards:
        return {}
    if (last := max(rewards)) != step:
        return {"eval_reward": _stale(last)}
    mean = _mean(rewards[last])
    return {
        "eval_reward": _not_finite(last) if math.isnan(mean) else LoggedValue(mean, f"step {last}")
    }


def _number(value: object) -> float:
    """Returns NaN for anything but a finite number. Some trainers log their numbers as text."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and math.isfinite(number := float(value)):
            return number
    return math.nan


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(value / len(listed) for value in listed)


def _not_finite(step: int) -> LoggedValue:
    return LoggedValue(None, f"the trainer logged no finite value at step {step}")


def _stale(step: int) -> LoggedValue:
    return LoggedValue(None, f"the trainer last evaluated at step {step}")
