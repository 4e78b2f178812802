"""torch.distributed.checkpoint: a pickled table of chunks, each a small ``torch.save`` zip."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from screener.checkpoints.checkpoint import WeightSet
from screener.checkpoints.documents import read_bytes
from screener.checkpoints.formats import limits
from screener.checkpoints.formats.archives import open_zip
from screener.checkpoints.formats.containers import first_bytes, shortfall
from screener.checkpoints.formats.limits import damaged
from screener.checkpoints.formats.pickled_tensors import build_tensor, element_type
from screener.checkpoints.formats.pickles import attributes, entries, sequence, unpickle_whole
from screener.checkpoints.formats.state_dicts import KeyPath, model_weights
from screener.checkpoints.formats.stored import WIDTHS
from screener.checkpoints.formats.views import Chunk, ChunkedTensor, Shape, tiles
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.sources.files import File, Folder

LAYOUT = "dcp"
_TABLE = re.compile(r"(__\d+)?\.metadata")
_DATA = re.compile(r"__\d+_\d+\.distcp")
FILE = re.compile(f"{_TABLE.pattern}|{_DATA.pattern}")
_LFS_POINTER_BYTES = 200


@dataclass(frozen=True)
class _Place:
    file: str
    start: int
    stop: int


@dataclass
class _Listed:
    """One tensor, as the tables of all ranks describe it."""

    table: str
    shape: Shape
    dtype: Any
    chunks: dict[Shape, tuple[Shape, _Place]] = field(default_factory=dict)
    """By corner, so that a chunk which every rank saved counts once."""


def is_dcp(folder: Folder) -> bool:
    return any(map(FILE.fullmatch, folder.files))


def read_dcp(folder: Folder) -> WeightSet:
    names = [".metadata"] if ".metadata" in folder.files else sorted(folder.files)
    tables = [folder.files[name] for name in names if _TABLE.fullmatch(name)]
    if not tables:
        data = tuple(file for name, file in folder.files.items() if _DATA.fullmatch(name))
        return WeightSet(LAYOUT, {}, data, missing=(".metadata",))
    listed: dict[KeyPath, _Listed] = {}
    ends: defaultdict[str, int] = defaultdict(int)
    for table in tables:
        _read_table(table, listed, ends)
    files = {name: folder.files[name] for name in sorted(ends) if name in folder.files}
    missing = [name for name in sorted(ends) if name not in files]
    truncated: dict[str, str] = {}
    for name, file in files.items():
        if file.size < min(ends[name], _LFS_POINTER_BYTES):
            first_bytes(file)
        truncated |= shortfall(file, ends[name])
    assembled = {name: _assemble(name, one, files) for name, one in model_weights(listed).items()}
    if not missing and not truncated:
        missing = [name for name, tensor in assembled.items() if tensor is None]
    return WeightSet(
        LAYOUT,
        {name: tensor for name, tensor in assembled.items() if tensor is not None},
        (*tables, *files.values()),
        truncated=truncated,
        missing=tuple(missing),
    )


def _read_table(table: File, listed: dict[KeyPath, _Listed], ends: dict[str, int]) -> None:
    """Adds the table's tensors to ``listed``, and how long each data file must be to ``ends``."""
    metadata = attributes(unpickle_whole(table.name, read_bytes(table)))
    if "state_dict_metadata" not in metadata:
        raise damaged(table.name, "it is not a distributed checkpoint's table")
    places = dict(_places(table.name, metadata.get("storage_data")))
    for place in places.values():
        ends[place.file] = max(ends[place.file], place.stop)
    paths = entries(metadata.get("planner_data"))
    count = 0
    for key, entry in entries(metadata["state_dict_metadata"]).items():
        fields = attributes(entry)
        if not isinstance(key, str) or not isinstance(chunks := fields.get("chunks"), list):
            continue  # A pickled object, such as a scheduler.
        count += len(chunks)
        limits.enforce(table.name, "chunks", count, limits.MAX_TENSORS, limits.MERGE_RANKS)
        shape = limits.checked_shape(table.name, key, sequence(fields.get("size")))
        new = _Listed(table.name, shape, _dtype(fields.get("properties")))
        tensor = listed.setdefault(_path(key, paths.get(key)), new)
        for chunk in map(attributes, chunks):
            corner = limits.naturals(table.name, "a corner", sequence(chunk.get("offsets")))
            sizes = limits.checked_shape(table.name, key, sequence(chunk.get("sizes")))
            if (key, corner) in places and (all(sizes) or corner not in tensor.chunks):
                tensor.chunks[corner] = sizes, places[key, corner]


def _places(table: str, storage_data: object) -> Iterator[tuple[tuple[str, Shape], _Place]]:
    for index, where in entries(storage_data).items():
        chunk, place = attributes(index), attributes(where)
        key, file = chunk.get("fqn"), place.get("relative_path")
        if not isinstance(key, str) or not isinstance(file, str):
            raise damaged(table, "a chunk has no name or no file")
        if place.get("transform_descriptors"):
            raise UnsupportedError(
                f"{table} lists compressed or encrypted chunks. Save without stream extensions."
            )
        corner = limits.naturals(table, "a corner", sequence(chunk.get("offset")) or ())
        start, length = limits.naturals(table, "a place", [*map(place.get, ("offset", "length"))])
        yield (key, corner), _Place(file, start, start + length)


def _dtype(properties: Any) -> object:
    state = getattr(properties, "state", None)
    return state[0] if isinstance(state, tuple) and state else entries(state).get("dtype")


def _path(key: str, nested: object) -> KeyPath:
    """The keys that were joined with dots to make this one."""
    if isinstance(nested, tuple) and 0 < len(nested) <= limits.MAX_DIMENSIONS:
        parts = [part for part in nested if isinstance(part, str)]
        if len(parts) == len(nested) and sum(map(len, parts)) <= limits.MAX_NAME_LENGTH:
            return tuple(parts)
        if parts:
            return parts[0], key  # Through a list, as the states of several optimizers are.
    return (key,)


def _assemble(name: str, listed: _Listed, files: dict[str, File]) -> Tensor | None:
    """None if a part of it is absent."""
    dtype = element_type(listed.table, name, listed.dtype)
    chunks = []
    for corner, (shape, place) in listed.chunks.items():
        if (file := files.get(place.file)) is None or place.stop > file.size:
            return None
        if math.prod(shape) * WIDTHS[dtype] > place.stop - place.start:
            raise damaged(listed.table, f"a chunk of {name} is larger than its place")
        opener = functools.partial(_open_chunk, file, place, name, shape, dtype)
        chunks.append(Chunk(corner, shape, file, functools.cache(opener)))
    if not tiles(listed.shape, chunks):
        return None
    return ChunkedTensor(name, listed.shape, dtype, chunks, listed.shape)


def _open_chunk(file: File, place: _Place, name: str, shape: Shape, dtype: str) -> Tensor:
    archive = open_zip(file, place.start, place.stop)
    tensor = build_tensor(archive, name, archive.root)
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise damaged(file.name, f"its chunk of {name} is not the one that .metadata lists")
    return tensor
