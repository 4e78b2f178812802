import pytest

from screener.db.database import Database
from screener.judge.rules.policy import load_policy
from screener.screening import judging


@pytest.fixture
def connection():
    with Database(None).transaction() as connection:
        yield connection


@pytest.fixture(scope="session")
def default():
    return judging.Criteria(load_policy())


@pytest.fixture
def record(connection, default):
    def record(measurement, base=None, criteria=default):
        return judging.record(connection, measurement, criteria, base)

    return record
