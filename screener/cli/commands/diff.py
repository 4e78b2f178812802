from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.choices import Format
from screener.core.errors import UsageError
from screener.core.settings import Settings


@options.takes_settings
def diff(
    settings: Settings,
    a: Annotated[str, Argument(metavar="A", help="The checkpoint before the change.")],
    b: Annotated[str, Argument(metavar="B", help="The checkpoint after it, in any format.")],
    same: Annotated[bool, Option("--same", help="Exit 1 unless the two behave alike.")] = False,
    max_kl: options.MaxKlOption = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    output: options.FormatOption = Format.TABLE,
) -> None:
    """Show what changed between two checkpoints.

    B is judged with A as its base. --base is the model that A was tuned from, and supplies what
    either lacks. Measurements are stored and reused, and no verdict is.
    """
    from screener import api
    from screener.cli.setup import log_to_stderr, with_config
    from screener.diffing.changes import check_max_kl
    from screener.reports import page
    from screener.reports.diff import print_diff, render_diff

    if max_kl is not None and not same:
        raise UsageError("--max-kl goes with --same.")
    check_max_kl(max_kl)
    if html:
        page.check_writable(html)
    log_to_stderr()
    found = api.diff(a, b, **with_config(settings))
    objections = found.objections(max_kl) if same else None
    if html:
        page.write_page(html, render_diff(found, objections))
    print_diff(found, objections, output)
    if objections:
        raise typer.Exit(ExitCode.FLAGGED)
