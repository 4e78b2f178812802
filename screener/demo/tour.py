"""Watches the run with the real daemon, then shows its exam and the pages."""

import os
import shlex
import shutil
from concurrent.futures import wait
from contextlib import chdir, closing
from pathlib import Path

from screener.core.choices import Format
from screener.core.errors import ScreenerError, UsageError
from screener.core.verdicts import Verdict
from screener.daemon import background
from screener.daemon.config import DEFAULT_PATH, load_config
from screener.daemon.daemon import Daemon
from screener.db.alerts import incidents, outbox
from screener.db.database import Database
from screener.db.runs import results
from screener.db.work import watched
from screener.judge.judgement import Result
from screener.judge.summary import verdict_in_words
from screener.reports import page
from screener.reports.exam import ExamView, print_exam
from screener.reports.incident_detail import read_incident_detail
from screener.reports.tables import print_note

_BASE, _RUN, _MARKER = Path("base"), Path("runs/tune"), ".screener-demo"
_CONFIG = f"""\
watch:
  - dir: {_RUN.parent}
    base: ./{_BASE}
    every: 1s
    probe_tokens: 1200  # for speed; the default reads more, and sees smaller changes
resources: {{device: cpu, nice: 0}}
"""
_POLL_SECONDS = 0.5


def give_tour(model: str, folder: Path) -> None:
    _start_afresh(folder)
    # The demo's alert must not reach anybody's real Slack or webhook.
    for name in [name for name in os.environ if name.startswith(("SLACK_", "SCREENER_"))]:
        del os.environ[name]
    with chdir(folder), closing(Database(load_config(DEFAULT_PATH).database)) as database:
        _heading(f"1. Tune {model} under `screener watch`. Halfway, its rate becomes too high")
        _tune_under_watch(model, database)
        with database.reading() as connection:
            screened, found = results.history(connection), incidents.listed(connection)
        *earlier, bad = [each for each in screened if each.run == str(_RUN)]
        if not (found and earlier):
            raise ScreenerError(
                f"The run did not go from good to bad. See `screener history` in {folder}."
            )

        _heading("2. What the training loss showed, and what the exam did")
        before, after = (each.metrics["trainer_loss"] for each in (earlier[-1], bad))
        print(f"In the last steps, the training loss went from {before:.2f} to {after:.2f}.")
        print_exam(ExamView.of(bad), f"The exam of {bad.checkpoint}", Format.TABLE)
        _heading("3. The pages, which `screener watch --listen` keeps live")
        detail = read_incident_detail(database, found[-1].id)
        incident = page.render_incident(detail)
        for name, html in (("incident", incident), ("report", page.render_store(database))):
            page.write_page(path := Path(f"{name}.html").resolve(), html)
            print(path.as_uri())
    _heading("Next, your own runs: `screener watch --dir RUNS --listen 9184`")
    size = sum(file.stat().st_size for file in folder.rglob("*"))
    print(f"To look closer, `cd {shlex.quote(str(folder))}` and run `screener alerts 1`.")
    print(f"{folder} holds {size / 1e9:.1f} GB, and can be deleted.")


def _start_afresh(folder: Path) -> None:
    """Prepare the folder, deleting only what an earlier demo made."""
    if folder.exists() and not (folder / _MARKER).exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} holds something else. Pass --dir with a new or empty folder.")
    for made in (folder / _BASE, folder / _RUN):
        shutil.rmtree(made, ignore_errors=True)
    for file in folder.glob("screener.duckdb*"):
        file.unlink()
    (folder / _RUN).mkdir(parents=True)
    (folder / _MARKER).touch()
    (folder / DEFAULT_PATH).write_text(_CONFIG, encoding="utf-8")


def _tune_under_watch(model: str, database: Database) -> None:
    daemon = Daemon(load_config(DEFAULT_PATH), database)
    with database.transaction():  # Creates the store, which may be read before the daemon is up.
        running = background.start(daemon.run, "daemon")

    def await_verdict(saved: Path) -> bool:
        """A real run would not wait. The demo does, so that its output comes in order."""
        while (result := _finished_result(database, saved)) is None:
            if faults := daemon.watchdog.faults():
                raise faults[0].error
            if wait([running], _POLL_SECONDS).done:
                running.result()
        if result.verdict is Verdict.OK:  # Otherwise the alert has been printed.
            print_note(verdict_in_words(result), Format.TABLE, style="ok")
        return result.verdict is Verdict.OK

    try:
        from screener.demo.tuning import tune  # Meanwhile the daemon's worker loads torch too.

        tune(model, _BASE, _RUN, await_verdict)
    finally:
        daemon.stop()
        running.result()


def _finished_result(database: Database, saved: Path) -> Result | None:
    """The checkpoint's result, once the daemon has finished with it and sent any alert."""
    with database.reading() as connection:
        if outbox.backlog(connection) or any(each.waiting for each in watched.statuses(connection)):
            return None
        return next((r for r in results.history(connection) if r.checkpoint == str(saved)), None)


def _heading(text: str) -> None:
    print_note(text, Format.TABLE, style="bold cyan", gap=True)
