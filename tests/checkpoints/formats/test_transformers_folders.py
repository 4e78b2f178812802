"""safetensors and pytorch_model.bin, single and sharded, and the ways such folders go wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from screener.core.errors import CorruptError, NotFoundError, UnsupportedError
from tests.support.layouts import assert_holds, cut, open_path
from tests.support.models import tiny_llama

INDEX = "model.safetensors.index.json"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5000000\n"


@pytest.fixture(scope="module")
def model():
    return tiny_llama()


@pytest.fixture
def sharded(model, tmp_path):
    model.save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    return tmp_path / "sharded"


def shards_of(folder):
    return sorted(folder.glob("model-*.safetensors"))


def edit_index(folder, **homes):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | homes}))


def save_bin_shards(state, folder):
    homes = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_save_pretrained(dtype, shard_size, tmp_path):
    model = tiny_llama().to(dtype)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    weights = open_path(tmp_path)
    assert_holds(weights, model.state_dict())
    assert weights.loads_by_name
    assert not weights.shadowed
    assert {f"torch.{tensor.dtype}" for tensor in weights.tensors.values()} == {str(dtype)}


def test_sharded_bin(model, tmp_path):
    save_bin_shards(model.state_dict(), tmp_path)
    weights = open_path(tmp_path)
    assert_holds(weights, model.state_dict())
    assert not weights.loads_by_name  # There is no config.


def test_one_shard_stands_for_its_set(model, sharded):
    assert_holds(open_path(shards_of(sharded)[1]), model.state_dict())


def test_the_config_can_name_the_weights(model, sharded):
    save_file({"chosen": torch.ones(2)}, sharded / "mine.safetensors")
    assert_holds(open_path(sharded), model.state_dict())
    (sharded / "config.json").write_text('{"transformers_weights": "mine.safetensors"}')
    assert list(open_path(sharded).tensors) == ["chosen"]


def test_a_cut_shard_loses_only_what_was_cut(model, sharded):
    shard = shards_of(sharded)[-1]
    size = shard.stat().st_size
    cut(shard)
    weights = open_path(sharded)
    assert weights.truncated == {shard.name: f"{size - 100:,} of {size:,} bytes"}
    assert len(weights.tensors) == len(model.state_dict()) - 1
    assert not weights.missing


@pytest.mark.parametrize("kept", [0, 3, 8, 50])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_cut_in_its_header_is_truncated(name, kept, model, tmp_path):
    (save_file if "safe" in name else torch.save)(model.state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    weights = open_path(tmp_path)
    assert (list(weights.truncated), weights.tensors) == ([name], {})


def test_a_lost_shard(sharded):
    lost = shards_of(sharded)[1]
    lost.unlink()
    assert open_path(sharded).missing == (lost.name,)


def test_a_lost_index(model, sharded):
    (sharded / INDEX).unlink()
    weights = open_path(sharded)
    assert weights.missing == (INDEX,)
    assert set(weights.tensors) == set(model.state_dict())


def test_a_tensor_that_its_shard_lacks(sharded):
    edit_index(sharded, ghost=shards_of(sharded)[0].name)
    assert open_path(sharded).missing == ("ghost",)


@pytest.mark.parametrize("name", ["../outside.safetensors", "a/../../outside.safetensors", None])
def test_an_index_cannot_lead_outside(name, sharded):
    outside = sharded.parent / "outside.safetensors"
    save_file({"secret": torch.ones(1)}, outside)
    edit_index(sharded, secret=name or str(outside))
    with pytest.raises(CorruptError, match="outside its folder"):
        open_path(sharded)


def test_the_links_of_a_hub_cache_are_followed(model, sharded, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(f"../sharded/{file.name}")
    assert_holds(open_path(snapshot), model.state_dict())


def test_a_stale_single_file_is_what_loads(sharded, tmp_path):
    from transformers import AutoModelForCausalLM

    tiny_llama(seed=1).save_pretrained(tmp_path / "old")
    shutil.copy(tmp_path / "old" / "model.safetensors", sharded)
    weights = open_path(sharded)
    assert_holds(weights, AutoModelForCausalLM.from_pretrained(sharded).state_dict())
    assert weights.shadowed == (shards_of(sharded)[0].name,)


def test_an_index_left_behind_by_saving_again_is_harmless(model, sharded):
    model.save_pretrained(sharded)
    weights = open_path(sharded)
    assert_holds(weights, model.state_dict())
    assert not weights.shadowed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_bin_copy_of_the_same_model_is_quiet(dtype, sharded):
    torch.save(tiny_llama().to(dtype).state_dict(), sharded / "pytorch_model.bin")
    assert not open_path(sharded).shadowed


def test_a_bin_of_another_step_is_shadowed(model, sharded):
    save_bin_shards({name: t + 1e-4 for name, t in model.state_dict().items()}, sharded)
    assert open_path(sharded).shadowed == ("pytorch_model-00001-of-00002.bin",)


def test_a_pointer_in_place_of_the_unused_format_is_quiet(sharded):
    (sharded / "pytorch_model.bin").write_text(POINTER)
    assert not open_path(sharded).shadowed


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", INDEX, "a.gguf", "a.ckpt", ".metadata"]
)
def test_a_git_lfs_pointer(name, tmp_path):
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(CorruptError, match="git lfs pull"):
        open_path(tmp_path)


def test_an_empty_folder(tmp_path):
    torch.save({}, tmp_path / "optimizer.pt")
    with pytest.raises(NotFoundError, match="holds no weights"):
        open_path(tmp_path)


def test_several_checkpoints_are_not_chosen_among(tmp_path):
    for name in ("a.ckpt", "b.ckpt"):
        torch.save({"w": torch.ones(1)}, tmp_path / name)
    with pytest.raises(NotFoundError, match=r"a\.ckpt, b\.ckpt\. Name one"):
        open_path(tmp_path)


@pytest.mark.parametrize(
    ("paths", "named"),
    [
        ("mp_rank_00/model_optim_rng.pt", "Megatron"),
        ("mp_rank_00_model_states.pt layer_01-model_00-model_states.pt", "DeepSpeed pipeline"),
        ("mp_rank_00_model_states.pt mp_rank_01_model_states.pt", "tensor-parallel"),
        ("pytorch_model_fsdp_rank0.bin", "per-rank FSDP"),
        ("flax_model.msgpack", "Flax"),
        ("tf_model.h5", "TensorFlow"),
        ("model.onnx", "ONNX"),
        ("model.nemo", "NeMo"),
        ("weights.npz", "MLX"),
    ],
)
def test_unsupported_layouts_are_named(paths, named, tmp_path):
    for path in paths.split():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(b"contents")
    with pytest.raises(UnsupportedError, match=named):
        open_path(tmp_path)
