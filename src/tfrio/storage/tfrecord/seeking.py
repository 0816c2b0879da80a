"""Reading at any offset of a compressed file."""

from __future__ import annotations

import collections
import zlib
from typing import Any

import numpy as np

from tfrio.schema.ragged import Array
from tfrio.storage.tfrecord.inflate import NOTHING, InflatingStream
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.system import ProcessLock

STRETCH_BYTES = 2 << 20
CACHED_BYTES = 32 << 20


class _Recent:
    """The stretches that were last used, of any file."""

    def __init__(self) -> None:
        self._items: collections.OrderedDict[Any, Array] = collections.OrderedDict()
        self._nbytes = 0
        self._lock = ProcessLock()

    def get(self, key: Any) -> Array | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def put(self, key: Any, data: Array) -> None:
        with self._lock:
            self._nbytes += len(data) + 1024
            self._items[key] = data
            while self._nbytes > CACHED_BYTES:
                self._nbytes -= len(self._items.popitem(last=False)[1]) + 1024


_RECENT = _Recent()


class Seeker:
    """Keeps the inflater's state (about 40 kB) at the start of each stretch that it has passed."""

    def __init__(self, file: RecordFile, salvaging: bool) -> None:
        self._file, self._salvaging = file, salvaging
        self._key = object()
        # The stream, and what it has already given beyond that point.
        self._checkpoints: list[tuple[InflatingStream, Array]] = []

    def read(self, offset: int, size: int) -> Array:
        """Uncompressed bytes; fewer than `size` if the stream ends first."""
        first, start = divmod(offset, STRETCH_BYTES)
        pieces: list[Array] = []
        for number in range(first, (offset + size - 1) // STRETCH_BYTES + 1):
            stretch = _RECENT.get((self._key, number))
            if stretch is None:
                stretch = self._inflate(number)
                _RECENT.put((self._key, number), stretch)
            pieces.append(stretch[start : start + size])
            size, start = size - len(pieces[-1]), 0
            if len(stretch) < STRETCH_BYTES:
                break
        return np.concatenate(pieces)

    def _inflate(self, number: int) -> Array:
        with self._file.open() as source:
            if not self._checkpoints:
                compression = str(self._file.compression(source))
                stream: Any = InflatingStream(source, self._file.stat.size, compression, zlib)
                if self._salvaging:
                    stream = self._file.stream(source, salvaging=True)
                self._checkpoints.append((stream, NOTHING))
            for at in range(min(number, len(self._checkpoints) - 1), number + 1):
                saved, ahead = self._checkpoints[at]
                stream = saved.fork()
                stream.source = source
                data: Array = stream.read(ahead, max(STRETCH_BYTES - len(ahead), 0))
                if len(data) < STRETCH_BYTES:
                    return data if at == number else NOTHING
                if at + 1 == len(self._checkpoints):
                    self._checkpoints.append((stream.fork(), data[STRETCH_BYTES:].copy()))
        return data[:STRETCH_BYTES]
