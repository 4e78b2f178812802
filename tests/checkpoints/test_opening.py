import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from screener.checkpoints.opening import open_checkpoint
from screener.checkpoints.provenance import Progress, declared_base, read_progress
from screener.core.errors import CorruptError, NotFoundError, UnsupportedError
from screener.sources.local.directories import local_folder
from tests.support.models import save, tiny_llama, tiny_tokenizer

MATRIX = np.ones((100, 8), np.float32)
UNTIED = {"architectures": ["OddForCausalLM"], "tie_word_embeddings": False}


def write(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content)
        (path / name).write_text(text, encoding="utf-8", newline="")


def embeddings_of(path, tensors, config=None, **options):
    save_file(tensors, path / "model.safetensors")
    write(path, {"config.json": config} if config else {})
    return open_checkpoint(local_folder(path), **options).embeddings


@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.", "module.", "model._orig_mod.", "thinker.language_model."]
)
def test_matrices_are_found_under_prefixes_and_among_decoys(tmp_path, prefix):
    names = [
        "model.embed_tokens",
        "lm_head",
        "mtp.embed_tokens",
        "model.layers.61.shared_head.head",
        "vision_tower.embeddings",
        "model.embed_positions",
    ]
    found = embeddings_of(tmp_path, {f"{prefix}{name}.weight": MATRIX for name in names})
    assert found.input.name == f"{prefix}model.embed_tokens.weight"
    assert found.output.name == f"{prefix}lm_head.weight"


def test_an_odd_head_is_suggested_and_can_be_named(tmp_path):
    tensors = {"wte.weight": MATRIX, "to_logits.weight": MATRIX}
    found = embeddings_of(tmp_path, tensors)
    assert found.output is None
    assert "if it is to_logits.weight, pass --output-tensor" in found.no_output
    named = embeddings_of(tmp_path, tensors, output_tensor="to_logits")
    assert named.output.name == "to_logits.weight"


def test_a_wrong_override_is_explained(tmp_path):
    tensors = {"to_logits.weight": MATRIX, "scale": MATRIX[0]}
    with pytest.raises(NotFoundError, match=r"Did you mean 'to_logits\.weight'"):
        embeddings_of(tmp_path, tensors, output_tensor="to_logit.weight")
    with pytest.raises(UnsupportedError, match=r"--input-tensor: scale has shape \[8\]"):
        embeddings_of(tmp_path, tensors, input_tensor="scale")


def test_the_input_matrix_never_stands_in_for_an_untied_or_quantized_head(tmp_path):
    assert embeddings_of(tmp_path, {"wte.weight": MATRIX}, UNTIED).output is None
    packed = {"wte.weight": MATRIX, "lm_head.qweight": np.ones((1, 100), np.int32)}
    found = embeddings_of(tmp_path, packed, {"tie_word_embeddings": True})
    assert found.output is None
    assert "quantized" in found.no_output


def test_a_tied_pair_in_a_state_dict_is_one_matrix(tmp_path):
    torch.save(tiny_llama(tie_word_embeddings=True).state_dict(), tmp_path / "pytorch_model.bin")
    found = open_checkpoint(local_folder(tmp_path)).embeddings
    assert found.output is found.input is not None


def test_config_and_tokenizer_come_from_the_folder_then_its_parent_then_the_base(tmp_path):
    base = local_folder(save(tiny_llama(), tmp_path / "base"))
    step = save(tiny_llama(), tmp_path / "run" / "checkpoint-5")
    own = open_checkpoint(local_folder(step), base=lambda: pytest.fail("the base is not needed"))
    assert own.config_folder is own.tokenizer_folder is own.folder

    for file in step.glob("*.json"):
        file.unlink()
    tiny_tokenizer().save_pretrained(step.parent)
    borrowed = open_checkpoint(local_folder(step), base=lambda: base)
    assert borrowed.tokenizer_folder.name == str(step.parent)
    assert borrowed.config_folder is base


