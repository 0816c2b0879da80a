"""Read a file's uncompressed bytes in order, however it is stored."""

from __future__ import annotations

import contextlib
import copy
import re
import zlib
from typing import Any

import numpy as np

from tfrio._core import framing
from tfrio._core.memory import allocate
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import ByteReader

NOTHING: Array = np.zeros(0, np.uint8)
GZIP_MAGIC = b"\x1f\x8b\x08"
LARGEST_RATIO = 1032  # by which deflate can shrink data
_WINDOW_BITS = {"gzip": 31, "zlib": 15, "deflate": -15}
_INPUT_BYTES = 1 << 18
_CAREFUL_INPUT_BYTES = 1 << 12
# Where inflating can start again after damage: after a flush marker, or at another gzip member.
_MEMBER = re.compile(GZIP_MAGIC + b"[\x00-\x1f].{4}[\x00\x02\x04]", re.DOTALL)
_RESTART = re.compile(b"\x00\x00\xff\xff|" + _MEMBER.pattern, re.DOTALL)
_LONGEST_RESTART = 9
_LOOK_BACK_BYTES = 1 << 17


def read_at(source: ByteReader, offset: int, size: int) -> Array:
    """Read a range of bytes into a new array."""
    buffer = allocate(size)
    if size:
        source.read_into(buffer, offset)
    return buffer


def sniff(head: bytes) -> str | None:
    """Detect the compression of a file that starts with these bytes."""
    # The checksum comes first, since a record's length can look like either magic number.
    if framing.find_header(head[:12]) == 0:
        return None
    if head.startswith(GZIP_MAGIC):
        return "gzip"
    if len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        try:
            zlib.decompressobj().decompress(head, 12)
        except zlib.error:
            return None
        return "zlib"
    return None


def gunzip(stored: Array, most: int) -> Array | None:
    """Inflate one whole gzip member of at most this size. Return None for anything else."""
    from isal import isal_zlib

    if int.from_bytes(stored[-4:].data, "little") <= most:  # the size that it states
        inflater = isal_zlib.decompressobj(_WINDOW_BITS["gzip"])
        with contextlib.suppress(isal_zlib.error):  # type: ignore[arg-type]
            data = inflater.decompress(stored.data, most)
            if inflater.eof and not inflater.unused_data:
                return np.frombuffer(data, np.uint8)
    return None


class PlainStream:
    """An uncompressed file, from `position` on."""

    problem: str | None = None

    def __init__(self, source: ByteReader, size: int, position: int = 0) -> None:
        self.source, self.size, self.position = source, size, position

    @property
    def remaining(self) -> int:
        """An upper bound on the bytes that are still to come."""
        return self.size - self.position

    def read(self, prefix: Array, size: int) -> Array:
        """Return `prefix` and then `size` more bytes, or fewer at the end."""
        size = min(size, self.remaining)
        if not size:
            return prefix
        buffer = allocate(len(prefix) + size)
        buffer[: len(prefix)] = prefix
        self.source.read_into(buffer[len(prefix) :], self.position)
        self.position += size
        return buffer


