from contextlib import closing
from typing import Annotated

import typer

from screener.cli import options
from screener.core.choices import Format


def history(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's folder or repo. Default: all.")
    ] = None,
    limit: Annotated[
        int, typer.Option(min=0, help="Show only the latest results; 0 shows all.")
    ] = 100,
    domain: options.DomainOption = None,
    output: options.FormatOption = Format.TABLE,
    db: options.DatabaseOption = None,
) -> None:
    """Show stored results in step order, and which of a run's checkpoints to ship."""
    from screener.api import history as read_history
    from screener.cli.setup import database_path
    from screener.db.database import Database
    from screener.db.runs.results import check_domain, fates, is_deleted
    from screener.ranking.stored import stored_recommendation
    from screener.reports.leaderboard import print_recommendation
    from screener.reports.results import print_history
    from screener.reports.tables import print_note

    path = database_path(db)
    results = read_history(run, db=path, limit=limit or None)
    named = sorted({result.measurement.location.run_key for result in results if run})
    with closing(Database(path)) as database:
        with database.reading() as connection:
            check_domain(connection, domain if named else None)
            known = fates(connection, [result.id or 0 for result in results])
        recommendations = [stored_recommendation(database, key, domain) for key in named]
    fate_of = {
        r.id: known.get(r.id or 0) or ("deleted" if is_deleted(r.measurement.location) else None)
        for r in results
    }
    for recommendation in filter(None, recommendations):
        print_recommendation(recommendation, output, gap=False)
    print_history(results, fate_of, output, domain)
    if not results:
        print_note("Nothing has been screened yet.", output)
    elif len(results) == limit:
        print_note(f"These are the latest {limit:,}. Pass --limit 0 for all.", output)
