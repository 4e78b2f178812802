"""Finds what a model's chat template writes before and after an answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.model_settings import stop_tokens
from screener.core.conversations import Message, Prompt, shared_length
from screener.measure.chat.sandbox import RenderFailure, render

# Templates trim and rewrite answers, so this placeholder is used to find where the answer goes.
_ANSWER = "Qx7answer7xQ"
# Templates use these names to switch reasoning off. The answers that are scored have no reasoning.
_NO_REASONING = {"enable_thinking": False, "thinking": False}
_OPEN_THOUGHT = re.compile(r"<([\w:]*think\w*)>(\s*)\Z")
_THOUGHTS = re.compile(r"<[/|\w:]*think[|\w]*>\s*", re.IGNORECASE)
_SPEAKER = re.compile(r"assistant|model|bot(?![a-z])|response|answer", re.IGNORECASE)
_LEFT_OUT = "it leaves out {}"
_NO_SYSTEM = _LEFT_OUT.format("the system's turn")


@dataclass(frozen=True)
class AnswerFrame:
    before: str
    after: str = ""
    flaw: str = ""
    """What would go wrong when the model is served, although the template renders."""

    def before_answer(self, answer: str) -> str:
        """An answer that brings its own reasoning takes the place of the template's empty one."""
        if tag := re.match(r"<[\w:]*think\w*>", answer):
            return re.sub(rf"{tag[0]}\s*</{tag[0][1:]}\s*\Z", "", self.before)
        return self.before


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    named_tokens: tuple[tuple[str, str], ...]
    """The name and text of each token such as ``bos_token``."""
    markers: frozenset[int]
    """The added tokens that are neither words nor spaces."""
    stops: frozenset[int]
    """The tokens at which generation stops."""
    needs_start: bool = False
    """llama.cpp adds the tokenizer's start token where the template has none."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ChatTemplate | None":
        vocabulary = checkpoint.vocabulary
        if vocabulary is None or not vocabulary.chat_template.strip():
            return None
        pieces = ((token, vocabulary.tokens[token].strip(" \t\r\n▁")) for token in vocabulary.added)
        return cls(
            vocabulary.chat_template,
            tuple(vocabulary.named.items()),
            frozenset(token for token, piece in pieces if piece and not piece.isalnum()),
            stop_tokens(checkpoint),
            needs_start=checkpoint.weights.layout == "gguf",
        )

    @property
    def variables(self) -> dict[str, Any]:
        return {**dict(self.named_tokens), **_NO_REASONING, "tools": None, "documents": None}

    def frames(
        self, prompts: Sequence[Prompt], *, picture: bool = False
    ) -> Sequence[AnswerFrame | RenderFailure]:
        """With ``picture``, each prompt's first turn holds one."""
        return _frames(self, tuple(prompts), picture)


def content(text: str, in_parts: bool) -> str | list[dict[str, str]]:
    return [{"type": "text", "text": text}] if in_parts else text


@lru_cache(maxsize=32)  # A run's checkpoints share one template, and so do most of an org's.
def _frames(
    template: ChatTemplate, prompts: tuple[Prompt, ...], picture: bool
) -> tuple[AnswerFrame | RenderFailure, ...]:
    """Retries with content in parts, or with the system turn folded in, as some templates need."""
    found: dict[Prompt, AnswerFrame | RenderFailure] = {}
    waiting = list(prompts)
    for folded, in_parts in product((False, True), {picture: None, True: None}):
        tried = {p: _fold_system(p) if folded else p for p in waiting if not folded or _system(p)}
        requests = [
            {**template.variables, **each}
            for prompt in tried.values()
            for each in _requests(prompt, in_parts, picture)
        ]
        texts = render(template.source, requests) if requests else []
        for prompt, asked, answered in zip(tried, texts[::2], texts[1::2], strict=True):
            frame = _frame(prompt, asked, answered)
            if isinstance(frame, AnswerFrame):
                first = found.get(prompt) if folded else None
                is_silent = isinstance(first, RenderFailure) and first.reason == _NO_SYSTEM
                found[prompt] = replace(frame, flaw=_NO_SYSTEM) if is_silent else frame
            elif prompt not in found or frame.reason == _NO_SYSTEM:  # The first error says most.
                found[prompt] = frame
        waiting = [p for p in waiting if isinstance(f := found[p], RenderFailure) and not f.final]
    return tuple(found[prompt] for prompt in prompts)


