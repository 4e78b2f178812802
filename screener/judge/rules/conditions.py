"""Parses and evaluates conditions, in a DuckDB engine that can see no file and no table."""

import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import duckdb

from screener.core.text import did_you_mean, literal
from screener.judge.rules.names import SCOPES, Name

Value = float | str | bool | None
Outcome = bool | str | None
"""True, false, unknown, or the error that the condition raised."""

MAX_LENGTH = 4000
# No time limit can stop a single call such as repeat('x', 1e10), so only cheap ones are allowed.
FUNCTIONS = (
    *("abs", "ceil", "exp", "floor", "greatest", "least", "ln", "log", "log10", "log2"),
    *("pow", "power", "round", "sign", "sqrt", "nullif"),
    *("contains", "ends_with", "lower", "regexp_matches", "starts_with"),
)
_OPERATORS = ("+", "-", "*", "/", "//", "%", "**", "^", "~~", "!~~", "~~*", "!~~*")
_NODES = ("BETWEEN", "CASE", "CAST", "COMPARISON", "CONJUNCTION", "CONSTANT", "OPERATOR", "TYPE")
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,
    "memory_limit": "256MB",
    "threads": 1,
}

_lock = threading.Lock()
_serial = itertools.count()


class ConditionError(ValueError):
    """Says what is wrong with a condition; the caller adds whose it is."""


@cache
def _engine() -> duckdb.DuckDBPyConnection:
    engine = duckdb.connect(config=_SETTINGS)
    # Otherwise 0 / 0 is NaN, which DuckDB holds to be greater than any threshold.
    engine.execute("SET ieee_floating_point_ops = false; SET lock_configuration = true")
    return engine


@lru_cache(maxsize=1024)
def names_in(condition: str) -> tuple[Name, ...]:
    """What it refers to. Refuses anything but one expression made of the allowed parts."""
    if len(condition) > MAX_LENGTH:
        raise ConditionError(f"it is longer than {MAX_LENGTH:,} characters. Split the rule.")
    try:
        with _lock:
            query = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true)"
            [(text,)] = _engine().execute(query, [f"SELECT {condition}"]).fetchall()
        return tuple(dict.fromkeys(_walk(_expression(json.loads(text)))))
    except (RecursionError, duckdb.Error) as error:
        raise ConditionError("it is nested too deeply or is not text. Simplify it.") from error


def _expression(parsed: dict[str, Any]) -> Any:
    if parsed["error"] and parsed["error_type"] == "parser":
        raise ConditionError(f"{parsed['error_message']}. Write a DuckDB expression.")
    match parsed.get("statements"):
        case [{"node": {"select_list": [expression], "from_table": {"type": "EMPTY"}} as node}]:
            clauses = {"where_clause", "modifiers", "group_expressions", "having", "qualify"}
            if alias := expression.get("alias"):
                raise ConditionError(f"{alias!r} follows the end of the condition. Remove it.")
            if not clauses & node.keys():
                return expression
    raise ConditionError("it must be one expression, with no statement or clause around it.")


def _walk(node: Any) -> Iterator[Name]:
    if isinstance(node, dict):
        match node.get("class"):
            case "COLUMN_REF":
                yield _name(node["column_names"])
            case "FUNCTION":
                _check_function(node["function_name"])
            case kind if kind is not None and kind not in _NODES:
                raise ConditionError(f"it cannot hold a {kind.lower()}. Compare values only.")
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _walk(child)


def _name(parts: list[str]) -> Name:
    if len(parts) != 2:
        raise ConditionError(
            f"{'.'.join(parts)!r} needs one prefix, as in now.{parts[-1]}. "
            f"The prefixes are {', '.join(SCOPES)}; text goes in single quotes."
        )
    return Name(parts[0].lower(), parts[1].lower())


def _check_function(function: str) -> None:
    if function.lower() not in FUNCTIONS + _OPERATORS:
        hint = did_you_mean(function, FUNCTIONS) or f" Use {', '.join(FUNCTIONS)}."
        raise ConditionError(f"the function {function!r} is not allowed.{hint}")


def check_type(condition: str) -> None:
    """Refuse a condition that does not bind, or that gives anything but true or false."""
    query = _query([condition], names_in(condition))
    try:
        with _lock:
            [(_, kind, *_)] = _engine().execute(f"DESCRIBE {query}", ["[]"]).fetchall()
    except duckdb.Error as error:
        raise ConditionError(_first_line(error)) from error
    if kind != "BOOLEAN":
        raise ConditionError(f"it gives {kind}, not true or false. Add a comparison.")


class Program:
    """Conditions planned once and evaluated together."""

    def __init__(self, conditions: Sequence[str], names: Sequence[Name]) -> None:
        self._conditions, self._names = conditions, tuple(names)
        self._scopes: dict[str, list[Name]] = {}
        for name in names:
            self._scopes.setdefault(name.scope, []).append(name)
        self._statement: str | None = None

    def inputs(self, look_up: Callable[[Name], Value]) -> str:
        """One checkpoint's values, as `evaluate` takes them."""
        scopes = self._scopes.items()
        return json.dumps({scope: {n.key: look_up(n) for n in names} for scope, names in scopes})

    def evaluate(self, inputs: str) -> list[Outcome]:
        try:
            return self._run(inputs)
        except duckdb.Error as error:
            if len(self._conditions) == 1:
                return [_first_line(error)]
        # One failing condition must not take the others with it.
        return [program((one,), self._names).evaluate(inputs)[0] for one in self._conditions]

    def _run(self, inputs: str) -> list[Outcome]:
        with _lock:
            if self._statement is None:
                statement = f"conditions_{next(_serial)}"
                _engine().execute(f"PREPARE {statement} AS {_query(self._conditions, self._names)}")
                self._statement = statement
            row = literal(f"[{inputs}]")
            return list(_engine().execute(f"EXECUTE {self._statement}({row})").fetchall()[0])


@cache
def program(conditions: tuple[str, ...], names: tuple[Name, ...]) -> Program:
    """Policies that differ only in their params share a plan."""
    return Program(conditions, names)


def _query(conditions: Sequence[str], names: Sequence[Name]) -> str:
    shape: dict[str, dict[str, str]] = {"now": {"step": "BIGINT"}}
    for name in names:
        shape.setdefault(name.scope, {})[name.key] = name.sql_type
    # The line break ends any trailing comment.
    columns = ", ".join(f"({condition}\n)" for condition in conditions)
    inputs = f"from_json($1::VARCHAR, {literal(json.dumps([shape]))})"
    return f"SELECT {columns} FROM (SELECT unnest({inputs}, max_depth := 2))"


def _first_line(error: duckdb.Error) -> str:
    return str(error).partition("\n")[0]
