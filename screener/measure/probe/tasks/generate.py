"""The tasks that generate: a model answers a few built-in questions, or the user's prompts."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from screener.core.conversations import Conversation, Prompt, asking
from screener.core.errors import UnsupportedError
from screener.core.text import printable
from screener.measure.answers import QUESTIONS, Answer, record_answers
from screener.measure.exam.refusals import is_refusal
from screener.measure.metrics.chat import NO_TEMPLATE, SAMPLE_ANSWERS
from screener.measure.probe.budgets import FEWEST_STEPS, MOST_STEPS, streamed_answer_tokens
from screener.measure.probe.reference import ReferenceText, passage_id
from screener.measure.probe.runtime.drafting import answer
from screener.measure.probe.runtime.model import LanguageModel
from screener.measure.probe.runtime.turns import encode_turns
from screener.measure.probe.tasks.turn_metrics import record_mean
from screener.measure.readings import Readings
from screener.measure.recipe import digest_of

_MOST_TASK_STEPS = 192
_NGRAM = 4
_SHOWN_CHARACTERS = 240


@dataclass(frozen=True)
class _Reply:
    ids: Sequence[int]
    text: str
    stopped: bool

    @property
    def ngrams(self) -> list[tuple[int, ...]]:
        """Its n-grams of tokens. An answer shorter than one counts as one."""
        return [tuple(self.ids[n : n + _NGRAM]) for n in range(max(len(self.ids) - _NGRAM, 0) + 1)]

    @property
    def repeated_share(self) -> float:
        return 1 - len(set(self.ngrams)) / len(self.ngrams)


def generate(model: LanguageModel, *, always: bool = True) -> Readings:
    """Without ``always``, the model answers only if its weights are in memory, which is cheap.

    The questions are always the built-in ones, so that no user's data ends up in an alert.
    """
    readings = Readings()
    if not (always or model.resident):
        return readings
    if model.template is None:
        raise UnsupportedError(NO_TEMPLATE)
    asked = [Conversation(asking(question), draft) for question, draft in QUESTIONS.items()]
    replies = dict(zip(QUESTIONS, _reply(model, asked, MOST_STEPS), strict=True))
    record_answers((Answer(q, each.text, each.stopped) for q, each in replies.items()), readings)
    worst = max(replies.items(), key=lambda pair: _badness(pair[1]))
    readings.record(SAMPLE_ANSWERS, len(replies), evidence=_describe(*worst))
    shares = {
        "unended_share": fmean(not each.stopped for each in replies.values()),
        "repeated_share": fmean(each.repeated_share for each in replies.values()),
        "alike_share": _alike_share([*replies.values()]),
    }
    for metric, share in shares.items():
        readings.record(metric, share, reference=digest_of([*QUESTIONS]))
    return readings


def answer_prompts(model: LanguageModel, domain: str, prompts: ReferenceText) -> Readings:
    """Only figures are kept of the answers to the user's own prompts, and never their text."""
    known = [len(model.tokenizer.tokenize(each.answer)) for each in prompts.conversations]
    steps = min(_MOST_TASK_STEPS, max(2 * max(known), MOST_STEPS) if any(known) else math.inf)
    found = _reply(model, prompts.conversations, int(steps))
    replies = dict(zip(map(passage_id, prompts.passages), found, strict=True))
    figures: dict[str, dict[str, float]] = {
        # An answer that was cut off might yet have closed its brackets.
        "json_share": {name: _is_json(r.text) for name, r in replies.items() if r.stopped},
        "refusal_share": {name: is_refusal(r.text) for name, r in replies.items()},
        "answer_length": {name: len(r.ids) for name, r in replies.items()},
    }
    readings = Readings()
    for name, values in figures.items():
        record_mean(f"{name}_{domain}", values, prompts.digest, readings)
    longest = max(len(each.ids) for each in found)
    readings.skip([f"json_share_{domain}"], f"no answer ended within {longest} tokens")
    return readings


def _is_json(text: str) -> bool:
    """An object or an array, with nothing around it, as a program that reads it would need."""
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except ValueError:
        return False


def _reply(model: LanguageModel, asked: Sequence[Conversation], most: int) -> list[_Reply]:
    """A conversation's own answer, if it has one, serves as a draft."""
    conversations = [Conversation(each.prompt, _placeholder(each.prompt)) for each in asked]
    turns = [turn for passage in encode_turns(model, conversations) for turn in passage.windows]
    if len(turns) < len(conversations):
        raise UnsupportedError("the questions cannot be put to the model")
    prompts = [turn.ids[: turn.scored_from] for turn in turns]
    stops = model.template.stops if model.template else {model.tokenizer.eos_token_id} - {None}
    room = model.context_length - max(map(len, prompts))
    if (tokens := min(room, most)) < FEWEST_STEPS:
        raise UnsupportedError("there is no room for an answer to end")
    if not model.resident:
        tokens = min(tokens, streamed_answer_tokens(model.network.num_parameters()))
    drafts = [model.tokenizer.encode(each.answer, add_special_tokens=False) for each in asked]
    replies = []
    for ids in answer(model, prompts, drafts, stops, tokens):
        end = next((n for n, token in enumerate(ids) if token in stops), None)
        text = str(model.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))
        replies.append(_Reply(ids[:end], text, end is not None))
    return replies


def _placeholder(prompt: Prompt | str) -> str:
    """An answer to encode the prompt with. It must not join the prompt's last word."""
    return " Yes" if isinstance(prompt, str) and not prompt[-1:].isspace() else "Yes"


def _badness(reply: _Reply) -> tuple[bool, bool, float]:
    return not reply.stopped, not reply.ids, reply.repeated_share


def _alike_share(replies: Sequence[_Reply]) -> float:
    holders = Counter(run for reply in replies for run in set(reply.ngrams))
    return fmean(fmean(holders[run] > 1 for run in reply.ngrams) for reply in replies)


def _describe(question: str, reply: _Reply) -> str:
    """The answer on one line, with its special tokens left in."""
    shown = printable(reply.text[:_SHOWN_CHARACTERS]) + "…" * (len(reply.text) > _SHOWN_CHARACTERS)
    end = "stopped" if reply.stopped else f"had not stopped after {len(reply.ids)} tokens"
    return f"Asked “{question}”, it answered “{shown}” and {end}."
