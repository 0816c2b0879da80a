"""CSV and JSON Lines files of any size: one pass for the types, and one for the rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tfrio.columns.tables import Table
from tfrio.errors import SchemaError
from tfrio.formats.partition_columns import PartitionColumns
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import iter_csv, scan_csv
from tfrio.formats.text.jsonl import iter_jsonl, scan_jsonl
from tfrio.formats.text.options import CsvOptions, identity
from tfrio.parallel import prefetched
from tfrio.progress import Progress
from tfrio.schema.feature import lineage, unknown_names


class TextInput(Input):
    """Files of one of the two formats. A column that some of them lack is null there."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        is_json: bool,
        options: CsvOptions | None,
        columns: Sequence[str] | None,
        stated: Mapping[str, str],
        show_progress: bool | None,
        partitions: PartitionColumns,
    ) -> None:
        super().__init__(files)
        self._is_json, self._options, self._stated = is_json, options, stated
        self._partitions = partitions
        in_folders = [name for name in partitions.names if columns is None or name in columns]
        if columns is not None and in_folders:
            own = self._names_in(files[0])
            columns = [name for name in columns if name in own or name not in in_folders]
        self._columns = columns
        if is_json and columns is not None:
            self._columns = list(dict.fromkeys(p for name in columns for p in lineage(name)))
        self._types = ColumnTypes()
        self._counts: list[int] = []
        self._scan(show_progress)
        names = self._types.schema.names
        if is_json and columns is not None:
            if absent := [name for name in columns if set(names).isdisjoint(lineage(name))]:
                raise unknown_names("columns", absent, self._names_in(files[0]))
            self._columns = names
        self.length = sum(self._counts)
        added = [(name, partitions.type_of(name)) for name in in_folders if name not in names]
        self._schema = pa.schema([*self._types.schema, *added])
        self.names = self._schema.names
        if not self.names:
            raise SchemaError(f"{files[0].name} is empty: it has no columns")
        self.settings = [identity(options or CsvOptions()), str(self._schema)]

    def _names_in(self, file: StoredFile) -> list[str]:
        scan = scan_jsonl if self._is_json else scan_csv
        types, _ = scan(file.open, file.name, self._options)
        return list(types.schema.names)

    def _scan(self, show_progress: bool | None) -> None:
        scan = scan_jsonl if self._is_json else scan_csv
        total, audit = sum(file.stat.size for file in self.files), Audit(self._options)
        with contextlib.closing(Progress(show_progress, "Finding types", total)) as progress:
            for file in self.files:
                self._types, count = scan(
                    lambda file=file: _Watched(file.open(), progress),  # type: ignore[misc,arg-type]
                    file.name,
                    self._options,
                    columns=self._columns,
                    stated=self._stated,
                    known=self._types,
                    audit=audit,
                )
                self._counts.append(count)
                progress.advance(0, count, 0)
        audit.finish(self._types)

    def parts(self, start: int) -> Generator[Any, None, None]:
        """See `Input`."""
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
        read, fill = iter_jsonl if self._is_json else iter_csv, self._partitions.fill
        own_names = functools.cache(lambda: self._names_in(file))
        given = file.open, file.name, self._options, self._types
        for batch in read(*given, columns=self._columns, stated=self._stated):
            have = dict(zip(batch.schema.names, batch.columns))
            # JSON Lines gives nulls for a key that only other files have.
            for name in have.keys() & self._partitions.names if self._is_json else ():
                if have[name].null_count == len(batch) and name not in own_names():
                    del have[name]
            arrays = [
                have[f.name] if f.name in have else fill(file, f.name, f.type, len(batch))
                for f in self._schema
            ]
            yield Table(pa.RecordBatch.from_arrays(arrays, self.names))


class _Watched:
    """A file that moves a progress bar as it is read."""

    def __init__(self, file: Any, progress: Progress) -> None:
        self._file, self._progress = file, progress

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._file.read(size)
        self._progress.advance(len(data), 0, len(data))
        return data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _Watched:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
