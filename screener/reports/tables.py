"""Prints rows in each output format. Names stay text in terminals, Markdown and spreadsheets."""

import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from screener.core.text import printable
from screener.reports.formats import Format

Row = Mapping[str, Any]
Line = Sequence[str]

_STYLES = {"ok": "green", "warning": "yellow", "critical": "bold red", "unreadable": "magenta"}
_GUTTER = 2
_FORMULA_STARTS = ("=", "+", "-", "@")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Column:
    key: str
    title: str | None = None
    """For people; the default is the key, which CSV always uses."""
    number: str | None = None
    """A format spec, such as ``.3f``. It also aligns the column to the right."""

    @property
    def heading(self) -> str:
        return self.key if self.title is None else self.title

    def show(self, row: Row) -> str:
        value = row.get(self.key)
        if value is None:
            return "–"
        if self.number is not None and not isinstance(value, str):
            return format(value, self.number)
        return printable(str(value))


def print_rows(
    rows: Sequence[Row],
    columns: Sequence[Column],
    output: Format,
    *,
    title: str | None = None,
    aside: bool = False,
    caption: Column | None = None,
) -> None:
    """JSON gets each row whole; the other formats get these columns.

    An aside is a second table for people, which goes to stderr when stdout is for a program.
    A caption is a sentence on each row: the last column, or a line beneath if that does not fit.
    """
    if caption and output is Format.TABLE:
        _print_captioned(rows, columns, caption)
        return
    columns = [*columns, caption] if caption else columns
    match output:
        case Format.JSON | Format.CSV if aside:
            _print_table(rows, columns, title, output)
        case Format.JSON:
            print_json(rows)
        case Format.CSV:
            _print_csv(rows, columns)
        case Format.MARKDOWN:
            _print_markdown(rows, columns, title)
        case Format.TABLE:
            _print_table(rows, columns, title, output)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False, default=str))


def print_note(
    text: str, output: Format, *, indent: int = 0, style: str = "", gap: bool = False
) -> None:
    """A line for people. It goes to stderr when stdout is for a program."""
    if output is Format.MARKDOWN:
        print(f"\n{'- ' if indent else ''}{_markdown_text(printable(text))}")
        return
    console = Console(stderr=output is not Format.TABLE)
    if gap:
        console.line()
    note = Text(printable(text), style=_STYLES.get(style, style))
    # Only a terminal gets wrapped lines; in a pipe or a log, one note is one line.
    lines = note.wrap(console, console.width - indent) if console.is_terminal else [note]
    for line in lines:
        console.print(Text(" " * indent) + line, soft_wrap=True)


def _print_table(
    rows: Sequence[Row], columns: Sequence[Column], title: str | None, output: Format
) -> None:
    if title:
        print_note(title, output, style="bold")
    console = Console(stderr=output is not Format.TABLE)
    headings = [printable(column.heading) for column in columns]
    cells = [[column.show(row) for column in columns] for row in rows]
    if _overflow([headings, *cells], console.width) <= 0:
        console.print(_unwrapped(columns, [headings, *cells]), soft_wrap=True)
        return

    tall = [heading.replace(" ", "\n", 1) for heading in headings]
    widths = _widths([tall, *cells])
    widest = widths.index(max(widths))
    room = widths[widest] - _overflow([tall, *cells], console.width)
    broken = [_break_after_slashes(line[widest], room) for line in cells]
    chopped = any(cell_len(word) >= room for cell in broken for word in cell.split())
    if chopped and 0 < room < widths[widest] and widest < len(columns) - 1:
        console.print(*_stacked(columns, [headings, *cells], widest), sep="\n", soft_wrap=True)
        return
    for line, cell in zip(cells, broken, strict=True):
        line[widest] = cell
    console.print(_grid(columns, tall, cells))


