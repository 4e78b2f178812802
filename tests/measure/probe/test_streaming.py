"""Weights stay in their files, are read once, and give what transformers gives."""

import math
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from screener.core.errors import ChangedError, ProbeFailedError
from screener.measure.probe.runtime.batches import forward
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.runtime.passages import Window
from screener.measure.probe.runtime.stream import Stream
from screener.measure.probe.tasks.score import measure
from tests.support.architectures import streaming_error
from tests.support.models import save, tiny_llama
from tests.support.probing import CPU, REFERENCE, checkpoint_at, numbers, probe_folder, probe_model

# Each stores or uses its weights in a way of its own. benchmarks.probe tries every architecture.
ARCHITECTURES = "gpt2 gpt_neox falcon mamba rwkv mixtral deepseek_v3 gpt_oss llama4_text gemma3"


class Counting(Stream):
    """Tiny matrices come in pieces and by row, as large ones do."""

    piece_elements, small_table = 1000, 0

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.reads, self.rows = Counter(), []
        real = self.feed.read

        def read(weight, spans, *into):
            rows = sum(stop - start for start, stop in spans)
            self.reads[weight.name] += rows * math.prod(weight.shape[1:])
            return real(weight, spans, *into)

        self.feed.read = read

    def product(self, x, pieces, rows):
        self.rows.append(len(x))
        return super().product(x, pieces, rows)


class InBfloat16(Stream):
    narrowest_tuned = 1

    def tuned_product(self):
        return torch.bfloat16, lambda x, matrix, result: result.copy_(x @ matrix.T)


def counted(folder):
    return open_model(checkpoint_at(folder), CPU, stream_type=Counting)


def mixture():
    sizes = tiny_llama().config.to_diff_dict() | {"model_type": "mixtral"}
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, num_local_experts=12)
    )


@pytest.mark.parametrize("kind", ARCHITECTURES.split())
def test_the_loss_is_transformers_own(kind, tmp_path):
    assert streaming_error(kind, tmp_path, stream_type=Counting) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES.split())
def test_resident_weights_give_it_too(kind, tmp_path):
    assert streaming_error(kind, tmp_path, keep=True) < 1e-5


def test_each_matrix_is_read_once_and_not_before_it_is_used(tmp_path):
    model = tiny_llama()
    sizes = {name: p.numel() for name, p in model.named_parameters() if p.ndim == 2}
    with counted(save(model, tmp_path)) as streamed:
        reads = streamed.stream.reads
        assert reads.keys() & sizes == {"model.embed_tokens.weight"}
        reads.clear()
        values = numbers(measure(streamed, REFERENCE))
    assert reads.pop("model.embed_tokens.weight") < sizes.pop("model.embed_tokens.weight") / 2
    assert reads == sizes
    assert values == pytest.approx(probe_model(model), rel=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_a_mixture_reads_only_the_experts_that_it_uses(tmp_path, fused):
    save(mixture(), tmp_path, save_original_format=not fused)
    with counted(tmp_path) as streamed:
        forward(streamed, [Window((5, 5), 0, 1)])
    reads = streamed.stream.reads
    layers, chosen, expert = 2, 2, 3 * 32 * 64
    assert sum(n for name, n in reads.items() if "experts" in name) == layers * chosen * expert


def test_a_missing_expert_is_refused(tmp_path):
    state = load_file(save(mixture(), tmp_path) / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.11.w2.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ProbeFailedError, match=r"layers\.1\.mlp\.experts\.down_proj"):
        probe_folder(tmp_path)


def test_a_stored_head_that_differs_is_used_whatever_the_config_ties(tmp_path):
    model = tiny_llama()
    model.lm_head.weight.data[:-5] = model.model.embed_tokens.weight.data[:-5]
    model.lm_head.weight.data[-5:] *= 100
    expected = probe_model(model)
    save(model, tmp_path)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path)
    with counted(tmp_path) as streamed:
        assert numbers(measure(streamed, REFERENCE)) == pytest.approx(expected, rel=1e-5)


def test_a_file_cut_short_in_mid_pass_gives_no_number(tmp_path):
    with open_model(checkpoint_at(save(tiny_llama(), tmp_path)), CPU) as streamed:
        with (tmp_path / "model.safetensors").open("r+b") as file:
            file.truncate(file.seek(0, 2) - 1000)
        with pytest.raises(ChangedError, match="cut short"):
            measure(streamed, REFERENCE)


def test_padding_is_left_out_of_the_products(tmp_path):
    with counted(save(tiny_llama(), tmp_path)) as streamed:
        streamed.stream.rows.clear()
        forward(streamed, [Window(tuple(range(n, 2 * n)), 0, 1) for n in (20, 3, 4)])
    assert set(streamed.stream.rows) == {27, 24}


def test_bfloat16_products_bear_a_head_with_a_large_mean(tmp_path):
    model = tiny_llama(initializer_range=0.1)
    model.lm_head.weight.data += 30 * torch.randn(32)
    with open_model(checkpoint_at(save(model, tmp_path)), CPU, stream_type=InBfloat16) as streamed:
        readings = measure(streamed, REFERENCE)
    assert readings.values["probe_tokens"].evidence == "cpu, bfloat16"
    assert numbers(readings) != pytest.approx(probe_model(model), rel=1e-6)
    for name in ("bits_per_byte_prose", "hidden_dispersion"):
        assert readings.get(name) == pytest.approx(probe_model(model)[name], rel=0.002)
