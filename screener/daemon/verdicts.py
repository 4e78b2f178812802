"""Stores a result with its alerts, and judges a run again once its gaps have been filled.

Both happen in the caller's transaction, so a kill loses none of what is owed.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace

from screener.alerts.incidents import update_run
from screener.core.clock import utc_now
from screener.daemon.watches import Watch
from screener.db import run_progress
from screener.db.database import Connection
from screener.db.run_progress import RunProgress
from screener.judge.judgement import Result
from screener.measure.measurement import Measurement
from screener.screening import judging

log = logging.getLogger(__name__)


def record(
    connection: Connection,
    watch: Watch,
    measurement: Measurement,
    base: Result | str,
    *,
    first_scan: bool,
) -> Result:
    """``base`` is the base's result, or why there is none."""
    found, no_base = (base, "") if isinstance(base, Result) else (None, base)
    result = judging.record(connection, measurement, watch.criteria, found, no_base)
    run_key = measurement.location.run_key
    is_backfill = run_progress.note_result(connection, watch.key, run_key, result.id)
    # Quiet backfill changes incidents only through the second look that it has just earned.
    if result.findings or not is_backfill:
        update_run(connection, run_key, watch.route, first_scan=first_scan)
    return result


def needs_second_look(watch: Watch, run: RunProgress) -> bool:
    """When backfill has drained or doubled what is known, which keeps the total cost linear."""
    if run.stale and (run.due == 0 or 2 * run.stale >= run.screened):
        return True
    return run.unscreened == 0 and run.saved_at is not None and has_ended(watch, run) != run.ended


def has_ended(watch: Watch, run: RunProgress) -> bool:
    if run.saved_at is None:
        return run.ended
    return run.unscreened == 0 and utc_now() - run.saved_at >= watch.entry.ended_after


def catch_up(
    connection: Connection, watch: Watch, run_key: str, *, first_scan: bool
) -> list[Result]:
    """Give the run the verdicts of in-order arrival, if it is time. Returns those that changed."""
    run = next(iter(run_progress.load(connection, watch.key, run_key)), None)
    if run is None or not needs_second_look(watch, run):
        return []
    ended = has_ended(watch, run)
    revised = judging.rejudge(connection, run_key, replace(watch.criteria, finished=ended or None))
    run_progress.mark_judged(connection, watch.key, run_key, ended=ended)
    update_run(connection, run_key, watch.route, first_scan=first_scan)
    return revised


def log_verdicts(watch: Watch, results: Iterable[Result], *, revised: bool = False) -> None:
    for result in results:
        rules = ", ".join(finding.rule for finding in result.findings)
        why = result.measurement.unreadable or rules
        verdict = f"{result.verdict} ({why})" if why else result.verdict
        fields = {"source": watch.entry.name, "checkpoint": result.checkpoint}
        log.info(
            "%s, judged again: %s" if revised else "%s: %s",
            result.checkpoint,
            verdict,
            extra=fields | {"verdict": result.verdict},
        )
