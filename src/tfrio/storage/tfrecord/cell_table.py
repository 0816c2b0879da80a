"""The cell table of a large plain shard: where its records stand at every 256 KiB.

A shuffle reads a file in such cells. With the table, a reader of a remote file can count a cell's
records without downloading them, and ask for exactly their bytes. It takes the place that a gzip
shard's block table has in `_tfrio/`. All numbers are little-endian:

    | "tfriocel" | version: u32 | CRC32C of the rest: u32 | SHA-256 of the manifest's entry |
    | for each cell: (number, offset): i64, of the first record that starts in it or after it |

The table only saves downloads: without it, cells are searched, and counted by an index.
"""

from __future__ import annotations

import contextlib
import struct

import numpy as np

from tfrio._core import framing
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.cache import Cache
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.shard import Shard

VERSION = 1
CELL_BYTES = 256 << 10
SMALLEST_SHARD = 2 << 20  # a smaller one is always read whole
_MAGIC = b"tfriocel"
_SEAL = struct.Struct("<8sII")


class CellTableBuilder:
    """Follows the records of a shard as they are written."""

    def __init__(self) -> None:
        self._rows = bytearray()
        self._records = self._size = 0

    def add(self, offsets: Array) -> None:
        """More records: where each starts in some buffer, and then where the last one ends."""
        shift, low = self._size - offsets.item(0), len(self._rows) // 16 * CELL_BYTES
        self._size = offsets.item(-1) + shift
        if low < self._size:
            self._rows += framing.cell_rows(offsets, self._records, shift, low, CELL_BYTES)
        self._records += len(offsets) - 1

    def dumps(self, shard: Shard) -> bytes | None:
        """Serialize the table of the finished shard, if that is large enough to need one."""
        if shard.size < SMALLEST_SHARD:
            return None
        body = block_table.identity(shard) + self._rows
        return _SEAL.pack(_MAGIC, VERSION, framing.crc32c(body)) + body


def _loads(shard: Shard, content: bytes) -> Array | None:
    body, identity = content[_SEAL.size :], block_table.identity(shard)
    seal = _SEAL.pack(_MAGIC, VERSION, framing.crc32c(body))
    if len(content) != _stored_bytes(shard) or not content.startswith(seal + identity):
        return None
    stored = np.frombuffer(body, "<i8", offset=len(identity)).reshape(-1, 2)
    table = np.concatenate([stored, [[shard.records, shard.size]]])
    records, nbytes = np.diff(table, axis=0).T
    is_possible = (
        table.min() >= 0
        and not table[0].any()
        and (stored[:, 1] >= np.arange(len(stored)) * CELL_BYTES).all()
        and ((records >= 0) & (nbytes // 16 >= records) & ((records > 0) | (nbytes == 0))).all()
    )
    return table if is_possible else None


def _stored_bytes(shard: Shard) -> int:
    return _SEAL.size + 32 + 16 * -(-shard.size // CELL_BYTES)


def load(shard: Shard, saved: Location, cache: Cache | None) -> Array | None:
    """Load a row of (number, offset) for each cell, and one for the end. None with no table."""
    size = _stored_bytes(shard)

    def download(start: int, end: int) -> bytes:
        stat = saved.stat()
        if stat and stat.size == size and _loads(shard, content := saved.read()) is not None:
            return content[start:end]
        raise FileNotFoundError(f"{saved} is not this shard's table")

    if shard.size < SMALLEST_SHARD:
        return None
    name = f"cell table {VERSION} {block_table.identity(shard).hex()}"
    read = download if cache is None else cache.entry(name, size, download).read
    with contextlib.suppress(OSError):
        return _loads(shard, bytes(read(0, size)))
    return None
