"""Each trainer's names, as its source gives them. tests/checkpoints reads what the files hold."""

import os
import re
from itertools import count
from pathlib import Path

import pytest

from screener.sources.conventions import awaits_marker, side_folders
from screener.sources.local.directories import DirectoryScanner
from screener.sources.registry import open_folder
from screener.sources.targets import expand, resolve
from screener.sources.trainers import LAYOUTS
from tests.support.hub import FakeHub

HF = "model.safetensors,config.json,tokenizer.json"
LORA = "adapter_model.safetensors,adapter_config.json"
STATE = "optimizer.pt,scheduler.pt,rng_state_0.pth,training_args.bin,trainer_state.json"
DCP = "__0_0.distcp,__1_0.distcp,.metadata"
RANKS = "{model,optim,extra_state}_world_size_2_rank_{0,1}.pt"
SIDES = "huggingface/{config,tokenizer}.json"
ZERO = "{mp_rank_00_model_states.pt,zero_pp_rank_0_mp_rank_00_optim_states.pt}"
NEMO = "checkpoints/m--val_loss=2.10-step=#-consumed_samples=640.0"

# The layout, what is written with # for the step, and what is screened of steps 9 and 10.
RUNS = [
    ("Trainer", f"checkpoint-#/{{{HF},{STATE}}} runs/Jan01/events.out", "checkpoint-#"),
    (
        "Trainer",
        f"{{,checkpoint-#/}}{{,ref/}}{{{LORA}}} checkpoint-#/{{{STATE}}}",
        "checkpoint-# .",
    ),
    (
        "Trainer",
        f"checkpoint-#/{{{LORA},value_head.safetensors,{STATE}}} "
        f"pissa_{{init,backup,converted}}/{{{LORA}}}",
        "checkpoint-#",
    ),
    (
        "Trainer, axolotl",
        f"config.json checkpoint-#/{{{LORA},{STATE}}} merged/{{{HF}}}",
        "checkpoint-# merged",
    ),
    (
        "torchtune",
        "epoch_#/model{-00001-of-00001.safetensors,.safetensors.index.json} "
        "recipe_state/recipe_state.pt",
        "epoch_#",
    ),
    (
        "OpenRLHF or DeepSpeed",
        f"{{_actor,_critic}}/global_step#/{ZERO} {{,best_}}global_step#_hf/{{{HF}}}",
        "global_step#_hf",
    ),
    ("OpenRLHF or DeepSpeed", f"{{_actor,_critic}}/global_step#/{ZERO}", "_actor/global_step#"),
    ("torchtitan", f"checkpoint/step-#/{{{DCP}}}", "checkpoint/step-#"),
    (
        "OLMo-core",
        f"step{{#,11-tmp}}/{{config.json,train/rank0.pt,train/rank1.pt,model_and_optim/{{{DCP}}}}}",
        "step#/model_and_optim",
    ),
    (
        "litgpt",
        "{step-0000#,final}/{lit_model.pth,model_config.yaml}",
        "step-0000#/lit_model.pth final/lit_model.pth",
    ),
    ("litgpt", "step-0000#/lit_model.pth.lora", "step-0000#/lit_model.pth.lora"),
    ("Composer", "{ep0-ba#,latest}-rank{0,1}.pt", "ep0-ba#-rank0.pt"),
    ("Composer", f"ep1-ba#/{{{DCP}}}", "ep1-ba#"),
    (
        "Megatron",
        f"iter_00000#/{{{DCP},common.pt,train_state.pt,tokenizer/tokenizer.json,metadata.json}} "
        "latest_train_state.pt latest_checkpointed_iteration.txt",
        "iter_00000#",
    ),
    ("Megatron", f"iter_00000#/{{{DCP},hf/{{{HF}}},metadata.json}}", "iter_00000#/hf"),
    ("NeMo 2", f"{NEMO}{{,-last}}/{{weights/{{{DCP}}},context/io.json}}", f"{NEMO}/weights"),
    (
        "verl",
        f"global_step_#/{{data.pt,{{actor,critic}}/{{{RANKS},{SIDES}}}}} global_step_1/data.pt",
        "global_step_#/actor",
    ),
    ("verl", f"global_step_#/{{data.pt,{RANKS},{SIDES}}}", "global_step_#"),
    (
        "verl",
        f"global_step_#/actor/{{{RANKS},huggingface/{{{HF}}}}}",
        "global_step_#/actor/huggingface",
    ),
    (
        "verl",
        f"global_step_#/actor/{{{{model,optimizer,extra}}/dist_ckpt/{{{DCP}}},model/{SIDES}}}",
        "global_step_#/actor/model/dist_ckpt",
    ),
    (
        "MLX",
        "adapter_config.json adapters.safetensors 00000#_adapters.safetensors",
        "00000#_adapters.safetensors",
    ),
]
REFUSED = {
    "nanotron": "#/{checkpoint_metadata.json,model/{a,b}/model_weight_pp-rank-0-of-1.safetensors}",
    "legacy Megatron": "iter_00000#/mp_rank_0{0,1}/model_optim_rng.pt",
    "torchtitan torch_checkpointing": "step-#/{metadata.pkl,{model,optimizer}_{0,1}.pt}",
    "DeepSpeed pipeline or tensor-parallel": "global_step#/layer_0{0,1}-model_00-model_states.pt",
    "per-rank FSDP": "checkpoint-#/{pytorch_model_fsdp_rank0.bin,trainer_state.json}",
    "litgpt LLaMA-Adapter": "step-0000#/{lit_model.pth.adapter_v2,model_config.yaml}",
    "Orbax": "#/{_CHECKPOINT_METADATA,items/manifest.ocdbt}",
}
_clock = count(1_700_000_000)


