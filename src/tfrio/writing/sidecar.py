"""Make the Parquet file beside a shard, whose row n belongs to record n."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfrio._core import spans
from tfrio.columns import from_any
from tfrio.columns.chunks import Chunk
from tfrio.columns.from_python import unified
from tfrio.columns.to_arrow import to_arrow
from tfrio.errors import CorruptRecordError, RowError, SchemaError
from tfrio.schema.feature import covers
from tfrio.schema.ragged import Array
from tfrio.storage.sets.staging import Staging, for_each
from tfrio.storage.stores.base import Location, UploadFile
from tfrio.system import is_instance

ROW_GROUP = 1 << 16
_GROUP_BYTES = 32 << 20
_PLAIN = {
    pa.string_view(): pa.string(),
    pa.large_string(): pa.string(),
    pa.binary_view(): pa.binary(),
    pa.large_binary(): pa.binary(),
}


def sidecar_rows(chunk: Chunk, names: Sequence[str]) -> pa.Table:
    """Return the chunk's values from before any transform, in their own types."""
    arrays = {}
    for name in names:
        column = chunk.column(name) if name in chunk.names else None
        if is_instance(column, "pandas.api.extensions", "ExtensionArray"):
            from tfrio.columns.from_pandas import extension_values

            column = extension_values(column)
        if from_any.is_arrow_array(column):
            arrays[name] = _plain(column)
            continue
        related = [other for other in chunk.names if covers(other, name) or covers(name, other)]
        parts = from_any.joined({other: chunk.column(other) for other in related})
        for leaf in [leaf for leaf in parts if covers(name, leaf)] or [name]:
            try:
                arrays[leaf] = to_arrow(unified(parts.get(leaf, []), chunk.rows))
            except RowError as error:
                raise RowError(error.problem, error.row, leaf) from None
    # A copy: it waits for its row group, while the caller may refill the arrays.
    return take(pa.table(arrays), np.arange(chunk.rows))


def _plain(array: pa.Array) -> pa.Array:
    """Cast to one type for each kind of value, whichever way a partition happened to hold it."""
    if pa.types.is_dictionary(array.type):
        kind = array.type.value_type
        array = array.cast(pa.dictionary(array.type.index_type, _PLAIN.get(kind, kind)))
        return array.cast(array.type.value_type)
    return array.cast(_PLAIN[array.type]) if array.type in _PLAIN else array


def take(table: pa.Table, rows: Array) -> pa.Table:
    """Copy some rows of a table, chosen by a NumPy array."""
    indices = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return table.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, indices]))


def joined(tables: Sequence[pa.Table], fixed: pa.Schema | None = None) -> pa.Table:
    """Concatenate sidecar rows, in types that hold them all, or in the `fixed` ones."""
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
        return table if fixed is None else table.cast(fixed)
    except (pa.ArrowException, ValueError) as error:
        raise SchemaError(
            f"the sidecar's columns {tables[-1].column_names} must each keep one type: {error}"
        ) from None


def dumps(table: pa.Table) -> pa.Buffer:
    """Serialize sidecar rows, for a temporary file."""
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def loads(data: Array) -> pa.Table:
    """Parse the rows that `dumps` serialized."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def read(data: bytes) -> pa.Table:
    """Parse a sidecar."""
    file = pq.ParquetFile(pa.BufferReader(data))
    # Older releases of pyarrow cannot read a file with no row groups.
    return file.read() if file.num_row_groups else file.schema_arrow.empty_table()


def joined_types(places: Sequence[Location]) -> dict[str, pa.DataType]:
    """Find the types that hold the columns of those of these sidecars that are there."""
    found = [table for table in for_each(places[0], _columns, places) if table is not None]
    return {field.name: field.type for field in joined(found).schema} if found else {}


def check_joinable(stored: Location, staged: Location) -> None:
    """Raise if two sidecars' types could not be read together."""
    # The stored one may be damaged, or a change may be replacing it, and neither stops an append.
    with contextlib.suppress(OSError, CorruptRecordError, pa.ArrowException):
        joined_types([stored, staged])


def _columns(place: Location) -> pa.Table | None:
    """Read only a sidecar's footer, and return a table with no rows."""
    if (stat := place.stat()) is None:
        return None
    with contextlib.closing(place.store.open(place.path, stat)) as file:

        def tail(size: int) -> bytes:
            buffer = np.empty(min(size, stat.size), np.uint8)
            file.read_into(buffer, stat.size - len(buffer))
            return buffer.tobytes()

        footer = tail(int.from_bytes(tail(8)[:4], "little") + 12)  # with room for the magic bytes
    return pq.read_schema(pa.BufferReader(footer)).empty_table()


def hash_rows(table: pa.Table, crcs: Array) -> Array:
    """Hash each record's checksum together with its sidecar row, whose values count as text."""
    hashes = crcs.astype(np.uint64)
    for name in sorted(table.column_names):
        text = _as_bytes(table[name]).fill_null(b"\0").combine_chunks()
        _, offsets, data = text.buffers()
        ends = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
        values = spans.spans_in(np.frombuffer(data, np.uint8), ends[:-1], ends[1:])
        hashes = hashes * np.uint64(0x100000001B3) ^ spans.fnv1a(values)
    return hashes


def _as_bytes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    for step in pa.large_binary(), pa.large_string():
        with contextlib.suppress(pa.ArrowException):
            return column.cast(step).cast(pa.large_binary())
    return pa.chunked_array([list(map(repr, column.to_pylist()))], pa.large_binary())


class SidecarFile:
    """Stages a sidecar. Row groups end at fixed rows, so the bytes do not depend on the chunks."""

    def __init__(self, staging: Staging, columns: Sequence[str], schema: pa.Schema | None) -> None:
        self.name, self.upload = staging.create()
        self._columns, self.schema = columns, schema
        self._file = UploadFile(self.upload)
        self._writer: pq.ParquetWriter = None
        self._tables: list[pa.Table] = []
        self._rows = self._nbytes = 0

    def write(self, table: pa.Table) -> None:
        """Append rows."""
        self._tables.append(table)
        self._rows += table.num_rows
        self._nbytes += table.nbytes
        if self._rows >= ROW_GROUP or self._nbytes > 2 * _GROUP_BYTES:
            self._flush(last=False)

    def _flush(self, last: bool) -> None:
        start = [] if self.schema is None else [pa.Table.from_batches([], self.schema)]
        table = joined(start + self._tables, None if self._writer is None else self.schema)
        self._tables = [table]
        if self._writer is None:
            if not last and pa.null() in table.schema.types:
                return  # a Parquet file's types are fixed with its first row group
            self.schema = table.schema
            self._writer = pq.ParquetWriter(self._file, self.schema, compression="snappy")
        while table.num_rows and (
            last or table.num_rows >= ROW_GROUP or table.nbytes > _GROUP_BYTES
        ):
            self._writer.write_table(table.slice(0, ROW_GROUP).combine_chunks())
            table = table.slice(ROW_GROUP)
        self._tables, self._rows, self._nbytes = [table], table.num_rows, table.nbytes

    def finish(self, if_empty: pa.Schema | None) -> int:
        """Write the footer, and return the file's size. The upload is still to be closed."""
        if not self._tables and self.schema is None:
            self.schema = if_empty or pa.schema([(name, pa.null()) for name in self._columns])
        self._flush(last=True)
        self._writer.close()
        return self._file.tell()

    def discard(self) -> None:
        """Stop, with nothing more written, and drop the file."""
        with contextlib.suppress(Exception):
            self._file.abandon()
            if self._writer is not None:
                self._writer.close()
        self.upload.discard()
