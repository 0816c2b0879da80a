"""The cache of remote files on a local disk, which the processes of one machine share.

    cache_dir/tfrio-cache-v1/<key>.data    a sparse copy of the file, filled a page at a time
    cache_dir/tfrio-cache-v1/<key>.pages   | seal: i64 | checksum of each page, or 0: u32 ... |
    cache_dir/tfrio-cache-v1/usage         | bytes in use: i64 | the same, inverted: i64 |

The key is a hash of the file's address, size and version, and each page's CRC32C covers the key
and the page's number too. A page is used only if it matches. So readers take no lock, nothing is
synced, and whatever a crash, a full disk or an eviction leaves behind is merely downloaded again.

The seal is the copy's time of modification when it was last found whole and correct. While that
holds, the copy may be read as a local file, by a reader that checks each record.

fsspec's caches promise none of this: they have no checksums, no limit and no locks.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import re
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from typing import IO, TypeAlias

import numpy as np

from tfrio import system
from tfrio._core import framing
from tfrio._core.memory import allocate
from tfrio.errors import warn
from tfrio.parallel import thread_map
from tfrio.progress import long_work
from tfrio.schema.ragged import Array

# Takes a start and an end, and returns exactly those bytes of one version of one file.
Fetch: TypeAlias = Callable[[int, int], bytes | memoryview]

VERSION = 1
PAGE_BYTES = 16 << 10
_SEAL, _USAGE = struct.Struct("<q"), struct.Struct("<qq")
_ENTRY = re.compile(r"([0-9a-f]{40})\.(data|pages)")
_DISK_BLOCK = 4096
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_SHARE_OF_DISK = 0.8  # of the space that is free, if no limit is given
_LOCK_SECONDS = 10  # after which a writer takes the holder for stopped, and stores nothing
_REST_SECONDS = 30  # before another attempt to store, when there was no room
_DOWNLOAD_BYTES, _DOWNLOADS_AT_ONCE, _DOWNLOAD_PATIENCE = 4 << 20, 4, 1800


def _opened(path: str) -> IO[bytes]:
    """Open a file for writing at any offset, without losing what is there."""
    return open(path, "r+b", opener=lambda p, flags: os.open(p, flags | os.O_CREAT, 0o600))


def _write_at(file: IO[bytes], offset: int, data: bytes | memoryview) -> None:
    file.seek(offset)
    file.write(data)


def _read_at(path: str, offset: int, buffer: Array) -> None:
    """Fill a buffer from a file. Unreadable bytes become zeros, which the checksums reject."""
    filled = 0
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(offset)
        filled = file.readinto(buffer.data)
    buffer[filled:] = 0


class Cache:
    """One dataset's use of a cache folder.

    To make room it evicts other datasets' files, least recently used first, and never its own:
    each epoch reads them all, so replacing one with another would only lose hits.
    """

    def __init__(self, folder: str, limit: int | None) -> None:
        self.folder = os.path.join(folder, f"tfrio-cache-v{VERSION}")
        with contextlib.suppress(OSError):
            if hasattr(os, "getuid") and os.stat(self.folder).st_uid != os.getuid():
                self.folder += f"-{os.getuid()}"  # each user of a shared cache_dir has their own
            os.chmod(self.folder, 0o700)  # release 0.2.0 made it with the umask
        self._limit = limit
        self._own: set[str] = set()  # the keys of this dataset
        self._lock = system.ProcessLock()
        self._resting_until = 0.0
        self._has_warned = False

    def make_folder(self) -> None:
        """Make the folder, which the user may delete at any time. Only its owner may enter it."""
        os.makedirs(self.folder, 0o700, exist_ok=True)

    def entry(self, identity: str, size: int, fetch: Fetch, name: str = "") -> Entry:
        """Return a file's entry. `identity` must change whenever its content does."""
        key = hashlib.sha256(f"{identity}\0{size}".encode(errors="surrogatepass")).hexdigest()[:40]
        self._own.add(key)
        return Entry(self, key, size, fetch, name)

    @property
    def limit(self) -> int:
        """The most bytes to use."""
        if self._limit is None:
            self.make_folder()
            used = sum(size for _, size in self._survey().values())
            self._limit = int(_SHARE_OF_DISK * (shutil.disk_usage(self.folder).free + used))
        return self._limit

    def add(self, *pieces: tuple[str, int, bytes | memoryview]) -> None:
        """Write each (path, offset, data) in order, if there is room. A failure only warns."""
        # Each file may grow by a block more than is written, and so may a list of extents.
        nbytes = sum(len(data) + _DISK_BLOCK for _, _, data in pieces) + _DISK_BLOCK
        lock = system.FileLock(os.path.join(self.folder, "lock"))
        with self._lock:
            if time.time() < self._resting_until:
                return
            try:
                self.make_folder()
                if lock.acquire(_LOCK_SECONDS) and self._reserve(nbytes):
                    for path, offset, data in pieces:
                        with _opened(path) as file:
                            _write_at(file, offset, data)
                    return
            except OSError as error:
                if not self._has_warned:
                    self._has_warned = True
                    cure = "; set a lower cache_limit" * (error.errno in _DISK_FULL)
                    warn(f"cannot add to the cache, so more is downloaded again: {error}{cure}")
            finally:
                lock.release()
            self._resting_until = time.time() + _REST_SECONDS

    def _reserve(self, nbytes: int) -> bool:
        """Count bytes before they are written, so that a crash never leaves the count too low."""
        with _opened(os.path.join(self.folder, "usage")) as file:
            used, inverted = _USAGE.unpack(file.read(_USAGE.size).ljust(_USAGE.size, b"\0"))
            if used != ~inverted or not 0 <= used <= self.limit - nbytes:
                used = self._evict(nbytes)
            fits = used + nbytes <= self.limit
            used += nbytes * fits
            _write_at(file, 0, _USAGE.pack(used, ~used))
        return bool(fits)

    def _survey(self) -> dict[str, tuple[float, int]]:
        """Return each entry's time of last use, and its size on the disk."""
        entries: dict[str, tuple[float, int]] = {}
        for name in os.listdir(self.folder):
            if match := _ENTRY.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):
                    found = os.stat(os.path.join(self.folder, name))
                    used, size = entries.get(match[1], (0, 0))
                    size += found.st_blocks * 512 if hasattr(found, "st_blocks") else found.st_size
                    entries[match[1]] = max(used, found.st_mtime), size
        return entries

    def _evict(self, nbytes: int) -> int:
        """Make room if there is too little, and return the bytes that are then in use."""
        entries = self._survey()
        used = _DISK_BLOCK + sum(size for _, size in entries.values())
        # Some is spare, so that the folder is not listed for every write.
        goal = self.limit - nbytes - self.limit // 64
        for key in sorted(entries, key=lambda key: (key in self._own, entries[key])):
            if used <= (self.limit if key in self._own else goal):  # the limit may have been cut
                break
            for suffix in (".pages", ".data"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.folder, key + suffix))
            used -= entries[key][1]
        return used


