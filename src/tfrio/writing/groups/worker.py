"""Fetch a group's files and pad their columns, in a worker of `write_groups`."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tfrio.columns.cast import cast, first_valid_row, is_all_null
from tfrio.columns.column import Column
from tfrio.columns.from_any import to_parts
from tfrio.columns.from_python import unified
from tfrio.columns.tables import Table
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError, SchemaError
from tfrio.formats.small_files import FileRows, SmallFiles
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import require_columns
from tfrio.formats.text.options import CsvOptions, Settings
from tfrio.parallel import Threads, ordered_map
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import Locator, redacted
from tfrio.writing.map.worker import Task
from tfrio.writing.result import Skip
from tfrio.writing.sources.base import Outcome

if TYPE_CHECKING:
    import pandas as pd

Prepare: TypeAlias = "Callable[[pd.DataFrame], pd.DataFrame]"
Record = dict[str, object]
# A file's name, and its bytes or why it could not be read.
_Fetched = tuple[str, bytes | Exception]

FETCHES_AT_ONCE = 64  # for each worker
EMPTY_GROUP = "none of the group's files exists"
_PARSED_AT_ONCE = 1 << 20  # bytes
_FRACTIONAL = (*dtypes.FLOATS, dtypes.DECIMAL)
_NUMBERS = (*dtypes.INTEGERS, *_FRACTIONAL)


class Group(NamedTuple):
    """The files of one record, and the features that come from the listing."""

    key: Hashable
    features: Record
    uris: list[str]


def shown_key(key: object) -> object:
    """Remove credentials from a group's key, which may be a signed URL."""
    if isinstance(key, tuple):
        return tuple(map(shown_key, key))
    return redacted(key) if isinstance(key, str) else key


def missing_file(uri: str) -> Skip:
    """Make the entry of `result.skipped` for a file that does not exist."""
    return Skip(redacted(uri), f"no such file: {redacted(uri)}")


def gap_error(series: str, place: str) -> SchemaError:
    """Make the error for a missing value in a series whose type has no NaN."""
    return SchemaError(
        f"{place} has no value, and the series' type has no NaN. Say what stands for one, as in "
        f"pad_value=-1 or pad_value=0, or store floats with schema={{{series!r}: 'float32'}}"
    )


@dataclass
class Findings:
    """What some tasks found in their files, beside their records."""

    cells: set[ColumnTypes] = field(default_factory=set)  # the types that CSV files were read with
    floats: set[str] = field(default_factory=set)  # the series that were stored as floats
    integers: set[str] = field(default_factory=set)  # and as integers
    blanks: Counter[str] = field(default_factory=Counter)  # empty cells, by series of unstated type
    # For each series of integers, the first cell that had no value and no `pad_value`.
    gaps: dict[str, str] = field(default_factory=dict)


@dataclass
class GroupReader:
    """The work of `write_groups`, with the options that workers need."""

    series: tuple[str, ...]
    stated: Mapping[str, str]
    count: str | None
    lengths: str | None
    pad_value: float | None
    function: Prepare | None  # the user's `prepare`
    skip_missing: bool
    csv: CsvOptions | None
    locate: Locator
    fetchers: Threads  # shared by the tasks of one process, since threads are slow to start
    skips_errors = False

    @contextlib.contextmanager
    def start(self, task: Task, outcome: Outcome) -> Iterator[Callable[[Group], Record | None]]:
        """Start fetching, and yield the function to call on each of the task's groups."""
        locations = [self.locate(uri) for group in task.items for uri in group.uris]
        sizes = [0]

        def fetch(location: Location) -> _Fetched:
            try:
                data = location.read()
            except Exception as error:  # raised in its turn
                return str(location), error
            sizes[0] = len(data)
            return str(location), data

        # Local files are quicker to read than to hand from one thread to another.
        executor = self.fetchers if any(place.store.is_remote for place in locations) else None
        files = ordered_map(fetch, locations, executor, FETCHES_AT_ONCE, lambda _: sizes[0])
        with contextlib.closing(files):
            yield _RecordBuilder(self, task, outcome, files).build


