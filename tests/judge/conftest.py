import pytest

from screener.db.database import Database
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from tests.support import ledgers


@pytest.fixture
def connection():
    with Database(None).transaction() as connection:
        yield connection


@pytest.fixture(scope="session")
def default():
    return Criteria(load_policy())


@pytest.fixture
def record(connection, default):
    def record(measurement, base=None, criteria=default, ended=False):
        return ledgers.record(connection, measurement, criteria, base, ended=ended)

    return record
