import logging
import threading
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest

from screener.core.resources import Resources
from screener.daemon import daemon, jobs, launch
from screener.db.database import Database
from screener.measure.measurer import Measurer
from tests.support.daemons import wait_until
from tests.support.slack import FakeSlack


class WatchedMeasurer(Measurer):
    """The real measurer, in the test's own process, with a hook before each checkpoint."""

    slots = 1

    def __init__(self):
        super().__init__(Resources())
        self.measured = []
        self.before = lambda location: None

    def measure(self, location, recipe, base=None):
        self.before(location)
        self.measured.append(location.name)
        return super().measure(location, recipe, base)

    def close(self):
        pass


@pytest.fixture
def measurer(monkeypatch):
    watched = WatchedMeasurer()
    monkeypatch.setattr(daemon, "_measurer", lambda *_: watched)
    return watched


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(jobs, "RETRIES", (timedelta(seconds=0.05),) * 3)


@pytest.fixture
def slack(monkeypatch):
    with FakeSlack(interval=0) as server:
        for name, value in server.webhook_environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("screener.alerts.delivery.SLACK_INTERVAL", 0)
        yield server


@pytest.fixture
def watching(measurer):
    """The daemon of ./screener.yaml, on a thread."""

    @contextmanager
    def run():
        with closing(Database(Path("screener.duckdb"))) as database:
            running = daemon.Daemon(launch.configure(None, {}), database)
            thread = threading.Thread(target=running.run, daemon=True)
            thread.start()
            try:
                wait_until(lambda: all(p.has_polled or p.error for p in running.pollers))
                yield running
            finally:
                running.stop()
                thread.join(10)
                assert not thread.is_alive()
                wait_until(lambda: not any(poller.busy_since for poller in running.pollers))

    return run


@pytest.fixture(autouse=True)
def own_log():
    yield
    logging.getLogger("screener").handlers = []
