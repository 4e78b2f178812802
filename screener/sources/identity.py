"""Tells, without reading its weights, whether a checkpoint is one that has been seen before."""

import hashlib
import json
import re
from collections.abc import Iterable

from screener.sources.conventions import CONFIGS, SIDE_FILES, TOKENIZERS, weights_of
from screener.sources.files import File, Folder


def fingerprint(folder: Folder, file: str | None) -> str:
    """Changes with the weights, config or tokenizer.

    On a disk it is ``version.seal``. A new seal alone is the same save, whose files were touched
    in a way that left their sizes and times as they were.
    """
    companions = companions_of(folder)
    own = [] if file else own_files(folder, companions)
    return fingerprint_of(folder, weights_of(folder, file), companions, own)


def fingerprint_of(
    folder: Folder, weights: dict[str, File], companions: list[File], own: list[File]
) -> str:
    """Companions that are not its ``own`` count by content, as a run rewrites them at each save."""
    # One file's name says nothing about its content; several are told apart by theirs.
    named = [(name if len(weights) > 1 else "", file.stamp) for name, file in weights.items()]
    named += [(file.name, file.stamp if file in own else file.content_stamp) for file in companions]
    version = _digest(sorted(named))[:32]
    if not folder.on_disk:
        return version
    seals = sorted(file.seal for file in (*weights.values(), *own) if file.seal)
    return f"{version}.{_digest(seals)[:12]}"


def files_of(folder: Folder, file: str | None) -> list[File]:
    """Every file that the fingerprint rests on."""
    return [*weights_of(folder, file).values(), *companions_of(folder)]


def own_files(folder: Folder, companions: list[File]) -> list[File]:
    return [file for file in companions if file is folder.files.get(file.name)]


def companions_of(folder: Folder) -> list[File]:
    """The config and tokenizer files, each from the nearest folder that has one."""
    found = _matching(folder, SIDE_FILES)
    for kind in (CONFIGS, TOKENIZERS):
        for holder in folder.with_parents():
            if files := _matching(holder, kind):
                found += files + _matching(holder, SIDE_FILES)
                break
    return list(dict.fromkeys(found))


def is_self_contained(own: list[File]) -> bool:
    """Whether a folder's own files leave nothing to be inherited."""
    return all(any(kind.fullmatch(file.name) for file in own) for kind in (CONFIGS, TOKENIZERS))


def files_digest(files: Iterable[File]) -> str | None:
    """Equal for equal content, whatever the names. None unless every SHA-256 is published."""
    hashes = [file.sha256 for file in files]
    if not hashes or None in hashes:
        return None
    return _digest(sorted(filter(None, hashes)))


def _matching(folder: Folder, pattern: re.Pattern[str]) -> list[File]:
    return [file for name, file in folder.files.items() if pattern.fullmatch(name)]


def _digest(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
