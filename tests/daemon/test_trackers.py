"""Results reach TensorBoard, MLflow and W&B, through their real clients."""

import json
import os
import shutil
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

import screener
from screener.alerts import tracking
from screener.daemon import prometheus
from screener.db.database import Database
from tests.support.daemons import query, wait_until, write_checkpoint, write_config
from tests.support.trackers import mlflow_server, tensorboard_runs, wandb_sessions

VERDICT, NORM = "screener/verdict", "screener/body_norm"
SECRET = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def own_environment(measurer, tmp_path):
    """No developer's key or server is seen, and what the receivers set is undone."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "MLFLOW_"))}
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    with mock.patch.dict(os.environ, kept | quiet | {"HOME": str(tmp_path)}, clear=True):
        yield


def curve(tag=VERDICT, run="screener/runs/a", logdir="tb"):
    found = tensorboard_runs(logdir).get(run) if Path(logdir).exists() else None
    return [(point.step, point.value) for point in found.Scalars(tag)] if found else []


def test_tensorboard_gets_each_step_in_order_beside_the_trainers_untouched_curve(cli, monkeypatch):
    from tensorboard.summary import Writer

    trainer = Writer("runs/a/logs")
    trainer.add_scalar("train/loss", 2.5, 10)
    trainer.close()
    before = {path: path.read_bytes() for path in Path("runs/a/logs").iterdir()}
    for step, scale in ((10, 1), (20, 1), (30, 4)):
        write_checkpoint("runs/a", step, scale=scale)
    monkeypatch.setattr(tracking, "POINTS_AT_ONCE", 2)

    options = ("--dir", "runs", "--depth", "weights", "--tensorboard", "runs/a/logs")
    assert cli("watch", "--once", *options).code == 0

    assert curve(logdir="runs/a/logs") == [(10, 0), (20, 0), (30, 2)]
    stored = [(r.step, pytest.approx(r.metrics["body_norm"])) for r in screener.history()]
    assert curve(NORM, logdir="runs/a/logs") == stored
    runs = tensorboard_runs("runs/a/logs")
    assert set(runs) == {".", "screener/runs/a"}
    assert {path: path.read_bytes() for path in Path("runs/a/logs").glob("events*")} == before
    texts = [
        each.tensor_proto.string_val[0].decode()
        for each in runs["screener/runs/a"].Tensors("screener/summary")
    ]
    assert "checkpoint-10: Not known: it was not run" in texts[0]
    assert "checkpoint-30: Broken. The weights have blown up" in texts[2]

    written = {path: path.read_bytes() for path in Path("runs").rglob("events*")}
    cli("watch", "--once", *options)
    assert {path: path.read_bytes() for path in Path("runs").rglob("events*")} == written


@pytest.mark.slow
def test_tensorboard_follows_a_late_save_a_new_verdict_and_a_rollback(cli):
    write_config(tensorboard="tb")
    write_checkpoint("runs/a", 20, scale=4, age=90)
    write_checkpoint("runs/a", 40, scale=4, age=70)
    cli("watch", "--once")
    assert curve() == [(20, 0), (40, 0)]

    write_checkpoint("runs/a", 10, age=100)
    cli("watch", "--once")
    assert curve() == query("SELECT step, 2 * (verdict = 'critical')::INT FROM results ORDER BY 1")
    assert curve()[:2] == [(10, 0), (20, 2)]

    write_checkpoint("runs/a", 20, age=10)
    write_checkpoint("runs/a", 30)
    cli("watch", "--once")
    assert curve() == [(10, 0), (20, 0), (30, 0)]
    assert query("SELECT count(*) FROM events WHERE thread LIKE 'results %'") == [(1,)]


def test_a_tracker_added_later_gets_the_past_and_a_final_model_follows_the_last_step(cli):
    write_checkpoint("runs/a", 10)
    shutil.copytree(write_checkpoint("elsewhere", 11, marker=False), "runs/a", dirs_exist_ok=True)
    write_checkpoint("runs/b", 5, nan=True)
    write_config()
    cli("watch", "--once")

    write_config({"dir": "runs", "tensorboard": "tb"})
    cli("watch", "--once")

    assert curve() == [(10, 0), (11, 0)]
    assert curve(run="screener/runs/b") == [(5, 2)]


def test_a_run_above_the_working_folder_is_written_inside_the_logdir(cli, monkeypatch):
    write_checkpoint("runs/a", 10)
    Path("x/y").mkdir(parents=True)
    monkeypatch.chdir("x/y")
    cli("watch", "--once", "--dir", "../../runs", "--depth", "weights", "--tensorboard", "tb")
    assert list(tensorboard_runs("tb")) == ["screener/_/_/runs/a"]


def test_results_wait_for_a_broken_logdir_hold_up_no_alert_and_follow_its_correction(cli):
    Path("taken").write_text("a file")
    write_checkpoint("runs/a", 10, nan=True)
    write_config(tensorboard="taken")
    assert "checkpoint-10" in cli("watch", "--once").out
    assert "1 for tensorboard. TensorBoard did not take" in cli("status").out

    write_config(tensorboard="tb")
    cli("watch", "--once")

    assert curve() == [(10, 2)]
    assert cli("status", "--format", "json").json["unsent_alerts"] == 0


def test_the_daemon_sends_as_it_screens_but_not_past_an_earlier_save(watching, measurer, clock):
    write_config(tensorboard="tb", behind_after="1h")
    for step in (10, 20):
        write_checkpoint("runs/a", step)
    go_on = threading.Event()
    measurer.before = lambda location: location.step == 10 and go_on.wait(60)

    with watching() as daemon:
        wait_until(lambda: query("FROM results"))
        daemon.queue_results()
        assert query("FROM tracked") == []
        clock.step(hours=2)
        daemon.queue_results()
        assert wait_until(curve) == [(20, 0)]
        go_on.set()
        wait_until(lambda: curve() == [(10, 0), (20, 0)])


def test_metrics_give_each_runs_verdict(cli):
    write_config()
    write_checkpoint("runs/a", 10)
    write_checkpoint('runs/b"\\', 10)
    write_checkpoint('runs/b"\\', 20, nan=True)
    cli("watch", "--once")
    with closing(Database(Path("screener.duckdb"))) as database:
        text = prometheus.render(database, {}).decode()

    families = {each.name: each.samples for each in text_string_to_metric_families(text)}
    labels = {"source": "runs", "depth": "weights"}
    assert [(each.labels, each.value) for each in families["screener_run_verdict"]] == [
        (labels | {"run": "runs/a"}, 0),
        (labels | {"run": 'runs/b"\\'}, 2),
    ]
    assert [each.value for each in families["screener_run_step"]] == [10, 20]


@pytest.mark.slow
def test_mlflow_gets_one_run_beside_the_trainers_through_an_outage_and_a_new_verdict(cli, tmp_path):
    from mlflow import MlflowClient

    with mlflow_server(tmp_path) as server:
        client = MlflowClient(server.url)
        experiment = client.create_experiment("sft")
        trainers = client.create_run(experiment, run_name="runs/a").info.run_id
        client.log_metric(trainers, "loss", 2.5, step=10)
        before = client.get_run(trainers).to_dictionary()
        address = server.url.replace("//", f"//me:{SECRET}@")
        os.environ |= {"MLFLOW_TRACKING_URI": address, "MLFLOW_RUN_ID": trainers}
        write_config(mlflow="sft")
        write_checkpoint("runs/a", 20, scale=4, age=50)

        server.down = True
        outcome, status = cli("watch", "--once"), cli("status")
        assert "1 for mlflow. MLflow did not take the results" in status.out
        assert SECRET not in outcome.err + status.out
        server.down = False
        assert cli("watch", "--once").out == ""
        write_checkpoint("runs/a", 10, age=60)
        cli("watch", "--once")

        (ours,) = [run for run in client.search_runs([experiment]) if run.info.run_id != trainers]
        assert client.get_run(trainers).to_dictionary() == before
        norms = sorted((m.step, m.value) for m in client.get_metric_history(ours.info.run_id, NORM))

    assert (ours.info.run_name, ours.info.status) == ("runs/a (screener)", "FINISHED")
    assert norms == [(result.step, result.metrics["body_norm"]) for result in screener.history()]
    assert (ours.data.metrics[VERDICT], ours.data.tags[VERDICT]) == (2, "critical")
    assert ours.data.tags["screener/summary"].startswith("runs/a/checkpoint-20: Broken.")


@pytest.mark.slow
def test_wandb_gets_a_run_of_its_own_even_in_the_trainers_sweep(cli):
    os.environ |= {"WANDB_MODE": "offline", "WANDB_RUN_ID": "trainer", "WANDB_SWEEP_ID": "sweep"}
    os.environ |= {"WANDB_NAME": "trainer", "WANDB_PROJECT": "other", "WANDB_RUN_GROUP": "job-7"}
    write_config(wandb="team/sft")
    write_checkpoint("runs/a", 10)
    write_checkpoint("runs/a", 20)
    cli("watch", "--once")
    write_checkpoint("runs/a", 30, nan=True)
    cli("watch", "--once")

    (run, rows, axes), (resumed, more, _) = wandb_sessions()
    assert (run.entity, run.project, run.display_name) == ("team", "sft", "runs/a (screener)")
    assert (run.run_id[:9], run.sweep_id, run.run_group) == ("screener-", "", "job-7")
    assert resumed.run_id == run.run_id
    assert axes == {"screener/*": "screener/step"}
    told = [(row["screener/step"], row["train/global_step"], row[VERDICT]) for row in rows + more]
    assert told == [(10, 10, 0), (20, 20, 0), (30, 30, 2)]
    assert rows[1][NORM] == screener.history()[1].metrics["body_norm"]
    assert not Path("wandb/latest-run").is_symlink()


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_wandb_needs_a_key_and_results_wait_while_it_is_refused(cli):
    write_config(wandb="sft")
    write_checkpoint("runs/a", 10)
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        keyless = cli("watch", "--once")
        os.environ["WANDB_API_KEY"] = SECRET
        refused, status = cli("watch", "--once"), cli("status")
        server.shutdown()

    assert (keyless.code, "Set WANDB_API_KEY" in keyless.err) == (2, True)
    assert "1 for wandb. Weights & Biases did not take the results" in status.out
    assert SECRET not in refused.err + status.out


class WithADeletedRun(Refusing):
    """Answers as W&B's server is reported to, in wandb's issue 4948, for the first id it sees."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        asked, ids = json.loads(body) if "graphql" in self.path else {}, self.server.ids
        project = {"id": "1", "name": "sft", "entity": {"id": "1", "name": "team"}}
        status, reply = 200, {"data": {"viewer": {"id": "1", "entity": "team"}, "model": project}}
        reply["data"]["createRunFiles"] = {"runID": "1", "uploadHeaders": [], "files": []}
        if "createRunFiles" in asked.get("query", ""):
            url = f"http://127.0.0.1:{self.server.server_port}/file"
            files = [{"name": name, "uploadUrl": url} for name in asked["variables"]["files"]]
            reply["data"]["createRunFiles"]["files"] = files
        if "upsertBucket" in asked.get("query", "") and (name := asked["variables"].get("name")):
            ids[name] = None
            reply = {
                "data": {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}}}
            }
            if name == next(iter(ids)):
                said = f"run {name} was previously created and deleted; try a new run name"
                status, reply = 409, {"errors": [{"message": said, "path": ["upsertBucket"]}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST  # noqa: N815


@pytest.mark.slow
def test_wandb_goes_on_in_a_new_run_if_ours_was_deleted(cli, monkeypatch):
    monkeypatch.setattr("screener.alerts.receivers.wandb._REQUESTS_IN_A_CALL", 1)
    write_config(wandb="team/sft")
    write_checkpoint("runs/a", 10)
    with ThreadingHTTPServer(("127.0.0.1", 0), WithADeletedRun) as server:
        server.ids = {}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        os.environ["WANDB_API_KEY"] = SECRET
        cli("watch", "--once")
        server.shutdown()
    assert "for wandb" not in cli("status").out
    deleted, new = server.ids
    assert new == f"{deleted}-2"


@pytest.mark.parametrize(
    ("options", "missing", "words"),
    [
        (["--wandb", "sft"], "wandb", "pip install 'wandb>="),
        (["--tensorboard", "tb"], "tensorboard.summary.writer.record_writer", "'tensorboard>="),
        (["--mlflow", "sft"], "mlflow", "pip install 'mlflow-skinny>="),
        (["--mlflow", "sft"], None, "Set MLFLOW_TRACKING_URI"),
        (["--mlflow", "http://127.0.0.1:5000"], None, "an experiment's name"),
        (["--tensorboard", "s3://bucket/tb"], None, "a folder on this machine"),
        (["--wandb", "team/sft/run"], None, "[entity/]project"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_at_the_start(
    cli, monkeypatch, options, missing, words
):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    outcome = cli("watch", "--once", "--dir", "runs", *options)
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err
