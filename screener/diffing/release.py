"""A whole release: a source, and the files that should each behave as it does."""

from dataclasses import dataclass
from typing import Any

from screener.core.errors import ScreenerError, UsageError
from screener.core.settings import Settings
from screener.core.verdicts import Severity
from screener.diffing.changes import Diff, check_max_kl


@dataclass(frozen=True)
class Candidate:
    name: str
    diff: Diff | None
    """None if it could not be read."""
    objections: tuple[str, ...]

    @property
    def outcome(self) -> str:
        return "unreadable" if self.diff is None else "fails" if self.objections else "passes"


@dataclass(frozen=True)
class Release:
    source: str
    candidates: tuple[Candidate, ...]

    @property
    def diffs(self) -> list[Diff]:
        return [each.diff for each in self.candidates if each.diff]

    @property
    def source_faults(self) -> list[str]:
        """A faithful copy of a broken model must not be released either."""
        findings = self.diffs[0].a.findings if self.diffs else ()
        return [each.message for each in findings if each.severity is Severity.CRITICAL]

    @property
    def passed(self) -> bool:
        return not (self.source_faults or any(each.objections for each in self.candidates))

    def to_json(self) -> dict[str, Any]:
        """The object that ``--format json`` prints."""
        candidates = [
            {"name": each.name, "outcome": each.outcome, "objections": each.objections}
            | {"notes": each.diff.notes if each.diff else ()}
            | {"diff": each.diff and each.diff.to_json()}
            for each in self.candidates
        ]
        source = {"source": self.source, "source_faults": self.source_faults}
        return {"passed": self.passed, **source, "candidates": candidates}


def check_release(
    source: str, candidates: list[str], settings: Settings, max_kl: float | None
) -> Release:
    """Raises ScreenerError only for the source. An unreadable candidate stops no other."""
    from screener.diffing.comparison import open_comparer

    if not candidates:
        raise UsageError("A release needs at least one candidate to compare with its source.")
    check_max_kl(max_kl)
    checked = []
    with open_comparer(source, settings) as comparer:
        for name in dict.fromkeys(candidates):
            try:
                diff = comparer.compare(name)
                lacking = (f"it has no {part} of its own" for part in diff.lacking)
                checked.append(Candidate(name, diff, (*lacking, *diff.objections(max_kl))))
            except ScreenerError as error:
                checked.append(Candidate(name, None, (str(error),)))
    return Release(source, tuple(checked))
