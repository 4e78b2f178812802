import argparse
import collections
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from screener.checkpoints.formats.pickles import entries, unpickle_whole
from screener.core.errors import UnsupportedError
from tests.support.layouts import assert_holds, cut, open_path, values
from tests.support.models import tiny_llama

CONTAINERS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(content, folder, zipped=True, **options):
    torch.save(content, folder / "saved.pt", _use_new_zipfile_serialization=zipped, **options)
    return folder / "saved.pt"


@CONTAINERS
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_state_dict(zipped, protocol, tmp_path):
    state = tiny_llama(tie_word_embeddings=True).bfloat16().state_dict()
    weights = open_path(saved(state, tmp_path, zipped, pickle_protocol=protocol))
    assert_holds(weights, state)
    assert weights.tensors["lm_head.weight"] is weights.tensors["model.embed_tokens.weight"]


@CONTAINERS
def test_views_of_one_storage(zipped, tmp_path):
    flat = torch.arange(600.0)
    tagged = flat[:3]
    tagged.note = "makes torch pickle it another way"
    state = {
        "offset": flat[100:160].view(6, 10),
        "transposed": flat.view(20, 30).T,
        "stepped": flat.view(20, 30)[3::2, 5::4],
        "expanded": flat[7:11].expand(3, 4),
        "scalar": flat[9],
        "empty": flat[:0],
        "parameter": torch.nn.Parameter(flat[20:24]),
        "tagged": tagged,
        "integers": torch.arange(4),
        "truths": torch.tensor([True, False]),
    }
    assert_holds(open_path(saved(state, tmp_path, zipped)), state)


@given(data=st.data())
def test_any_span_of_any_view(data, tmp_path_factory):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    strides = [data.draw(st.sampled_from([0, 1, 2, 7, 3000])) for _ in shape]
    view = torch.arange(70_000).bfloat16().as_strided(shape, strides, data.draw(st.integers(0, 9)))
    tensor = open_path(saved({"view": view}, tmp_path_factory.getbasetemp())).tensors["view"]
    start, stop = sorted(data.draw(st.integers(0, view.numel())) for _ in range(2))
    expected = view.flatten()[start:stop].float().numpy()
    np.testing.assert_array_equal(tensor.read(start, stop).astype(np.float32), expected)


def test_newer_types_keep_their_width(tmp_path):
    state = {"codes": torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn)}
    tensor = open_path(saved(state, tmp_path)).tensors["codes"]
    assert (tensor.dtype, tensor.is_float) == ("float8_e4m3fn", False)
    assert values(tensor).tolist() == [1, -2]


@CONTAINERS
def test_a_cut_file(zipped, tmp_path):
    cut(path := saved({"w": torch.ones(100)}, tmp_path, zipped))
    assert list(open_path(path).truncated) == ["saved.pt"]


def test_a_whole_pickled_module(tmp_path):
    model = torch.nn.ModuleDict({"model": torch.nn.BatchNorm1d(3), "head": torch.nn.Linear(3, 5)})
    assert_holds(open_path(saved(model, tmp_path)), model.state_dict())


def stepped_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(input_ids=torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]])).loss.backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("key", ["model", "model_state_dict", "my_network"])
def test_a_home_made_checkpoint(key, tmp_path):
    model = tiny_llama()
    content = {
        "optimizer_state_dict": stepped_optimizer(model).state_dict(),
        key: model.state_dict(),
        "rng_state": torch.get_rng_state(),
        "best_loss": torch.tensor(2.5),
        "args": argparse.Namespace(rate=np.float32(0.1), seen={1, 2}),
        "step": 40,
    }
    weights = open_path(saved(content, tmp_path))
    assert_holds(weights, model.state_dict())
    assert (weights.step, weights.loads_by_name) == (40, False)


def test_nanogpt(tmp_path):
    head = torch.randn(64, 8)
    state = {"_orig_mod.transformer.wte.weight": head, "_orig_mod.lm_head.weight": head}
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "block_size": 16, "vocab_size": 64}
    content = {"model": state, "model_args": sizes | {"bias": False}, "iter_num": 250}
    torch.save(content, tmp_path / "ckpt.pt")
    weights = open_path(tmp_path)
    assert_holds(weights, state)
    assert (weights.layout, weights.step, weights.config["n_positions"]) == ("nanogpt", 250, 16)


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_save_state(safe, tmp_path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), tiny_llama()
    accelerator.prepare(model, stepped_optimizer(model), tiny_llama(seed=1))
    accelerator.save_state(tmp_path, safe_serialization=safe)
    weights = open_path(tmp_path)
    assert_holds(weights, model.state_dict())
    assert not weights.shadowed


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.model = tiny_llama()

        def training_step(self, batch):
            return self.model(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task(argparse.Namespace(rate=0.1))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, default_root_dir=tmp_path, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.arange(6).view(2, 3)))
    weights = open_path(tmp_path / "checkpoints")
    assert_holds(weights, task.state_dict())
    assert weights.step == 2


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@CONTAINERS
def test_nothing_in_a_pickle_runs(zipped, tmp_path):
    evidence, state = tmp_path / "it ran", {"w": torch.ones(2)}
    path = saved({"state_dict": state, "extra": MakesAFolder(evidence)}, tmp_path, zipped)
    assert_holds(open_path(path), state)
    assert not evidence.exists()
    torch.load(path, weights_only=False)
    assert evidence.exists()


def test_nothing_in_a_distributed_table_runs(tmp_path):
    evidence = tmp_path / "it ran"
    table = argparse.Namespace(state_dict_metadata={"w": MakesAFolder(evidence)})
    (tmp_path / ".metadata").write_bytes(pickle.dumps(table))
    assert not open_path(tmp_path).tensors
    assert not evidence.exists()


PLAIN_DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(PLAIN_DATA, st.integers(0, 5))
def test_plain_data_reads_as_pickle_reads_it(data, protocol):
    assert unpickle_whole("file", pickle.dumps(data, protocol)) == data


def test_the_ordered_dict_of_python_2():
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["a", 1], ["b", 2]],)

    assert entries(unpickle_whole("file", pickle.dumps(Old(), 2))) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"w": torch.empty(2, device="meta")}, "meta tensor"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
        ({"model": {}, "args": None, "checkpoint_version": 3.0}, "Megatron"),
    ],
)
def test_what_cannot_be_read_is_named(content, named, tmp_path):
    with pytest.raises(UnsupportedError, match=named):
        open_path(saved(content, tmp_path))


def test_a_zip_that_was_packed_again_is_not_misread(tmp_path):
    with (
        zipfile.ZipFile(saved({"w": torch.ones(50)}, tmp_path)) as plain,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(UnsupportedError, match="compressed"):
        open_path(tmp_path / "packed.pt")


def test_a_file_past_four_gigabytes(tmp_path):
    """Written with holes in place of the values, so it takes no room on the disk."""
    with torch.serialization.skip_data():
        path = saved(
            {"big": torch.empty(2**32 + 8, dtype=torch.uint8), "w": torch.ones(3)}, tmp_path
        )
    tensors = open_path(path).tensors
    with path.open("r+b") as file:
        file.seek(torch._C.PyTorchFileReader(str(path)).get_record_offset("data/1"))
        file.write(np.float32([1, 2, 3]).tobytes())
    assert tensors["big"].shape == (2**32 + 8,)
    assert values(open_path(path).tensors["w"]).tolist() == [1, 2, 3]
