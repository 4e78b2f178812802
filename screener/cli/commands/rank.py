import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.choices import Format
from screener.core.settings import Settings

Patterns = list[str] | None

log = logging.getLogger(__name__)


@options.takes_settings
def rank(
    settings: Settings,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="Checkpoints, run folders or Hub repos."),
    ] = None,
    org: Annotated[
        list[str] | None, Option(metavar="ORG", help="A Hub org or user. Repeatable.")
    ] = None,
    include: Annotated[Patterns, Option(metavar="GLOB", help="Only names that match.")] = None,
    exclude: Annotated[Patterns, Option(metavar="GLOB", help="No names that match.")] = None,
    branches: Annotated[
        Patterns, Option(metavar="GLOB", help="Also the org's branches and tags that match.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Skip the org's larger models, such as 20GB.")
    ] = None,
    by: Annotated[
        str | None,
        Option(
            metavar="METRIC",
            help="The metric to rank by. Default: the loss on your task, or on chat or prose.",
        ),
    ] = None,
    top: Annotated[
        int | None, Option(metavar="N", min=1, help="Probe only the N likeliest to lead.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="PARAMETERS", help="How much to probe: 200B, or all. Default for orgs: 50B."
        ),
    ] = None,
    scores: Annotated[
        Path | None,
        Option(metavar="PATH", help="Real scores: a CSV, or lm-evaluation-harness results."),
    ] = None,
    score_name: Annotated[
        str | None, Option(metavar="NAME", help="The column or task/metric, if there are several.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    output: options.FormatOption = Format.TABLE,
    scheduler: options.SchedulerOption = None,
) -> None:
    """Order checkpoints or a whole org by measured loss, and say which of a run to ship."""
    from screener import api
    from screener.cli.setup import log_to_stderr, with_config
    from screener.reports.leaderboard import print_leaderboard

    if html:
        from screener.reports import page  # Slow to import.

        page.check_writable(html)
    log_to_stderr()
    settings = with_config(settings)
    try:
        board = api.rank(
            targets or (),
            org=org or (),
            include=include or (),
            exclude=exclude or (),
            branches=branches or (),
            max_size=max_size,
            by=by,
            top=top,
            budget=budget,
            scores=scores,
            score_name=score_name,
            scheduler=scheduler,
            **settings,
        )
    except KeyboardInterrupt:
        if settings["db"]:
            log.info("Stopped. Run it again to go on from what is stored.")
        raise
    if html:  # It goes first, because a closed pipe ends the command as it prints.
        page.write_page(html, page.render_leaderboard(board))
    print_leaderboard(board, output)
    if all(standing.result.measurement.unreadable for standing in board.standings):
        raise typer.Exit(ExitCode.UNREADABLE)
