from pathlib import Path
from typing import Annotated

import typer

from screener.cli import options
from screener.core.errors import UsageError
from screener.reports.formats import Format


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
        str | None,
        typer.Option(metavar="NAME", help="Drop the messages that wait for it, such as slack."),
    ] = None,
    output: options.FormatOption = Format.TABLE,
    db: options.DatabaseOption = None,
) -> None:
    """List incidents and whether they were delivered, or send a test message."""
    from contextlib import closing

    from screener.alerts.receivers.table import RECEIVERS
    from screener.cli.setup import database_path
    from screener.db.database import Database

    if test:
        _send_tests(config, output)
        return
    if discard is not None and discard not in (names := [kind.name for kind in RECEIVERS]):
        raise UsageError(f"--discard takes one of {', '.join(names)}, not {discard!r:.60}.")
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
            dropped = outbox.discard_waiting(connection, discard)
        print_note(f"Messages for {discard} dropped: {dropped:,}.", output)


def _send_tests(config: Path | None, output: Format) -> None:
    import sys
    from contextlib import redirect_stdout

    from screener.alerts.receivers.receiver import DeliveryError, Setup
    from screener.alerts.receivers.table import Receivers
    from screener.daemon.config import DEFAULT_PATH, Config, load_config
    from screener.db.outbox import Delivery, Event
    from screener.reports.tables import Column, print_note, print_rows

    path = config or DEFAULT_PATH
    settings = load_config(path) if config or path.is_file() else Config()
    receivers, event = Receivers(Setup(settings.channel)), Event("test", "screener")
    rows: list[dict[str, str | None]] = []
    for receiver, channel in receivers.addresses([e.channel for e in settings.entries] or [None]):
        name = f"{receiver.name} {channel or ''}".strip()
        try:
            with redirect_stdout(sys.stderr):
                receiver.send(event, Delivery(event.id, receiver.name, channel))
            rows.append({"destination": name, "result": "ok", "error": None})
        except DeliveryError as error:
            rows.append({"destination": name, "result": "failed", "error": str(error)})
    print_rows(rows, [Column("destination"), Column("result"), Column("error")], output)
    if "console" in receivers.names:
        print_note("Slack is not set up. Set SLACK_WEBHOOK_URL or SLACK_BOT_TOKEN.", output)
    if any(row["error"] for row in rows):
        raise typer.Exit(options.ExitCode.FLAGGED)
