import numpy as np
import pytest
import torch

from screener.core.depth import Depth
from screener.core.errors import UsageError
from screener.core.resources import Resources
from screener.measure.measurer import Measurer
from screener.measure.recipe import Recipe
from screener.sources.targets import resolve
from tests.support import brute_force
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama


def measure(folder, depth=Depth.EMBEDDINGS, **options):
    with Measurer(Resources(device="cpu")) as measurer:
        measurement = measurer.measure(resolve(str(folder)), Recipe.load(depth, **options))
    assert measurement.unreadable is None
    return measurement


def matrices(model):
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [layer.weight.detach().double().numpy() for layer in layers]


def digits():
    return tiny_tokenizer().convert_tokens_to_ids(list("0123456789"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard", ["1GB", "40KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_metrics_equal_their_definitions(tmp_path, dtype, shard, tied):
    model = trained_llama(tied).to(dtype)
    readings = measure(save(model, tmp_path / "model", max_shard_size=shard)).readings

    inputs, head = matrices(model)
    expected = {
        "scored_rows": 768,
        "input_epsilon": brute_force.epsilon(inputs),
        "output_cosine_mean": brute_force.pair_cosines(head).mean(),
        "output_cosine_std": brute_force.pair_cosines(head).std(),
        "output_epsilon": brute_force.epsilon(head),
        "output_epsilon_centered": brute_force.epsilon(brute_force.centered(head)),
        "gap_math": brute_force.gap(head, digits()),
        "gap_math_centered": brute_force.gap(brute_force.centered(head), digits()),
        "output_row_norm": np.median(np.linalg.norm(head, axis=1)),
    }
    assert {name: readings.get(name) for name in expected} == pytest.approx(expected, abs=2e-6)


def test_padding_and_zero_rows_are_not_scored(tmp_path):
    model = tiny_llama(vocab_size=9000)
    model.lm_head.weight.data[768:] = 5
    model.lm_head.weight.data[700:768] = 0

    readings = measure(save(model, tmp_path / "model")).readings

    scored = matrices(model)[1][:700]
    assert readings.get("scored_rows") == 700
    assert readings.get("output_zero_share") == pytest.approx(68 / 768)
    expected = brute_force.epsilon(brute_force.centered(scored))
    assert readings.get("output_epsilon_centered") == pytest.approx(expected, abs=2e-6)


def test_a_users_domain_counts_bare_and_spaced_forms(tmp_path):
    model = trained_llama()
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfin\r\n\r\na \r\nnotatoken\r\n")

    measured = measure(save(model, tmp_path / "m"), domain_tokens={"small": tmp_path / "words.txt"})

    ids = tiny_tokenizer().convert_tokens_to_ids(["in", "Ġin", "a", "Ġa"])
    expected = brute_force.gap(matrices(model)[1], ids)
    assert measured.readings.get("gap_small") == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("line", ["theorem, lemma", "theorem,", "# terms"])
def test_a_list_that_is_not_one_word_a_line_is_refused(tmp_path, line):
    (tmp_path / "words.txt").write_text(f"proof\n{line}\n;\n")
    with pytest.raises(UsageError, match=r"line 2: .* is not one word"):
        Recipe.load(Depth.SAMPLE, domain_tokens={"law": tmp_path / "words.txt"})


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sample_is_the_same_at_any_scale(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(5000)])
    gaps = []
    for scale in (1, 1e-30, 1e38):
        model = tiny_llama(vocab_size=len(tokenizer))
        model.lm_head.weight.data *= scale
        folder = save(model, tmp_path / str(scale), tokenizer=tokenizer)
        gaps.append(measure(folder, Depth.SAMPLE).readings.get("gap_math_centered"))
    assert gaps == pytest.approx([gaps[0]] * 3, abs=1e-5)


def test_without_a_tokenizer_only_the_gaps_are_unchecked(tmp_path):
    readings = measure(save(trained_llama(), tmp_path / "model", tokenizer=False)).readings
    assert readings.get("output_epsilon") > 0
    assert "no tokenizer" in readings.unchecked["gap_math"]


@pytest.mark.parametrize("depth", [Depth.SAMPLE, Depth.EMBEDDINGS])
@pytest.mark.parametrize("value", [0, 1, float("nan"), float("inf")])
def test_a_constant_head_gives_reasons_and_not_nan(tmp_path, depth, value):
    model = tiny_llama(vocab_size=9000)
    model.lm_head.weight.data.fill_(value)
    readings = measure(save(model, tmp_path / "model", tokenizer=False), depth).readings
    assert "too few rows" in readings.unchecked["output_epsilon_centered"]
    assert (readings.get("nonfinite_values") > 0) == (not np.isfinite(value))


def test_a_sample_reads_little_and_lands_within_its_error_bar(tmp_path):
    model = tiny_llama(vocab_size=60_000)
    model.lm_head.weight.data += 0.01
    folder = save(model, tmp_path / "model", tokenizer=False)

    sample, exact = measure(folder, Depth.SAMPLE), measure(folder)

    assert sample.bytes_read < 0.06 * exact.bytes_read
    assert sample.readings.get("scored_rows") == 60_000
    for name in ("input_epsilon", "output_epsilon", "output_epsilon_centered"):
        estimate, truth = sample.readings.values[name], exact.readings.values[name]
        assert 0 < abs(estimate.value - truth.value) < 3 * estimate.stderr < 0.03 * truth.value
        assert estimate.basis != truth.basis


def test_a_sample_shrinks_to_under_a_twentieth_of_a_model_that_is_mostly_embeddings(tmp_path):
    folder = save(tiny_llama(vocab_size=52_000), tmp_path / "model", tokenizer=False)
    size = (folder / "model.safetensors").stat().st_size
    assert 0.035 * size < measure(folder, Depth.SAMPLE).bytes_read < 0.05 * size


def test_the_scan_finds_what_the_embeddings_cannot_show(tmp_path):
    model = trained_llama()
    model.model.layers[1].mlp.up_proj.weight.data[-1, -2:] = float("nan")
    folder = save(model, tmp_path / "model")

    shallow, deep = measure(folder).readings, measure(folder, Depth.WEIGHTS).readings

    assert shallow.get("nonfinite_values") == 0
    assert shallow.unchecked["nonfinite_tensors"] == "needs depth weights"
    assert deep.values["nonfinite_values"].evidence == "2 in model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("tied", [False, True])
def test_the_body_norm_and_sketch_cover_the_other_matrices(tmp_path, tied):
    def body(model):
        weights = [p.detach().ravel() for p in model.model.layers.parameters() if p.ndim == 2]
        return torch.cat(weights)

    def sketch(measurement):
        (values,) = (v for k, v in measurement.signature.sketches.items() if k.startswith("body"))
        return np.array(values)

    before, after = tiny_llama(tie_word_embeddings=tied), trained_llama(tied)
    first = measure(save(before, tmp_path / "before"), Depth.WEIGHTS)
    second = measure(save(after, tmp_path / "after"), Depth.WEIGHTS)

    assert second.readings.get("body_norm") == pytest.approx(body(after).norm().item(), rel=1e-5)
    moved = (body(after) - body(before)).norm().item()
    assert np.linalg.norm(sketch(second) - sketch(first)) == pytest.approx(moved, rel=0.2)


def test_content_hashes_ignore_sharding_and_see_one_value(tmp_path):
    model = trained_llama()
    whole = measure(save(model, tmp_path / "whole"), Depth.WEIGHTS)
    sharded = measure(save(model, tmp_path / "sharded", max_shard_size="40KB"), Depth.WEIGHTS)
    model.model.norm.weight.data[0] += 1e-3
    changed = measure(save(model, tmp_path / "changed"), Depth.WEIGHTS)

    assert whole.signature.tensors_digest == sharded.signature.tensors_digest
    assert whole.signature.tensors_digest != changed.signature.tensors_digest
