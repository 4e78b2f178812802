import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from screener.core.errors import UsageError
from screener.measure.probe import reference
from screener.measure.probe.reference import load_reference

LINES = [f"Ligne {n} du café, " + "mot " * (n % 90) + "fin." for n in range(400)]


def load(path):
    return load_reference({"mine": path})["mine"]


def test_built_in_passages_are_distinct_and_of_like_length():
    built_in = load_reference({})
    assert list(built_in) == ["prose", "math", "code", "chat"]
    assert len(built_in.pop("chat").conversations) == 24
    for text in built_in.values():
        assert len(set(text.passages)) == len(text.passages) >= 32
        assert all(150 < len(passage) < 350 for passage in text.passages)
    # Or hidden_dispersion_across would compare full stops.
    assert len({passage.split()[-1] for passage in built_in["prose"].passages}) >= 30


def test_a_users_file_replaces_only_its_own_domain(tmp_path):
    (tmp_path / "a.txt").write_text("  Two and two make four. ")
    loaded = load_reference({"math": tmp_path / "a.txt"})
    assert loaded["math"].passages == ("Two and two make four.",)
    assert loaded["math"].digest != load_reference({})["math"].digest
    assert loaded["prose"] == load_reference({})["prose"]


def test_every_format_gives_the_same_sample_and_digest(tmp_path):
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(LINES).encode("utf-8-sig"))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": line + " "}) for line in LINES))
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([line] for line in LINES)])
    first, *others = [load(tmp_path / f"a.{suffix}") for suffix in ("txt", "jsonl", "csv")]
    assert others == [first, first]
    assert len(first.passages) == reference.MAX_PASSAGES
    numbers = [int(passage.split()[1]) for passage in first.passages]
    assert min(numbers) < 50 < 350 < max(numbers)


@given(st.lists(st.tuples(st.sampled_from(["ab ", "é", "x = 1\n"]), st.integers(1, 900))))
def test_cutting_and_joining_lose_nothing_but_spacing(shapes):
    texts = [(piece * count).strip() for piece, count in shapes]
    passages = list(reference._passages(texts))
    assert "".join("".join(passages).split()) == "".join("".join(texts).split())
    assert all(len(p) <= reference.LONGEST_PASSAGE + reference.SHORTEST_PASSAGE for p in passages)
    assert all(len(p) >= reference.SHORTEST_PASSAGE for p in passages[:-1])


@pytest.mark.parametrize("content", ["", "\n \n", "word"])
def test_a_file_without_text_is_refused(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UsageError, match="holds no text"):
        load(tmp_path / "a.txt")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(reference.MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="the limit is 200,000,000"):
        load(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "repeated", [LINES * 100, [line for line in LINES for _ in range(100)]], ids=["file", "lines"]
)
def test_repeated_lines_give_the_sample_that_they_give_once(tmp_path, repeated):
    (tmp_path / "once.txt").write_text("\n".join(LINES))
    (tmp_path / "often.txt").write_text("\n".join(repeated))
    often = load(tmp_path / "often.txt")
    assert len(set(often.passages)) == reference.MAX_PASSAGES
    assert often == load(tmp_path / "once.txt")


def test_a_text_without_repeats_keeps_its_digest(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(f"{n} " + "word " * (n % 90) for n in range(4000)))
    assert load(tmp_path / "a.txt").digest == "9e93c76b4332ba13"


def test_code_keeps_its_recurring_lines(tmp_path):
    code = "\n".join(f"int f{n}() {{\n    return 0;\n}}" for n in range(40))
    (tmp_path / "a.txt").write_text(code)
    assert "".join(load(tmp_path / "a.txt").passages).count("return 0;") == 40
