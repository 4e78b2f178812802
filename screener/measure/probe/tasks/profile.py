"""A profile of each layer, taken as the forward pass goes by.

States and attention are watched on a few passages that every budget includes, so that any two
checkpoints with one tokenizer can be compared. Experts are watched on every token.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from screener.measure.metrics import layers
from screener.measure.probe.runtime.model import LanguageModel, Place
from screener.measure.probe.runtime.packing import tree_attention
from screener.measure.probe.runtime.passages import Window
from screener.measure.readings import Readings
from screener.measure.recipe import digest_of
from screener.measure.tensors.names import layer_of

_ATTENTION = (functional.scaled_dot_product_attention, tree_attention)
_LONGEST = 128  # Tokens of each passage, whose attention is computed a second time.
_SKETCH_LENGTH = 8
_MASKED = -1e30
_FEWEST_ROUTED = 8  # An expert with fewer tokens has no usual output.
_JOINS: dict[str, Callable[..., torch.Tensor]] = {
    layers.DISPERSION: torch.mean,
    layers.ACTIVATION: torch.mean,
    layers.ATTENTION: torch.amax,
    layers.STATE_SKETCH: torch.sum,
}
"""How the passages' values make a layer's."""


class Profile(TorchFunctionMode):
    """Attention and experts differ by architecture, but all make the same few calls to torch."""

    def __init__(self, model: LanguageModel, windows: Sequence[Window]) -> None:
        super().__init__()
        self._model = model
        self._watched = {w.fed[:_LONGEST]: w.text_from + 1 for w in windows if len(w.fed) > 3}
        self._waiting = dict(self._watched)
        self._places: dict[tuple[int, ...], tuple[int, list[int]]] = {}
        """Where the watched passages lie in the batch that is running."""
        self._length = 0
        self._layer = 0
        self._seen: defaultdict[str, defaultdict[int, list[torch.Tensor]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._routed: list[torch.Tensor] | None = None
        """Inside a layer's experts, the summed norm of each one's weighted outputs so far."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        body = self._model.body
        with ExitStack() as stack:
            hold = stack.enter_context
            stack.callback(setattr, self._model, "on_batch", self._model.on_batch)
            self._model.on_batch = self._begin_batch
            for name, module in body.named_modules():
                if (layer := layer_of(f"{name}.")) is None:
                    continue
                if isinstance(module, GradientCheckpointingLayer):
                    hold(module.register_forward_pre_hook(partial(self._enter_layer, layer)))
                    hold(module.register_forward_hook(self._leave_layer))
                elif type(module).__name__.endswith("Experts") and hasattr(module, "num_experts"):
                    hold(module.register_forward_pre_hook(self._enter_experts))
                    hold(module.register_forward_hook(self._leave_experts))
            hold(self)
            yield

    def __torch_function__(
        self, call: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if call is torch.Tensor.index_add_ and self._routed is not None and len(args) == 4:
            self._routed.append(args[3].norm(dim=-1).sum())
        elif call in _ATTENTION and len(args) > 1:
            scale = args[3] if call is tree_attention else kwargs.get("scale")
            self._see_attention(partial(_logits, args[0], args[1], scale), args[0])
        elif call is functional.softmax and args:
            self._see_attention(lambda row, at: args[0][row][:, at][:, :, at], args[0])
        return call(*args, **kwargs)

    def _begin_batch(self, rows: Mapping[Window, Place]) -> None:
        self._places, self._length = {}, max(max(places) for _, places in rows.values()) + 1
        for window, (row, places) in rows.items():
            for ids in [each for each in self._waiting if window.fed[: len(each)] == each]:
                self._places[ids] = row, list(places[: len(ids)])
                del self._waiting[ids]

    def _enter_layer(self, layer: int, *_: object) -> None:
        self._layer = layer

    def _see_attention(
        self, logits: Callable[[int, list[int]], torch.Tensor], by: torch.Tensor
    ) -> None:
        if by.ndim == 4 and by.shape[2] == self._length:
            for place in self._places.values():
                visible = logits(*place).tril()
                self._note(layers.ATTENTION, visible.masked_fill(visible < _MASKED, 0).abs().max())

    def _leave_layer(self, _: object, __: object, output: Any) -> None:
        states = output[0] if isinstance(output, tuple | list) else output
        if states.ndim != 3 or states.shape[1] != self._length:
            return
        for ids, (row, places) in self._places.items():
            # The first token is an attention sink, and far larger than the rest.
            own = states[row, places[self._watched[ids] :]].float()
            units, count = functional.normalize(own), len(own)
            cosine = (units.sum(dim=0).square().sum() - count) / (count * (count - 1))
            self._note(layers.DISPERSION, (1 - cosine).clamp(min=0))
            self._note(layers.ACTIVATION, own.square().mean(dim=1).sqrt().median())
            self._note(layers.STATE_SKETCH, _sketch(units, seed=sum(ids)))

    def _enter_experts(self, *_: object) -> None:
        self._routed = []

    def _leave_experts(self, experts: Any, given: tuple[Any, ...], _: object) -> None:
        outputs, self._routed = self._routed or [], None
        if len(given) != 3 or given[1].is_floating_point() or given[1].shape != given[2].shape:
            return
        _, chosen, weights = given
        count = partial(torch.bincount, chosen.flatten(), minlength=experts.num_experts)
        loads = count().float()
        sizes, used = torch.zeros_like(loads), loads.nonzero()[:, 0]
        if len(outputs) == len(used):  # The experts that were chosen run in order.
            sizes[used] = torch.stack(outputs)
        tokens = torch.full_like(loads, len(chosen))
        self._note("experts", torch.stack([loads, tokens, sizes, count(weights.flatten()).float()]))

    def _note(self, name: str, value: torch.Tensor) -> None:
        self._seen[name][self._layer].append(value)

    def record(self, readings: Readings) -> None:
        def by_layer(name: str, join: Callable[..., torch.Tensor]) -> dict[int, torch.Tensor]:
            return {n: join(torch.stack(each), 0).cpu() for n, each in self._seen[name].items()}

        for name, join in _JOINS.items():
            _record_by_layer(name, by_layer(name, join), readings)
        _record_experts(by_layer("experts", torch.sum), readings)
        if layers.DISPERSION in readings.vectors:
            tokens_read, digest = sum(map(len, self._watched)), digest_of(sorted(self._watched))
            readings.record("layer_tokens", tokens_read, reference=digest)
        if logits := readings.vectors.get(layers.ATTENTION):
            top = max(logits, key=logits.__getitem__)
            readings.record("largest_attention_logit", logits[top], evidence=f"layer {top}")


def _record_experts(sums: dict[int, torch.Tensor], readings: Readings) -> None:
    found: defaultdict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    varieties = []
    for layer, (loads, tokens, sizes, weights) in sums.items():
        outputs = (sizes / weights).masked_fill((loads < _FEWEST_ROUTED) | (sizes == 0), torch.nan)
        in_use = torch.special.entr(loads / loads.sum()).sum().exp()  # The load's perplexity.
        found[layers.EXPERT_LOADS][layer] = loads / tokens
        found[layers.EXPERT_OUTPUTS][layer] = outputs
        found[layers.IN_USE][layer] = in_use
        found[layers.OUTPUT][layer] = outputs.nan_to_num().max() / outputs.nanmedian()
        if 2 * (taken := float(loads.sum() / tokens[0])) <= len(loads):
            words = f"layer {layer} uses {in_use:.1f} of its {len(loads)} experts"
            varieties.append((float(in_use) / taken, f"{words}, and each token takes {taken:.0f}"))
    for name, values in found.items():
        _record_by_layer(name, values, readings)
    if varieties:
        readings.record("expert_variety", min(varieties)[0], evidence=min(varieties)[1])


def _logits(
    query: torch.Tensor, key: torch.Tensor, scale: float | None, row: int, places: list[int]
) -> torch.Tensor:
    queries, keys = query[row][:, places], key[row][:, places]
    keys = keys.repeat_interleave(len(queries) // len(keys), dim=0)
    product: torch.Tensor = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
    return product


def _sketch(units: torch.Tensor, seed: int) -> torch.Tensor:
    """A few random projections, whose distances estimate those between two models' states."""
    draw = partial(torch.randn, _SKETCH_LENGTH, generator=torch.Generator().manual_seed(seed))
    across, down = (draw(size).to(units.device) for size in units.shape)
    return ((across @ units) * down).sum(dim=1)


def _record_by_layer(name: str, values: dict[int, torch.Tensor], readings: Readings) -> None:
    labelled = {
        f"{layer}.{number}" if value.ndim else str(layer): each
        for layer, value in sorted(values.items())
        for number, each in enumerate(value.flatten().tolist())
    }
    if labelled:
        readings.record_vector(name, labelled)
