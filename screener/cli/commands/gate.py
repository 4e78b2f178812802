from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.choices import Format
from screener.core.settings import Settings


@options.takes_settings
def gate(
    settings: Settings,
    source: Annotated[str, Argument(metavar="SOURCE", help="The model or adapter that you trust.")],
    candidates: Annotated[
        list[str],
        Argument(metavar="CANDIDATE...", help="Its merges, conversions and quantizations."),
    ],
    max_kl: options.MaxKlOption = None,
    markdown: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report as Markdown.")
    ] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    model_card: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a section for the model card.")
    ] = None,
    output: options.FormatOption = Format.TABLE,
) -> None:
    """Check that every file of a release matches its source.

    It exits with 1 if one does not, or else with 3 if one could not be read. --base names the
    model that the source was tuned from.
    """
    from screener import api
    from screener.cli.setup import log_to_stderr, with_config
    from screener.reports import page
    from screener.reports import release as reports

    asked = (
        (markdown, reports.as_markdown),
        (junit, reports.junit),
        (model_card, reports.model_card),
    )
    files = [(path, write) for path, write in asked if path]
    for path, _ in files:
        page.check_writable(path)
    log_to_stderr()
    release = api.gate(source, candidates, max_kl=max_kl, **with_config(settings))
    for path, write in files:
        page.write_page(path, write(release))
    reports.print_release(release, output)
    if release.source_faults or any(each.outcome == "fails" for each in release.candidates):
        raise typer.Exit(ExitCode.FLAGGED)
    if not release.passed:
        raise typer.Exit(ExitCode.UNREADABLE)
