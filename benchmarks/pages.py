"""How long the daemon's pages take on a large store: cold, warm, and while three tabs refresh.

Each page is asked of a new server process. The stores are kept in --stores, and built if absent.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

from benchmarks.harness import print_table
from benchmarks.rules import NAMES, START, healthy_value
from screener.alerts.incidents import Route, update_run
from screener.core.depth import Depth
from screener.core.location import Location, step_position
from screener.db.database import Connection, Database
from screener.db.work import watched
from screener.judge.entry import BaseRef
from screener.judge.fold import Criteria
from screener.judge.rules.policy import load_policy
from screener.measure.assembly import assemble
from screener.measure.measurement import Description, Measurement, Signature, Stage
from screener.measure.metrics.forward import weights_of
from screener.measure.readings import Readings
from screener.measure.recipe import Recipe
from screener.screening.ledger import Ledger

RECIPE = Recipe.load(Depth.PROBE)
LEDGER, ROUTE = Ledger("watch /runs", Criteria(load_policy())), Route("runs")
MEASURED, PASSAGES, REPEATS = 50, 16, 3
LOGGED = ("trainer_loss", "trainer_eval_loss", "trainer_grad_norm")
IDS_PER_COPY = 200

# For each line of input, this server prints its CPU time and its longest hold.
SERVER = """
import contextlib, pathlib, sys, time
import screener.daemon.daemon
from screener.daemon.http import Server
from screener.daemon.watchdog import Watchdog
from screener.db.database import Database

class Timed(Database):
    holds = []

    @contextlib.contextmanager
    def held(self, **how):
        with super().held(**how):
            start = time.perf_counter()
            yield
            self.holds.append(time.perf_counter() - start)

database = Timed(pathlib.Path(sys.argv[1]))
with database.transaction():
    pass
with Server(("127.0.0.1", 0), database, Watchdog(database.clock, 60), dict, bool).serving() as url:
    print(url, flush=True)
    for _ in sys.stdin:
        print([time.process_time(), max(database.holds, default=0)], flush=True)
        database.holds.clear()
