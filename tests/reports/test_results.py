"""The first table says whether each model works, and never calls an unchecked one fine."""

import pytest

from screener.core.choices import Format
from screener.core.depth import Depth
from screener.core.verdicts import Severity, Verdict
from screener.judge.judgement import Finding, Result
from screener.reports.results import print_history, print_results
from tests.support.measurements import START, measured

GEOMETRY = {"output_epsilon": 0.391, "gap_math": 1.111}
RAN = GEOMETRY | {"bits_per_byte_prose": 1.215, "hidden_dispersion": 0.039, "context_gain": 3.0}
COLLAPSED = Finding("collapsed", Severity.CRITICAL, "The model has collapsed: dispersion is 0.01.")
FORGETTING = Finding("forgetting", Severity.WARNING, "The model is forgetting: loss is 1.4.")
NOTICE = Finding("wrapped_names", Severity.NOTICE, "Tensor names hold a prefix.")


def result(*findings, step=100, undecided=None, **given):
    serious = [each.severity for each in findings if each is not NOTICE]
    verdict = Verdict(serious[0]) if serious else Verdict.OK
    return Result(measured(step, **given), verdict, START, findings, undecided or {})


@pytest.mark.parametrize(
    ("judged", "verdict", "sentence"),
    [
        (result(**RAN), "ok", "No fault found."),
        (result(NOTICE, **RAN), "ok", "No fault found, with a notice. Tensor names hold"),
        (result(**RAN | {"context_gain": 0.02}), "ok", "Runs, but has learnt little"),
        (
            result(FORGETTING, NOTICE, **RAN),
            "warning",
            "Runs, but needs a look. The model is forgetting.",
        ),
        (
            result(COLLAPSED, FORGETTING, **RAN),
            "critical",
            "Broken. The model has collapsed (and 1 more).",
        ),
        (result(FORGETTING, depth=Depth.WEIGHTS, **GEOMETRY), "warning", "Needs a look."),
        (result(depth=Depth.SAMPLE, **GEOMETRY), "unchecked", "Not known: it was not run"),
        (result(depth=Depth.PROBE, **GEOMETRY), "unchecked", "Not known: it was not run"),
    ],
)
def test_each_row_has_its_geometry_and_a_sentence(capsys, judged, verdict, sentence):
    print_results([judged], Format.TABLE)
    answer, *lines = capsys.readouterr().out.splitlines()
    assert answer.startswith(f"sft/checkpoint-100: {sentence}")
    row = next(line for line in lines if line.startswith("sft/"))
    assert row.split()[1] == verdict
    assert {"0.391", "1.111"} <= set(row.split())

    print_history([judged], {}, Format.TABLE)
    assert verdict in capsys.readouterr().out.split()


def test_the_sentence_is_a_column_where_there_is_room(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for output, judged in (
        (Format.TABLE, result(COLLAPSED, output_epsilon=0.391)),
        (Format.MARKDOWN, result(COLLAPSED, **RAN)),
    ):
        print_results([judged, judged], output)
        row = next(line for line in capsys.readouterr().out.splitlines() if "critical" in line)
        assert "Broken. The model has collapsed." in row


def test_long_names_keep_their_own_sentences_within_80_columns(capsys):
    run = "experiments/a-long-name-for-a-sweep/learning-rate-0.0001"
    results = [result(run=run, **RAN), result(COLLAPSED, step=200, run=run, **RAN)]
    print_results(results, Format.TABLE)
    table = capsys.readouterr().out.split("\n\n")[1].splitlines()
    starts = [
        f"{run}/checkpoint-100",
        "ok",
        "No",
        "Tested",
        f"{run}/checkpoint-200",
        "critical",
        "Broken.",
    ]
    assert [line.split()[0] for line in table[3:]] == starts
    # In a pipe, a sentence is one line however long.
    assert max(len(line) for line in table if "Tested" not in line) <= 80


def test_a_model_judged_alone_is_said_to_be(capsys):
    undecided = {"collapsed": "no baseline: no earlier checkpoint, and no base", "drift": "no base"}
    print_results([result(undecided=undecided | {"mine": "a reason"}, **RAN)], Format.TABLE)
    printed = capsys.readouterr().out
    assert "It was judged alone" in printed
    assert "The rule mine could not be applied: a reason." in printed
    assert "drift" not in printed
