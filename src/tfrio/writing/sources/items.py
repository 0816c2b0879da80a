"""A stream of items (records, serialized records, tables and batches) gathered into chunks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns import from_python
from tfrio.columns.column import Parts, span_sizes
from tfrio.columns.from_any import Collected
from tfrio.columns.tables import (
    Batch,
    Chunk,
    Table,
    chunk_bytes,
    is_in_memory,
    is_loader,
    is_table,
    stream_tables,
)
from tfrio.errors import RowError
from tfrio.schema.feature import Schema
from tfrio.writing.sources.datasets import dataset_tables, is_dataset, loader_tables

GATHER_BYTES = 1 << 20
ENOUGH_ROWS = 256  # to outweigh the Python that each column of a chunk costs


class Records:
    """A chunk of records that came one by one."""

    def __init__(
        self, parts: Parts, rows: int, nbytes: int, features: Schema | None = None
    ) -> None:
        self._parts, self.rows, self.nbytes, self.features = parts, rows, nbytes, features
        self.names = list(parts)

    def column(self, name: str) -> Collected:
        """For `to_parts`."""
        return Collected(self._parts[name], self.rows)

    def native_column(self, name: str) -> Any:
        """For a user's function."""
        return self.column(name).to_numpy()

    def native(self) -> dict[str, Any]:
        """All the columns, for a user's function."""
        return {name: self.native_column(name) for name in self.names}

    def origin(self, result: Any) -> str | None:
        """See `Chunk`."""
        return None


class Serialized:
    """A chunk of records that are already bytes: spans, and what they point into."""

    def __init__(self, payloads: Any, owners: Any, nbytes: int) -> None:
        self.payloads, self.owners, self.nbytes = payloads, owners, nbytes
        self.rows = len(payloads)


class SerializedPart:
    """Payloads, which a shard may end among."""

    def __init__(self, spans: Any, owners: Any) -> None:
        self._spans, self._owners, self.length = spans, owners, len(spans)

    def chunks(self, start: int, stop: int) -> Iterator[Serialized]:
        """See `RowSource`."""
        spans = self._spans[start:stop]
        yield Serialized(spans, self._owners, int(span_sizes(spans).sum()))


AnyChunk: TypeAlias = Chunk | Records | Serialized


def tables_of(data: Any) -> Iterator[Any]:
    """Any table as parts that have a `length`, and a method `chunks(start, stop)`."""
    data = data.data if isinstance(data, Batch) else data
    if is_in_memory(data):
        return iter([Table(data)])
    if is_dataset(data):
        return dataset_tables(data)
    return loader_tables(data) if is_loader(data) else stream_tables(data)


class Gatherer:
    """Takes items one at a time, and gives chunks as they fill.

    The row of a RowError counts from the first row that has not yet been given out.
    """

    def __init__(self) -> None:
        self.collector = from_python.new_collector()
        self.serialized = False  # whether the collector holds bytes, and not records

    def add(self, item: Any) -> Iterator[AnyChunk]:
        """The chunks that this item completes. Those of a table refer to the caller's memory."""
        is_record = isinstance(item, Mapping)
        if not is_record and is_table(item):
            yield from self.flush()
            for table in tables_of(item):
                yield from table.chunks(0, table.length)
            return
        if isinstance(item, np.void) and item.dtype.names:
            item, is_record = {name: item[name] for name in item.dtype.names}, True
        record = item if is_record else {"": self._payload(item)}
        if self.serialized == is_record:
            yield from self.flush()
            self.serialized = not is_record
        if self.add_record(record if type(record) is dict else dict(record)):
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

    def add_record(self, record: dict[str, Any]) -> bool:
        """The fast path, for when the collector holds records. True once it is full."""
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
        if self.serialized:
            column = parts[""][0].column
            yield Serialized(column.values, column.owners, nbytes)
        else:
            yield Records(parts, rows, nbytes)


def counted_from(error: RowError, first: int) -> RowError:
    """The same error, for rows that are counted from `first` rows earlier."""
    return RowError(error.problem, first + error.row, error.feature)
