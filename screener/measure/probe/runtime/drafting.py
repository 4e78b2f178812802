"""Greedy decoding that checks a draft of each answer, so that one pass may give many tokens.

A streamed model reads all of its weights in each pass, however few tokens that pass has. A draft
only saves passes: the answer is the one that decoding token by token would give.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from cachetools import LRUCache

from screener.measure.probe.runtime.batches import logit_chunk, reporting
from screener.measure.probe.runtime.model import LanguageModel, evaluating
from screener.measure.probe.runtime.packing import Memory, Tree

Tokens = Sequence[int]

_LONGEST_MATCH = 6
_REMEMBERED_BYTES = 500e6  # Prompts that would need more are answered in several groups.
# A run's saves and its base pass through one process, and mostly answer alike.
_ANSWERED: LRUCache[tuple[int, ...], Tokens] = LRUCache(256)


@dataclass
class _Answer:
    prompt: Tokens
    drafts: Sequence[Tokens]
    written: list[int] = field(default_factory=list)
    last: int = -1
    """The node of its last token that has been run."""

    def guess(self) -> Tokens:
        """The rest of a draft that it has kept to, or else what followed its last words before."""
        for draft in self.drafts:
            if len(draft) > len(self.written) and [*draft[: len(self.written)]] == self.written:
                return draft[len(self.written) :]
        for length in range(min(_LONGEST_MATCH, len(self.written)), 0, -1):
            for text in (self.written, *self.drafts, self.prompt):
                for end in range(len(text) - 1, length - 1, -1):
                    if [*text[end - length : end]] == self.written[-length:]:
                        return text[end : end + 2 * length]
        return ()


def answer(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    drafts: Sequence[Tokens],
    stops: Collection[int],
    tokens: int,
) -> list[list[int]]:
    """Each prompt's continuation, of at most so many ``tokens``."""
    answers = [
        _Answer(prompt, [_ANSWERED.get(tuple(prompt), ()), draft])
        for prompt, draft in zip(prompts, drafts, strict=True)
    ]
    longest = max(map(len, prompts)) + tokens
    size = max(1, int(_REMEMBERED_BYTES / _bytes_per_token(model) / longest))
    with evaluating(), reporting(model):
        for group in (answers[first : first + size] for first in range(0, len(answers), size)):
            if model.can_pack(longest):
                _write(model, group, stops, tokens)
            else:
                found = model.generate([each.prompt for each in group], stops, tokens)
                for each, ids in zip(group, found, strict=True):
                    each.written = ids
    _ANSWERED.update({tuple(each.prompt): each.written for each in answers})
    return [each.written for each in answers]


def _bytes_per_token(model: LanguageModel) -> float:
    """Of keys and values, in all the layers."""
    config = model.network.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = getattr(config, "num_key_value_heads", None)
    share = shared / heads if isinstance(shared, int) and isinstance(heads, int) else 1
    return 8 * share * model.width * int(getattr(config, "num_hidden_layers", None) or 1)


def _write(
    model: LanguageModel, answers: Sequence[_Answer], stops: Collection[int], tokens: int
) -> None:
    parents: list[int] = []
    memory: Memory = {}
    while due := [a for a in answers if len(a.written) < tokens and not {*a.written} & {*stops}]:
        parents = _extend(model, due, parents, memory, tokens)


def _extend(
    model: LanguageModel, answers: Sequence[_Answer], known: list[int], memory: Memory, most: int
) -> list[int]:
    """One pass. Returns the parents of the nodes that stay in memory."""
    nodes: dict[tuple[int, int, int], int] = {}
    paths, guesses = [], []
    for each in answers:
        guess = [t for t in each.guess() if t < model.rows][: most - len(each.written) - 1]
        given = each.written[-1:] or each.prompt
        path, first = [each.last], len(each.prompt) + len(each.written) - len(given)
        for position, token in enumerate([*given, *guess], first):
            path.append(nodes.setdefault((path[-1], token, position), len(known) + len(nodes)))
        paths.append(path[1:])
        guesses.append(guess)
    new_parents, ids, positions = zip(*nodes, strict=True)
    parents = [*known, *new_parents]
    states = model.packed_states(Tree(parents, len(known), memory), ids, positions)

    asked = [node for p, g in zip(paths, guesses, strict=True) for node in p[-len(g) - 1 :]]
    parts = states[[node - len(known) for node in asked]].split(logit_chunk(model))
    best = torch.cat([model.logits(part).argmax(dim=1) for part in parts]).tolist()
    following, kept = dict(zip(asked, best, strict=True)), set(range(len(known)))
    for each, path, guess in zip(answers, paths, guesses, strict=True):
        predicted = [following[node] for node in path[-len(guess) - 1 :]]
        right = next((n for n, token in enumerate(guess) if token != predicted[n]), len(guess))
        each.written += predicted[: right + 1]
        kept.update(accepted := path[: len(path) - len(guess) + right])
        each.last = accepted[-1]

    # The guesses that were wrong are forgotten, and the rest numbered anew.
    numbers = {-1: -1} | {node: number for number, node in enumerate(sorted(kept))}
    for each in answers:
        each.last = numbers[each.last]
    if len(kept) < len(parents):
        for layer, (keys, values) in memory.items():
            memory[layer] = keys[:, :, sorted(kept)], values[:, :, sorted(kept)]
    return [numbers[parents[node]] for node in sorted(kept)]
