"""The forward pass: windows go in by the batch, and come out one by one with states and loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from screener.measure.probe.model import LanguageModel, full_precision
from screener.measure.probe.passages import Window

# Tokens in a batch. A CPU gains nothing from more. Offloaded weights are read once a batch.
_CPU_BATCH = 1024
_LARGE_BATCH = 8192
# Tokens whose logits are held at once: 50 MB for GPT-2's vocabulary, 270 MB for Gemma's.
_HEAD_TOKENS = 256

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    states: NDArray[np.float32]
    """[text tokens, width]. A start token is left out: it is an attention sink, and not text."""
    bits: float
    """The loss, summed over the scored tokens."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.bits) and bool(np.isfinite(self.states).all())


def forward(model: LanguageModel, windows: Sequence[Window]) -> Iterator[tuple[int, Outcome]]:
    """Each window's index and outcome, longest window first."""
    return in_batches(model, windows, lambda batch: outcomes(model, batch))


def in_batches(
    model: LanguageModel, windows: Sequence[Window], run: Callable[[list[Window]], Sequence[T]]
) -> Iterator[tuple[int, T]]:
    """Apply ``run`` to batches of like length, halving them for good when memory runs out."""
    offloaded = any(parameter.is_meta for parameter in model.network.parameters())
    tokens = _CPU_BATCH if model.device.type == "cpu" and not offloaded else _LARGE_BATCH
    waiting = sorted(range(len(windows)), key=lambda index: -len(windows[index].ids))
    while waiting:
        length = len(windows[waiting[0]].ids)
        batch = waiting[: max(1, tokens // length)]
        try:
            with torch.inference_mode(), full_precision():
                results = run([windows[index] for index in batch])
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not out_of_memory(error):
                raise
            tokens = len(batch) // 2 * length
            continue
        yield from zip(batch, results, strict=True)
        del waiting[: len(batch)]


def pad(windows: Sequence[Window]) -> torch.Tensor:
    """Padding comes last, where a causal model cannot see it, and so needs no mask.

    It repeats the window's own token, because a NaN in a padding row would get past any mask.
    """
    length = max(len(window.ids) for window in windows)
    return torch.tensor([w.ids + w.ids[-1:] * (length - len(w.ids)) for w in windows])


def out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception class for it; the CPU and MPS allocators say so in words."""
    words = ("out of memory", "allocate memory", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in words
    )


def outcomes(model: LanguageModel, windows: list[Window]) -> list[Outcome]:
    """One batch, for ``in_batches`` to run."""
    states = model.states(pad(windows))
    rows = list(zip(states, windows, strict=True))
    predicting = torch.cat([row[w.scored_from - 1 : len(w.ids) - 1] for row, w in rows])
    targets = torch.tensor([token for w in windows for token in w.ids[w.scored_from :]])
    parts = math.ceil(len(targets) / _HEAD_TOKENS)
    chunks = zip(predicting.tensor_split(parts), targets.tensor_split(parts), strict=True)
    nats = torch.cat([_losses(model.logits(part), wanted) for part, wanted in chunks])
    by_window = nats.cpu().double().split([len(w.ids) - w.scored_from for w in windows])
    return [
        Outcome(row[w.text_from : len(w.ids)].cpu().numpy().copy(), float(loss.sum()) / math.log(2))
        for (row, w), loss in zip(rows, by_window, strict=True)
    ]


def _losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, worked in place so that the logits are never held twice."""
    logits -= logits.amax(dim=1, keepdim=True)
    chosen = logits.gather(1, targets.to(logits.device)[:, None])[:, 0]
    return logits.exp_().sum(dim=1).log_() - chosen
