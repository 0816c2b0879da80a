"""Reading CSV and TSV: small files whole, large ones in two passes."""

from __future__ import annotations

import bisect
import io
import itertools
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.errors import SchemaError
from tfrio.formats.text.cells import kinds_of, without_missing
from tfrio.formats.text.column_types import ColumnTypes, Evidence, TextColumn
from tfrio.formats.text.header import find_layout, header_layout
from tfrio.formats.text.kinds import Kind, family, joined
from tfrio.formats.text.notices import Notices, gathered
from tfrio.formats.text.options import CsvOptions, option
from tfrio.formats.text.rows import Layout, RowBlock, split_rows
from tfrio.formats.text.streams import Block, Opener, count_lines, is_ascii_text, read_blocks

_DEFAULTS = CsvOptions()
_MOSTLY = 0.9
_NOTHING = ColumnTypes()
_NO_CELLS = pa.nulls(0, pa.string())
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


def read_csv(
    data: bytes,
    name: str,
    options: CsvOptions | None = None,
    *,
    columns: Sequence[str] | None = None,
    stated: Mapping[str, str] = {},
    known: ColumnTypes | None = None,
    defer: bool = False,
    notices: Notices | None = None,
) -> tuple[pa.Table, ColumnTypes]:
    """Read a whole file, with the types that follow from it and from `known`.

    Args:
        data: The file's bytes, compressed or not.
        name: What messages call the file.
        options: What cannot be told from the content.
        columns: The columns to read, in this order. By default, all.
        stated: A dtype name, or "number", for the columns whose type is not to be inferred.
        known: The evidence of other files, read with the same options and `stated`.
        defer: Give nulls for an ambiguous column, since a later file may settle it. The caller
            must call `check` on the evidence of all the files.
        notices: Takes the warnings, for a caller that reads many files.

    Returns:
        The table, and `known` merged with this file's evidence.
    """
    options, types = options or _DEFAULTS, known or _NOTHING
    with gathered(notices) as notices:
        blocks = _blocks(lambda: io.BytesIO(data), name, options, notices)
        parts = list(_parts(blocks, name, options, columns, stated, notices))
    for part in parts:
        types = part.observe(types)
    if not defer:
        types.check()
    batches = [part.batch(types) for part in parts]
    return pa.Table.from_batches(batches[1:], batches[0].schema), types


def split_header(
    data: bytes, name: str, options: CsvOptions, notices: Notices
) -> tuple[Layout, bytes] | None:
    """A small file's layout and the text of its rows, if its first line is plainly the header."""
    with suppress(SchemaError):  # `read_csv` will report it
        if options.encoding or not is_ascii_text(data):
            with closing(_blocks(lambda: io.BytesIO(data), name, options, notices)) as blocks:
                data = b"".join(block for _, block in itertools.islice(blocks, 2))
                if next(blocks, None):
                    return None
        end = data.find(b"\n") + 1
        if end and (layout := header_layout(data[:end], options)):
            body = data[end:].rstrip(b"\r\n")
            return layout, body and body + b"\n"
    return None


