"""The real worker process. Each start costs seconds, so faults strike while it is starting."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from screener.core.errors import ProbeFailedError, TransientError, UnsupportedError, UsageError
from screener.core.resources import Resources
from screener.measure.probe.placement import placement
from screener.measure.probe.prober import Prober
from screener.measure.probe.scratch import scratch_folder
from tests.support.models import save, tiny_llama
from tests.support.probing import CPU, REFERENCE, checkpoint_at, numbers, probe_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("run") / "ckpt")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def worker_of(prober):
    wait_for(lambda: prober._worker and prober._worker.alive)
    return psutil.Process(prober._worker.process.pid)


def test_a_death_fails_one_checkpoint_and_the_next_worker_lasts(folder, tmp_path, temporary, capfd):
    checkpoint = checkpoint_at(folder)
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working directory')")
    with closing(Prober(replace(CPU, threads=1))) as prober, ThreadPoolExecutor() as pool:
        for blow, message in [(signal.SIGKILL, "memory runs out"), (signal.SIGUSR2, "crashed")]:
            running = pool.submit(prober.run, checkpoint, REFERENCE)
            worker_of(prober).send_signal(blow)
            with pytest.raises(ProbeFailedError, match=message):
                running.result()

        readings = prober.run(checkpoint, REFERENCE)
        assert numbers(readings) == pytest.approx(probe_model(tiny_llama()))
        assert readings.values["rogue_share"].basis.tokenizer == checkpoint.vocabulary.family
        worker = worker_of(prober)
        limits = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        assert limits.items() <= worker.environ().items()

        worker.terminate()
        homemade = replace(checkpoint, config={**checkpoint.config, "model_type": "homemade"})
        with pytest.raises(UnsupportedError, match="never run"):
            prober.run(homemade, REFERENCE)
        assert prober.run(checkpoint, REFERENCE) == readings
        assert worker_of(prober) == worker
    assert not worker.is_running()
    assert not list(temporary.glob("screener-*"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("limit", "message"),
    [({"probe_timeout": 0.2}, "took over 0.2 s"), ({"memory_bytes": 10**7}, "at its cap")],
)
def test_a_worker_past_its_limit_is_ended(folder, limit, message):
    with closing(Prober(replace(CPU, **limit))) as prober:
        with pytest.raises(ProbeFailedError, match=message):
            prober.run(checkpoint_at(folder), REFERENCE)
        assert not prober._worker.alive


def test_close_ends_a_running_probe(folder):
    prober = Prober(CPU)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(prober.run, checkpoint_at(folder), REFERENCE)
        worker = worker_of(prober)
        prober.close()
        with pytest.raises(TransientError, match="was stopped"):
            running.result()
    assert not worker.is_running()


def test_the_parent_has_no_torch_and_its_worker_dies_with_it(folder, temporary):
    program = f"""
import pathlib, sys, threading, time
from tests.support.probing import *
from screener.measure.probe.prober import Prober
prober, checkpoint = Prober(CPU), checkpoint_at(pathlib.Path({str(folder)!r}))
threading.Thread(target=prober.run, args=[checkpoint, REFERENCE]).start()
while not prober._worker:
    time.sleep(0.01)
print("torch" in sys.modules, flush=True)
time.sleep(60)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(temporary)}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as parent:
        try:
            assert parent.stdout.readline() == b"False\n"
            (worker,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()

    def gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(gone)
    (abandoned,) = temporary.glob("screener-*")
    os.utime(abandoned, (0, 0))
    with scratch_folder() as in_use:
        os.utime(in_use, (0, 0))
        with scratch_folder():
            assert in_use.exists()
    assert not abandoned.exists()
    assert (folder / "model.safetensors").exists()


def test_the_memory_cap_decides_on_offloading(tmp_path):
    capped = replace(CPU, memory_bytes=psutil.Process().memory_info().rss + 10**8)
    assert placement(capped, 10**7, tmp_path) == {"device_map": {"": "cpu"}}
    assert 0 < placement(capped, 10**8, tmp_path)["max_memory"]["cpu"] < 10**8


def test_an_absent_device_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="There is no cuda:99"):
        placement(Resources(device="cuda:99"), 1, tmp_path)
