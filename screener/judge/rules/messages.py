"""Fills the placeholders of a rule's text. Unlike ``str.format``, it reaches no attribute."""

import re
from collections.abc import Callable
from string import Formatter

from screener.judge.rules.names import Name, Value

_PLACEHOLDER = re.compile(r"(\w+)\.(\w+)")
_NUMBER_FORMAT = re.compile(r"\+?,?(\.\d{1,2})?[efg%]?")
_TRAINERS = {"tokens": "SFT", "preference": "DPO", "reward": "RL"}
_FOR_SOME_TRAINERS = re.compile(r"In ((?:SFT|DPO|RL)(?: or (?:SFT|DPO|RL))*), (.)")


def names_in(template: str) -> list[Name]:
    """Raises ValueError, with the fix, for a placeholder that could not be filled."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"{error}. Write {{{{ and }}}} for plain braces.") from error
    names = []
    for _, field, spec, conversion in parts:
        if field is None:
            continue
        match = _PLACEHOLDER.fullmatch(field.strip())
        if not match or conversion:
            raise ValueError(f"{{{field}}} is not a placeholder. Write one like {{now.step}}.")
        if not _NUMBER_FORMAT.fullmatch(spec or ""):
            raise ValueError(f"{spec!r} is not a number format. Write one like .3f or .0%.")
        names.append(Name(match[1].lower(), match[2].lower()))
    return names


def fill(template: str, look_up: Callable[[Name], Value]) -> str:
    pieces = []
    for text, field, spec, _ in Formatter().parse(template):
        pieces.append(text)
        if field is not None:
            pieces.append(_spell(look_up(Name(*field.strip().lower().split("."))), spec))
    return "".join(pieces).strip()


def for_objective(text: str, objective: str) -> str:
    """Drops each sentence that opens with "In SFT," or its like, and is about another trainer."""
    if (trainer := _TRAINERS.get(objective)) is None:
        return text
    fitting = []
    for sentence in re.split(r"(?<=\.) ", text):
        if not (scope := _FOR_SOME_TRAINERS.match(sentence)):
            fitting.append(sentence)
        elif trainer in scope[1].split():
            fitting.append(scope[2].upper() + sentence[scope.end() :])
    return " ".join(fitting)


def _spell(value: Value, spec: str | None) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, str | bool):
        return str(value)
    return format(float(value), spec or (",.0f" if value == int(value) else ".4g"))
