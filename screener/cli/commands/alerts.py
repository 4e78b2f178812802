from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from screener.cli import options
from screener.core.choices import Format
from screener.core.errors import UsageError

if TYPE_CHECKING:
    from screener.db.database import Database


def alerts(
    number: Annotated[
        int | None, typer.Argument(metavar="[ID]", help="Show the details of this incident.")
    ] = None,
    accept: Annotated[
        bool | None,
        typer.Option(
            "--accept/--unaccept", help="Say that the change is meant, or take that back."
        ),
    ] = None,
    silence: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Mute its run for this long, such as 1d.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a self-contained page.")
    ] = None,
    only_open: Annotated[
        bool, typer.Option("--open", help="List only the open incidents.")
    ] = False,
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
    """List incidents, or show, accept or silence one. Or send a test message."""
    from contextlib import closing

    from screener.alerts.receivers.table import RECEIVERS
    from screener.cli.setup import database_path
    from screener.db.database import Database

    if number is None and (accept is not None or silence or html):
        raise UsageError("Name the incident, as in `screener alerts 3 --accept`.")
    if number is not None and (only_open or test or discard):
        raise UsageError("--open, --test and --discard take no incident's ID.")
    if test:
        _send_tests(config, output)
        return
    if discard is not None and discard not in (names := [kind.name for kind in RECEIVERS]):
        raise UsageError(f"--discard takes one of {', '.join(names)}, not {discard!r:.60}.")
    if config and not db:
        from screener.daemon.config import load_config

        db = load_config(config).database
    with closing(Database(database_path(db))) as database:
        if number is not None:
            _respond(database, number, accept, silence, output)
            if html or (accept is None and silence is None):
                _show(database, number, html, output)
            return
        from screener.alerts.listing import incident_rows
        from screener.db.alerts import outbox
        from screener.reports.incidents import print_incidents
        from screener.reports.tables import print_note

        rows = incident_rows(database, only_open=only_open)
        with database.reading() as connection:
            backlog = outbox.backlog(connection)
        if discard is None:
            print_incidents(rows, backlog, output)
            return
        with database.transaction() as connection:
            dropped = outbox.discard_waiting(connection, discard)
        print_note(f"Messages for {discard} dropped: {dropped:,}.", output)


def _respond(
    database: "Database", number: int, accept: bool | None, silence: str | None, output: Format
) -> None:
    if accept is None and silence is None:
        return
    from screener.alerts import responses
    from screener.daemon.lock import daemon_is_running
    from screener.db.alerts import incidents
    from screener.reports.tables import print_note

    length, notes = None if silence is None else options.duration("--silence", silence), []
    database.require()
    with database.transaction() as connection:
        incident = incidents.load(connection, number)
        if accept is not None:
            responses.accept(connection, incident, accepted=accept)
            done, report = "accepted" if accept else "no longer accepted", incident.report
            is_running = database.path and daemon_is_running(database.path)
            notes += [
                f"Incident {number} is {done}: {report.findings[0].headline}.",
                f"The daemon judges the run again from {report.first_bad}, "
                + ("shortly." if is_running else "when it next starts."),
            ]
        if length:
            added = responses.silence(connection, incident, length)
            until = f"{added.expires_at:%Y-%m-%d %H:%M} UTC"
            notes.append(f"Silence {added.id} covers {incident.subject} until {until}.")
    for note in notes:
        print_note(note, output)


def _show(database: "Database", number: int, html: Path | None, output: Format) -> None:
    from screener.reports.incident_detail import read_incident_detail
    from screener.reports.incidents import print_incident_detail

    detail = read_incident_detail(database, number)
    if html:
        from screener.reports.page import render_incident, write_page

        write_page(html, render_incident(detail))
    print_incident_detail(detail, output)


def _send_tests(config: Path | None, output: Format) -> None:
    import sys
    from contextlib import redirect_stdout

    from screener.alerts.receivers.receiver import DeliveryError, Setup
    from screener.alerts.receivers.table import Receivers
    from screener.daemon.config import DEFAULT_PATH, Config, load_config
    from screener.db.alerts.outbox import Delivery, Event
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
