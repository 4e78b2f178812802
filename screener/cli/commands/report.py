from pathlib import Path
from typing import Annotated

import typer

from screener.cli import options


def report(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Default: all runs.")
    ] = None,
    html: Annotated[
        Path, typer.Option("--html", "--output", "-o", metavar="FILE", help="Where to write it.")
    ] = Path("screener-report.html"),
    domain: options.DomainOption = None,
    db: options.DatabaseOption = None,
) -> None:
    """Write the stored results as one self-contained HTML page."""
    from screener.cli.setup import database_path
    from screener.db.database import Database
    from screener.reports.page import render_store, write_page

    write_page(html, render_store(Database(database_path(db)), runs or (), domain))
    print(html)
