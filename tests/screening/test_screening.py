"""Screening when a base, the Hub or the probe is not there the first time."""

import shutil
from pathlib import Path

import pytest

import screener
from screener.core.depth import Depth
from screener.core.errors import ChangedError, CorruptError
from screener.core.resources import Resources
from screener.measure.measurer import Measurer
from screener.measure.probe.prober import WORKERS, WorkerPool
from screener.measure.recipe import Recipe
from screener.screening.one_off import open_one_off
from screener.sources.targets import resolve
from tests.support.hub import FakeHub, forget_shared_files
from tests.support.layouts import write_adapter
from tests.support.models import save, trained_llama

QUICK = ("--depth", "embeddings")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with FakeHub(tries=1) as hub:
        hub.publish("o/base", save(trained_llama(), tmp_path / "original"))
        yield hub


def test_an_adapter_says_why_it_has_no_base_and_is_measured_again_once_it_has(cli, hub, tmp_path):
    write_adapter(tmp_path / "lora", "o/base")
    hub.configure("o/base", private=True)
    without = cli("check", "lora", *QUICK)
    assert "or it is private" in without.err
    assert "warning, adapter_without_base" in without.out

    hub.configure("o/base", private=False)
    (result,) = cli("check", "lora", *QUICK, "--format", "json").json
    assert result["metrics"]["output_epsilon"] > 0
    assert len(screener.history("lora")) == 1

    hub.forget()
    cli("check", "lora", *QUICK)
    assert hub.count("cdn") == 0


@pytest.mark.parametrize("claim", ["{here}/original", "original", "./original", "~/original"])
def test_a_hub_repo_cannot_name_a_folder_here_as_its_base(hub, tmp_path, monkeypatch, claim):
    monkeypatch.setenv("HOME", str(tmp_path))
    hub.publish("o/lora", write_adapter(tmp_path / "lora", claim.format(here=tmp_path)))

    result = screener.screen("o/lora", depth="embeddings")

    assert (result.base, result.metrics["output_epsilon"]) == (None, None)


def test_a_hub_repos_base_is_the_repo_and_not_a_folder_of_that_name(hub, tmp_path):
    save(trained_llama(tied=True), tmp_path / "o/base")
    hub.publish("o/lora", write_adapter(tmp_path / "lora", "o/base"))

    lora, original = (screener.screen(each, depth="embeddings") for each in ("o/lora", "original"))

    assert lora.base == "o/base"
    assert lora.metrics["output_epsilon"] == original.metrics["output_epsilon"]


def test_a_run_of_adapters_fetches_its_base_once_and_leaves_no_download(hub, tmp_path):
    for step in (1, 2, 3):
        write_adapter(tmp_path / f"run/checkpoint-{step}", "o/base", step / 100)
    size = (tmp_path / "original/model.safetensors").stat().st_size

    with open_one_off({"depth": "weights", "base": False}) as session:
        results = session.screen_targets(["run"])

    assert [result.metrics["nonfinite_tensors"] for result in results] == [0, 0, 0]
    spans = [r.headers["range"][6:].split("-") for r in hub.requests if r.kind == "cdn"]
    assert size <= sum(int(last) - int(first) for first, last in spans) < 2 * size
    assert not list(tmp_path.glob("cache/**/content"))


@pytest.mark.parametrize("target", ["o/base", "lora"])
def test_a_model_past_the_download_cap_is_probed_by_range(hub, tmp_path, target):
    write_adapter(tmp_path / "lora", "o/base")
    losses = []
    for cap in (1000, 10**9):
        with Measurer(Resources(download_cap_bytes=cap)) as measurer:
            measured = measurer.measure(resolve(target), Recipe.load(Depth.PROBE))
            assert cap > 1000 or not list(tmp_path.glob("cache/**/content"))
        losses.append(measured.readings.get("bits_per_byte_prose"))
    assert losses[0] == pytest.approx(losses[1])


