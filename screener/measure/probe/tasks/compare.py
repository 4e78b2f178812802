"""The compare task: scores two models, once each, and compares their predictions token by token.

Only the first model's final states are kept. Its head is run again beside the second's, so the KL
is over the whole vocabulary, and no distribution is stored.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from screener.measure.probe.prober import Divergence
from screener.measure.probe.reference import ReferenceText
from screener.measure.probe.runtime.batches import (
    LOSS,
    Outcome,
    Predictions,
    Statistics,
    forward,
    logit_chunk,
    running_order,
)
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.passages import Window
from screener.measure.probe.runtime.prefixes import PrefixTree
from screener.measure.probe.runtime.questions import Option
from screener.measure.probe.runtime.turns import Turn
from screener.measure.probe.tasks.score import measure, text_windows
from screener.measure.readings import Readings

_TOP: Statistics = {"top": lambda p: p.log_probabilities.max(dim=1).indices.float()}


@dataclass
class _Pass:
    """A forward pass that adds statistics of its own, and keeps what comes out."""

    against: "tuple[LanguageModel, _Pass] | None" = None
    kept: dict[Window, Outcome] = field(default_factory=dict)
    texts: list[Window] = field(default_factory=list)
    """The windows other than conversations, which each model reads under its own template."""

    def __call__(
        self, model: LanguageModel, windows: Sequence[Window], statistics: Statistics, *_: object
    ) -> list[Outcome]:
        statistics = {**statistics, **_TOP}
        if self.against:
            ordered = [windows[index] for index in running_order(model, windows)]
            statistics["kl"] = _Replay(self.against[0], self.against[1].kept, ordered).kl
        outcomes = forward(model, windows, statistics)
        read = {w: o for w, o in zip(windows, outcomes, strict=True) if not isinstance(w, Option)}
        self.kept |= {_text(window): outcome for window, outcome in read.items()}
        self.texts += [_text(window) for window in read if not isinstance(window, Turn)]
        return outcomes


_last_source: dict[Hashable, _Pass] = {}


def compare(
    a: LanguageModel,
    b: LanguageModel,
    reference: Mapping[str, ReferenceText],
    budget: float | None = None,
    abilities: Sequence[str] = (),
    due: Sequence[bool] = (True, True),
    source: Hashable = None,
) -> tuple[list[Readings | None], Divergence | str]:
    """Each model's scores if they are ``due``, and the divergence or why there is none.

    A model whose scores are stored reads only the text, and does not take the exam again.
    ``source`` identifies the first model and the text, so that the next comparison can reuse them.
    """
    first = (None if due[0] else _last_source.get(source)) or _Pass()
    _last_source.clear()
    second = _Pass((a, first) if a.tokenizer_family == b.tokenizer_family else None)
    readings: list[Readings | None] = []
    for model, run, is_due in zip((a, b), (first, second), due, strict=True):
        readings.append(measure(model, reference, budget, abilities, run) if is_due else None)
        if not is_due and second.against and not run.kept:
            run(model, text_windows(model, reference, budget, abilities), LOSS)
    if source is not None:
        _last_source[source] = first
    pairs = [(first.kept[text], own) for text, own in second.kept.items() if text in first.kept]
    if not second.against:
        return readings, "the two have different tokenizers"
    if not pairs:
        return readings, "the two have no passage in common that they split into like tokens"
    kl = np.concatenate([own.by_token["kl"] for _, own in pairs]).mean()
    if not np.isfinite(kl):
        return readings, "the outputs are not finite"
    agrees = np.concatenate(
        [theirs.by_token["top"] == own.by_token["top"] for theirs, own in pairs]
    )
    share = np.mean([text in first.kept for text in second.texts] or [True]).item()
    return readings, Divergence(max(0.0, float(kl)), float(agrees.mean()), share)


def _text(window: Window) -> Window:
    """The window without its start token, so that a model that lost its own can be compared."""
    return Window(window.ids[window.text_from :], 0, window.scored_from - window.text_from)


class _Replay:
    """The first model's predictions, made again from its states a chunk at a time."""

    def __init__(
        self, model: LanguageModel, kept: Mapping[Window, Outcome], windows: Sequence[Window]
    ) -> None:
        """The ``windows`` come in the order in which they run, so that each chunk is made once."""
        self._model, self._chunk = model, logit_chunk(model)
        self._rows: dict[Window, list[int]] = {}
        """For each scored token, its row of the states. A shared prefix has one."""
        tree, numbers, states = PrefixTree(), dict[int, int](), list[np.ndarray]()
        for window in dict.fromkeys(windows):
            if outcome := kept.get(text := _text(window)):
                nodes = tree.add(text)[(first := text.scored_from - 1) : -1]
                for node, state in zip(nodes, outcome.states[first:-1], strict=True):
                    if numbers.setdefault(node, len(states)) == len(states):
                        states.append(state)
                self._rows[window] = [numbers[node] for node in nodes]
        self._states = torch.from_numpy(np.array(states))
        self._held: dict[int, torch.Tensor] = {}

    def kl(self, predictions: Predictions) -> torch.Tensor:
        """KL(first ‖ second) in nats, or nothing of meaning where the first read other tokens."""
        own = predictions.log_probabilities
        # Rows that only the first has are padding or added tokens, which the settings show.
        logits = own.new_zeros(len(own), min(own.shape[1], self._model.rows))
        for row, window, place in zip(logits, predictions.windows, predictions.places, strict=True):
            if rows := self._rows.get(window):
                row.copy_(self._logits(rows[place])[: len(row)])
        theirs = logits.log_softmax(dim=1)
        return torch.linalg.vecdot(theirs.exp(), theirs.sub_(own[:, : theirs.shape[1]]))  # type: ignore[no-any-return]

    def _logits(self, token: int) -> torch.Tensor:
        number, place = divmod(token, self._chunk)
        if number not in self._held:
            self._held.clear()
            states = self._states[number * self._chunk :][: self._chunk]
            self._held[number] = self._model.logits(states.to(self._model.device))
        return self._held[number][place]
