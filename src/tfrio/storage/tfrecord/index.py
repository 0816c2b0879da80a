"""The offset index of a file, kept in a cache folder.

    | "tfrioidx" | version: u32 | CRC32C of the rest: u32 | key: 32 bytes | (start, end): i64 ... |

The key is a hash of the file's name, size and version, so that an index is never found for
anything but the file it was made from.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterable

import numpy as np

from tfrio._core import framing
from tfrio.schema.ragged import Array
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.tfrecord.scan import Block, RecordFile
from tfrio.system import cache_folder

VERSION = 1
_HEADER = struct.Struct("<8sII32s")
_MAGIC = b"tfrioidx"


def _place(file: RecordFile, folder: str | None, salvaged: bool) -> tuple[str, bytes] | None:
    if not file.stat.version:  # nothing would show that the file has changed
        return None
    name = f"{file.name}\0{salvaged}".encode(errors="surrogatepass")
    key = hashlib.sha256(name + repr(tuple(file.stat)).encode()).digest()
    # Named for the file alone, so that a new index takes the place of a stale one.
    base = os.path.join(cache_folder(), "index") if folder is None else folder
    return os.path.join(base, hashlib.sha256(name).hexdigest()[:32] + ".index"), key


def build(blocks: Iterable[Block]) -> Array:
    """Each record's start and end."""
    pairs = [np.stack([block.starts, block.ends], axis=1) + block.offset for block in blocks]
    return np.concatenate([np.zeros((0, 2), np.int64), *pairs])


def save(file: RecordFile, folder: str | None, salvaged: bool, bounds: Array) -> None:
    """Keep an index, if there is somewhere to keep it."""
    if (place := _place(file, folder, salvaged)) is None:
        return
    path, key = place
    body = bounds.tobytes()
    with contextlib.suppress(OSError):
        LOCAL.make_folder(os.path.dirname(path))
        LOCAL.write(path, _HEADER.pack(_MAGIC, VERSION, framing.crc32c(body), key) + body)


def load(file: RecordFile, folder: str | None, salvaged: bool) -> Array | None:
    """The saved index, or None if it is missing, stale, damaged, or could not be this file's."""
    if (place := _place(file, folder, salvaged)) is None:
        return None
    path, key = place
    try:
        with open(path, "rb") as opened:
            magic, version, crc, found = _HEADER.unpack(opened.read(_HEADER.size))
            if (magic, version, found) != (_MAGIC, VERSION, key):
                return None
            is_plain = file.compression() is None
            limit = file.stat.size * (1 if is_plain else 1032)
            size = os.fstat(opened.fileno()).st_size - _HEADER.size
            if size % 16 or size > limit:  # a record takes as many bytes as its entry, or more
                return None
            body = opened.read(size)
    except (FileNotFoundError, NotADirectoryError, PermissionError, struct.error, MemoryError):
        return None
    if len(body) != size or framing.crc32c(body) != crc:
        return None
    bounds = np.frombuffer(body, np.int64).reshape(-1, 2)
    edges = np.concatenate([[0], bounds.reshape(-1)])
    if edges.min() < 0 or edges.max() > limit:
        return None
    gaps, sizes = np.diff(edges)[0::2], np.diff(edges)[1::2]
    if (gaps < 0).any() or (sizes < 16).any() or (sizes > framing.MAX_RECORD_BYTES + 16).any():
        return None
    if salvaged:
        return bounds
    if gaps.any() or (is_plain and edges[-1] != limit):
        return None
    return bounds if file.expected is None or file.expected.records == len(bounds) else None
