"""What the daemon makes of trainers' layouts."""

import shutil
from pathlib import Path

from tests.support.daemons import (
    checkpoint_files,
    query,
    verdicts,
    wait_until,
    write_config,
)


def write(folder, files):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        Path(folder, name).write_bytes(content)


def test_a_layout_that_cannot_be_read_is_one_notice_and_no_verdict(cli, measurer):
    write_config()
    told = []
    for step in (1, 2, 3):
        write(f"runs/n/{step}", {"checkpoint_metadata.json": b"{}"})
        write(f"runs/n/{step}/model/lm_head", {"model_weight.safetensors": b""})
        told.append(cli("watch", "--once").out)
    assert "runs/n is in the nanotron layout" in told[0]
    assert "convert_nanotron_to_hf.py" in told[0]
    assert (told[1:], verdicts()) == (["", ""], [])
    assert "nanotron" in cli("status").out

    shutil.rmtree("runs/n")
    cli("watch", "--once")
    assert query("SELECT resolved_at IS NOT NULL FROM incidents") == [(True,)]


def test_a_save_that_looks_whole_waits_for_its_writers_word(watching, clock):
    write("runs/v/global_step_5/actor/huggingface", checkpoint_files(5))
    write_config(settle="1h")
    with watching():
        wait_until(lambda: query("FROM queue WHERE reason LIKE '%half-written%'"))
        assert verdicts() == []
        write("runs/v", {"latest_checkpointed_iteration.txt": b"5"})
        assert wait_until(verdicts) == [(5, "ok")]


def test_a_better_form_takes_the_place_of_one_that_waits(watching):
    write("runs/v/global_step_5/actor", {"model_world_size_1_rank_0.pt": b""})
    write_config(settle="1h")
    with watching():
        wait_until(lambda: query("FROM queue WHERE reason LIKE '%half-written%'"))
        write("runs/v/global_step_5/actor/huggingface", checkpoint_files(5))
        write("runs/v", {"latest_checkpointed_iteration.txt": b"5"})
        assert wait_until(verdicts) == [(5, "ok")]
    assert query("SELECT state FROM queue") == [("done",)]


def test_copies_of_a_step_that_come_later_raise_no_alert(cli, measurer):
    write_config()
    for step, name in ((5, "global_step5_hf"), (9, "best_global_step9_hf"), (9, "global_step9_hf")):
        write(f"runs/o/{name}", checkpoint_files(step))
        assert cli("watch", "--once").out == ""
    write("runs/o/merged", checkpoint_files(9))
    assert cli("watch", "--once").out == ""
    assert verdicts() == [(5, "ok"), (9, "ok"), (9, "ok"), (None, "ok")]
