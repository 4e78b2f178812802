"""Prints rows in each output format. Names stay text in terminals, Markdown and spreadsheets."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from screener.core.choices import Format
from screener.core.text import printable

Row = Mapping[str, Any]
Line = Sequence[str]

MARKS = {"gained": "✓", "lost": "✗"}
MARKS_KEY = (
    "better or worse than the base, or else than an earlier save, by more than the noise. "
    "The trainer's own figures are never marked."
)

_STYLES = {"ok": "green", "warning": "yellow", "critical": "bold red", "unreadable": "magenta"}
_STYLES |= {"passes": _STYLES["ok"], "fails": _STYLES["critical"]}
_MARK_STYLES = {"✓": "green", "✗": "red"}
_GUTTER = 2
# Past this many widths of the screen, even narrow columns would be cut into syllables.
_NARROWEST, _WORTH_WRAPPING = 12, 1.5
_FORMULA_STARTS = ("=", "+", "-", "@")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


@dataclass(frozen=True)
class Column:
    key: str
    title: str | None = None
    """The heading, if it is not the key. CSV always uses the key."""
    number: str | None = None
    """A format spec, such as ``.3f``. It also aligns the column to the right."""
    meaning: str = ""
    """What the key under the table says of it."""

    @property
    def heading(self) -> str:
        return self.key if self.title is None else self.title

    def show(self, row: Row) -> str:
        value = row.get(self.key)
        if value is None:
            return "–"
        if self.number is None or isinstance(value, str):
            return printable(str(value))
        mark = row.get(f"{self.key}.mark")
        return f"{mark} {value:{self.number}}" if mark else format(value, self.number)


class Table(NamedTuple):
    """Beside a column's key, a row may hold ``KEY.mark``, and ``KEY.order`` to sort by."""

    columns: Sequence[Column]
    rows: Sequence[Row]

    def filled(self) -> "Table":
        """The same without its empty columns."""
        used = (c for c in self.columns if any(row.get(c.key) is not None for row in self.rows))
        return Table([*used], self.rows)


def key_to(tables: Sequence[Table]) -> dict[str, str]:
    """Each term that these tables use, with what it means."""
    terms = {c.heading: c.meaning for table in tables for c in table.columns if c.meaning}
    marks = (row.get(f"{c.key}.mark") for columns, rows in tables for row in rows for c in columns)
    return terms | ({"✓ ✗": MARKS_KEY} if any(marks) else {})


def print_key(tables: Sequence[Table], output: Format) -> None:
    lines = (f"{term}: {meaning}" for term, meaning in key_to(tables).items())
    print_notes(lines, output, style="dim")


def print_rows(
    rows: Sequence[Row],
    columns: Sequence[Column],
    output: Format,
    *,
    title: str | None = None,
    aside: bool = False,
    caption: Column | None = None,
    remarks: Sequence[Sequence[str]] = (),
    gap: bool = False,
) -> None:
    """Print these columns of each row, or for JSON the whole of it.

    An ``aside`` is a second table for people, which goes to stderr when stdout is for a program.
    A ``caption`` is the last column if that fits, and otherwise a line beneath each row.
    ``remarks`` are each row's further lines, which go after its caption.
    """
    columns = [*columns, caption] if caption else columns
    if output is Format.MARKDOWN:
        if caption and remarks:
            pairs = zip(rows, remarks, strict=True)
            rows = [{**r, caption.key: " ".join([r[caption.key], *more])} for r, more in pairs]
        _print_markdown(rows, columns, title)
    elif output is Format.TABLE or aside:
        console = Console(stderr=output is not Format.TABLE)
        if gap:
            console.line()
        if title:
            print_note(title, output, style="bold")
        lines = _cells(rows, columns)
        if caption and (any(remarks) or _overflow(lines, console.width) > 0):
            _print_captioned(console, columns, lines, remarks or [()] * len(rows))
        else:
            _print_table(console, columns, lines)
    elif output is Format.JSON:
        print_json(rows)
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_spreadsheet_cell(column.key) for column in columns)
        writer.writerows([_spreadsheet_cell(row.get(c.key)) for c in columns] for row in rows)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False, default=str))


def print_note(
    text: str, output: Format, *, indent: int = 0, style: str = "", gap: bool = False
) -> None:
    """Print a line for people. It goes to stderr when stdout is for a program."""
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


def print_notes(notes: Iterable[str], output: Format, *, style: str = "") -> None:
    """Print a paragraph of notes, after a blank line."""
    for index, note in enumerate(notes):
        print_note(note, output, style=style, gap=not index)


