"""Cut tables and mappings of columns into chunks."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrio._core.buffers import Buffers
from tfrio.columns import from_any
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import batch_bytes, gathered
from tfrio.columns.exported import exported_features
from tfrio.columns.from_any import arrow_error
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema
from tfrio.system import is_instance, require

CHUNK_BYTES = 4 << 20


def chunk_bytes(columns: int) -> int:
    """Return the size to aim for, in a chunk with this many columns."""
    return batch_bytes(columns, CHUNK_BYTES, narrow=512)


class Batch:
    """Many records, as one item of a stream: a mapping of columns, or a table.

    In a stream a bare mapping is one record, so columns need this wrapper.
    """

    __slots__ = ("data",)

    def __init__(self, data: Any) -> None:
        if not isinstance(data, Mapping) and not is_table(data):
            raise TypeError(f"a Batch holds a mapping of columns or a table, not {_kind(data)}")
        self.data: Any = data.data if isinstance(data, Batch) else data

    def __repr__(self) -> str:
        return f"Batch({self.data!r})"


def _kind(value: object) -> str:
    return f"a value of type {type(value).__name__}"


def is_table(data: object) -> bool:
    """Return whether this holds a record per row. A mapping may not, so it does not count."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None and data.ndim == 1
    if isinstance(data, Batch) or hasattr(data, "__arrow_c_stream__"):
        return True
    return is_loader(data) or is_instance(data, "pyspark.sql", "DataFrame")


def is_loader(data: object) -> bool:
    """Return whether this is a `Loader`, whose dicts are batches and not records."""
    return hasattr(type(data), "_outputs") and hasattr(type(data), "load_state_dict")


def is_in_memory(data: object) -> bool:
    """Return whether this is columns or a table that can be sliced, and not a stream."""
    if isinstance(data, Batch):
        return is_in_memory(data.data)
    return (
        isinstance(data, Mapping)
        or (isinstance(data, np.ndarray) and is_table(data))
        or is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
    )


class TableChunk(Chunk):
    """Some rows of a table. The thread that encodes them does the slicing."""

    def __init__(self, table: Table, start: int, stop: int, nbytes: int) -> None:
        self.table, self.start, self.stop, self.nbytes = table, start, stop, nbytes
        self.rows, self.names = stop - start, table.names
        self.features, self.optional = table.features, table.optional

    def column(self, name: str) -> Any:
        return self.table.columns[name][self.start : self.stop]

    def buffers(self) -> Buffers:
        return self.table.buffers(self.start, self.rows)

    def native_column(self, name: str) -> Any:
        return slice_rows(self.table.original(name), self.start, self.stop)

    def native(self) -> Any:
        frame = self.table.frame
        return super().native() if frame is None else slice_rows(frame, self.start, self.stop)


def slice_rows(data: Any, start: int, stop: int) -> Any:
    """Slice a column or a table of any library by position."""
    return getattr(data, "iloc", data)[start:stop]


