"""Find the delimiter and the header of a CSV file from its first hundred rows.

    1  Sales report, spring
    2
    3  item;price;day
    4  tea;2,5;2024-04-13
    5  rye;3;2024-04-14

1. The sample is split with each delimiter that occurs in it, here `;` and `,`.
2. For each, the table's width is the commonest in the lower half of the sample: 3 cells with `;`.
   The header is the first row that fills those columns with names, line 3, provided that the rows
   above it are clearly not part of the table. Here line 1 is narrower, a blank line follows it,
   and numbers and dates stand under the names.
3. The delimiter under which most rows are as wide as the header wins: `;` with three rows.
4. A row above the header that could itself be the header is then weighed. `Prices,` above
   `item,price` has the same form as `name,` above `ann,red`, and to take the second for a title
   would lose a row. So it is an error unless something shows that row to be a title.
5. Rows of words between the header and the first values, such as units, are an error too,
   and so is a first row of totals.

A *name* is a cell of text. A *value* is a number, a date or a boolean.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tfrio.errors import SchemaError
from tfrio.formats.text.cells import CODE, is_name, is_value, scalar_kind
from tfrio.formats.text.footers import is_lone_total
from tfrio.formats.text.kinds import Kind
from tfrio.formats.text.options import CsvOptions, allow_dropping, option
from tfrio.formats.text.rows import LONGEST_ROW, Dialect, Layout, Row, parse_rows, unclosed_quote
from tfrio.formats.text.streams import Block, count_lines

# A tie goes to the first: commas are the likeliest to be inside cells.
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS = 100
_MOST_UNIT_ROWS = 3
_SEP_LINE = re.compile(rb'"?sep=([^\r\n"])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_LINE_END = re.compile(rb"\r\n?|\n")


class _Guess(NamedTuple):
    """Hold the sample as one delimiter splits it, and the index of the header among its rows."""

    dialect: Dialect
    rows: list[Row]
    header: int

    @property
    def score(self) -> int:
        """How many rows have as many cells as the header, if that is more than one."""
        rows = self.rows[self.header :]
        if not rows or len(rows[0].cells) == 1:
            return 0
        return sum(_used(row) <= len(rows[0].cells) <= len(row.cells) for row in rows)


def find_layout(
    blocks: Iterator[Block], name: str, options: CsvOptions
) -> tuple[Layout, int, bytes] | None:
    """Take blocks until the header is found. Gives None for a file with no rows.

    Returns:
        The layout, the number of the line after the header, and the text taken from there on.
    """
    data = b""
    skip = options.skip_rows or 0
    for _, block in blocks:
        data += block
        if count_lines(data) > skip + 10 * _SAMPLE_ROWS or len(data) > LONGEST_ROW // 8:
            break
    delimiter = options.delimiter
    if sep := _SEP_LINE.match(data):
        delimiter, skip = delimiter or sep[1].decode(), max(skip, 1)
    if skip:
        ends = itertools.islice(_LINE_END.finditer(data), skip - 1, None)
        data = data[next((end.end() for end in ends), len(data)) :]
    line = skip + 1

    given = options.skip_rows is not None or options.names is not None
    present = delimiter or [d for d in _DELIMITERS if d.encode() in data] or ","
    guesses = [_guess(data, line, Dialect(d, options.quote), given) for d in present]
    guess = max(guesses, key=lambda guess: guess.score)
    if delimiter is None and (not guess.score or len(options.names or "..") == 1):
        guess = _guess(data, line, _one_column(guesses, options.quote), given)
    if not guess.rows:
        end = max((row.end for row in parse_rows(data, line, guess.dialect, name)), default=0)
        if end < len(data):
            raise unclosed_quote(name, line + count_lines(data[:end]))
        return None

    header, *body = guess.rows[guess.header :]
    if options.names is not None:
        names, body, start = list(options.names), guess.rows, 0
    else:
        if not given:
            _check_header(guess, data, name)
        names, start = _names(header, body if given else [], name), header.end
        if units := [] if options.keep_extra_headers else _unit_rows(header, body):
            problem = f"{name}, line {units[0].line} looks like units or a second header"
            allow_dropping(options, "extra_headers", problem)
            start = units[-1].end
    first = next((row for row in body if row.start >= start), None)
    if first and not options.keep_totals and is_lone_total(first.cells, data[start:]):
        allow_dropping(options, "totals", f"{name}, line {first.line} looks like a row of totals")
        start = first.end
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else 0
    if width < len(names) or any(_used(r) > len(names) for r in body if len(r.cells) == width):
        width = len(names if options.names else header.cells)
    is_distinct = options.names is None and _filled(header) > 1 and not options.keep_extra_headers
    written = data[header.start : header.end].rstrip(b"\r\n") if is_distinct else b""
    layout = Layout(guess.dialect, names, width, options, written)
    return layout, line + count_lines(data[:start]), data[start:]


@lru_cache(maxsize=128)
def header_layout(line: bytes, options: CsvOptions) -> Layout | None:
    """Return the layout of any file that starts with this line and has rows of the same width.

    Gives None unless the line is a header beyond doubt: several cells, all of them names.
    """
    if options.skip_rows or options.names is not None:
        return None
    with suppress(SchemaError):
        if (found := find_layout(iter([(1, line)]), "", options)) and not found[2]:
            row = next(parse_rows(line, 1, found[0].dialect, ""))
            named = row.cells[0 if row.cells[0] else 1 :]  # an index may go unnamed
            if len(row.cells) > 1 and all(map(is_name, named)) and not _is_comment(row):
                return found[0] if row.end == len(line) else None
    return None


def _used(row: Row) -> int:
    """Count the cells up to the last that is not empty."""
    used = len(row.cells)
    while used and not row.cells[used - 1]:
        used -= 1
    return used


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count("")


def _after_gap(guess: _Guess, index: int) -> bool:
    """Return whether a blank or empty row lies right above this one."""
    return guess.rows[index].start > guess.rows[index - 1].end


def _guess(data: bytes, line: int, dialect: Dialect, given: bool) -> _Guess:
    rows: list[Row] = []
    with suppress(SchemaError):  # the wrong delimiter, or an error that reading will meet again
        for row in parse_rows(data, line, dialect, ""):
            if any(row.cells) or data[row.start : row.end].strip() == b'""':
                rows.append(row)
            if len(rows) == _SAMPLE_ROWS:
                break
    guess = _Guess(dialect, rows, 0)
    return guess if given else guess._replace(header=_header_index(guess))


def _header_index(guess: _Guess) -> int:
    """Find the first row that names every column, or 0 if the rows above it could be data."""
    rows = guess.rows
    widths = Counter(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    width = next((width for width, _ in widths.most_common() if width > 1), None)
    if width is None:
        return _lone_column_header(guess)
    table = [row.cells for row in rows[len(rows) // 2 :] if len(row.cells) == width]
    # The first column may go unnamed, as an index does.
    needed = [i for i in range(1, width) if any(cells[i] for cells in table)]
    if not needed:
        return 0
    for index, row in enumerate(rows):
        if _used(row) <= needed[-1] or not all(row.cells[i] for i in needed) or _is_comment(row):
            continue
        if index == 0 and not any(map(is_value, row.cells)):
            return 0
        above, below = rows[:index], rows[index + 1 :]
        named = all(map(is_name, filter(None, row.cells)))
        if not above or not (named or _are_labels(row, below)):
            continue
        gap = _after_gap(guess, index)
        if all(map(_is_comment, above)):
            # The last of them may be the header itself, as in "#id,name".
            heads = any(is_value(b) for other in below[:1] for b in other.cells)
            return index if gap or heads or _used(above[-1]) != _used(row) else index - 1
        typed = any(any(map(is_value, other.cells)) for other in below[:5])
        if any(_filled(other) > len(needed) and not _is_comment(other) for other in above):
            return index if gap and typed and named and len(above) < 10 else 0
        padded = len(needed) > 1 and all(_filled(r) == 1 and len(r.cells) > 1 for r in above)
        # Commas under a lone name may be one column of prose, but tabs hardly are.
        set_off = gap or guess.dialect.delimiter == "\t"
        return index if typed or padded or (set_off and (below or (gap and index == 1))) else 0
    return 0


def _lone_column_header(guess: _Guess) -> int:
    """Find a lone column's header: the name above its first value, after a gap or comments."""
    rows = guess.rows
    index = next((i for i, row in enumerate(rows) if is_value(row.cells[0])), 0) - 1
    while index > 0 and not is_name(rows[index].cells[0]):
        index -= 1
    if not 0 < index < 10 or len(rows[index].cells) > 1 or _is_comment(rows[index]):
        return 0
    if any(is_name(row.cells[0]) for row in rows[index + 1 :]):
        return 0
    gap = _after_gap(guess, index) or not any(rows[index - 1].cells)
    return index if gap or all(map(_is_comment, rows[:index])) else 0


