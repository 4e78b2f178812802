"""Ranks what is already in the store, for ``history`` and the page."""

from collections.abc import Sequence
from dataclasses import replace

from screener.db import results
from screener.db.database import Connection, Database
from screener.db.reading import read
from screener.db.way_back import is_deleted
from screener.judge.entry import Entry
from screener.judge.judgement import Result
from screener.measure.metrics.definition import Metric
from screener.ranking.defaults import default_metrics, default_order, metric_named
from screener.ranking.names import GAP, LOSS
from screener.ranking.notes import notes_on
from screener.ranking.recommendation import Recommendation
from screener.ranking.shipping import recommend
from screener.ranking.standings import Leaderboard

# Each takes a millisecond or two, for which the store is held.
_MOST_RESULTS = 500


def stored_board(
    connection: Connection, latest: Sequence[Result], domain: str | None = None
) -> Leaderboard:
    """Each by the domain that it was screened for, or the one given. With no loss, by the gap."""
    results.check_domain(connection, domain)
    declared = results.domains_declared(connection, [result.id or 0 for result in latest])
    domains = {r.measurement.location.run_key: domain or declared.get(r.id or 0) for r in latest}

    def by_gap(result: Result) -> Metric:
        gap = f"{GAP}{domains[result.measurement.location.run_key]}"
        return metric_named(gap if domain or gap in result.metrics else f"{GAP}math")

    by_loss = default_metrics(latest, domains)
    probed = any(result.probe for result in latest)
    only_words = domain and not any(LOSS + domain in result.metrics for result in latest)
    standings = default_order(latest, by_loss if probed and not only_words else by_gap)
    metric = standings[0].metric if standings else ""
    return Leaderboard(metric, tuple(standings), notes=tuple(notes_on(standings)))


def stored_recommendation(
    database: Database, run_key: str, domain: str | None = None
) -> Recommendation | None:
    """None unless some of the run was probed."""
    with database.reading() as connection:
        ids = results.history_ids(connection, [run_key], _MOST_RESULTS + 1)
        entries = _telling(list(read(connection, ids[-_MOST_RESULTS:])))
        probed = [entry for entry in entries if entry.result.probe]
        if not probed:
            return None
        run = [entry.result for entry in entries]
        base_ids = [entry.base.id for entry in probed if entry.base.id][-1:]
        base = next(iter(results.load(connection, base_ids)), None)
        graver = results.graver(connection, [result.id or 0 for result in run])
    domain = domain or next((entry.domain for entry in reversed(probed) if entry.domain), None)
    metric = default_metrics(run, {run_key: domain})(run[0])
    # With the store closed, since a network disk can hang.
    deleted = {e.measurement.location.key for e in entries if is_deleted(e.measurement.location)}
    found = recommend(run, base, metric, asked=domain is not None, graver=graver, deleted=deleted)
    return replace(found, only_last=len(run)) if found and len(ids) > _MOST_RESULTS else found


def _telling(entries: Sequence[Entry]) -> list[Entry]:
    """For each place, its last save's latest probe, or else whatever is known of that save."""
    by_age = sorted(entries, key=lambda entry: (entry.result.screened_at, entry.result.id or 0))
    saves = {entry.measurement.location.key: entry.measurement.version for entry in by_age}
    kept = {
        entry.measurement.location.key: entry
        for entry in sorted(by_age, key=lambda entry: entry.result.probe is not None)
        if entry.measurement.version == saves[entry.measurement.location.key]
    }
    return sorted(kept.values(), key=lambda entry: entry.position)
