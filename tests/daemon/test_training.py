"""End to end: the real Trainer saves, the real daemon probes, and Slack hears of it once."""

from pathlib import Path

import psutil
import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from tests.support.daemons import DaemonProcess, query, verdicts, wait_until, write_config
from tests.support.models import tiny_tokenizer, trained_llama, training_sequences


class CollapseMidRun(TrainerCallback):
    """Also keeps the Trainer from outrunning the daemon, as a real model's size would."""

    def __init__(self, daemon, slack):
        self.daemon, self.slack = daemon, slack

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 12:
            with torch.no_grad():
                # One large vector in every token's input drowns what tells the tokens apart.
                rows = model.get_input_embeddings().weight
                rows += 100 * rows.std() * torch.randn(rows.shape[1])

    def on_save(self, args, state, control, **_):
        self.daemon.wait_for(rf"checkpoint-{state.global_step}: \w+", timeout=200)
        if state.global_step == 15:
            # An alert that is still unsent when the next save rotates takes in its own correction.
            self.slack.wait_for(1)


def has_probe_worker(daemon):
    children = psutil.Process(daemon.process.pid).children(recursive=True)
    return any("screener.measure.probe.runtime.worker" in child.cmdline() for child in children)


@pytest.mark.slow
def test_a_collapse_in_mid_run_sends_exactly_one_alert(slack):
    Path("runs").mkdir()
    write_config(depth="probe", settle="3s", resources={"nice": 0, "device": "cpu", "threads": 1})
    with DaemonProcess() as daemon:
        wait_until(lambda: has_probe_worker(daemon))  # Before there is anything to probe.
        arguments = TrainingArguments(
            output_dir="runs/tiny",
            max_steps=25,
            save_steps=5,
            save_total_limit=2,
            learning_rate=2e-4,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        examples = [{"input_ids": ids, "labels": ids} for ids in training_sequences()[:256]]
        Trainer(
            trained_llama(),
            arguments,
            train_dataset=examples,
            data_collator=default_data_collator,
            processing_class=tiny_tokenizer(),
            callbacks=[CollapseMidRun(daemon, slack)],
        ).train()
        slack.wait_for(3)
        wait_until(lambda: not query("FROM deliveries WHERE done_at IS NULL"))
        assert daemon.terminate() == 0

    assert verdicts() == [(5, "ok"), (10, "ok"), *((step, "critical") for step in (15, 20, 25))]
    told = query("SELECT content->>'type' FROM events ORDER BY position")
    # The correction says that rotation has taken the checkpoint to go back to.
    assert told == [("opened",), ("corrected",), ("finished",)]
    alert, _, ending = slack.messages
    assert "collapsed" in alert.text
    assert "checkpoint-15" in alert.text
    assert "checkpoint-10" in alert.text  # The last good one.
    assert ending.title == "Finished: runs/tiny. Ship nothing"
