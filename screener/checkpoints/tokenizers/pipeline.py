"""What a ``tokenizer.json`` does to text besides looking it up, spelled alike for any writer."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import xxhash

from screener.checkpoints.vocabulary import Spelling

# These say nothing of which ids come out, or writers leave them out at will.
_IDLE = ("type", "trim_offsets", "use_regex", "invert")


def merges_digest(merges: bytes) -> str:
    """Equal for ``"a b"`` and ``["a", "b"]``. It is taken from the bytes, as parsing is slow."""
    if b"\\u" in merges:
        merges = msgspec.json.encode(msgspec.json.decode(merges))
    return xxhash.xxh3_64_hexdigest(merges.translate(None, b' \t\r\n[],"'))


def text_steps(part: Any) -> list[str]:
    """Without the step that writes SentencePiece's space mark, which either part may take."""
    return [_spell(step) for step in _steps(part) if Spelling.SENTENCEPIECE not in step.values()]


def wrapping(post_processor: Any) -> str:
    """The tokens that are put around every text, as in ``<s> $A``."""
    templates = (step.get("single") for step in _steps(post_processor))
    parts = [part for each in templates if isinstance(each, list) for part in each]
    tokens = (part.get("SpecialToken") for part in parts if isinstance(part, dict))
    return " ".join(str(t.get("id")) if isinstance(t, dict) else "$A" for t in tokens) or "$A"


def _steps(step: Any) -> Iterator[dict[str, Any]]:
    if isinstance(step, dict) and step.get("type") == "Sequence":
        for inner in (each for part in step.values() if isinstance(part, list) for each in part):
            yield from _steps(inner)
    elif isinstance(step, dict):
        yield step


def _spell(step: dict[str, Any]) -> str:
    options = {key: value for key, value in step.items() if value and key not in _IDLE}
    spelled = json.dumps(options, sort_keys=True) if options else ""
    if len(spelled) > 60:
        spelled = xxhash.xxh3_64_hexdigest(spelled.encode())
    return f"{step.get('type')} {spelled}".strip()
