"""Where weights live. accelerate is real here, and the several devices are stand-ins."""

from contextlib import ExitStack
from dataclasses import replace

import psutil
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from peft import LoraConfig, get_peft_model

from screener.core.errors import UsageError
from screener.measure.exam.table import ABILITIES
from screener.measure.probe.reference import load_reference
from screener.measure.probe.runtime.lazy import Lazy
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.runtime.packing import Tree
from screener.measure.probe.runtime.placement import choose_devices, make_resident, place, room
from screener.measure.probe.runtime.stream import Stream
from screener.measure.probe.tasks.compare import compare
from screener.measure.probe.tasks.generate import answer_prompts, generate
from screener.measure.probe.tasks.line import walk_line
from screener.measure.probe.tasks.score import measure
from tests.support.chats import chat_llama, save_chat
from tests.support.devices import StandInDevices
from tests.support.probing import CPU, REFERENCE, checkpoint_at, numbers

TEXT = REFERENCE | {"chat": load_reference({})["chat"]}
FIRST, SECOND = torch.device("cpu", 0), torch.device("cpu", 1)


@pytest.fixture(scope="module", params=[False, True], ids=["untied", "tied"])
def checkpoint(request, tmp_path_factory):
    model = chat_llama(num_hidden_layers=6, tie_word_embeddings=request.param)
    return checkpoint_at(save_chat(tmp_path_factory.mktemp("chat"), model=model))


@pytest.fixture
def model(checkpoint):
    with open_model(checkpoint, CPU) as opened:
        yield opened


def size_of(model):
    return 4 * model.network.num_parameters()


def is_streamed(model):
    lazy = any(isinstance(weight, Lazy) for weight in model.network.parameters())
    assert model.resident != lazy
    return lazy


def spread(model):
    make_resident(model, {FIRST: int(0.9 * size_of(model)), SECOND: size_of(model)})
    assert {weight.device for weight in model.network.parameters()} == {FIRST, SECOND}


def test_on_the_host_weights_are_resident_only_if_the_task_is_worth_them(model):
    size, expected = size_of(model), numbers(measure(model, TEXT))
    place(model, CPU, host_bytes=size - 1)
    assert is_streamed(model)
    place(model, CPU, host_bytes=size)
    assert not is_streamed(model)
    assert size_of(model) == size  # Tied weights are held once.
    assert numbers(measure(model, TEXT)) == pytest.approx(expected, rel=1e-4)


def test_weights_that_do_not_fit_stay_streamed(model):
    place(model, replace(CPU, memory_bytes=1), host_bytes=size_of(model))
    assert is_streamed(model)
    make_resident(model, dict.fromkeys((FIRST, SECOND), size_of(model) // 3))
    assert is_streamed(model)


def test_a_second_device_is_used_only_if_it_is_needed(model):
    with StandInDevices():
        make_resident(model, dict.fromkeys((FIRST, SECOND), 2 * size_of(model)))
        assert {weight.device for weight in model.network.parameters()} == {FIRST}


@pytest.mark.slow
def test_every_task_gives_the_same_on_two_devices(model, checkpoint):
    scores, answers = numbers(measure(model, TEXT)), generate(model)
    with open_model(checkpoint, CPU) as other, StandInDevices():
        spread(model)
        assert numbers(measure(model, TEXT)) == pytest.approx(scores, rel=1e-4)
        assert generate(model) == answers
        make_resident(other, {SECOND: 2 * size_of(other)})
        _, divergence = compare(model, other, TEXT)
    assert (divergence.kl, divergence.top1_agreement) == pytest.approx((0, 1), abs=1e-5)


def run_every_task(tune, base):
    prompts = TEXT["chat"].first(3)
    return (
        numbers(measure(tune, TEXT, 1200, list(ABILITIES)))
        | numbers(generate(tune))
        | numbers(answer_prompts(tune, "task", prompts))
        | numbers(walk_line(tune, base, REFERENCE, "math", ""))
        | {"kl": compare(base, tune, TEXT)[1].kl}
    )


def on_an_accelerator(checkpoints, monkeypatch, *, resident):
    monkeypatch.setattr("screener.measure.probe.runtime.loading.choose_devices", lambda _: [FIRST])
    with StandInDevices().following_lazy_weights(), ExitStack() as stack:
        models = [stack.enter_context(open_model(each, CPU)) for each in checkpoints]
        for model in models if resident else ():
            make_resident(model, {FIRST: 2 * size_of(model)})
        return run_every_task(*models)


@pytest.fixture(scope="module")
def tune_and_base(tmp_path_factory):
    base, tune = (tmp_path_factory.mktemp(name) for name in ("base", "tune"))
    save_chat(base, model=chat_llama())
    settings = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(chat_llama(), settings).save_pretrained(tune)
    return checkpoint_at(tune, base=base), checkpoint_at(base)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [False, True])
def test_every_task_gives_the_same_on_an_accelerator(tune_and_base, monkeypatch, resident):
    with open_model(tune_and_base[0], CPU) as tune, open_model(tune_and_base[1], CPU) as base:
        expected = run_every_task(tune, base)
    found = on_an_accelerator(tune_and_base, monkeypatch, resident=resident)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_the_stand_ins_catch_an_update_that_is_left_on_the_host(tune_and_base, monkeypatch):
    def careless(stream, x, weight):
        product = stream.product(x, stream.pieces(weight), weight.shape[0])
        return (
            product + (x @ stream.whole(weight.update.right).T).sum() if weight.update else product
        )

    monkeypatch.setattr(Stream, "linear", careless)
    with pytest.raises(RuntimeError, match="'cpu', 'cpu:0'"):
        on_an_accelerator(tune_and_base, monkeypatch, resident=False)


def test_the_stand_ins_catch_a_mask_that_is_left_on_the_host(tune_and_base, monkeypatch):
    real = Tree.blocks
    with StandInDevices(), open_model(tune_and_base[1], CPU) as model:
        make_resident(model, {FIRST: 2 * size_of(model)})
        monkeypatch.setattr(Tree, "blocks", lambda tree, _: real(tree, torch.device("cpu")))
        with pytest.raises(RuntimeError, match="'cpu', 'cpu:0'"):
            measure(model, TEXT)


def test_the_stand_ins_catch_layers_that_are_not_sent_their_inputs(model):
    with StandInDevices():
        spread(model)
        remove_hook_from_module(model.body.layers, recurse=True)
        with pytest.raises(RuntimeError, match="cpu:0', 'cpu:1"):
            measure(model, TEXT)


def test_the_memory_cap_limits_the_room_for_batches():
    capped = replace(CPU, memory_bytes=psutil.Process().memory_info().rss + 10**8)
    assert 0 < room(torch.device("cpu"), capped) < 2 * 10**8


def test_an_absent_device_is_a_usage_error():
    with pytest.raises(UsageError, match="There is no cuda:99"):
        choose_devices("cuda:99")