class _JoinedFiles(NamedTuple):
    """The rows of one file, or of several end to end."""

    names: Sequence[str]
    lengths: Sequence[int]
    table: Table

    def place(self, series: str, row: int) -> str:
        """Name a cell by its file and its row in that file."""
        starts = splits_from(self.lengths)
        index = min(int(np.searchsorted(starts, row, "right")), len(self.names)) - 1
        return f"{self.names[index]}, row {row - starts[index]}, column {series!r}"

    @contextlib.contextmanager
    def naming(self, series: str) -> Iterator[None]:
        """Give an error about a row its file and column."""
        try:
            yield
        except RowError as error:
            raise SchemaError(f"{self.place(series, error.row)}: {error.problem}") from None

    def column(self, series: str) -> Column:
        count = sum(self.lengths)
        with self.naming(series):
            parts = to_parts(series, self.table.columns[series][0:count]).get(series, [])
            if (column := unified(parts, count)).shape:
                raise RowError("a series must hold one value in each cell, not lists")
        return column


class _RecordBuilder:
    """Turns a task's groups into records. `files` yields the files of all of them, in order."""

    def __init__(
        self, job: GroupReader, task: Task, outcome: Outcome, files: Iterator[_Fetched]
    ) -> None:
        cells, floats = task.hints  # the types that earlier tasks found
        columns = None if job.function else job.series
        stated = {name: job.stated.get(name, "number") for name in columns or ()}
        self._reader = SmallFiles(Settings(job.csv or CsvOptions(), columns, stated), cells)
        self._notes = outcome.notes = Findings(self._reader.used, set(floats))
        self._job, self._skips, self._files = job, outcome.skips, self._parsed(files)
        self._index = -1
        self._converted: tuple[pa.Table, pd.DataFrame] | None = None

    def build(self, group: Group) -> Record | None:
        self._index += 1
        job, files = self._job, []
        for uri, file in zip(group.uris, self._files):
            if not isinstance(file, Exception):
                files.append(file)
            elif not isinstance(file, FileNotFoundError):
                raise file
            elif job.skip_missing:
                self._skips.append((self._index, missing_file(uri)))
            else:
                cure = "pass on_missing='skip' to leave out such files"
                raise FileNotFoundError(f"{job.locate(uri)} does not exist; {cure}")
        if not files:
            self._skips.append((self._index, Skip(shown_key(group.key), EMPTY_GROUP)))
            return None
        tables = self._prepared(files, job.function) if job.function else list(_joined(files))
        lengths = np.array([length for table in tables for length in table.lengths], np.int64)
        record = dict(group.features)
        filled = (np.arange(lengths.max()) < lengths[:, None]).reshape(-1)
        for series in job.series:
            record[series] = self._padded(series, [t for t in tables if any(t.lengths)], filled)
        layout = (job.count, len(lengths)), (job.lengths, lengths)
        return record | {name: value for name, value in layout if name is not None}

    def _parsed(self, files: Iterator[_Fetched]) -> Iterator[FileRows | Exception]:
        """Parse many files at a time, across groups, since each call has a high fixed cost."""
        while True:
            batch, nbytes = [], 0
            for name, data in files:
                batch.append((name, data))
                nbytes += 1024 + (len(data) if isinstance(data, bytes) else 0)
                if nbytes >= _PARSED_AT_ONCE:
                    break
            if not batch:
                return
            parsed = self._reader.read_all([(n, d) for n, d in batch if isinstance(d, bytes)])
            for _, data in batch:
                yield next(parsed) if isinstance(data, bytes) else data

    def _prepared(self, files: list[FileRows], prepare: Prepare) -> list[_JoinedFiles]:
        frames = [self._prepare(file, prepare) for file in files]
        names, whole = [file.name for file in files], _concatenated(frames)
        if whole is None:
            tables = [_JoinedFiles([n], [t.length], t) for n, t in zip(names, map(Table, frames))]
        else:
            tables = [_JoinedFiles(names, list(map(len, frames)), Table(whole))]
        for rows in tables:
            if name := next(itertools.compress(rows.names, rows.lengths), None):
                present = list(rows.table.columns)
                require_columns(f"{name}, after prepare,", self._job.series, present)
        return tables

    def _prepare(self, file: FileRows, prepare: Prepare) -> pd.DataFrame:
        import pandas as pd

        if self._converted is None or self._converted[0] is not file.table:
            self._converted = file.table, _nullable_frame(file.table)
        frame = self._converted[1]
        if not file.table.num_columns:
            return frame
        if file.length == len(frame):
            self._converted = None  # `prepare` may change it
        else:
            frame = frame.iloc[file.start : file.start + file.length].copy()
            frame.index = pd.RangeIndex(file.length)
        try:
            frame = prepare(frame)
        except Exception as error:
            error.add_note(f"It was raised by prepare, for {file.name}.")
            raise
        if not hasattr(frame, "columns"):
            raise TypeError(
                f"prepare must return a DataFrame, but gave {type(frame).__name__} for {file.name}"
            )
        return frame

    def _padded(self, series: str, tables: list[_JoinedFiles], filled: Array) -> Array:
        """Pad a series to (files x longest file), flattened. `filled` is False for padding."""
        pieces = [(rows, rows.column(series)) for rows in tables]
        dtype, pad_value = self._job.stated.get(series), self._job.pad_value or 0
        if dtype is None:
            if pad_value % 1 != 0 or any(column.dtype in _FRACTIONAL for _, column in pieces):
                self._notes.floats.add(series)
            dtype = "float64" if series in self._notes.floats else "int64"
            if dtype == "int64":
                self._notes.integers.add(series)
        pad: object = {"string": "", "bytes": b""}.get(dtype, pad_value)
        storage = object if dtype in dtypes.TEXT else dtypes.storage(dtype)
        padded, values = np.full(len(filled), pad, storage), []
        for rows, column in pieces:
            with rows.naming(series):
                values.append(self._filled(series, rows, column, dtype, pad))
        if values:
            padded[filled] = np.concatenate(values)
        return padded

    def _filled(
        self, series: str, rows: _JoinedFiles, column: Column, dtype: str, pad: object
    ) -> Array:
        """Cast the values to `dtype`, with NaN or `pad` for empty cells."""
        notes, is_stated = self._notes, series in self._job.stated
        if not (is_stated or column.dtype in (None, *_NUMBERS) or is_all_null(column)):
            row = first_valid_row(column)
            found = f"{column.dtype} values such as {plain_values(column)[row]!r}"
            raise RowError(f"expected numbers, got {found}; state another type in schema=", row)
        blank = None if column.valid is None else ~column.valid
        if column.dtype in dtypes.FLOATS and dtype not in dtypes.FLOATS:
            blank = np.isnan(column.values) | (False if blank is None else blank)
            column = column.replace(valid=~blank)
        if not is_stated and column.dtype in dtypes.INTEGERS and dtype == "float64":
            column = column.replace(dtype=dtype, values=column.values.astype(np.float64))
        values = plain_values(cast(column, dtype))
        if blank is None or not blank.any():
            return values
        if self._job.pad_value is None and dtype not in (*dtypes.FLOATS, *dtypes.TEXT):
            # With no stated type, a later file may yet show that the series holds floats.
            notes.gaps.setdefault(series, rows.place(series, int(blank.argmax())))
            if is_stated:
                raise gap_error(series, notes.gaps[series])
        elif dtype in dtypes.FLOATS and not is_stated:
            notes.blanks[series] += int(blank.sum())
        values = values.copy()
        values[blank] = np.nan if dtype in dtypes.FLOATS else pad
        return values


