"""NVML's answers are scripted here, so that the tests need no GPU."""

from types import SimpleNamespace

import pynvml
import pytest

from screener.core.errors import UsageError
from screener.measure.probe.gpus import check_device, idle_gpus, visible_gpus


@pytest.fixture
def cards(monkeypatch):
    cards = [
        SimpleNamespace(uuid=f"GPU-{c * 4}", name="H100", used=2**20, gpu=0, processes=[])
        for c in "abc"
    ]
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": cards.__getitem__,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetComputeRunningProcesses": lambda card: card.processes,
        "DeviceGetMemoryInfo": lambda card, version: card,
        "DeviceGetUtilizationRates": lambda card: card,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return cards


@pytest.mark.parametrize("sign", [{"processes": [1]}, {"used": 2**30}, {"gpu": 60}])
def test_any_sign_of_use_rules_a_gpu_out(cards, sign):
    vars(cards[1]).update(sign)
    assert visible_gpus("auto") == "GPU-aaaa,GPU-cccc"


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [("", ""), ("-1", ""), ("2,0", "ca"), ("1,9,0", "b"), ("GPU-cc", "c"), ("GPU-", "")],
)
def test_cuda_visible_devices_is_honoured(cards, monkeypatch, allowed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    assert "".join(uuid[-1] for uuid in idle_gpus()) == expected


def test_numbers_are_not_guessed_among_unlike_cards(cards, monkeypatch):
    cards[0].name = "T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert idle_gpus() == []
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert idle_gpus() == ["GPU-bbbb"]


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetUtilizationRates"])
def test_no_answer_means_no_gpu(cards, monkeypatch, call):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, call, refuse)
    assert visible_gpus("auto") == ""


def test_a_named_device_is_not_second_guessed(cards):
    assert visible_gpus("cpu") == ""
    assert visible_gpus("cuda:1") is None
    with pytest.raises(UsageError, match="'gpu' is not a device"):
        check_device("gpu")