def print_section(
    title: str, lines: Iterable[str], output: Format, *, style: str = "bold", gap: bool = True
) -> None:
    print_note(title, output, style=style, gap=gap)
    for line in lines:
        print_note(line, output, indent=2)


def _cells(rows: Sequence[Row], columns: Sequence[Column]) -> list[list[str]]:
    """The headings, and then each row as text."""
    headings = [printable(column.heading) for column in columns]
    return [headings, *([column.show(row) for column in columns] for row in rows)]


def _show(console: Console, *texts: Text) -> None:
    console.print(Text("\n").join(texts), soft_wrap=True)


def _print_captioned(
    console: Console, columns: Sequence[Column], lines: list[list[str]], remarks: Sequence[Line]
) -> None:
    captions = [line.pop() for line in lines]
    fits = _overflow(lines, console.width) <= 0
    heading, rule, *rows = _draw(columns[:-1], lines, break_after=None if fits else 0)
    _show(console, heading, rule)
    for row, caption, more in zip(rows, captions[1:], remarks, strict=True):
        _show(console, row)
        for line in (caption, *more):
            print_note(line, Format.TABLE, indent=2)


def _print_table(console: Console, columns: Sequence[Column], lines: list[list[str]]) -> None:
    if _overflow(lines, console.width) <= 0:
        _show(console, *_draw(columns, lines))
        return

    least = [min(width, _NARROWEST) + _GUTTER for width in _widths(lines)]
    if sum(least) > _WORTH_WRAPPING * console.width:
        _print_records(console, lines)
        return

    # Wrap the headings and the widest column, unless that would split a word of a name.
    tall, cells = [heading.replace(" ", "\n", 1) for heading in lines[0]], lines[1:]
    widths = _widths([tall, *cells])
    widest = widths.index(max(widths))
    room = widths[widest] - _overflow([tall, *cells], console.width)
    broken = [_break_after_slashes(line[widest], room) for line in cells]
    chopped = any(cell_len(word) >= room for cell in broken for word in cell.split())
    if chopped and 0 < room < widths[widest] and widest < len(columns) - 1:
        _show(console, *_draw(columns, lines, break_after=widest))
        return
    for line, cell in zip(cells, broken, strict=True):
        line[widest] = cell
    console.print(_wrapping_table(columns, tall, cells))


def _print_records(console: Console, lines: Sequence[Line]) -> None:
    """For a table with too many columns, each cell gets a line, after its heading."""
    headings, *rows = lines
    width = max(map(len, headings)) + _GUTTER
    for number, row in enumerate(rows):
        if number:
            console.line()
        pairs = zip(headings, row, strict=True)
        _show(console, *(Text(heading.ljust(width)) + _styled(cell) for heading, cell in pairs))


def _draw(
    columns: Sequence[Column], lines: Sequence[Line], break_after: int | None = None
) -> list[Text]:
    """Draw the heading, a rule and the rows, much faster than rich's ``Table`` does.

    With ``break_after``, each row goes on to a second line after that column.
    """
    widths, drawn = _widths(lines), []
    for line in lines:
        cells = list(map(_styled, line))
        for index, column in enumerate(columns):
            if index == break_after:
                cells[index].append("\n" + " " * (sum(widths[:index]) + _GUTTER * index))
            else:
                cells[index].align("left" if column.number is None else "right", widths[index])
        drawn.append(Text(" " * _GUTTER).join(cells))
    drawn[0].stylize("bold")
    return [drawn[0], Text("─" * cell_len(drawn[0].plain.rpartition("\n")[2])), *drawn[1:]]


def _wrapping_table(columns: Sequence[Column], headings: Line, cells: Sequence[Line]) -> RichTable:
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading, width in zip(columns, headings, _widths([headings, *cells]), strict=True):
        table.add_column(
            Text(heading),
            justify="left" if column.number is None else "right",
            no_wrap=column.number is not None or width <= len("unreadable"),
            overflow="fold",
        )
    for line in cells:
        table.add_row(*map(_styled, line))
    return table


def _styled(cell: str) -> Text:
    marked = (style for mark, style in _MARK_STYLES.items() if mark in cell)
    return Text(cell, style=_STYLES.get(cell) or next(marked, ""))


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


def _spreadsheet_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _print_markdown(rows: Sequence[Row], columns: Sequence[Column], title: str | None) -> None:
    if title:
        print(f"\n**{_markdown_text(printable(title))}**")
    print()
    lines = [[_markdown_text(cell) for cell in line] for line in _cells(rows, columns)]
    lines.insert(1, ["---" if column.number is None else "--:" for column in columns])
    for line in lines:
        print(f"| {' | '.join(map(str.strip, line))} |")


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)
