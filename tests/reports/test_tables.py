"""Rows in a terminal, a spreadsheet and Markdown."""

import csv

from screener.core.choices import Format
from screener.reports.tables import Column, print_rows

NUMBERS = [Column(key, number=".3f") for key in "abcdefgh"]


def printed(capsys, name, output, numbers=()):
    row = {"checkpoint": name} | {column.key: 1.5 for column in numbers}
    print_rows([row], [Column("checkpoint"), *numbers], output)
    return capsys.readouterr().out.splitlines()


def test_a_long_name_beside_many_columns_gets_a_line_of_its_own(capsys):
    name = "allenai/OLMo-2-1124-7B-Instruct@stage1-step928646-tokens3896B"
    *_, first, second = lines = printed(capsys, name, Format.TABLE, NUMBERS)
    assert (first, second.split()) == (name, ["1.500"] * 8)
    assert max(map(len, lines)) <= 80


def test_a_path_is_broken_between_its_parts(capsys):
    lines = printed(capsys, "experiments/math-sft/checkpoint-1000", Format.TABLE, NUMBERS)
    assert [line.split()[0] for line in lines[2:]] == ["experiments/math-sft/", "checkpoint-1000"]


def test_a_row_that_is_far_too_wide_is_printed_as_a_record(capsys):
    columns = [Column(f"column_number_{number}") for number in range(10)]
    lines = printed(capsys, "runs/sft", Format.TABLE, columns)
    assert [line.split() for line in lines[:2]] == [
        ["checkpoint", "runs/sft"],
        ["column_number_0", "1.5"],
    ]


def test_names_stay_text(capsys):
    assert printed(capsys, "[red]\x1b[2J", Format.TABLE)[-1] == r"[red]\x1b[2J"
    assert list(csv.reader(printed(capsys, "=SUM(1,2)", Format.CSV)))[-1] == ["'=SUM(1,2)"]
    assert printed(capsys, "a|[b](c)", Format.MARKDOWN)[-1] == r"| a\|\[b\](c) |"
