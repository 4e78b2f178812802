"""The line from a base through its tune, on real tunes of a tiny model."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import screener
from screener.measure.metrics.line import SCALES
from screener.measure.probe.runtime.blending import blended
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.runtime.model import evaluating
from screener.measure.probe.runtime.stream import Stream
from tests.support.models import save, tiny_tokenizer, train, trained_llama, training_sequences
from tests.support.probing import CPU, checkpoint_at

TEXT = "\n".join(f"Order {n * 7919 % 1000} of {n} went to dock {n % 7}." for n in range(300))
TASK = {"task": "task.txt"}


@pytest.fixture(autouse=True)
def base():
    Path("task.txt").write_text(TEXT)
    return save(scaled(0), Path("base"))


@functools.cache
def _ends():
    sequences = torch.tensor(tiny_tokenizer()(TEXT)["input_ids"]).unfold(0, 32, 32)
    base = train(trained_llama(), steps=150, learning_rate=2e-3)
    mixed = torch.cat([sequences[:40], training_sequences()[::3]])
    tune = train(copy.deepcopy(base), steps=60, learning_rate=1e-3, sequences=mixed)
    return base, tune.state_dict()


def scaled(share):
    """The base, with this share of the best update along one tune's direction."""
    model, end = copy.deepcopy(_ends())
    model.load_state_dict({n: w.lerp(end[n], 2.5 * share) for n, w in model.state_dict().items()})
    return model


def finish(model, folder="run/checkpoint-80", last_step=80):
    save(model, Path(folder))
    state = {"global_step": 80, "max_steps": last_step}
    Path(folder, "trainer_state.json").write_text(json.dumps(state))
    return folder


def rules(result):
    return {finding.rule: finding.message for finding in result.findings}


def test_a_tune_that_stopped_early_has_headroom_whatever_it_gained():
    result = screener.screen(finish(scaled(0.15)), base="base", reference_text=TASK)
    assert result.metrics["tune_gain"] > 0.02
    assert (
        "the task loss is still falling: an update 1.5 times as large would gain"
        in (rules(result)["still_learning"])
    )


def test_a_tune_that_has_had_its_gain_is_quiet():
    result = screener.screen(finish(scaled(1)), base="base", reference_text=TASK)
    assert result.metrics["headroom"] < 0 < result.metrics["tune_gain"]
    assert not rules(result).keys() & {"still_learning", "overshot"}


def test_an_update_that_was_merged_twice_is_best_at_half(cli):
    save(scaled(2), Path("merged"))
    out = cli("check", "merged", "--base", "base", "--reference-text", "task=task.txt").out
    assert "At 0.5 of this update, the task loss is" in " ".join(out.split())
    assert "overshot" in out


def test_in_mid_run_the_line_is_walked_only_on_request():
    folder = finish(scaled(0.15), last_step=800)
    options = {"base": "base", "reference_text": TASK}
    assert "headroom" not in screener.screen(folder, **options).metrics
    asked = screener.screen(folder, headroom=True, **options)
    assert asked.metrics["headroom"] > 0
    assert "still_learning" not in rules(asked)


def test_a_line_from_a_former_base_is_walked_again():
    folder, options = finish(scaled(1)), {"base": "base", "reference_text": TASK, "db": "a.duckdb"}
    first = screener.screen(folder, **options).metrics["tune_gain"]
    assert screener.screen(folder, **options).metrics["tune_gain"] == first
    save(scaled(0.5), Path("base"))
    assert screener.screen(folder, **options).metrics["tune_gain"] < 0.8 * first


def test_a_base_with_another_tokenizer_gives_a_reason():
    save(scaled(0), Path("other"), tokenizer=tiny_tokenizer(700))
    result = screener.screen(finish(scaled(0.15)), base="other", reference_text=TASK, headroom=True)
    assert "headroom" not in result.metrics
    assert "different tokenizers" in result.measurement.readings.values["line_tokens"].evidence


def with_new_rows():
    model = scaled(1)
    model.resize_token_embeddings(model.config.vocab_size + 4)
    return model, model


def with_adapter():
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(scaled(0), settings)
    adapted.save_pretrained("tune")
    return None, adapted.merge_and_unload()


@pytest.mark.parametrize("make", [with_new_rows, with_adapter])
def test_each_point_is_the_model_that_mixing_the_weights_gives(make, base, monkeypatch):
    monkeypatch.setattr(Stream, "piece_elements", 3000)
    monkeypatch.setattr(Stream, "small_table", 0)
    whole, expected = make()
    if whole:
        save(whole, Path("tune"))
    start, end = scaled(0).state_dict(), {n: w.clone() for n, w in expected.state_dict().items()}
    ids = torch.tensor([[5, 9, 700, 31, expected.config.vocab_size - 1]])
    with (
        open_model(checkpoint_at(Path("tune"), base=base), CPU) as tune,
        open_model(checkpoint_at(base), CPU) as origin,
    ):
        for scale in SCALES:
            for name, weight in expected.state_dict().items():
                shared = slice(len(start[name]))
                weight[shared] = start[name].lerp(end[name][shared], scale)
            with blended(tune, origin, scale), evaluating():
                torch.testing.assert_close(tune.network(ids).logits, expected(ids).logits)
