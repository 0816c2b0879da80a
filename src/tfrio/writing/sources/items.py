"""Gather a stream of items (records, serialized records, tables and batches) into chunks."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrio.columns import from_python
from tfrio.columns.chunks import Chunk, Records, Serialized
from tfrio.columns.tables import chunk_bytes, is_table
from tfrio.errors import RowError
from tfrio.formats.source import Block, Source
from tfrio.schema.feature import Schema
from tfrio.system import is_instance
from tfrio.writing.sinks.base import range_end
from tfrio.writing.sources.datasets import tables_of

GATHER_BYTES = 1 << 20
ENOUGH_ROWS = 256  # to outweigh the fixed cost of each column of a chunk


class TableItem:
    """A table in a stream: a block of one item, however many rows it has."""

    length = 1

    def __init__(self, data: object) -> None:
        self._data = data

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        for table in tables_of(self._data):
            yield from table.chunks(0, table.length)


class Gatherer:
    """Takes items one at a time, and gives blocks as they fill.

    The row of a RowError counts from the first row that has not yet been given out.

    Args:
        prompt: Give a block as soon as a value has a new type, so that its error comes at once.
        features: Those that each chunk of records brings.
        pixels: The names whose PIL images the workers are to compress.
    """

    def __init__(
        self, prompt: bool = False, features: Schema | None = None, pixels: Collection[str] = ()
    ) -> None:
        self.collector = from_python.new_collector(pixels)
        self.serialized = False  # whether the collector holds bytes, and not records
        self._prompt, self._features = prompt, features

    def add(self, item: Any, is_ready: bool = False) -> Iterator[Block] | None:
        """Return the blocks that this item completes, to be used up before the next call.

        A table's block refers to the caller's memory. `is_ready` says that it is a plain record.
        """
        if not is_ready and (type(item) is not dict or self.serialized):
            return self._add_other(item)
        collector = self.collector
        try:
            nbytes = collector.add_record(item)
        except from_python.COLLECTION_ERRORS as error:
            raise from_python.failure(collector, error) from None
        is_full = nbytes >= GATHER_BYTES and (
            collector.rows >= ENOUGH_ROWS or nbytes >= chunk_bytes(len(item))
        )
        is_new = self._prompt and collector.surprised and not self.serialized
        return self.flush() if is_full or is_new else None

    def _add_other(self, item: Any) -> Iterator[Block]:
        if not isinstance(item, Mapping) and is_table(item):
            yield from self.flush()
            yield TableItem(item)
            return
        if isinstance(item, np.void) and item.dtype.names:
            item = {name: item[name] for name in item.dtype.names}
        elif is_instance(item, "xarray", "Dataset"):  # as from `isel(time=0)`
            scalars = {name: value for name, value in item.coords.items() if not value.dims}
            item = {name: value.values[()] for name, value in (scalars | dict(item)).items()}
        record = dict(item) if isinstance(item, Mapping) else {"": _payload(item)}
        if self.serialized == isinstance(item, Mapping):
            yield from self.flush()
            self.serialized = not self.serialized
        yield from self.add(record, is_ready=True) or ()

    def flush(self) -> Iterator[Chunk]:
        """Yield the chunk that is being filled, if there is one."""
        rows, nbytes = self.collector.rows, self.collector.nbytes
        if not rows:
            return
        parts = from_python.take_parts(self.collector)
        if self.serialized:
            column = parts[""][0].column
            yield Serialized(column.values, column.owners)
        else:
            yield Records(parts, rows, nbytes, self._features)


def _payload(item: Any) -> bytes:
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


class ItemSource(Source):
    """Any iterable of records, serialized records, tables and batches.

    Args:
        shards: Flush where each of these ends, so that a slow input finishes them in good time.
        features: Says what the records' values cannot, such as a label's class names.
    """

    fixed_columns = False

    def __init__(
        self,
        items: Iterable[object],
        shards: int | None,
        features: Schema | None = None,
        pixels: Collection[str] = (),
    ) -> None:
        self._items, self._shards, self._features = items, shards or 1, features
        self.length, self._pixels = length_of(items), pixels

    def parts(self, start: int) -> Generator[Block, None, None]:
        gatherer, items = Gatherer(False, self._features, self._pixels), iter(self._items)
        ends = [range_end(n, self._shards, self.length or 0) for n in range(-1, self._shards - 1)]
        for count in [*(high - low for low, high in itertools.pairwise(ends)), None]:
            try:
                for item in itertools.islice(items, count):
                    if blocks := gatherer.add(item):
                        yield from blocks
            except RowError:
                raise
            except Exception:
                yield from gatherer.flush()  # these may finish a shard that a resume can keep
                raise
            yield from gatherer.flush()


def length_of(items: Iterable[object]) -> int | None:
    """Return the length of an iterable, if it has one."""
    try:
        return len(items)  # type: ignore[arg-type]
    except TypeError:  # as from a progress bar around a generator
        return None
