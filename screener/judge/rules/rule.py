"""One rule of a policy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from screener.core.verdicts import Severity
from screener.judge.rules import conditions, messages
from screener.judge.rules.names import SCOPES, Name

_PLAIN_NAME = re.compile(rf"\b({'|'.join(SCOPES)})\.(\w+)")
_NULL_TESTED = re.compile(rf"{_PLAIN_NAME.pattern}\s+is\s+(?:null|distinct)\b")


@dataclass(frozen=True)
class Rule:
    name: str
    severity: Severity
    when: str
    message: str = ""
    causes: str = ""
    advice: str = ""
    in_a_row: int = 1
    unless: Sequence[str] = ()
    """Rules that say the same thing better: when one of them fires, this one does not."""
    enabled: bool = True
    built_in: bool = field(default=False, compare=False)
    """Such a rule is checked by the test suite, which spares every start a tenth of a second."""

    @cached_property
    def names(self) -> tuple[Name, ...]:
        """What its condition refers to."""
        if self.built_in:
            return tuple(dict.fromkeys(Name(*found) for found in _PLAIN_NAME.findall(self.when)))
        return conditions.names_in(self.when)

    @cached_property
    def needed_names(self) -> tuple[Name, ...]:
        """Those whose lack can leave it undecided, unlike one that is tested for NULL."""
        tested = {Name(*found) for found in _NULL_TESTED.findall(self.when.lower())}
        return tuple(name for name in self.names if name not in tested)

    @property
    def text_names(self) -> list[Name]:
        texts = (self.message, self.causes, self.advice)
        return [name for text in texts for name in messages.names_in(text)]
