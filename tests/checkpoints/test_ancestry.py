import pytest
from huggingface_hub import constants

from screener.checkpoints.provenance import declared_base
from screener.sources.local.directories import local_folder
from tests.support.daemons import checkpoint_files


def write(folder, step, **damage):
    folder.mkdir(parents=True)
    for name, content in checkpoint_files(step, **damage).items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("name", "text", "base"),
    [
        ("train.yaml", "### model\r\nmodel_name_or_path: org/a  # 7B\r\nstage: sft\r\n", "org/a"),
        ("axolotl.yml", "base_model: 'org/a'\nmodel_type: LlamaForCausalLM\n", "org/a"),
        ("args.json", '{\n  "model": "org/a",\n  "model_type": "qwen2"\n}', "org/a"),
        ("train.yaml", "model: llama\n", None),
        ("train.yaml", "base_model: org/a\nteacher:\n  model: org/b\n", None),
        ("mergekit_config.yml", "base_model: org/a\n", None),
    ],
)
def test_a_trainers_arguments_name_the_base(tmp_path, name, text, base):
    step = write(tmp_path / "run/checkpoint-5", 5)
    (step.parent / name).write_text(text, newline="")
    assert declared_base(local_folder(step)) == base


def test_the_nearest_model_in_the_hub_cache_is_the_base(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "cache"))
    step = local_folder(write(tmp_path / "run/checkpoint-5", 1005))
    write(cache / "models--org--other/snapshots/a", 0, scale=-1)
    (write(cache / "models--org--partial/snapshots/a", 1005) / "model.safetensors").unlink()
    assert declared_base(step) is None

    write(cache / "models--org--base/snapshots/a", 0)
    instruct = write(cache / "models--org--instruct/snapshots/a", 1000)
    assert declared_base(step) == str(instruct)
    assert declared_base(local_folder(write(tmp_path / "download", 1005))) is None