def spelled_out(pattern):
    """As a shell expands braces, and with steps 9 and 10 for #."""
    if found := re.search(r"\{([^{}]*)\}", pattern):
        for choice in found[1].split(","):
            yield from spelled_out(pattern[: found.start()] + choice + pattern[found.end() :])
    else:
        yield from (pattern.replace("#", step) for step in ("9", "10"))


def names(patterns):
    return list(dict.fromkeys(name for each in patterns.split() for name in spelled_out(each)))


def write(patterns, text="x"):
    for name in names(patterns):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(text)
        os.utime(Path("run", name), (next(_clock),) * 2)


def test_every_layout_has_a_case():
    tried = {name for layouts, *_ in RUNS for name in layouts.split(", ")} | REFUSED.keys()
    assert tried == {layout.name for layout in LAYOUTS if layout.forms}


@pytest.mark.parametrize(("layout", "written", "screened"), RUNS, ids=[run[0] for run in RUNS])
def test_a_trainers_output_is_one_ordered_run(cli, layout, written, screened):
    write(written)
    listed = cli("watch", "--dir", ".", "--dry-run", "--format", "json").json
    (run,) = listed["runs"]
    assert (run["run"], run["layout"], run["steps"][:2]) == ("run", layout, [9, 10])
    assert run["names"] == [os.path.normpath(f"run/{name}") for name in names(screened)]
    assert listed["skipped"] == {}
    assert [each.name for each in expand("run")] == run["names"]
    assert not Path("screener.duckdb").exists()


@pytest.mark.parametrize("layout", REFUSED)
def test_a_layout_that_cannot_be_read_is_named_once(cli, layout):
    write(REFUSED[layout])
    scan = DirectoryScanner(".").scan()
    assert (scan.sightings, list(scan.notices)) == ([], ["run"])
    checked = cli("check", "run", "--depth", "weights", "--db", ":memory:", "--format", "json")
    assert checked.code == 3
    assert [each["verdict"] for each in checked.json] == ["unreadable"]
    assert f"is in the {layout} layout" in checked.out


