"""Layouts in which each rank writes its own part."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from screener.checkpoints.formats.views import Chunks
from screener.core.errors import CorruptError, UnsupportedError
from tests.support.layouts import (
    WRITTEN,
    all_values,
    assert_holds,
    copy_written,
    cut,
    meta_state,
    open_path,
    save_meta,
    save_mistral,
    values,
)
from tests.support.models import tiny_llama

LAYOUTS = ["dcp-fsdp", "dcp-columns", "dcp-safetensors", "zero1", "zero2", "zero3"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_three_ranks_give_the_weights_of_one(name):
    assert_holds(open_path(WRITTEN / name), all_values(open_path(WRITTEN / "untied")))


def test_zero_3_with_tied_and_frozen_weights():
    weights = open_path(WRITTEN / "zero3-tied-frozen")
    expected = all_values(open_path(WRITTEN / "tied"))
    assert_holds(weights, expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})
    assert weights.tensors["lm_head.weight"] is weights.tensors["model.embed_tokens.weight"]
    assert weights.step == 1


@pytest.mark.parametrize("name", ["dcp-fsdp", "dcp-columns", "zero3"])
@given(spans=st.lists(st.tuples(*[st.integers(0, 400)] * 2).map(sorted), max_size=3))
def test_any_spans_across_ranks(name, spans):
    whole = values(open_path(WRITTEN / "untied").tensors["lm_head.weight"]).ravel()
    parts = open_path(WRITTEN / name).tensors["lm_head.weight"].read_spans(spans)
    assert [part.tolist() for part in parts] == [whole[a:b].tolist() for a, b in spans]


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(1, 3)] * 2), max_size=4))
def test_tiling_agrees_with_counting(boxes):
    for kept in itertools.product([False, True], repeat=len(boxes)):
        chosen = list(itertools.compress(boxes, kept))
        counts = np.zeros((5, 5))
        for row, column, height, width in chosen:
            counts[row : row + height, column : column + width] += 1
        chunks = Chunks(*np.hsplit(np.array(chosen, int).reshape(-1, 4), 2), None, None)
        assert chunks.tile((1, 2)) == ((counts[:1, :2] == 1).all() and counts.sum() == 2)


@pytest.mark.parametrize(
    ("name", "lost", "reported"),
    [
        ("dcp-fsdp", "__1_0.distcp", None),
        ("dcp-fsdp", ".metadata", None),
        ("dcp-columns", "__1.metadata", "lm_head.weight"),
        ("dcp-safetensors", "shard-00001-*", "shard-00001-*"),
        ("dcp-safetensors", "shard-00002-*", "shard-00002-*"),
        ("dcp-safetensors", "shard-00003-*", "shard-00003-*"),
        ("zero2", "mp_rank_00_model_states.pt", "*_model_states.pt"),
        ("zero3", "zero_pp_rank_2_mp_rank_00_optim_states.pt", None),
        ("zero3", "zero_pp_rank_0_mp_rank_00_model_states.pt", None),
    ],
)
def test_a_lost_rank(name, lost, reported, tmp_path):
    folder = copy_written(name, tmp_path)
    next(folder.rglob(lost)).unlink()
    weights = open_path(folder)
    assert (reported or lost) in weights.missing
    assert "lm_head.weight" not in weights.tensors


@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ("dcp-fsdp", "__2_0.distcp"),
        ("dcp-safetensors", "shard-00002-*"),
        ("zero1", "mp_rank_00_model_states.pt"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_cut_rank(name, damaged, tmp_path):
    folder = copy_written(name, tmp_path)
    cut(file := next(folder.rglob(damaged)))
    assert list(open_path(folder).truncated) == [file.name]


def test_one_ranks_slices_are_not_taken_for_a_model(tmp_path):
    slices = next((WRITTEN / "dcp-safetensors").glob("shard-00002-*"))
    (tmp_path / "model.safetensors").write_bytes(slices.read_bytes())
    with pytest.raises(UnsupportedError, match="one rank's slices"):
        open_path(tmp_path)


def test_deepspeed_loads_the_tag_that_latest_names(tmp_path):
    folder = copy_written("zero3", tmp_path)
    (folder / "global_step0").mkdir()
    assert open_path(folder).step == 1


def test_trainers_fsdp_subfolder(tmp_path):
    copy_written("dcp-fsdp", tmp_path).rename(tmp_path / "pytorch_model_fsdp_0")
    (tmp_path / "optimizer_0").mkdir()
    assert open_path(tmp_path).layout == "dcp"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_installed_torch_writes_what_is_read(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = tiny_llama().bfloat16().state_dict()
    moments = {"state": {"lm_head.weight": {"exp_avg": torch.ones(768, 32)}}, "groups": [{"lr": 1}]}
    dcp.save({"app": {"model": state, "optim": moments}}, checkpoint_id=tmp_path / "nested")
    assert_holds(open_path(tmp_path / "nested"), state)
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")))
    assert_holds(open_path(tmp_path / "whole"), state)


@pytest.mark.parametrize(("ranks", "axis"), [(1, 0), (2, 0), (2, 1), (4, 0)])
def test_meta(ranks, axis, tmp_path):
    model = tiny_llama(num_attention_heads=4, num_key_value_heads=2)
    weights = open_path(save_meta(model, tmp_path, ranks, axis))
    assert_holds(weights, meta_state(model))
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_key_value_heads"):
        assert weights.config[key] == getattr(model.config, key)


def test_meta_without_its_last_file(tmp_path):
    save_meta(tiny_llama(), tmp_path, ranks=2)
    (tmp_path / "consolidated.01.pth").unlink()
    weights = open_path(tmp_path)
    assert (weights.missing, weights.tensors) == (("consolidated.01.pth",), {})


def test_meta_files_of_two_models(tmp_path):
    save_meta(tiny_llama(), tmp_path, ranks=2)
    other = save_meta(tiny_llama(vocab_size=512), tmp_path / "other", ranks=2)
    (other / "consolidated.01.pth").replace(tmp_path / "consolidated.01.pth")
    with pytest.raises(CorruptError, match="unlike the first"):
        open_path(tmp_path)


def test_mistral_alone_and_beside_transformers_weights(tmp_path):
    model = tiny_llama()
    weights = open_path(save_mistral(model, tmp_path))
    assert_holds(weights, meta_state(model))
    assert (weights.layout, weights.config["model_type"]) == ("mistral", "mistral")
    model.save_pretrained(tmp_path)
    weights = open_path(tmp_path)
    assert_holds(weights, model.state_dict())
    assert not weights.shadowed


def test_a_mixture_of_experts_is_not_called_mistral(tmp_path):
    params = save_mistral(tiny_llama(), tmp_path) / "params.json"
    params.write_text(json.dumps(json.loads(params.read_text()) | {"moe": {"num_experts": 8}}))
    assert "model_type" not in open_path(tmp_path).config
