"""The block table of a gzip shard, which lets any part of the shard be inflated by itself.

`Deflater` compresses each block of the stream independently, and the table says where each one
lies in the file. It is kept in `_tfrio/`, and is used only for the shard that the manifest
describes. All numbers are little-endian:

    | "tfrioblk" | version: u32 | CRC32C of the rest: u32 | SHA-256 of the manifest's entry |
    | inflated size: u64 | inflated bytes in a block: u32 | (stored size, CRC32C): u32 ... |
    | in version 2, the rows of a cell table for the inflated stream |

The first block includes the gzip header and the last one the trailer, so the blocks' checksums
cover every stored byte. The table only saves time: without it, the shard is read from its start.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Sequence

import numpy as np

from tfrio._core import framing
from tfrio._core.memory import allocate
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord.deflate import BLOCK_BYTES, GZIP_HEADER
from tfrio.storage.tfrecord.inflate import LARGEST_RATIO, NOTHING, InflatingStream, read_at
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import META, Shard, set_key

SUFFIX = ".blocks"
_MAGIC = b"tfrioblk"
SEAL_BYTES = 48  # from the magic to the SHA-256
_SIZES = struct.Struct("<QI")
_ENTRY_BYTES = 8
_CELL_ROW_BYTES = 64  # for each block


class TableMismatch(Exception):
    """The file's bytes are not those that its table describes.

    Reading the file from its start shows whether it is the file or the table that is damaged.
    """


class BlockTable:
    """Reads a gzip shard at any offset of its inflated stream, from any thread.

    Attributes:
        size: The length of the inflated stream.
        cell_rows: The stored rows of its cell table, not yet checked. Empty in version 1.
    """

    def __init__(self, file: RecordFile, size: int, entries: Array, cell_rows: bytes) -> None:
        self.size, self.cell_rows = size, cell_rows
        self._file = file
        self._offsets = np.concatenate([[0], np.cumsum(entries[:, 0], dtype=np.int64)])
        self._crcs = entries[:, 1]

    def read(self, offset: int, size: int) -> Array:
        """Inflate a range, into an array that may be read-only. It is short if the stream ends.

        Each block is inflated from its start, and only as far as is needed. Nothing is cached.

        Raises:
            TableMismatch: If a block is not what the table says.
        """
        end = min(offset + size, self.size)
        if end <= offset:
            return NOTHING
        first, last = offset // BLOCK_BYTES, (end - 1) // BLOCK_BYTES
        # The trailer may lie in an empty block of its own, which is checked too.
        stop = len(self._crcs) if end == self.size else last + 1
        edges = self._offsets[first : stop + 1].tolist()
        stored = read_at(self._file, edges[0], edges[-1] - edges[0])
        pieces = (
            self._inflate(number, stored[low - edges[0] : high - edges[0]], end)
            for number, low, high in zip(range(first, stop), edges, edges[1:])
        )
        head = next(pieces)[offset - first * BLOCK_BYTES :]
        if stop == first + 1:
            return head
        data, filled = allocate(end - offset), len(head)
        data[:filled] = head
        for piece in pieces:
            data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return data

    def stream_at(self, number: int) -> InflatingStream:
        """Inflate from the start of a block on. Only the records' own checksums vouch for this."""
        stream = InflatingStream(self._file, self._file.stat.size, "deflate")
        stream.position = int(self._offsets[number]) or len(GZIP_HEADER)
        return stream

    def _inflate(self, number: int, stored: Array, end: int) -> Array:
        """Inflate the part of a block that lies before offset `end` of the inflated stream."""
        from isal import igzip_lib

        whole = min(BLOCK_BYTES, self.size - number * BLOCK_BYTES)
        wanted = min(whole, end - number * BLOCK_BYTES)
        if framing.crc32c(stored) == self._crcs[number]:
            deflated = stored[0 if number else len(GZIP_HEADER) :].data
            with contextlib.suppress(igzip_lib.IsalError):  # type: ignore[arg-type]
                # Asking for one byte more shows a block that is longer than it should be.
                most = wanted + (wanted == whole)
                if len(data := igzip_lib.IgzipDecompressor().decompress(deflated, most)) == wanted:
                    return np.frombuffer(data, np.uint8)
        raise TableMismatch(f"block {number} of {self._file.name} does not match its block table")


def name_for(shard_name: str) -> str:
    """Return the name of a shard's table in `_tfrio/`."""
    return set_key(shard_name) + SUFFIX


def identity(shard: Shard) -> bytes:
    """Hash a shard's entry without its name, which it gets only when it is committed."""
    entry = f"{shard.size} {shard.records} {shard.fingerprint} {shard.tail}"
    return hashlib.sha256(entry.encode(errors="replace")).digest()


def sealed(magic: bytes, version: int, shard: Shard, body: bytes) -> bytes:
    """Add the start that both kinds of table have. A table is intact if this makes it again."""
    rest = identity(shard) + body
    return struct.pack("<8sII", magic, version, framing.crc32c(rest)) + rest


def dumps(
    shard: Shard, size: int, blocks: Sequence[tuple[int, int]], cell_rows: bytes = b""
) -> bytes:
    """Serialize the table of a shard that inflates to `size` bytes."""
    body = _SIZES.pack(size, BLOCK_BYTES) + np.array(blocks, "<u4").tobytes() + cell_rows
    return sealed(_MAGIC, 2 if cell_rows else 1, shard, body)


def loads(file: RecordFile, content: bytes) -> BlockTable | None:
    """Parse a table. Return None if it is damaged or another file's."""
    body, shard = content[SEAL_BYTES:], file.expected
    if shard is None or len(body) < _SIZES.size:
        return None
    size, block_bytes = _SIZES.unpack_from(body)
    end = _SIZES.size + _ENTRY_BYTES * (size // BLOCK_BYTES + 1)
    if end > len(body) or block_bytes != BLOCK_BYTES:
        return None
    entries, cell_rows = np.frombuffer(body[_SIZES.size : end], "<u4").reshape(-1, 2), body[end:]
    fits = (
        content == sealed(_MAGIC, 2 if cell_rows else 1, shard, body)
        and entries[:, 0].sum(dtype=np.int64) == file.stat.size == shard.size
        and entries[:, 0].max() <= 2 * BLOCK_BYTES
        # A gzip file ends with its inflated size, modulo 2**32.
        and str(shard.tail).endswith(struct.pack("<I", size & 0xFFFFFFFF).hex())
    )
    return BlockTable(file, size, entries, cell_rows) if fits else None


def load(file: RecordFile) -> BlockTable | None:
    """Load the table of a gzip shard that has a manifest. Return None if none can be used."""
    location = file.location
    if file.expected is None or not isinstance(location, Location):
        return None
    places = [location]
    if not file.is_remote and os.path.islink(location.path):
        places.append(location._replace(path=os.path.realpath(location.path)))
    most_blocks = file.stat.size // (BLOCK_BYTES // LARGEST_RATIO) + 1
    largest = SEAL_BYTES + _SIZES.size + (_ENTRY_BYTES + _CELL_ROW_BYTES) * most_blocks
    for place in places:
        for _ in file.expected.name.split("/"):  # the manifest is above any Hive folders
            place = place.parent
        saved = place / META / name_for(file.expected.name)
        with contextlib.suppress(OSError):
            stat = saved.stat()
            if stat and stat.size <= largest and (table := loads(file, saved.read())):
                return table
    return None
