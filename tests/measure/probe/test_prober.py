"""The real worker process. Each start costs seconds, so faults strike while it is starting."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from screener.core.errors import ProbeFailedError, TransientError, UnsupportedError, UsageError
from screener.measure.probe import devices
from screener.measure.probe.prober import Prober
from tests.support.models import save, tiny_llama
from tests.support.probing import CPU, REFERENCE, checkpoint_at, numbers, probe_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("run") / "ckpt")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def worker_of(prober):
    wait_for(lambda: prober._worker and prober._worker.alive)
    return psutil.Process(prober._worker.process.pid)


def test_a_death_fails_one_checkpoint_only(folder, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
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
        # Strided tensors are read by the parent, and sent over.
        state = {
            name: each.t().contiguous().t() for name, each in tiny_llama().state_dict().items()
        }
        torch.save(state, folder.parent / "strided.pt")
        strided = checkpoint_at(folder.parent, "strided.pt", base=folder)
        assert numbers(prober.run(strided, REFERENCE)) == pytest.approx(numbers(readings))
        homemade = replace(checkpoint, config={**checkpoint.config, "model_type": "homemade"})
        with pytest.raises(UnsupportedError, match="never run"):
            prober.run(homemade, REFERENCE)
        assert prober.run(checkpoint, REFERENCE) == readings
        assert worker_of(prober) == worker
    assert not worker.is_running()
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


def test_the_parent_has_no_torch_and_its_worker_dies_with_it(folder):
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
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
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


def test_the_memory_cap_limits_the_room_for_batches():
    capped = replace(CPU, memory_bytes=psutil.Process().memory_info().rss + 10**8)
    assert 0 < devices.room(torch.device("cpu"), capped) < 2 * 10**8


def test_an_absent_device_is_a_usage_error():
    with pytest.raises(UsageError, match="There is no cuda:99"):
        devices.choose_device("cuda:99")
