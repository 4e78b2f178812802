"""Expands quantized layers to float32, so that the probe needs no quantizer and no kernel.

The config says which library wrote them. Each layer's own tensors say how, since one model may
mix several schemes.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

import numpy as np

from screener.checkpoints.config import Config, model_type, sections
from screener.checkpoints.formats.codes import (
    FP4_PAIRS,
    Array,
    Quantized,
    as_floats,
    byte_table,
    look_up,
    nibble_table,
    scale,
)
from screener.checkpoints.formats.rearranged import Transposed
from screener.checkpoints.formats.stored import WIDTHS
from screener.checkpoints.formats.views import DecodedView, View
from screener.checkpoints.tensor import Tensor
from screener.core.errors import UnsupportedError
from screener.sources.files import Span

Parts = dict[str, Tensor]
"""One module's tensors, by the end of their names. A decoder takes out those that it uses."""

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_CODES = re.compile(r"q?(weight)(?:_packed)?|(\w+_proj)(?:_blocks)?")
_SCALES = ("{}_scale_inv", "{}_scale", "{}_scales", "{}_weight_scale", "scale")
# The probe keeps activations and the KV cache in float32, so it has no use for their scales.
_OF_ACTIVATIONS = re.compile(
    r"(\w*(input|output|activation)(_global)?|k|v|kv|q|prob)_(scale|zero_point)|[kv]_bias"
)
_MAX_STATE_BYTES = 10_000
# These store their layers transposed, which quantizers undo.
_TRANSPOSED = ("gpt2", "openai-gpt")


def quantization(config: Config) -> Config:
    """The config's quantization settings. MLX's are left out, since its reader gives floats."""
    if isinstance(config.get("quantization"), dict):
        return {}
    for section in sections(config):
        if stated := section.get("quantization_config") or section.get("compression_config"):
            stated = stated if isinstance(stated, dict) else {}
            return {"quant_method": "modelopt" if "quant_algo" in stated else "quantized"} | stated
    return {}


def can_expand(config: Config) -> bool:
    """True only for the variants that are tested against their own library."""
    stated = quantization(config)
    if model_type(config) in _TRANSPOSED:
        return False
    try:
        match stated.get("quant_method"):
            case "bitsandbytes" | "fp8" | "mxfp4":
                return True
            case "gptq":
                packing = stated.get("checkpoint_format") or stated.get("format") or "gptq"
                return stated["bits"] in (4, 8) and packing == "gptq" and not stated.get("dynamic")
            case "awq":
                return stated["bits"] == 4 and str(stated.get("version", "gemm")).lower() == "gemm"
            case "modelopt":
                layers = (stated.get("quantized_layers") or {"": stated}).values()
                return all(layer["quant_algo"] in _MODELOPT for layer in layers)
            case "compressed-tensors":
                known = {w["num_bits"] in (4, 8) and w["symmetric"] for w in _schemes(stated)}
                return known == {True} and not stated.get("transform_config")
    except (LookupError, TypeError, AttributeError):
        pass
    return False


def _schemes(stated: Config) -> Iterator[Config]:
    return (group["weights"] for group in (stated.get("config_groups") or {}).values())


def expand(tensors: Mapping[str, Tensor], stated: Config) -> dict[str, Tensor]:
    """Each quantized layer as a plain weight. Raises UnsupportedError if one does not fit."""
    modules: defaultdict[str, Parts] = defaultdict(dict)
    for name, tensor in tensors.items():
        split = name.rfind(".weight.") if ".weight." in name else name.rfind(".")
        if not _OF_ACTIVATIONS.fullmatch(part := name[split + 1 :]):
            modules[name[: split + 1]][part] = tensor
    expanded, decoder = dict[str, Tensor](), _DECODERS.get(stated["quant_method"], _scaled)
    for prefix, parts in modules.items():
        for found in [*filter(None, map(_CODES.fullmatch, parts))]:
            if not (codes := parts[found[0]]).is_float:
                del parts[found[0]]
                stem = found[1] or found[2]
                try:
                    parts[stem] = View(prefix + stem, decoder(codes, stem, parts, stated))
                except (LookupError, ValueError, TypeError, ArithmeticError) as error:
                    raise _unknown_packing(codes) from error
        for part, tensor in parts.items():
            is_codes = not tensor.is_float and len(tensor.shape) > 1 and "8" in tensor.dtype
            # Scaled activations, as under AWQ or SmoothQuant, have no place in the float model.
            if is_codes or part in ("scales", "pre_quant_scale", "weight_g_idx"):
                raise _unknown_packing(tensor)
            expanded[prefix + part] = tensor
    return expanded