def read_concatenated(
    names: Sequence[str],
    bodies: Sequence[bytes],
    layout: Layout,
    options: CsvOptions,
    columns: Sequence[str] | None,
    stated: Mapping[str, str],
    known: ColumnTypes,
) -> tuple[pa.Table, ColumnTypes, list[int]] | None:
    """Read files that `split_header` gave one layout as one table, which is far cheaper.

    Returns:
        The table, the evidence and each file's number of rows. None if a file needs `read_csv`:
        it has an error, could deserve a warning, or has a line that is not exactly one row.
    """
    counts = list(map(count_lines, bodies))
    starts = [0, *itertools.accumulate(counts)]
    wanted = layout.names if columns is None else list(dict.fromkeys(columns))

    def place(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return f"{names[index]}, line {row - starts[index] + 2}"

    with suppress(SchemaError):
        blocks = list(split_rows([(2, b"".join(bodies))], layout, ""))
        if len(blocks) != 1 or blocks[0].count != starts[-1] or set(wanted) - set(layout.names):
            return None
        first_cells = blocks[0].columns[layout.names[0]]
        if any(_TOTAL.fullmatch(first_cells[end - 1].as_py()) for end in starts[1:]):
            return None
        part = _Part(blocks[0], wanted, stated, options, place)
        types = part.observe(known)
        table = pa.Table.from_batches([part.batch(types)])
        # A column that turns to text may have met a row of units, and an error must name that file.
        texts = [field.name for field in table.schema if pa.types.is_string(field.type)]
        if all(types.kinds((name,)) == known.kinds((name,)) for name in texts):
            return table, types, counts
    return None


def scan_csv(
    open: Opener,
    name: str,
    options: CsvOptions | None = None,
    *,
    columns: Sequence[str] | None = None,
    stated: Mapping[str, str] = {},
    known: ColumnTypes | None = None,
    notices: Notices | None = None,
) -> tuple[ColumnTypes, int]:
    """The first pass over a file: its evidence merged into `known`, and its number of rows."""
    types, count = known or _NOTHING, 0
    options = options or _DEFAULTS
    with gathered(notices) as notices:
        blocks = _blocks(open, name, options, notices)
        for part in _parts(blocks, name, options, columns, stated, notices):
            before, types = types, part.observe(types)
            count += part.count
            for cells in part.columns:
                earlier = before.kinds(cells.path)
                if not cells.stated and earlier != types.kinds(cells.path) == Kind.TEXT:
                    _notice_stray_text(cells, earlier, name, notices)
                if cells.stated in ("int64", "uint64", "bool", "date"):
                    cells.values(types)  # only the values show whether they fit these
    return types, count


def _notice_stray_text(cells: TextColumn, known: Kind, name: str, notices: Notices) -> None:
    """Point at the cell, such as #DIV/0!, that has just turned a column of numbers into text."""
    present = len(cells.text) - cells.text.null_count
    numbers = pc.match_substring_regex(cells.text, r"^ *[-+]?[0-9][0-9.,]* *$").true_count
    if Kind.NUMBER not in known and not _MOSTLY * present <= numbers < present:
        return
    row = cells.first(lambda some: joined(known, kinds_of(some, cells.options, None)) == Kind.TEXT)
    notices.add(
        f"stray text in {cells.path}",
        name,
        f"{cells.describe(row)} is not a number, so the whole column is read as text. If it means "
        f"no value, say so with {option('missing')}; stating the column's type ends this warning",
    )


def iter_csv(
    open: Opener,
    name: str,
    options: CsvOptions | None,
    types: ColumnTypes,
    *,
    columns: Sequence[str] | None = None,
    stated: Mapping[str, str] = {},
) -> Iterator[pa.RecordBatch]:
    """The second pass: the file's own columns, with the types of all the files scanned."""
    types.check()
    options = options or _DEFAULTS
    repeated = Notices()  # the first pass has given them
    blocks = _blocks(open, name, options, repeated)
    for part in _parts(blocks, name, options, columns, stated, repeated):
        if part.count:
            if any(cells.path not in types.columns for cells in part.columns):
                raise SchemaError(f"{name}: the header has changed since the file was first read")
            yield part.batch(types)


def _blocks(
    open: Opener, name: str, options: CsvOptions, notices: Notices
) -> Generator[Block, None, None]:
    delimiters = [delimiter.encode() for delimiter in options.delimiter or ",;\t"]
    return read_blocks(open, name, options.encoding, delimiters, notices)


class _Part:
    """The wanted columns of consecutive rows, still as text."""

    def __init__(
        self,
        rows: RowBlock | None,
        wanted: Sequence[str],
        stated: Mapping[str, str],
        options: CsvOptions,
        place: Callable[[int], str] = str,
    ) -> None:
        self.count = rows.count if rows else 0
        self.semicolons = rows is not None and rows.layout.dialect.delimiter == ";"
        self.columns = []
        for name in wanted:
            kind = family(stated.get(name))
            cells = without_missing(rows.columns[name], options, kind) if rows else _NO_CELLS
            self.columns.append(TextColumn(cells, (name,), kind, options, place))

    def observe(self, known: ColumnTypes) -> ColumnTypes:
        """The evidence with these rows' added."""
        seen = {}
        for cells in self.columns:
            kinds = cells.observe(known.kinds(cells.path), self.semicolons)
            seen[cells.path] = Evidence(kinds, cells.stated)
        types = known.merge(ColumnTypes(seen))
        for cells in self.columns:
            types = types.with_example(cells)
        return types

    def batch(self, types: ColumnTypes) -> pa.RecordBatch:
        arrays = [cells.values(types) for cells in self.columns]
        if not arrays:  # the number of rows still matters
            rows = pa.Array.from_buffers(pa.struct([]), self.count, [None], children=[])
            return pa.RecordBatch.from_struct_array(rows)
        return pa.RecordBatch.from_arrays(arrays, [cells.path[0] for cells in self.columns])


def _parts(
    blocks: Generator[Block, None, None],
    name: str,
    options: CsvOptions,
    columns: Sequence[str] | None,
    stated: Mapping[str, str],
    notices: Notices,
) -> Iterator[_Part]:
    """A part with no rows, which gives even an empty file its columns, and then the rest."""
    wanted = list(dict.fromkeys(columns or ()))
    with closing(blocks):
        start = find_layout(blocks, name, options, notices)
        if start is None:
            yield _Part(None, wanted, stated, options)
            return
        layout, line, data = start
        if columns is None:
            wanted = layout.names
        present = set(layout.names)
        if absent := [column for column in wanted if column not in present]:
            raise SchemaError(
                f"{name} has no column {', '.join(map(repr, absent))}; "
                f"its columns are {', '.join(map(repr, layout.names))}"
            )
        yield _Part(None, wanted, stated, options)
        rows = None
        for rows in split_rows(itertools.chain([(line, data)], blocks), layout, name, notices):
            yield _Part(rows, wanted, stated, options, rows.place)
    if (
        rows
        and len(layout.names) > 1
        and _TOTAL.fullmatch(rows.columns[layout.names[0]][-1].as_py())
    ):
        place = rows.place(rows.count - 1)
        notices.add("totals", name, f"{place} looks like a row of totals but is read as data")
