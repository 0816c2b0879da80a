"""Read at any offset of a compressed file, with or without a block table."""

from __future__ import annotations

import collections
import zlib
from typing import Generic, TypeVar

import numpy as np

from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import ByteReader
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.deflate import BLOCK_BYTES
from tfrio.storage.tfrecord.inflate import NOTHING, InflatingStream, SalvagingStream
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.system import ProcessLock

PAGE_BYTES = 2 << 20  # inflated at once, where there is no block table
CACHED_BYTES = 32 << 20
_OVERHEAD_BYTES = 1024  # counted for each page, so that empty ones are dropped too
_STREAMED_BYTES = 1 << 16  # a read of this size is likely to be continued, and not repeated
_PAUSED_STREAMS = 160  # more than the places that a shuffle reads in turn

Value = TypeVar("Value")


class _Cache(Generic[Value]):
    """The values that were last used. All files share it, so that one limit covers them."""

    def __init__(self, limit: int) -> None:
        self._items: collections.OrderedDict[object, tuple[Value, int]] = collections.OrderedDict()
        self._room = limit
        self._lock = ProcessLock()

    def get(self, key: object, remove: bool = False) -> Value | None:
        with self._lock:
            if key not in self._items:
                return None
            value, cost = self._items[key]
            self._items.move_to_end(key)
            if remove:
                del self._items[key]
                self._room += cost
            return value

    def put(self, key: object, value: Value, cost: int) -> None:
        with self._lock:
            if key not in self._items:
                self._items[key] = value, cost
                self._room -= cost
            while self._room < 0:
                self._room += self._items.popitem(last=False)[1][1]


_PAGES: _Cache[Array] = _Cache(CACHED_BYTES)
_PAUSED: _Cache[InflatingStream] = _Cache(_PAUSED_STREAMS)


class Seeker(ByteReader):
    """Reads a compressed file at any offset, from any thread.

    With a block table, it inflates only the blocks that it needs. Without one, it inflates from
    the start, and keeps the inflater's state (about 40 kB) for each page that it has passed.
    Short reads come from cached pages. A longer one leaves its inflater for the read that follows.
    """

    def __init__(self, file: RecordFile, salvaging: bool) -> None:
        self._file, self._salvaging = file, salvaging
        self._table = None if salvaging else block_table.load(file)
        self._page_bytes = PAGE_BYTES if self._table is None else BLOCK_BYTES
        self._key = object()
        self._lock = ProcessLock()
        self._checkpoints: list[InflatingStream] = []  # at the start of each page

    def read(self, offset: int, size: int) -> Array:
        """Return uncompressed bytes; fewer than `size` if the stream ends first."""
        first, start = divmod(offset, self._page_bytes)
        if _STREAMED_BYTES <= size < 2 * self._page_bytes:
            if (stream := _PAUSED.get((self._key, offset), remove=True)) is None:
                stream = self._stream_at(first)
                stream.read_exactly(start)
            data = stream.read_exactly(size)
            _PAUSED.put((self._key, offset + size), stream, 1)
            return data
        pieces = [NOTHING]
        for number in range(first, (offset + size - 1) // self._page_bytes + 1):
            page = _PAGES.get((self._key, number))
            if page is None:
                page = self._page(number)
                _PAGES.put((self._key, number), page, len(page) + _OVERHEAD_BYTES)
            pieces.append(page[start : start + size])
            size, start = size - len(pieces[-1]), 0
            if len(page) < self._page_bytes:
                break
        return np.concatenate(pieces)

    def read_into(self, buffer: Array, offset: int) -> None:
        data = self.read(offset, len(buffer))
        if len(data) < len(buffer):
            raise self._file.corrupt("the file ends inside a record", None, offset)
        buffer[:] = data

    def _page(self, number: int) -> Array:
        if (table := self._table) is not None:
            try:
                return table.read(number * self._page_bytes, self._page_bytes)
            except block_table.TableMismatch:
                self._table = None
        stream = self._stream_at(number)
        data = stream.read_exactly(self._page_bytes)
        with self._lock:
            if number + 1 == len(self._checkpoints):
                self._checkpoints.append(stream.fork())
        return data

    def _stream_at(self, number: int) -> InflatingStream:
        """Make a new stream that starts at a page."""
        if (table := self._table) is not None:
            return table.stream_at(number)
        with self._lock:
            checkpoints = self._checkpoints
            if not checkpoints:
                stored = self._file, self._file.stat.size, str(self._file.compression())
                checkpoints.append(
                    SalvagingStream(*stored) if self._salvaging else InflatingStream(*stored, zlib)
                )
            while len(checkpoints) <= number:
                stream = checkpoints[-1].fork()
                stream.read_exactly(self._page_bytes)
                checkpoints.append(stream.fork())  # which drops the input that it has read ahead
            return checkpoints[number].fork()
