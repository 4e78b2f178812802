"""The daemon's state as Prometheus metrics."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from screener.core.verdicts import Severity, Verdict
from screener.daemon.status import Status, read_status
from screener.db import run_states
from screener.db.database import Database
from screener.db.queue import State
from screener.db.run_states import WatchedRun


def render(database: Database, screened: Mapping[str, int]) -> bytes:
    with database.reading() as connection:
        runs = run_states.watched(connection)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Snapshot(read_status(database), runs, screened))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(
        self, status: Status, runs: Sequence[WatchedRun], screened: Mapping[str, int]
    ) -> None:
        self._status, self._runs, self._screened = status, runs, screened

    def collect(self) -> Iterator[Metric]:
        yield from self._sources()
        yield from self._verdicts()
        screened = CounterMetricFamily(
            "screener_screened", "Results stored since the daemon started.", labels=["verdict"]
        )
        for verdict in Verdict:
            screened.add_metric([verdict], self._screened.get(verdict, 0))
        incidents = _gauge("open_incidents", "Incidents that are open.", "severity")
        for severity in Severity:
            count = sum(each.severity is severity for each in self._status.open_incidents)
            incidents.add_metric([severity], count)
        unsent = _gauge("unsent_alerts", "Messages that wait in the outbox.")
        unsent.add_metric([], sum(backlog.waiting for backlog in self._status.unsent))
        yield from (screened, incidents, unsent)

    def _verdicts(self) -> Iterator[Metric]:
        levels = ", ".join(f"{verdict.level} {verdict}" for verdict in Verdict)
        verdict = _gauge("run_verdict", f"How a run stands: {levels}.", "source", "run", "depth")
        step = _gauge("run_step", "The step of a run's latest checkpoint.", "source", "run")
        for run in self._runs:
            verdict.add_metric([run.source, run.name, run.depth], run.verdict.level)
            if run.step is not None:
                step.add_metric([run.source, run.name], run.step)
        yield from (verdict, step)

    def _sources(self) -> Iterator[Metric]:
        queue = _gauge("checkpoints", "Checkpoints in each state.", "source", "state")
        up = _gauge("source_up", "Whether the last poll succeeded.", "source")
        scanned = _gauge("last_scan_timestamp_seconds", "When a poll last succeeded.", "source")
        lag = _gauge("lag_seconds", "How long the oldest new checkpoint has waited.", "source")
        now = self._status.read_at
        for source in self._status.sources:
            for state in State:
                queue.add_metric([source.name, state], getattr(source, state))
            up.add_metric([source.name], source.problem is None)
            lag.add_metric([source.name], (now - (source.waiting_since or now)).total_seconds())
            if source.scanned_at:
                scanned.add_metric([source.name], source.scanned_at.timestamp())
        yield from (queue, up, scanned, lag)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"screener_{name}", meaning, labels=labels)
