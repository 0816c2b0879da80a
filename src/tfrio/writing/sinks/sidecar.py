"""The Parquet file beside a shard, whose row n belongs to record n."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfrio._core import spans
from tfrio.errors import SchemaError
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Upload, UploadFile

ROW_GROUP = 1 << 16
_GROUP_BYTES = 32 << 20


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
    """Row groups end at fixed rows, so the bytes do not depend on how work was chunked."""

    def __init__(self, upload: Upload, names: Sequence[str], schema: pa.Schema | None) -> None:
        self.upload, self.schema = upload, schema
        self._names = names
        self._file = UploadFile(upload)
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
            self.schema = if_empty or pa.schema([(name, pa.null()) for name in self._names])
        self._flush(last=True)
        self._writer.close()
        return self._file.tell()

    def abandon(self) -> None:
        """Stop, with nothing more written."""
        self._file.abandon()
        if self._writer is not None:
            self._writer.close()


def read_sidecar(data: bytes) -> pa.Table:
    """Parse a staged sidecar."""
    return pq.ParquetFile(pa.BufferReader(data)).read()
