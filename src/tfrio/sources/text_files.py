"""CSV and JSON Lines files of any size: one pass for the types, and one for the rows."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tfrio.errors import SchemaError, warn
from tfrio.parallel import prefetched
from tfrio.progress import Progress
from tfrio.schema.feature import lineage, unknown_names
from tfrio.sources.stored import Input, Passed, StoredFile
from tfrio.sources.tables import Table
from tfrio.sources.text.csv import iter_csv, scan_csv
from tfrio.sources.text.evidence import ColumnTypes
from tfrio.sources.text.jsonl import iter_jsonl, scan_jsonl
from tfrio.sources.text.options import CsvOptions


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
    ) -> None:
        super().__init__(files)
        self._is_json, self._options, self._stated = is_json, options, stated
        self._columns = columns
        if is_json and columns is not None:
            self._columns = list(dict.fromkeys(p for name in columns for p in lineage(name)))
        self._types = ColumnTypes()
        self._counts: list[int] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                self._scan(show_progress)
        finally:
            self.warned = list(dict.fromkeys(str(warning.message) for warning in caught))
            for message in self.warned:
                warn(message)
        self._types.check()
        names = self._types.schema.names
        if is_json and columns is not None:
            if absent := [name for name in columns if set(names).isdisjoint(lineage(name))]:
                raise unknown_names("columns", absent, self._first_keys())
            self._columns = names
        self.length = sum(self._counts)
        if not names:
            raise SchemaError(f"{files[0].name} is empty: it has no columns")
        self.settings = [dataclasses.asdict(options or CsvOptions()), str(self._types.schema)]

    def _first_keys(self) -> list[str]:
        types, _ = scan_jsonl(self.files[0].open, self.files[0].name, self._options)
        return list(types.schema.names)

    def _scan(self, show_progress: bool | None) -> None:
        scan = scan_jsonl if self._is_json else scan_csv
        total = sum(file.stat.size for file in self.files)
        with contextlib.closing(Progress(show_progress, "Finding types", total)) as progress:
            for file in self.files:
                self._types, count = scan(
                    lambda file=file: _Watched(file.open(), progress),  # type: ignore[misc,arg-type]
                    file.name,
                    self._options,
                    columns=self._columns,
                    stated=self._stated,
                    known=self._types,
                )
                self._counts.append(count)
                progress.advance(0, count, 0)

    def parts(self, start: int) -> Generator[Any, None, None]:
        """See `Input`."""
        return prefetched(self._tables(start), 2)

    def _tables(self, start: int) -> Generator[Any, None, None]:
        read, schema = iter_jsonl if self._is_json else iter_csv, self._types.schema
        if not self.length:
            yield Table(pa.Table.from_batches([], schema))
        for file, count in zip(self.files, self._counts):
            if 0 < count <= start:
                yield Passed(count)
            elif count:
                given = file.open, file.name, self._options, self._types
                for batch in read(*given, columns=self._columns, stated=self._stated):
                    have = dict(zip(batch.schema.names, batch.columns))
                    arrays = [
                        have[field.name] if field.name in have else pa.nulls(len(batch), field.type)
                        for field in schema
                    ]
                    yield Table(pa.RecordBatch.from_arrays(arrays, schema.names))
            start -= count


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
