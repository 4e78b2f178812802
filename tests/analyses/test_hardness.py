import csv
import gc
import io
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from scipy.stats import spearmanr, zscore

from screener.analyses.hardness.examples import Columns, read_examples
from screener.analyses.hardness.printing import print_hardness
from screener.analyses.hardness.ranking import rank_examples
from screener.core.choices import Format
from screener.measure.probe.runtime.model import LanguageModel
from tests.support.brute_force import pair_cosines, units
from tests.support.models import save, tiny_llama, tiny_tokenizer, trained_llama

JSON = ("--format", "json")


@pytest.fixture(scope="module")
def rows(texts):
    return [{"text": text, "source": name} for name, some in texts.items() for text in some]


@pytest.fixture(scope="module")
def truth(rows):
    """Each example's hidden states and perplexity, one at a time from transformers."""
    network, found = trained_llama(), []
    for row in rows:
        ids = torch.tensor([tiny_tokenizer()(row["text"])["input_ids"]])
        with torch.no_grad():
            output = network(ids, labels=ids, output_hidden_states=True)
        found.append(([s[0].numpy() for s in output.hidden_states], output.loss.exp().item()))
    return found


def dispersions(truth, layer=-1):
    return np.array([1 - pair_cosines(states[layer]).mean() for states, _ in truth])


def by_line(found, key):
    return [row[key] for row in sorted(found, key=lambda row: row["line"])]


@pytest.mark.parametrize("layer", [-1, 1])
def test_examples_are_ranked_lowest_first(cli, folder, jsonl, rows, truth, layer):
    found = cli("hardness", folder, jsonl(rows), "--layer", layer, *JSON).json

    expected = dispersions(truth, layer)
    assert [row["text"] for row in found] == [rows[index]["text"] for index in expected.argsort()]
    assert [row["rank"] for row in found] == list(range(1, 37))
    assert by_line(found, "dispersion") == pytest.approx(expected, abs=1e-5)
    assert by_line(found, "perplexity") == pytest.approx([p for _, p in truth], rel=1e-4)


def test_a_correction_is_fitted_across_the_examples(cli, folder, jsonl, rows, truth):
    found = cli("hardness", folder, jsonl(rows), "--correction", "standardization", *JSON).json

    final = [states[-1] for states, _ in truth]
    parts = np.split(zscore(np.concatenate(final)), np.cumsum([len(s) for s in final])[:-1])
    expected = [1 - pair_cosines(part).mean() for part in parts]
    assert by_line(found, "dispersion") == pytest.approx(expected, abs=1e-4)


def test_groups_have_dispersion_within_and_between(cli, folder, jsonl, rows, truth):
    found = cli("hardness", folder, jsonl(rows), "--group-by", "source", "--show", "groups", *JSON)

    tokens = [units(states[-1]) for states, _ in truth]
    apart = np.array([[1 - (a @ b.T).mean() for a in tokens] for b in tokens])
    for group in found.json:
        inside = np.array([row["source"] == group["group"] for row in rows])
        within = apart[inside][:, inside][np.triu_indices(12, 1)].mean()
        expected = [12, dispersions(truth)[inside].mean(), within, apart[inside][:, ~inside].mean()]
        keys = ("examples", "dispersion", "within", "between")
        assert [group[key] for key in keys] == pytest.approx(expected, abs=1e-5)
    means = [group["dispersion"] for group in found.json]
    assert (len(means), means) == (3, sorted(means))


def test_automatic_slices_part_unlike_texts_of_a_sorted_file(cli, folder, jsonl):
    sums = [f"sum({n} + {n * 7}) == [{n * 8}]" for n in range(30)]
    words = [f"the object is the value of the name {letter}" for letter in "abcdefghijklmnopqrst"]

    path, model = jsonl([*sums, *words]), LanguageModel(trained_llama(), tiny_tokenizer())
    with read_examples(path, Columns()) as examples:
        from_a_sample = list(rank_examples(model, examples, slices=2, held=16))

    for found in (from_a_sample, cli("hardness", folder, path, "--slices", 2, *JSON).json):
        groups = by_line(found, "group")
        assert groups == groups[:1] * 30 + groups[-1:] * 20
        assert "sum" in groups[0]
        assert "object" in groups[-1]