class Table:
    """Named columns of one length.

    Attributes:
        columns: Each column in a form that slices by position.
        frame: The DataFrame or Arrow table that they come from, if there is one.
        features: How the columns were stored, if they were read from a dataset.
        optional: The columns that come from an index, which a strict schema need not name.
    """

    def __init__(self, data: Any, features: Schema | None = None) -> None:
        data = data.data if isinstance(data, Batch) else data
        self.frame: Any = None
        index: Iterable[str] = ()
        if is_instance(data, "xarray", "Dataset"):
            data = (index := _coordinates(data)) | dict(data)
        if isinstance(data, Mapping):
            pairs = list(_flattened(data, ""))
        elif isinstance(data, np.ndarray):
            pairs = [(name, data[name]) for name in data.dtype.names or ()]
        elif is_instance(data, "pandas", "DataFrame"):
            from tfrio.columns.from_pandas import frame_columns

            self.frame, index, pairs = frame_columns(data)
        elif is_instance(data, "polars", "DataFrame"):
            self.frame, pairs = data, list(zip(data.columns, data.get_columns()))
        else:
            self.frame, pairs = data, list(zip(data.schema.names, data.columns))
        self._originals: dict[str, Any] = dict(pairs)
        self.names, self.optional = list(self._originals), frozenset(index)
        if len(self.names) < len(pairs):
            ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
            raise SchemaError(
                f"the name {name!r} is used twice (a struct's fields are named parent/child); "
                "rename one"
            )
        # One call checks all of an Arrow table's columns.
        is_sound = is_instance(data, "pyarrow", "Table", "RecordBatch") and not arrow_error(data)
        self.columns = dict(pairs) if is_sound else {n: from_any.positional(c) for n, c in pairs}
        self.length = self._common_length() if self.frame is None else len(self.frame)
        self.features = exported_features(data, self.columns) if features is None else features

    def _common_length(self) -> int:
        lengths = {name: _column_length(name, column) for name, column in self.columns.items()}
        first, expected = next(iter(lengths.items()), ("", 0))
        for name, length in lengths.items():
            if length != expected:
                raise SchemaError(
                    f"columns must have one length, but {first!r} has {expected} rows "
                    f"and {name!r} has {length}: row {min(length, expected)} is incomplete"
                )
        return expected

    def original(self, name: str) -> Any:
        """Return a column in the type that the user gave it."""
        is_pandas = hasattr(self.frame, "iloc") and name in self.frame.columns
        return self.frame[name] if is_pandas else self._originals[name]

    def types(self) -> list[Any]:
        """List the columns' names and types, as far as they declare any."""
        spelled = functools.cache(str)  # which is slow for a dtype
        kinds = (getattr(c, "dtype", getattr(c, "type", "")) for c in self.columns.values())
        shapes = (str(getattr(c, "shape", "")[1:]) for c in self.columns.values())
        return [list(each) for each in zip(self.names, map(spelled, kinds), shapes)]

    @functools.cached_property
    def _flat(self) -> dict[str, Any]:
        """The Arrow arrays of plain numbers, times and strings."""
        columns = [pair for pair in self.columns.items() if type(pair[1]) is not np.ndarray]
        return from_any.flat_arrow_arrays(columns)

    @functools.cached_property
    def _memory(self) -> tuple[list[Any], Any, Buffers | None]:
        """All the columns, the flat ones as an Arrow table, and their buffers if in one piece."""
        arrays = [None if name in self.optional else c for name, c in self.columns.items()]
        arrow = _arrow_table({n: c for n, c in self._flat.items() if n not in self.optional})
        batches = [None] if arrow is None else arrow.to_batches()
        if len(batches) != 1 or not self.length:
            return arrays, arrow, None
        return arrays, arrow, Buffers(self.names, self.length, arrays, 0, batches[0])

    def buffers(self, start: int, rows: int) -> Buffers:
        """Return what the encoder can read in place of these rows."""
        arrays, arrow, whole = self._memory
        if whole is not None and rows:
            return whole.slice(start, rows)
        batches = arrow.slice(start, rows).combine_chunks().to_batches() if rows else []
        is_usable = len(batches) == 1 and not arrow_error(batches[0])
        return Buffers(self.names, rows, arrays, start, batches[0] if is_usable else None)

    @functools.cached_property
    def _sizes(self) -> tuple[int, list[Any], Any]:
        """The bytes that every row takes, the columns that add more, and the Arrow strings."""
        fixed, varying, strings = 18, [], {}
        for name, column in self.columns.items():
            flat = self._flat.get(name)
            width = from_any.row_width(column) if flat is None else from_any.arrow_width(flat)
            fixed += len(name) + 10 + (width or 0)
            if width is None and flat is None:
                varying.append(column)
            elif width is None:
                strings[name] = flat
        return fixed, varying, _arrow_table(strings)

    def chunks(self, start: int, stop: int, features: int = 0) -> Iterator[TableChunk]:
        """Yield these rows in chunks. With no rows, yield one empty chunk to show the types.

        `features` is how many each row will turn into, if that is more than the columns.
        """
        fixed, varying, strings = self._sizes
        count = len(self.names)
        target = max(chunk_bytes(max(count, features)), self._stored_chunk_rows * fixed)
        # Each column of a chunk has a fixed cost, which more rows share.
        target = max(target, CHUNK_BYTES * min(count, 48) // 12)
        # So has each chunk, with the GIL held. A large table still keeps many threads busy.
        target = max(target, min(self.length * fixed // 12, 15 * CHUNK_BYTES // 4))
        step = max(1, target // fixed)
        if start == stop:
            yield TableChunk(self, start, stop, 0)
        while start < stop:
            end = min(start + step, stop)
            nbytes = fixed * (end - start)
            nbytes += sum(from_any.slice_nbytes(column, start, end) for column in varying)
            if strings is not None and (whole := self._memory[2]) is not None:
                nbytes += whole.slice(start, end - start).strings_nbytes()
            elif strings is not None:
                nbytes += strings.slice(start, end - start).nbytes
            step = max(1, min((end - start) * target // nbytes, 4 * step))
            if nbytes <= 2 * target or end - start == 1:
                yield TableChunk(self, start, end, nbytes)
                start = end

    @functools.cached_property
    def _stored_chunk_rows(self) -> int:
        """HDF5 and Zarr read a whole stored chunk for any part of it, so do not cut much finer."""
        columns = self.columns.values() if self.frame is None else ()
        shapes = [getattr(c, "chunks", None) for c in columns if hasattr(c, "shape")]
        rows = max((s[0] for s in shapes if isinstance(s, tuple) and type(s[0]) is int), default=0)
        return min(rows, 4 * CHUNK_BYTES // self._sizes[0])


def _arrow_table(arrays: dict[str, Any]) -> Any:
    if not arrays:
        return None
    import pyarrow as pa

    return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _coordinates(dataset: Any) -> dict[str, Any]:
    """Return an xarray Dataset's coordinates along the first dimension of its variables."""
    groups: dict[object, list[object]] = {}
    for name, variable in dataset.items():
        groups.setdefault(variable.dims[:1], []).append(name)
    if len(groups) > 1:
        first, other, *_ = sorted(groups.values(), key=len, reverse=True)
        raise SchemaError(
            f"a record is one index of the first dimension, but {first[0]!r} has the dimensions "
            f"{dataset[first[0]].dims} and {other[0]!r} has {dataset[other[0]].dims}; put one "
            f"dimension first with .transpose(name, ...), or choose variables, as in data[{first}]"
        )
    return {n: c for n, c in dataset.coords.items() if c.dims and c.dims[:1] in groups}


def _flattened(columns: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, column in columns.items():
        if not isinstance(name, str):
            raise SchemaError(f"feature names must be str, not {name!r}")
        if type(column) is not np.ndarray and isinstance(column, Mapping):
            yield from _flattened(column, f"{prefix}{name}/")
        else:
            yield prefix + name, column


def _column_length(name: str, column: Any) -> int:
    if type(column) is np.ndarray and column.ndim:
        return len(column)
    shape = getattr(column, "shape", None)
    is_single = isinstance(column, str | bytes | bytearray) or shape == ()
    if not is_single and hasattr(column, "__getitem__") and not hasattr(column, "nnz"):
        if hasattr(column, "__len__") and not hasattr(column, "popleft"):
            return len(column)
        if shape is not None:
            return int(shape[0])
    raise SchemaError(
        f"feature {name!r}: a mapping holds columns, each an array or list with a row per record, "
        f"but this is {_kind(column)}; to write one record, put the mapping in a list"
    )


def spark_arrow_schema(schema: Any) -> Any:
    """Convert a Spark schema to Arrow, with timestamps in UTC."""
    convert = require("pyspark.sql.pandas.types", "spark").to_arrow_schema
    # Older releases have no such option, and always take UTC.
    has_option = "timezone" in (convert.__kwdefaults__ or ())
    return convert(schema, timezone="UTC") if has_option else convert(schema)


def _spark_stream(frame: Any) -> Any:
    """Stream a Spark DataFrame. Its own stream is missing in 4.0, and fails on zoned timestamps."""
    import pyarrow as pa

    schema = spark_arrow_schema(frame.schema)

    def serialize(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = [c if c.type == t else c.cast(t) for c, t in zip(batch.columns, schema.types)]
            content = pa.record_batch(columns, schema=schema).serialize().to_pybytes()
            yield pa.record_batch({"content": [content]})

    rows = frame.mapInArrow(serialize, "content binary").toLocalIterator()
    batches = (pa.ipc.read_record_batch(pa.py_buffer(row.content), schema) for row in rows)
    return pa.RecordBatchReader.from_batches(schema, batches)


def stream_tables(data: Any) -> Iterator[Table]:
    """Gather the batches of an Arrow stream into tables of a few megabytes."""
    import pyarrow as pa

    if is_instance(data, "pyspark.sql", "DataFrame"):
        data = _spark_stream(data)
    try:
        is_reader = isinstance(data, pa.RecordBatchReader)
        batches = data if is_reader else pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        if "format string" in str(error):
            raise SchemaError(
                f"a column has a type that Arrow does not know ({error}); cast it, or drop it"
            ) from None
        raise TypeError(
            f"{_kind(data)} is one column, not a table; give it a name: {{'name': column}}"
        ) from None
    goal = batch_bytes(len(batches.schema), CHUNK_BYTES, narrow=1024)
    group = None
    for group in gathered(batches, lambda batch: batch.get_total_buffer_size() + 1024, goal):
        yield Table(pa.Table.from_batches(group))
    if group is None:
        yield Table(pa.Table.from_batches([], batches.schema))
