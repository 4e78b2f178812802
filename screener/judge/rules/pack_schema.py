"""What a user's policy file may hold."""

from typing import Annotated, Any

from pydantic import Field, FiniteFloat, field_validator

from screener.core.userfiles.schema import Names, Section, Texts, Whole, validate
from screener.core.verdicts import Severity

MAX_RULES = 500


class _Rule(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]
    severity: Severity
    when: Annotated[str, Field(min_length=1)]
    message: str = ""
    causes: str = ""
    advice: str = ""
    in_a_row: Annotated[Whole, Field(ge=1)] = 1
    unless: Names = ()
    enabled: bool = True

    @field_validator("when", mode="before")
    @classmethod
    def _as_sql(cls, when: Any) -> Any:
        if isinstance(when, bool):  # YAML reads a bare `true` before SQL can.
            return str(when)
        return when.strip().rstrip(";") if isinstance(when, str) else when


class _Pack(Section):
    extends: Texts = ()
    domains: Names = ()
    params: dict[str, FiniteFloat] = Field(default_factory=dict)
    rules: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_RULES)


def checked_pack(document: Any, where: str) -> dict[str, Any]:
    return validate(_Pack, _without_blanks(document), where).model_dump(mode="json")


def checked_rule(inherited: dict[str, Any], fields: dict[str, Any], where: str) -> dict[str, Any]:
    return validate(_Rule, inherited | _without_blanks(fields), where).model_dump()


def _without_blanks(section: Any) -> Any:
    """A key with nothing after it, as when every line under it is commented out, is not set."""
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value is not None}
