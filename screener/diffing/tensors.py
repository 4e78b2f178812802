"""Pairs two checkpoints' tensors, whatever each calls them, and measures how far each moved."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.conversion import convert
from screener.checkpoints.dequantization import quantization
from screener.checkpoints.formats.views import MIXTRAL_NAMES, Window
from screener.checkpoints.matrices import stored_names, unwrapped
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.core.text import name_some
from screener.diffing.changes import UNUSED_BY_TEXT, TensorChange
from screener.diffing.rounding import CAST, allowance
from screener.diffing.tune import Projection
from screener.measure.geometry.rows import row_norms
from screener.sources.files import Span

Tensors = dict[str, Tensor]

_CHUNK = 1 << 18  # Elements. Two chunks and their difference stay in the processor's cache.
_REMOTE_CHUNK = 1 << 23
_MOST_THREADS = 8
_WINDOW, _WINDOWS = 1 << 15, 8  # The base is read only here. No window straddles two chunks.
# AWQ and SmoothQuant move scales between a matrix and what feeds it, which keeps every sign.
_RESCALING, _KEPT = {"awq", "compressed-tensors"}, 0.9
_LIKENESS_ROWS, _LIKENESS_COLUMNS = 64, 1024
# Rounding public models to 4 or 8 bits gave 0.0002 at most, and a LoRA of rank 64 at least 0.03.
_PATTERNED = 0.005
# Some releases save these and others do not. A model makes them anew when it is loaded.
_BUFFER = re.compile(r"(masked_bias|mask|\.(attn|attention)\.bias|inv_freq|position_ids)$")
_SYNONYMS = {mixtral: usual for usual, mixtral in MIXTRAL_NAMES.items()}
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


class TensorComparison(NamedTuple):
    changes: list[TensorChange]
    unchecked: dict[str, str]
    """Which tensors could not be compared → why."""
    projections: dict[str, Projection]
    """For the tensors that the base has too, and that B has not rearranged."""
    notes: list[str]


class _Difference(NamedTuple):
    relative: float
    likeness: float
    same_signs: float
    """Among the first values, the share of A's energy whose sign B keeps."""
    projection: Projection | None


def compare_tensors(
    a: Checkpoint, b: Checkpoint, threads: int, base: Checkpoint | None = None
) -> TensorComparison:
    """Each tensor's change, under A's name for it. ``base`` is the model that A was tuned from."""
    ours, theirs, origins = _tensors_of(a), _tensors_of(b), _tensors_of(base) if base else {}
    if any(map(_ONE_EXPERT.search, [*ours, *theirs, *origins])):
        ours, theirs, origins = map(_unfused, (ours, theirs, origins))
    starts = (
        {name: pair[1] for name, pair in _take_pairs(a, dict(ours), base, origins).items()}
        if base
        else {}
    )
    pairs = _take_pairs(a, ours, b, theirs)
    with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
        outcomes = pool.map(lambda name: _difference(*pairs[name], starts.get(name)), pairs)
        found = dict(zip(pairs, outcomes, strict=True))
    result = TensorComparison([], {}, {}, [])
    if b.weights.layout == "gguf" and (towers := [*filter(UNUSED_BY_TEXT.search, ours)]):
        result.notes.append(f"A GGUF holds the text model alone, without {name_some(towers, 1)}.")
        ours = {name: each for name, each in ours.items() if not UNUSED_BY_TEXT.search(name)}
    found |= dict.fromkeys(ours, "only in A") | dict.fromkeys(theirs, "only in B")

    methods = {quantization(each.config).get("quant_method") for each in (a, b)} - {None}
    failed, rescaled = defaultdict(list), []
    for name, outcome in found.items():
        if isinstance(outcome, str):
            result.changes.append(TensorChange(name, None))
            failed[outcome].append(name)
            continue
        dtype = max((each.dtype for each in pairs[name]), key=allowance)
        allowed = math.hypot(*(allowance(each.dtype) for each in pairs[name]))
        # GPTQ and its like fit their rounding to the inputs, so it is correlated across rows too.
        patterned = outcome.likeness > _PATTERNED and not methods
        if outcome.projection and outcome.projection.unexplained <= allowed + CAST:
            result.projections[name] = outcome.projection
        change = TensorChange(name, outcome.relative, patterned, dtype if allowed else "", allowed)
        if (
            methods & _RESCALING
            and outcome.relative > allowed + CAST
            and outcome.same_signs > _KEPT
        ):
            change = replace(change, allowance=math.inf)
            rescaled.append(name)
        result.changes.append(change)
    if rescaled:
        result.notes.append(
            f"The quantizer rescaled {name_some(rescaled, 2)}, so only the outputs vouch for those."
        )
    result.changes.sort(
        key=lambda each: (each.relative_change is None, -(each.relative_change or 0))
    )
    result.unchecked.update({name_some(names, 3): why for why, names in failed.items()})
    return result


def _take_pairs(
    a: Checkpoint, ours: Tensors, b: Checkpoint, theirs: Tensors
) -> dict[str, tuple[Tensor, Tensor]]:
    """Leaves behind the tensors that have no partner."""
    pairs = _embedding_pairs(a, ours, b, theirs)
    partners = _partners(list(ours), list(theirs))
    return pairs | {name: (ours.pop(name), theirs.pop(other)) for name, other in partners.items()}


def _tensors_of(checkpoint: Checkpoint) -> Tensors:
    tensors = checkpoint.weights.tensors
    with suppress(UnsupportedError):  # Two files of one such kind still pair by their own names.
        tensors = convert(checkpoint).tensors
    return {unwrapped(name): t for name, t in tensors.items() if not _BUFFER.search(name)}


