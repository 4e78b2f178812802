"""The rank command, against a loopback Hub."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import screener
from screener.checkpoints.opening import open_checkpoint
from screener.core.errors import UsageError
from screener.sources.registry import open_folder
from screener.sources.targets import resolve
from tests.support.hub import FakeHub
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama

JSON = ("--format", "json")
BY_GAP = ("--by", "gap_math")


def tuned(spread):
    """A larger ``spread`` moves the digits apart, which widens the math gap."""
    model = trained_llama()
    digits = tiny_tokenizer().convert_tokens_to_ids(list("0123456789"))
    model.lm_head.weight.data[digits] += spread * torch.eye(10, 32)
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for number in range(4):
        save(tuned(0.1 * number), folder / f"tune-{number}")
    (folder / "tune-3/README.md").write_text("---\nbase_model: lab/tune-0\n---\n")
    save(tiny_llama(), folder / "random")
    broken = tuned(5)
    broken.lm_head.weight.data[-1] = torch.nan
    save(broken, folder / "broken")
    return folder


@pytest.fixture
def hub(models):
    with FakeHub(page_size=3) as hub:
        for folder in models.iterdir():
            hub.publish(f"lab/{folder.name}", folder)
        yield hub


def places(rows):
    return [(row["checkpoint"].removeprefix("lab/"), row["rank"]) for row in rows]


def test_an_org_is_ranked_by_gap_and_the_unfit_do_not_win(cli, hub, models):
    hub.publish("lab/notes", {"README.md": "No weights."})
    hub.publish("lab/secret", models / "tune-1", gated=True, subfolder="v2")

    outcome = cli("rank", "--org", "lab", "--exclude", "secret", *BY_GAP, *JSON, "--html", "p.html")

    rows = outcome.json
    ranked = [("tune-3", 1), ("tune-2", 2), ("tune-1", 3), ("tune-0", 4)]
    assert places(rows) == [*ranked, ("broken", None), ("random", None)]
    assert rows[-1]["metrics"]["gap_math"] > rows[0]["metrics"]["gap_math"]
    gain = rows[0]["metrics"]["gap_math"] - rows[3]["metrics"]["gap_math"]
    assert rows[0]["change_from_base"] == pytest.approx(gain)
    assert "lab/notes: It holds no weights" in outcome.err
    assert "the dispersion paper's ranking" in outcome.err


def test_the_table_fits_and_names_what_it_could_not_read(cli, hub):
    hub.configure("lab/tune-1", gated=True)
    outcome = cli("rank", "--org", "lab", "--depth", "sample")
    answer, table, *rest = outcome.out.split("\n\n")
    assert "leads by math gap. That does not say which to ship" in answer
    assert outcome.code == 0
    assert max(map(len, table.splitlines())) <= 80
    assert "lab/tune-1 is gated" in "".join(rest)


def test_copies_are_measured_once_and_a_rerun_reads_nothing(cli, hub):
    arguments = ("rank", "--org", "lab", "--include", "tune-0*", *BY_GAP, *JSON)
    cli(*arguments, "--db", ":memory:")
    for_one = hub.count("cdn")
    for copy in range(5):
        hub.copy("lab/tune-0", f"lab/tune-0-{copy}")

    hub.forget()
    first = cli(*arguments).json
    assert hub.count("cdn") == for_one
    assert [(row["rank"], row["tied"]) for row in first] == [(1, True)] * 6

    hub.forget()
    assert places(cli(*arguments).json) == places(first)
    assert hub.count("cdn", "cache", "resolve") == 0


def test_repos_share_a_tokenizer_but_not_their_special_tokens(hub, models):
    settings = json.loads((models / "tune-0/tokenizer_config.json").read_text())
    hub.publish("lab/tune-1", {"tokenizer_config.json": json.dumps(settings | {"eos_token": "7"})})

    roles = []
    for repo in ("lab/tune-0", "lab/tune-1", "lab/tune-2"):
        with open_folder(resolve(repo)) as folder:
            roles.append(open_checkpoint(folder).vocabulary.in_use)

    seven = tiny_tokenizer().convert_tokens_to_ids("7")
    assert [each.get(seven) for each in roles] == [None, "end token", None]
    assert sum(r.path.endswith("/tokenizer.json") for r in hub.requests if r.kind == "cache") == 1


@pytest.mark.slow
def test_a_tune_that_left_the_head_alone_is_said_to_be_out_of_the_gaps_sight(cli, hub, tmp_path):
    model = tuned(0)
    model.model.norm.weight.data *= 1.01
    hub.publish("lab/body", save(model, tmp_path / "body"))
    hub.publish("lab/body", {"README.md": "---\nbase_model: lab/tune-0\n---\n"})
    assert "cannot tell lab/body from the base" in cli("rank", "--org", "lab", *BY_GAP).out


def test_step_branches_are_judged_in_order(hub, models):
    for step, name in ((10, "tune-1"), (200, "tune-2"), (3000, "broken")):
        hub.publish("lab/tune-0", models / name, branch=f"step{step}")
    board = screener.rank(org="lab", include="tune-0", branches="step*", depth="embeddings")
    last = next(s.result for s in board.standings if s.result.step == 3000)
    assert last.last_good == "lab/tune-0@step200"


@pytest.mark.slow
def test_top_probes_only_the_leaders(cli, hub):
    rows = cli("rank", "--org", "lab", "--top", 2, *BY_GAP, *JSON).json
    assert [row["checkpoint"] for row in rows if row["depth"] == "probe"] == [
        "lab/tune-3",
        "lab/tune-2",
    ]
    assert rows[0]["score"] == -rows[0]["metrics"]["bits_per_byte_math"]


def test_an_org_is_read_whole_and_then_probed_within_the_budget(cli, hub):
    size = trained_llama().num_parameters()
    arguments = ("rank", "--org", "lab", "--base", "none", "--budget")

    few = cli(*arguments, f"{2.5 * size / 1000}K")
    ranked, apart = (table.splitlines() for table in few.out.split("\n\n")[1:3])
    assert few.out.startswith("Ship lab/")
    assert (ranked[0], apart[0]) == (
        "In lab, by prose loss",
        "In lab, not probed, so not ranked",
    )
    assert "loss" in "".join(ranked[1:3])
    assert [line.split()[0] for line in apart[3:]] == ["tune-0", "tune-1"]
    assert {line.split()[1] for line in apart[3:]} == {"unchecked"}
    assert "Probed 2 of 4, within a --budget of" in few.out

    rows = [row for row in cli(*arguments, "all", *JSON).json if row["probed"]]
    losses = [row["metrics"]["bits_per_byte_prose"] for row in rows]
    assert [row["value"] for row in rows] == losses == sorted(losses)
    assert len(rows) == 4


@pytest.fixture
def run(tmp_path):
    """Its one step with a sound head has the worst loss in its trainer's log."""
    for step, (scale, loss) in enumerate([(0.2, 3.0), (1.0, 4.0), (0.1, 2.0)], 1):
        model = trained_llama()
        model.lm_head.weight.data *= scale
        folder = save(model, tmp_path / f"sft/checkpoint-{step}")
        state = {"global_step": step, "log_history": [{"step": step, "eval_loss": loss}]}
        (folder / "trainer_state.json").write_text(json.dumps(state))
    return tmp_path / "sft"