def test_dispersion_against_perplexity_by_bin_and_layer(cli, folder, jsonl, rows, truth):
    found = cli("hardness", folder, jsonl(rows), "--show", "perplexity", *JSON)

    perplexity = np.array([p for _, p in truth])
    bins = np.array_split(perplexity.argsort(), 5)
    assert len(found.json) == 3 * 5
    for row in found.json:
        values = dispersions(truth, row["layer"])
        assert row["dispersion"] == pytest.approx(values[bins[row["bin"] - 1]].mean(), abs=1e-5)
        assert row["rho"] == pytest.approx(spearmanr(values, perplexity).statistic)


@pytest.mark.parametrize(
    ("slope", "answer"),
    [
        (-1, "The first examples tend to be the hard ones"),
        (1, "Do not read this ranking as hardness: lower dispersion goes with lower perplexity"),
        (0, "Do not read this ranking as hardness: no link"),
    ],
)
def test_the_first_line_says_whether_the_ranking_holds(capsys, jsonl, rows, slope, answer):
    model = LanguageModel(trained_llama(), tiny_tokenizer())
    with read_examples(jsonl(rows), Columns()) as examples:
        found = rank_examples(model, examples)
        rho = 0.6 * slope
        found.links[-1] = replace(found.links[-1], rho=rho, rho_low=rho - 0.2, rho_high=rho + 0.2)
        print_hardness(found, Format.TABLE)

    out = capsys.readouterr().out
    assert out.startswith(answer)
    assert all(f"\n{term}: " in out for term in ("dispersion", "ppl", "s.e.", "within", "ρ"))


