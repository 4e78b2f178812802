"""What a user's policy file may hold."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, FiniteFloat

from screener.core.userfiles.schema import Names, Section, Texts, Whole, validate
from screener.core.verdicts import Severity
from screener.judge.rules.rule import Role

MAX_RULES = 500


def _as_sql(text: Any) -> Any:
    if isinstance(text, bool | int | float):  # YAML reads a bare `true` before SQL can.
        return str(text)
    return text.strip().rstrip(";") if isinstance(text, str) else text


_Expression = Annotated[str, BeforeValidator(_as_sql), Field(min_length=1)]


class _Rule(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]
    severity: Severity
    when: _Expression
    message: str = ""
    causes: str = ""
    advice: str = ""
    in_a_row: Annotated[Whole, Field(ge=1)] = 1
    role: Role | None = None
    unless: Names = ()
    enabled: bool = True


RULE_KEYS = _Rule.model_fields.keys()


class _Pack(Section):
    extends: Texts = ()
    domains: Names = ()
    params: dict[str, FiniteFloat] = Field(default_factory=dict)
    meanings: dict[str, str] = Field(default_factory=dict)
    define: dict[str, _Expression] = Field(default_factory=dict, max_length=MAX_RULES)
    ladders: dict[str, list[Names]] = Field(default_factory=dict, max_length=MAX_RULES)
    rules: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_RULES)


def checked_pack(document: Any, where: str) -> dict[str, Any]:
    return validate(_Pack, _without_blanks(document), where).model_dump(exclude_unset=True)


def checked_rule(inherited: dict[str, Any], keys: dict[str, Any], where: str) -> dict[str, Any]:
    return validate(_Rule, inherited | _without_blanks(keys), where).model_dump(exclude_unset=True)


def _without_blanks(section: Any) -> Any:
    """A key with nothing after it, as when every line under it is commented out, is not set."""
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value is not None}
