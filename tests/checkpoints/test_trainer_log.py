"""The trainer's log as metrics. The keys are those that TRL 1.20 and transformers 5 write."""

import json
import shutil
from math import inf, nan
from pathlib import Path

import pytest

import screener
from screener.checkpoints.provenance import read_progress
from screener.sources.registry import open_folder
from screener.sources.targets import resolve
from tests.support.daemons import query, write_checkpoint, write_config

QUICK = ("--depth", "embeddings", "--format", "json")


def save(log, step=100, run="run", **state):
    folder = write_checkpoint(run, step)
    state = {"global_step": step, "max_steps": 100, "log_history": log} | state
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
    return folder


def logged(folder):
    """Each metric's value or, failing that, the reason."""
    with open_folder(resolve(str(folder))) as opened:
        found = read_progress(opened).logged
    return {
        name.removeprefix("trainer_"): each.evidence if each.value is None else each.value
        for name, each in found.items()
    }


def evaluated(step, loss, name="eval"):
    return {"step": step, f"{name}_loss": loss, f"{name}_runtime": 1.0}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"loss": 1.5, "grad_norm": "2.5"}, {"loss": 1.5, "first_loss": 1.5, "grad_norm": 2.5}),
        ({"entropy": 1.2, "mean_token_accuracy": 0.7}, {"entropy": 1.2, "first_entropy": 1.2}),
        (
            {"rewards/chosen": -1, "rewards/margins": 2, "logps/chosen": -30, "logps/rejected": -9},
            {"chosen_reward": -1, "margin": 2, "chosen_logp": -30, "first_chosen_logp": -30},
        ),
        (
            {"reward": 0.5, "reward_std": 9, "kl": 0.1, "completions/clipped_ratio": 0.25},
            {"reward": 0.5, "kl": 0.1, "clipped_share": 0.25, "first_clipped_share": 0.25},
        ),
        (
            {"objective/scores": 3, "objective/kl": 7, "objective/entropy": 80},
            {"reward": 3, "kl": 7},
        ),
    ],
)
def test_each_trainers_keys(entry, expected):
    assert logged(save([entry | {"step": 100}])) == expected


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        ("sft", {"loss": 2.32, "first_loss": 4.601, "grad_norm": 82.37, "eval_loss": 2.534}),
        ("dpo", {"margin": 0.584, "chosen_logp": -46.25, "first_chosen_logp": -1.85}),
        ("grpo", {"reward": 0.455, "entropy": 1.505, "first_entropy": 0.737, "clipped_share": 0}),
    ],
)
def test_logs_that_trl_wrote(trainer, expected):
    """From the validation study's runs."""
    state = json.loads((Path(__file__).parent / "trl_logs" / f"{trainer}.json").read_text())
    found = logged(save(state["log_history"], state["global_step"]))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_a_training_value_is_the_mean_of_a_few_entries_near_each_end():
    found = logged(save([{"step": step, "entropy": step} for step in range(1, 120)]))
    assert found == pytest.approx({"entropy": 98, "first_entropy": 3})
    sparse = [{"step": step, "loss": step} for step in (50, 75, 100)]
    assert logged(save([*sparse, {"step": 100, "train_loss": 0}])) == {
        "loss": 100,
        "first_loss": 50,
    }


@pytest.mark.parametrize("bad", [nan, inf, -inf, None, "nan", [1]])
def test_what_is_not_a_finite_number_is_never_read_as_one(bad):
    log = [
        {"step": 98, "loss": 4, "grad_norm": 1},
        {"step": 99, "loss": bad, "grad_norm": 1},
        evaluated(99, 1.0),
        {"step": 100, "loss": 2, "grad_norm": bad},
        evaluated(100, bad),
    ]
    reason = "the trainer logged no finite value at step 100"
    assert logged(save(log)) == {
        "loss": 3,
        "first_loss": 3,
        "grad_norm": reason,
        "eval_loss": reason,
    }


def test_an_earlier_steps_evaluation_is_not_passed_off_as_this_ones():
    log = [evaluated(0, 3), evaluated(20, nan), evaluated(40, 1), evaluated(80, 2)]
    assert logged(save(log)) == {
        "eval_loss": "the trainer last evaluated at step 80",
        "first_eval_loss": 3,
        "best_eval_loss": 1,
        "last_eval_loss": 2,
        "eval_age": 0.2,
        "gain": 2 / 3,
        "rise": 0.5,
    }


@pytest.mark.parametrize(("pairs", "gain"), [({"rewards/margins": 0.1}, 0.5), ({}, 0)])
def test_one_evaluation_shows_a_gain_only_in_a_preference_tune(pairs, gain):
    log = [{"step": step, "loss": 0.7} | pairs for step in range(1, 101)]
    assert logged(save([*log, evaluated(100, 0.35)]))["gain"] == pytest.approx(gain)