def test_a_few_labels_calibrate_the_rest(cli, folder, jsonl, rows, truth):
    right = dispersions(truth) > np.median(dispersions(truth))
    spellings = [(0, 1), (False, True), ("No", "yes"), ("0%", "1.0")]
    labelled = [
        row | ({"ok": spellings[n // 2 % 4][int(right[n])]} if n % 2 else {})
        for n, row in enumerate(rows)
    ]
    arguments = ("hardness", folder, jsonl(labelled), "--label-column", "ok", *JSON)

    (fit,) = cli(*arguments, "--show", "calibration").json
    found = cli(*arguments)

    assert (fit["labelled"], fit["informative"]) == (18, True)
    assert fit["error"] < fit["baseline_error"] / 2
    assert f"{fit['error']:.3f}, against {fit['baseline_error']:.3f}" in found.err
    assert by_line(found.json, "label") == [
        float(r) if n % 2 else None for n, r in enumerate(right)
    ]
    assert found.json[0]["expected_accuracy"] < 0.2 < 0.8 < found.json[-1]["expected_accuracy"]


def test_short_examples_are_reported_and_long_ones_cut(cli, folder, jsonl, rows):
    path = jsonl(["a", {"text": None, "id": "q2"}, "the the", rows[0]["text"] * 9, rows[1]])
    found, table = cli("hardness", folder, path, *JSON).json, cli("hardness", folder, path).out

    assert [(row["rank"], row["line"], row["unranked"]) for row in found[2:]] == [
        (None, line, "under 4 tokens") for line in (1, 2, 3)
    ]
    assert by_line(found, "id")[1] == "q2"
    assert by_line(found, "truncated") == [False, False, False, True, False]
    assert "Not ranked, under 4 tokens: lines 1, 2, 3." in table
    assert "Scored on the first 128 tokens only: line 4." in table
    assert "unchecked" in table


def test_an_example_that_is_not_finite_spoils_no_other(cli, jsonl, rows, tmp_path):
    network = tiny_llama()
    network.model.embed_tokens.weight.data[tiny_tokenizer().convert_tokens_to_ids("~")] = torch.nan
    path = jsonl([*rows[:3], "about~as long as the rest"])
    model = save(network, tmp_path / "model")

    found = cli("hardness", model, path, "--correction", "all-but-the-top", *JSON).json

    assert [row["rank"] for row in found] == [1, 2, 3, None]
    assert "not finite" in found[-1]["unranked"]


def test_every_format_gives_the_same_scores(cli, folder, jsonl, rows):
    source = jsonl(rows[::4])
    expected = by_line(cli("hardness", folder, source, *JSON).json, "dispersion")
    Path("examples.txt").write_text("\r\n\r\n".join(row["text"] for row in rows[::4]))
    for name in ("examples.csv", "examples.parquet"):
        duckdb.sql(f"COPY (SELECT source, text AS Question FROM '{source}') TO '{name}'")

    for arguments in (
        ["examples.txt"],
        ["examples.csv", "--text-column", "question"],
        ["examples.parquet", "--text-column", "Question"],
    ):
        assert by_line(cli("hardness", folder, *arguments, *JSON).json, "dispersion") == expected


def test_text_stays_text(cli, folder, jsonl, rows):
    text = "=SUM(A1) [red]\x1b[2J <b>|$\\frac$"
    path = jsonl([{"text": text, "source": text}, *rows[:10]])
    arguments = ("hardness", folder, path, "--group-by", "source")

    table = cli(*arguments, "--plot", "hardness.svg").out
    markdown = cli(*arguments, "--format", "markdown").out
    sheet = csv.DictReader(io.StringIO(cli(*arguments, "--format", "csv").out))
    (cell,) = (row for row in sheet if row["line"] == "1")

    assert "[red]\\x1b[2J" in table
    assert "\x1b" not in table + markdown
    assert r"\<b\>\|" in markdown
    assert cell["text"].startswith("'=SUM")
    assert cell["group"].startswith("'=SUM")
    assert "<b>" not in Path("hardness.svg").read_text()
    assert by_line(cli(*arguments, *JSON).json, "text")[0] == text


def test_a_limit_lists_the_hardest(cli, folder, jsonl, rows):
    assert "15 of 36 examples" in cli("hardness", folder, jsonl(rows)).out
    found = cli("hardness", folder, jsonl(rows), "--limit", 2, *JSON).json
    assert [row["rank"] for row in found] == [1, 2]


LONG = "An example of enough tokens."


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ([], [], "has no examples"),
        (["a", "b"], [], "has the 4 tokens that are needed"),
        ([{"question": LONG}], [], "no column 'text', only question"),
        ([{"text": LONG, "topic": 1}], ["--group-by", "topics"], "Did you mean 'topic'?"),
        ([{"text": LONG, "topic": [1]}], ["--group-by", "topic"], "must be one value"),
        ([LONG], ["--label-column", "ok"], "no column 'ok'"),
        ([{"text": LONG, "ok": 1}], ["--label-column", "ok"], "needs at least 8"),
        ([{"text": LONG, "ok": 2}], ["--label-column", "ok"], "line 1: '2' does not say"),
        ([LONG, *[{"text": "a", "ok": 1}] * 8], ["--label-column", "ok"], "Only 0 labelled"),
        ([LONG], ["--layer", 9], "no layer 9"),
        ([LONG], ["--show", "calibration"], "needs labels"),
        ([LONG], ["--group-by", "text", "--slices", 2], "Give one of them"),
    ],
)
def test_a_mistake_gets_one_line(cli, folder, jsonl, content, arguments, message):
    outcome = cli("hardness", folder, jsonl(content), *arguments)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err


def test_memory_grows_only_by_the_scores(jsonl):
    model = LanguageModel(tiny_llama(max_position_embeddings=8), tiny_tokenizer())

    def held_and_peak(count):
        path = jsonl(f"{n} is the number of an example{' ' * 300}." for n in range(count))
        gc.collect()
        tracemalloc.start()
        try:
            with read_examples(path, Columns()) as examples:
                found = rank_examples(model, examples, held=32)
                assert sum(1 for _ in found) == count
                gc.collect()
                sys._clear_type_cache()  # It keeps up to 4,096 names that torch has looked up.
                return np.array(tracemalloc.get_traced_memory())
        finally:
            tracemalloc.stop()

    held_and_peak(64)  # Imports and caches.
    held, peak = (held_and_peak(704) - held_and_peak(64)) / 640
    assert held < 100  # The arrays of scores take about 80 bytes an example.
    # The peak also counts Python's free lists, which are still filling at this size. Keeping each
    # text would take 380 bytes, and each mean state 360.
    assert peak < 300
