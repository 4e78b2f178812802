import pytest
from pydantic import Field, FiniteFloat

from screener.core.errors import ScreenerError, UsageError
from screener.core.userfiles.documents import read_yaml
from screener.core.userfiles.schema import Names, Patterns, Section, validate


class Keys(Section):
    params: dict[str, FiniteFloat] = Field(default_factory=dict)
    include: Patterns = ()
    unless: Names = ()
    enabled: bool = True


def read(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    return validate(Keys, read_yaml(tmp_path / "a.yaml"), "a.yaml")


def aliases(shape):
    levels = (f"a{n + 1}: &a{n + 1} " + shape.format(f"*a{n}, " * 9) for n in range(10))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("typed", "number"),
    [("001000", 1000), ("0900", 900), ("1e-3", 0.001), ("10_000", 10_000), ("0.50", 0.5)],
)
def test_a_number_is_what_it_looks_like(tmp_path, typed, number):
    assert read(tmp_path, f"params: {{a: {typed}}}").params == {"a": number}


@pytest.mark.parametrize(
    "typed",
    [
        "001000",
        "1000",
        "1.10",
        "1.5",
        "1:30",
        "no",
        "on",
        "1e-3",
        "2026-01-31",
        "0x1F",
        "=",
        "lr=1,seed=*",
    ],
)
def test_a_name_keeps_its_spelling(tmp_path, typed):
    assert read(tmp_path, f"include: {typed}").include == (typed,)


@pytest.mark.parametrize("typed", ["no", "off", "false", "False"])
def test_a_switch_takes_any_word_for_off(tmp_path, typed):
    assert read(tmp_path, f"enabled: {typed}").enabled is False


def test_no_break_spaces_from_a_web_page(tmp_path):
    assert read(tmp_path, "include:\n\xa0\xa0-\xa0a*\nunless:\xa0b").include == ("a*",)


def test_aliases_and_merges_still_work(tmp_path):
    assert read(tmp_path, "params: {<<: &a {x: 1, y: 1}, y: 2}").params == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("params: {a: 1:30}", "valid number"),
        ("params: {a: on}", "valid number"),
        ("include: a*, b*", "read as one pattern"),
        ("include: a* b*", "read as one pattern"),
        ('include: "[a, b]"', "read as one pattern"),
        ('include: "run-{a,b}"', "read as one pattern"),
        ("unless: a, b", "read as one name"),
    ],
)
def test_a_likely_slip_is_refused(tmp_path, text, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path, text)


def test_patterns_typed_as_one_on_the_command_line(cli):
    outcome = cli("rank", ".", "--include", "a*,b*")
    assert outcome.code == 2
    assert "repeat the option" in outcome.err


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "a.yaml"
    path.write_bytes("\ufeffdir: café runs\r\n\r\nwhen: |\r\n  a\r\n  b\r\n".encode())
    assert read_yaml(path) == {"dir": "café runs", "when": "a\nb\n"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a: é".encode("utf-16"), "Save it as UTF-8"),
        ("a: é".encode("cp1252"), "Save it as UTF-8"),
        (b"a: 1\nb: 2\na: 3", "line 3: the key 'a' appears twice"),
        (b"a:\n\tb: 1", "line 2.*not tabs"),
        (b"a: *-chat", "Quote a value"),
        (b"a: !!python/object/apply:os.getcwd []", "constructor"),
        (b"#" * 1_000_001, "the limit is"),
        (b"[" * 5000, "not valid YAML"),
        (b"a: !!bool maybe", "does not fit"),
        (b"a: &a [*a]", "counting what each alias repeats"),
        (aliases("[{}]").encode(), "counting what each alias repeats"),
        (aliases("{{<<: [{}]}}").encode(), "counting what each alias repeats"),
        (b"a: &a " + b"x" * 20_000 + b"\nb: [" + b"*a," * 1000 + b"]", "each alias repeats"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_yaml(tmp_path / "a.yaml")


def test_an_error_is_one_line_with_no_secret(monkeypatch):
    monkeypatch.setenv("SLACK_BOT_TOKEN", "an-odd-token")
    message = "an-odd-token\nhttps://me:pw@cdn.example/f?X-Amz-Signature=abc \x1b[0m"
    assert str(ScreenerError(message)) == "[secret] https://cdn.example/f \\x1b[0m"
