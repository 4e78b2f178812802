"""A causal model in two halves: tokens to final states, and states to logits."""

import copy
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_layers import GradientCheckpointingLayer

from screener.core.errors import UnsupportedError
from screener.measure.chat.template import ChatTemplate
from screener.measure.probe.runtime.packing import Tree, attending_along
from screener.measure.probe.runtime.passages import Passage, Shown, Window, encode
from screener.measure.probe.runtime.stream import Stream

# Longer windows cost more for each token and say no more about a checkpoint's health.
MAX_CONTEXT = 1024
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")
# Rounding moves outputs by about 1e-6 of their range, and attending to later tokens by over 1e-2.
_TOLERANCE = 1e-3
# The weights are read once a batch, so a batch holds the default budget where memory allows.
_BATCH_TOKENS = {"cpu": 3072, "cuda": 8192}
_HOST_BATCH_BYTES = 540e6
_BYTES_PER_WIDTH, _BYTES_PER_INNER = 32, 12  # What a block holds at once for each token.
# A scan, as in Mamba or a gated delta net, pads each row to whole chunks, and holds far more.
_SCAN_CHUNK, _SCAN_BYTES_PER_WIDTH = 64, 160
# Modules that take each token by itself. LanguageModel checks that on a trial batch.
_TOKENWISE = re.compile(r".*(Linear|MLP|MoE|Moe|MoeBlock)|Conv1D")
_FEED_FORWARD = re.compile(r".*(MLP|MoE|Moe|MoeBlock)")

Place = tuple[int, Sequence[int]]
"""A row of a batch, and the places of a sequence's tokens along it."""


