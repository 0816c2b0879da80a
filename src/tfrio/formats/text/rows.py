"""Splitting CSV text into cells: by Arrow where the text is regular, else row by row."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tfrio.errors import SchemaError
from tfrio.formats.text.arrays import strings
from tfrio.formats.text.cells import SPACES
from tfrio.formats.text.notices import Notices
from tfrio.formats.text.options import option
from tfrio.formats.text.streams import count_lines

# A quote left open would otherwise hold the rest of the file in memory.
LONGEST_ROW = 64 << 20
EMPTY_ROWS = "empty rows"

_LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n)")
_EMPTY_LINE = re.compile(rb"\n[\r\n]|\r\r")
_WIDE_SPACES = rb"\xc2\xa0|\xe3\x80\x80"


class Record(NamedTuple):
    """One row: its first line, its cells, and where it starts and ends in the text."""

    line: int
    cells: list[str]
    start: int
    end: int


class Dialect(NamedTuple):
    """The characters that give CSV text its structure."""

    delimiter: str
    quote: str


class Layout(NamedTuple):
    """The shape of a file's rows. `width` exceeds the names if rows end in delimiters."""

    dialect: Dialect
    names: list[str]
    width: int
    keep_empty_rows: bool = False


@cache
def _patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """One for any cell, and one for a run of rows that Arrow splits in the same way."""
    d, q = (re.escape(character).encode() for character in dialect)
    pad = b"[%s]*+" % b" \t".replace(dialect.delimiter.encode(), b"")
    inside = b"[^%s]*+(?:%s%s[^%s]*+)*+" % (q, q, q, q)
    bare = rb"(?!%s%s)[^%s\r\n]*+" % (pad, q, d)
    cell = rb"(?:%s%s(%s)(%s)?%s|(%s))(%s|\r\n?|\n)?" % (pad, q, inside, q, pad, bare, d)
    # Arrow does not say which cells were quoted, and only those keep their spaces.
    unpadded = rb"%s(?![ \t]|%s)%s(?<![ \t])(?<!\xc2\xa0)(?<!\xe3\x80\x80)%s"
    plain = b"(?:%s|%s)" % (unpadded % (q, _WIDE_SPACES, inside, q), bare)
    return re.compile(cell), re.compile(rb"(?:%s(?:%s%s)*+(?:\r\n?|\n))*+" % (plain, d, plain))


def records(data: bytes, line: int, dialect: Dialect, name: str) -> Iterator[Record]:
    """The rows of text that ends with a line end, up to one whose quote is still open."""
    quote = dialect.quote.encode()
    position = 0
    while found := _LINE.match(data, position):
        start, position = position, found.end()
        if not quote or quote not in found[1]:
            cells = [cell.strip(SPACES) for cell in found[1].decode().split(dialect.delimiter)]
            yield Record(line, cells, start, position)
            line += 1
            continue
        cells = []
        for cell in _patterns(dialect)[0].finditer(data, start):
            quoted, closed, bare, after = cell.groups()
            if quoted is not None and not closed:
                return
            if not after:
                raise SchemaError(
                    f"{name}, line {line + count_lines(data[start : cell.start()])}: a cell opens "
                    f"with a quote and goes on after the next one. Close or double the quote, or "
                    f"give an empty {option('quote')} if quotes are ordinary text"
                )
            if quoted is None:
                cells.append(bare.decode().strip(SPACES))
            else:
                cells.append(quoted.replace(quote * 2, quote).decode())
            if after[0] in b"\r\n":
                position = cell.end()
                break
        yield Record(line, cells, start, position)
        line += count_lines(data[start:position])


def unclosed(name: str, line: int) -> SchemaError:
    """The error for a row whose quote is never closed."""
    return SchemaError(
        f"{name}, line {line}: a quote is opened and never closed. Close it, or give an empty "
        f"{option('quote')} if quotes are ordinary text"
    )


