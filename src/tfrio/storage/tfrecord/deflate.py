"""Compress in parallel, into one gzip member or zlib stream.

Blocks are cut at fixed offsets and deflated independently, so the bytes do not depend on the
number of threads, and damage to one block leaves the others readable.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable

from tfrio._core import framing
from tfrio.parallel import Backlog, Threads
from tfrio.schema.ragged import Array

BLOCK_BYTES = 1 << 20
DEFAULT_LEVEL = 2
GZIP_HEADER = bytes.fromhex("1f8b0800000000000003")
_ZLIB_HEADER = b"\x78\x9c"
_SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zz": "zlib", ".zlib": "zlib", ".z": "zlib"}
_UNSUPPORTED = (".bz2", ".xz", ".zst", ".zstd", ".snappy", ".lz4", ".zip")


def compression_suffix(name: str) -> str:
    """Return the end of a name that says how it is compressed, or ""."""
    suffix = name[name.rfind(".") :]
    return suffix if suffix.lower() in _SUFFIXES else ""


def choose_compression(compression: object, name: str) -> str | None:
    """Resolve the `compression` option to "gzip", "zlib" or None."""
    word = compression.lower() if isinstance(compression, str) else compression
    if word == "infer":
        if name.lower().endswith(_UNSUPPORTED):
            raise ValueError(f"TensorFlow reads only gzip and zlib, not {name!r}; use .gz")
        return _SUFFIXES.get(compression_suffix(name).lower())
    if word in (None, "", "none"):
        return None
    if word not in ("gzip", "zlib"):
        raise ValueError(f"compression must be 'infer', None, 'gzip' or 'zlib', not {word!r}")
    return str(word)


def _deflate(pieces: list[memoryview], level: int, last: bool) -> bytes:
    from isal import isal_zlib

    engine = isal_zlib if 1 <= level <= 3 else zlib
    compressor = engine.compressobj(level, zlib.DEFLATED, -15)
    # In one call, since the output would otherwise depend on how the block was cut.
    data = compressor.compress(pieces[0] if len(pieces) == 1 else b"".join(pieces))
    return bytes(data + compressor.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH))


class Deflater:
    """Compresses what it is given, and passes the result to `emit` in order.

    Attributes:
        blocks: The size and CRC32C of each emitted block, with any header or trailer in it.
    """

    def __init__(
        self, emit: Callable[[bytes], None], compression: str, level: int, threads: Threads
    ) -> None:
        from isal import isal_zlib

        self._emit, self._level, self._threads = emit, level, threads
        self._is_gzip = compression == "gzip"
        self._update = isal_zlib.crc32 if self._is_gzip else isal_zlib.adler32
        self._checksum = self._update(b"")
        self._size = 0
        self._pieces: list[memoryview] = []
        self._backlog: Backlog[bytes] = Backlog(threads, 2 * threads.count + 1)
        self.blocks: list[tuple[int, int]] = []

    def write(self, data: bytes | bytearray | Array) -> None:
        """Add bytes, which the caller will not change afterwards."""
        view = memoryview(data)  # type: ignore[arg-type]
        self._checksum = self._update(view, self._checksum)
        while len(view):
            room = BLOCK_BYTES - self._size % BLOCK_BYTES
            self._pieces.append(view[:room])
            self._size += len(self._pieces[-1])
            if len(view) >= room:
                self._submit()
            view = view[room:]

    def _emit_block(self, data: bytes) -> None:
        if not self.blocks:
            data = (GZIP_HEADER if self._is_gzip else _ZLIB_HEADER) + data
        self.blocks.append((len(data), framing.crc32c(data)))
        self._emit(data)

    def _submit(self) -> None:
        pieces, self._pieces = self._pieces, []
        if self._threads.count == 1:
            self._emit_block(_deflate(pieces, self._level, False))
        else:
            for block in self._backlog.submit(_deflate, pieces, self._level, False):
                self._emit_block(block)

    def finish(self) -> None:
        """End the stream."""
        last = _deflate(self._pieces, self._level, True)
        for block in self._backlog.drain():
            self._emit_block(block)
        if self._is_gzip:
            self._emit_block(last + struct.pack("<II", self._checksum, self._size & 0xFFFFFFFF))
        else:
            self._emit_block(last + struct.pack(">I", self._checksum))
