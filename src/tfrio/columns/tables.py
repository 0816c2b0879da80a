"""Whatever holds many records in columns, and how it is cut into chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import batch_bytes
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema
from tfrio.system import is_instance

CHUNK_BYTES = 4 << 20


def chunk_bytes(columns: int) -> int:
    """The size to aim for, in a chunk with this many columns."""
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
    """Whether this holds a record per row. A mapping may or may not, so it does not count."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None and data.ndim == 1
    return isinstance(data, Batch) or hasattr(data, "__arrow_c_stream__") or is_loader(data)


def is_loader(data: object) -> bool:
    """Whether this is a `Loader`, whose dicts are batches and not records."""
    return hasattr(type(data), "_outputs") and hasattr(type(data), "load_state_dict")


def is_in_memory(data: object) -> bool:
    """Whether this is columns or a table that can be sliced, as opposed to a stream."""
    if isinstance(data, Batch):
        return is_in_memory(data.data)
    return (
        isinstance(data, Mapping)
        or (isinstance(data, np.ndarray) and is_table(data))
        or is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
    )


class Chunk:
    """Some rows, small enough to encode at once. They are sliced by whoever encodes them."""

    def __init__(self, table: Table, start: int, stop: int, nbytes: int) -> None:
        self.table, self.start, self.stop, self.nbytes = table, start, stop, nbytes
        self.rows = stop - start
        self.names = list(table.columns)
        self.features = table.features

    def column(self, name: str) -> Any:
        """For `to_parts`."""
        return self.table.columns[name][self.start : self.stop]

    def native_column(self, name: str) -> Any:
        """For a user's function: in the type that the user gave."""
        return _rows(self.table.originals[name], self.start, self.stop)

    def native(self) -> Any:
        """All the columns, for a user's function."""
        if self.table.frame is None:
            return {name: self.native_column(name) for name in self.names}
        return _rows(self.table.frame, self.start, self.stop)

    def origin(self, result: Any) -> str | None:
        """The column that a function gave back as it got it, if that can be told."""
        return None


def _rows(data: Any, start: int, stop: int) -> Any:
    return getattr(data, "iloc", data)[start:stop]


class Table:
    """Named columns of one length, and the features that they were stored as, if they were read."""

    def __init__(self, data: Any, features: Schema | None = None) -> None:
        data = data.data if isinstance(data, Batch) else data
        self.frame, self.features = None, features
        if isinstance(data, Mapping):
            pairs = list(_flattened(data, ""))
        elif isinstance(data, np.ndarray):
            pairs = [(name, data[name]) for name in data.dtype.names or ()]
        elif is_instance(data, "pandas", "DataFrame"):
            from tfrio.columns.from_pandas import with_index_as_columns

            self.frame = with_index_as_columns(data)
            pairs = list(self.frame.items())
        else:
            self.frame = data
            is_polars = is_instance(data, "polars", "DataFrame")
            names = data.columns if is_polars else data.schema.names
            pairs = list(zip(names, data.get_columns() if is_polars else data.columns))
        self.originals: dict[str, Any] = {}
        for name, column in pairs:
            if name in self.originals:
                raise SchemaError(
                    f"the name {name!r} is used twice (a struct's fields are named parent/child); "
                    "rename one"
                )
            self.originals[name] = column
        self.columns = {name: from_any.positional(c) for name, c in self.originals.items()}
        self.length = self._length(0 if self.frame is None else len(self.frame))

    def _length(self, with_no_columns: int) -> int:
        lengths = {name: _column_length(name, column) for name, column in self.columns.items()}
        first = next(iter(lengths), None)
        for name, length in lengths.items():
            if length != (expected := lengths[str(first)]):
                raise SchemaError(
                    f"columns must have one length, but {first!r} has {expected} rows "
                    f"and {name!r} has {length}: row {min(length, expected)} is incomplete"
                )
        return with_no_columns if first is None else lengths[first]

    def types(self) -> list[Any]:
        """The columns' names and types, as far as they declare any."""
        return [
            [
                name,
                str(getattr(c, "dtype", getattr(c, "type", ""))),
                str(getattr(c, "shape", "")[1:]),
            ]
            for name, c in self.columns.items()
        ]

    def chunks(self, start: int, stop: int, features: int = 0) -> Iterator[Chunk]:
        """These rows in chunks; one empty chunk if there are none, to show the types.

        `features` is how many each row will turn into, if that is more than the columns.
        """
        widths = {name: from_any.row_width(column) for name, column in self.columns.items()}
        fixed = 18 + sum(len(name) + 10 + (width or 0) for name, width in widths.items())
        varying = [self.columns[name] for name, width in widths.items() if width is None]
        target = max(
            chunk_bytes(max(len(widths), features)), self._stored_chunk_rows(fixed) * fixed
        )
        # Each column of a chunk costs some Python, which more rows share.
        target = max(target, CHUNK_BYTES * min(len(widths), 48) // 12)
        step = max(1, target // fixed)
        if start == stop:
            yield Chunk(self, start, stop, 0)
        while start < stop:
            end = min(start + step, stop)
            nbytes = fixed * (end - start)
            nbytes += sum(from_any.slice_nbytes(column, start, end) for column in varying)
            step = max(1, min((end - start) * target // nbytes, 4 * step))
            if nbytes <= 2 * target or end - start == 1:
                yield Chunk(self, start, end, nbytes)
                start = end

    def _stored_chunk_rows(self, row_bytes: int) -> int:
        """HDF5 and Zarr read a whole stored chunk for any part of it, so do not cut much finer."""
        shapes = [getattr(c, "chunks", None) for c in self.columns.values() if hasattr(c, "shape")]
        rows = max((s[0] for s in shapes if isinstance(s, tuple) and type(s[0]) is int), default=0)
        return min(rows, 4 * CHUNK_BYTES // row_bytes)


def _flattened(columns: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, column in columns.items():
        if not isinstance(name, str):
            raise SchemaError(f"feature names must be str, not {name!r}")
        if isinstance(column, Mapping):
            yield from _flattened(column, f"{prefix}{name}/")
        else:
            yield prefix + name, column


def _column_length(name: str, column: Any) -> int:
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


def stream_tables(data: Any) -> Iterator[Table]:
    """An Arrow stream in tables of a useful size."""
    import pyarrow as pa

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
    schema = batches.schema
    gathered, nbytes, any_yet = [], 0, False
    for batch in batches:
        gathered.append(batch)
        nbytes += batch.get_total_buffer_size() + 1024
        if nbytes >= batch_bytes(len(schema), CHUNK_BYTES, narrow=1024):
            yield Table(pa.Table.from_batches(gathered))
            gathered, nbytes, any_yet = [], 0, True
    if gathered or not any_yet:
        yield Table(pa.Table.from_batches(gathered, None if gathered else schema))
