"""Sets up all that a one-off command needs to screen, from the options as users give them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Literal

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.resources import Resources
from screener.db.database import Database
from screener.judge.rules.policy import load_policy
from screener.measure.measurer import Measurer, Measures
from screener.measure.recipe import Recipe
from screener.screening.judging import Criteria
from screener.screening.screener import Screener
from screener.sources.targets import NO_BASE, resolve

PathArgument = str | PathLike[str]


@contextmanager
def open_screener(
    *,
    base: PathArgument | Literal[False] | None = None,
    domain: str | None = None,
    depth: str | None = None,
    db: PathArgument | None = None,
    policy: Sequence[PathArgument] = (),
    device: str = "auto",
    reference_text: Mapping[str, PathArgument] | None = None,
    domain_tokens: Mapping[str, PathArgument] | None = None,
    input_tensor: str | None = None,
    output_tensor: str | None = None,
    measurer: Measures | None = None,
) -> Iterator[Screener]:
    """Keeps one probe worker and one database for as many checkpoints as the block screens."""
    if depth not in (None, *Depth):
        raise UsageError(f"{depth!r} is not a depth. Use one of: {', '.join(Depth)}.")
    recipe = Recipe.load(
        Depth(depth or Depth.PROBE),
        reference_text=_paths(reference_text),
        domain_tokens=_paths(domain_tokens),
        input_tensor=input_tensor,
        output_tensor=output_tensor,
    )
    recipe.check_domain(domain)
    criteria = Criteria(load_policy(listed(policy)), domain)
    wants_base = base not in (False, NO_BASE)
    with ExitStack() as stack:
        screener = Screener(
            stack.enter_context(closing(Database(None if db is None else Path(db)))),
            measurer or stack.enter_context(Measurer(Resources(device=device))),
            recipe,
            criteria,
            base=resolve(fspath(base)) if base and wants_base else None,
            find_base=wants_base,
        )
        stack.callback(screener.stopped.set)
        yield screener


def listed(values: PathArgument | Sequence[PathArgument]) -> list[str]:
    """One name is a list of one, and not of its letters."""
    return [fspath(values)] if isinstance(values, str | PathLike) else [fspath(v) for v in values]


def _paths(files: Mapping[str, PathArgument] | None) -> dict[str, Path]:
    return {domain: Path(path) for domain, path in (files or {}).items()}
