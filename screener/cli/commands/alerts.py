from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from screener.cli import options
from screener.reports.formats import Format


class Destination(StrEnum):
    SLACK = "slack"
    WEBHOOK = "webhook"


def alerts(
    only_open: Annotated[bool, typer.Option("--open", help="Leave out resolved ones.")] = False,
    test: Annotated[
        bool, typer.Option("--test", help="Send a test message to each destination and channel.")
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Take the channels and the database from it. Default: screener.yaml.",
        ),
    ] = None,
    discard: Annotated[
        Destination | None, typer.Option(help="Drop the messages that wait for this destination.")
    ] = None,
    output: options.FormatOption = Format.TABLE,
    db: options.DatabaseOption = None,
) -> None:
    """List incidents and whether they were delivered, or send a test message."""
    from contextlib import closing

    from screener.cli.setup import database_path
    from screener.db.database import Database

    if test:
        _send_tests(config, output)
        return
    if config and not db:
        from screener.daemon.config import load_config

        db = load_config(config).database
    with closing(Database(database_path(db))) as database:
        from screener.alerts.listing import incident_rows
        from screener.db import outbox
        from screener.reports.incidents import print_incidents
        from screener.reports.tables import print_note

        with database.reading() as connection:
            rows = incident_rows(connection, only_open=only_open)
            backlog = outbox.backlog(connection)
        if discard is None:
            print_incidents(rows, backlog, output)
            return
        with database.transaction() as connection:
            dropped = outbox.discard_waiting(connection, discard.value)
        print_note(f"Messages for {discard} dropped: {dropped:,}.", output)


def _send_tests(config: Path | None, output: Format) -> None:
    import sys
    from contextlib import redirect_stdout

    from screener.alerts.routing import Destinations
    from screener.alerts.sending import send_tests
    from screener.daemon.config import DEFAULT_PATH, Config, load_config
    from screener.reports.tables import Column, print_note, print_rows

    path = config or DEFAULT_PATH
    settings = load_config(path) if config or path.is_file() else Config()
    destinations = Destinations.from_environment(settings.channel)
    with redirect_stdout(sys.stderr):
        outcomes = send_tests(destinations, [entry.channel for entry in settings.entries] or [None])
    rows = [
        {"destination": name, "result": "failed" if error else "ok", "error": error}
        for name, error in outcomes.items()
    ]
    print_rows(rows, [Column("destination"), Column("result"), Column("error")], output)
    if "console" in outcomes:
        print_note("Slack is not set up. Set SLACK_WEBHOOK_URL or SLACK_BOT_TOKEN.", output)
    if any(outcomes.values()):
        raise typer.Exit(options.ExitCode.FLAGGED)
