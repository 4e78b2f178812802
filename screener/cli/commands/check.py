from enum import StrEnum
from typing import Annotated

import typer

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.choices import Format
from screener.core.settings import Settings


class FailOn(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"


@options.takes_settings
def check(
    settings: Settings,
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET...",
            help="A checkpoint or run folder, a weights file, or org/name[@revision][:subfolder].",
        ),
    ],
    fail_on: Annotated[
        FailOn, typer.Option(help="The mildest verdict that gives exit code 1.")
    ] = FailOn.CRITICAL,
    earlier: Annotated[
        bool, typer.Option(help="Also screen up to three earlier saves of the run, as its history.")
    ] = True,
    output: options.FormatOption = Format.TABLE,
) -> None:
    """Screen and judge checkpoints.

    Exit code: 0 fine, 1 critical, 2 wrong usage, 3 could not be read or run.
    """
    from screener.cli.setup import log_to_stderr, with_config
    from screener.measure.metrics.forward import FAILURES
    from screener.reports.results import print_results
    from screener.screening.one_off import open_one_off

    log_to_stderr()
    with open_one_off(with_config(settings)) as one_off:
        results = one_off.screen_targets(targets, earlier=earlier)
        if output is Format.TABLE:
            results = [one_off.resumable(result) for result in results]
    print_results(results, output, settings.get("domain"))

    verdicts = {result.verdict.value for result in results}
    if verdicts & {FailOn.CRITICAL.value, fail_on.value}:
        raise typer.Exit(ExitCode.FLAGGED)
    # Most critical faults need the forward pass, so without it a model has not passed.
    grounds = {c.metric for result in results for f in result.findings for c in f.comparisons}
    if "unreadable" in verdicts or not grounds.isdisjoint(FAILURES):
        raise typer.Exit(ExitCode.UNREADABLE)
