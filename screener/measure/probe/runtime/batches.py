"""The forward pass: windows go in by the batch, and come out one by one with states and loss."""

import bisect
import logging
import math
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_layers import GradientCheckpointingLayer

from screener.core.errors import ProbeFailedError
from screener.measure.probe.runtime.model import LanguageModel, evaluating, first_places
from screener.measure.probe.runtime.packing import Tree
from screener.measure.probe.runtime.passages import Window
from screener.measure.probe.runtime.prefixes import PrefixTree, into_rows

_HELD_LOGITS = 5 << 23  # 170 MB. The head is read once for each such chunk.
_NORMALIZED_TOKENS = 32  # Few enough that their logits stay in the processor's cache.
_SECONDS_BETWEEN_LINES = 10

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """Some of a batch's scored tokens."""

    log_probabilities: torch.Tensor
    """[tokens, rows]."""
    targets: torch.Tensor
    windows: Sequence[Window]
    """The window of each token."""
    places: Sequence[int]
    """Its place among that window's scored tokens."""


Statistics = Mapping[str, Callable[[Predictions], torch.Tensor]]
"""By name, functions that give a number for each token. They all share one pass of the head."""
LOSS: Statistics = {"nats": lambda p: -p.log_probabilities.gather(1, p.targets[:, None])[:, 0]}
GREEDY: Statistics = {"greedy": lambda p: (p.log_probabilities.argmax(1) == p.targets).float()}


@dataclass(frozen=True)
class Outcome:
    states: NDArray[np.float32]
    """[text tokens, width]. A start token is left out: it is an attention sink, and not text."""
    by_token: Mapping[str, NDArray[np.float64]]
    """Each statistic of the scored tokens."""

    def without_states(self) -> "Outcome":
        """It keeps a summary of one value, which is finite only if they all were."""
        return Outcome(np.abs(self.states).max(initial=0, keepdims=True), self.by_token)

    @property
    def bits(self) -> float:
        return float(self.by_token["nats"].sum()) / math.log(2)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.bits) and bool(np.isfinite(self.states).all())


def forward(
    model: LanguageModel,
    windows: Sequence[Window],
    statistics: Statistics = LOSS,
    with_states: Container[Window] | None = None,
) -> list[Outcome]:
    """Each window's outcome. If only some need their states, memory does not grow with the text."""
    held = into_rows(windows)
    found: dict[int, Outcome] = {}

    def run(rows: list[Window]) -> list[Window]:
        expect(sum(len(w.fed) for w in rows) / sum(len(w.fed) for w in held))
        indices = [index for row in rows for index in held[row]]
        some = outcomes(model, [windows[index] for index in indices], statistics, rows)
        for index, outcome in zip(indices, some, strict=True):
            is_kept = with_states is None or windows[index] in with_states
            found[index] = outcome if is_kept else outcome.without_states()
        return rows

    with reporting(model) as expect:
        list(in_batches(model, list(held), run, packed=True))
    return [found[index] for index in range(len(windows))]


@contextmanager
def reporting(model: LanguageModel) -> Iterator[Callable[[float], None]]:
    """Logs now and then, which also tells the parent that the work advances.

    It gives a function that takes the share of the work which the next pass is.
    """
    layers = [m for m in model.body.modules() if isinstance(m, GradientCheckpointingLayer)]
    done, shares, last_line = 0.0, [0.0], time.monotonic()

    def advance(*_: object) -> None:
        nonlocal done, last_line
        done += shares[-1] / len(layers)
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            level = logging.INFO if done else logging.DEBUG
            log.log(level, "the probe is %d%% through", min(99, 100 * done))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(advance))
        yield shares.append


def in_batches(
    model: LanguageModel,
    windows: Sequence[Window],
    run: Callable[[list[Window]], Sequence[T]],
    *,
    packed: bool = False,
) -> Iterator[tuple[int, T]]:
    """Apply ``run`` to batches, halving their size when memory runs out.

    With ``packed``, it is one that takes no padding from a model that can do without.
    """
    tokens, packed = model.batch_tokens, packed and _can_pack(model, windows)
    waiting = running_order(model, windows, packed=packed)
    while waiting:
        rest = [windows[index] for index in waiting]
        alike = list(takewhile(lambda w: _apart(model, w) == _apart(model, rest[0]), rest))  # noqa: B023
        row = math.ceil(len(alike[0].fed) / model.row_multiple) * model.row_multiple
        size = _fitting(alike, tokens) if packed else tokens // row
        batch = alike[: 1 if alike[0].shown else max(1, size)]
        try:
            with evaluating():
                results = run(batch)
        except (RuntimeError, MemoryError) as error:
            if len(batch) == 1 or not out_of_memory(error):
                raise
            tokens = len(PrefixTree(batch)) // 2 if packed else len(batch) // 2 * row
            continue
        yield from zip(waiting, results, strict=False)
        del waiting[: len(batch)]


def running_order(
    model: LanguageModel, windows: Sequence[Window], *, packed: bool = True
) -> list[int]:
    """Packed windows lie beside those that share their prefix, and padded ones by length."""
    packed = packed and _can_pack(model, windows)
    keys = [(_apart(model, w), w.fed if packed else (-len(w.fed),)) for w in windows]
    return sorted(range(len(windows)), key=keys.__getitem__)


