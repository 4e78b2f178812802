"""Whether it calls a tool, the right one and with the right argument, under its own template."""

from collections.abc import Iterator

from screener.core.errors import UnsupportedError
from screener.measure.exam.items import Ability, Examinee, Item

NO_TOOLS = "its chat template takes no tools"

_REQUESTS = (
    ("Is it raining in Lima?", "weather", "city", "Lima"),
    ("What do Nokia shares cost?", "stock", "company", "Nokia"),
    ("Do I need a coat in Oslo?", "weather", "city", "Oslo"),
    ("How is Siemens trading?", "stock", "company", "Siemens"),
)
_PROSE = ("The", "I", "Sure", "To", "It", "Yes", "As")
_OTHER_VALUES = ("London", "Apple", "city", "string")


def _items(examinee: Examinee) -> Iterator[Item]:
    from screener.measure.chat.template import AnswerFrame  # Listing the abilities needs no numpy.
    from screener.measure.chat.tools import Call, written_calls

    calls = tuple(Call(*each) for each in _REQUESTS)
    if not (examinee.template and (written := written_calls(examinee.template, calls))):
        raise UnsupportedError(NO_TOOLS)
    for call, (before, text) in zip(calls, written, strict=True):
        other_tools = {each.tool for each in calls} - {call.tool}
        up_to_tool, up_to_value = (text.partition(part)[0] for part in (call.tool, call.value))
        choices = {
            "call": _PROSE,
            "tool": tuple(up_to_tool + each for each in sorted(other_tools)),
            "argument": tuple(up_to_value + each for each in _OTHER_VALUES),
        }
        for part, wrong in choices.items():
            yield Item(AnswerFrame(before), (text,), wrong, name=f"{call.question} {part}")


ABILITY = Ability(
    "tool_calls",
    "tool calls",
    "its chance of choosing to call a tool, the right tool and the right argument",
    _items,
    share=280,
    fewest=6,
    lost_if=NO_TOOLS,
    for_chat=True,
    suspects="Tool calls suffer from a changed chat template, or from data with no calls in it.",
    guess=0.25,
)
