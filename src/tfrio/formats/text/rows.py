"""Split CSV text into rows and cells.

Arrow does the work wherever a regular expression shows the quoting to be well formed. The rest is
split here, row by row, since Arrow folds the lines after an unclosed quote into one cell, reads
`"x"y` as `xy` and cannot name a line, and Python's `csv` does not say which cells were quoted.
"""

from __future__ import annotations

import enum
import itertools
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tfrio.errors import SchemaError
from tfrio.formats.text.cells import SPACES, strings
from tfrio.formats.text.footers import SUBTOTAL, footer_start, may_have_subtotal, total_label
from tfrio.formats.text.options import CsvOptions, allow_dropping, option
from tfrio.formats.text.streams import Block, count_lines

# A quote left open would otherwise hold the rest of the file in memory.
LONGEST_ROW = 64 << 20

_LINE = re.compile(rb"([^\r\n]*+)(?:\r\n?|\n)")
_EMPTY_LINE = re.compile(rb"\n[\r\n]|\r\r")
_WIDE_SPACES = rb"\xc2\xa0|\xe3\x80\x80"


class Row(NamedTuple):
    """Hold a row's first line number, its cells, and its start and end in the text."""

    line: int
    cells: list[str]
    start: int
    end: int


class Dialect(NamedTuple):
    """Hold the characters that give CSV text its structure."""

    delimiter: str
    quote: str


class Layout(NamedTuple):
    """Describe a file's rows.

    Attributes:
        width: The number of cells in a row, including unnamed ones at the end.
        header: The header as it is written, if a repeat of it is not to be taken for data.
    """

    dialect: Dialect
    names: list[str]
    width: int
    options: CsvOptions = CsvOptions()
    header: bytes = b""


