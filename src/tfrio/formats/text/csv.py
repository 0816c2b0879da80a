"""Reading CSV and TSV: small files whole, large ones in two passes."""

from __future__ import annotations

import bisect
import io
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.errors import SchemaError
from tfrio.formats.text.audit import NUMBER, Audit
from tfrio.formats.text.cells import is_value, kinds_of, without_missing
from tfrio.formats.text.column_types import ColumnTypes, Evidence, TextColumn
from tfrio.formats.text.header import find_layout, header_layout
from tfrio.formats.text.kinds import Kind, family
from tfrio.formats.text.options import CsvOptions, drop_or_keep
from tfrio.formats.text.rows import Layout, RowBlock, may_have_totals, split_rows
from tfrio.formats.text.streams import Block, Opener, count_lines, is_ascii_text, read_blocks

_DEFAULTS = CsvOptions()
_WORDS = Kind.WORD | Kind.PLACEHOLDER
_DECIMALS = Kind.FRACTION | Kind.ONE_POINT | Kind.ONE_COMMA
_BOTH_MARKS = Kind.POINT | Kind.COMMA
_NOTHING = ColumnTypes()
_NO_CELLS = pa.nulls(0, pa.string())
# The usual ways to write a null in CSV, which has none of its own. These pass without a warning.
_USUAL_NULLS = ("na", "n/a", "<na>", "nat", "none", "null", r"\n")


def read_csv(
    data: bytes,
    name: str,
    options: CsvOptions | None = None,
    *,
    columns: Sequence[str] | None = None,
    stated: Mapping[str, str] = {},
    known: ColumnTypes | None = None,
    defer: bool = False,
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

    Returns:
        The table, and `known` merged with this file's evidence.
    """
    options, types = options or _DEFAULTS, known or _NOTHING
    blocks = _blocks(lambda: io.BytesIO(data), name, options)
    parts = list(_parts(blocks, name, options, columns, stated, _refuse_empty_row))
    for part in parts:
        types = part.observe(types)
    if not defer:
        types.check()
    batches = [part.batch(types) for part in parts]
    return pa.Table.from_batches(batches[1:], batches[0].schema), types


def _refuse_empty_row(place: str) -> None:
    raise SchemaError(
        f"{place} has only empty cells, and leaving it out would move the later rows up. "
        f"{drop_or_keep('empty_rows')}"
    )


def split_header(data: bytes, name: str, options: CsvOptions) -> tuple[Layout, bytes] | None:
    """Return a small file's layout and the text of its rows, if it is a plain table."""
    with suppress(SchemaError):  # `read_csv` will report it
        if options.encoding or not is_ascii_text(data):
            with closing(_blocks(lambda: io.BytesIO(data), name, options)) as blocks:
                data = b"".join(block for _, block in itertools.islice(blocks, 2))
                if next(blocks, None):
                    return None
        end = data.find(b"\n") + 1
        if end and (layout := header_layout(data[:end], options)):
            if not (body := data[end:].rstrip(b"\r\n")):
                return layout, b""
            first = body.partition(b"\n")[0].decode().split(layout.dialect.delimiter)
            may_have_units = not any(is_value(cell.strip('"\r')) for cell in first)
            return None if may_have_units or may_have_totals(body) else (layout, body + b"\n")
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
        it has an error, or has a line that is not exactly one row.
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
        part = _Part(blocks[0], wanted, stated, options, place)
        types = part.observe(known)
        table = pa.Table.from_batches([part.batch(types)])
        # If a column turns to text, a later error must name the file that caused it.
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
    audit: Audit | None = None,
) -> tuple[ColumnTypes, int]:
    """The first pass over a file: its evidence merged into `known`, and its number of rows."""
    types, count = known or _NOTHING, 0
    options = options or _DEFAULTS
    blocks = _blocks(open, name, options)
    for part in _parts(blocks, name, options, columns, stated, audit and audit.add_empty_row):
        before, types = types, part.observe(types)
        count += part.count
        for cells, written in zip(part.columns, part.written):
            if audit is not None and cells.stated != "string":
                _audit(audit, cells, written, before.kinds(cells.path), types.kinds(cells.path))
            if cells.stated in ("int64", "uint64", "bool", "date"):
                cells.values(types)  # only the values show whether they fit these
    return types, count


def _audit(audit: Audit, cells: TextColumn, written: pa.Array, before: Kind, kinds: Kind) -> None:
    """Count a block's cells, given the column's kinds before and after that block."""
    path, text = cells.path, cells.text
    if kinds == Kind.TEXT:
        if not audit.is_plainly_text(path):
            is_number = pc.match_substring_regex(text, NUMBER)
            decimals = pc.match_substring_regex(text.filter(is_number), "[.,]")
            audit.add_numbers(path, is_number.true_count, bool(decimals.true_count))
            audit.add_text(path, text.filter(pc.invert(is_number)), cells.describe_value)
        return
    if not cells.stated and _BOTH_MARKS in kinds and _BOTH_MARKS not in before:
        row = cells.first(lambda some: _BOTH_MARKS in before | kinds_of(some, cells.options, None))
        audit.add_mixed_marks(path, cells.describe(row))
    if Kind.NUMBER in kinds:
        audit.add_numbers(path, len(text) - text.null_count, bool(kinds & _DECIMALS))
    if cells.options.missing is None and (text.null_count or kinds & _WORDS):
        audit.add_nulls(
            path, written if kinds & _WORDS else written.filter(text.is_null()), _USUAL_NULLS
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
    for part in _parts(_blocks(open, name, options), name, options, columns, stated):
        if part.count:
            if any(cells.path not in types.columns for cells in part.columns):
                raise SchemaError(f"{name}: the header has changed since the file was first read")
            yield part.batch(types)


def _blocks(open: Opener, name: str, options: CsvOptions) -> Generator[Block, None, None]:
    delimiters = [delimiter.encode() for delimiter in options.delimiter or ",;\t"]
    return read_blocks(open, name, options.encoding, delimiters)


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
        self.written = [rows.columns[name] if rows else _NO_CELLS for name in wanted]
        self.columns = []
        for name, written in zip(wanted, self.written):
            kind = family(stated.get(name))
            cells = without_missing(written, options, kind) if rows else written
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
    on_empty_row: Callable[[str], None] | None = None,
) -> Iterator[_Part]:
    """A part with no rows, which gives even an empty file its columns, and then the rest."""
    wanted = list(dict.fromkeys(columns or ()))
    with closing(blocks):
        start = find_layout(blocks, name, options)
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
        rest = itertools.chain([(line, data)], blocks)
        for rows in split_rows(rest, layout, name, on_empty_row):
            yield _Part(rows, wanted, stated, options, rows.place)