def _are_labels(row: Row, below: list[Row]) -> bool:
    """Return whether a row's values, if any, are column labels: years, dates, or 0, 1, 2."""
    first, *rest = row.cells
    if not first and rest == list(map(str, range(len(rest)))):
        return True
    year = re.compile(r"(19|20)\d\d").fullmatch
    for index, cell in enumerate(row.cells):
        under = [other.cells[index] for other in below[:5] if index < len(other.cells)]
        if scalar_kind(cell) == Kind.NUMBER:
            if is_value(first) or not year(cell) or any(map(year, under)):
                return False
            if sum(1 for other in rest if year(other)) < 2:
                return False
        elif is_value(cell) and (not under or scalar_kind(cell) in map(scalar_kind, under)):
            return False
    return True


def _one_column(guesses: list[_Guess], quote: str) -> Dialect:
    """Choose a dialect for a header of one cell, such that a row of several cells is an error."""
    delimiter = ","
    for guess in guesses:
        mark = guess.dialect.delimiter
        split = [mark.join(row.cells) for row in guess.rows if len(row.cells) > 1]
        if mark == "," and split and all(map(is_value, split)):
            delimiter = "\t"  # decimal commas
        elif 2 * len(split) >= len(guess.rows) > 0:
            return guess.dialect
    return Dialect(delimiter, quote)


