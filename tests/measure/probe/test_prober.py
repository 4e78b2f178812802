"""The real worker process. Each start costs seconds, so most faults strike while it starts."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from screener.core.errors import ProbeFailedError, TransientError, UnsupportedError
from screener.measure.probe import contents
from screener.measure.probe.prober import Prober, WorkerPool
from tests.support import layouts
from tests.support.chats import save_chat
from tests.support.models import save, tiny_llama
from tests.support.probing import CPU, REFERENCE, checkpoint_at, numbers, probe_folder, probe_model


class WatchedPool(WorkerPool):
    """Shares no worker with other tests, and shows the processes that it hands out."""

    def __init__(self):
        super().__init__()
        self.taken = []

    def take(self, threads, gpus):
        self.taken.append(worker := super().take(threads, gpus))
        return worker

    def running(self):
        wait_for(lambda: self.taken and self.taken[-1].alive)
        return psutil.Process(self.taken[-1].process.pid)


@pytest.fixture
def pool():
    return WatchedPool()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(), tmp_path_factory.mktemp("run") / "ckpt")


@pytest.fixture
def reuses(caplog):
    """Counts the tasks that found their model open."""
    caplog.set_level(logging.DEBUG, "screener.measure.probe.prober")
    return lambda: caplog.text.count("the model is still open")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def score(prober, checkpoint):
    return prober.run("score", checkpoint, reference=REFERENCE)


@pytest.mark.slow
def test_a_death_fails_one_checkpoint_only(folder, pool, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    checkpoint = checkpoint_at(folder)
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working directory')")
    with closing(Prober(replace(CPU, threads=1), pool)) as prober, ThreadPoolExecutor() as threads:
        for blow, message in [(signal.SIGKILL, "memory runs out"), (signal.SIGUSR2, "crashed")]:
            running = threads.submit(score, prober, checkpoint)
            pool.running().send_signal(blow)
            with pytest.raises(ProbeFailedError, match=message):
                running.result()

        readings = score(prober, checkpoint)
        assert numbers(readings) == pytest.approx(probe_model(tiny_llama()))
        assert readings.values["rogue_share"].basis.tokenizer == checkpoint.vocabulary.family
        worker = pool.running()
        limits = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        assert limits.items() <= worker.environ().items()

        worker.terminate()  # As a scheduler signals every process of a job. It is ignored.
        # Strided tensors are read by the parent, and sent over.
        state = {
            name: each.t().contiguous().t() for name, each in tiny_llama().state_dict().items()
        }
        torch.save(state, folder.parent / "strided.pt")
        strided = checkpoint_at(folder.parent, "strided.pt", base=folder)
        assert numbers(score(prober, strided)) == pytest.approx(numbers(readings))
        homemade = replace(checkpoint, config={**checkpoint.config, "model_type": "homemade"})
        with pytest.raises(UnsupportedError, match="never run"):
            score(prober, homemade)
        assert score(prober, checkpoint) == readings
        assert pool.running() == worker
    assert not worker.is_running()
    assert capfd.readouterr() == ("", "")


def test_tasks_that_follow_share_the_open_model(tmp_path, reuses):
    chat = save_chat(tmp_path / "chat")
    with closing(Prober(CPU, linger=600)) as prober:
        first = score(prober, checkpoint_at(chat))
        assert (score(prober, checkpoint_at(chat)), reuses()) == (first, 1)
        answers = prober.run("generate", checkpoint_at(chat))
        assert (answers.get("sample_answers"), reuses()) == (6, 2)
        # Generation made the weights resident, so they were freed at once.
        assert (score(prober, checkpoint_at(chat)), reuses()) == (first, 2)
        prober.release()
        assert (score(prober, checkpoint_at(chat)), reuses()) == (first, 2)


def test_a_model_that_has_changed_is_opened_again(folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    adapter = layouts.write_adapter(tmp_path / "adapter", str(base), value=0.3)
    config, weights = adapter / "adapter_config.json", base / "model.safetensors"

    def rescale():
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 999}))

    def overwrite_and_keep_the_time():
        before, model = weights.stat(), tiny_llama()
        model.model.norm.weight.data *= 3
        save(model, base)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    with closing(Prober(CPU, linger=600)) as prober:
        last = numbers(score(prober, checkpoint_at(adapter, base=base)))
        for change in (rescale, overwrite_and_keep_the_time):
            change()
            now = numbers(score(prober, checkpoint_at(adapter, base=base)))
            assert now == pytest.approx(probe_folder(adapter, base=base))
            assert now != pytest.approx(last)
            last = now


@pytest.mark.slow
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_worker_keeps_its_gpu_through_a_backlog_unless_others_come(
    folder, pool, tmp_path, monkeypatch, is_alone
):
    """There may be no GPU here, so the worker is marked as its reply would mark it."""
    monkeypatch.setattr("screener.measure.probe.prober.is_ours_alone", lambda *_: is_alone)
    other = checkpoint_at(shutil.copytree(folder, tmp_path / "other"))
    with closing(Prober(CPU, pool, linger=600)) as prober:
        for checkpoint in (checkpoint_at(folder), other):
            prober.move_on()
            score(prober, checkpoint)
            pool.taken[-1].holds_gpu = True
        assert [each.alive for each in pool.taken] == ([True] if is_alone else [False, True])
        prober.move_on()
        prober.move_on()  # No probe came of the last checkpoint.
        assert not any(each.alive for each in pool.taken)


def test_a_probe_that_advances_is_never_timed_out(folder, monkeypatch):
    """Every read is slow and goes through the parent, as across a network."""
    real = contents.prepare

    def slowly(checkpoint, threads):
        found, fetch = real(checkpoint, threads)
        remote = tuple(replace(weight, place=None) for weight in found.weights)
        return replace(found, weights=remote), lambda *read: (time.sleep(0.2), fetch(*read))[1]

    with closing(Prober(CPU)) as prober:
        expected = numbers(score(prober, checkpoint_at(folder)))
    monkeypatch.setattr("screener.measure.probe.prober.prepare", slowly)
    with closing(Prober(replace(CPU, probe_timeout=3))) as prober:
        assert numbers(score(prober, checkpoint_at(folder))) == pytest.approx(expected)


def test_an_idle_model_is_freed_in_time(folder, reuses):
    freed = threading.Event()

    class Noting(Prober):
        def release(self, **options):
            super().release(**options)
            freed.set()

    with closing(Noting(CPU, linger=0)) as prober:
        first = score(prober, checkpoint_at(folder))
        assert freed.wait(60)
        before = reuses()
        assert (score(prober, checkpoint_at(folder)), reuses()) == (first, before)


def test_a_spare_worker_goes_to_the_next_prober_and_ends_with_the_block(pool):
    with pool.keeping_spare():
        for resources in (
            replace(CPU, threads=1),
            replace(CPU, threads=1),
            replace(CPU, threads=3),
        ):
            with closing(Prober(resources, pool)) as prober:
                prober.warm_up()
        first, again, other = pool.taken
        assert (first is again, first.alive, other.alive) == (True, False, True)
    assert not other.alive


@pytest.mark.parametrize(
    ("limit", "message"),
    [({"probe_timeout": 0.2}, "no progress for 0.2 s"), ({"memory_bytes": 10**7}, "at its cap")],
)
def test_a_worker_past_its_limit_is_ended(folder, pool, limit, message):
    with closing(Prober(replace(CPU, **limit), pool)) as prober:
        with pytest.raises(ProbeFailedError, match=message):
            score(prober, checkpoint_at(folder))
        assert [worker.alive for worker in pool.taken] == [False]


def test_close_ends_a_running_probe(folder, pool):
    prober = Prober(CPU, pool)
    with pool.keeping_spare(), ThreadPoolExecutor() as threads:
        running = threads.submit(score, prober, checkpoint_at(folder))
        worker = pool.running()
        prober.close()
        with pytest.raises(TransientError, match="was stopped"):
            running.result()
        assert not worker.is_running()


@pytest.mark.slow
def test_the_parent_has_no_torch_and_its_busy_worker_dies_with_it(folder):
    program = f"""
import pathlib, sys, threading, time
from tests.support.probing import *
from screener.measure.probe.prober import Prober
prober, checkpoint = Prober(CPU), checkpoint_at(pathlib.Path({str(folder)!r}))
prober.run("compare", checkpoint, checkpoint, reference=REFERENCE)
print("torch" in sys.modules, flush=True)
while True:
    prober.run("score", checkpoint, reference=REFERENCE)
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
