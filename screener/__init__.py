"""Screens language-model checkpoints. The names in ``__all__`` are the public API.

They load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from screener.api import diff, gate, history, rank, screen
    from screener.core.errors import ScreenerError
    from screener.core.verdicts import Severity, Verdict
    from screener.diffing.changes import Diff
    from screener.diffing.release import Release
    from screener.judge.judgement import Finding, Result
    from screener.ranking.leaderboard import Agreement, Leaderboard, Standing
    from screener.ranking.recommendation import Recommendation

__all__ = [
    "Agreement",
    "Diff",
    "Finding",
    "Leaderboard",
    "Recommendation",
    "Release",
    "Result",
    "ScreenerError",
    "Severity",
    "Standing",
    "Verdict",
    "diff",
    "gate",
    "history",
    "rank",
    "screen",
]

_MODULES = ("core.errors", "core.verdicts", "judge.judgement", "ranking.leaderboard", "api")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(import_module(f"screener.{module}"), name, None):
                return found
    raise AttributeError(f"module 'screener' has no attribute {name!r}")
