"""One self-contained HTML page: no request leaves it, and every name in it is escaped."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryFile

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from screener.core.errors import UsageError
from screener.core.text import printable
from screener.core.verdicts import Verdict
from screener.db.database import Database
from screener.db.overview import MAX_CHARTED_RUNS, RunHistory, overview
from screener.ranking.standings import Leaderboard
from screener.ranking.stored import stored_board
from screener.reports import charts
from screener.reports.leaderboard import expected_sign
from screener.reports.results import unchecked_notes

_MAX_HISTOGRAMS = 24
_WORST_FIRST = (Verdict.CRITICAL, Verdict.UNREADABLE, Verdict.WARNING, Verdict.OK)


def render_leaderboard(board: Leaderboard) -> str:
    verdicts = [standing.result.verdict for standing in board.standings]
    is_cut = len(board.runs) == MAX_CHARTED_RUNS
    omitted = f"At most {MAX_CHARTED_RUNS} runs are charted." if is_cut else ""
    return _render("Leaderboard", board, verdicts, board.runs, omitted)


def render_store(database: Database, runs: Sequence[str] = (), domain: str | None = None) -> str:
    """Each run's latest checkpoint on the leaderboard, and the longer runs' history below it."""
    with database.reading() as connection:
        stored = overview(connection, runs)
        board = stored_board(connection, stored.latest, domain)
    verdicts = [run.verdict for run in stored.runs]
    return _render("Each run's latest checkpoint", board, verdicts, stored.charted, stored.omitted)


def check_writable(path: Path) -> None:
    """Refuse a path before the work that the page reports on, and leave it as it was."""
    with _explain_write_errors(path):
        if path.exists():
            path.open("a").close()
        else:
            TemporaryFile(dir=path.parent).close()


def write_page(path: Path, page: str) -> None:
    with _explain_write_errors(path):
        path.write_text(page, encoding="utf-8")


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("screener.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(name)


def _render(
    heading: str,
    board: Leaderboard,
    counted: Sequence[Verdict],
    runs: Sequence[RunHistory],
    omitted: str,
) -> str:
    assets = files("screener.reports") / "templates"
    script = (assets / "sort.js").read_text(encoding="utf-8")
    results = [standing.result for standing in board.standings]
    verdicts = Counter(counted)
    flagged = [result for result in results if result.verdict is not Verdict.OK]
    return template("page.html").render(
        heading=heading,
        made_at=datetime.now(UTC),
        board=board,
        groups=board.lists,
        verdicts=[(verdict, verdicts[verdict]) for verdict in Verdict if verdicts[verdict]],
        flagged=sorted(flagged, key=lambda result: _WORST_FIRST.index(result.verdict)),
        worst_first=_WORST_FIRST,
        runs=[
            (run, entries, charts.trends(entries, run.first_bad and run.last_good))
            for run, entries in runs
        ],
        histograms=[r for r in results if any(r.measurement.description.cosine_histogram)],
        max_histograms=_MAX_HISTOGRAMS,
        widths=charts.epsilon_against_width(results),
        notes=[*unchecked_notes(results, rules=False), *board.notes],
        omitted=omitted,
        expected_sign=expected_sign,
        style=(assets / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
