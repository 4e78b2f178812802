"""Reads back what the trackers' real clients wrote, and runs MLflow's real server."""

import json
import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

_BLOCK, _HEADER = 32768, 7


def tensorboard_runs(logdir):
    """As TensorBoard's own loader sees them, by name."""
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    loader = EventMultiplexer(size_guidance={"scalars": 0, "tensors": 0})
    loader.AddRunsFromDirectory(str(logdir)).Reload()
    return {name: loader.GetAccumulator(name) for name in loader.Runs()}


@contextmanager
def mlflow_server(folder):
    """The server's own app and SQL store, on loopback. Set ``down`` for an outage."""
    from mlflow.server import app, handlers
    from werkzeug.serving import make_server

    def serve(environ, start_response):
        if not server.down:
            return app(environ, start_response)
        start_response("503 Service Unavailable", [])
        return [b"down"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "unset")  # The server sets it, and this puts it back.
        handlers.initialize_backend_stores(f"sqlite:///{folder}/db", None, f"{folder}/artifacts")
        server = make_server("127.0.0.1", 0, serve)
        server.down, server.url = False, f"http://127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def wandb_sessions(folder="wandb"):
    """For each offline folder, oldest first: its run, its history and its metrics' x axes."""
    sessions = []
    for path in Path(folder).glob("offline-run-*/*.wandb"):
        records = list(_wandb_records(path.read_bytes()))
        run = next(record.run for record in records if record.HasField("run"))
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
            for r in records
            if r.HasField("history")
        ]
        axes = {r.metric.glob_name: r.metric.step_metric for r in records if r.metric.glob_name}
        sessions.append((run, rows, axes))
    return sorted(sessions, key=lambda session: session[0].start_time.ToNanoseconds())


def _wandb_records(log):
    """LevelDB's log format: blocks of chunks, each a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    at, pending = _HEADER, b""
    while at + _HEADER <= len(log):
        _, length, kind = struct.unpack_from("<IHB", log, at)
        at += _HEADER + length
        pending += log[at - length : at]
        if kind in (1, 4):  # Whole, or the last part.
            yield Record.FromString(pending)
            pending = b""
        at += left if (left := -at % _BLOCK) < _HEADER else 0
