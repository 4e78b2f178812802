"""Tiny models with the budget of large ones, under a bar between the first look and the second."""

import shutil
from pathlib import Path

import pytest
import torch

from screener.core.depth import Depth
from screener.judge.rules.policy import load_policy
from screener.measure.exam.table import ABILITIES
from screener.measure.probe.prober import Prober
from screener.measure.probe.reference import load_reference
from screener.measure.probe.runtime.loading import open_model
from screener.measure.probe.tasks.score import measure
from screener.measure.recipe import Recipe
from screener.screening.closer_look import CloserLook
from tests.daemon.conftest import WatchedMeasurer
from tests.support.models import save, trained_llama
from tests.support.probing import CPU, checkpoint_at

LOSS, FIRST, CLOSER = "bits_per_byte_prose", 1500, 8000
POLICY = "extends: []\nrules: [{{name: worse, severity: warning, when: now.{0} > {1} * best.{0}}}]"


def probe(checkpoint, tokens):
    with open_model(checkpoint, CPU) as model:
        return measure(
            model, load_reference({}), tokens, list(ABILITIES) if tokens == FIRST else ()
        )


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The run, and its loss ratio on each look."""
    run, model = tmp_path_factory.mktemp("run"), trained_llama()
    folders = [save(model, run / "checkpoint-100")]
    torch.manual_seed(0)
    model.lm_head.weight.data += 0.1 * torch.randn_like(model.lm_head.weight)
    folders.append(save(model, run / "checkpoint-200"))
    losses = [[probe(checkpoint_at(f), n).get(LOSS) for f in folders] for n in (FIRST, CLOSER)]
    return run, [after / before for before, after in losses]


@pytest.fixture
def probes(written, monkeypatch):
    """The budget of each probe. One that has none gets that of a large model."""
    shutil.copytree(written[0], "run")
    Path("near.yaml").write_text(POLICY.format(LOSS, sum(written[1]) / 2))
    Path("far.yaml").write_text(POLICY.format(LOSS, 2))
    budgets, real = [], Prober.run

    def run(prober, task, checkpoint, *, budget, **options):
        budgets.append(budget)
        return real(prober, task, checkpoint, budget=budget or FIRST, **options)

    monkeypatch.setattr(Prober, "run", run)
    return budgets


@pytest.fixture
def verdicts(written):
    """On the first look, and on the closer one."""
    return ["warning" if ratio == max(written[1]) else "ok" for ratio in written[1]]


def check(cli, *options, target="run", policy="near.yaml"):
    return cli("check", target, "--policy", policy, "--format", "json", *options).json[-1]


def test_a_verdict_near_the_bar_is_settled_on_more_text_once(cli, probes, verdicts):
    far = check(cli, policy="far.yaml")
    assert probes == [None, None]
    assert FIRST - 200 < far["probe"]["tokens"] <= FIRST

    near = check(cli)
    assert probes == [None, None, CLOSER, CLOSER]
    assert near["verdict"] == verdicts[1]
    assert near["metrics"][LOSS] == far["metrics"][LOSS]
    assert 2 * FIRST < near["probe"]["tokens"] <= FIRST + CLOSER
    assert near["probe"]["smallest_change"][LOSS] < far["probe"]["smallest_change"][LOSS]
    assert check(cli) == near
    assert len(probes) == 4
    assert check(cli, policy="far.yaml") == far


def test_a_doubted_ability_is_tested_again_by_itself():
    look = CloserLook(Recipe.load(Depth.PROBE), load_policy([]), None, None)
    longer = look._longer({"ability_code", "ability_memory"})
    assert (longer.abilities, list(longer.reference)) == (("code", "memory"), ["code"])
    assert (look._longer({LOSS}).abilities, list(look._longer({LOSS}).reference)) == ((), ["prose"])


def test_a_given_budget_is_kept_to_and_reported(cli, probes, verdicts):
    result = check(cli, "--probe-tokens", FIRST)
    assert (probes, result["verdict"]) == ([FIRST, FIRST], verdicts[0])
    table = cli("check", "run", "--policy", "near.yaml", "--probe-tokens", FIRST).out
    assert f"Probed {result['probe']['tokens']:,} tokens on cpu, in float32." in table
    assert f"{result['probe']['smallest_change'][LOSS]:.1%}" in table
    assert cli("check", "run", "--probe-tokens", 0).code == 2


@pytest.mark.slow
def test_others_longer_probes_of_a_deleted_baseline_sway_nothing(cli, probes, verdicts):
    check(cli, policy="far.yaml")
    check(cli, "--probe-tokens", CLOSER, policy="far.yaml")
    shutil.rmtree("run/checkpoint-100")
    assert check(cli, target="run/checkpoint-200")["verdict"] == verdicts[0]
    assert len(probes) == 4


@pytest.mark.parametrize("backlog", [False, True])
@pytest.mark.slow
def test_the_daemon_looks_closer_before_it_judges(cli, probes, verdicts, monkeypatch, backlog):
    monkeypatch.setattr("screener.daemon.daemon.make_measurer", lambda *_, **__: WatchedMeasurer())
    watch = ["watch", "--once", "--dir", "run", "--policy", "near.yaml"]
    if not backlog:  # Of a backlog, the newest is screened first, before it has a baseline.
        Path("run/checkpoint-200").rename("aside")
        cli(*watch)
        Path("aside").rename("run/checkpoint-200")
    cli(*watch)
    assert probes == [None, None, CLOSER, CLOSER]
    assert cli("history", "run", "--format", "json").json[-1]["verdict"] == verdicts[1]


@pytest.mark.slow
def test_a_baseline_that_somebody_else_measured_gets_a_closer_look_too(cli, probes, verdicts):
    check(cli, target="run/checkpoint-100", policy="far.yaml")
    assert check(cli, target="run/checkpoint-200")["verdict"] == verdicts[1]
    assert probes == [None, None, CLOSER, CLOSER]


@pytest.mark.slow
def test_the_order_of_the_targets_does_not_matter(cli, probes, verdicts):
    targets = ("run/checkpoint-200", "run/checkpoint-100")
    later, _ = cli("check", *targets, "--policy", "near.yaml", "--format", "json").json
    assert (later["verdict"], probes) == (verdicts[1], [None, None, CLOSER, CLOSER])


def test_earlier_steps_that_were_probed_under_another_budget_are_still_baselines(cli, probes):
    Path("any.yaml").write_text(POLICY.format(LOSS, 1))
    check(cli, target="run/checkpoint-100")
    result = check(
        cli, "--probe-tokens", 2000, "--no-earlier", target="run/checkpoint-200", policy="any.yaml"
    )
    assert (result["verdict"], probes) == ("warning", [None, 2000])
