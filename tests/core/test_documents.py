import pytest

from screener.core.errors import ScreenerError, UsageError
from screener.core.userfiles.documents import read_yaml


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
        (b"a:\n\tb: 1", "line 2"),
        (b"a: !!python/object/apply:os.getcwd []", "constructor"),
        (b"#" * 1_000_001, "the limit is"),
        (b"[" * 5000, "not valid YAML"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        read_yaml(tmp_path / "a.yaml")


def test_an_error_is_one_line_with_no_secret(monkeypatch):
    monkeypatch.setenv("SLACK_BOT_TOKEN", "an-odd-token")
    message = "an-odd-token\nhttps://me:pw@cdn.example/f?X-Amz-Signature=abc \x1b[0m"
    assert str(ScreenerError(message)) == "[secret] https://cdn.example/f \\x1b[0m"
