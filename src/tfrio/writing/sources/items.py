"""A stream of items (records, serialized records, tables and batches) gathered into chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from tfrio.columns import from_python
from tfrio.columns.chunks import AnyChunk, Records, Serialized
from tfrio.columns.column import span_sizes
from tfrio.columns.tables import (
    Batch,
    Table,
    chunk_bytes,
    is_in_memory,
    is_loader,
    is_table,
    stream_tables,
)
from tfrio.errors import RowError
from tfrio.formats.source import RowBlock
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array
from tfrio.writing.sources.datasets import Batched, DatasetInput, is_dataset, loader_tables

GATHER_BYTES = 1 << 20
ENOUGH_ROWS = 256  # to outweigh the Python that each column of a chunk costs


class SerializedPart:
    """A block of rows that are already bytes."""

    def __init__(self, spans: Array, owners: object) -> None:
        self._spans, self._owners, self.length = spans, owners, len(spans)

    def chunks(self, start: int, stop: int) -> Iterator[Serialized]:
        """See `RowBlock`."""
        spans = self._spans[start:stop]
        yield Serialized(spans, self._owners, int(span_sizes(spans).sum()))


def tables_of(data: object) -> Iterator[RowBlock]:
    """Any table, dataset or loader as blocks of rows."""
    data = data.data if isinstance(data, Batch) else data
    if is_in_memory(data):
        return iter([Table(data)])
    if is_dataset(data):
        data = DatasetInput(data)
    if isinstance(data, DatasetInput):
        return data.parts(0)
    return loader_tables(cast(Batched, data)) if is_loader(data) else stream_tables(data)


class Gatherer:
    """Takes items one at a time, and gives chunks as they fill.

    The row of a RowError counts from the first row that has not yet been given out.

    Args:
        prompt: Give a chunk as soon as a value has a new type, so that its error comes at once.
        features: Those that each chunk of records brings.
    """

    def __init__(self, prompt: bool = False, features: Schema | None = None) -> None:
        self.collector = from_python.new_collector()
        self._prompt, self._features = prompt, features
        self._serialized = False  # whether the collector holds bytes, and not records

    def add(self, item: object) -> Iterator[AnyChunk] | None:
        """The chunks that this item completes, to be used up before the next call, or None.

        Those of a table refer to the caller's memory.
        """
        if type(item) is not dict or self._serialized:
            return self._add_other(item)
        # The usual case, with no generator made for it.
        is_full = self._collect(item)
        return self.flush() if is_full or (self._prompt and self.collector.surprised) else None

    def _add_other(self, item: object) -> Iterator[AnyChunk]:
        if not isinstance(item, Mapping) and is_table(item):
            yield from self.flush()
            for table in tables_of(item):
                yield from cast("Iterator[AnyChunk]", table.chunks(0, table.length))
            return
        if isinstance(item, np.void) and item.dtype.names:
            item = {name: item[name] for name in item.dtype.names}
        record = dict(item) if isinstance(item, Mapping) else {"": self._payload(item)}
        if self._serialized == isinstance(item, Mapping):
            yield from self.flush()
            self._serialized = not self._serialized
        if self._collect(record):
            yield from self.flush()

    def _payload(self, item: Any) -> bytes:
        if isinstance(item, bytes | bytearray | memoryview):
            return bytes(item)
        if hasattr(item, "SerializeToString"):
            return bytes(item.SerializeToString(deterministic=True))
        if type(item).__name__ in ("BinaryScalar", "LargeBinaryScalar") and item.is_valid:
            return bytes(item.as_py())
        hint = "; give an array a name, as in {'x': array}" if hasattr(item, "shape") else ""
        raise TypeError(
            "expected a mapping (one record), bytes (one serialized record), a table or a "
            f"tfrio.Batch, but got a value of type {type(item).__name__}{hint}"
        )

    def _collect(self, record: dict[str, object]) -> bool:
        """Add a record. True once the collector is full."""
        try:
            nbytes = self.collector.add_record(record)
        except from_python.COLLECTION_ERRORS as error:
            raise from_python.failure(self.collector, error) from None
        return nbytes >= GATHER_BYTES and (
            self.collector.rows >= ENOUGH_ROWS or nbytes >= chunk_bytes(len(record))
        )

    def flush(self) -> Iterator[AnyChunk]:
        """The chunk that is being filled, if there is one."""
        rows, nbytes = self.collector.rows, self.collector.nbytes
        if not rows:
            return
        parts = from_python.take_parts(self.collector)
        if self._serialized:
            column = parts[""][0].column
            yield Serialized(column.values, column.owners, nbytes)
        else:
            yield Records(parts, rows, nbytes, self._features)


def counted_from(error: RowError, first: int) -> RowError:
    """The same error, for rows that are counted from `first` rows earlier."""
    return RowError(error.problem, first + error.row, error.feature)
