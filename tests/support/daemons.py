"""Runs the real daemon, and writes checkpoints for it without importing torch."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import numpy as np
import yaml
from safetensors.numpy import save

from screener.db.database import Database

ROWS, WIDTH = 256, 16
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "tie_word_embeddings": True,
}
_MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]
_NORMS = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]


def checkpoint_files(step, *, nan=False, scale=1.0):
    """A one-layer Llama that looks trained, and drifts a little with each step."""
    start, drift = np.random.default_rng(0), np.random.default_rng(1)

    def weights(*shape):
        return start.standard_t(5, shape) * 0.1 + drift.normal(size=shape) * 1e-5 * step

    embedding = weights(ROWS, WIDTH) * np.linspace(0.5, 2, WIDTH) + 0.05
    embedding[-1, -1] = np.nan if nan else embedding[-1, -1]
    tensors = {"model.embed_tokens.weight": embedding}
    tensors |= {f"model.layers.0.{n}.weight": weights(WIDTH, WIDTH) * scale for n in _MATRICES}
    tensors |= {f"model.{name}.weight": 1 + weights(WIDTH) for name in _NORMS}
    return {
        "config.json": json.dumps(CONFIG).encode(),
        "model.safetensors": save({name: t.astype(np.float32) for name, t in tensors.items()}),
    }


def write_checkpoint(run, step, *, age=0, cut=0, last_step=10**6, marker=True, **damage):
    """In Trainer's order. ``age`` backdates it, and ``cut`` drops bytes from its weights."""
    folder = Path(run, f"checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    files = checkpoint_files(step, **damage)
    files["model.safetensors"] = files["model.safetensors"][: -cut or None]
    if marker:
        state = {"global_step": step, "max_steps": last_step}
        files["trainer_state.json"] = json.dumps(state).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    if age:
        for path in (*folder.iterdir(), folder):
            os.utime(path, (time.time() - age,) * 2)
    return folder


def write_config(*entries, **settings):
    defaults = {"depth": "weights", "every": "200ms", "resources": {"nice": 0}}
    config = defaults | settings | {"watch": list(entries) or [{"dir": "runs"}]}
    Path("screener.yaml").write_text(yaml.safe_dump(config))


def query(sql, *parameters, path="screener.duckdb"):
    if not Path(path).exists():
        return []
    with closing(Database(Path(path))) as database, database.reading() as connection:
        return connection.execute(sql, parameters).fetchall()


def verdicts(path="screener.duckdb"):
    return query("SELECT step, verdict FROM results ORDER BY run, step, id", path=path)


def wait_until(condition, timeout=60):
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition did not come about in time."
        time.sleep(pause := min(0.15, pause * 1.5))
    return value


def request(url, data=None, headers=None):
    """The status and the body."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers or {}), timeout=30) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class DaemonProcess:
    """``screener watch`` in the working directory."""

    def __init__(self, *options, environment=None):
        self._lines = []
        self.process = subprocess.Popen(
            [sys.executable, "-m", "screener", "watch", *map(str, options)],
            env=os.environ | (environment or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join(5)

    @property
    def log(self):
        return "".join(self._lines)

    @property
    def url(self):
        return self.wait_for(r"Listening on (http://[\d.:]+)")[1]

    def wait_for(self, pattern, timeout=60):
        try:
            return wait_until(lambda: re.search(pattern, self.log), timeout)
        except AssertionError:
            raise AssertionError(f"{pattern!r} is not in the log:\n{self.log}") from None

    def terminate(self):
        """The exit code, which must come within ten seconds."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(10)

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self._lines.append(line)
