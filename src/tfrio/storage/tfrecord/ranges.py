"""Read one file in order on many threads, each of which takes a range of its bytes.

A thread finds the first record in its range by searching for a length with a correct checksum. A
payload can hold such bytes too, so a range is used only if it starts exactly where the one before
it ended. Whatever goes wrong, the file is read again from its start, which names the damage.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from tfrio._core import framing
from tfrio._core.disk import READS_FILES
from tfrio._core.files import read_range
from tfrio.parallel import Workers
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.stores.read_ahead import fetched
from tfrio.storage.tfrecord.block_table import BlockTable, TableMismatch
from tfrio.storage.tfrecord.deflate import BLOCK_BYTES
from tfrio.storage.tfrecord.scan import Block, RecordFile

if TYPE_CHECKING:
    from tfrio._core.disk import Source

RANGE_BYTES = 2 << 20
_OVERHANG_BYTES = 16 << 10  # inflated with a range, since its last record runs past its end


def native_source(file: RecordFile) -> Source | None:
    """Describe a local file for the core, which reads it without the GIL. None for others."""
    place = file.location
    if READS_FILES and isinstance(place, Location) and place.store is LOCAL:
        return os.fsencode(place.path), file.stat.size, int(file.stat.version)
    return None


def whole_file(file: RecordFile) -> Block | None:
    """Read a small local file in one call. None if it is compressed, or anything is wrong."""
    source = native_source(file)
    found = source and read_range(source, 0, file.stat.size, False)
    if not found or not len(found[1]):
        return None
    data, payloads, edges, _, digest = found
    if not file.matches(len(payloads), digest, data):
        return None
    return Block(data, edges[:-1], edges[1:], file.name, 0, 0, payloads)


def _inflated_source(table: BlockTable, high: int) -> Source:
    """Inflate a block at a time, so that each is copied only once, while it is in the cache."""
    inflated = functools.lru_cache(1)(table.read)

    def read(offset: int, size: int) -> Iterator[Array]:
        end = offset + size
        for start in range(offset - offset % BLOCK_BYTES, end, BLOCK_BYTES):
            wanted = min(max(end, high + _OVERHANG_BYTES) - start, BLOCK_BYTES)
            yield inflated(start, wanted)[max(offset - start, 0) : end - start]

    return read, table.size, 0


def parallel_blocks(
    file: RecordFile, origin: Source | BlockTable, workers: Workers
) -> Generator[Block, None, None]:
    """Yield the records that `RecordFile.blocks` does, in blocks of other sizes.

    Args:
        origin: The `native_source` of a plain file, or the block table of a gzip file.
    """
    size = origin.size if isinstance(origin, BlockTable) else file.stat.size

    def read(low: int, start: int | None = None) -> tuple[Block, int] | None:
        high = min(low + RANGE_BYTES, size)
        try:
            source = _inflated_source(origin, high) if isinstance(origin, BlockTable) else origin
            found = read_range(source, start or low, high, start is None and low > 0)
        except TableMismatch:
            return None
        if found is None or not len(found[1]):
            return None
        data, payloads, edges, offset, digest = found
        return Block(data, edges[:-1], edges[1:], file.name, offset, None, payloads), digest

    file.check()
    offset = count = digest = 0
    lows = range(0, size, RANGE_BYTES)
    parts = ((low, min(low + RANGE_BYTES, size)) for low in lows)
    ready = parts if isinstance(origin, BlockTable) else fetched(origin, parts)
    results = workers.map(lambda part: read(part[0]), ready, depth=workers.count + 3)
    for low, result in zip(lows, results):
        if offset >= min(low + RANGE_BYTES, size):  # the range lies inside one record
            continue
        if result is None or result[0].offset != offset:
            result = read(low, offset)
        if result is None:
            break
        block, range_digest = result
        yield block._replace(first=count)
        digest = framing.joined_crc(digest, range_digest, 4 * len(block.starts))
        offset, count = block.offset + int(block.ends[-1]), count + len(block.starts)
        del block, result
    if offset != size or not file.matches(count, digest):
        yield from after(count, file.blocks())


def after(count: int, blocks: Iterable[Block]) -> Iterator[Block]:
    """Skip the first `count` records."""
    for block in blocks:
        if count < len(block.starts):
            yield block.slice(count)
        count = max(count - len(block.starts), 0)