def _joined(files: list[FileRows]) -> Iterator[_JoinedFiles]:
    """Join neighbouring files that share a table into one slice of it."""
    for _, run in itertools.groupby(files, lambda file: id(file.table)):
        names, tables, starts, lengths = zip(*run)
        yield _JoinedFiles(names, lengths, Table(tables[0].slice(starts[0], sum(lengths))))


def _concatenated(frames: list[pd.DataFrame]) -> pd.DataFrame | None:
    """Join the frames, unless that changes a type. Converting each alone costs far more."""
    import pandas as pd

    def form(frame: pd.DataFrame) -> tuple[list[object], list[object]]:
        return frame.columns.tolist(), frame.dtypes.tolist()

    if not all(isinstance(f, pd.DataFrame) and list(f.index.names) == [None] for f in frames):
        return None
    first = form(frames[0])
    if np.dtype(object) in first[1] or any(form(frame) != first for frame in frames[1:]):
        return None
    return pd.concat(frames, ignore_index=True)


def _nullable_frame(table: pa.Table) -> pd.DataFrame:
    from tfrio.columns.from_pandas import nullable_dtype

    # A column of nothing but blanks must still take part in arithmetic.
    fields = [f.with_type(pa.int64()) if pa.types.is_null(f.type) else f for f in table.schema]
    table = table.cast(pa.schema(fields, table.schema.metadata))
    return table.to_pandas(types_mapper=nullable_dtype, date_as_object=False, use_threads=False)
