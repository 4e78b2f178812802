"""A checkpoint's base model, opened on demand."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass

from screener.checkpoints.provenance import declared_base
from screener.core.errors import GoneError, UnreadableError, UsageError
from screener.core.location import Location
from screener.sources.files import Folder
from screener.sources.folders import open_folder
from screener.sources.identity import fingerprint
from screener.sources.targets import resolve


@dataclass
class LazyBase:
    """Opens the base model only for a checkpoint that lacks a config, a tokenizer or weights."""

    given: Location | None
    of: Folder
    stack: ExitStack
    folder: Folder | None = None
    fingerprint: str | None = None
    """Of what was opened: "" if there was nothing to open, and None if it was never wanted."""

    def open(self) -> Folder | None:
        if self.fingerprint is None:
            self.fingerprint = ""
            with suppress(UnreadableError, UsageError, GoneError):
                target = None if self.given else declared_base(self.of)
                if location := resolve(target) if target else self.given:
                    self.folder = self.stack.enter_context(open_folder(location))
                    self.fingerprint = fingerprint(self.folder, location.file)
        return self.folder
