"""The Hub's listings, over huggingface_hub's session.

``HfApi``'s own methods set no timeout and sleep through a rate limit for up to five minutes. The
same requests are made here with a timeout each, so a host program's settings are left as they are.
"""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode, urljoin

from cachetools import LRUCache, cached
from huggingface_hub import get_session
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from screener.core.errors import (
    NotFoundError,
    SourceUnavailableError,
    UnreadableError,
    UnsupportedError,
)
from screener.sources.hub import replies
from screener.sources.hub.replies import check_reply, endpoint, headers_for, seconds_until_turn

_FIELDS = [
    ("expand", field)
    for field in ("sha", "lastModified", "private", "gated", "disabled", "pipeline_tag")
]
_PAGE_SIZE = 1000  # The Hub's largest.
_MOST_FILES = 100_000  # The Hub's recommended limit for a repo.
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RepoHead:
    id: str
    """The repo's present name, which differs from the one asked for after a rename."""
    commit: str
    modified_at: datetime
    private: bool = False
    gated: bool = False
    disabled: bool = False
    pipeline_tag: str | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    """One file of a commit."""

    path: str
    size: int
    blob: str | None
    """Git's hash of it."""
    sha256: str | None
    in_git: bool
    """False for a large file, of which git holds and hashes only a pointer."""


def models_of(org: str) -> list[RepoHead]:
    # By creation, because a repo pushed to between two pages would otherwise be on neither.
    query = urlencode([("author", org), ("sort", "createdAt"), ("limit", _PAGE_SIZE), *_FIELDS])
    with _understood(org):
        listed = _items(f"{endpoint()}/api/models?{query}", org)
        return list({each["id"]: _head(each) for each in listed if each.get("sha")}.values())


def head_of(repo: str, ref: str | None) -> RepoHead:
    revision, subject = (f"/revision/{quote(ref, safe='')}", f"{repo}@{ref}") if ref else ("", repo)
    with _understood(subject):
        info = _get(f"{_repo_url(repo)}{revision}?{urlencode(_FIELDS)}", subject).json()
        if info["id"] and not info.get("sha"):
            raise NotFoundError(f"{subject} has no commits yet. Push a model to it.")
        return _head(info)


def refs_of(repo: str) -> dict[str, str]:
    with _understood(repo):
        refs = _get(f"{_repo_url(repo)}/refs", repo).json()
        return {ref["name"]: ref["targetCommit"] for ref in (*refs["tags"], *refs["branches"])}


def title_of(repo: str, commit: str) -> str:
    """The commit's title. Empty where the server will not say, as mirrors and gated repos do."""
    url = f"{_repo_url(repo)}/commits/{quote(commit, safe='')}?limit=1"
    try:
        with _understood(repo):
            return "".join(each["title"] for each in _get(url, repo).json()[:1])
    except SourceUnavailableError as error:
        if isinstance(error, replies.BlipError) or error.retry_after:
            raise
        return ""
    except UnreadableError:
        return ""


def tree_of(repo: str, commit: str) -> tuple[Entry, ...]:
    return _tree(f"{_repo_url(repo)}/tree/{quote(commit, safe='')}?recursive=true", repo)


# A commit never changes, and is listed to find, to fingerprint and to open each checkpoint in it.
# There is room for the largest repo, or for an org of several thousand usual ones.
@cached(LRUCache(_MOST_FILES, lambda tree: len(tree) or 1), lock=threading.Lock())
def _tree(url: str, repo: str) -> tuple[Entry, ...]:
    entries = []
    with _understood(repo):
        for item in _items(url, repo):
            if item["type"] == "file":
                lfs = item.get("lfs") or {}
                path, size = str(item["path"]), int(lfs.get("size", item["size"]))
                blob, sha256 = _hash(item.get("oid")), _hash(lfs.get("oid"))
                entries.append(Entry(path, size, blob, sha256, in_git=not lfs))
            if len(entries) > _MOST_FILES:
                raise UnsupportedError(f"{repo} is past the limit of {_MOST_FILES:,} files.")
    return tuple(entries)


def _hash(given: object) -> str | None:
    """A gated repo may show asterisks in its place."""
    return given if isinstance(given, str) and _HASH.fullmatch(given) else None


def _head(info: dict[str, Any]) -> RepoHead:
    modified = info.get("lastModified")
    return RepoHead(
        id=info["id"],
        commit=info["sha"],
        modified_at=datetime.fromisoformat(modified) if modified else datetime.now(UTC),
        private=bool(info.get("private")),
        gated=bool(info.get("gated")),
        disabled=bool(info.get("disabled")),
        pipeline_tag=info.get("pipeline_tag"),
    )


def _repo_url(repo: str) -> str:
    return f"{endpoint()}/api/models/{quote(repo)}"


def _items(url: str, subject: str) -> Iterator[dict[str, Any]]:
    seen = set()
    while url not in seen:
        seen.add(url)
        reply = _get(url, subject)
        yield from reply.json()
        if "next" not in reply.links:
            return
        url = urljoin(url, reply.links["next"]["url"])
    raise ValueError("the pages go round in a circle")


def _get(url: str, subject: str) -> httpx.Response:
    for pause in replies.pauses():
        try:
            return _get_once(url, subject)
        except replies.BlipError as error:
            log.debug("Trying again: %s", error)
            time.sleep(pause)
    return _get_once(url, subject)


def _get_once(url: str, subject: str) -> httpx.Response:
    time.sleep(seconds_until_turn("api"))
    try:
        reply: httpx.Response = get_session().get(
            url, headers=headers_for(url), timeout=replies.TIMEOUT, follow_redirects=True
        )
    # The session refuses a SOCKS proxy with ImportError, and a malformed one with ValueError.
    except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
        raise replies.unreachable(subject, str(error) or type(error).__name__) from error
    check_reply(reply.status_code, reply.headers, subject, "api")
    return reply


@contextmanager
def _understood(subject: str) -> Iterator[None]:
    """A proxy's sign-in page arrives as a success."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SourceUnavailableError(
            f"{endpoint()} did not answer as the Hub does for {subject}. "
            "Check HF_ENDPOINT and any proxy."
        ) from error