@pytest.mark.slow
def test_rank_and_history_name_the_same_step_until_it_is_deleted(cli, run):
    (run.parent / "lenient.yaml").write_text(
        "rules: [{name: nan, when: now.nonfinite_values > 0, severity: critical, message: NaN}]"
    )
    options = ("--domain", "code", "--policy", "lenient.yaml")
    best = "Ship checkpoint-2: among the sound checkpoints of sft, it has the best code loss."
    assert cli("rank", "sft", *options).out.startswith(best)
    assert cli("history", "sft").out.startswith(best)
    rows = cli("rank", "sft", *options, *JSON).json
    assert [row["step"] for row in rows if row["best_of_run"]] == [2]

    shutil.rmtree(run / "checkpoint-2")
    assert "checkpoint-2 measures better, but has been deleted" in cli("history", "sft").out


def test_a_run_is_ranked_by_what_its_trainer_logged(cli, run):
    outcome = cli("rank", "sft", "--by", "trainer_eval_loss", "--base", "sft/checkpoint-1", *JSON)
    assert [(row["step"], row["value"]) for row in outcome.json] == [(3, 2), (1, 3), (2, 4)]
    assert {row["change_from_base"] for row in outcome.json} == {None}
    assert "It was not probed" in outcome.err


@pytest.mark.slow
def test_scores_show_whether_the_gap_works(cli, hub, tmp_path):
    lines = ["model,gsm8k", *(f"lab/tune-{n},{0.5 - n / 10}" for n in range(4)), "lab/typo,0.9"]
    (tmp_path / "scores.csv").write_text("\n".join(lines))

    outcome = cli("rank", "--org", "lab", "--scores", "scores.csv", *BY_GAP)

    line = next(line for line in outcome.out.splitlines() if line.startswith("gap_math "))
    assert line.split()[1:3] == ["4", "-1.00"]
    assert "match no one checkpoint here: lab/typo" in outcome.err