def _can_pack(model: LanguageModel, windows: Sequence[Window]) -> bool:
    longest = max((len(window.fed) for window in windows), default=0)
    return model.can_pack(longest) and not any(window.shown for window in windows)


def _apart(model: LanguageModel, window: Window) -> int:
    """Windows share a batch only if this is equal."""
    return window.jump[1] if model.stretches_rope else 0


def _fitting(windows: Sequence[Window], tokens: int) -> int:
    """How many make the next batch, if all are spread evenly over the fewest batches."""
    tree = PrefixTree()
    sizes = [len(tree) for window in windows if tree.add(window)]
    even = sizes[-1] / math.ceil(sizes[-1] / max(tokens, 1))
    return min(bisect.bisect_right(sizes, tokens), bisect.bisect_left(sizes, even) + 1)


def pad(windows: Sequence[Window]) -> torch.Tensor:
    """Padding comes last, where a causal model cannot see it, and so needs no mask.

    It repeats the window's own token, because a NaN in a padding row would get past any mask.
    """
    return _padded([window.fed for window in windows])


def _padded(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    length = max(map(len, rows))
    return torch.tensor([[*row, *[row[-1]] * (length - len(row))] for row in rows])


def out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception class for it; the others say so in words."""
    words = ("out of memory", "allocate memory", "bad_alloc", "ALLOC_FAILED", "Invalid buffer size")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in words
    )


def as_probe_failure(subject: str, error: BaseException) -> ProbeFailedError:
    if out_of_memory(error):
        return ProbeFailedError(f"{subject} ran out of memory. Free some, or change the device.")
    return ProbeFailedError(f"{subject} failed with {type(error).__name__}: {error!s:.300}")


def logit_chunk(model: LanguageModel) -> int:
    """How many tokens' logits are held at once."""
    return min(_HELD_LOGITS, model.room // 32) // model.rows or 1


def outcomes(
    model: LanguageModel,
    windows: Sequence[Window],
    statistics: Statistics = LOSS,
    rows: Sequence[Window] = (),
) -> list[Outcome]:
    """One batch, for ``in_batches`` to run. Each window is a prefix of one of the ``rows``.

    Without ``rows``, each window is a padded row of its own.
    """
    packs = bool(rows) and _can_pack(model, rows)
    rows, tree = rows or windows, PrefixTree()
    nodes = [tree.add(row) for row in rows]
    paths = [tree.add(window) for window in windows]
    if packs:
        model.on_batch({row: (0, path) for row, path in zip(rows, nodes, strict=True)})
        firsts = (min(window.text_from, window.scored_from - 1) for window in windows)
        needed = {node for path, first in zip(paths, firsts, strict=True) for node in path[first:]}
        parents, ids, positions = zip(*tree.nodes(), strict=True)
        states = model.packed_states(Tree(parents), ids, positions, sorted(needed))
    else:
        model.on_batch({row: (number, range(len(row.fed))) for number, row in enumerate(rows)})
        jumps = _padded([row.positions for row in rows]) if any(r.jump[1] for r in rows) else None
        states = model.states(pad(rows), _padded(nodes), jumps, rows[0].shown)
        states = states.flatten(0, 1)[first_places(_padded(nodes))]
    by_window = _predict(model, states, windows, paths, statistics)
    on_host = states.cpu().numpy()
    return [
        Outcome(
            on_host[path[window.text_from :]],
            dict(zip(statistics, values.numpy(), strict=True)),
        )
        for window, path, values in zip(windows, paths, by_window, strict=True)
    ]


def _predict(
    model: LanguageModel,
    states: torch.Tensor,
    windows: Sequence[Window],
    paths: Sequence[Sequence[int]],
    statistics: Statistics,
) -> Sequence[torch.Tensor]:
    """Each window's [statistics, scored tokens]. The head runs once for each node that predicts."""
    counts = [len(window.ids) - window.scored_from for window in windows]
    owners = [window for window, count in zip(windows, counts, strict=True) for _ in range(count)]
    places = [place for count in counts for place in range(count)]
    targets = torch.tensor([token for w in windows for token in w.ids[w.scored_from :]])
    predicting = [
        node
        for window, path in zip(windows, paths, strict=True)
        for node in path[window.scored_from - 1 : len(window.ids) - 1]
    ]
    nodes, logit_rows = torch.tensor(predicting).unique(return_inverse=True)
    logit_rows, order = logit_rows.sort(stable=True)
    ordered_rows = logit_rows.tolist()
    found, done = torch.empty(len(statistics), len(owners), device=model.device), 0
    for part in nodes.tensor_split(math.ceil(len(nodes) / logit_chunk(model))):
        for logits in model.logits(states[part]).split(_NORMALIZED_TOKENS):
            span = slice(*(bisect.bisect_left(ordered_rows, done + n) for n in (0, len(logits))))
            logs, tokens = logits.log_softmax(1), order[span].tolist()
            predictions = Predictions(
                logs if len(tokens) == len(logs) else logs[logit_rows[span] - done],
                targets[tokens].to(model.device),
                [owners[token] for token in tokens],
                [places[token] for token in tokens],
            )
            found[:, tokens] = torch.stack([each(predictions) for each in statistics.values()])
            done += len(logits)
        del logits  # Or the next chunk would be made while this one is still held.
    return list(found.cpu().double().split(counts, dim=1))
