"""Read CSV and TSV files as blocks of rows, whose cells are typed in a second step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.errors import SchemaError
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.cells import kinds_of, without_missing
from tfrio.formats.text.column_types import ColumnTypes, Evidence, TextColumn
from tfrio.formats.text.header import find_layout
from tfrio.formats.text.kinds import Kind, family
from tfrio.formats.text.options import Settings, drop_or_keep
from tfrio.formats.text.rows import RowBlock, split_rows
from tfrio.formats.text.streams import read_blocks

_WORDS = Kind.WORD | Kind.PLACEHOLDER
_MEASURED = Kind.FRACTION | Kind.ONE_POINT | Kind.ONE_COMMA | Kind.DATE
_NUMBER = r"[-+]?(?:0|0?[.,][0-9]+|[1-9][0-9.,]*)(?:[eE][-+]?[0-9]+)?"
_DATE = r"(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(?:[T ]\d\d?:.*)?"
_VALUE = f"^ *(?:{_NUMBER}|{_DATE}) *$"
_BOTH_MARKS = Kind.POINT | Kind.COMMA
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
                _audit(audit, cells, written, known.kinds(cells.path), types.kinds(cells.path))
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
    raise SchemaError(
        f"{place} has only empty cells, and leaving it out would move the later rows up. "
        f"{drop_or_keep('empty_rows')}"
    )


def _audit(audit: Audit, cells: TextColumn, written: pa.Array, before: Kind, kinds: Kind) -> None:
    """Count a block's cells, given the column's kinds before and after that block."""
    path, text = cells.path, cells.text
    if Kind.TEXT in kinds:
        if not audit.is_plainly_text(path):
            is_value = pc.match_substring_regex(text, _VALUE)
            measured = pc.match_substring_regex(text.filter(is_value), r"[.,]|\d[-/]")
            audit.add_values(path, is_value.true_count, bool(measured.true_count))
            audit.add_text(path, text.filter(pc.invert(is_value)), cells.describe_value)
        return
    if not cells.stated and _BOTH_MARKS in kinds and _BOTH_MARKS not in before:
        row = cells.first(lambda some: _BOTH_MARKS in before | kinds_of(some, cells.options, None))
        audit.mixed_marks[path] = cells.describe(row)
    if kinds & (Kind.NUMBER | Kind.DATE) and Kind.CODE not in kinds:
        audit.add_values(path, len(text) - text.null_count, bool(kinds & _MEASURED))
    has_markers = text.null_count and _size(text) < _size(written)
    if cells.options.missing is None and (has_markers or kinds & _WORDS):
        audit.add_nulls(path, written)


def _size(cells: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(cells), min_count=0).as_py())
