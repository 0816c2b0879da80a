"""Reading CSV and TSV: small files whole, large ones in two passes."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.cells import without_missing
from tfrio.formats.text.clean import read_clean
from tfrio.formats.text.column_types import Cells, Column, ColumnTypes
from tfrio.formats.text.header import find_layout
from tfrio.formats.text.kinds import family
from tfrio.formats.text.notices import Notices, gathered
from tfrio.formats.text.options import CsvOptions
from tfrio.formats.text.rows import Rows, split_rows
from tfrio.formats.text.streams import Opener, read_blocks

_DEFAULTS = CsvOptions()
_NOTHING = ColumnTypes()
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
    usual = options == _DEFAULTS
    if usual and (found := read_clean(data, columns, stated, types)):
        return found
    with gathered(notices) as notices:
        blocks = list(_blocks(lambda: io.BytesIO(data), name, options, notices))
        # Once decompressed and decoded, the file may be plain after all.
        unpacked = len(blocks) == 1 and blocks[0][1] != data
        if usual and unpacked and (found := read_clean(blocks[0][1], columns, stated, types)):
            return found
        parts = list(_parts((block for block in blocks), name, options, columns, stated, notices))
    for part in parts:
        types = part.observe(types)
    if not defer:
        types.check()
    batches = [part.batch(types) for part in parts]
    return pa.Table.from_batches(batches[1:], batches[0].schema), types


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
            types = part.observe(types)
            count += part.count
            for cells in part.columns:
                if cells.stated in ("int64", "uint64", "bool", "date"):
                    cells.values(types)  # only the values show whether they fit these
    return types, count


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
) -> Generator[tuple[int, bytes], None, None]:
    delimiters = [delimiter.encode() for delimiter in options.delimiter or ",;\t"]
    return read_blocks(open, name, options.encoding, delimiters, notices)


class _Part:
    """The wanted columns of some rows."""

    def __init__(self, columns: Iterable[Cells], count: int, semicolons: bool) -> None:
        self.columns = list(columns)
        self.count = count
        self.semicolons = semicolons

    def observe(self, known: ColumnTypes) -> ColumnTypes:
        seen = {}
        for cells in self.columns:
            kinds = cells.observe(known.kinds(cells.path), self.semicolons)
            seen[cells.path] = Column(kinds, cells.stated)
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
    blocks: Generator[tuple[int, bytes], None, None],
    name: str,
    options: CsvOptions,
    columns: Sequence[str] | None,
    stated: Mapping[str, str],
    notices: Notices,
) -> Iterator[_Part]:
    """A part with no rows, which gives even an empty file its columns, and then the rest."""

    def part(rows: Rows | None) -> _Part:
        found = []
        for column in wanted:
            kind = family(stated.get(column))
            if rows is None:
                found.append(Cells(pa.nulls(0, pa.string()), (column,), kind, options, str))
            else:
                text = without_missing(rows.columns[column], options, kind)
                found.append(Cells(text, (column,), kind, options, rows.place))
        if rows is None:
            return _Part(found, 0, False)
        return _Part(found, rows.count, layout.dialect.delimiter == ";")

    wanted = list(dict.fromkeys(columns or ()))
    with closing(blocks):
        start = find_layout(blocks, name, options, notices)
        if start is None:
            yield part(None)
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
        yield part(None)
        rows = None
        for rows in split_rows(itertools.chain([(line, data)], blocks), layout, name, notices):
            yield part(rows)
    if (
        rows
        and len(layout.names) > 1
        and _TOTAL.fullmatch(rows.columns[layout.names[0]][-1].as_py())
    ):
        place = rows.place(rows.count - 1)
        notices.add("totals", name, f"{place} looks like a row of totals but is read as data")