def test_threads_and_memory_come_from_the_config_unless_they_are_given(cli, monkeypatch):
    seen, real = [], Measurer.__init__
    monkeypatch.setattr(
        Measurer, "__init__", lambda m, given: (seen.append(given), real(m, given))[1]
    )
    model = save(trained_llama(), Path("model"))
    Path("screener.yaml").write_text("resources: {memory: 3GB, download_cap: 1GB}")
    for command in (("check", model), ("diff", model, model), ("rank", model)):
        assert (
            cli(*command, *QUICK).code
            == cli(*command, *QUICK, "--threads", 3, "--memory", "2GB").code
            == 0
        )
    limits = [(each.threads, each.memory_bytes, each.download_cap_bytes) for each in seen]
    Path("screener.yaml").write_text("resource: {threads: 2}")
    assert "resources" in cli("check", model, *QUICK).err
    Path("screener.yaml").unlink()
    assert limits == [(None, 3e9, 1e9), (3, 2e9, 1e9)] * 3
    assert (
        cli("check", model, "--memory", "lots").code
        == cli("check", model, "--threads", 0).code
        == 2
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"status": 503, "kind": "info"}, "answered 503"),
        ({"status": 503, "kind": "cdn"}, "answered 503"),
        ({"status": 403, "kind": "resolve", "headers": {"X-Error-Code": "GatedRepo"}}, "gated"),
        ({"kind": "resolve", "headers": {"X-Error-Code": "EgressLimitReached"}}, "allowance"),
    ],
)
def test_a_hub_failure_is_plain_and_is_not_remembered(cli, hub, fault, words):
    hub.fail(**fault, times=99)
    failed = cli("check", "o/base", *QUICK)
    hub.heal()

    assert (failed.code, words in failed.out) == (3, True)
    assert cli("check", "o/base", *QUICK).code == 0
    assert [result.verdict for result in screener.history()] == ["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cache", "cdn"])
def test_an_outage_part_of_the_way_is_never_taken_for_a_result(cli, hub, kind):
    (expected,) = cli("check", "o/base", *QUICK, "--db", ":memory:", "--format", "json").json
    for after in range(hub.count(kind)):
        forget_shared_files()
        hub.fail(503, kind=kind, after=after)
        (result,) = cli("check", "o/base", *QUICK, "--db", ":memory:", "--format", "json").json
        hub.heal()
        assert result["verdict"] == "unreadable" or result["metrics"] == expected["metrics"]


def test_a_base_that_is_out_of_reach_is_reported(cli, hub, tmp_path):
    shutil.copytree(tmp_path / "original", tmp_path / "tune")
    (tmp_path / "tune/README.md").write_text("---\nbase_model: o/base@gone\n---\n")

    outcome = cli("check", "tune", *QUICK)

    assert "o/base@gone: no such branch" in outcome.err


def test_a_reused_measurement_takes_its_base_from_the_card_as_it_is_now(cli, hub, tmp_path):
    def bases():
        return [r["base"] for r in cli("check", *targets, *QUICK, "--format", "json").json]

    card = "---\nbase_model: o/base\n---\n"
    hub.copy("o/base", "o/same-weights")
    hub.publish("o/same-weights", {"README.md": card})
    targets = ("o/base", "o/same-weights", "original")
    assert bases() == [None, "o/base", None]

    (tmp_path / "original/README.md").write_text(card)
    assert bases() == [None, "o/base", "o/base"]


def test_a_failed_probe_is_plain_and_is_tried_again(cli, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(WORKERS, "take", WorkerPool().take)  # The fault is in starting a new one.
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "original/config.json"))
    for _ in range(2):
        outcome = cli("check", "original", "--fail-on", "warning")
        assert (outcome.code, "The forward pass failed" in outcome.out) == (1, True)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "original/tokenizer.json"))
    (stored,) = screener.history()
    assert "tokenizer.json" in stored.unchecked["bits_per_byte_prose"]


@pytest.mark.parametrize(("growing", "changed"), [("train.log", False), ("config.json", True)])
def test_only_its_own_files_excuse_an_unreadable_checkpoint(
    tmp_path, monkeypatch, growing, changed
):
    for name in ("model.safetensors", "config.json", "train.log"):
        (tmp_path / name).write_text("{}")

    def open_while_it_grows(*_, **__):
        (tmp_path / growing).write_text("{}  ")
        raise CorruptError("Damaged.")

    monkeypatch.setattr("screener.checkpoints.opening.open_checkpoint", open_while_it_grows)
    with Measurer(Resources()) as measurer:
        try:
            outcome = measurer.measure(resolve("."), Recipe.load(Depth.SAMPLE)).unreadable
        except ChangedError:
            outcome = "changed"
    assert outcome == ("changed" if changed else "Damaged.")