class InflatingStream:
    """A gzip or zlib file of any number of members.

    Attributes:
        problem: Why the stream ended early, if it did.
        members: Where each member ended in the file, and whether it was empty.
    """

    def __init__(self, source: ByteReader, size: int, compression: str, engine: Any = None) -> None:
        if engine is None:
            from isal import isal_zlib as engine
        self.source, self.size, self.position = source, size, 0
        self.problem: str | None = None
        self.members: list[tuple[int, bool]] = []
        self._engine, self._compression = engine, compression
        self._inflater = engine.decompressobj(_WINDOW_BITS[compression])
        self._input: Any = b""
        self._input_bytes = _INPUT_BYTES
        self._member_is_empty = True
        self._ended = False
        self._surplus = NOTHING

    @property
    def remaining(self) -> int:
        """An upper bound on the bytes that are still to come."""
        stored = self.size - self.position + len(self._input) + 1024
        return 0 if self._ended else stored * LARGEST_RATIO

    def read(self, prefix: Array, size: int) -> Array:
        """Return `prefix` and then `size` more bytes, or fewer at the end."""
        pieces: list[Any] = [prefix] if len(prefix) else []
        while size > 0 and not self._ended:
            if not len(self._input) and self.position < self.size:
                count = min(self._input_bytes, self.size - self.position)
                self._input = read_at(self.source, self.position, count)
                self.position += count
            piece = self._inflate(min(size, 1 << 24))
            pieces.append(piece)
            size -= len(piece)
        return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), np.uint8)

    def read_exactly(self, size: int) -> Array:
        """Read `size` bytes, or fewer at the end. What salvaging gives beyond them is held back."""
        data = self.read(self._surplus, size - len(self._surplus))
        self._surplus = data[size:].copy()
        return data[:size]

    def _inflate(self, most: int) -> bytes:
        starved = not len(self._input)
        try:
            piece: bytes = self._inflater.decompress(self._input, most)
        except self._engine.error as error:
            return self._damaged(error)
        self._input = self._inflater.unconsumed_tail
        self._member_is_empty &= not piece
        if self._inflater.eof:
            self._input = self._inflater.unused_data
            end = self.position - len(self._input)
            self.members.append((end, self._member_is_empty))
            self._member_is_empty, self._ended = True, end == self.size
            self._inflater = self._engine.decompressobj(_WINDOW_BITS[self._compression])
        elif starved and not piece:
            self._end(f"the {self._compression} stream is cut short")
        return piece

    def _end(self, problem: str) -> None:
        self._ended = True
        if self.members and self._member_is_empty:
            problem = f"the {self._compression} stream is followed by other bytes"
        self.problem = self.problem or problem

    def _damaged(self, error: Exception) -> bytes:
        self._end(f"the {self._compression} stream is damaged ({error})")
        return b""

    def fork(self) -> InflatingStream:
        """Copy the stream at its position. Only zlib's inflater can be copied."""
        twin = copy.copy(self)
        twin._inflater, twin.members = self._inflater.copy(), []
        twin.position, twin._input = self.position - len(self._input), b""
        return twin


class SalvagingStream(InflatingStream):
    """Inflates all that it can, before damage and after it. The caller checks each record."""

    def __init__(self, source: ByteReader, size: int, compression: str) -> None:
        super().__init__(source, size, compression, zlib)
        self._input_bytes = _CAREFUL_INPUT_BYTES
        self._before: Any = None
        self._restarted_at = 0
        self._markers_from = 0  # those before it have been used, and would repeat records

    def _inflate(self, most: int) -> bytes:
        self._before = self._inflater.copy()
        starved = not len(self._input)
        piece = super()._inflate(1 << 24)  # all that the input holds, whatever was asked for
        if starved and self._ended and self.problem:
            self._restart(self.size)
        return piece

    def _damaged(self, error: Exception) -> bytes:
        # A failing call gives nothing, so go over its input again a byte at a time.
        data, pieces = bytes(self._input), []
        with contextlib.suppress(zlib.error):
            for index in range(len(data)):
                pieces.append(self._before.decompress(data[index : index + 1]))
        self._member_is_empty &= not any(pieces)
        # Damaged deflate data can copy earlier bytes, and a copied record has good checksums.
        self._end(
            f"the {self._compression} stream is damaged ({error}), and a few records near the "
            "damage may be repeats of earlier ones"
        )
        self._restart(self.position - len(data) + len(pieces))
        return b"".join(pieces)

    def _restart(self, failed_at: int) -> None:
        """Go on from the next place that allows it, if there is one."""
        # A marker may have been read as data just before the failure. A member that was appended
        # to a cut one may have been read so for much longer.
        begun = max(self._restarted_at, self.members[-1][0] if self.members else 0) + 1
        self._markers_from = max(self._markers_from, failed_at - 4, begun)
        found = None
        if self._compression == "gzip":
            found = self._find(_MEMBER, max(begun, failed_at - _LOOK_BACK_BYTES), failed_at)
        found = found or self._find(_RESTART, self._markers_from, self.size)
        if found is None:
            return
        self._restarted_at, is_member = found
        self.position = self._restarted_at + (0 if is_member else 4)
        # With a window of zeros, references to lost bytes give wrong ones and no error.
        self._inflater = (
            zlib.decompressobj(31) if is_member else zlib.decompressobj(-15, bytes(1 << 15))
        )
        self._input, self._ended = b"", False

    def _find(self, pattern: re.Pattern[bytes], start: int, stop: int) -> tuple[int, bool] | None:
        """Find the first match that starts in this range, and say whether it is a member."""
        for offset in range(start, stop, _CAREFUL_INPUT_BYTES):
            count = min(_CAREFUL_INPUT_BYTES + _LONGEST_RESTART, self.size - offset)
            match = pattern.search(read_at(self.source, offset, count).tobytes())
            if match and offset + match.start() < stop:
                return offset + match.start(), match[0][0] == 0x1F
        return None
