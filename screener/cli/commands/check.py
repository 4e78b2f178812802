from enum import StrEnum
from typing import Annotated

import typer

from screener.cli import options
from screener.cli.options import ExitCode
from screener.core.depth import Depth
from screener.reports.formats import Format


class FailOn(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"


def check(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar="TARGET...",
            help="A checkpoint or run folder, a weights file, or org/name[@revision][:subfolder].",
        ),
    ],
    base: options.BaseOption = None,
    domain: options.DomainOption = None,
    depth: options.DepthOption = Depth.PROBE,
    fail_on: Annotated[
        FailOn, typer.Option(help="The mildest verdict that gives exit code 1.")
    ] = FailOn.CRITICAL,
    output: options.FormatOption = Format.TABLE,
    db: options.DatabaseOption = None,
    policy: options.PolicyOption = None,
    device: options.DeviceOption = "auto",
    reference_text: options.ReferenceTextOption = None,
    domain_tokens: options.DomainTokensOption = None,
    input_tensor: options.InputTensorOption = None,
    output_tensor: options.OutputTensorOption = None,
) -> None:
    """Screen and judge checkpoints.

    Exit code: 0 fine, 1 critical, 2 wrong usage, 3 unreadable.
    """
    from screener.cli.setup import narrate, results_path
    from screener.reports.results import print_results
    from screener.screening.session import open_screener

    narrate()
    with open_screener(
        base=base,
        domain=domain,
        depth=depth,
        db=results_path(db),
        policy=policy or (),
        device=device,
        reference_text=options.domain_files("--reference-text", reference_text),
        domain_tokens=options.domain_files("--domain-tokens", domain_tokens),
        input_tensor=input_tensor,
        output_tensor=output_tensor,
    ) as screener:
        results = screener.screen_targets(targets)
    print_results(results, output, domain)

    verdicts = {result.verdict.value for result in results}
    if verdicts & {FailOn.CRITICAL.value, fail_on.value}:
        raise typer.Exit(ExitCode.FLAGGED)
    if "unreadable" in verdicts:
        raise typer.Exit(ExitCode.UNREADABLE)
