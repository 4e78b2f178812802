"""A causal model in two halves: tokens to final states, and states to logits."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from screener.core.errors import UnsupportedError

# Longer windows cost more for each token and say no more about a checkpoint's health.
MAX_CONTEXT = 1024
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
# Rounding moves outputs by about 1e-6 of their range, and attending to later tokens by over 1e-2.
_TOLERANCE = 1e-3


class LanguageModel:
    """Running the head apart from the body lets the logits be made a few tokens at a time.

    The split is found by watching a short trial pass, and checked against that pass's logits.
    """

    def __init__(self, network: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        if other := {p.dtype for p in network.parameters()} - {torch.float32}:
            raise UnsupportedError(
                f"the probe computes in float32, and this model is {other.pop()}"
            )
        self.network = network
        self.tokenizer = tokenizer
        self.context_length = _context_length(network)
        self.device = torch.device("cpu") if network.device.type == "meta" else network.device
        self.rows: int = network.config.get_text_config().vocab_size
        first, second, third = (self.rows * n // 5 for n in (1, 2, 3))
        trial = torch.tensor([[first, second, third], [first, third, second]], device=self.device)
        with torch.inference_mode(), full_precision():
            self.body, self._body_output, logits = _watch(network, trial)
            self._check_split(trial, logits)

    def states(self, ids: torch.Tensor) -> torch.Tensor:
        """[batch, length] ids to [batch, length, width] states after the last norm."""
        states: torch.Tensor = self.body(input_ids=ids.to(self.device), use_cache=False)[0]
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        """[tokens, width] states to [tokens, rows] logits, with the model's own scale and cap."""
        output = copy.copy(self._body_output)
        output["last_hidden_state"] = states[None]
        unread = torch.zeros((1, len(states)), dtype=torch.long, device=self.device)
        with _answering(self.body, output):
            logits: torch.Tensor = self.network(input_ids=unread, use_cache=False).logits[0]
        return logits

    def _check_split(self, trial: torch.Tensor, logits: torch.Tensor) -> None:
        name = type(self.network).__name__
        states = self.states(trial)
        if _differ(states[0, 0], states[1, 0]):
            raise UnsupportedError(f"{name} attends to later tokens, so it has no next-token loss")
        if _differ(self.logits(states.flatten(0, 1)), logits.flatten(0, 1)):
            raise UnsupportedError(f"{name}'s logits do not follow from its final states alone")


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no TF32 inside float32 products, whatever the caller chose."""
    backends: list[Any] = [
        torch.backends.cuda.matmul,
        torch.backends.cudnn.conv,  # type: ignore[attr-defined]
        torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    ]
    with ExitStack() as restore:
        for device in ("cpu", "cuda"):
            restore.enter_context(torch.autocast(device, enabled=False))
        for backend in backends:
            restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def _context_length(network: PreTrainedModel) -> int:
    config = network.config.get_text_config()
    limits = [getattr(config, key, None) for key in _CONTEXT_KEYS]
    limit = min([n for n in limits if isinstance(n, int) and n > 0], default=MAX_CONTEXT)
    # RoBERTa and its kin count positions from the padding token's id.
    offsets = [
        module.padding_idx + 1
        for name, module in network.named_modules()
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None)
    ]
    return min(limit - max(offsets, default=0), MAX_CONTEXT)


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


@contextmanager
def _answering(module: torch.nn.Module, output: object) -> Iterator[None]:
    """Have a module return this without running. accelerate may have set a forward of its own."""
    attributes = vars(module)
    own = attributes.get("forward")
    attributes["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del attributes["forward"]
        if own:
            attributes["forward"] = own


def _differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """False for values that are not finite, which the measurement goes on to count."""
    if one.shape != other.shape:
        return True
    return bool((one - other).abs().max() > _TOLERANCE * other.abs().max())