def _scaled(codes: Tensor, stem: str, parts: Parts, stated: Config) -> Tensor:
    """Symmetric codes, with a scale for the matrix, for each row, or for each block of values."""
    (name,) = parts.keys() & {pattern.format(stem) for pattern in _SCALES}
    scales, overall = parts.pop(name), _overall_scale(name, parts)
    parts.pop("weight_zero_point", None)
    *count, rows, stored = codes.shape
    if len(codes.shape) == 4:  # gpt-oss gives the bytes of each block an axis.
        count, rows, stored = count[:1], count[1], rows * stored
    width, scheme, table = _code_values(codes, stored, parts, stated)
    shape = (*count, rows, width)
    by_row, group = _scales_by_row(scales, shape, stated)
    if scheme == "fp4":
        scheme = "nvfp4" if scales.dtype == "float8_e4m3fn" else "mxfp4"

    def decode(packed: Array, factors: Array) -> Array:
        return scale(look_up(table, packed)[:, :width], as_floats(factors) * overall(), group)

    blocks = [(codes, stored), (by_row, -(-width // group))]
    weight = Quantized(codes.name, shape, scheme, width, blocks, decode)
    # gpt-oss's float experts are stored the other way round.
    return Transposed(weight) if len(codes.shape) == 4 else weight


def _code_values(
    codes: Tensor, stored: int, parts: Parts, stated: Config
) -> tuple[int, str, Array]:
    """The number of values in a row, their type, and what each byte stands for."""
    if codes.dtype == "int32":
        width = int(_whole(parts.pop("weight_shape"))[-1])
        (bits,) = {
            w["num_bits"] for w in _schemes(stated) if -(-width * w["num_bits"] // 32) == stored
        }
        values = np.arange(1 << bits, dtype=np.float32) - (1 << bits - 1)
        return width, f"int{bits}", nibble_table(values) if bits == 4 else values
    is_integer = codes.dtype == "int8" and stated["quant_method"] == "compressed-tensors"
    if is_integer or codes.dtype.startswith("float8"):
        return stored, "int8" if is_integer else f"fp8_{codes.dtype[7:11]}", byte_table(codes.dtype)
    if WIDTHS.get(codes.dtype) != 1:
        raise ValueError("the codes are of an unknown type")
    return 2 * stored, "fp4", FP4_PAIRS


def _overall_scale(name: str, parts: Parts) -> Callable[[], float]:
    """NVFP4 scales its scales. ModelOpt stores that factor, and compressed-tensors its inverse."""
    factor, inverse = parts.pop(f"{name}_2", None), parts.pop("weight_global_scale", None)
    if (stored := factor or inverse) is None:
        return lambda: 1.0
    if stored.size != 1:
        raise ValueError("the overall scale is not one number")
    return cache(lambda: float(as_floats(_whole(stored)).ravel()[0] ** (1 if factor else -1)))


def _scales_by_row(scales: Tensor, shape: tuple[int, ...], stated: Config) -> tuple[Tensor, int]:
    """The scales with a row for each of the weight's, and how many values share each."""
    *count, rows, width = shape
    each = scales.size // math.prod(count)
    down, across = (each, 1) if each == 1 or len(scales.shape) == 1 else scales.shape[-2:]
    blocks = [
        stated.get("weight_block_size"),
        *(w.get("block_structure") for w in _schemes(stated)),
    ]
    # A stated block need not divide the matrix, and any other must.
    even = (rows // down, width // across) if not (rows % down or width % across) else None
    fitting = [
        (high, wide)
        for high, wide in filter(None, [*blocks, even])
        if (-(-rows // high), -(-width // wide)) == (down, across)
    ]
    high, wide = fitting[0]
    if scales.size != math.prod(count) * down * across:
        raise ValueError("the scales do not tile the codes")
    return scales if high == 1 else _Banded(scales, shape[:-1], high, across), wide


class _Banded(DecodedView):
    """Repeats each row of scales for the band of rows that it covers."""

    def __init__(self, scales: Tensor, rows: tuple[int, ...], high: int, across: int) -> None:
        super().__init__(scales.name, scales)
        self.shape, self.block_size, self._high = (*rows, across), across, high
        self._scales = cache(lambda: _whole(scales).reshape(-1, across))

    def decode(self, blocks: Sequence[Span]) -> Iterator[Array]:
        rows = self.shape[-2]
        for span in blocks:
            matrices, within = np.divmod(np.arange(*span), rows)
            yield self._scales()[matrices * -(-rows // self._high) + within // self._high].ravel()


def _bitsandbytes(codes: Tensor, _: str, parts: Parts, __: Config) -> Tensor:
    if "SCB" not in parts:
        return _bitsandbytes_4_bits(codes, parts)
    scales, layout, width = parts.pop("SCB"), parts.pop("weight_format", None), codes.shape[1]
    if layout and _whole(layout).any():
        raise ValueError("the codes are tiled for a GPU")
    blocks = [(codes, width), (scales, 1)]
    return Quantized(codes.name, codes.shape, "int8", width, blocks, lambda c, s: c * (s / 127))


def _bitsandbytes_4_bits(codes: Tensor, parts: Parts) -> Tensor:
    """Two codes to a byte, the high half first. Each block of codes has a scale."""
    (key,) = (part for part in parts if part.startswith("weight.quant_state."))
    stored = parts.pop(key)
    state = json.loads(stored.read(0, min(stored.size, _MAX_STATE_BYTES)).tobytes())
    own = {p.removeprefix("weight."): parts.pop(p) for p in list(parts) if p.startswith("weight.")}
    shape, block, scales = tuple(state["shape"]), state["blocksize"], own["absmax"]
    table = cache(lambda: nibble_table(_whole(own["quant_map"]), high_first=True))
    if "nested_absmax" in own:  # The scales are themselves quantized.
        inner, values = state["nested_blocksize"], cache(partial(_whole, own["nested_quant_map"]))

        def decode_scales(stored: Array, outer: Array) -> Array:
            return np.asarray(look_up(values(), stored) * outer + state["nested_offset"])

        nested = [(scales, inner), (own["nested_absmax"], 1)]
        scales = Quantized(scales.name, scales.shape, "float32", inner, nested, decode_scales)

    def decode(packed: Array, factors: Array) -> Array:
        if codes.dtype == "bfloat16":  # It was read as the upper half of a float32.
            packed = (packed.view(np.uint32) >> 16).astype(np.uint16)
        return scale(look_up(table(), packed), factors, block)

    blocks = [(codes, block // 2 // WIDTHS[codes.dtype]), (scales, 1)]
    return Quantized(codes.name, shape, f"{state['quant_type']:.3}", block, blocks, decode)


def _gptq(codes: Tensor, _: str, parts: Parts, stated: Config) -> Tensor:
    """Stored [inputs, outputs] and packed along the inputs, with each zero point less one."""
    zeros, scales, order = parts.pop("qzeros"), parts.pop("scales"), parts.pop("g_idx", None)
    bits, (words, rows), groups = stated["bits"], codes.shape, scales.shape[0]
    together, width = 32 // bits, words * 32 // bits
    if scales.shape[1] != rows or (order.size != width if order else width % groups):
        raise ValueError("the codes are packed along the outputs")
    if "bias" in parts and not _whole(parts["bias"]).any():
        del parts["bias"]  # AutoGPTQ gives one to layers that have none.
    table = nibble_table(np.arange(16)) if bits == 4 else byte_table("uint8")

    @cache
    def shuffled() -> Array | None:
        """Each input's group, if they were quantized in order of their activations."""
        plain = np.arange(width) // (width // groups)
        found = _whole(order).astype(np.intp) if order else plain
        return None if np.array_equal(found, plain) else found

    def decode(packed: Array, points: Array, factors: Array) -> Array:
        values = look_up(table, packed).reshape(-1, width)
        factors = as_floats(factors).reshape(-1, groups)
        offsets = -(_rows_in(points, bits, range(together)) + 1) * factors
        if (own := shuffled()) is None:
            return scale(values, factors, width // groups, offsets)
        values *= factors.take(own, axis=1, mode="clip")
        return np.asarray(np.add(values, offsets.take(own, axis=1, mode="clip"), out=values))

    sizes = (together * words, groups, together * groups)
    blocks = list(zip(map(Transposed, (codes, zeros, scales)), sizes, strict=True))
    return Quantized(codes.name, (rows, width), f"gptq{bits}", together * width, blocks, decode)


def _awq(codes: Tensor, _: str, parts: Parts, __: Config) -> Tensor:
    """Stored [inputs, outputs] and packed along the outputs, in an order that suits its kernel."""
    zeros, scales = parts.pop("qzeros"), parts.pop("scales")
    (width, words), groups = codes.shape, scales.shape[0]
    if width % groups:
        raise ValueError("the groups do not fill the rows")

    def decode(packed: Array, points: Array, factors: Array) -> Array:
        factors = as_floats(factors).reshape(-1, groups)
        offsets = -_rows_in(points, 4, _AWQ_ORDER) * factors
        return scale(_rows_in(packed, 4, _AWQ_ORDER), factors, width // groups, offsets)

    sizes = (width, groups, 8 * groups)
    blocks = list(zip(map(Transposed, (codes, zeros, scales)), sizes, strict=True))
    return Quantized(codes.name, (words * 8, width), "awq4", 8 * width, blocks, decode)


def _rows_in(words: Array, bits: int, order: Sequence[int]) -> Array:
    """Each row of words holds the codes of several rows, at the places that ``order`` gives."""
    codes: Array = words[:, None] >> np.array(order, words.dtype)[:, None] * bits
    codes &= (1 << bits) - 1
    return codes.reshape(-1, words.shape[1]).astype(np.float32)


_DECODERS: Mapping[str, Callable[[Tensor, str, Parts, Config], Tensor]] = {
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
}


def _whole(tensor: Tensor) -> Array:
    return tensor.read(0, tensor.size).reshape(tensor.shape)


def _unknown_packing(tensor: Tensor) -> UnsupportedError:
    return UnsupportedError(
        f"{tensor.name} is quantized in a way that cannot be expanded here; probe the float model"
    )