class Rows:
    """Whole rows as a string array for each named column, without those that are left out."""

    def __init__(self, data: bytes, line: int, layout: Layout, name: str, regular: bool) -> None:
        self._data, self._line, self._layout, self._name = data, line, layout, name
        self.size = len(data)
        self._may_have_empty = False
        columns = self._split_by_arrow() if regular else None
        if columns is None:
            self.size = 0
            rows = []
            for record in records(data, line, layout.dialect, name):
                self.size = record.end
                if self._counts(record):
                    rows.append(self._checked(record))
                elif self._is_row(record):
                    self._may_have_empty = True
            columns = [strings([row[i] for row in rows]) for i in range(len(layout.names))]
        self.columns = dict(zip(layout.names, columns))
        self.count = len(columns[0])

    def place(self, row: int) -> str:
        """The file and line of a row."""
        return f"{self._name}, line {self._lines(row)}"

    def first_left_out(self) -> tuple[int, bool] | None:
        """The line of the first row of empty cells that is left out, and whether data follows."""
        if not self._may_have_empty:
            return None
        found = records(self._data, self._line, self._layout.dialect, self._name)
        line = next((r.line for r in found if self._is_row(r) and not self._counts(r)), None)
        return None if line is None else (line, any(map(self._counts, found)))

    @cached_property
    def _lines(self) -> Callable[[int], int]:
        found = records(self._data, self._line, self._layout.dialect, self._name)
        kept = filter(self._counts, found)
        lines: list[int] = []

        def line(row: int) -> int:
            while len(lines) <= row:
                lines.append(next(kept).line)
            return lines[row]

        return line

    def _is_row(self, record: Record) -> bool:
        """False for a blank line, unless the file has one column."""
        return self._layout.width == 1 or record.cells != [""]

    def _counts(self, record: Record) -> bool:
        if self._layout.keep_empty_rows:
            return self._is_row(record)
        if self._layout.width == 1 and record.cells == [""]:
            # Quotes alone are how a missing value is written in a file of one column.
            return bool(self._data[record.start : record.end].decode().strip())
        return any(record.cells)

    def _checked(self, record: Record) -> list[str]:
        names, width = self._layout.names, self._layout.width
        if not any(record.cells):
            return [""] * width
        place = f"{self._name}, line {record.line}"
        if len(record.cells) != width:
            raise SchemaError(
                f"{place}: expected {width} cell{'s' * (width > 1)} but found {len(record.cells)}. "
                f"Mend the row or, if the header is not {names[:6]}, give "
                f"{option('skip_rows')} or {option('delimiter')}"
            )
        if extra := next(filter(None, record.cells[len(names) :]), None):
            raise SchemaError(
                f"{place}: {extra[:80]!r} is in a column that has no header. Name the column or, "
                f"if the header is not {names[:6]}, give {option('skip_rows')}"
            )
        return record.cells

    def _split_by_arrow(self) -> list[pa.Array] | None:
        """The columns, or None if a row needs a closer look."""
        (delimiter, quote), names, width, keep_empty_rows = self._layout
        # Arrow passes over empty lines.
        if width == 1 and _EMPTY_LINE.search(b"\n" + self._data):
            if keep_empty_rows:
                return None
            self._may_have_empty = True
        keys = list(map(str, range(width)))
        try:
            table = csv.read_csv(
                # Arrow drops a byte-order mark from the start of whatever it is given.
                pa.BufferReader(b"\n" + self._data),
                csv.ReadOptions(use_threads=False, block_size=self.size + 2, column_names=keys),
                csv.ParseOptions(
                    delimiter=delimiter, quote_char=quote or False, newlines_in_values=True
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        if not self._data.isascii() or b" " in self._data or b"\t" in self._data:
            columns = [pc.utf8_trim(column, SPACES) for column in columns]
        if any(_filled(column).true_count for column in columns[len(names) :]):
            return None
        filled = _filled(columns[0])
        for column in columns[1:]:
            if filled.false_count:
                filled = pc.or_(filled, _filled(column))
        if filled.false_count and not keep_empty_rows:
            self._may_have_empty = True
            return None if width == 1 else [c.filter(filled) for c in columns[: len(names)]]
        return columns[: len(names)]


def _filled(cells: pa.Array) -> pa.Array:
    return pc.binary_length(cells).cast(pa.bool_())


def split_rows(
    blocks: Iterable[tuple[int, bytes]], layout: Layout, name: str, notices: Notices | None = None
) -> Iterator[Rows]:
    """The rows of blocks of lines, with a notice if leaving out an empty one moves others up."""
    empty_line = None
    for rows in _split(blocks, layout, name):
        if notices is not None:
            data_follows = bool(rows.count)
            if empty_line is None:
                empty_line, data_follows = rows.first_left_out() or (None, False)
            if data_follows:
                what = "rows of empty cells"
                if layout.width == 1:
                    what = "the file has one column, and its empty lines"
                notices.add(
                    EMPTY_ROWS,
                    name,
                    f"{name}, line {empty_line}: {what} are left out, so later rows move up; if "
                    f"they stand for missing values, give {option('keep_empty_rows')}",
                )
                notices = None  # one is enough, and looking costs time
        if rows.count:
            yield rows


def _split(blocks: Iterable[tuple[int, bytes]], layout: Layout, name: str) -> Iterator[Rows]:
    """Each block's whole rows. A quoted cell may go on in the next block."""
    quote = layout.dialect.quote.encode()
    data, line = b"", 0
    for first, block in blocks:
        data, line = data + block, line if data else first
        end = len(data)
        if quote and quote in data and (run := _patterns(layout.dialect)[1].match(data)):
            end = run.end()
        for regular in (True, False):
            if part := data[:end] if regular else data:
                rows = Rows(part, line, layout, name, regular)
                if data := data[rows.size :]:
                    line += count_lines(part[: rows.size])
                yield rows
        if len(data) > LONGEST_ROW:
            break
    if data:
        raise unclosed(name, line)