class Entry:
    """The cached pages of one version of one remote file."""

    def __init__(self, cache: Cache, key: str, size: int, fetch: Fetch, name: str) -> None:
        self.cache, self.size, self._name, self._fetch = cache, size, name, fetch
        self._stem = os.path.join(cache.folder, key)
        self.data_path = self._stem + ".data"  # the local copy, which may have holes
        self._pages_path = self._stem + ".pages"
        self.whole_bytes = size + size // PAGE_BYTES * 4 + 4 * _DISK_BLOCK  # the room for all of it
        self._seed = framing.crc32c(key.encode())
        self._touched = 0.0

    def _checksums(self, first: int, data: Array) -> Array:
        pages = range(0, len(data), PAGE_BYTES)
        crcs = [
            framing.crc32c(data[at : at + PAGE_BYTES], (self._seed + number) & 0xFFFFFFFF) or 1
            for number, at in enumerate(pages, first)
        ]
        return np.array(crcs, "<u4")

    def read(self, start: int, end: int, only_stored: bool = False) -> memoryview:
        """Read a range of the file. Pages that are missing or damaged are fetched, and stored."""
        first, stop = start // PAGE_BYTES, -(-end // PAGE_BYTES)
        low = first * PAGE_BYTES
        data = allocate(min(stop * PAGE_BYTES, self.size) - low)
        stored = np.empty(stop - first, "<u4")
        _read_at(self._pages_path, _SEAL.size + 4 * first, stored.view(np.uint8))
        good = stored != 0
        if good.any():
            _read_at(self.data_path, low, data)
            good = stored == self._checksums(first, data)
            self._touch()
        edges = [0, *(np.flatnonzero(good[1:] != good[:-1]) + 1).tolist(), len(good)]
        for a, b in itertools.pairwise(edges):
            if not good[a]:
                if only_stored:
                    raise FileNotFoundError(f"bytes {start} to {end} are not all in the cache")
                pages, offset = data[a * PAGE_BYTES : b * PAGE_BYTES], low + a * PAGE_BYTES
                pages[:] = np.frombuffer(self._fetch(offset, offset + len(pages)), np.uint8)
                crcs, at = self._checksums(first + a, pages).tobytes(), _SEAL.size + 4 * (first + a)
                self.cache.add((self.data_path, offset, pages.data), (self._pages_path, at, crcs))
        return data[start - low : end - low].data

    def _touch(self) -> None:
        if abs(time.time() - self._touched) > 60:
            self._touched = time.time()
            with contextlib.suppress(OSError):
                os.utime(self._pages_path)

    def _sealed_time(self) -> int | None:
        """Return the copy's time of modification, if the seal says that the copy is whole."""
        seal = np.empty(_SEAL.size, np.uint8)
        _read_at(self._pages_path, 0, seal)
        with contextlib.suppress(OSError):
            found = os.stat(self.data_path)
            if (found.st_size, found.st_mtime_ns) == (self.size, _SEAL.unpack(seal.data)[0]):
                self._touch()
                return found.st_mtime_ns
        return None

    def download(self) -> int | None:
        """Complete the copy. Return its time of modification, or None if it cannot be whole."""
        if (modified := self._sealed_time()) is not None:
            return modified
        with contextlib.suppress(OSError):
            self.cache.make_folder()
        with system.taking_turns(self._stem + ".lock", _DOWNLOAD_PATIENCE):
            if self._sealed_time() is None:
                with long_work(f"Caching {self._name}", self.size) as advance:
                    for nbytes in self._read_all(only_stored=False):
                        advance(0, nbytes)
                with contextlib.suppress(OSError):
                    modified = os.stat(self.data_path).st_mtime_ns
                    sum(self._read_all(only_stored=True))
                    with open(self._pages_path, "r+b") as file:
                        _write_at(file, 0, _SEAL.pack(modified))
            return self._sealed_time()

    def _read_all(self, only_stored: bool) -> Iterator[int]:
        def read(start: int) -> int:
            return len(self.read(start, min(start + _DOWNLOAD_BYTES, self.size), only_stored))

        return thread_map(read, range(0, self.size, _DOWNLOAD_BYTES), _DOWNLOADS_AT_ONCE)
