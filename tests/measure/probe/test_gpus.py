"""NVML's answers are scripted here, so that the tests need no GPU."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from screener.core.errors import UsageError
from screener.measure.probe.gpus import check_device, idle_gpus, is_ours_alone, visible_gpus
from screener.measure.probe.runtime.placement import choose_devices


def unit(uuid, used=2**20):
    return SimpleNamespace(uuid=uuid, name="H100", used=used, gpu=0, processes=[], slices=[])


@pytest.fixture
def cards(monkeypatch):
    cards = [unit(f"GPU-{c * 4}") for c in "abc"]

    def handle(units, index):
        if index >= len(units) or units[index] is None:
            absent = index >= len(units)
            raise pynvml.NVMLError(
                pynvml.NVML_ERROR_NOT_FOUND if absent else pynvml.NVML_ERROR_NO_PERMISSION
            )
        return units[index]

    def utilization(card):
        if card.slices or card.uuid.startswith("MIG-"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return card

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda index: handle(cards, index),
        "DeviceGetMaxMigDeviceCount": lambda card: 7,
        "DeviceGetMigDeviceHandleByIndex": lambda card, index: handle(card.slices, index),
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetComputeRunningProcesses": lambda card: card.processes,
        "DeviceGetMemoryInfo": lambda card, version: card,
        "DeviceGetUtilizationRates": utilization,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return cards


@pytest.mark.parametrize("sign", [{"processes": [1]}, {"used": 2**30}, {"gpu": 60}])
def test_any_sign_of_use_rules_a_gpu_out(cards, sign):
    vars(cards[0]).update(sign)
    assert visible_gpus("auto") == "GPU-bbbb,GPU-cccc"


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ("", ""),
        ("-1", ""),
        ("2,0", "ca"),
        ("9,0", ""),
        ("1,9,0", "b"),
        ("GPU-cc", "c"),
        ("GPU-", ""),
    ],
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


def test_a_card_that_may_not_be_opened_hides_no_other(cards, monkeypatch):
    cards[0] = None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert idle_gpus() == ["GPU-cccc"]


def test_a_mig_slice_is_judged_by_itself(cards, monkeypatch):
    cards[0].slices = [unit("MIG-busy", used=2**33), None, unit("MIG-free")]
    assert idle_gpus() == ["MIG-free"]
    for allowed, expected in [("MIG-busy", []), ("MIG-free", ["MIG-free"]), ("1", [])]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        assert idle_gpus() == expected


def test_a_gpu_that_torch_cannot_use_is_reported(cards, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert choose_devices("auto") == [torch.device("cpu")]
    assert "A GPU is idle, but torch" in caplog.text


@pytest.mark.parametrize(
    ("use", "expected"),
    [({"processes": [1]}, True), ({"processes": [1, 2]}, False), ({"used": 5 * 10**9}, False)],
)
def test_a_worker_stays_only_on_a_gpu_that_nobody_else_has_come_onto(cards, use, expected):
    vars(cards[1]).update({"used": 6 * 10**8} | use)
    assert is_ours_alone("auto", "GPU-bbbb") == expected