def _check_header(guess: _Guess, data: bytes, name: str) -> None:
    """Raise if the header looks like data or a comment, or if a row above could be the header."""
    above, (header, *body) = guess.rows[: guess.header], guess.rows[guess.header :]
    cure = f"give the number of lines above the header, even 0, with {option('skip_rows')}"
    if not _are_labels(header, body):
        raise SchemaError(
            f"{name}, line {header.line}: expected a header, but "
            f"{next(filter(is_value, header.cells))!r} looks like data. Name the columns with "
            f"{option('names')}, or {cure}"
        )
    if body and len(header.cells) > 1 and _is_comment(header) and _is_prose(header, body[0], data):
        raise SchemaError(f"{name}, line {header.line} could be a comment or the header; {cure}")
    if not above:
        return
    # Ignore blank lines in double-spaced files.
    is_spaced = len(body) > 1 and all(_after_gap(guess, guess.header + i) for i in (1, 2))
    if not any(above[-1].cells) or (_after_gap(guess, guess.header) and not is_spaced):
        return
    values = _values_under_names(header, body)
    for rival in above:
        is_rival = _could_be_header(rival, header, len(above) == 1, any(values))
        if is_rival and not _is_title(rival, header, data, values):
            raise SchemaError(
                f"{name}: the header could be line {rival.line} or line {header.line}. Give the "
                f"number of lines above it, {rival.line - 1} or {header.line - 1}, with "
                f"{option('skip_rows')}"
            )


