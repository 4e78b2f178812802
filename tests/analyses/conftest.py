import json

import pytest

from screener.measure.probe.reference import load_reference
from tests.support.models import save, trained_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save(trained_llama(), tmp_path_factory.mktemp("analysed") / "model")


@pytest.fixture(scope="session")
def texts():
    """A dozen passages of each built-in domain, short enough for the tiny model's context."""
    return {
        domain: [" ".join(passage.split())[:120].strip() for passage in text.passages[:12]]
        for domain, text in load_reference({}).items()
        if not text.conversations
    }


@pytest.fixture
def jsonl(tmp_path):
    def write(rows):
        path = tmp_path / "examples.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write
