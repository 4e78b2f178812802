import json

import pytest

from screener.core.errors import UsageError
from screener.core.location import Location
from screener.ranking.scores import Scores, load_scores


@pytest.mark.parametrize(
    "content",
    [
        "checkpoint,score\norg/a,0.5\norg/b,0.25\n",
        "\ufeffModel;GSM8K\r\n\r\n org/a ;50%\r\norg/b; 0.25\r\norg/c;n/a\r\n",
        "size,name,Score\n7B,org/a,.5\n7B,org/b,2.5e-1\n7B,org/b,0.25",
        "model;score\norg/a;0,5\norg/b;25,0 %\n",
        "sep=;\r\nmodel;acc, norm, mean\r\norg/a;0,500\r\norg/b;2,5E-01\r\n",
        "\ufeffsep=|\nmodel|score\norg/a|0.5\norg/b|0.25\n",
        'model,score\norg/a,"0,5"\norg/b,"0,250"\n',
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    (tmp_path / "s.csv").write_bytes(content.encode())
    assert load_scores(tmp_path / "s.csv").by_checkpoint == {"org/a": 0.5, "org/b": 0.25}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model;score\na;good", "line 2: the score 'good' is not a number"),
        ('model,score\na,"1,234"', "may be a decimal or thousands"),
        ("model;score\na;987,5\nb;1.234", "line 3: '1.234' may be thousands"),
        ("sep=;\nmodel;score\na;1;2", "line 3 has 3 fields"),
        pytest.param("model,score\n" + "\n" * 200_000, "the limit is 200,000", id="long"),
        ("model,math,code\na,1,2", "several scores: math, code"),
        ("a,0.5\nb,0.6", "no column that names the checkpoints"),
        ("model,score\na,1\na,2", "line 3 gives a a second score"),
        ("", "has no rows"),
        ("model,score\na,\nb,n/a", "no score in its column"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, words):
    (tmp_path / "s.csv").write_text(content)
    with pytest.raises(UsageError, match=words):
        load_scores(tmp_path / "s.csv")


@pytest.mark.parametrize("cell", ["1.234,5", "1,234.5", "1 234,5", "1'234.5", "1234,500"])
def test_separators_of_thousands(tmp_path, cell):
    (tmp_path / "s.csv").write_text(f"model;elo\na;{cell}\nb;1,250")
    assert load_scores(tmp_path / "s.csv").by_checkpoint == {"a": 1234.5, "b": 1.25}


@pytest.fixture
def harness(tmp_path):
    arguments = ["pretrained=org/a,dtype=float32", {"pretrained": "org/a", "revision": "step10"}]
    for number, model_args in enumerate(arguments):
        gsm8k = {
            "alias": "gsm8k",
            "exact_match,strict-match": 0.1 + number,
            "exact_match_stderr,strict-match": 0.01,
            "exact_match,flexible-extract": 0.2 + number,
        }
        report = {
            "results": {"gsm8k": gsm8k, "wikitext": {"bits_per_byte,none": 1.0 + number}},
            "higher_is_better": {"wikitext": {"bits_per_byte": False}},
            "config": {"model_args": model_args},
        }
        (tmp_path / f"out/{number}").mkdir(parents=True)
        (tmp_path / f"out/{number}/results_2026-01-01T00-00-00.json").write_text(json.dumps(report))
    return tmp_path / "out"


def test_harness_results_are_keyed_by_revision_and_losses_negated(harness):
    assert load_scores(harness, "wikitext").by_checkpoint == {"org/a": -1, "org/a@step10": -2}
    assert load_scores(harness, "gsm8k/exact_match,strict-match").by_checkpoint["org/a"] == 0.1


@pytest.mark.parametrize("name", [None, "gsm8k", "gsm8k/exact_match"])
def test_several_harness_scores_are_not_chosen_among(harness, name):
    with pytest.raises(UsageError, match="gsm8k/exact_match,flexible-extract"):
        load_scores(harness, name)


def write_results(path, model_args, accuracy, date=0.0):
    """The keys that matter, as lm-evaluation-harness 0.4.13 writes them."""
    task = {"alias": "sums", "sample_len": 12, "acc,none": accuracy, "acc_stderr,none": "N/A"}
    report = {"results": {"sums": task}, "config": {"model_args": model_args}, "date": date}
    path.write_text(json.dumps(report))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"delta": "org/change"}, "org/change"),
        ({"peft": "org/lora", "revision": "step10"}, "org/lora@step10"),
        ({"gguf_file": "q4.gguf"}, "org/a:q4.gguf"),
        ({"pretrained": "run", "subfolder": "checkpoint-5"}, "run/checkpoint-5"),
    ],
)
def test_a_harness_score_goes_to_the_model_that_earned_it(tmp_path, arguments, name):
    (tmp_path / "run").mkdir()
    write_results(tmp_path / "results.json", {"pretrained": "org/a"} | arguments, 0.5)
    assert load_scores(tmp_path).by_checkpoint == {name: 0.5}


def test_the_later_evaluation_counts_whatever_its_file_is_called(tmp_path):
    write_results(tmp_path / "again_2026-01-02T00-00-00.123.json", "pretrained=a", 0.7, date=2.0)
    write_results(tmp_path / "results_2026-01-01T00-00-00.123.json", "pretrained=a", 0.1, date=1.0)
    assert load_scores(tmp_path).by_checkpoint == {"a": 0.7}


def test_a_name_may_be_a_path_or_an_ending_that_only_one_checkpoint_has(tmp_path):
    steps = ["a/step-1", "b/step-1", "b/step-2"]
    local = [Location("dir", str(tmp_path / name), name, "run", "run") for name in steps]
    hub = Location("hub", "Org/Model", "Org/Model", "run", "run")
    scores = Scores("s", dict.fromkeys(["./a/step-1/", "step-1", "step-2", "org/model"], 1.0))
    assert scores.match([*local, hub]) == {
        local[0].key: "./a/step-1/",
        local[2].key: "step-2",
        hub.key: "org/model",
    }


def test_a_name_matches_however_its_accents_are_composed():
    location = Location("dir", "/runs/cafe\u0301", "runs/cafe\u0301", "/runs", "runs")
    assert Scores("acc", {"caf\xe9": 1.0}).match([location]) == {location.key: "caf\xe9"}
