"""The GPU's worker, with torch on the CPU in the GPU's place."""

import numpy as np
import pytest

from screener.core.errors import ProbeFailedError
from screener.core.resources import Resources
from screener.measure.geometry.gram import CpuGram
from screener.measure.probe import products


def test_the_worker_agrees_with_numpy_and_reports_its_failure():
    rng = np.random.default_rng(0)
    blocks, vector = rng.normal(size=(3, 40, 1100)).astype(np.float32), rng.normal(size=1100)
    with products.worker_grams(Resources(threads=1), "cpu", "") as new_gram:
        theirs, untouched, ours = new_gram(1100), new_gram(1100), CpuGram(1100)
        for block in blocks:
            theirs.add(block)
            ours.add(block)
        for found, expected in zip(theirs.summarize(vector), ours.summarize(vector), strict=True):
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-2)
        assert untouched.summarize(vector)[0] == 0
        with pytest.raises(ProbeFailedError, match="RuntimeError"):
            theirs.add(blocks[0, :, :7])


@pytest.mark.parametrize(
    ("device", "idle", "shape", "on_cpu"),
    [
        ("auto", "GPU-a", (152_064, 3584), False),
        ("auto", "GPU-a", (50_257, 768), True),
        ("auto", "", (152_064, 3584), True),
        ("cpu", "GPU-a", (152_064, 3584), True),
    ],
)
def test_a_gpu_is_taken_only_if_it_is_idle_and_pays(monkeypatch, device, idle, shape, on_cpu):
    monkeypatch.setattr(products, "visible_gpus", lambda _: idle)
    with products.gram_maker(Resources(device=device, threads=2), *shape) as new_gram:
        assert isinstance(new_gram(4), CpuGram) == on_cpu
