"""Reads every tensor once, at depth ``weights``, for non-finite values, norms and hashes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, repeat
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.tensor import Tensor
from screener.measure.faults.counts import record_nonfinite
from screener.measure.faults.tokens import check_common_words
from screener.measure.fetching import read_ahead
from screener.measure.geometry.rows import row_norms
from screener.measure.measurement import Signature
from screener.measure.readings import Readings
from screener.measure.tensors import sketches
from screener.measure.tensors.anomalies import TensorScan, record_anomalies
from screener.measure.tensors.names import plain_name, pooled_name
from screener.measure.tensors.shards import record_slice_correlation
from screener.measure.tensors.sketches import profile

# A chunk stays in the CPU's cache while it is processed. A remote request fetches several chunks.
_CHUNK = sketches.LENGTH * 1024
_REQUEST = _CHUNK * 8
_MAX_THREADS = 8
# Each pending result holds 4 kB, and a large mixture of experts has over 100,000 tensors.
_MAX_PENDING = 4096
_MAX_EXPERTS, _VALUES_HASHED = 1024, 1024
# Older checkpoints store attention masks, in which −inf is the intended value.
_MASK_SUFFIXES = ("masked_bias", "mask")

_Sketch = NDArray[np.float64]


def scan_weights(checkpoint: Checkpoint, readings: Readings, threads: int) -> Signature:
    tensors = {tensor.name: tensor for tensor in checkpoint.weights.tensors.values()}
    scanned, body, body_sketch = {}, [], np.zeros(sketches.LENGTH)
    short: dict[str, _Sketch] = {}
    inputs = checkpoint.embeddings.input.name if checkpoint.embeddings.input else ""
    for scan, sketch in _scan_each(list(tensors.values()), inputs, threads):
        scanned[scan.tensor.name] = scan
        with np.errstate(invalid="ignore"):
            if scan.tensor.is_float:
                label = pooled_name(scan.tensor.name)
                short[label] = short.get(label, 0) + sketches.SHORTEN @ sketch
            if _is_body(scan.tensor, checkpoint):
                body.append(scan)
                body_sketch += sketch
    if not scanned:
        readings.skip(["nonfinite_tensors", "body_norm"], "there are no tensors")
        return Signature()

    nonfinite = {n: s.nonfinite for n, s in scanned.items() if not n.endswith(_MASK_SUFFIXES)}
    record_nonfinite(readings, nonfinite)
    readings.record("nonfinite_tensors", sum(map(bool, nonfinite.values())))

    norms = {name: s.profile.norm for name, s in scanned.items() if s.tensor.is_float}
    readings.record_vector("tensor_norm", norms)
    sketches.record_short(short, readings)
    record_anomalies(scanned, checkpoint.config, readings)
    record_slice_correlation(tensors, readings)
    sketches.sketch_output_rows(checkpoint, readings)
    squares = scanned[inputs].row_squares if inputs in scanned else None
    # A sample would miss most short runs of empty rows, so every row is checked here.
    if checkpoint.vocabulary and squares is not None:
        ids = np.arange(len(squares))
        check_common_words(checkpoint.vocabulary, ids, np.sqrt(squares), readings)

    digests: dict[str, dict[str, int]] = defaultdict(dict)
    for name, scan in scanned.items():
        digests[scan.tensor.file][name] = scan.digest
    everything = sorted((plain_name(name), scan.digest) for name, scan in scanned.items())
    return Signature(
        tensors_digest=xxhash.xxh3_128_hexdigest(repr(everything).encode()),
        tensor_digests=dict(digests),
        sketches=_record_body(body, body_sketch, readings) | sketches.sketch_input_rows(checkpoint),
    )


def _scan_each(
    tensors: list[Tensor], inputs: str, threads: int
) -> Iterator[tuple[TensorScan, _Sketch]]:
    if any(tensor.remote for tensor in tensors):  # One thread scans faster than a link delivers.
        with closing(read_ahead(tensors, _REQUEST)) as pieces:
            for tensor in tensors:
                yield _scan(tensor, _rechunk(islice(pieces, -(-tensor.size // _REQUEST))), inputs)
        return
    with ThreadPoolExecutor(min(threads, _MAX_THREADS), thread_name_prefix="scan") as pool:
        for start in range(0, len(tensors), _MAX_PENDING):
            batch = tensors[start : start + _MAX_PENDING]
            yield from pool.map(_scan, batch, (t.chunks(_CHUNK) for t in batch), repeat(inputs))


def _record_body(
    body: list[TensorScan], sketch: _Sketch, readings: Readings
) -> dict[str, tuple[float, ...]]:
    if not body or not all(scan.tensor.is_float for scan in body):
        readings.skip(["body_norm"], "the other matrices are absent or quantized")
        return {}
    readings.record("body_norm", math.sqrt(sum(scan.profile.norm**2 for scan in body)))
    layout = sorted((plain_name(scan.tensor.name), scan.tensor.shape) for scan in body)
    return sketches.signature_item("body", layout, sketch)


def _is_body(tensor: Tensor, checkpoint: Checkpoint) -> bool:
    """Whether this is a matrix or a stack of experts, and not an embedding or position ids."""
    embeddings = (checkpoint.embeddings.input, checkpoint.embeddings.output)
    in_a_layer = any(part.isdigit() for part in tensor.name.split("."))
    is_embedding = any(
        matrix.name == tensor.name or (matrix.shape == tensor.shape and not in_a_layer)
        for matrix in filter(None, embeddings)
    )
    return len(tensor.shape) in (2, 3) and tensor.shape[0] > 1 and not is_embedding


def _scan(
    tensor: Tensor, chunks: Iterable[NDArray[Any]], inputs: str
) -> tuple[TensorScan, _Sketch]:
    """``inputs`` names the input matrix, whose rows are also summed one by one."""
    digest = xxhash.xxh3_64()
    sketch = sketches.Sketch(plain_name(tensor.name))
    nonfinite, negatives, ones = 0, 0, len(tensor.shape) == 1
    by_row = tensor.name == inputs and tensor.is_float and tensor.size
    squares = np.zeros(tensor.shape[0]) if by_row else None
    segments: list[NDArray[Any]] = [np.empty(0)]
    for number, stored in enumerate(chunks):
        digest.update(np.ascontiguousarray(stored).view(np.uint8).data)
        if tensor.is_float:
            with np.errstate(over="ignore", invalid="ignore"):
                values = stored.astype(np.float32, copy=False)
                segments.append(row_norms(sketch.add(values)))
                if squares is not None:
                    _add_squares(squares, values, number * _CHUNK, tensor.shape[1])
            if len(tensor.shape) == 1:
                negatives += int(np.count_nonzero(values < 0))
                ones = ones and bool((values == 1).all())
            if not np.isfinite(segments[-1]).all():
                nonfinite += int(np.count_nonzero(~np.isfinite(values)))
        elif tensor.dtype.startswith("float8"):  # These are codes, but no scale can repair a NaN.
            nonfinite += int(np.count_nonzero(~np.isfinite(stored)))
    found = profile(np.concatenate(segments), tensor.size)
    scan = TensorScan(
        tensor,
        digest.intdigest(),
        nonfinite,
        found,
        negatives,
        ones,
        _expert_hashes(tensor),
        squares,
    )
    return scan, sketch.values


def _add_squares(
    squares: NDArray[np.float64], values: NDArray[np.float32], start: int, width: int
) -> None:
    first, lead = divmod(start, width)
    head, rest = np.split(values, [width - lead])
    rows, tail = np.split(rest, [len(rest) // width * width])
    whole = row_norms(rows.reshape(-1, width)) ** 2
    sums = np.concatenate(([head @ head], whole, [tail @ tail] if len(tail) else []))
    squares[first : first + len(sums)] += sums


def _expert_hashes(tensor: Tensor) -> tuple[int, ...]:
    if not (len(tensor.shape) == 3 and "exp" in tensor.name and tensor.is_float and tensor.size):
        return ()
    step = tensor.size // tensor.shape[0]
    starts = range(0, tensor.size, step)[:_MAX_EXPERTS]
    parts = tensor.read_spans([(start, start + min(step, _VALUES_HASHED)) for start in starts])
    return tuple(xxhash.xxh3_64_intdigest(part.tobytes()) for part in parts)


def _rechunk(pieces: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    for values in pieces:
        for offset in range(0, len(values), _CHUNK):
            yield values[offset : offset + _CHUNK]