@pytest.mark.slow
def test_a_rate_limit_is_waited_out(cli, hub):
    hub.rate_limit(3)
    outcome = cli("rank", "--org", "lab", "--include", "tune-0", *BY_GAP, *JSON)
    assert places(outcome.json) == [("tune-0", 1)]
    assert "The Hub's rate limit is reached" in outcome.err


@pytest.mark.slow
def test_ctrl_c_stops_at_once_and_loses_nothing_finished(hub):
    def stored():
        try:
            return screener.history()
        except UsageError:
            return []

    # Two are read at once, in six to nine requests each, so one has finished by then.
    hub.fail(kind="cdn", after=18, times=1000, hang=True)
    command = [sys.executable, "-m", "screener", "rank", "--org", "lab", "--base", "none"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not (finished := stored()) and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=15)[1]
        assert "Traceback" not in said
        assert "Run it again" in said

    assert process.returncode == 130
    assert {result.id for result in finished} <= {result.id for result in stored()}
    assert not any(result.measurement.unreadable for result in stored())


@pytest.mark.parametrize("command", ["rank", "check"])
@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_read_of_a_matrix(hub, command):
    hub.fail(kind="cdn", after=2, times=1000, hang=True)
    arguments = [command, "lab/tune-0", "--depth", "embeddings"]
    with subprocess.Popen([sys.executable, "-m", "screener", *arguments]) as process:
        while hub.count("cdn") < 3 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=15) == 130


@pytest.mark.slow
def test_a_cluster_gives_the_same_order(cli, models):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with LocalCluster(n_workers=1, protocol="tcp", **local) as cluster:
        remote = cli(
            "rank",
            models,
            "--scheduler",
            cluster.scheduler_address,
            "--base",
            "none",
            *BY_GAP,
            *JSON,
        )
    assert places(remote.json) == places(
        cli("rank", models, "--db", ":memory:", "--base", "none", *BY_GAP, *JSON).json
    )


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "nothing to rank"),
        (["--org", "nobody"], 3, "Nothing matched"),
        (["--org", "lab", "--by", "gap_maths"], 2, "Did you mean 'gap_math'?"),
        (["--org", "lab", "--by", "rogue_share", "--depth", "sample"], 2, "needs --depth probe"),
        (["--org", "lab", "--domain", "prose", "--depth", "sample"], 2, "There is no gap_prose"),
        (["--org", "lab", "--by", "bits_per_byte_law"], 2, "without --reference-text"),
        (["--org", "lab", "--domain", "coed"], 2, "Unknown domain 'coed'"),
        (["--org", "lab", "--budget", "20GB"], 2, "not a budget"),
        (["--org", "lab", "--max-size", "big"], 2, "not a size"),
        (["lab/tune-0", "--branches", "step*"], 2, "need --org"),
        (["--org", "lab", "--scores", "absent"], 2, "no file or folder absent"),
        (["--org", "lab", "--html", "absent/page.html"], 2, "Cannot write absent/page.html"),
        (["--org", "lab", "--html", "."], 2, "Is a directory"),
    ],
)
def test_bad_input_gets_one_line(cli, hub, arguments, code, words):
    outcome = cli("rank", *arguments)
    (line,) = outcome.err.splitlines()
    assert (outcome.code, words in line) == (code, True), line
    assert hub.count("cdn") == 0


def test_a_misspelt_org_beside_a_real_one_is_named(hub, tmp_path):
    board = screener.rank(org=["lab", "lba"], include="tune-0", by="gap_math", db=":memory:")
    assert list(board.skipped) == ["lba"]
    assert not list(tmp_path.iterdir())


def test_a_cluster_with_no_workers_is_refused(cli, models):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False}
    with LocalCluster(n_workers=0, protocol="tcp", **local) as cluster:
        outcome = cli("rank", models, "--scheduler", cluster.scheduler_address)
    assert (outcome.code, "has no workers" in outcome.err) == (2, True)