def _embedding_pairs(
    a: Checkpoint, ours: Tensors, b: Checkpoint, theirs: Tensors
) -> dict[str, tuple[Tensor, Tensor]]:
    """Remove the embeddings and pair them by role, since a tied matrix has one name or two."""
    named = stored_names(ours, a.config), stored_names(theirs, b.config)
    matrices = []
    for checkpoint, tensors, names in zip((a, b), (ours, theirs), named, strict=True):
        found = [tensors.pop(name) if name else None for name in names]
        if (
            checkpoint.embeddings.input
            and checkpoint.embeddings.input is checkpoint.embeddings.output
        ):
            found = [found[0] or found[1]] * 2
        matrices.append(found)
    pairs: dict[str, tuple[Tensor, Tensor]] = {}
    for own_name, other_name, own, other in zip(*named, *matrices, strict=True):
        name = own_name or other_name
        if name and own and other:
            pairs[name] = own, other
        elif name and (lone := own or other):
            (ours if own else theirs)[name] = lone
    return pairs


def _partners(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """Pair names by their longest unique suffix, since wrappers and releases change prefixes."""
    partners: dict[str, str] = {}
    for length in range(max((name.count(".") + 1 for name in ours), default=0), 0, -1):
        own = _by_ending([name for name in ours if name not in partners], length)
        taken = set(partners.values())
        other = _by_ending([name for name in theirs if name not in taken], length)
        partners |= {name: other[ending] for ending, name in own.items() if ending in other}
    return {name: partners[name] for name in ours if name in partners}


def _by_ending(names: Sequence[str], length: int) -> Mapping[tuple[str, ...], str]:
    """Index names by a suffix of this length, if it is unique and includes the layer's number."""
    found = defaultdict(list)
    for name in names:
        parts = [_SYNONYMS.get(part, part) for part in name.split(".")]
        if length >= min(2, len(parts)) and not any(map(str.isdigit, parts[:-length])):
            found[tuple(parts[-length:])].append(name)
    return {ending: some[0] for ending, some in found.items() if len(some) == 1}


def _unfused(tensors: Tensors) -> Tensors:
    """transformers 5 stacks a layer's experts, with each one's gate above its up projection."""
    apart: Tensors = {}
    for name, tensor in tensors.items():
        if (fused := _FUSED.fullmatch(name)) is None or len(tensor.shape) != 3:
            apart[name] = tensor
            continue
        kinds, (experts, rows, width) = fused[2].split("_"), tensor.shape
        shape = rows // len(kinds), width
        for number in range(experts * len(kinds)):
            expert, kind = divmod(number, len(kinds))
            part = Window(name, tensor, shape, number * math.prod(shape))
            apart[f"{fused[1]}.{expert}.{kinds[kind]}_proj.weight"] = part
    return apart


def _difference(a: Tensor, b: Tensor, base: Tensor | None) -> _Difference | str:
    """Or the reason that it cannot be computed. Rows that only one of them has are left out."""
    if not _fits(a, b):
        return "the shapes differ"
    size, step = min(a.size, b.size), _REMOTE_CHUNK if a.remote or b.remote else _CHUNK
    spans = _windows(min(size, base.size)) if base and base.is_float and _fits(a, base) else []
    moved = norm = likeness = same_signs = 0.0
    samples: list[tuple[NDArray[Any], NDArray[Any]]] = []
    for start in range(0, size, step):
        before, after = (each.read(start, min(start + step, size)) for each in (a, b))
        if not (a.is_float and b.is_float):
            if a.dtype != b.dtype or before.tobytes() != after.tobytes():
                return "codes that cannot be expanded differ"
            continue
        within = (slice(i - start, j - start) for i, j in spans if start <= i < start + step)
        samples += [(before[each].copy(), after[each].copy()) for each in within]
        with np.errstate(all="ignore"):
            before = before.astype(np.float32, copy=False)
            change = (after - before).astype(np.float32, copy=False)
            if not start:
                likeness = _likeness(change, a.shape[-1]) if len(a.shape) > 1 else 0
                same_signs = float(np.square(before) @ (before * after > 0) / (before @ before))
            moved = math.hypot(moved, row_norms(change[None])[0])
            norm = math.hypot(norm, row_norms(before[None])[0])
    if not math.isfinite(moved):
        return "the values are not finite"
    projection = None
    if base and samples:
        parts = (base.read_spans(spans), *zip(*samples, strict=True))
        with np.errstate(all="ignore"):
            projection = Projection.of(*map(np.concatenate, parts))
    return _Difference(moved / norm if norm else float(moved > 0), likeness, same_signs, projection)


def _fits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape or (len(a.shape) == 2 and a.shape[1:] == b.shape[1:])


def _windows(size: int) -> list[Span]:
    """A few spans from the first values to the last, where added tokens' rows lie."""
    count = -(-size // _WINDOW)
    chosen = {*range(0, count, -(-count // _WINDOWS) or 1), count - 2, count - 1} - {-1, -2}
    return [(n * _WINDOW, min((n + 1) * _WINDOW, size)) for n in sorted(chosen)]


def _likeness(change: NDArray[np.float32], width: int) -> float:
    """The mean squared cosine between the first rows' signs, less what chance gives."""
    rows = min(len(change) // width, _LIKENESS_ROWS)
    signs = np.sign(change[: rows * width].reshape(rows, width)[:, :_LIKENESS_COLUMNS])
    chance, pairs = np.abs(signs) @ np.abs(signs).T, np.triu_indices(rows, 1)
    most = np.outer(chance.diagonal(), chance.diagonal())[pairs].sum()
    return float(((signs @ signs.T) ** 2 - chance)[pairs].sum() / most) if most else 0.0
