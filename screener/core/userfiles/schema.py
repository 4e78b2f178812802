"""Validates a parsed document, and words its first mistake as one line."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from screener.core.errors import UsageError
from screener.core.text import did_you_mean


class Section(BaseModel):
    """A part of a user's file. A key that it does not know is a mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True)


SectionT = TypeVar("SectionT", bound=Section)


def validate(section: type[SectionT], data: Any, where: str) -> SectionT:
    try:
        return section.model_validate(data)
    except ValidationError as error:
        # A mistyped key also leaves a required key missing; the typing slip is the cause.
        mistake = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
        path = mistake["loc"]
        match mistake["type"]:
            case "extra_forbidden":
                key, path = str(path[-1]), path[:-1]
                hint = did_you_mean(key, _known_keys(section)) or " Remove it."
                problem = f"unknown key {key!r}.{hint}"
            case "missing":
                problem, path = f"the key {path[-1]!r} is missing. Add it.", path[:-1]
            case "value_error":
                problem = mistake["msg"].removeprefix("Value error, ")
            case "model_type":
                problem = f"expected 'key: value' lines, not {mistake['input']!r:.60}."
            case _:
                problem = f"{mistake['msg']}, not {mistake['input']!r:.60}."
        place = "".join(f" entry {p + 1}" if isinstance(p, int) else f", {p}" for p in path)
        raise UsageError(f"{where}{place}: {problem}") from error


def _known_keys(section: type[Section]) -> Iterator[str]:
    schema = section.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        yield from part.get("properties", ())
