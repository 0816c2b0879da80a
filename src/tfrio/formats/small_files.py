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
from tfrio.formats.text.header import header_layout
from tfrio.formats.text.options import CsvOptions, Settings
from tfrio.formats.text.rows import Layout, may_have_totals, split_rows
from tfrio.formats.text.streams import count_lines, read_blocks
from tfrio.schema.feature import Feature

_MOST_FILES = 512


def text_types(schema: Mapping[str, Feature]) -> dict[str, str]:
    """Return the dtypes that a schema states, by feature."""
    return {name: feature.dtype for name, feature in schema.items() if feature.dtype is not None}


class FileRows(NamedTuple):
    """Locate one file's rows in a table that other files may share."""

    name: str
    table: pa.Table
    start: int
    length: int


def _split_header(data: bytes, options: CsvOptions) -> tuple[Layout, bytes] | None:
    """Return a file's layout and the text of its rows, if it is a plain table of CSV."""
    if data.startswith(b"PAR1"):
        return None
    if options.encoding or not data.isascii() or b"\0" in data:  # UTF-16 may be ASCII bytes
        blocks = read_blocks(io.BytesIO(data), "", options.encoding)
        try:
            data = b"".join(block for _, block in itertools.islice(blocks, 2))
            if next(blocks, None):
                return None
        except SchemaError:  # reading the file alone will report it
            return None
    end = data.find(b"\n") + 1
    if not (layout := end and header_layout(data[:end], options)):
        return None
    if not (body := data[end:].rstrip(b"\r\n")):
        return layout, b""
    first = body.partition(b"\n")[0].decode().split(layout.dialect.delimiter)
    may_have_units = not any(is_value(cell.strip('"\r')) for cell in first)
    return None if may_have_units or may_have_totals(body) else (layout, body + b"\n")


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
        self._at_once = _MOST_FILES

    def read_all(self, files: Sequence[tuple[str, bytes]]) -> Iterator[FileRows]:
        """Yield the rows of each named file, in order. A bad file raises when its turn comes.

        CSV files with the same header are parsed together. If that fails, half as many are tried,
        until the file that needs to be read alone is found.
        """
        splits = [_split_header(data, self._settings.options) for _, data in files]
        layouts = [split and split[0] for split in splits]
        bodies = [split[1] if split else b"" for split in splits]
        done: dict[int, FileRows] = {}
        for index, (name, data) in enumerate(files):
            layout = layouts[index]
            while layout and index not in done:
                alike = (i for i in range(index, len(files)) if layouts[i] == layout)
                chosen = list(itertools.islice((i for i in alike if i not in done), self._at_once))
                if found := self._read_joined([(files[i][0], bodies[i]) for i in chosen], layout):
                    done.update(zip(chosen, found))
                    self._at_once = min(4 * self._at_once, _MOST_FILES)
                elif len(chosen) == 1:
                    break
                else:
                    self._at_once = len(chosen) // 2
            if index not in done:
                table = self.read(name, data)
                done[index] = FileRows(name, table, 0, table.num_rows)
            yield done.pop(index)

    def _read_joined(self, files: list[tuple[str, bytes]], layout: Layout) -> list[FileRows] | None:
        """Parse the rows of several files as one table, which is far cheaper.

        Return None if a file must be read alone: it has an error, or a line that is not one row.
        """
        counts = [count_lines(body) for _, body in files]
        starts = [0, *itertools.accumulate(counts)]
        wanted = layout.names if self._settings.columns is None else self._settings.columns

        def place(row: int) -> str:
            index = bisect.bisect_right(starts, row) - 1
            return f"{files[index][0]}, line {row - starts[index] + 2}"

        with suppress(SchemaError):
            require_columns("", wanted, layout.names)
            found = list(split_rows([(2, b"".join(body for _, body in files))], layout, ""))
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
                return [FileRows(f[0], table, *span) for f, *span in zip(files, starts, counts)]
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
