"""The cell table of a large plain shard: the first record of each 256 KiB, or cell.

With the table, a reader can enter the file at any cell, count a cell's records without reading
them, and ask for exactly their bytes. It takes the place that a gzip shard's block table has in
`_tfrio/`, and that table holds the same rows. All numbers are little-endian:

    | "tfriocel" | version: u32 | CRC32C of the rest: u32 | SHA-256 of the manifest's entry |
    | for each cell: (number, offset): i64, of the first record that starts in it or after it |

The table only saves time: without it, the same rows come from the index, at the cost of a pass.
"""

from __future__ import annotations

import contextlib

import numpy as np

from tfrio._core import framing
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.cache import Cache
from tfrio.storage.tfrecord.block_table import SEAL_BYTES, identity, sealed
from tfrio.storage.tfrecord.shard import Shard

VERSION = 1
CELL_BYTES = 256 << 10
SMALLEST_SHARD = 2 << 20  # a smaller one is always read whole
_MAGIC = b"tfriocel"


class CellTableBuilder:
    """Follows the records of a shard as they are written."""

    def __init__(self) -> None:
        self._rows = bytearray()
        self._records = self._size = 0

    def add(self, offsets: Array) -> None:
        """Note more records, given where each starts in a buffer and where the last one ends."""
        shift, low = self._size - offsets.item(0), len(self._rows) // 16 * CELL_BYTES
        self._size = offsets.item(-1) + shift
        if low < self._size:
            self._rows += framing.cell_rows(offsets, self._records, shift, low, CELL_BYTES)
        self._records += len(offsets) - 1

    def rows(self) -> bytes:
        """Return the rows as they are stored, or none if the shard is too small to need them."""
        return bytes(self._rows) if self._size >= SMALLEST_SHARD else b""

    def dumps(self, shard: Shard) -> bytes | None:
        """Serialize the table of a finished plain shard, if it needs one."""
        return sealed(_MAGIC, VERSION, shard, rows) if (rows := self.rows()) else None


def parse_rows(rows: bytes, count: int, size: int) -> Array | None:
    """Parse the rows for `count` records in `size` bytes, and add the end. None if impossible."""
    if not rows or len(rows) != 16 * -(-size // CELL_BYTES):
        return None
    stored = np.frombuffer(rows, "<i8").reshape(-1, 2)
    table = np.concatenate([stored, [[count, size]]])
    records, nbytes = np.diff(table, axis=0).T
    is_possible = (
        table.min() >= 0
        and not table[0].any()
        and (stored[:, 1] >= np.arange(len(stored)) * CELL_BYTES).all()
        and ((records >= 0) & (nbytes // 16 >= records) & ((records > 0) | (nbytes == 0))).all()
    )
    return table if is_possible else None


def load(shard: Shard, saved: Location, cache: Cache | None) -> Array | None:
    """Load a row of (number, offset) for each cell, and one for the end. None with no table."""
    size = SEAL_BYTES + 16 * -(-shard.size // CELL_BYTES)

    def download(start: int, end: int) -> bytes:
        content = saved.read() if (stat := saved.stat()) and stat.size == size else b""
        if len(content) != size or content != sealed(_MAGIC, VERSION, shard, content[SEAL_BYTES:]):
            raise FileNotFoundError(f"{saved} is not this shard's table")
        return content[start:end]

    name = f"cell table {VERSION} {identity(shard).hex()}"
    read = download if cache is None else cache.entry(name, size, download).read
    with contextlib.suppress(OSError):
        return parse_rows(bytes(read(SEAL_BYTES, size)), shard.records, shard.size)
    return None
