"""Stores verdicts as given and updates incidents, as the daemon does after each screening."""

from datetime import UTC, datetime

from screener.alerts.incidents import end_first_scan, update_run
from screener.alerts.routing import Route
from screener.core.verdicts import Severity, Verdict
from screener.db import incidents, outbox, results
from screener.judge.judge import unreadable_finding
from screener.judge.judgement import Comparison, Finding, Result
from tests.support.measurements import measured

COLLAPSED = Finding(
    "collapsed",
    Severity.CRITICAL,
    "Hidden states have collapsed.",
    (Comparison("hidden_dispersion", 0.05, "peak", 0.31, "sft/checkpoint-100"),),
    causes="The learning rate is too high.",
    advice="Resume with a lower one.",
)
LOSS_ROSE = Finding("loss_rose", Severity.WARNING, "Loss is 12% above its best.")
NONFINITE = Finding("nonfinite", Severity.CRITICAL, "3 values are NaN.")


class Verdicts:
    def __init__(self, database):
        self.database = database
        self.route = Route("runs")

    def forget(self):
        with self.database.transaction() as connection:
            tables = "SELECT table_name FROM duckdb_tables() WHERE table_name <> 'migrations'"
            for (table,) in connection.execute(tables).fetchall():
                connection.execute(f"DELETE FROM {table}")

    def screen(self, step, *findings, undecided=(), first_scan=False, route=None, **given):
        """Screening the same step again, with other findings, is what rejudging does."""
        dispersion = 0.05 if COLLAPSED in findings else 0.31
        measurement = measured(step, **{"hidden_dispersion": dispersion} | given)
        verdict = Verdict(findings[0].severity.value) if findings else Verdict.OK
        if measurement.unreadable:
            verdict, findings = Verdict.UNREADABLE, (unreadable_finding(measurement.unreadable),)
        reasons = dict.fromkeys(undecided, "no value")
        result = Result(measurement, verdict, datetime.now(UTC), findings, reasons)
        with self.database.transaction() as connection:
            results.save(connection, result)
            key = measurement.location.run_key
            update_run(connection, key, route or self.route, first_scan=first_scan)

    def end_first_scan(self):
        with self.database.transaction() as connection:
            end_first_scan(connection, self.route)

    @property
    def events(self):
        with self.database.reading() as connection:
            ids = connection.execute("SELECT id FROM events ORDER BY position").fetchall()
            return [outbox.load(connection, event_id) for (event_id,) in ids]

    @property
    def told(self):
        return [event.type for event in self.events]

    @property
    def incidents(self):
        with self.database.reading() as connection:
            return incidents.listed(connection)
