"""Copies and movement, from real files through the whole pipeline."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.hub import FakeHub

SHARDS = {
    "model-00001-of-00002.safetensors": ("model.embed_tokens", "model.layers.0.mlp.up_proj"),
    "model-00002-of-00002.safetensors": ("model.layers.1.mlp.up_proj", "lm_head"),
}
FIRST, SECOND = SHARDS
STEPS = (100, 200, 300, 400)
PACE = 1e-4
"""How far each weight moves in a step, relative to its size."""


def save(step, scale=1.0):
    random, folder = np.random.default_rng(0), Path(f"run/checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    for file, modules in SHARDS.items():
        start, drift = random.normal(size=(2, len(modules), 256, 32))
        weights = (scale * (start + PACE * step * drift)).astype(np.float32)
        save_file({f"{m}.weight": w for m, w in zip(modules, weights, strict=True)}, folder / file)
    places = {f"{module}.weight": file for file, modules in SHARDS.items() for module in modules}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.fixture(autouse=True)
def run(isolated):
    for step in STEPS:
        save(step)


def copy(source, target, *files):
    for file in files:
        shutil.copyfile(f"run/checkpoint-{source}/{file}", f"run/checkpoint-{target}/{file}")


def alarms(outcome):
    return {
        result["step"]: finding["message"]
        for result in outcome.json
        for finding in result["findings"]
        if finding["severity"] != "notice"
    }


def test_sketches_tell_how_far_the_weights_moved_and_that_decay_turns_nothing(cli):
    shutil.copytree("run/checkpoint-100", "base")
    shutil.rmtree("run/checkpoint-400")
    save(300, scale=0.9)
    assert cli("check", "run", "--base", "base", "--depth", "weights", "--db", "a.db").code == 0

    query = "SELECT step, metric, value FROM checkpoint_metrics WHERE step > 100"
    rows = cli("sql", query, "--db", "a.db", "--format", "json").json
    found = {(row["step"], row["metric"]): row["value"] for row in rows}
    expected = {
        (200, "body_moved"): 100 * PACE,
        (200, "body_moved_per_step"): PACE,
        (300, "body_moved"): 0.1,
        (300, "body_turned"): 100 * PACE,
        (300, "body_turned_from_base"): 200 * PACE,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.2)


def test_a_later_shard_copied_over_an_earlier_step_is_named(cli):
    copy(400, 200, SECOND)
    found = alarms(cli("check", "run", "--depth", "weights", "--format", "json"))
    assert found.keys() == {200, 400}
    assert f"{SECOND}, as in run/checkpoint-400" in found[200]


@pytest.mark.parametrize(
    ("source", "target", "files", "flagged"),
    [(400, 200, SHARDS, {200, 400}), (400, 200, [SECOND], {200, 400}), (200, 300, SHARDS, {300})],
    ids=["a late step over an early one", "a late shard", "a stall"],
)
def test_files_downloaded_in_step_order_clear_no_copy(cli, source, target, files, flagged):
    copy(source, target, *files)
    for step in STEPS:
        for path in Path(f"run/checkpoint-{step}").iterdir():
            os.utime(path, (1e9 + step,) * 2)
    assert alarms(cli("check", "run", "--depth", "weights", "--format", "json")).keys() == flagged


@pytest.mark.parametrize(
    ("source", "target", "files", "expected"),
    [
        (100, 100, (), {}),
        (400, 200, SHARDS, {200: "identical to those of org/m@step400", 400: "org/m@step200"}),
        (200, 300, (FIRST,), {300: f"{FIRST}, as in org/m@step200"}),
    ],
)
def test_the_hubs_file_hashes_reveal_copies_at_the_shallowest_depth(
    cli, source, target, files, expected
):
    copy(source, target, *files)
    with FakeHub() as hub:
        for step in STEPS:
            hub.publish("org/m", Path(f"run/checkpoint-{step}"), branch=f"step{step}")
        targets = [f"org/m@step{step}" for step in STEPS]
        found = alarms(cli("check", *targets, "--depth", "sample", "--format", "json"))
    assert found.keys() == expected.keys()
    assert all(words in found[step] for step, words in expected.items())
