"""Convert CSV and JSON Lines files of any size: one pass for the types, and one for the rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa

from tfrio.columns.tables import Table
from tfrio.errors import SchemaError
from tfrio.formats.partition_columns import PartitionColumns
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import read_csv
from tfrio.formats.text.jsonl import read_jsonl
from tfrio.formats.text.options import CsvOptions, Settings, identity
from tfrio.parallel import prefetched
from tfrio.progress import Progress
from tfrio.schema.feature import lineage, unknown_names


class TextInput(Input):
    """Read files of one text format. A column that some of them lack is null there."""

    def __init__(
        self,
        partitions: PartitionColumns,
        is_json: bool,
        options: CsvOptions | None,
        columns: Sequence[str] | None,
        show_progress: bool | None,
    ) -> None:
        super().__init__(files := partitions.files)
        self._is_json, self._partitions = is_json, partitions
        self._read, self._options = read_jsonl if is_json else read_csv, options or CsvOptions()
        in_folders = [name for name in partitions.names if columns is None or name in columns]
        if columns is not None and in_folders:
            own = self._names_in(files[0])
            columns = [name for name in columns if name in own or name not in in_folders]
        keys = columns
        if is_json and columns is not None:
            keys = list(dict.fromkeys(parent for name in columns for parent in lineage(name)))
        self._settings = Settings(self._options, keys, partitions.stated)
        self._types, self._counts = ColumnTypes(), list[int]()
        self._scan(show_progress)
        names = self._types.schema.names
        if absent := [n for n in columns or () if is_json and set(names).isdisjoint(lineage(n))]:
            raise unknown_names("columns", absent, self._names_in(files[0]))
        self.length = sum(self._counts)
        added = [(name, partitions.type_of(name)) for name in in_folders if name not in names]
        self._schema = pa.schema([*self._types.schema, *added])
        if not self._schema.names:
            raise SchemaError(f"{files[0].name} is empty: it has no columns")
        self.settings = [identity(self._options), str(self._schema)]

    def _names_in(self, file: StoredFile) -> list[str]:
        types, audit = ColumnTypes(), Audit(self._options)
        with file.open() as opened:
            for block in self._read(opened, file.name, Settings(self._options), audit):
                types = block.observe(types, audit)
        return list(types.schema.names)

    def _scan(self, show_progress: bool | None) -> None:
        total, audit = sum(file.stat.size for file in self.files), Audit(self._options)
        with contextlib.closing(Progress(show_progress, "Finding types", total)) as progress:
            for file in self.files:
                count = position = 0
                with file.open() as opened:
                    for block in self._read(opened, file.name, self._settings, audit):
                        self._types = block.observe(self._types, audit)
                        nbytes = opened.tell() - position
                        progress.advance(nbytes, block.count, nbytes)
                        count, position = count + block.count, position + nbytes
                self._counts.append(count)
        audit.finish(self._types)

    def parts(self, start: int) -> Generator[Any, None, None]:
        """Yield the rows as tables, parsed ahead of the encoder."""
        return prefetched(self._tables(start), 2)

    def _tables(self, start: int) -> Generator[Any, None, None]:
        if not self.length:
            yield Table(pa.Table.from_batches([], self._schema))
        for file, count in zip(self.files, self._counts):
            if 0 < count <= start:
                yield Passed(count)
            elif count:
                yield from self._tables_of(file)
            start -= count

    def _tables_of(self, file: StoredFile) -> Iterator[Table]:
        own_names = functools.cache(lambda: self._names_in(file))
        in_folders = set(self._partitions.names if self._is_json else ())
        with file.open() as opened:
            blocks = self._read(opened, file.name, self._settings, Audit(self._options))
            for batch in (block.batch(self._types) for block in blocks if block.count):
                # JSON Lines gives nulls for a key that only other files have.
                for name in in_folders.intersection(batch.schema.names):
                    if batch[name].null_count == len(batch) and name not in own_names():
                        batch = batch.drop_columns(name)
                yield self._partitions.table(file, batch, self._schema)