def _print_captioned(rows: Sequence[Row], columns: Sequence[Column], caption: Column) -> None:
    console, every = Console(), [*columns, caption]
    lines = [[printable(c.heading) for c in every], *([c.show(row) for c in every] for row in rows)]
    if _overflow(lines, console.width) <= 0:
        console.print(_unwrapped(every, lines), soft_wrap=True)
        return
    lines = [line[:-1] for line in lines]
    if _overflow(lines, console.width) <= 0:
        drawn, height = list(_unwrapped(columns, lines).split()), 1
    else:
        drawn, height = _stacked(columns, lines, 0), 2
    console.print(*drawn[: height + 1], sep="\n", soft_wrap=True)
    for row, at in zip(rows, range(height + 1, len(drawn), height), strict=True):
        console.print(*drawn[at : at + height], sep="\n", soft_wrap=True)
        print_note(caption.show(row), Format.TABLE, indent=2)


def _unwrapped(columns: Sequence[Column], lines: Sequence[Line]) -> Text:
    """As ``_grid`` would draw a table that fits, in a fraction of the time."""
    widths, drawn = _widths(lines), []
    for line in lines:
        cells = [Text(cell, style=_STYLES.get(cell, "")) for cell in line]
        for cell, column, width in zip(cells, columns, widths, strict=True):
            cell.align("left" if column.number is None else "right", width)
        drawn.append(Text(" " * _GUTTER).join(cells))
    drawn[0].stylize("bold")
    return Text("\n").join([drawn[0], Text("─" * drawn[0].cell_len), *drawn[1:]])


def _grid(columns: Sequence[Column], headings: Sequence[str], cells: Sequence[Line]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading, width in zip(columns, headings, _widths([headings, *cells]), strict=True):
        table.add_column(
            Text(heading),
            justify="left" if column.number is None else "right",
            no_wrap=column.number is not None or width <= len("unreadable"),
            overflow="fold",
        )
    for line in cells:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in line))
    return table


def _stacked(columns: Sequence[Column], lines: Sequence[Line], name: int) -> list[Text]:
    """Two lines a row, the first ending in a name that no narrow column would hold unbroken."""
    widths, gutter = _widths(lines), Text(" " * _GUTTER)
    indent = Text(" " * (sum(widths[:name]) + _GUTTER * name))
    stacked = []
    for line in lines:
        cells = [Text(cell, style=_STYLES.get(cell, "")) for cell in line]
        for index, (column, cell) in enumerate(zip(columns, cells, strict=True)):
            if index != name:
                cell.align("left" if column.number is None else "right", widths[index])
        stacked += [gutter.join(cells[: name + 1]), gutter.join([indent, *cells[name + 1 :]])]
    for heading in stacked[:2]:
        heading.stylize("bold")
    return [*stacked[:2], Text("─" * stacked[1].cell_len), *stacked[2:]]


def _widths(lines: Sequence[Line]) -> list[int]:
    columns = zip(*lines, strict=True)
    return [max(map(cell_len, "\n".join(column).split("\n"))) for column in columns]


def _overflow(lines: Sequence[Line], room: int) -> int:
    return sum(width + _GUTTER for width in _widths(lines)) - _GUTTER - room


def _break_after_slashes(name: str, room: int) -> str:
    """A path reads better broken between its parts than in the middle of a step number."""
    if " " in name:
        return name
    lines = [""]
    for part in re.split(r"(?<=/)|(?=[@:])", name):
        if lines[-1] and cell_len(lines[-1] + part) > room:
            lines.append(" ")
        lines[-1] += part
    return "\n".join(lines)


def _print_csv(rows: Sequence[Row], columns: Sequence[Column]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_spreadsheet_cell(column.key) for column in columns)
    writer.writerows([_spreadsheet_cell(row.get(c.key)) for c in columns] for row in rows)


def _spreadsheet_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _print_markdown(rows: Sequence[Row], columns: Sequence[Column], title: str | None) -> None:
    if title:
        print(f"\n**{_markdown_text(printable(title))}**")
    print()
    lines = [
        [_markdown_text(printable(column.heading)) for column in columns],
        ["---" if column.number is None else "--:" for column in columns],
        *([_markdown_text(column.show(row)) for column in columns] for row in rows),
    ]
    for line in lines:
        print(f"| {' | '.join(line)} |")


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