def test_a_damaged_config_is_named(tmp_path):
    with pytest.raises(CorruptError, match=r"config\.json is not valid JSON"):
        embeddings_of(tmp_path, {"wte.weight": MATRIX}, '{"vocab_size": ')


def started_from(name):
    return {"config.json": {"_name_or_path": name}, "training_args.bin": ""}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"adapter_config.json": {"base_model_name_or_path": "a/b"}} | started_from("c/d"), "a/b"),
        ({"README.md": "---\nbase_model: a/b\n---\n"} | started_from("c/d"), "a/b"),
        ({"README.md": "\ufeff---\r\nbase_model:\r\n- a/b\r\n---\r\n"}, "a/b"),
        ({"../README.md": "---\nbase_model: a/b\n---\n"}, "a/b"),
        ({"README.md": "---\nbase_model: [a/b, c/d]\n---\n"}, None),
        ({"README.md": "---\nbase_model: [a/b\n---\n"}, None),
        ({"README.md": "The base_model: a/b"}, None),
        (started_from("gpt2"), "gpt2"),
        (started_from("runs/gpt2/checkpoint-2"), None),
        (started_from("./runs/gpt2/"), None),
        (started_from("runs/earlier/checkpoint-2"), "runs/earlier/checkpoint-2"),
        ({"config.json": {"_name_or_path": "a/b"}}, "a/b"),
    ],
)
def test_declared_base(tmp_path, files, expected):
    step = tmp_path / "runs" / "gpt2" / "checkpoint-5"
    step.mkdir(parents=True)
    write(step, files)
    assert declared_base(local_folder(step)) == expected


def test_outside_a_run_the_config_counts_only_if_it_names_another_model_here(tmp_path):
    write(tmp_path, {"base/config.json": {}})
    for claim, expected in (("base", "base"), ("/the/authors/disk", None), ("./tune/", None)):
        write(tmp_path, {"tune/config.json": {"_name_or_path": claim}})
        assert declared_base(local_folder(tmp_path / "tune")) == expected


def state(step, **more):
    return {"global_step": step, "max_steps": 10, "log_history": [{"loss": float("nan")}], **more}


STOPPED = {"TrainerControl": {"args": {"should_training_stop": True}}}
ARGUMENTS = {"training_args.bin": ""}


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("checkpoint-5", {"trainer_state.json": state(5)}, Progress(5, False)),
        ("checkpoint-10", {"trainer_state.json": state(10)}, Progress(10, True)),
        ("early", {"trainer_state.json": state(5, stateful_callbacks=STOPPED)}, Progress(5, True)),
        ("final", ARGUMENTS, Progress(None, True)),
        ("checkpoint-5", ARGUMENTS, Progress()),
        ("pushing", ARGUMENTS | {"checkpoint-5/trainer_state.json": state(5)}, Progress()),
        ("done", ARGUMENTS | {"checkpoint-10/trainer_state.json": state(10)}, Progress(None, True)),
        ("damaged", ARGUMENTS | {"trainer_state.json": '{"global_st'}, Progress()),
        ("plain", {"config.json": {}}, Progress()),
    ],
)
def test_progress(tmp_path, name, files, expected):
    write(tmp_path / name, files)
    assert read_progress(local_folder(tmp_path / name)) == expected


def test_an_average_kept_beside_the_weights_is_not_taken_for_the_model(tmp_path):

    state = tiny_llama().state_dict()
    both = {f"{owner}.{name}": t.clone() for owner in ("ema", "model") for name, t in state.items()}
    torch.save({"state_dict": both}, tmp_path / "last.ckpt")

    found = open_checkpoint(local_folder(tmp_path), "last.ckpt").embeddings

    assert (found.input.name, found.output.name) == (
        "model.model.embed_tokens.weight",
        "model.lm_head.weight",
    )
