"""Options that several commands share."""

import os
from enum import IntEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.reports.formats import Format


class ExitCode(IntEnum):
    FINE = 0
    FLAGGED = 1
    USAGE = 2
    UNREADABLE = 3
    INTERRUPTED = 130
    CLOSED_PIPE = 141


DatabaseOption = Annotated[
    Path | None,
    Option(
        "--db",
        envvar="SCREENER_DB",
        metavar="FILE",
        help="The DuckDB file, or :memory: to keep nothing. "
        "Default: the one in ./screener.yaml, else screener.duckdb.",
    ),
]
FormatOption = Annotated[Format, Option("--format", help="How to print the output.")]
DepthOption = Annotated[Depth, Option("--depth", help="How much of each checkpoint to read.")]
PolicyOption = Annotated[
    list[str] | None,
    Option("--policy", metavar="FILE", help="A policy file or built-in pack. Repeat to layer."),
]
DeviceOption = Annotated[
    str, Option("--device", help="auto (a GPU only if it is idle), cpu, mps, cuda or cuda:N.")
]
BaseOption = Annotated[
    str | None,
    Option(
        "--base",
        metavar="TARGET",
        help="The model that training started from, or none. Default: the one that it names.",
    ),
]
DomainOption = Annotated[
    str | None,
    Option("--domain", metavar="D", help="The domain trained for: math, code or one of yours."),
]
ReferenceTextOption = Annotated[
    list[str] | None,
    Option(
        "--reference-text",
        metavar="DOMAIN=FILE",
        help="Held-out text (.txt, .jsonl, .csv or .parquet) for a domain. Repeatable.",
    ),
]
DomainTokensOption = Annotated[
    list[str] | None,
    Option(
        "--domain-tokens",
        metavar="DOMAIN=FILE",
        help="Words, one a line, whose dispersion gap to measure as a domain. Repeatable.",
    ),
]
InputTensorOption = Annotated[
    str | None,
    Option("--input-tensor", metavar="NAME", help="The input embedding, if its name is unusual."),
]
OutputTensorOption = Annotated[
    str | None,
    Option("--output-tensor", metavar="NAME", help="The output head, if its name is unusual."),
]
SchedulerOption = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Measure on this Dask cluster's workers."),
]


def domain_files(option: str, values: list[str] | None) -> dict[str, Path]:
    """Parse repeated ``DOMAIN=FILE`` values."""
    files: dict[str, Path] = {}
    for value in values or ():
        domain, _, path = value.partition("=")
        if not path:
            raise UsageError(f"{option} {value}: write DOMAIN=FILE, such as math=heldout.txt.")
        if domain in files:
            raise UsageError(f"{option} names {domain!r} twice. Give one file for each domain.")
        files[domain] = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises on ~typo)
    return files
