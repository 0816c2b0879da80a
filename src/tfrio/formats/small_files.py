"""Small CSV and Parquet files, already fetched, as Arrow tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import read_concatenated, read_csv, split_header
from tfrio.formats.text.options import CsvOptions
from tfrio.schema.feature import Feature

_MOST_FILES = 512


def text_types(schema: Mapping[str, Feature]) -> dict[str, str]:
    """The dtypes that a schema states, as the readers of text take them."""
    families = {"bfloat16": "float32"}
    return {
        name: families.get(feature.dtype, feature.dtype)
        for name, feature in schema.items()
        if feature.dtype is not None
    }


class FileRows(NamedTuple):
    """One file's rows, within a table that other files may share."""

    name: str
    table: pa.Table
    start: int
    length: int


class SmallFiles:
    """Reads files, telling Parquet from CSV by content. CSV columns get types across files.

    Attributes:
        types: The evidence of the CSV files so far. A column that it leaves ambiguous is read as
            nulls, so the caller must `check` it in the end.
        used: Each state of `types` that a table was read with.
    """

    def __init__(
        self,
        csv: CsvOptions | None,
        columns: Sequence[str] | None,
        stated: Mapping[str, str],
        types: ColumnTypes,
    ) -> None:
        self._csv, self._columns, self._stated = csv or CsvOptions(), columns, stated
        self.types = types
        self.used: set[ColumnTypes] = set()
        self._at_once = _MOST_FILES

    def read_all(self, files: Sequence[tuple[str, bytes]]) -> Iterator[FileRows]:
        """The rows of each named file, in order. A bad file raises when its turn comes.

        CSV files with the same header are parsed together. If that fails, half as many are tried,
        until the file that needs to be read alone is found.
        """
        splits = [
            None if data.startswith(b"PAR1") else split_header(data, name, self._csv)
            for name, data in files
        ]
        layouts = [split and split[0] for split in splits]
        bodies = [split[1] if split else b"" for split in splits]
        done: dict[int, FileRows] = {}
        for index, (name, data) in enumerate(files):
            layout = layouts[index]
            while layout and index not in done:
                alike = (i for i in range(index, len(files)) if layouts[i] == layout)
                chosen = list(itertools.islice((i for i in alike if i not in done), self._at_once))
                names, texts = [files[i][0] for i in chosen], [bodies[i] for i in chosen]
                found = read_concatenated(
                    names, texts, layout, self._csv, self._columns, self._stated, self.types
                )
                if found:
                    table, self.types, counts = found
                    starts = itertools.accumulate(counts, initial=0)
                    for i, start, count in zip(chosen, starts, counts):
                        done[i] = FileRows(files[i][0], table, start, count)
                    self.used.add(self.types)
                    self._at_once = min(4 * self._at_once, _MOST_FILES)
                elif len(chosen) == 1:
                    break
                else:
                    self._at_once = len(chosen) // 2
            if index not in done:
                table = self.read(name, data)
                done[index] = FileRows(name, table, 0, table.num_rows)
            yield done.pop(index)

    def read(self, name: str, data: bytes) -> pa.Table:
        """One file, alone."""
        if data.startswith(b"PAR1"):
            return self._read_parquet(name, data)
        table, self.types = read_csv(
            data,
            name,
            self._csv,
            columns=self._columns,
            stated=self._stated,
            known=self.types,
            defer=True,
        )
        self.used.add(self.types)
        return table

    def _read_parquet(self, name: str, data: bytes) -> pa.Table:
        import pyarrow.parquet as pq

        try:
            file = pq.ParquetFile(pa.BufferReader(data))
            require_columns(name, self._columns or (), file.schema_arrow.names)
            return file.read(self._columns and list(self._columns), use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise SchemaError(f"{name} is not a whole Parquet file: {error}") from None


def require_columns(name: str, wanted: Sequence[str], present: Sequence[str]) -> None:
    """Raise if a file lacks one of these columns."""
    for column in wanted:
        if column not in present:
            raise SchemaError(
                f"{name} has no column {column!r}; it has {', '.join(map(repr, present))}"
            )
