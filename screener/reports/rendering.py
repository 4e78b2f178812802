"""Fills a template to give a self-contained page, in which every name is escaped."""

import base64
import hashlib
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from screener.core.text import printable
from screener.reports.columns import WORST_FIRST, shown_verdict
from screener.reports.drawing import draw_bands, draw_points
from screener.reports.tables import key_to


def render(template: str, *, root: str | None = None, **context: object) -> str:
    """``root`` is the link from a live page to the daemon's home page, or None for a file.

    It is relative, so that a proxy may serve the pages under any path.
    """
    return _environment().get_template(template).render(root=root, now=datetime.now(UTC), **context)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("screener.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = (files("screener.reports") / "templates" / "page.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": script, "script_hash": digest}
    environment.globals |= {"draw_bands": draw_bands, "draw_points": draw_points, "key_to": key_to}
    environment.globals |= {"verdict_of": shown_verdict, "worst_first": WORST_FIRST}
    return environment
