"""Read CSV and TSV files as blocks of rows, whose cells are typed in a second step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.cells import without_missing
from tfrio.formats.text.column_types import ColumnTypes, Evidence, TextColumn
from tfrio.formats.text.header import find_layout
from tfrio.formats.text.kinds import family
from tfrio.formats.text.options import Settings, doubtful_row
from tfrio.formats.text.rows import RowBlock, split_rows
from tfrio.formats.text.streams import read_blocks

_NO_CELLS = pa.nulls(0, pa.string())


class CsvBlock:
    """Hold the wanted columns of consecutive rows, still as text."""

    def __init__(
        self, rows: RowBlock | None, settings: Settings, place: Callable[[int], str] = str
    ) -> None:
        names = list(dict.fromkeys(settings.columns or ()))
        self.count = rows.count if rows else 0
        self._semicolons = rows is not None and rows.layout.dialect.delimiter == ";"
        self._written = [rows.columns[name] if rows else _NO_CELLS for name in names]
        self._columns = []
        for name, written in zip(names, self._written):
            kind = family(settings.stated.get(name))
            cells = without_missing(written, settings.options, kind) if rows else written
            self._columns.append(TextColumn(cells, (name,), kind, settings.options, place))

    def observe(self, known: ColumnTypes, audit: Audit | None) -> ColumnTypes:
        """Return the evidence with these rows' added."""
        seen = {}
        for cells in self._columns:
            kinds = cells.observe(known.kinds(cells.path), self._semicolons)
            seen[cells.path] = Evidence(kinds, cells.stated)
        types = known.merge(ColumnTypes(seen))
        for cells, written in zip(self._columns, self._written):
            types = types.with_example(cells)
            if audit is not None and cells.stated != "string":
                path = cells.path
                audit.tallies[path].add_csv(cells, written, known.kinds(path), types.kinds(path))
                if cells.stated in ("int64", "uint64", "bool", "date"):
                    cells.values(types)  # only the values show whether they fit these
        return types

    def batch(self, types: ColumnTypes) -> pa.RecordBatch:
        """Parse the cells as the types that the evidence gives them."""
        arrays = [cells.values(types) for cells in self._columns]
        if not arrays:  # the number of rows still matters
            rows = pa.Array.from_buffers(pa.struct([]), self.count, [None], children=[])
            return pa.RecordBatch.from_struct_array(rows)
        return pa.RecordBatch.from_arrays(arrays, [cells.path[0] for cells in self._columns])


def read_csv(
    file: IO[bytes], name: str, settings: Settings, audit: Audit | None
) -> Iterator[CsvBlock]:
    """Yield a block with no rows, which gives even an empty file its columns, and then the rest.

    An empty row above data is reported to `audit`, and without one it is an error.
    """
    options = settings.options
    delimiters = [delimiter.encode() for delimiter in options.delimiter or ",;\t"]
    blocks = read_blocks(file, name, options.encoding, delimiters)
    if (start := find_layout(blocks, name, options)) is None:
        yield CsvBlock(None, settings)
        return
    layout, line, data = start
    if settings.columns is None:
        settings = settings._replace(columns=layout.names)
    require_columns(name, settings.columns or (), layout.names)
    yield CsvBlock(None, settings)
    on_empty_row = audit.empty_rows.append if audit else _refuse_empty_row
    for rows in split_rows(itertools.chain([(line, data)], blocks), layout, name, on_empty_row):
        yield CsvBlock(rows, settings, rows.place)


def require_columns(name: str, wanted: Sequence[str], present: Sequence[str]) -> None:
    """Raise if a file lacks one of the wanted columns."""
    if absent := sorted(set(wanted).difference(present)):
        raise SchemaError(
            f"{name} has no column {', '.join(map(repr, absent))}; "
            f"its columns are {', '.join(map(repr, present))}"
        )


def _refuse_empty_row(place: str) -> None:
    problem = f"{place} has only empty cells, and leaving it out would move the later rows up"
    raise doubtful_row(problem, "empty_rows")
