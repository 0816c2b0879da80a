"""Reading at any offset of a compressed file, with or without a block table."""

from __future__ import annotations

import collections
import zlib

import numpy as np

from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Source
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.deflate import BLOCK_BYTES
from tfrio.storage.tfrecord.inflate import NOTHING, InflatingStream, SalvagingStream
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.system import ProcessLock

STRETCH_BYTES = 2 << 20
CACHED_BYTES = 32 << 20
_OVERHEAD_BYTES = 1024  # counted for each stretch, so that empty ones are dropped too

_Key = tuple[object, int]  # a seeker, and the number of a stretch in its file


class _Recent:
    """The stretches that were last used. All files share it, so that one limit covers them."""

    def __init__(self) -> None:
        self._items: collections.OrderedDict[_Key, Array] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = ProcessLock()

    def get(self, key: _Key) -> Array | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: _Key, data: Array) -> None:
        with self._lock:
            if key not in self._items:
                self._nbytes += len(data) + _OVERHEAD_BYTES
                self._items[key] = data
            while self._nbytes > CACHED_BYTES:
                self._nbytes -= len(self._items.popitem(last=False)[1]) + _OVERHEAD_BYTES


_RECENT = _Recent()


class Seeker:
    """Reads a compressed file at any offset, from any thread, and caches what it inflates.

    With a block table, it inflates only the blocks that it needs. Without one, it inflates from
    the start, and keeps the inflater's state (about 40 kB) for each stretch that it has passed.
    """

    def __init__(self, file: RecordFile, salvaging: bool) -> None:
        self._file, self._salvaging = file, salvaging
        self._table = None if salvaging else block_table.load(file)
        self._stretch_bytes = STRETCH_BYTES if self._table is None else BLOCK_BYTES
        self._key = object()
        self._lock = ProcessLock()
        # The stream, and what it has already given beyond the start of the stretch.
        self._checkpoints: list[tuple[InflatingStream, Array]] = []

    def read(self, offset: int, size: int) -> Array:
        """Uncompressed bytes; fewer than `size` if the stream ends first."""
        first, start = divmod(offset, self._stretch_bytes)
        pieces = [NOTHING]
        for number in range(first, (offset + size - 1) // self._stretch_bytes + 1):
            stretch = _RECENT.get((self._key, number))
            if stretch is None:
                stretch = self._stretch(number)
                _RECENT.put((self._key, number), stretch)
            pieces.append(stretch[start : start + size])
            size, start = size - len(pieces[-1]), 0
            if len(stretch) < self._stretch_bytes:
                break
        return np.concatenate(pieces)

    def _stretch(self, number: int) -> Array:
        if (table := self._table) is not None:
            try:
                return table.read(number * self._stretch_bytes, self._stretch_bytes)
            except block_table.TableMismatch:
                self._table = None
        with self._lock, self._file.open() as source:
            return self._from_checkpoint(source, number)

    def _from_checkpoint(self, source: Source, number: int) -> Array:
        length = self._stretch_bytes
        if not self._checkpoints:
            stored = (source, self._file.stat.size, str(self._file.compression(source)))
            stream = SalvagingStream(*stored) if self._salvaging else InflatingStream(*stored, zlib)
            self._checkpoints.append((stream, NOTHING))
        for at in range(min(number, len(self._checkpoints) - 1), number + 1):
            saved, ahead = self._checkpoints[at]
            stream = saved.fork()
            stream.source = source
            data = stream.read(ahead, max(length - len(ahead), 0))
            if len(data) < length:
                return data if at == number else NOTHING
            if at + 1 == len(self._checkpoints):
                self._checkpoints.append((stream.fork(), data[length:].copy()))
        return data[:length]
