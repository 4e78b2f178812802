import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from screener.core.errors import UsageError
from screener.core.extras import EXTRAS
from screener.measure.cluster import ClusterMeasurer


def test_the_extras_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    del declared["dev"]
    assert declared == EXTRAS


def test_a_missing_extra_gives_the_command_for_this_environment(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match="A scheduler needs the extra 'dask'") as refused:
        ClusterMeasurer("tcp://127.0.0.1:1")
    command = shlex.split(str(refused.value).partition("Run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", *EXTRAS["dask"]]
