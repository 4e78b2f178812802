import duckdb
import pytest

from screener.core.errors import UsageError
from screener.core.userfiles import records
from screener.core.userfiles.records import Limit, read_rows, read_texts

TEXTS = ["Café, s'il vous plaît", '  say "no"; then stop']
CSV = 'id,text\n1,"Café, s\'il vous plaît"\n2,"  say ""no""; then stop"\n'
CLEAN = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.jsonl": '{"text": "Café, s\'il vous plaît"}\n"  say \\"no\\"; then stop"\n',
    "a.csv": CSV,
    "semicolons.CSV": CSV.replace("id,text", "id; Text").replace(',"', ';"'),
    "tabs.csv": CSV.replace("id,", "id\t").replace(',"', '\t"'),
    "one column.csv": 'text\n"Café, s\'il vous plaît"\n"  say ""no""; then stop"\n',
}
SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no-break spaces": lambda text: text.replace(" vous", "\xa0vous"),
    "no last newline": str.rstrip,
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, way):
    path = tmp_path / f"données {name}"
    path.write_bytes(SAVED[way](CLEAN[name]).encode())
    assert list(read_texts(path)) == TEXTS


def test_parquet_is_read_by_its_literal_name(tmp_path):
    table = duckdb.sql("SELECT unnest($1) AS text, 7 AS score", params=[[*TEXTS, None]])
    table.write_parquet(str(tmp_path / "plain.parquet"))
    path = (tmp_path / "plain.parquet").rename(tmp_path / "l'été [1]*.parquet")
    assert list(read_texts(path)) == TEXTS
    assert [row.get("score") for row in read_rows(path)] == [7, 7, 7]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'[{"text": "a"}]', "not a JSON object"),
        ("a.jsonl", b'{"texts": "a"}', "no column 'text', only texts. Did you mean"),
        ("a.jsonl", b'{"text": ["a"]}', "must be text"),
        ("a.csv", b"text\none, two\n", "line 2 has 2 fields"),
        ("a.csv", b"My title\nid,text\n1,a\n", "header on the first line"),
        ("a.csv", b'text\n"never closed\n', "quotation marks"),
        ("a.csv", b"text,text\na,b\n", "'text' twice"),
        ("a.parquet", b"text", "not readable as Parquet"),
        ("a.docx", b"text", "cannot tell its format"),
        ("absent.txt", None, "No such file"),
        ("absent.parquet", None, "No such file"),
    ],
)
def test_a_fault_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        list(read_texts(tmp_path / name))


def test_a_line_past_the_limit_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("x" * (records.MAX_RECORD_CHARACTERS + 1))
    with pytest.raises(UsageError, match="line of over 10,000,000"):
        list(read_texts(tmp_path / "a.txt"))


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("SELECT 'a' AS text FROM range(1001)", "has 1,001 lines"),
        ("SELECT repeat('a', 1000) AS text FROM range(1000)", "has 1,000,000 bytes"),
    ],
)
def test_parquet_is_limited_by_what_it_unpacks_to(tmp_path, rows, words):
    duckdb.connect().execute(f"COPY ({rows}) TO '{tmp_path}/a.parquet'")
    with pytest.raises(UsageError, match=words):
        next(read_rows(tmp_path / "a.parquet", Limit(100_000, 1000, "")))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a," * 10_001, "10,000 columns"),
        ('text\n"\n' + ('",' + "a" * 10**5 + ',"\n') * 101, "a row has over"),
    ],
    ids=["columns", "row"],
)
def test_an_endless_csv_row_is_refused(tmp_path, content, words):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UsageError, match=words):
        next(read_rows(tmp_path / "a.csv"))
