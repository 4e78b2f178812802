"""Options that several commands share."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from screener.core.choices import Format
from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.settings import expand_home
from screener.core.userfiles.quantities import parse_duration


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
PolicyOption = Annotated[
    list[str] | None,
    Option(
        "--policy",
        metavar="FILE",
        help="A policy file or a built-in pack. A later one builds on the earlier.",
    ),
]
_DEVICE = Option(
    "--device",
    metavar="NAME",
    help="auto, cpu, mps, cuda or cuda:N. auto takes a GPU only if it is idle.",
    autocompletion=lambda: ["auto", "cpu", "cuda", "mps"],
)
DeviceOption = Annotated[str, _DEVICE]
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
    Option(
        "--domain",
        metavar="D",
        help="What the model is trained for: math, code or a domain of yours.",
    ),
]
ReferenceTextOption = Annotated[
    list[str] | None,
    Option(
        "--reference-text",
        metavar="DOMAIN=FILE",
        help="Held-out text, chats or pairs (.txt, .jsonl, .json, .csv, .parquet). Repeatable.",
    ),
]
MaxKlOption = Annotated[
    float | None,
    Option(metavar="NATS", help="The most KL to allow. Default: what the file's type explains."),
]
SchedulerOption = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Measure on this Dask cluster's workers."),
]


def duration(option: str, typed: str) -> timedelta:
    try:
        return parse_duration(typed)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from error


def past_moment(option: str, typed: str, now: datetime) -> datetime:
    """Parse a duration before ``now``, or an ISO 8601 date or time. With no offset it is UTC."""
    with suppress(ValueError):
        return now - parse_duration(typed)
    try:
        moment = datetime.fromisoformat(typed.strip())
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{option}: {typed!r:.60} is neither a duration nor a date. "
            "Give one such as 24h, 7d, 2026-03-31 or 2026-03-31T09:00+02:00."
        ) from None
    if moment > now:
        raise UsageError(f"{option}: {typed} is in the future. With no offset, it is read as UTC.")
    return moment


def domain_files(option: str, values: list[str] | None) -> dict[str, Path]:
    """Parse repeated ``DOMAIN=FILE`` values."""
    files: dict[str, Path] = {}
    for value in values or ():
        domain, _, path = value.partition("=")
        if not path:
            raise UsageError(f"{option} {value}: write DOMAIN=FILE, such as math=heldout.txt.")
        if domain in files:
            raise UsageError(f"{option} names {domain!r} twice. Give one file for each domain.")
        files[domain] = expand_home(path)
    return files


_SETTINGS = {
    "base": BaseOption,
    "domain": DomainOption,
    "depth": Annotated[
        Depth | None,
        Option(
            help="How much of each checkpoint to read. Default: probe, or what rank's --by needs."
        ),
    ],
    "policy": PolicyOption,
    "reference_text": ReferenceTextOption,
    "domain_tokens": Annotated[
        list[str] | None,
        Option(
            metavar="DOMAIN=FILE",
            help="Also measure the dispersion gap of these words, one on each line. Repeatable.",
        ),
    ],
    "input_tensor": Annotated[
        str | None, Option(metavar="NAME", help="The input embedding, if its name is unusual.")
    ],
    "output_tensor": Annotated[
        str | None, Option(metavar="NAME", help="The output head, if its name is unusual.")
    ],
    "probe_tokens": Annotated[
        int | None,
        Option(metavar="N", help="Tokens for each forward pass. Default: 2500, or 8000 on a GPU."),
    ],
    "headroom": Annotated[
        bool | None,
        Option("--headroom", help="Try less and more of each update, as at the end of a run."),
    ],
    "device": Annotated[str | None, _DEVICE],
    "threads": Annotated[
        int | None,
        Option(metavar="N", help="Threads to measure with. Default: every core; 4 for watch."),
    ],
    "memory": Annotated[
        str | None,
        Option(metavar="SIZE", help="The most memory for the forward pass, such as 4GB."),
    ],
    "db": DatabaseOption,
}


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that say how to screen. Those given arrive as ``settings``."""

    @wraps(command)
    def with_settings(**arguments: Any) -> None:
        given = {key: value for key in _SETTINGS if (value := arguments.pop(key)) is not None}
        for key in given.keys() & {"reference_text", "domain_tokens"}:
            given[key] = domain_files(f"--{key.replace('_', '-')}", given[key])
        command(settings=given, **arguments)

    own = [each for each in signature(command).parameters.values() if each.name != "settings"]
    shared = [
        Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for key, option in _SETTINGS.items()
    ]
    with_settings.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
    with_settings.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return with_settings