class LanguageModel:
    """Running the head apart from the body lets the logits be made a few tokens at a time.

    The split is found by watching a short trial pass, and checked against that pass's logits.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        stream: Stream | None = None,
        room: int = 1 << 32,
        template: ChatTemplate | None = None,
        tokenizer_family: str = "",
        processor: Callable[..., Any] | str | None = None,
        tokenizer_json: bytes | None = None,
    ) -> None:
        """``stream`` feeds the network's lazy weights, if it has any. ``room`` is in bytes."""
        if other := {p.dtype for p in network.parameters() if p.is_floating_point()} - {
            torch.float
        }:
            raise UnsupportedError(f"the probe computes in float32, not in {other.pop()}")
        self.network, self.tokenizer, self.room = network.eval(), tokenizer, room
        self.template, self.tokenizer_family = template, tokenizer_family
        self.tokenizer_json = tokenizer_json
        self.processor = processor
        """What prepares a vision model's pictures, or why that could not be loaded."""
        self.on_batch: Callable[[Mapping[Window, Place]], None] = lambda _: None
        """Is told, before each batch of ``forward``, where its rows' tokens lie."""
        self.resident = stream is None
        """Whether all of its weights are in memory."""
        self.promised_context = _promised_context(network)
        self.context_length = min(self.promised_context, MAX_CONTEXT)
        """The most tokens that a window may have."""
        self.device = network.device
        self.rows: int = network.config.get_text_config().vocab_size
        self.stream = stream or Stream(None, self.device)
        trial = torch.tensor([[1, 2, 3], [1, 4, 5]], device=self.device) * self.rows // 7
        with evaluating(), self.stream.dry_run():
            self.body, self._body_output, logits = _watch(network, trial)
            states = self._body_output.last_hidden_state
            self._check_split(trial, logits)
            self._shares_work = self._can_share_work(trial, states)
            self._packs = self._can_pack(trial, states)
            self.longest_jump = _attention_span(network) if self._reads_positions(trial) else 0
            """0 where distance is only the order of the tokens, as under ALiBi or in Mamba."""
        self.width: int = states.shape[-1]
        # Each kind of scan follows a short convolution.
        scans = [] if self._packs else [m for m in self.body.modules() if hasattr(m, "conv1d")]
        self.row_multiple = _SCAN_CHUNK if scans else 1
        """A padded row takes the memory of the next multiple of this many tokens."""
        for scan in scans:
            # The chunk changes no result, and the memory for each token grows with it.
            if vars(scan).get("chunk_size", 0) > _SCAN_CHUNK:
                vars(scan)["chunk_size"] = _SCAN_CHUNK

    @property
    def batch_tokens(self) -> int:
        config = self.network.config.get_text_config()
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) and inner > 0 else 4 * self.width
        room = (
            self.room / 2 if self.device.type == "cuda" else min(self.room / 2, _HOST_BATCH_BYTES)
        )
        per_width = _SCAN_BYTES_PER_WIDTH if self.row_multiple > 1 else _BYTES_PER_WIDTH
        fitting = int(room / (per_width * self.width + _BYTES_PER_INNER * inner))
        # Llama 4 warms its attention by a token's place in the row, from this many on.
        fitting = min(fitting, (getattr(config, "floor_scale", None) or sys.maxsize) - 1)
        return min(fitting, _BATCH_TOKENS.get(self.device.type, _BATCH_TOKENS["cpu"]))

    @cached_property
    def stretches_rope(self) -> bool:
        """Some kinds of rope change with the furthest position in a batch."""
        kinds = (str(getattr(module, "rope_type", "")) for module in self.body.modules())
        return any("dynamic" in kind or "longrope" in kind for kind in kinds)

    def can_pack(self, longest: int) -> bool:
        """Whether sequences of this length can share one row. A sliding window is not applied."""
        return self._packs and longest <= _attention_span(self.network)

    @property
    def hardware(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        return f"{name or self.device.type}, {str(self.stream.precision).removeprefix('torch.')}"

    def encode(self, texts: Sequence[str]) -> list[Passage]:
        passages = encode(self.tokenizer, texts, self.context_length)
        self.check_rows(passages)
        return passages

    def check_rows(self, passages: Sequence[Passage]) -> None:
        highest = max((max(w.ids) for p in passages for w in p.windows), default=0)
        if highest >= self.rows:
            raise UnsupportedError(
                f"the tokenizer gives token {highest:,}, but the model has {self.rows:,} rows"
            )

    def states(
        self,
        ids: torch.Tensor,
        nodes: torch.Tensor | None = None,
        positions: torch.Tensor | None = None,
        shown: Shown | None = None,
    ) -> torch.Tensor:
        """[batch, length] ids to [batch, length, width] states after the last norm.

        ``nodes`` numbers the tokens from 0 up. The products are done once for each number, so
        tokens with the same prefix share one, and padding takes that of the token before it.
        """
        given = {"input_ids": ids}
        if positions is not None:
            # With no mask, transformers takes a jump for the start of another packed sequence.
            given |= {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        for name, each in shown.inputs.items() if shown else ():
            # An input that has a value for each token marks the picture's, and no answer is one.
            is_by_token = shown and each.shape == (1, len(shown.ids))
            extra = ids.shape[1] - each.shape[-1]
            given[name] = torch.nn.functional.pad(each, (0, extra)) if is_by_token else each
        with ExitStack() as stack:
            if nodes is not None and self._shares_work and nodes.max() + 1 < nodes.numel():
                stack.enter_context(_sharing_work(self.body, nodes.to(self.device)))
            given = {name: each.to(self.device) for name, each in given.items()}
            states: torch.Tensor = self.body(**given, use_cache=False)[0]
        return states.to(self.device)  # The last layer may be on another.

    def packed_states(
        self,
        tree: Tree,
        ids: Sequence[int],
        positions: Sequence[int],
        needed: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """[tokens, width] for a tree's new tokens. Only the ``needed`` are sure to be right."""
        row, places = (torch.tensor([each], device=self.device) for each in (ids, positions))
        with ExitStack() as stack:
            stack.enter_context(attending_along(tree, self.body))
            if needed is not None:  # Nothing attends to what the last layer's MLP gives.
                nodes = torch.zeros(1, len(ids), dtype=torch.long)
                nodes[0, needed] = torch.arange(len(needed))
                wanted = torch.tensor(needed), nodes
                stack.enter_context(_gathering(_last_feed_forward(self.body), *wanted))
            states: torch.Tensor = self.body(input_ids=row, position_ids=places, use_cache=False)[0]
        return states[0].to(self.device)

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, width] states to [tokens, rows] logits, with the model's own scale and cap."""
        output = copy.copy(self._body_output)
        output["last_hidden_state"] = states[None]
        unread = torch.zeros((1, len(states)), dtype=torch.long, device=self.device)
        with _replacing_forward(self.body, lambda *_, **__: output), self.stream.centered():
            logits: torch.Tensor = self.network(input_ids=unread, use_cache=False).logits[0]
        return logits

    def generate(
        self, prompts: Sequence[Sequence[int]], stops: Collection[int], steps: int
    ) -> list[list[int]]:
        """Decode greedily, all prompts at once so that they share each reading of the weights."""
        length = max(map(len, prompts))
        ids = torch.tensor([[p[0]] * (length - len(p)) + [*p] for p in prompts], device=self.device)
        seen = torch.tensor([[n >= length - len(p) for n in range(length)] for p in prompts])
        settings = GenerationConfig(
            max_new_tokens=steps,
            eos_token_id=sorted(stops) or None,
            pad_token_id=prompts[0][0],
            do_sample=False,
            use_cache=True,
        )
        network: Any = self.network
        head = network.get_output_embeddings()
        with evaluating(), _replacing_forward(head, self.stream.centered()(head.forward)):
            found = network.generate(
                input_ids=ids, attention_mask=seen.to(ids), generation_config=settings
            )
        continuations: list[list[int]] = found[:, length:].tolist()
        return continuations

    def _check_split(self, trial: torch.Tensor, logits: torch.Tensor) -> None:
        name = type(self.network).__name__
        states = self.states(trial)
        if _differ(states[0, 0], states[1, 0]):
            raise UnsupportedError(f"{name} attends to later tokens, so it has no next-token loss")
        if _differ(self.logits(states.flatten(0, 1)), logits.flatten(0, 1)):
            raise UnsupportedError(f"{name}'s logits do not follow from its final states alone")

    def _can_share_work(self, trial: torch.Tensor, states: torch.Tensor) -> bool:
        nodes = torch.tensor([[0, 1, 1], [0, 2, 3]], device=self.device)
        with suppress(Exception), _sharing_work(self.body, nodes):
            found = self.states(trial)
            alike = not (_differ(found[0, :2], states[0, :2]) or _differ(found[1], states[1]))
            return alike and bool(found.isfinite().all())
        return False

    def _can_pack(self, trial: torch.Tensor, states: torch.Tensor) -> bool:
        """Only if tokens meet in attention alone, and not in a convolution or a recurrence."""
        (root, *first), (_, *second) = trial.tolist()

        def ends(branch: list[int]) -> torch.Tensor:
            ids, tree = [root, *branch, *second], Tree([-1, 0, 1, 0, 3])
            return self.packed_states(tree, ids, [0, 1, 2, 1, 2], [2, 4])[[2, 4]]

        with suppress(Exception):
            found = ends(first)
            # Made-up weights leave other tokens little sway, so this test is the stricter one.
            is_apart = not _differ(ends(first[::-1])[1], found[1], _TOLERANCE / 200)
            return is_apart and not _differ(found, states[:, 2]) and bool(found.isfinite().all())
        return False

    def _reads_positions(self, trial: torch.Tensor) -> bool:
        with suppress(Exception):
            near, far = (torch.tensor([[0, 1, last]] * 2) for last in (2, 7))
            return not self.states(trial, None, near).equal(self.states(trial, None, far))
        return False


def first_places(nodes: torch.Tensor) -> torch.Tensor:
    """For each node of a batch, the place in the flattened batch where it first occurs."""
    flat = nodes.flatten()
    places = torch.arange(len(flat), device=flat.device)
    blank = flat.new_zeros(int(flat.max()) + 1)
    return blank.scatter_reduce(0, flat, places, "amin", include_self=False)


@contextmanager
def evaluating() -> Iterator[None]:
    """No gradients, no autocast and no TF32 inside float32 products, whatever the caller chose."""
    backends: list[Any] = [
        torch.backends.cuda.matmul,
        torch.backends.cudnn.conv,  # type: ignore[attr-defined]
        torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    ]
    with torch.no_grad(), ExitStack() as restore:
        for device in ("cpu", "cuda"):
            restore.enter_context(torch.autocast(device, enabled=False))
        for backend in backends:
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def _sharing_work(body: torch.nn.Module, nodes: torch.Tensor) -> AbstractContextManager[None]:
    """Modules that take each token by itself get one token for each node, and not the batch."""
    tokenwise = (m for m in body.modules() if _TOKENWISE.fullmatch(type(m).__name__))
    return _gathering(tokenwise, first_places(nodes), nodes)


def _last_feed_forward(body: torch.nn.Module) -> list[torch.nn.Module]:
    layers = [module for module in body.modules() if isinstance(module, GradientCheckpointingLayer)]
    parts = list(layers[-1].children()) if layers else []
    return [part for part in parts if _FEED_FORWARD.fullmatch(type(part).__name__)][-1:]


@contextmanager
def _gathering(
    modules: Iterable[torch.nn.Module], places: torch.Tensor, nodes: torch.Tensor
) -> Iterator[None]:
    """The modules run only on the tokens at ``places``. ``nodes`` gives each token one output."""
    sources = nodes.flatten()

    def packed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or getattr(args[0], "shape", ())[:-1] != nodes.shape:
            return forward(*args, **kwargs)
        output = forward(args[0].flatten(0, 1).index_select(0, places.to(args[0].device))[None])
        first, *rest = output if isinstance(output, Sequence) else [output]
        padded = (
            first.flatten(0, -2).index_select(0, sources.to(first.device)).unflatten(0, nodes.shape)
        )
        return (padded, *rest) if rest else padded

    with ExitStack() as swaps:
        for module in modules:
            swaps.enter_context(_replacing_forward(module, partial(packed, module.forward)))
        yield


@contextmanager
def _replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    hooked = vars(module).pop("forward", None)  # accelerate puts its device hook here.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if hooked:
            vars(module)["forward"] = hooked


def _promised_context(network: PreTrainedModel) -> int:
    config = network.config.get_text_config()
    limits = [getattr(config, key, None) for key in _CONTEXT_KEYS]
    limit = min([n for n in limits if isinstance(n, int) and n > 0], default=MAX_CONTEXT)
    # RoBERTa and its kin count positions from the padding token's id.
    offsets = [
        module.padding_idx + 1
        for name, module in network.named_modules()
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None)
    ]
    return limit - max(offsets, default=0)


def _attention_span(network: PreTrainedModel) -> int:
    """A window goes by the tokens' order, so a longer jump would show what a layer never sees."""
    config = network.config.get_text_config()
    spans = (getattr(config, key, None) for key in _WINDOW_KEYS)
    return min([n for n in spans if isinstance(n, int) and n > 0], default=sys.maxsize)


def _watch(
    network: PreTrainedModel, ids: torch.Tensor
) -> tuple[torch.nn.Module, Any, torch.Tensor]:
    """The last module to give final states, what it returned, and the network's logits."""
    bodies = []

    def note(module: torch.nn.Module, _: object, output: object) -> None:
        if getattr(output, "last_hidden_state", None) is not None:
            bodies.append((module, output))

    with ExitStack() as hooks:
        for module in network.modules():
            if module is not network and isinstance(module, PreTrainedModel):
                hooks.enter_context(module.register_forward_hook(note))
        logits = network(input_ids=ids, use_cache=False).logits
    if not bodies:
        raise UnsupportedError(f"{type(network).__name__} does not expose its final states")
    return *bodies[-1], logits


def _differ(one: torch.Tensor, other: torch.Tensor, tolerance: float = _TOLERANCE) -> bool:
    """False for values that are not finite, which the measurement goes on to count."""
    if one.shape != other.shape:
        return True
    return bool((one - other).abs().max() > tolerance * other.abs().max())