def _unit_rows(header: Row, body: list[Row]) -> list[Row]:
    """Return the first rows, if they have only words where all the later rows have values."""
    rows = list(itertools.takewhile(lambda row: not any(map(is_value, row.cells)), body))
    if not 0 < len(rows) <= _MOST_UNIT_ROWS:
        return []
    counts = _values_under_names(rows[0], body[len(rows) :])
    words = [cell for cell, count in zip(rows[0].cells, counts) if count]
    units = [cell for cell in rows[0].cells if cell not in ("", "-")]  # a dash means no unit
    if not units:
        return rows if any(rows[0].cells) and len(header.cells) > 1 and body[len(rows) :] else []
    if len(words) == 1 and sum(counts) > len(rows):
        # A lone 7B above 12 and 15 is a code, unless the rest of its row is empty.
        is_sparse = len(units) == 1 < _filled(header)
        return rows if is_sparse or not re.fullmatch(CODE, words[0]) else []
    return rows if len(words) > 1 else []


def _values_under_names(header: Row, body: list[Row]) -> list[int]:
    """Count the values under each name, or 0 for a column that has text too."""
    counts = []
    for index, cell in enumerate(header.cells):
        under = [row.cells[index] for row in body if index < len(row.cells)]
        is_typed = is_name(cell) and not any(map(is_name, under))
        counts.append(sum(map(is_value, under)) if is_typed else 0)
    return counts


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _could_be_header(row: Row, header: Row, is_adjacent: bool, is_typed: bool) -> bool:
    """Return whether a row above `header` has the form of a header for the same columns."""
    width = len(header.cells)
    if width == 1 and _is_comment(row):
        return len(row.cells) == 1 and len(_words(row.cells[0])) == 1
    if len(row.cells) == width:
        return any(row.cells)
    # R leaves out the name of the index, and editors strip a tab from the end of a line.
    is_short = len(row.cells) == width - 1 and all(row.cells) and not _is_comment(row)
    return is_short and is_adjacent and (width > 2 or (not is_typed and _is_plain_name(row)))


def _is_title(row: Row, header: Row, text: bytes, values: Sequence[int]) -> bool:
    """Return whether a row that has the form of the header is clearly a title above it.

    Args:
        values: For each column, the number of values under its name; 0 if there is text too.
    """
    if _is_prose(row, header, text) or any(map(is_value, row.cells)):
        return True
    is_weak = _is_comment(row) or _is_plain_name(row)
    several_typed = sum(map(bool, values)) > 1 and bool(values[0])
    return (sum(values) > 2) + several_typed > is_weak


def _is_prose(row: Row, other: Row, text: bytes) -> bool:
    """Return whether a row is worded as a title or a remark, unlike `other`."""
    words = _words(row.cells[0])
    if len(words) > 2 or ":" in row.cells[0]:
        return True
    if not _is_comment(row):
        return row.cells[0][:1].isupper() and (len(words) > 1 or other.cells[0][:1].islower())
    if len(row.cells) == 1 or not any(row.cells[1:]):
        return row.cells[0].startswith("# ")
    return b", " in text[row.start : row.end] and b", " not in text[other.start : other.end]


def _words(cell: str) -> list[str]:
    return cell.lstrip("#").split()


def _is_plain_name(row: Row) -> bool:
    return next(filter(None, row.cells))[0].islower()


def _names(header: Row, body: list[Row], name: str) -> list[str]:
    """Return the columns' names. Unnamed ones at the end count only if `body` fills them."""
    count = max(_used(row) for row in [header, *body] if len(row.cells) == len(header.cells))
    names = [cell.strip() or f"column_{i}" for i, cell in enumerate(header.cells[: count or 1], 1)]
    for repeated, times in Counter(names).items():
        if times > 1:
            raise SchemaError(
                f"{name}, line {header.line}: the header has {repeated!r} {times} times. Rename "
                f"one, or give {option('skip_rows')} and {option('names')}"
            )
    return names
