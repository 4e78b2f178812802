import threading
from contextlib import closing

import pytest

from screener.alerts.delivery import deliver_once
from screener.alerts.receivers.receiver import Setup
from screener.alerts.receivers.table import Receivers
from screener.db.database import Database
from tests.support.clock import MovableClock
from tests.support.slack import FakeSlack
from tests.support.verdicts import Verdicts


@pytest.fixture
def clock():
    return MovableClock(skips=True)


@pytest.fixture(scope="session")
def _memory():
    with closing(Database(None)) as database:
        yield database


@pytest.fixture
def verdicts(_memory, clock):
    """Emptying one database is quicker than migrating a new one."""
    _memory.clock = clock
    verdicts = Verdicts(_memory)
    verdicts.forget()
    return verdicts


@pytest.fixture
def on_disk(tmp_path, clock):
    """In the file that commands open by default."""
    with closing(Database(tmp_path / "screener.duckdb", patience=0.1, clock=clock)) as database:
        yield Verdicts(database)


@pytest.fixture
def slack(clock):
    with FakeSlack(clock=clock) as server:
        yield server


@pytest.fixture
def use(monkeypatch):
    def set_environment(environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return set_environment


@pytest.fixture
def deliver(verdicts):
    """One pass of a new courier, as `watch --once` makes. Returns how many still wait."""

    def once(database=verdicts.database, **setup):
        database.clock.advance(seconds=1)  # A new process takes that long to start.
        return deliver_once(database, Receivers(Setup(**setup)), threading.Event())

    return once
