"""A `Source` made of ranged requests."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tfrio.parallel import Threads, Work
from tfrio.schema.ragged import Array

# Takes a start and an end, and returns exactly those bytes of one version of one file.
Fetch: TypeAlias = Callable[[int, int], bytes | memoryview]

_FIRST_BYTES = 64 << 10
_READ_AHEAD_BYTES = 8 << 20
_READ_AHEAD_REQUESTS = 4


class RangedSource:
    """It keeps its last reply; and when reading from start to end, several requests in flight."""

    def __init__(self, fetch: Fetch, size: int, read_ahead: bool) -> None:
        self._fetch, self._size, self._read_ahead = fetch, size, read_ahead
        self._threads = Threads(_READ_AHEAD_REQUESTS, patience=1)  # one may be retrying for long
        self._ahead: collections.deque[Work[bytes | memoryview]] = collections.deque()
        self._requested = self._start = 0
        self._data: bytes | memoryview = b""

    def _advance(self, offset: int, end: int) -> None:
        size = self._size
        if not self._read_ahead or offset != self._start + len(self._data) or not self._data:
            while self._ahead:
                self._ahead.pop().cancel()
            # The first request is small, so that a look at the start of a file stays cheap.
            least = _FIRST_BYTES if self._read_ahead and not offset else 0
            self._requested = min(size, max(end, least))
            self._start, self._data = offset, self._fetch(offset, self._requested)
            return
        while self._requested < size and len(self._ahead) < _READ_AHEAD_REQUESTS:
            start = self._requested
            self._requested = min(size, max(start + min(start, _READ_AHEAD_BYTES), end))
            self._ahead.append(self._threads.submit(self._fetch, start, self._requested))
            if start < 1 << 20:
                break
        self._start, self._data = offset, self._ahead[0].result()
        self._ahead.popleft()

    def read_into(self, buffer: Array, offset: int) -> None:
        """See `Source`."""
        if offset + len(buffer) > self._size:
            raise ValueError(f"bytes up to {offset + len(buffer)} of {self._size} were asked for")
        while len(buffer):
            if not self._start <= offset < self._start + len(self._data):
                self._advance(offset, offset + len(buffer))
            part = np.frombuffer(self._data, np.uint8)[offset - self._start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def close(self) -> None:
        """See `Source`."""
        self._threads.close()
