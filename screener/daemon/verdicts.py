"""Judges a watched run when it is due, and keeps its incidents in step.

Both happen in the caller's transaction, so a kill loses neither a verdict nor its alert.
"""

import logging
from collections.abc import Collection
from datetime import datetime

from screener.alerts.incidents import follow_saves, update_run
from screener.daemon.watches import Watch
from screener.db.alerts import outbox
from screener.db.database import Connection
from screener.db.runs import results
from screener.db.runs.run_states import RunState
from screener.db.work import queue, watched
from screener.db.work.watched import RunProgress
from screener.judge.judgement import Result
from screener.screening.ledger import Progress

log = logging.getLogger(__name__)


def is_due(connection: Connection, watch: Watch, run: RunProgress, state: RunState) -> bool:
    if watch.ledger.owes(state):
        return run.due == 0 or not watch.ledger.should_wait(connection, state)
    return run.unscreened == 0 and _has_ended(watch, run, state, connection.now) != state.ended


def catch_up(
    connection: Connection, watch: Watch, run_key: str, *, first_scan: bool, now: bool = False
) -> Progress:
    """Judge some of the run, if that is due or is wanted ``now``. Call it again until done."""
    ledger = watch.ledger
    run = next(iter(watched.load_run_progress(connection, watch.key, run_key)), None)
    state = ledger.state(connection, run_key)
    if run is None or state == RunState() or not (now or is_due(connection, watch, run, state)):
        return Progress()
    results.note_gone(connection, ledger.owner, [run_key])
    ended = _has_ended(watch, run, state, connection.now)
    progress = ledger.judge(connection, run_key, state, ended=ended)
    if ended and not state.ended:  # Only now is its last save known to be the last.
        last = (new for _, new in progress.judged if new.finished and new.wants_line and new.origin)
        queue.screen_again(connection, watch.key, [e.measurement.location.key for e in last])
    if progress.done:
        # A changed policy may find much at once in old runs, as a first scan does.
        in_digest = first_scan or state.criteria not in ("", ledger.criteria.digest)
        run_id, uneventful = ledger.run(run_key), progress.uneventful
        update_run(connection, run_id, watch.route, first_scan=in_digest, uneventful=uneventful)
    return progress


def saves_changed(connection: Connection, watch: Watch, run_keys: Collection[str]) -> bool:
    """Call this after a poll, with the runs that it found changed. Returns whether mail waits."""
    if run_keys:
        results.note_gone(connection, watch.ledger.owner, run_keys)
    follow_saves(connection, watch.ledger.owner, run_keys)
    return outbox.has_new(connection)


def log_verdicts(watch: Watch, progress: Progress) -> list[Result]:
    """Log the verdicts that are new or have changed, and return the new results."""
    new = []
    for before, after in progress.judged:
        result, is_new = after.result, before.memory is None
        if not is_new and result.findings == before.result.findings:
            continue
        why = result.measurement.unreadable or ", ".join(each.rule for each in result.findings)
        fields = {"source": watch.entry.name, "checkpoint": result.checkpoint}
        log.info(
            "%s: %s" if is_new else "%s, judged again: %s",
            result.checkpoint,
            f"{result.verdict} ({why})" if why else result.verdict,
            extra=fields | {"verdict": result.verdict},
        )
        new += [result] if is_new else []
    return new


def _has_ended(watch: Watch, run: RunProgress, state: RunState, now: datetime) -> bool:
    if run.saved_at is None:
        return state.ended
    # Polls on a cron schedule may be days apart, and a run is idle only as far as one has seen.
    seen_at = (run.scanned_at or run.saved_at) if watch.entry.cron else now
    is_idle = seen_at - run.saved_at >= watch.entry.ended_after
    return is_idle and (state.ended or run.unscreened == 0)