"""


@dataclass(frozen=True)
class Shape:
    runs: int
    saves: int

    def location(self, run: int, step: int) -> Location:
        name = f"run-{run:04}"
        if self.saves == 1:
            return Location("hub", f"org/{name}", *[f"org/{name}"] * 3, commit="c" * 40)
        folder = f"{name}/checkpoint-{step}"
        return Location("dir", f"/runs/{folder}", folder, name, f"/runs/{name}", step=step)


def measured(location: Location, *, broken: bool = False) -> Measurement:
    """Three stages with every metric, a loss for each passage, and a norm for each tensor."""
    step = location.step or 0
    random, level = np.random.default_rng(step), 1 + 1 / (100 + step)
    found = {depth: Readings() for depth in (Depth.EMBEDDINGS, Depth.WEIGHTS, Depth.PROBE)}
    for metric in RECIPE.measured_metrics:
        readings = found.get(metric.depth, found[Depth.EMBEDDINGS])
        readings.record(metric.name, healthy_value(metric.name, level + random.random() / 1e3))
        if metric.name.startswith("bits_per_byte"):
            losses = level * np.linspace(0.6, 1.4, PASSAGES) + random.random(PASSAGES) / 1e3
            labels = [f"{metric.name[-5:]}{n:011}" for n in range(PASSAGES)]
            readings.record(metric.name, losses.mean(), stderr=0.06)
            readings.record_vector(metric.name, dict(zip(labels, losses, strict=True)))
            readings.record_vector(weights_of(metric.name), dict.fromkeys(labels, 400))
    found[Depth.PROBE].record_vector("hidden_dispersion", dict.fromkeys(NAMES[:64], level))
    found[Depth.WEIGHTS].record_vector("tensor_norm", dict.fromkeys(NAMES, level))
    found[Depth.WEIGHTS].record("nonfinite_values", broken)
    described = Description(
        tokenizer_family="family",
        cosine_histogram=tuple(range(40)),
        settings={f"setting_{n}": n for n in range(40)},
        logged={name: {"value": level, "evidence": "", "objective": ""} for name in LOGGED},
    )
    saved_at = START + timedelta(minutes=step)
    stages = [
        Stage(location.key, depth, depth, readings, Signature(), described, saved_at=saved_at)
        for depth, readings in found.items()
    ]
    return assemble(location, RECIPE, stages).described_as(described)


def build(path: Path, shape: Shape) -> None:
    """A few saves are judged, and then copied in SQL. One run in ten ends in NaN, up to 40."""
    first = min(shape.saves, MEASURED)
    with closing(Database(path)) as database:
        with database.transaction() as connection:
            watched.activate(connection, "/runs", "runs", "")
        screen(database, [measured(shape.location(0, step + 1)) for step in range(first)])
        with database.transaction() as connection:
            query = "SELECT DISTINCT rule FROM judgement_findings WHERE severity <> 'notice'"
            if fired := connection.execute(query).fetchall():
                raise RuntimeError(f"The made-up saves should be healthy, but they raise {fired}.")
            copy(connection, shape, first)
        for run in range(0, min(shape.runs, 400), 10):
            at = shape.location(run + shape.runs * (shape.saves == 1), shape.saves + 1)
            screen(database, [measured(at, broken=True)])


def screen(database: Database, saves: list[Measurement]) -> None:
    key = saves[0].location.run_key
    with database.transaction() as connection:
        for measurement in saves:
            LEDGER.record(connection, measurement, BaseRef())
        enqueue(connection)
    LEDGER.judge_all(database, key)
    with database.transaction() as connection:
        update_run(connection, LEDGER.run(key), ROUTE)


def copy(connection: Connection, shape: Shape, length: int) -> None:
    """Copy the stored saves along their run and into the others, with the losses changed."""
    per_run = shape.saves // length
    connection.execute(f"""
        CREATE TEMP TABLE copies AS
        SELECT range * {IDS_PER_COPY} AS ids, printf('run-%04d', range // {per_run}) AS renamed,
               range % {per_run} * {length} AS later,
               1 + hash(renamed) % 1000 / 5000 - later / 1e5 AS factor
        FROM range(1, {shape.runs * per_run})
    """)

    def insert(table: str, changes: str, condition: str = "true") -> None:
        copied = f"SELECT {table}.* REPLACE ({changes}) FROM copies, {table} WHERE {condition}"
        connection.execute(f"INSERT INTO {table} {copied} ORDER BY ids, {table}.rowid")

    def moved(*columns: str) -> str:
        text = "replace(replace({0}, 'run-0000', renamed), 'checkpoint-' || coalesce(step, 0), "
        text += "'checkpoint-' || coalesce(step + later, 0)) AS {0}"
        return ", ".join(map(text.format, columns))

    names = moved("checkpoint", "place", "fingerprint", "run", "run_key", "last_good")
    location = moved("location").removesuffix(" AS location")
    insert(
        "judgements",
        f"""id + ids AS id, step + later AS step, {names},
        json_merge_patch({location}, json_object('step', step + later)) AS location,
        if(step IS NULL, position,
           printf('{step_position(0, 0)[:-19]}%019d', step + later)) AS position,
        saved_at + to_minutes(later) AS saved_at, [n + ids FOR n IN stage_ids] AS stage_ids,
        to_json([[n + ids FOR n IN part] FOR part IN memory::BIGINT[][]]) AS memory""",
    )
    insert("stages", "id + ids AS id, fingerprint || ids AS fingerprint")
    scaled = "stage_id + ids AS stage_id, if({} LIKE 'bits%', value * factor, value) AS value"
    insert("stage_readings", scaled.format("metric"))
    insert("stage_vectors", scaled.format("name"))
    insert("stage_tensor_vectors", "stage_id + ids AS stage_id")
    for table in ("derived_readings", "judgement_findings"):
        insert(table, "result_id + ids AS result_id")
    insert(
        "run_states",
        f"""replace(run_key, 'run-0000', renamed) AS run_key,
        latest_id + ids + {(per_run - 1) * IDS_PER_COPY} AS latest_id""",
        "later = 0",
    )
    connection.execute("DROP TABLE temp.copies")
    connection.execute("SELECT max(nextval('result_ids')) FROM range(1000000)").fetchall()


def enqueue(connection: Connection) -> None:
    """The daemon's record that each save is still there."""
    connection.execute("""
        INSERT INTO queue BY NAME
        SELECT '/runs' AS source, place, fingerprint, location, run_key, position, 0 AS size_bytes,
               true AS complete, false AS first_scan, saved_at AS changed_at, saved_at AS queued_at,
               saved_at AS due_at, 'done' AS state, true AS recorded
        FROM judgements WHERE place NOT IN (SELECT place FROM queue)
    """)


class Served:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._asks, self._answers = process.stdin, process.stdout
        self._url = self._answers.readline().strip()
        self._opener = build_opener(ProxyHandler({}))

    def get(self, address: str, *, refresh: bool = False) -> float:
        start = time.perf_counter()
        request = Request(self._url + address, headers={"X-Refresh": "1"} if refresh else {})
        with self._opener.open(request) as reply:
            reply.read()
        return time.perf_counter() - start

    def cost(self, address: str) -> tuple[float, float, float]:
        """Seconds to answer, of the server's CPU, and of its longest hold on the store."""
        before, _ = self._usage()
        seconds = self.get(address)
        after, hold = self._usage()
        return seconds, after - before, hold

    def beside(self, address: str, tabs: list[str]) -> float:
        """Seconds to answer at the worst moment: just after every tab has asked again."""
        with ThreadPoolExecutor() as pool:
            refreshes = [pool.submit(self.get, tab, refresh=True) for tab in tabs]
            time.sleep(0.02)
            seconds = self.get(address)
        for refresh in refreshes:
            refresh.result()
        return seconds

    def _usage(self) -> list[float]:
        print(file=self._asks, flush=True)
        return list(json.loads(self._answers.readline()))


@contextmanager
def served(store: Path) -> Iterator[Served]:
    command, pipe = [sys.executable, "-P", "-c", SERVER, str(store)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield Served(process)


def timings(store: Path, shape: Shape) -> Iterator[list[str]]:
    run = f"/run?name={shape.location(0, 1).run}"
    for address in ("/", run, "/incidents/1", "/metrics", "/healthz"):
        with served(store) as server:
            cold = server.cost(address)
            warm = map(median, zip(*(server.cost(address) for _ in range(REPEATS)), strict=True))
            figures = [*cold[:2], *warm, server.beside(address, ["/", "/", run])]
        yield [f"{shape.runs:,} of {shape.saves:,}", f"`{address}`", *map("{:.2f}".format, figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ["50x200", "1x10000", "2000x1"]
    parser.add_argument("shapes", nargs="*", default=shapes, metavar="RUNSxSAVES")
    parser.add_argument("--stores", type=Path, default=Path(tempfile.gettempdir(), "page-stores"))
    options = parser.parse_args()
    options.stores.mkdir(parents=True, exist_ok=True)
    for name in options.shapes:
        shape, store = Shape(*map(int, name.split("x"))), options.stores / f"{name}.duckdb"
        if not store.exists():
            with tempfile.TemporaryDirectory(dir=options.stores) as scratch:
                build(draft := Path(scratch, store.name), shape)
                draft.rename(store)
        columns = ["Cold", "Its CPU", "Warm", "Its CPU", "Longest hold", "Beside three tabs"]
        print_table(["Runs", "Page", *columns], timings(store, shape))


if __name__ == "__main__":
    main()
