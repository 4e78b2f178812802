"""``screener.yaml``: what to watch, and how. docs/configuration.md describes every key."""

import os
import re
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationInfo,
    model_validator,
)

from screener.core.depth import Depth
from screener.core.resources import Resources
from screener.core.text import did_you_mean
from screener.core.userfiles.documents import read_yaml
from screener.core.userfiles.quantities import parse_duration, parse_size
from screener.core.userfiles.schema import (
    Patterns,
    Section,
    Text,
    Texts,
    Whole,
    checked_by,
    validate,
)
from screener.core.verdicts import Severity
from screener.daemon.cron import Cron
from screener.measure.metrics.catalog import check_domain_name
from screener.sources.buckets.urls import is_bucket, join_url, split_url

DEFAULT_PATH = Path("screener.yaml")
_SCHEDULE_KEYS = {"every", "cron"}  # Giving either replaces both.


def _entry_list(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("expected a list. Start each entry with '- '.")
    return value


def _not_blank(value: object) -> object:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty. Give a path.")
    return str(value) if type(value) in (int, float) else value


def _not_a_url(value: object) -> object:
    if "://" in str(value):
        raise ValueError(
            "it is a URL. TensorBoard takes a folder on this machine, and MLflow an experiment's "
            "name, with its server in MLFLOW_TRACKING_URI."
        )
    return value


def _anchored(path: Path | str, info: ValidationInfo) -> Path:
    """A path in the file is taken from the file's folder, which is the validation's context."""
    if info.context is None:
        return Path(path)
    return Path(info.context, os.path.expanduser(path))  # noqa: PTH111 (Path's may raise)


def _policies(sources: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    """A bare word names a built-in pack, and anything else is a file."""
    is_pack = re.compile(r"[\w-]+").fullmatch
    return tuple(s if is_pack(s) or not info.context else str(_anchored(s, info)) for s in sources)


def _base(target: str, info: ValidationInfo) -> str:
    """``a/b`` may be a folder or a Hub repo. It is a folder if there is one."""
    if is_bucket(target):
        return join_url(*split_url(target))  # This refuses a URL with a login, before it is stored.
    path = _anchored(target, info)
    exists = os.path.exists(path)  # noqa: PTH110 (never raises)
    if info.context and (exists or target.startswith((".", "~", "/"))):
        return str(path if exists else path.absolute())
    return target


def _place(value: object, info: ValidationInfo) -> Path | str:
    """A bucket's URL stays text, since a path would lose one of its slashes."""
    if not isinstance(typed := _not_blank(value), str | Path):
        raise ValueError(f"expected a folder or a bucket's URL, not {value!r:.60}.")
    if is_bucket(str(typed)):
        return join_url(*split_url(str(typed)))
    if "://" in str(typed):
        raise ValueError("expected a folder, or a URL of s3://, gs://, az:// or hf://buckets/.")
    return _anchored(typed, info)


def _shaped(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, not {text!r:.60}.")
        return text

    return AfterValidator(check)


def _address(typed: object) -> tuple[str, int]:
    text = str(typed).strip()
    try:
        url = urlsplit(f"//{text}" if ":" in text else f"//:{text}")
        if url.port is not None and not url.path:
            return url.hostname or "127.0.0.1", url.port
    except ValueError:
        pass
    raise ValueError(f"expected a port or host:port, such as 9184, not {text!r:.60}.")


def _web_address(text: str) -> str:
    """It goes into every alert, so it may hold no login, and nothing that Slack reads as markup."""
    if not re.fullmatch(r"https?://[\w.:\[\]-]{1,100}(/[\w./~%+-]{0,100})?", text):
        raise ValueError("expected an address such as https://host/screener, with no login or ?.")
    return text.rstrip("/")


def _digest(value: object) -> object:
    """A schedule alone may stand for the section, and false for none."""
    return {"cron": value} if isinstance(value, str) else None if value is False else value


def _cron(text: str) -> str:
    Cron(text)
    return text


def _time_zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        hint = did_you_mean(name, available_timezones()) or " Give a name such as Europe/Berlin."
        raise ValueError(f"{name!r:.60} is not a time zone.{hint}") from None


Domain = Annotated[Text, checked_by(check_domain_name)]
FilePath = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(_anchored)]
Policies = Annotated[Texts, AfterValidator(_policies)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Size = Annotated[int, BeforeValidator(parse_size)]
Schedule = Annotated[Text, AfterValidator(_cron)]
TimeZone = Annotated[Text, AfterValidator(_time_zone)]


class _Keys(Section):
    @model_validator(mode="before")
    @classmethod
    def _drop_blank_keys(cls, data: Any) -> Any:
        """A key with nothing after it, as when its lines are commented out, keeps its default."""
        if not isinstance(data, dict):
            return data
        if data.get("channel", "") is None:
            raise ValueError('channel has no value. A name with # needs quotes: "#training".')
        if data.get("every") and data.get("cron"):
            raise ValueError("every and cron both say when to poll. Keep one.")
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}

    def overridden_by(self, other: "_Keys") -> Self:
        """A copy with the keys that ``other`` was given. Mappings and sections are merged."""
        given = other.model_fields_set & type(self).model_fields.keys()
        changes = {}
        for key in given | (_SCHEDULE_KEYS if given & _SCHEDULE_KEYS else set()):
            old, new = getattr(self, key, None), getattr(other, key)
            if isinstance(old, _Keys):
                new = old.overridden_by(new)
            changes[key] = old | new if isinstance(old, dict) else new
        return self.model_copy(update=changes)


class EntryKeys(_Keys):
    """Keys of a watch entry. At the top of the file they are the default for every entry."""

    base: Annotated[Text, AfterValidator(_base)] | None = None
    domain: Domain | None = None
    depth: Depth = Depth.PROBE
    policy: Policies = ()
    params: dict[str, FiniteFloat] = Field(default_factory=dict)
    reference_text: dict[Domain, FilePath] = Field(default_factory=dict)
    domain_tokens: dict[Domain, FilePath] = Field(default_factory=dict)
    input_tensor: Text | None = None
    output_tensor: Text | None = None
    probe_tokens: Annotated[Whole, Field(ge=1)] | None = None
    headroom: bool = False
    channel: Text | None = None
    min_severity: Severity = Severity.WARNING
    announce_finish: bool = True
    tensorboard: Annotated[FilePath, BeforeValidator(_not_a_url)] | None = None
    mlflow: Annotated[Text, BeforeValidator(_not_a_url)] | None = None
    wandb: Annotated[Text, _shaped(r"([\w.-]+/)?[^/\\#?%:]{1,128}", "[entity/]project")] | None = (
        None
    )
    every: Duration | None = None
    cron: Schedule | None = None
    timezone: TimeZone = "UTC"
    settle: Duration | None = None
    ended_after: Duration = timedelta(days=1)
    stalled_after: Duration | None = None
    behind_after: Duration = timedelta(hours=1)
    unreadable_after: Duration = timedelta(minutes=30)
    max_size: Size | None = None


class WatchEntry(EntryKeys):
    """One source to watch."""

    dir: Annotated[Path | str, BeforeValidator(_place)] | None = None
    org: Annotated[Text, _shaped(r"[\w.-]+", "an organisation's or user's name")] | None = None
    repo: Annotated[Text, _shaped(r"([\w.-]+/)?[\w.-]+", "org/name")] | None = None
    include: Patterns = ()
    exclude: Patterns = ()
    branches: Patterns = ()
    branch_checks: Annotated[Whole, Field(ge=1)] = 20

    @model_validator(mode="after")
    def _names_one_source(self) -> Self:
        if sum(source is not None for source in (self.dir, self.org, self.repo)) != 1:
            raise ValueError("give exactly one of dir, org and repo. Start each entry with '- '.")
        misplaced = {"branches", "branch_checks"} if self.dir else set()
        misplaced |= {"include", "exclude"} if self.repo else set()
        if keys := sorted(misplaced & self.model_fields_set):
            raise ValueError(f"{keys[0]} does not apply to a {self.kind}. Remove it.")
        return self

    @property
    def kind(self) -> Literal["dir", "bucket", "org", "repo"]:
        if isinstance(self.dir, str):
            return "bucket"
        return "dir" if self.dir else "org" if self.org else "repo"

    @property
    def folder(self) -> Path | None:
        """Its folder, if that is on this machine."""
        return self.dir if isinstance(self.dir, Path) else None

    @property
    def name(self) -> str:
        """The name that people see. ``include`` tells apart two entries for one place."""
        return self._with_patterns(self.dir or self.org or self.repo)

    @property
    def key(self) -> str:
        """Names the entry in the store, whatever the working directory."""
        return self._with_patterns(self.folder.resolve()) if self.folder else self.name

    @property
    def interval(self) -> timedelta:
        """The time between polls or, with ``cron``, until a poll that must be repeated."""
        return self.every or timedelta(seconds={"dir": 30, "bucket": 60}.get(self.kind, 900))

    def _with_patterns(self, place: object) -> str:
        return f"{place} ({', '.join(self.include)})" if self.include else str(place)


class Limits(_Keys):
    """What screening may take from the machine."""

    device: Annotated[Text, _shaped(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, mps or cuda[:N]")] = (
        Resources.device
    )
    threads: Annotated[Whole, Field(ge=1)] = min(4, os.cpu_count() or 1)
    memory: Size | None = None
    nice: Annotated[Whole, Field(ge=0, le=19)] = 10
    probe_timeout: Duration = timedelta(seconds=Resources.probe_timeout)
    download_dir: FilePath | None = None
    download_cap: Size = Resources.download_cap_bytes

    def to_resources(self) -> Resources:
        return Resources(
            device=self.device,
            threads=self.threads,
            memory_bytes=self.memory,
            probe_timeout=self.probe_timeout.total_seconds(),
            download_dir=self.download_dir,
            download_cap_bytes=self.download_cap,
        )


class DigestKeys(_Keys):
    """When the digest of all runs is sent, and where. The defaults are those at the top."""

    cron: Schedule
    timezone: TimeZone | None = None
    channel: Text | None = None


class Config(EntryKeys):
    database: Annotated[Path, BeforeValidator(_not_blank)] = Path("screener.duckdb")
    retention: Duration | None = None
    listen: Annotated[tuple[str, int], BeforeValidator(_address)] | None = None
    page_url: Annotated[Text, AfterValidator(_web_address)] | None = None
    log_format: Literal["text", "json"] = "text"
    scheduler: Text | None = None
    digest: Annotated[DigestKeys | None, BeforeValidator(_digest)] = None
    resources: Limits = Limits()
    watch: Annotated[list[WatchEntry], BeforeValidator(_entry_list)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _entries_differ(self) -> Self:
        keys = [entry.key for entry in self.watch]
        for entry in self.watch:
            if keys.count(entry.key) > 1:
                raise ValueError(f"{entry.name} is watched twice. Keep one entry for it.")
        return self

    @property
    def entries(self) -> list[WatchEntry]:
        """The watch entries, each with the top-level settings that it does not replace."""
        defaults = WatchEntry.model_construct().overridden_by(self)
        return [defaults.overridden_by(entry) for entry in self.watch]


def load_resources(section: object, path: Path) -> Resources:
    """For a command that somebody waits on, which takes every core unless it is told not to."""
    limits = validate(Limits, section, f"{path}, resources", context=path.parent)
    threads = limits.threads if "threads" in limits.model_fields_set else None
    return replace(limits.to_resources(), threads=threads)


def load_config(path: Path) -> Config:
    """Read and check the file. Its paths are taken from its own folder."""
    data = read_yaml(path)
    config = validate(Config, {} if data is None else data, str(path), context=path.parent)
    if str(config.database) == ":memory:" or path.parent == Path():
        return config
    database = path.parent / os.path.expanduser(config.database)  # noqa: PTH111
    return config.model_copy(update={"database": database})
