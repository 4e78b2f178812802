"""Reads a user's examples once, checks them all, and keeps them on disk for the later steps."""

import json
import math
import tempfile
import unicodedata
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from screener.core.errors import UsageError
from screener.core.progress import progress
from screener.core.userfiles.quantities import parse_number
from screener.core.userfiles.records import TEXT_COLUMN, Row, read_rows

MAX_GROUPS = 10_000  # Each holds a vector: 330 MB in all at width 4,096.
FEWEST_LABELS = 8  # With fewer, not even a perfect order of the labels is beyond chance at 2%.
BLANK_GROUP = "(blank)"
# Far more than the 1,024 tokens that are read, and quick to tokenize.
_MAX_CHARACTERS = 32_000
_NO_LABEL = ("", "-", "na", "n/a", "nan", "null", "none")
_WORDS = dict.fromkeys(("true", "yes", "correct", "right", "pass"), 1.0) | dict.fromkeys(
    ("false", "no", "incorrect", "wrong", "fail"), 0.0
)


@dataclass(frozen=True)
class Columns:
    text: str = TEXT_COLUMN
    group: str | None = None
    label: str | None = None


class Example(NamedTuple):
    line: int
    id: str | int | None
    text: str


class Examples:
    """Memory holds only numbers for each example: its group, its label and where it is spooled."""

    def __init__(self, path: Path, columns: Columns, spool: IO[bytes]) -> None:
        self.path = path
        self.columns = columns
        self.group_numbers: dict[str, int] = {}
        self.groups = array("i")
        self.labels = array("d")
        """NaN for an example with none."""
        self._spool = spool
        self._offsets = array("q")
        self._unseen: dict[str, UsageError | None] = {}
        with progress(f"Checking {path}") as advance:
            for row in read_rows(path):
                self._add(row)
                advance(1)
        self._check()

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Example:
        self._spool.seek(self._offsets[index])
        return Example(*json.loads(self._spool.readline()))

    def _add(self, row: Row) -> None:
        name = next((value for key, value in row.values.items() if key.casefold() == "id"), None)
        name = name if name is None or isinstance(name, str | int) else str(name)
        example = Example(row.number, name, row.text(self.columns.text)[:_MAX_CHARACTERS])
        self._offsets.append(self._spool.tell())
        self._spool.write(f"{json.dumps(example)}\n".encode())
        if self.columns.group:
            group = _cell(row, self.columns.group, self._optional(row, self.columns.group))
            numbers = self.group_numbers
            self.groups.append(numbers.setdefault(group or BLANK_GROUP, len(numbers)))
            if len(numbers) > MAX_GROUPS:
                raise UsageError(
                    f"{self.path} has over {MAX_GROUPS:,} values of {self.columns.group!r}. "
                    "Group by a column with fewer."
                )
        if self.columns.label:
            label = _cell(row, self.columns.label, self._optional(row, self.columns.label))
            self.labels.append(_accuracy(row, label))

    def _optional(self, row: Row, column: str) -> Any:
        """A JSON object may leave a key out. That is a fault only if they all do."""
        try:
            value = row.get(column)
        except UsageError as error:
            self._unseen.setdefault(column, error)
            return None
        self._unseen[column] = None
        return value

    def _check(self) -> None:
        if not self:
            raise UsageError(f"{self.path} has no examples. Give one on each line or row.")
        for error in filter(None, self._unseen.values()):
            raise error
        labelled = sum(not math.isnan(label) for label in self.labels)
        if self.columns.label and labelled < FEWEST_LABELS:
            raise UsageError(
                f"{self.path} has {labelled} labels in {self.columns.label!r}. Calibration needs "
                f"at least {FEWEST_LABELS}: label more rows."
            )


@contextmanager
def read_examples(path: Path, columns: Columns) -> Iterator[Examples]:
    with tempfile.TemporaryFile() as spool:
        try:
            examples = Examples(path, columns, spool)
            spool.flush()
        except OSError as error:
            raise UsageError(
                f"Cannot copy {path} to a temporary file: {error.strerror}. Point TMPDIR at a "
                "folder with room."
            ) from error
        yield examples


def _cell(row: Row, column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise UsageError(f"{row.place}: {column!r} holds {value!r:.40}. It must be one value.")
    if value is None or value != value:  # pandas writes a blank as NaN.
        return ""
    return " ".join(unicodedata.normalize("NFC", str(value)).split())


def _accuracy(row: Row, label: str) -> float:
    word = label.casefold()
    if word in _NO_LABEL:
        return math.nan
    try:
        value = _WORDS[word] if word in _WORDS else parse_number(word, decimal_comma=True)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise UsageError(
            f"{row.place}: {label!r:.40} does not say whether the model was right. Write 1 or 0, "
            "true or false, or a score such as 0.5, and leave an unlabelled row blank."
        )
    return value
