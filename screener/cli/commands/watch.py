import os
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from screener.cli import options
from screener.core.choices import Format
from screener.core.settings import Settings


@options.takes_settings
def watch(
    settings: Settings,
    folders: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="The same as --dir.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Default: ./screener.yaml, if there is one.")
    ] = None,
    dirs: Annotated[
        list[str] | None,
        Option(
            "--dir", metavar="PATH", help="A run or runs, on a disk or in a bucket. Repeatable."
        ),
    ] = None,
    orgs: Annotated[
        list[str] | None, Option("--org", metavar="ORG", help="A Hub org. Repeatable.")
    ] = None,
    repos: Annotated[
        list[str] | None, Option("--repo", metavar="ORG/NAME", help="A Hub repo. Repeatable.")
    ] = None,
    once: Annotated[
        bool, Option("--once", help="Screen what is there, send what is due, and exit.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what would be screened and ignored, and exit.")
    ] = False,
    output: Annotated[Format, Option("--format", help="How to print a dry run.")] = Format.TABLE,
    retry: Annotated[
        bool, Option("--retry", help="Try again the checkpoints that failed or were set aside.")
    ] = False,
    every: Annotated[
        str | None, Option(metavar="DURATION", help="Time between polls, such as 30s.")
    ] = None,
    scheduler: options.SchedulerOption = None,
    listen: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve /healthz, /metrics and the live report."),
    ] = None,
    tensorboard: Annotated[
        str | None, Option(metavar="DIR", help="Write results beside the curves in this logdir.")
    ] = None,
    mlflow: Annotated[
        str | None, Option(metavar="EXPERIMENT", help="Log results to MLFLOW_TRACKING_URI.")
    ] = None,
    wandb: Annotated[
        str | None, Option(metavar="[ENTITY/]PROJECT", help="Log results to Weights & Biases.")
    ] = None,
    log_format: Annotated[str | None, Option(metavar="text|json", help="Default: text.")] = None,
) -> None:
    """Screen checkpoints as they are saved, and alert when one is bad."""
    if not (once or dry_run):  # A reload that is asked for during start-up must not end it.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from screener.daemon.launch import configure, launch

    sources = [
        *({"dir": os.path.expanduser(path)} for path in (folders or []) + (dirs or [])),  # noqa: PTH111
        *({"org": org} for org in orgs or ()),
        *({"repo": repo} for repo in repos or ()),
    ]
    given = {**settings, "watch": sources, "every": every, "scheduler": scheduler}
    given |= {"listen": listen, "log_format": log_format, "database": given.pop("db", None)}
    given |= {"tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb}
    given["resources"] = {
        key: given.pop(key) for key in ("device", "threads", "memory") if key in given
    }
    if not dry_run:
        launch(config, given, once=once, retry=retry)
        return
    from screener.daemon.dry_run import show_dry_run

    if not show_dry_run(configure(config, given), output):
        raise Exit(options.ExitCode.UNREADABLE)
