"""A checkpoint once its headers have been read, whatever its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from screener.checkpoints.parameters import count_parameters
from screener.checkpoints.tensor import Tensor
from screener.checkpoints.vocabulary import Vocabulary
from screener.sources.files import File, Folder


@dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    base: "WeightSet | None"
    """None if the base could not be found or read."""
    no_base: str = ""
    unmerged: tuple[str, ...] = ()
    """The tensors that match nothing in the base, or that screener cannot merge."""


@dataclass(frozen=True)
class WeightSet:
    """The tensors that a loader would load from a folder, and what is wrong with their files."""

    layout: str
    tensors: Mapping[str, Tensor]
    """The tensors by stored name. Tied names share one object.

    For an adapter, these are the base's tensors, and the adapter is merged in as they are read.
    """
    files: tuple[File, ...]
    """The weights files, without optimizer state or a base's files."""
    loads_by_name: bool = False
    """True for a transformers folder, where names and shapes must match the config to load."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """What the weights file itself says of the model, under transformers' config keys."""
    config_prevails: bool = False
    """True if ``config`` comes from ``arguments``, and overrides any config.json."""
    arguments: Mapping[Any, Any] = field(default_factory=dict)
    """The trainer's or the converter's settings, if it saves them with the weights."""
    unmapped: str = ""
    """Why a trainer's tensors could not be given transformers' names, and so cannot be run."""
    vocabulary: Vocabulary | None = None
    """Set if the weights file has a vocabulary inside it, as GGUF does."""
    tokenizer_files: Callable[[], Mapping[str, bytes]] | None = None
    """Gives files from which transformers can load that vocabulary's tokenizer."""
    step: int | None = None
    adapter: Adapter | None = None
    truncated: Mapping[str, str] = field(default_factory=dict)
    """Describes each truncated file. The tensors that were cut off are left out of ``tensors``."""
    missing: tuple[str, ...] = ()
    """The files or tensors that should be there and are not."""
    shadowed: tuple[str, ...] = ()
    """Other sets of weights in the folder, which a loader would ignore."""

    @property
    def is_incomplete(self) -> bool:
        return bool(self.truncated or self.missing)


@dataclass(frozen=True)
class Embeddings:
    """The input matrix and the head, as float [rows, width] tensors, or why either is absent."""

    input: Tensor | None
    output: Tensor | None
    """The same object as ``input`` when the two are tied."""
    no_input: str = ""
    no_output: str = ""


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    weights: WeightSet
    embeddings: Embeddings
    config: Mapping[str, Any]
    """Read from ``config.json``, or else from the weights file. It is empty if neither has one."""
    config_folder: Folder | None
    """Where ``config.json`` was found: the folder, one of its parents, or the base."""
    vocabulary: Vocabulary | None
    tokenizer_folder: Folder | None
    no_vocabulary: str = ""
    step: int | None = None
    tokenizer_damage: str = ""
    """If there is no vocabulary because the tokenizer's files are damaged, this says how."""

    @property
    def parameters(self) -> int:
        """A quantized model has the same count as its float original."""
        return count_parameters(self.weights.tensors, self.config)
