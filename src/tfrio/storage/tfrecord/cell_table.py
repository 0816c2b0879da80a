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
import itertools
import struct

import numpy as np

from tfrio._core import framing
from tfrio.schema.ragged import Array
from tfrio.storage.sets import naming
from tfrio.storage.sets.manifest import Shard
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.scan import RecordFile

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
        shift = self._size - int(offsets[0])
        self._size = int(offsets[-1]) + shift
        if (low := len(self._rows) // 16 * CELL_BYTES) < self._size:
            firsts = offsets.searchsorted(np.arange(low, self._size, CELL_BYTES) - shift)
            rows = np.stack([firsts + self._records, offsets[firsts] + shift], axis=1)
            self._rows += rows.astype("<i8").tobytes()
        self._records += len(offsets) - 1

    def dumps(self, shard: Shard) -> bytes | None:
        """The table of the finished shard, if that is large enough to need one."""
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


def load(file: RecordFile) -> Array | None:
    """A row of (number, offset) for each cell, and one for the end. None if there is no table."""
    from tfrio.storage.sets.catalog import Folder, split  # which imports the writer of tables

    shard, place = file.expected, file.location
    if shard is None or not isinstance(place, Location):
        return None
    if shard.size != file.stat.size or shard.size < SMALLEST_SHARD:
        return None
    # The table is with the manifest, above any Hive folders.
    *_, (folder, _) = itertools.islice(split(place)[0].roots(), shard.name.count("/") + 1)
    saved = Folder(folder.location / naming.META, folder.query) / block_table.name_for(shard.name)
    with contextlib.suppress(OSError):
        if (stat := saved.stat()) and stat.size == _stored_bytes(shard):
            return _loads(shard, saved.read())
    return None
