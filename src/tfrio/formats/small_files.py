"""Parse small CSV and Parquet files, already fetched, into Arrow tables."""

from __future__ import annotations

import bisect
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.cells import is_value
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import CsvBlock, read_csv, require_columns
from tfrio.formats.text.footers import may_have_footer, may_have_subtotal, total_label
from tfrio.formats.text.header import header_layout
from tfrio.formats.text.options import CsvOptions, Settings
from tfrio.formats.text.rows import Layout, split_rows
from tfrio.formats.text.streams import count_lines, read_blocks
from tfrio.schema.feature import Feature


def text_types(schema: Mapping[str, Feature]) -> dict[str, str]:
    """Return the dtypes that a schema states, by feature."""
    return {name: feature.dtype for name, feature in schema.items() if feature.dtype}


class FileRows(NamedTuple):
    """Locate one file's rows in a table that other files may share."""

    name: str
    table: pa.Table
    start: int
    length: int


class _File(NamedTuple):
    name: str
    data: bytes
    layout: Layout | None = None  # known only for a plain table of CSV
    body: bytes = b""  # the lines below its header, in UTF-8


def _split_header(name: str, data: bytes, options: CsvOptions) -> _File:
    text = data
    if options.encoding or not data.isascii() or b"\0" in data:  # UTF-16 may be ASCII bytes
        text = b""
        with suppress(SchemaError):  # which reading it alone will report, unless it is Parquet
            blocks = list(itertools.islice(read_blocks(io.BytesIO(data), "", options.encoding), 3))
            text = b"".join(block for _, block in blocks) if len(blocks) < 3 else b""
    header, newline, body = text.partition(b"\n")
    layout = header_layout(header + newline, options) if newline else None
    if layout and (body := body.rstrip(b"\r\n")):
        delimiter = layout.dialect.delimiter
        first = body.partition(b"\n")[0].decode()
        cells = [cell.strip('" \r') for cell in first.split(delimiter)]
        may_have_units = not any(map(is_value, cells))
        may_have_totals = may_have_footer(body, delimiter) or may_have_subtotal(body)
        layout = None if may_have_units or may_have_totals or total_label(cells) else layout
    return _File(name, data, layout, body and body + b"\n")


class SmallFiles:
    """Parse files, telling Parquet from CSV by content. CSV columns get one type in all files.

    Attributes:
        types: The evidence of the CSV files so far. A column that it leaves ambiguous is read as
            nulls, so the caller must `check` it in the end.
        used: Each state of `types` that a table was read with.
    """

    def __init__(self, settings: Settings, types: ColumnTypes) -> None:
        self._settings, self.types = settings, types
        self.used: set[ColumnTypes] = set()

    def read_all(self, files: Sequence[tuple[str, bytes]]) -> Iterator[FileRows]:
        """Yield the rows of each named file, in order. A bad file raises when its turn comes."""
        split = [_split_header(*file, self._settings.options) for file in files]
        alike: dict[int, list[_File]] = {}
        for file in split:  # files with one header share one cached layout
            alike.setdefault(id(file.layout), []).append(file)
        readers = {key: self._read_alike(some) for key, some in alike.items()}
        return (next(readers[id(file.layout)]) for file in split)

    def _read_alike(self, files: list[_File]) -> Iterator[FileRows]:
        """Parse files with one header together, and bisect to find any that must be read alone."""
        if found := files[0].layout and self._read_joined(files, files[0].layout):
            yield from found
        elif len(files) > 1:
            yield from self._read_alike(files[: len(files) // 2])
            yield from self._read_alike(files[len(files) // 2 :])
        else:
            table = self.read(files[0].name, files[0].data)
            yield FileRows(files[0].name, table, 0, table.num_rows)

    def _read_joined(self, files: list[_File], layout: Layout) -> list[FileRows] | None:
        """Parse the rows of several files as one table, which is far cheaper.

        Return None if a file must be read alone: it has an error, or a line that is not one row.
        """
        counts = [count_lines(file.body) for file in files]
        starts = [0, *itertools.accumulate(counts)]
        wanted = layout.names if self._settings.columns is None else self._settings.columns

        def place(row: int) -> str:
            index = bisect.bisect_right(starts, row) - 1
            return f"{files[index].name}, line {row - starts[index] + 2}"

        with suppress(SchemaError):
            require_columns("", wanted, layout.names)
            found = list(split_rows([(2, b"".join(file.body for file in files))], layout, ""))
            if len(found) != 1 or found[0].count != starts[-1]:
                return None
            block = CsvBlock(found[0], self._settings._replace(columns=wanted), place)
            types = block.observe(self.types, None)
            table = pa.Table.from_batches([block.batch(types)])
            # If a column turns to text, a later error must name the file that caused it.
            texts = [(field.name,) for field in table.schema if pa.types.is_string(field.type)]
            if all(types.kinds(path) == self.types.kinds(path) for path in texts):
                self.types = types
                self.used.add(types)
                return [FileRows(f.name, table, *span) for f, *span in zip(files, starts, counts)]
        return None

    def read(self, name: str, data: bytes, audit: Audit | None = None) -> pa.Table:
        """Read one file alone."""
        if data.startswith(b"PAR1"):
            return self._read_parquet(name, data)
        blocks = list(read_csv(io.BytesIO(data), name, self._settings, audit))
        for block in blocks:
            self.types = block.observe(self.types, audit)
        self.used.add(self.types)
        empty, *batches = (block.batch(self.types) for block in blocks)
        return pa.Table.from_batches(batches, empty.schema)

    def _read_parquet(self, name: str, data: bytes) -> pa.Table:
        import pyarrow.parquet as pq

        columns = self._settings.columns
        try:
            file = pq.ParquetFile(pa.BufferReader(data))
            require_columns(name, columns or (), file.schema_arrow.names)
            return file.read(columns and list(columns), use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise SchemaError(f"{name} is not a whole Parquet file: {error}") from None
