"""The worker's side of `write_groups`: fetch a group's files, and pad their columns."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tfrio.columns.cast import cast, first_valid_row, is_all_null
from tfrio.columns.column import Column
from tfrio.columns.from_any import to_parts
from tfrio.columns.from_python import unified
from tfrio.columns.tables import Table
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError, SchemaError
from tfrio.formats.small_files import read_table, require_columns
from tfrio.formats.text.clean import read_clean_together
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.notices import Notices
from tfrio.formats.text.options import CsvOptions
from tfrio.parallel import Threads, ordered_map
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import Locator, redacted
from tfrio.writing.map.worker import Task
from tfrio.writing.result import Skip
from tfrio.writing.sources.base import Outcome

FETCHES_AT_ONCE = 32
MISSING = "no such file: "


class Group(NamedTuple):
    """The files of one record, and the features that come from the listing."""

    key: Any
    features: dict[str, Any]
    uris: list[str]


def shown_key(key: object) -> object:
    """A group's key, which may be a signed URL, without credentials."""
    if isinstance(key, tuple):
        return tuple(map(shown_key, key))
    return redacted(key) if isinstance(key, str) else key


class Hints(NamedTuple):
    """The types that other files have shown."""

    cells: ColumnTypes  # of the CSV columns
    floats: frozenset[str]  # the series that hold them


@dataclasses.dataclass
class Notes:
    """The types that a task used, the blank cells that it filled in each series, its warnings."""

    cells: set[ColumnTypes] = dataclasses.field(default_factory=set)
    floats: set[str] = dataclasses.field(default_factory=set)
    integers: set[str] = dataclasses.field(default_factory=set)
    blanks: dict[str, int] = dataclasses.field(default_factory=dict)
    notices: Notices = dataclasses.field(default_factory=Notices)


@dataclasses.dataclass
class GroupReader:
    """The work of `write_groups`."""

    series: tuple[str, ...]
    stated: Mapping[str, str]
    count: str | None
    lengths: str | None
    pad_value: float
    prepare: Callable[[Any], Any] | None
    skip_missing: bool
    csv: CsvOptions | None
    locate: Locator

    @contextlib.contextmanager
    def start(self, task: Task, outcome: Outcome) -> Iterator[Callable[[Group], Any]]:
        """The function to call on each of the task's groups, in order."""
        locations = [self.locate(uri) for group in task.items for uri in group.uris]
        sizes = [0]

        def fetch(location: Location) -> tuple[str, bytes | Exception]:
            try:
                data = location.read()
            except Exception as error:  # raised in its turn
                return str(location), error
            sizes[0] = len(data)
            return str(location), data

        with Threads(FETCHES_AT_ONCE) as threads:
            # Local files are quicker to read than to hand from one thread to another.
            executor = threads if any(place.store.is_remote for place in locations) else None
            depth = 2 * FETCHES_AT_ONCE
            files = ordered_map(fetch, locations, executor, depth, lambda _: sizes[0])
            with contextlib.closing(files):
                yield _Reading(self, task.hints, outcome, files).record


class _Rows(NamedTuple):
    """The rows of one file, or of several end to end."""

    names: Sequence[str]
    lengths: Sequence[int]
    columns: Any

    def error(self, series: str, error: RowError) -> SchemaError:
        starts = splits_from(self.lengths)
        index = min(int(np.searchsorted(starts, error.row, "right")), len(self.names)) - 1
        place = f"{self.names[index]}, row {error.row - starts[index]}"
        return SchemaError(f"{place}, column {series!r}: {error.problem}")

    def column(self, series: str) -> Column:
        count = sum(self.lengths)
        try:
            parts = to_parts(series, self.columns[series][0:count]).get(series, [])
            column = unified(parts, count)
            if column.shape:
                raise RowError("a series must hold one value in each cell, not lists")
        except RowError as error:
            raise self.error(series, error) from None
        return column


