"""A Hub commit's folders and files."""

import hashlib
import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

from cachetools import LRUCache
from huggingface_hub import constants

from screener.core.errors import SourceUnavailableError
from screener.sources.coverage import Coverage
from screener.sources.files import File, Folder, Span
from screener.sources.hub.addresses import file_url
from screener.sources.hub.api import Entry, tree_of
from screener.sources.hub.ranges import RemoteBytes
from screener.sources.local.disk import read_exactly

_PART = 4 << 20  # Long enough that a round trip is a small share of its time.
_BRIDGED_GAP = 2048  # Fewer bytes than another request and its reply's headers.
_LARGEST_REMEMBERED = 1 << 20  # Llama 3's tokenizer_config.json has 50 kB.

# An org's repos share most of their side files, and each read costs two requests of the quota.
_by_stamp: LRUCache[str, bytes] = LRUCache(4 << 20, getsizeof=len)
_remembering = threading.Lock()


class HubFile(File):
    def __init__(self, repo: str, commit: str, entry: Entry, coverage: Coverage) -> None:
        self._repo = repo
        self.name = entry.path.rpartition("/")[2]
        self.size = entry.size
        self.sha256 = entry.sha256
        self.stamp = entry.sha256 or entry.blob or f"{commit}:{entry.path}"
        self._git_hash = entry.blob if entry.in_git else None
        self._commit = commit
        self._inside = entry.path
        self._coverage = coverage

    @cached_property
    def _remote(self) -> RemoteBytes:
        return RemoteBytes(file_url(self._repo, self._commit, self._inside), self.size, self._repo)

    def read(self, start: int, stop: int) -> bytes:
        return self.read_spans([(start, stop)])[0]

    def read_all(self, limit: int) -> bytes:
        """Checked against its published hash, since what is made of it is shared by that hash."""
        with _remembering:
            content = _by_stamp.get(self.stamp)
        if content is None or len(content) > limit:
            content = super().read_all(limit)
            if not self._has_its_hash(content):
                raise SourceUnavailableError(
                    f"{self.name} of {self._repo} does not match its hash. "
                    "Try again, and check HF_ENDPOINT and any proxy."
                )
            if self.size <= _LARGEST_REMEMBERED:
                with _remembering:
                    _by_stamp[self.stamp] = content
        return content

    def _has_its_hash(self, content: bytes) -> bool:
        if self.sha256:
            return hashlib.sha256(content).hexdigest() == self.sha256
        if self._git_hash is None:
            return True
        blob = b"blob %d\0%b" % (len(content), content)
        kind = "sha1" if len(self._git_hash) == 40 else "sha256"
        return hashlib.new(kind, blob, usedforsecurity=False).hexdigest() == self._git_hash

    def copy_elsewhere(self) -> Path | None:
        folder = "--".join(["models", *self._repo.split("/")])
        return Path(constants.HF_HUB_CACHE, folder, "blobs", self.sha256) if self.sha256 else None

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        for start, stop in spans:
            self.check_span(start, stop)
        if self.path is not None:
            return self._read_downloaded(self.path, spans)
        parts = _plan(spans)
        fetched = self._remote.fetch(parts)
        self._coverage.add(self._inside, [(0, self.size)] if self._remote.whole else parts)
        starts = [start for start, _ in parts]
        return [_cut(span, starts, fetched) for span in spans]

    def _read_downloaded(self, path: Path, spans: Sequence[Span]) -> list[bytes]:
        self._coverage.add(self._inside, spans)
        try:
            with path.open("rb", buffering=0) as copy:
                return [read_exactly(copy.fileno(), *span) for span in spans]
        except OSError as error:
            raise SourceUnavailableError(
                f"The download of {self.name} cannot be read: {error.strerror}. Try again."
            ) from error


@dataclass(eq=False, repr=False, slots=True)
class HubFolder(Folder):
    on_hub = True
    name: str
    coverage: Coverage
    parent: "HubFolder | None" = None
    path: PurePath = field(default_factory=PurePath)
    files: dict[str, HubFile] = field(default_factory=dict)
    folders: dict[str, "HubFolder"] = field(default_factory=dict)

    @classmethod
    def root_of(cls, repo: str, ref: str | None, commit: str) -> "HubFolder":
        root = cls(f"{repo}@{ref}" if ref else repo, Coverage())
        for entry in tree_of(repo, ref, commit):
            *folders, name = entry.path.split("/")
            folder = root
            for inner in folders:
                if inner not in folder.folders:
                    shown = f"{folder.name}{':' if folder is root else '/'}{inner}"
                    folder.folders[inner] = cls(shown, root.coverage, folder, folder.path / inner)
                folder = folder.folders[inner]
            folder.files[name] = HubFile(repo, commit, entry, root.coverage)
        return root

    def find(self, subfolder: str) -> "HubFolder | None":
        folder: HubFolder | None = self
        for name in filter(None, subfolder.split("/")):
            folder = folder.folders.get(name) if folder else None
        return folder


def _plan(spans: Sequence[Span]) -> list[Span]:
    """The requests that cover the spans: neighbours joined, and long stretches split."""
    joined: list[list[int]] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if joined and start - joined[-1][1] <= _BRIDGED_GAP:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return [
        (at, min(at + _PART, stop)) for start, stop in joined for at in range(start, stop, _PART)
    ]


def _cut(span: Span, starts: list[int], fetched: list[bytes]) -> bytes:
    start, stop = span
    pieces = []
    index = bisect_right(starts, start) - 1
    while start < stop:
        pieces.append(fetched[index][start - starts[index] : stop - starts[index]])
        start += len(pieces[-1])
        index += 1
    return b"".join(pieces)