def test_a_dry_run_says_what_it_ignores_and_why(cli):
    write(f"global_step_#/{{actor,critic}}/{RANKS} old/step-1/model_0.pt debug/model.safetensors")
    Path("screener.yaml").write_text("watch: [{dir: run, exclude: debug}, {dir: missing}]")
    shown = cli("watch", "--dry-run")
    assert shown.code == 3
    assert re.search(r"run +verl +2 +9, 10", shown.out)
    for line in (
        "run/old is in the torchtitan torch_checkpointing layout",
        "missing: There is no folder missing.",
        "run/debug/: left out by include or exclude",
        "run/global_step_10/critic/ and 1 like it: a critic",
        "actor/optim_world_size_2_rank_0.pt and 3 like it: optimizer or other training state",
    ):
        assert line in shown.out


def test_a_folder_to_watch_needs_no_option(cli):
    write(f"global_step_#/actor/{RANKS}")
    assert re.search(r"run +verl +2 +9, 10", cli("watch", "run", "--dry-run").out)


def test_one_save_can_be_named_by_its_own_folder():
    write(f"global_step_9/{{actor,critic}}/{{{RANKS},{SIDES}}}")
    location = resolve("run/global_step_9")
    assert (location.name, location.run, location.step) == ("run/global_step_9/actor", "run", 9)
    with open_folder(location) as folder:
        holder = next(each for each in side_folders(folder) if "config.json" in each.files)
    assert holder.name == "run/global_step_9/actor/huggingface"


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (f"global_step_9/actor/{{fsdp_config.json,{SIDES}}}", "global_step_9/actor"),
        ("iter_9/{.metadata,metadata.json,tokenizer/tokenizer.json}", "iter_9"),
        ("step-9/.metadata", "step-9"),
        ("step9/model_and_optim/.metadata", "step9/model_and_optim"),
    ],
)
def test_a_save_without_any_of_its_ranks_is_not_passed_over(written, name):
    write(f"{written} app/.metadata")
    assert [(each.name, each.step) for each in expand("run")] == [(f"run/{name}", 9)]


def test_verl_may_save_the_transformers_form_alone():
    write(f"global_step_9/actor/{{fsdp_config.json,huggingface/{{{HF}}}}}")
    assert resolve("run/global_step_9/actor").name == "run/global_step_9/actor/huggingface"


def test_mlx_final_adapters_count_once_they_are_newer_than_the_last_save():
    write("00000#_adapters.safetensors adapters.safetensors")
    assert [each.step for each in expand("run")] == [9, 10, None]


@pytest.mark.parametrize(
    ("weights", "marker"),
    [
        (f"global_step_10/actor/{RANKS}", "latest_checkpointed_iteration.txt"),
        (f"iter_0000010/{{{DCP}}}", "iter_0000010/metadata.json"),
        (f"step10/model_and_optim/{{{DCP}}}", "step10/.metadata.json"),
        ("step-10/__0_0.distcp", "step-10/.metadata"),
    ],
)
def test_a_save_is_complete_when_its_writer_says_so(weights, marker):
    def state():
        (sighting,) = DirectoryScanner("run").scan().sightings
        with open_folder(sighting.location) as folder:
            return sighting.complete, awaits_marker(folder)

    write("latest_checkpointed_iteration.txt", "9")
    write(weights)
    assert state() == (False, True)
    write(marker, "10")
    assert state() == (True, False)


def test_a_dry_run_of_an_org(cli):
    with FakeHub() as hub:
        hub.publish("o/verl", dict.fromkeys(names(f"global_step_#/{{actor,critic}}/{RANKS}"), "x"))
        hub.publish("o/jax", dict.fromkeys(names(REFUSED["Orbax"]), "x"))
        listed = cli("watch", "--org", "o", "--dry-run", "--format", "json").json
        assert hub.count("resolve") == 0
    assert [(run["run"], run["steps"]) for run in listed["runs"]] == [("o/verl", [9, 10])]
    assert "Orbax" in listed["skipped"]["o/jax"]
    assert "critic" in listed["ignored"]["o/verl:global_step_9/critic/"]
