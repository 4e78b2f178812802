import pytest

from screener.db.database import Database
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from screener.measure.measurement import Description, Signature
from tests.support import ledgers
from tests.support.measurements import measured


@pytest.mark.parametrize(("layout", "expected"), [("peft", []), ("safetensors", ["mixed"])])
def test_an_adapters_base_file_is_not_a_stale_shard(layout, expected):
    criteria = Criteria(load_policy())
    with Database(None).transaction() as connection:
        for step in (10, 20):
            files = {"trained": {"layers.0.q": step}, "unchanged": {"layers.0.norm": 1}}
            checkpoint = measured(
                step, signature=Signature(None, str(step), files), description=Description(layout)
            )
            result = ledgers.record(connection, checkpoint, criteria)
    assert [finding.rule for finding in result.findings] == expected