def test_several_held_out_sets_are_averaged_wherever_the_same_ones_were_read():
    log = [evaluated(10, 0.1, "eval_chat")]
    for step, chat, maths in ((50, 2, 4), (100, 1, 3)):
        log.append(evaluated(step, chat, "eval_chat") | {"eval_aux_loss": 99})
        log.append(evaluated(step, maths, "eval_maths"))
    found = logged(save(log))
    assert [found[f"{at}eval_loss"] for at in ("first_", "best_", "")] == [3, 2, 2]


def test_a_policys_held_out_loss_is_left_out_for_its_reward():
    log = [{"step": 100, "reward": 1}, evaluated(100, 1e-9) | {"eval_reward": 0.7}]
    assert logged(save(log)) == {"reward": 1, "eval_reward": 0.7}


@pytest.mark.parametrize("log", [None, {}, "text", [1, [], {"loss": 1}, {"step": "1", "loss": 1}]])
def test_a_log_of_another_shape_gives_nothing(log):
    assert logged(save(log)) == {}


def test_a_long_log_is_read_from_end_to_end():
    log = [{"step": step, "loss": 1.0, "entropy": 1 + (step > 9)} for step in range(1, 50_001)]
    log.insert(25_000, evaluated(25_000, 0.5))
    found = logged(save([*log, evaluated(50_000, 0.9)], 50_000))
    assert (found["first_entropy"], found["entropy"], found["best_eval_loss"]) == (1, 2, 0.5)


@pytest.mark.parametrize("final", ["run", "run/final"])
@pytest.mark.parametrize(
    ("best", "loss"), [(None, 2), ("checkpoint-100", 2), ("checkpoint-50", None)]
)
def test_a_final_save_has_the_last_steps_log_unless_it_may_be_the_best_step(final, best, loss):
    last = save([evaluated(50, 1), evaluated(100, 2)], best_model_checkpoint=best)
    shutil.copytree(last, final, dirs_exist_ok=True, ignore=shutil.ignore_patterns("trainer_*"))
    Path(final, "training_args.bin").touch()
    assert (logged(final).get("eval_loss"), logged(last)["eval_loss"]) == (loss, 2)


def test_equal_weights_keep_their_own_logs_in_results_sql_and_ranking(cli):
    worse = save([evaluated(100, 2.0)], run="a")
    better = shutil.copytree(
        worse, "b/checkpoint-100", copy_function=lambda a, b: Path(b).hardlink_to(a)
    )
    Path(better, "trainer_state.json").unlink()
    state = {"global_step": 100, "log_history": [evaluated(100, 1.0)]}
    Path(better, "trainer_state.json").write_text(json.dumps(state))

    board = screener.rank(["a", "b"], by="trainer_eval_loss", db="screener.duckdb")

    assert [s.result.metrics["trainer_eval_loss"] for s in board.standings] == [1, 2]
    assert screener.history("a")[0].metrics["trainer_eval_loss"] == 2
    rows = "SELECT run, value FROM checkpoint_metrics WHERE metric = 'trainer_eval_loss' ORDER BY 1"
    assert query(rows) == [("a", 2), ("b", 1)]


def test_a_log_that_comes_after_the_weights_is_added(cli):
    write_config()
    folder = write_checkpoint("runs/a", 100, marker=False)
    cli("watch", "--once")
    [before] = screener.history("runs/a")
    assert not [name for name in (*before.metrics, *before.unchecked) if "trainer" in name]

    state = {"global_step": 100, "log_history": [{"step": 100, "loss": 1.25}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    cli("watch", "--once")
    assert [result.metrics["trainer_loss"] for result in screener.history("runs/a")] == [1.25]


def test_a_rule_holds_a_run_to_its_own_log_and_never_to_its_bases(cli):
    rule = {"name": "overfit", "severity": "warning"}
    rule["when"] = "now.trainer_eval_loss > best.trainer_eval_loss"
    Path("mine.yaml").write_text(json.dumps({"extends": [], "rules": [rule]}))
    base = save([evaluated(5, 0.1)], 5, run="base")
    steps = [save([evaluated(step, loss)], step) for step, loss in ((10, 2), (20, 1), (30, 1.5))]
    unlogged = write_checkpoint("run", 40)

    options = ("--base", base, "--policy", "mine.yaml", *QUICK)
    results = [cli("check", step, *options).json[0] for step in (*steps, unlogged)]

    assert [result["verdict"] for result in results] == ["ok", "ok", "warning", "ok"]
    assert results[-1]["undecided"] == {}