class _Reading:
    def __init__(
        self, job: GroupReader, hints: Hints, outcome: Outcome, files: Iterator[Any]
    ) -> None:
        self._job, self._outcome, self._files = job, outcome, files
        self._cells, self._floats = hints.cells, set(hints.floats)
        self._notes = outcome.notes = Notes()
        self._index = -1
        self._as_read = {name: job.stated.get(name, "number") for name in job.series}

    def record(self, group: Group) -> dict[str, Any] | None:
        self._index += 1
        job, fetched = self._job, list(self._fetched(group))
        if not fetched:
            self._skip(shown_key(group.key), "none of the group's files exists")
            return None
        tables = self._together(fetched) or [self._parsed(*file) for file in fetched]
        lengths = np.array([length for table in tables for length in table.lengths], np.int64)
        record = dict(group.features)
        filled = (np.arange(lengths.max()) < lengths[:, None]).reshape(-1)
        for series in job.series:
            record[series] = self._padded(series, [t for t in tables if any(t.lengths)], filled)
        for name, value in ((job.count, len(lengths)), (job.lengths, lengths)):
            if name is not None:
                record[name] = value
        return record

    def _fetched(self, group: Group) -> Iterator[tuple[str, bytes]]:
        for uri in group.uris:
            name, data = next(self._files)
            if not isinstance(data, Exception):
                yield name, data
            elif not isinstance(data, FileNotFoundError):
                raise data
            elif self._job.skip_missing:
                self._skip(redacted(uri), MISSING + redacted(uri))
            else:
                cure = "pass on_missing='skip' to leave out such files"
                raise FileNotFoundError(f"{name} does not exist; {cure}")

    def _skip(self, item: Any, reason: str) -> None:
        self._outcome.skips.append((self._index, Skip(item, reason)))

    def _together(self, fetched: list[tuple[str, bytes]]) -> list[_Rows] | None:
        job, (names, contents) = self._job, zip(*fetched)
        if job.prepare or job.csv is not None:
            return None
        found = read_clean_together(contents, job.series, self._as_read, self._cells)
        if found is None:
            return None
        table, self._cells, lengths = found
        self._notes.cells.add(self._cells)
        return [_Rows(names, lengths, table)]

    def _parsed(self, name: str, data: bytes) -> _Rows:
        job = self._job
        columns, stated = (None, {}) if job.prepare else (job.series, self._as_read)
        table, self._cells = read_table(
            data, name, job.csv, columns, stated, self._cells, self._notes.notices
        )
        self._notes.cells.add(self._cells)
        if job.prepare is None or not table.num_columns:
            return _Rows([name], [table.num_rows], table)
        try:
            frame = job.prepare(_nullable_frame(table))
        except Exception as error:
            error.add_note(f"It was raised by prepare, for {name}.")
            raise
        if not hasattr(frame, "columns"):
            raise TypeError(
                f"prepare must return a DataFrame, but gave {type(frame).__name__} for {name}"
            )
        prepared = Table(frame)
        if prepared.length:
            require_columns(f"{name}, after prepare,", job.series, list(prepared.columns))
        return _Rows([name], [prepared.length], prepared.columns)

    def _padded(self, series: str, tables: list[_Rows], filled: Array) -> Array:
        job, stated = self._job, self._job.stated.get(series)
        pieces = [(rows, rows.column(series)) for rows in tables]
        dtype, pad = stated, job.pad_value
        if stated is None:
            if pad % 1 != 0 or any(_has_floats(column) for _, column in pieces):
                self._floats.add(series)
            is_float = series in self._floats
            (self._notes.floats if is_float else self._notes.integers).add(series)
            dtype = "float64" if is_float else "int64"
        assert dtype is not None
        if dtype in dtypes.TEXT:
            pad = "" if dtype == "string" else b""  # type: ignore[assignment]
        padded = np.full(
            len(filled), pad, object if dtype in dtypes.TEXT else dtypes.storage(dtype)
        )
        values = []
        for rows, column in pieces:
            try:
                values.append(self._filled(series, column, dtype, pad))
            except RowError as error:
                raise rows.error(series, error) from None
        if values:
            padded[filled] = np.concatenate(values)
        return padded

    def _filled(self, series: str, column: Column, dtype: str, pad: Any) -> Array:
        if (
            series not in self._job.stated
            and column.dtype not in (None, *_NUMBERS)
            and not is_all_null(column)
        ):
            raise RowError(
                f"expected numbers, got {column.dtype} values such as "
                f"{plain_values(column)[first_valid_row(column)]!r}; state another type in schema=",
                first_valid_row(column),
            )
        blank = None if column.valid is None else ~column.valid
        if column.dtype in dtypes.FLOATS and dtype not in dtypes.FLOATS:
            blank = np.isnan(column.values) | (False if blank is None else blank)
            column = column.replace(valid=~blank)
        if (
            column.dtype in dtypes.INTEGERS
            and series not in self._job.stated
            and dtype == "float64"
        ):
            column = column.replace(dtype=dtype, values=column.values.astype(np.float64))
        values = plain_values(cast(column, dtype))
        if blank is None or not blank.any():
            return values
        self._notes.blanks[series] = self._notes.blanks.get(series, 0) + int(blank.sum())
        values = values.copy()
        values[blank] = np.nan if dtype in dtypes.FLOATS else pad
        return values


_NUMBERS = (*dtypes.INTEGERS, *dtypes.FLOATS, dtypes.DECIMAL)


def _has_floats(column: Column) -> bool:
    return column.dtype in (*dtypes.FLOATS, dtypes.DECIMAL)


def _nullable_frame(table: Any) -> Any:
    from tfrio.columns.from_pandas import nullable_dtype

    # A column of nothing but blanks must still take part in arithmetic.
    fields = [f.with_type(pa.int64()) if pa.types.is_null(f.type) else f for f in table.schema]
    table = table.cast(pa.schema(fields, table.schema.metadata))
    return table.to_pandas(types_mapper=nullable_dtype, date_as_object=False, use_threads=False)