def _requests(prompt: Prompt, in_parts: bool, picture: bool) -> list[Mapping[str, Any]]:
    """Asks for the prompt as a server renders it, and for the whole chat as a trainer does."""
    messages: list[dict[str, Any]] = [
        {"role": role, "content": content(text, in_parts)}
        for role, text in (*prompt, Message("assistant", _ANSWER))
    ]
    if picture:
        messages[0]["content"].insert(0, {"type": "image"})
    return [
        {"messages": messages[:-1], "add_generation_prompt": True},
        {"messages": messages, "add_generation_prompt": False},
    ]


def _frame(
    prompt: Prompt, asked: str | RenderFailure, answered: str | RenderFailure
) -> AnswerFrame | RenderFailure:
    if isinstance(asked, RenderFailure):
        return asked
    if isinstance(answered, RenderFailure):
        return answered
    before, answer, after = answered.partition(_ANSWER)
    if not answer:
        return RenderFailure("it leaves out the answer")
    for role, text in (prompt[-1], *prompt[: bool(_system(prompt))]):
        if not _holds(before, text):
            # Mistral's templates send the system turn to a server, and leave it out in training.
            when = " of a finished conversation" if _holds(asked, text) else ""
            return RenderFailure(_LEFT_OUT.format(f"the {role}'s turn{when}"))
    flaw = _flaw(prompt, asked, before)
    # A reasoning template opens a thought in the prompt, but strips it from a finished turn.
    if thought := _OPEN_THOUGHT.search(asked):
        tag, space = thought.groups()
        if not re.search(rf"<{tag}>\s*</{tag}>\s*\Z", before):
            before = f"{asked}{space}</{tag}>{2 * space}"
    elif asked.startswith(before):
        before = asked
    return AnswerFrame(before, after, flaw)


def _holds(rendered: str, text: str) -> bool:
    """Templates escape and trim text, so only its longest word is looked for."""
    return max(re.findall(r"\w+", text), key=len, default="") in rendered


def _flaw(prompt: Prompt, asked: str, before: str) -> str:
    """How the prompt that a server sends fails to lead to where a trainer puts the answer."""
    if missing := [role for role, text in prompt if not _holds(asked, text)]:
        return _LEFT_OUT.format(f"an earlier turn of the {missing[0]}'s")
    # What follows the last turn is compared without thoughts, which may be in only one of them.
    served, trained = (
        _THOUGHTS.sub("", text.rpartition(prompt[-1].text)[2]).strip() for text in (asked, before)
    )
    if served.startswith(trained) or (
        trained.startswith(served) and _opens_a_turn(served, trained)
    ):
        return ""
    alike = max(0, shared_length(served, trained) - 30)  # Long ones are shown from where they part.
    served, trained = ("…" * bool(alike) + text[alike:] for text in (served, trained))
    return f"its generation prompt is {served!r:.60}, but an answer follows {trained!r:.60}"


def _opens_a_turn(served: str, trained: str) -> bool:
    """Some models write the rest of the header themselves, as gpt-oss does its channel."""
    return bool(_SPEAKER.search(served)) or not _SPEAKER.search(trained.removeprefix(served))


def _system(prompt: Prompt) -> str:
    return prompt[0].text if len(prompt) > 1 and prompt[0].role == "system" else ""


def _fold_system(prompt: Prompt) -> Prompt:
    system, first, *rest = prompt
    return (Message(first.role, f"{system.text}\n\n{first.text}"), *rest)
