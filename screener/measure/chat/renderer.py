"""Runs a chat template for ``sandbox.py``, reading a JSON request and writing a JSON list.

It offers a template the same functions as transformers does, except that the date is fixed.
"""

import json
import resource
import sys
from contextlib import suppress
from datetime import date
from typing import Any, NoReturn

from jinja2 import DictLoader, Environment, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_TODAY = date(2025, 1, 15)  # With the real date, a checkpoint's loss would change overnight.


class _Generation(Extension):
    """``{% generation %}`` marks the answers for a trainer, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _RefusalError(Exception):
    """The template's author foresaw these messages, and turns them down."""


def _refuse(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(environment: Environment, variables: dict[str, Any], characters: int) -> dict[str, Any]:
    try:
        text = environment.get_template("chat").render(variables)
    except TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:
        said = f"{error!s:.200}" or type(error).__name__
        return {"error": said, "refused": isinstance(error, _RefusalError)}
    if len(text) > characters:
        return {"error": f"it writes over {characters:,} characters"}
    return {"text": text}


def _main() -> None:
    request = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (request["seconds"], request["seconds"] + 1))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (request["bytes"], request["bytes"]))
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_Generation, loopcontrols],
        loader=DictLoader({"chat": request["source"]}),
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: _TODAY.strftime(form),
    }
    found = [_render(environment, each, request["characters"]) for each in request["variables"]]
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    _main()
