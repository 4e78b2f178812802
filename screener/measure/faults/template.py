"""Checks the chat template by rendering two short conversations."""

import re

from screener.checkpoints import config as configs
from screener.checkpoints.checkpoint import Checkpoint
from screener.checkpoints.provenance import is_published_base
from screener.checkpoints.vocabulary import Vocabulary
from screener.core.conversations import Message, shared_length
from screener.core.text import name_some, printable
from screener.measure.chat.sandbox import RenderFailure
from screener.measure.chat.template import AnswerFrame, ChatTemplate
from screener.measure.metrics import chat
from screener.measure.readings import Readings

_METRICS = tuple(metric.name for metric in chat.TEMPLATE)
_ASKED, _EARLIER = Message("user", "Hello"), Message("assistant", "Qx7earlier7xQ")
_PROMPTS = (
    (_ASKED,),
    (Message("system", "Be brief."), Message("user", "Greetings"), _EARLIER, _ASKED),
)
MARKER = re.compile(r"<[|\uff5c][^\s<>]{1,40}>|<\w{1,40}\|>|<(?:start|end)_of_\w{1,40}>|</?s>")
# Zephyr, Tülu and OLMo were trained on these as ordinary text, as Llama 2 was on [INST].
_PLAIN_MARKERS = ("<|system|>", "<|user|>", "<|assistant|>")
_LONGEST_KEPT = 20_000  # gpt-oss has one of the longest templates, with 17,000 characters.
_FAMILIES = {
    "<|start_header_id|>": "Llama 3",
    "<|im_start|>": "ChatML",
    "<start_of_turn>": "Gemma",
    "<\uff5cUser\uff5c>": "DeepSeek",
    "<|channel|>": "gpt-oss",
}


def check_template(checkpoint: Checkpoint, readings: Readings) -> None:
    if (vocabulary := checkpoint.vocabulary) is None:
        readings.skip(_METRICS, checkpoint.no_vocabulary)
        return
    template = ChatTemplate.of(checkpoint)
    frame, later = template.frames(_PROMPTS) if template else (AnswerFrame(""), AnswerFrame(""))
    # The text is kept so that a diff can show its lines after rotation has deleted the files.
    lines = vocabulary.chat_template[:_LONGEST_KEPT].strip().expandtabs(4).splitlines()
    text = "\n".join(map(printable, lines))
    readings.record("has_chat_template", template is not None, evidence=text)
    if isinstance(frame, RenderFailure) and frame.refused:
        readings.skip(_METRICS, f"the chat template takes no plain chat ({frame.reason})")
        return
    flaw = frame.reason if isinstance(frame, RenderFailure) else frame.flaw
    if template and isinstance(frame, AnswerFrame):
        flaw = flaw or _open_turn(frame, [vocabulary.tokens.get(t, "") for t in template.stops])
    # A template that refuses a system turn aloud misleads nobody.
    _record(
        readings, "template_broken", flaw or (later.flaw if isinstance(later, AnswerFrame) else "")
    )
    if isinstance(frame, RenderFailure):
        readings.skip(_METRICS, "the chat template does not render")
        return
    markers = {t: vocabulary.tokens[t].strip() for t in template.markers} if template else {}
    unknown = _unknown_markers(frame, vocabulary, markers)
    family = next((f" ({_FAMILIES[m]}'s template)" for m in unknown if m in _FAMILIES), "")
    evidence = printable(name_some(unknown) + family)
    readings.record("unknown_markers", len(unknown), evidence=evidence)
    _record(readings, "start_token_doubled", _doubled_start(frame, vocabulary))
    stops = template.stops if template else frozenset()
    ending = _ending(frame, later, markers)
    _record(readings, "end_token_ignored", _ignored_end(checkpoint, ending, markers, stops))


def plain_chat(checkpoint: Checkpoint) -> str:
    """Returns what the template writes for a chat without tools, or "" if it does not render."""
    template = ChatTemplate.of(checkpoint)
    frames = template.frames(_PROMPTS) if template else ()
    return " ".join(
        f"{each.before} {each.after}" for each in frames if isinstance(each, AnswerFrame)
    )


def _record(readings: Readings, metric: str, fault: str) -> None:
    readings.record(metric, bool(fault), evidence=printable(fault))


def _open_turn(frame: AnswerFrame, stops: list[str]) -> str:
    """Some templates close no turn at all, and the next one's header stops their models."""
    after_question = frame.before.rpartition(_ASKED.text)[2].lstrip()
    closing = next((stop for stop in stops if stop and after_question.startswith(stop)), None)
    is_open = closing and not frame.after.strip()
    return f"it closes the user's turn with {closing:.40}, but not the answer" if is_open else ""


def _unknown_markers(
    frame: AnswerFrame, vocabulary: Vocabulary, markers: dict[int, str]
) -> list[str]:
    text = f"{frame.before} {frame.after}"
    for piece in sorted(markers.values(), key=len, reverse=True):
        text = text.replace(piece, " ")
    found = dict.fromkeys(MARKER.findall(text))
    return [each for each in found if each not in vocabulary.ids and each not in _PLAIN_MARKERS]


def _doubled_start(frame: AnswerFrame, vocabulary: Vocabulary) -> str:
    """The template and the tokenizer may each add one, since a rendered prompt skips the latter."""
    if not (start := vocabulary.named.get("bos_token")):
        return ""
    if re.match(rf"(\s*{re.escape(start)}){{2}}", frame.before):
        return f"the chat template writes {start} twice"
    if str(vocabulary.settings.get("wrapping")).startswith(f"{start} {start} "):
        return f"tokenizer.json puts {start} twice before every text"
    return ""


def _ending(
    frame: AnswerFrame, later: AnswerFrame | RenderFailure, markers: dict[int, str]
) -> list[int]:
    """Returns the markers that close every answer or, failing that, those that close the last.

    Phi-3's end token follows only the last, and gpt-oss closes the last with a marker of its own.
    """
    earlier = later.before.partition(_EARLIER.text)[2] if isinstance(later, AnswerFrame) else ""
    for text in (earlier[: shared_length(earlier, frame.after)], frame.after):
        if ends := sorted((text.find(p), -len(p), t) for t, p in markers.items() if p in text):
            return [token for _, _, token in ends]
    return []


def _ignored_end(
    checkpoint: Checkpoint, ending: list[int], markers: dict[int, str], stops: frozenset[int]
) -> str:
    if not (ending and stops.isdisjoint(ending) and configs.predicts_text(checkpoint.config)):
        return ""
    # A base model may ship the template of its chat sibling, and has no turns to end.
    own_end = checkpoint.vocabulary and checkpoint.vocabulary.named.get("eos_token")
    if markers[ending[0]] != own_end and is_published_base(checkpoint.folder):
        return ""
    piece = f"{markers[ending[0]]:.40} (id {ending[0]})"
    return f"turns end with {piece}, but eos_token_id is {sorted(stops)}"
