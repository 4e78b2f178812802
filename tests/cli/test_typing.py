"""Help at the keyboard: completion, and a suggestion for a mistyped path."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import write_checkpoint

QUICK = ("--depth", "embeddings")


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["check", "./rusn/SFT/checkpiont-100"], "runs/sft/checkpoint-100"),
        (["check", "./runs/stf/nothing-like-it"], "runs/sft"),
        (["check", "~/runz/sft"], "~/runs/sft"),
        (
            ["diff", "runs/sft/checkpoint-100", "./runs/sft/chekpoint-100"],
            "runs/sft/checkpoint-100",
        ),
        (["check", "runs", "--base", "./runs/stf"], "runs/sft"),
        (["check", "runs", "--policy", "strict.yml"], "strict.yaml"),
        (["check", "runs", "--reference-text", "law=heldot.txt"], "heldout.txt"),
        (["rank", "runs", "--scores", "score.csv"], "scores.csv"),
        (["watch", "--once", "--dir", "rusn"], "runs"),
        (["watch", "--config", "stirct.yaml"], "strict.yaml"),
        (["check", "./zebra"], None),
    ],
)
def test_a_mistyped_path_gets_the_whole_of_the_likely_one(cli, monkeypatch, arguments, meant):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    write_checkpoint("runs/sft", 100)
    for name in ("strict.yaml", "heldout.txt", "scores.csv"):
        Path(name).touch()
    outcome = cli(*arguments, *QUICK, "--db", ":memory:")
    said = outcome.out + outcome.err
    assert outcome.code in (2, 3)
    assert f"Did you mean {meant!r}?" in said if meant else "Did you mean" not in said


def test_only_a_database_is_suggested_for_one(cli):
    Path("screener.yaml").touch()
    assert "Did you mean" not in cli("history").err
    Path("sweep.duckdb").touch()
    assert "sweep.duckdb'?" in cli("history", "--db", "swep.duckdb").err


@pytest.mark.slow
def test_bash_completes_commands_options_and_values():
    script = """
        eval "$(screener --show-completion)"
        for line in "screener ch" "screener watch --tens" "screener check --depth w" \
                "screener explain collap" "screener check ru"; do
            COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _screener_completion screener; echo "${COMPREPLY[*]}"
        done
        complete -p screener
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    *words, paths, registered = done.stdout.splitlines()
    rule = (
        "collapse_loss_ratio collapse_ratio collapsed collapsed_context_gain "
        "collapsed_dispersion collapsed_in_training collapsed_loss_rise"
    )
    assert words == ["check", "--tensorboard", "weights", rule]
    assert (paths, "-o default" in registered) == ("", True)  # So bash offers the files.
