"""The text that the probe reads: built in, or sampled from a user's file."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from itertools import groupby
from pathlib import Path

from screener.core.errors import UsageError
from screener.core.userfiles.records import Limit, read_texts
from screener.measure.metrics.catalog import TEXT_DOMAINS

# In characters: about 50 to 250 tokens. A shorter passage is mostly guesswork without context.
SHORTEST_PASSAGE = 200
LONGEST_PASSAGE = 1000
# Every passage is paid for on each screening. Passages whose losses differ by 16% (one standard
# deviation) give a standard error of 2% at this count.
MAX_PASSAGES = 64
MAX_FILE_BYTES = 200_000_000

_LIMIT = Limit(MAX_FILE_BYTES, 5_000_000, f"Give a part: only {MAX_PASSAGES} passages are used.")
_REMEMBERED_LINES = 1_000_000  # About 70 MB.
_SEPARATOR = "\n%%\n"


@dataclass(frozen=True)
class ReferenceText:
    passages: tuple[str, ...]
    digest: str
    """Of the passages alone, so that a file's name, format and line ends do not change it."""

    @classmethod
    def of(cls, passages: Iterable[str]) -> "ReferenceText":
        kept = tuple(passages)
        return cls(kept, hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:16])


def load_reference(users: Mapping[str, Path]) -> dict[str, ReferenceText]:
    """The built-in domains, with the user's files added to them or put in their place."""
    built_in = {domain: _built_in(domain) for domain in TEXT_DOMAINS}
    return built_in | {domain: _sample(path) for domain, path in users.items()}


def _built_in(domain: str) -> ReferenceText:
    file = resources.files("screener.measure.probe") / "text" / f"{domain}.txt"
    return ReferenceText.of(file.read_text(encoding="utf-8").rstrip("\n").split(_SEPARATOR))


def _sample(path: Path) -> ReferenceText:
    passages = _lowest_hashes(_fresh_passages(read_texts(path, limit=_LIMIT)))
    if not any(len(passage.split()) > 1 or len(passage) > 20 for passage in passages):
        raise UsageError(f"{path} holds no text to measure. Give it at least a sentence.")
    return ReferenceText.of(passages)


def _lowest_hashes(passages: Iterable[str]) -> list[str]:
    """A fair sample of the distinct passages, which needs one pass and no seed."""
    kept: dict[bytes, str] = {}
    for passage in passages:
        kept[hashlib.sha256(passage.encode()).digest()] = passage
        if len(kept) > 16 * MAX_PASSAGES:
            kept = dict(sorted(kept.items())[:MAX_PASSAGES])
    return [kept[digest] for digest in sorted(kept)[:MAX_PASSAGES]]


def _fresh_passages(texts: Iterable[str]) -> Iterator[str]:
    """Those with something new in them. Single lines may recur, as they do in code."""
    seen: set[int] = set()
    for passage in _passages(text for text, _ in groupby(texts)):
        lines = {hash(line.strip()) for line in passage.split("\n")}
        if not lines <= seen:
            yield passage
        if len(seen) < _REMEMBERED_LINES:
            seen |= lines


def _passages(texts: Iterable[str]) -> Iterator[str]:
    """Long texts cut and short ones joined, so that all passages are of a like length."""
    pending = ""
    for text in texts:
        for piece in _cut(text):
            pending = f"{pending}\n{piece}" if pending else piece.lstrip()
            if len(pending) >= SHORTEST_PASSAGE:
                yield pending
                pending = ""
    if pending:
        yield pending


def _cut(text: str) -> Iterator[str]:
    """Cut at a line end if there is one in reach, else at a space, else anywhere."""
    start = 0
    while len(text) - start > LONGEST_PASSAGE:
        earliest = start + SHORTEST_PASSAGE
        latest = min(start + LONGEST_PASSAGE, len(text) - SHORTEST_PASSAGE)
        breaks = (text.rfind(mark, earliest, latest) for mark in "\n ")
        stop = next((at for at in breaks if at >= 0), latest)
        yield text[start:stop]
        start = stop + text[stop].isspace()
    yield text[start:]
