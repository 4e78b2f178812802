import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.depth import Depth
from screener.reports.formats import Format

Patterns = list[str] | None

log = logging.getLogger(__name__)


def rank(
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
    domain: options.DomainOption = None,
    by: Annotated[
        str | None, Option(metavar="METRIC", help="Default: the domain's gap, or math's.")
    ] = None,
    depth: Annotated[
        Depth | None, Option(help="How much to read. Default: embeddings, or what --by needs.")
    ] = None,
    top: Annotated[
        int | None, Option(metavar="N", min=1, help="Probe each tokenizer family's first N.")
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
    base: options.BaseOption = None,
    output: options.FormatOption = Format.TABLE,
    db: options.DatabaseOption = None,
    policy: options.PolicyOption = None,
    device: options.DeviceOption = "auto",
    reference_text: options.ReferenceTextOption = None,
    domain_tokens: options.DomainTokensOption = None,
    scheduler: options.SchedulerOption = None,
) -> None:
    """Make a leaderboard of checkpoints, or of a whole org."""
    from screener import api
    from screener.cli.setup import narrate, results_path
    from screener.reports.leaderboard import print_leaderboard

    if html:
        from screener.reports import page  # Slow to import.

        page.check_writable(html)
    narrate()
    store = results_path(db)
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
            scores=scores,
            score_name=score_name,
            scheduler=scheduler,
            base=base,
            domain=domain,
            depth=depth,
            db=store,
            policy=policy or (),
            device=device,
            reference_text=options.domain_files("--reference-text", reference_text),
            domain_tokens=options.domain_files("--domain-tokens", domain_tokens),
        )
    except KeyboardInterrupt:
        if store:
            log.info("Stopped. Run it again to go on from what is stored.")
        raise
    print_leaderboard(board, output)
    if html:
        page.write_page(html, page.render_leaderboard(board))
    if all(standing.result.measurement.unreadable for standing in board.standings):
        raise typer.Exit(ExitCode.UNREADABLE)
