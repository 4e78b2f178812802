"""Working directories, permissions, pipes, signals and databases that are not as they should be."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import duckdb
import pytest

from tests.support.models import save, trained_llama

QUICK = ("--depth", "sample")


@pytest.fixture
def run(tmp_path):
    save(trained_llama(), tmp_path / "run/checkpoint-5")
    return tmp_path / "run"


@pytest.mark.parametrize("inside", [".", "checkpoint-5"])
def test_the_default_database_is_not_made_in_a_run_or_a_checkpoint(cli, run, monkeypatch, inside):
    before = set(run.rglob("*"))
    monkeypatch.chdir(run / inside)

    outcome = cli("check", ".", *QUICK)

    assert (outcome.code, "Nothing is stored" in outcome.err) == (0, True)
    assert set(run.rglob("*")) == before


def test_history_finds_a_run_through_the_link_that_it_was_checked_by(cli, run, tmp_path):
    (tmp_path / "scratch").symlink_to(run)
    cli("check", "scratch", *QUICK)
    assert [r["step"] for r in cli("history", "./scratch/", "--format", "json").json] == [5]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_utf8_fails_alone(cli, run):
    name = os.fsdecode(b"caf\xe9")
    save(trained_llama(), Path("other")).rename(name)

    bad, good = cli("check", name, run, *QUICK, "--format", "json").json

    assert (good["verdict"], bad["verdict"]) == ("ok", "unreadable")
    assert "UTF-8" in bad["findings"][0]["message"]
    assert cli("history", name).code == 2


@pytest.mark.parametrize("table", ["sales", "results", "migrations"])
def test_someone_elses_database_is_left_alone(cli, table):
    with duckdb.connect("theirs.duckdb") as connection:
        connection.execute(f"CREATE TABLE {table} (a INTEGER)")

    outcome = cli("history", "--db", "theirs.duckdb")

    assert (outcome.code, "screener did not make" in outcome.err) == (3, True)
    with duckdb.connect("theirs.duckdb") as connection:
        assert connection.execute("SHOW TABLES").fetchall() == [(table,)]


def as_process(*arguments, **options):
    command = [sys.executable, "-m", "screener", *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)


@pytest.mark.slow
def test_commands_as_processes_in_an_ascii_locale_and_into_a_closed_pipe(cli, run):
    cli("check", run, *QUICK)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = as_process("history", stdout=subprocess.PIPE, env=ascii_only)
    assert (shown.returncode, shown.stderr, "checkpoint-5" in shown.stdout) == (0, "", True)

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        for output in ("table", "csv"):
            ended = as_process("history", "--format", output, stdout=closed)
            assert (ended.returncode, ended.stderr) == (141, "")
        save = Path(run, "checkpoint-5")
        for command in (["rank", run, *QUICK], ["diff", save, save, "--depth", "weights"]):
            ended = as_process(*command, "--html", f"{command[0]}.html", stdout=closed)
            assert (ended.returncode, Path(f"{command[0]}.html").exists()) == (141, True)


@pytest.mark.slow
def test_ctrl_c_during_a_query_is_an_interruption(cli, monkeypatch):
    def long_query(*_, **__):
        connection = duckdb.connect()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            connection.execute("SELECT sum(hash(i)) FROM range(1000000000) AS t(i)")
        finally:
            connection.interrupt()  # Or its other threads would work on to the end.

    monkeypatch.setattr("screener.api.history", long_query)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = cli("history")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (outcome.code, outcome.err) == (130, "")


# Root may read anything, so it checks once, to import all that is needed, and then steps down.
UNPRIVILEGED = """
import contextlib, io, os, sys
from screener.cli.app import main
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    main([*sys.argv[1:], "--db", ":memory:"])
if os.getuid() == 0:
    os.setuid(65534)
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_without_permission_each_checkpoint_says_so_and_the_rest_are_screened():
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        for step in (1, 2, 3, 4):
            save(trained_llama(), top / f"run/checkpoint-{step}")
        for path in top.rglob("*"):
            path.chmod(0o755)
        (top / "run/checkpoint-2/model.safetensors").chmod(0)
        (top / "run/checkpoint-3").chmod(0)
        (top / "run/checkpoint-4").chmod(0o444)
        top.chmod(0o555)

        command = [sys.executable, "-c", UNPRIVILEGED, "check", "run", *QUICK, "--format", "json"]
        ended = subprocess.run(command, cwd=top, capture_output=True, text=True, check=False)

    assert ended.returncode == 3, ended.stderr
    assert "screener.duckdb cannot be written" in ended.stderr
    good, *denied = json.loads(ended.stdout)
    assert (good["step"], good["verdict"]) == (1, "ok")
    assert [(r["step"], r["findings"][0]["message"][:17]) for r in denied] == [
        (step, "Permission denied") for step in (2, 3, 4)
    ]