@cache
def _patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Compile a pattern for one cell, and one for rows that Arrow splits correctly."""
    d, q = (re.escape(character).encode() for character in dialect)
    pad = b"[%s]*+" % b" \t".replace(dialect.delimiter.encode(), b"")
    inside = b"[^%s]*+(?:%s%s[^%s]*+)*+" % (q, q, q, q)
    bare = rb"(?!%s%s)[^%s\r\n]*+" % (pad, q, d)
    cell = rb"(?:%s%s(%s)(%s)?%s|(%s))(%s|\r\n?|\n)?" % (pad, q, inside, q, pad, bare, d)
    # Arrow does not say which cells were quoted, and only those keep their spaces.
    unpadded = rb"%s(?![ \t]|%s)%s(?<![ \t])(?<!\xc2\xa0)(?<!\xe3\x80\x80)%s"
    plain = b"(?:%s|%s)" % (unpadded % (q, _WIDE_SPACES, inside, q), bare)
    return re.compile(cell), re.compile(rb"(?:%s(?:%s%s)*+(?:\r\n?|\n))*+" % (plain, d, plain))


def parse_rows(data: bytes, line: int, dialect: Dialect, name: str) -> Iterator[Row]:
    """Split text that ends with a line end. Stops before a row whose quote is still open."""
    quote = dialect.quote.encode()
    position = 0
    while found := _LINE.match(data, position):
        start, position = position, found.end()
        if not quote or quote not in found[1]:
            cells = [cell.strip(SPACES) for cell in found[1].decode().split(dialect.delimiter)]
            yield Row(line, cells, start, position)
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
        yield Row(line, cells, start, position)
        line += count_lines(data[start:position])


def unclosed_quote(name: str, line: int) -> SchemaError:
    """Make the error for a row whose quote is never closed."""
    return SchemaError(
        f"{name}, line {line}: a quote is opened and never closed. Close it, or give an empty "
        f"{option('quote')} if quotes are ordinary text"
    )


class _Role(enum.Enum):
    DATA = enum.auto()
    EMPTY = enum.auto()  # a row of empty cells that is left out
    OTHER = enum.auto()  # a blank line, a subtotal or a repeat of the header


class RowBlock:
    """Hold consecutive rows as a string array for each named column.

    Attributes:
        size: How many bytes of `data` the rows take. The rest has a quote that is still open.
    """

    def __init__(
        self, data: bytes, line: int, layout: Layout, name: str, well_formed: bool
    ) -> None:
        self._data, self._line, self.layout, self._name = data, line, layout, name
        self.size, self._has_empty, options = len(data), False, layout.options
        self._has_repeat = bool(layout.header) and layout.header in data
        self._has_subtotal = not options.keep_totals and may_have_subtotal(data)
        is_plain = well_formed and not (self._has_repeat or self._has_subtotal)
        columns = (is_plain and self._split_by_arrow()) or self._split_by_row()
        self.columns = dict(zip(layout.names, columns))
        self.count = len(columns[0])

    def place(self, index: int) -> str:
        """Name the file and line of a row, for a message."""
        lines = (row.line for row, role in self._rows() if role is _Role.DATA)
        return f"{self._name}, line {next(itertools.islice(lines, index, None))}"

    def first_left_out(self) -> tuple[int | None, bool]:
        """Return the line of the first empty row that is left out, and whether data follows."""
        rows = self._rows() if self._has_empty else iter(())
        line = next((row.line for row, role in rows if role is _Role.EMPTY), None)
        return line, any(role is _Role.DATA for _, role in rows)

    def remove_footer(self, before: RowBlock | None) -> None:
        """Leave out or refuse totals and notes at the end of a file, whose last block this is."""
        options, columns = self.layout.options, list(self.columns.values())
        if options.keep_totals or len(columns) == 1:
            return
        start = footer_start(columns, list(before.columns.values()) if before else None, options)
        if start is not None:
            problem = f"{self.place(start)} looks like a row of totals or a footnote"
            allow_dropping(options, "totals", problem)
            self.columns = {name: column[:start] for name, column in self.columns.items()}
            self.count = start

    def _rows(self) -> Iterator[tuple[Row, _Role]]:
        for row in parse_rows(self._data, self._line, self.layout.dialect, self._name):
            yield row, self._role(row)

    def _role(self, row: Row) -> _Role:
        """Classify a row. Raises for one that may not be data, unless told what to do."""
        options, text = self.layout.options, self._data[row.start : row.end]
        if not any(row.cells):
            if row.cells == [""] and self.layout.width > 1:
                return _Role.OTHER
            # Quotes alone are how a missing value is written in a file of one column.
            is_null = row.cells == [""] and text.decode().strip()
            return _Role.DATA if options.keep_empty_rows or is_null else _Role.EMPTY
        if self._has_subtotal and total_label(row.cells, SUBTOTAL):
            rows, problem = "totals", "looks like a row of totals"
        elif self._has_repeat and text.removeprefix(BOM_UTF8).rstrip(b"\r\n") == self.layout.header:
            rows, problem = "extra_headers", "repeats the header"
        else:
            return _Role.DATA
        allow_dropping(options, rows, f"{self._name}, line {row.line} {problem}")
        return _Role.OTHER

    def _split_by_row(self) -> list[pa.Array]:
        self.size, rows = 0, []
        for row, role in self._rows():
            self.size = row.end
            self._has_empty |= role is _Role.EMPTY
            if role is _Role.DATA:
                rows.append(self._checked(row))
        return [strings([row[i] for row in rows]) for i in range(len(self.layout.names))]

    def _checked(self, row: Row) -> list[str]:
        names, width = self.layout.names, self.layout.width
        if not any(row.cells):
            return [""] * width
        place = f"{self._name}, line {row.line}"
        if len(row.cells) != width:
            raise SchemaError(
                f"{place}: expected {width} cell{'s' * (width > 1)} but found {len(row.cells)}. "
                f"Mend the row or, if the header is not {names[:6]}, give "
                f"{option('skip_rows')} or {option('delimiter')}"
            )
        if extra := next(filter(None, row.cells[len(names) :]), None):
            raise SchemaError(
                f"{place}: {extra[:80]!r} is in a column that has no header. Name the column or, "
                f"if the header is not {names[:6]}, give {option('skip_rows')}"
            )
        return row.cells

    def _split_by_arrow(self) -> list[pa.Array] | None:
        """Split with Arrow, or return None if the slow path is needed, as to report an error."""
        (delimiter, quote), names, width, options, _ = self.layout
        if width == 1 and _EMPTY_LINE.search(b"\n" + self._data):  # which Arrow passes over
            if options.keep_empty_rows:
                return None
            self._has_empty = True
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
        if filled.false_count and not options.keep_empty_rows:
            self._has_empty = True
            return None if width == 1 else [c.filter(filled) for c in columns[: len(names)]]
        return columns[: len(names)]


def _filled(cells: pa.Array) -> pa.Array:
    return pc.binary_length(cells).cast(pa.bool_())


def split_rows(
    blocks: Iterable[Block],
    layout: Layout,
    name: str,
    on_empty_row: Callable[[str], None] | None = None,
) -> Iterator[RowBlock]:
    """Split a file's blocks into rows.

    Args:
        on_empty_row: Is told of the first row of empty cells that is left out above data, unless
            the user has said what to do with such rows.
    """
    if layout.options.keep_empty_rows is not None:
        on_empty_row = None
    empty_line = None
    before: RowBlock | None = None
    last: RowBlock | None = None
    for rows in _split(blocks, layout, name):
        if rows.count:
            before, last = last, rows
            if before is not None:
                yield before
        if on_empty_row is not None:
            data_follows = bool(rows.count)
            if empty_line is None:
                empty_line, data_follows = rows.first_left_out()
            if data_follows:
                on_empty_row(f"{name}, line {empty_line}")
                on_empty_row = None  # one is enough, and looking costs time
    if last is not None:
        last.remove_footer(before)
        if last.count:
            yield last


def _split(blocks: Iterable[Block], layout: Layout, name: str) -> Iterator[RowBlock]:
    """Yield each block's whole rows. A quoted cell may continue in the next block."""
    quote = layout.dialect.quote.encode()
    data, line = b"", 0
    for first, block in blocks:
        data, line = data + block, line if data else first
        end = len(data)
        if quote and quote in data and (run := _patterns(layout.dialect)[1].match(data)):
            end = run.end()
        for well_formed in (True, False):
            if part := data[:end] if well_formed else data:
                rows = RowBlock(part, line, layout, name, well_formed)
                if data := data[rows.size :]:
                    line += count_lines(part[: rows.size])
                yield rows
        if len(data) > LONGEST_ROW:
            break
    if data:
        raise unclosed_quote(name, line)
