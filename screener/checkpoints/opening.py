"""Opens a checkpoint: its headers, config, vocabulary and provenance, but no tensor's values."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.config import Config
from screener.checkpoints.dequantization import quantization
from screener.checkpoints.documents import places, read_object
from screener.checkpoints.layouts import open_weights
from screener.checkpoints.matrices import find_embeddings
from screener.checkpoints.provenance import declared_base, read_progress
from screener.checkpoints.tokenizers.loading import has_tokenizer, load_vocabulary
from screener.core.errors import CorruptError, GoneError, UnreadableError, UsageError
from screener.core.location import Location
from screener.core.resources import Resources
from screener.sources.downloads import keep_local
from screener.sources.files import File, Folder
from screener.sources.identity import fingerprint
from screener.sources.registry import open_folder
from screener.sources.targets import resolve
from screener.sources.trainers import refuse_unreadable

_CONFIG = "config.json"


@dataclass
class Target:
    """A checkpoint at a location. Its parts are opened on first use, and closed with ``stack``.

    If it lacks weights, a config or a tokenizer, it borrows them from its base.
    """

    location: Location
    stack: ExitStack
    base: Location | None = None
    """Without one, it borrows from the base that its files name."""
    input_tensor: str | None = None
    output_tensor: str | None = None
    may_borrow: bool = True
    borrowed: str | None = None
    """The base's fingerprint. It is "" if there was no base, and None if none was needed."""
    base_folder: Folder | None = None

    @cached_property
    def folder(self) -> Folder:
        folder = self.stack.enter_context(open_folder(self.location))
        self.stack.enter_context(folder.holding_documents())
        return folder

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.folder, self.location.file)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(
            self.folder,
            self.location.file,
            base=self._open_base,
            input_tensor=self.input_tensor,
            output_tensor=self.output_tensor,
        )

    def download(
        self, resources: Resources, *, own: bool = True, keep_base: bool = False
    ) -> list[File]:
        """Put an adapter's base on disk, and the checkpoint's ``own`` weights too.

        Returns the base's files that were remote. With ``keep_base``, their copies outlast
        ``stack``, until they are discarded. Raises UnsupportedError past the download cap.
        """
        weights = self.checkpoint.weights
        base = [file for file in base_files(self.checkpoint) if not file.path]
        files = [*weights.files, *base] if own else base
        self.stack.enter_context(keep_local(files, resources, again=base if keep_base else ()))
        return base

    def _open_base(self) -> Folder | None:
        self.borrowed = ""
        with suppress(UnreadableError, UsageError, GoneError):
            named = declared_base(self.folder) if self.may_borrow and not self.base else None
            if location := resolve(named) if named else self.base:
                self.base_folder = self.stack.enter_context(open_folder(location))
                self.borrowed = fingerprint(self.base_folder, location.file)
        return self.base_folder


def base_files(checkpoint: Checkpoint) -> tuple[File, ...]:
    """The weights files of an adapter's base. Any other checkpoint has none."""
    adapter = checkpoint.weights.adapter
    return adapter.base.files if adapter and adapter.base else ()


def open_checkpoint(
    folder: Folder,
    file: str | None = None,
    *,
    base: Callable[[], Folder | None] = lambda: None,
    input_tensor: str | None = None,
    output_tensor: str | None = None,
) -> Checkpoint:
    """``base`` opens the base model, and is called only if something has to be borrowed from it."""
    refuse_unreadable(folder, file)
    base = cache(base)
    weights = open_weights(folder, file, base)
    holders = () if weights.config_prevails else places(folder, base)
    config_folder = next((f for f in holders if _CONFIG in f.files), None)
    config = _read_config(config_folder) if config_folder else weights.config
    tokenizer_folder = next(filter(has_tokenizer, places(folder, base)), None)

    vocabulary, no_vocabulary, damage = weights.vocabulary, "", ""
    if vocabulary is None and tokenizer_folder is None:
        no_vocabulary = "no tokenizer in the folder, its parents or a base; save one or pass --base"
    elif vocabulary is None and tokenizer_folder is not None:
        try:
            vocabulary = load_vocabulary(tokenizer_folder, folder, config)
        except UnreadableError as error:
            no_vocabulary = f"the tokenizer is unreadable: {error}"
            damage = str(error) if isinstance(error, CorruptError) else ""

    progress = read_progress(folder)
    return Checkpoint(
        folder=folder,
        weights=weights,
        embeddings=find_embeddings(weights, config, input_tensor, output_tensor),
        config=config,
        config_folder=config_folder,
        vocabulary=vocabulary,
        tokenizer_folder=tokenizer_folder,
        no_vocabulary=no_vocabulary,
        step=progress.step if weights.step is None else weights.step,
        tokenizer_damage=damage,
    )


def _read_config(folder: Folder) -> Config:
    """Many of NVIDIA's repos declare their quantization only in a file of its own."""
    config = read_object(folder, _CONFIG)
    stated = read_object(folder, "hf_quant_config.json")
    if stated and not quantization(config):
        return config | {"quantization_config": stated.get("quantization") or stated}
    return config
