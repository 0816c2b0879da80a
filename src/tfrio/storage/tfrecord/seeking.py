"""Read at any offset of a compressed file, with or without a block table."""

from __future__ import annotations

import collections
import zlib
from typing import Generic, TypeAlias, TypeVar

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
# A stream, and the bytes that it has given beyond the offset that it stands for.
_Paused: TypeAlias = tuple[InflatingStream, Array]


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
_PAUSED: _Cache[_Paused] = _Cache(_PAUSED_STREAMS)


class Seeker:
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
        self._checkpoints: list[_Paused] = []  # at the start of each page

    def read(self, offset: int, size: int) -> Array:
        """Return uncompressed bytes; fewer than `size` if the stream ends first."""
        if _STREAMED_BYTES <= size < 2 * self._page_bytes:
            return self._read_on(offset, size)
        first, start = divmod(offset, self._page_bytes)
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
        """Fill a buffer with uncompressed bytes, as a `ByteReader` does."""
        data = self.read(offset, len(buffer))
        if len(data) < len(buffer):
            raise self._file.corrupt("the file ends inside a record", None, offset)
        buffer[:] = data

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def _read_on(self, offset: int, size: int) -> Array:
        with self._file.open() as source:
            paused = _PAUSED.get((self._key, offset), remove=True)
            if paused is None:
                number, skip = divmod(offset, self._page_bytes)
                paused = _advance(self._stream_at(source, number), source, skip)[1]
            data, paused = _advance(paused, source, size)
        _PAUSED.put((self._key, offset + size), paused, 1)
        return data

    def _page(self, number: int) -> Array:
        if (table := self._table) is not None:
            try:
                return table.read(number * self._page_bytes, self._page_bytes)
            except block_table.TableMismatch:
                self._table = None
        with self._file.open() as source:
            data, (stream, ahead) = _advance(
                self._stream_at(source, number), source, self._page_bytes
            )
        with self._lock:
            if number + 1 == len(self._checkpoints):
                self._checkpoints.append((stream.fork(), ahead))
        return data

    def _stream_at(self, source: ByteReader, number: int) -> _Paused:
        """Make a new stream that starts at a page."""
        if (table := self._table) is not None:
            return table.stream_at(source, number), NOTHING
        with self._lock:
            checkpoints = self._checkpoints
            if not checkpoints:
                stored = (source, self._file.stat.size, str(self._file.compression(source)))
                stream = (
                    SalvagingStream(*stored) if self._salvaging else InflatingStream(*stored, zlib)
                )
                checkpoints.append((stream, NOTHING))
            while len(checkpoints) <= number:
                stream, ahead = checkpoints[-1]
                stream, ahead = _advance((stream.fork(), ahead), source, self._page_bytes)[1]
                checkpoints.append((stream.fork(), ahead))
            stream, ahead = checkpoints[number]
            return stream.fork(), ahead


def _advance(paused: _Paused, source: ByteReader, size: int) -> tuple[Array, _Paused]:
    """Read the next bytes of a paused stream, and pause it after them."""
    stream, ahead = paused
    stream.source = source
    data = stream.read(ahead, max(size - len(ahead), 0))
    return data[:size], (stream, data[size:].copy())
