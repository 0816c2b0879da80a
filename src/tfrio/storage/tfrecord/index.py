"""The offset index of a file: where each record starts and ends in the uncompressed stream.

    | "tfrioidx" | version: u32 | CRC32C of the rest: u32 | key: 32 bytes | (start, end): i64 ... |

An index is kept in the user's cache folder or in a folder of their choice, and is memory-mapped,
so the processes of one machine share its pages. The key is a hash of the file's name, size and
version, so that an index is never found for anything but the file it was made from.

An index in a remote folder is downloaded to the cache folder, and mapped from there.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from tfrio import system
from tfrio._core import framing
from tfrio.errors import warn
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.tfrecord.inflate import LARGEST_RATIO, read_at
from tfrio.storage.tfrecord.scan import Block, RecordFile

VERSION = 1
CACHE_LIMIT_BYTES = 4 << 30
_HEADER = struct.Struct("<8sII32s")
_MAGIC = b"tfrioidx"
_ENTRY_BYTES = 16
_CHUNK_BYTES = 1 << 20
_LARGEST_UNMAPPED = 1 << 14  # a process may have only so many mappings
_SMALLEST_CHARGE = 1 << 16  # for each file in the cache, which bounds their number too
_PATIENCE_SECONDS = 1800  # for another process that is building the same index


def load(file: RecordFile, folder: Location | None, salvaged: bool) -> Array | None:
    """Open the saved index. Return None if it is missing, stale, damaged or another file's.

    Args:
        folder: Where indexes are kept, local or remote. None is the user's cache folder.
        salvaged: Whether the index is of the records that are intact, with gaps for damage.

    Returns:
        A read-only int64 array, with a row of (start, end) for each record.
    """
    edges = _SavedArray(file, folder, salvaged).load()
    return None if edges is None else edges.reshape(-1, 2)


def obtain(
    file: RecordFile, folder: Location | None, salvaged: bool, blocks: Callable[[], Iterable[Block]]
) -> Array:
    """Open the index as `load` does, or else build it from `blocks()` and try to save it."""
    return _SavedArray(file, folder, salvaged).obtain(lambda: build(blocks())).reshape(-1, 2)


def derived(
    file: RecordFile, folder: Location | None, salvaged: bool, label: str, make: Callable[[], Array]
) -> Array:
    """Open the flat int64 array that is saved under this label, or else make it and save it."""
    return _SavedArray(file, folder, salvaged, label).obtain(lambda: [make().astype(np.int64)])


def build(blocks: Iterable[Block]) -> Iterator[Array]:
    """Yield the index's rows, a block at a time."""
    for block in blocks:
        yield np.stack([block.starts, block.ends], axis=1) + block.offset


class _SavedArray:
    """One file's index, or with a label another array about the file, and where it is kept."""

    def __init__(
        self, file: RecordFile, folder: Location | None, salvaged: bool, label: str = ""
    ) -> None:
        self._file, self._salvaged, self._label = file, salvaged, label
        remote = folder if folder is not None and folder.store.is_remote else None
        name, version = f"{file.name}\0{salvaged}", repr(tuple(file.stat))
        if remote and (shard := file.expected) and shard.size == file.stat.size and not salvaged:
            # Machines that each have a copy of the file agree on its content, but not on its inode.
            name, version = f"{shard.name}\0{shard.size}\0{shard.fingerprint}\0{shard.tail}", ""
        # With neither a version nor a manifest, nothing would show that the file has changed.
        self._can_be_saved = bool(file.stat.version or not version)
        name += label and f"\0{label}"
        self._key = _hash(name + version)
        # Machines that share the folder may each have their own file at one path, so the name says
        # which. A remote file is the same for all, and its new index replaces a stale one.
        own_name = _file_name(name if file.is_remote else name + version)
        self._shared = None if remote is None else remote / own_name
        self._is_cached = folder is None or remote is not None  # and so ours to prune
        cache = os.path.join(system.cache_folder(), "index")
        self._folder = cache if folder is None or remote else folder.path
        # The second name is the one that releases up to 0.2.0 used.
        names = [_file_name(str(self._shared))] if remote else [own_name, _file_name(name)]
        self._paths = [os.path.join(self._folder, each) for each in names]

    def load(self) -> Array | None:
        """Open the array, if it has been saved here or in the remote folder."""
        if not self._can_be_saved:
            return None
        if (found := self._open()) is not None or self._shared is None:
            return found
        with system.taking_turns(self._paths[0] + ".lock", _PATIENCE_SECONDS):
            return self._open_or_download()

    def obtain(self, parts: Callable[[], Iterable[Array]]) -> Array:
        """Let one of the processes that share a local folder build the array, while others wait.

        Machines that share a remote folder may each build it, and then they save the same bytes.
        """
        if not self._can_be_saved:
            with self._built(parts()) as scratch:
                return _mapped(scratch)
        if (found := self._open()) is not None:
            return found
        with system.taking_turns(self._paths[0] + ".lock", _PATIENCE_SECONDS):
            if (found := self._open_or_download()) is not None:
                return found
            with self._built(parts()) as scratch:
                # On NFS, replacing a copy that another machine has just mapped would crash it.
                if (found := self._open()) is not None:
                    return found
                self._share(scratch)
                return self._keep(scratch)

    def _open(self) -> Array | None:
        for path in self._paths:
            # The errors include that for a file which another machine has replaced on NFS.
            with contextlib.suppress(OSError), open(path, "rb") as opened:
                if self._is_valid(opened):
                    if self._is_cached:
                        with contextlib.suppress(OSError):
                            os.utime(path)  # pruning goes by the time of last use
                    return _mapped(opened)
        return None

    def _open_or_download(self) -> Array | None:
        found, shared = self._open(), self._shared
        if found is not None or shared is None:
            return found
        with contextlib.suppress(OSError):
            stat = shared.stat()
            if stat is None or stat.size > _HEADER.size + self._largest_size():
                return None
            with RecordFile(shared, stat).open(read_ahead=True) as source, self._scratch() as copy:
                for start in range(0, stat.size, _CHUNK_BYTES):
                    copy.write(read_at(source, start, min(_CHUNK_BYTES, stat.size - start)).data)
                if self._is_valid(copy):
                    return self._keep(copy)
        return None

    def _largest_size(self) -> int:
        """Bound the uncompressed size, and so the index's: no record is shorter than its entry."""
        return self._file.stat.size * (1 if self._file.compression() is None else LARGEST_RATIO)

    def _is_valid(self, opened: IO[bytes]) -> bool:
        """Check the whole array. It is read in chunks, since touching its mapping would load it."""
        size = opened.seek(0, os.SEEK_END) - _HEADER.size
        if size < 0 or size % (8 if self._label else _ENTRY_BYTES):
            return False
        opened.seek(0)
        magic, version, wanted_crc, key = _HEADER.unpack(opened.read(_HEADER.size))
        if (magic, version, key) != (_MAGIC, VERSION, self._key):
            return False
        if size > (limit := self._largest_size()):
            return False
        crc = end = 0
        for chunk in _chunks(opened, _HEADER.size):
            crc = framing.crc32c(chunk, crc)
            if self._label:
                continue
            edges = np.frombuffer(chunk, np.int64)
            steps = np.diff(edges, prepend=end)
            gaps, sizes, end = steps[0::2], steps[1::2], int(edges[-1])
            has_bad_gap = gaps.min() < 0 if self._salvaged else gaps.any()
            if edges.min() < 0 or edges.max() > limit or has_bad_gap:
                return False
            if sizes.min() < 16 or sizes.max() > framing.MAX_RECORD_BYTES + 16:
                return False
        if crc != wanted_crc or self._salvaged or self._label:
            return bool(crc == wanted_crc)
        is_whole, shard = limit != self._file.stat.size or end == limit, self._file.expected
        return is_whole and (shard is None or shard.records == size // _ENTRY_BYTES)

    def _scratch(self) -> IO[bytes]:
        """Open a nameless file, so that a build that is killed leaves nothing behind."""
        import tempfile

        with contextlib.suppress(OSError):
            return tempfile.TemporaryFile(dir=self._folder)
        return tempfile.TemporaryFile()

    @contextlib.contextmanager
    def _built(self, parts: Iterable[Array]) -> Iterator[IO[bytes]]:
        """Write the array and its header to a scratch file."""
        with self._scratch() as scratch:
            crc = 0
            scratch.seek(_HEADER.size)
            for part in parts:
                content = part.tobytes()
                crc = framing.crc32c(content, crc)
                scratch.write(content)
            scratch.seek(0)
            scratch.write(_HEADER.pack(_MAGIC, VERSION, crc, self._key))
            scratch.flush()
            yield scratch

    def _keep(self, scratch: IO[bytes]) -> Array:
        """Save the array on the local disk and map it there, or else map the scratch file."""
        with contextlib.suppress(OSError):
            _copy(scratch, Location(LOCAL, self._paths[0]))
            # Listing the cache for each of thousands of small indexes would take quadratic time.
            # So the key draws lots, and the cache is pruned about once for each 1/64 of its limit.
            charge = max(scratch.seek(0, os.SEEK_END), _SMALLEST_CHARGE)
            lot = int.from_bytes(self._key[:4]) / 2**32
            if self._is_cached and lot < 64 * charge / CACHE_LIMIT_BYTES:
                _prune(Location(LOCAL, self._paths[0]))
        found = self._open()
        return _mapped(scratch) if found is None else found

    def _share(self, scratch: IO[bytes]) -> None:
        try:
            if self._shared is not None:
                _copy(scratch, self._shared)
        except OSError as error:
            warn(f"the index could not be saved in index_dir, so others will build it too: {error}")


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _file_name(text: str) -> str:
    return _hash(text).hex()[:32] + ".index"


def _chunks(opened: IO[bytes], start: int) -> Iterator[bytes]:
    opened.seek(start)
    return iter(lambda: opened.read(_CHUNK_BYTES), b"")


def _mapped(opened: IO[bytes]) -> Array:
    size = opened.seek(0, os.SEEK_END)
    if size > _LARGEST_UNMAPPED:
        content = system.map_for_reading(opened.fileno(), size)
    else:
        opened.seek(0)
        content = memoryview(opened.read(size))
    return np.frombuffer(content, np.int64, offset=_HEADER.size)


def _copy(scratch: IO[bytes], target: Location) -> None:
    """Replace `target` all at once: others may have mapped it, or be downloading it."""
    target.store.make_folder(target.parent.path)
    target.store.write_pieces(target.path, _chunks(scratch, 0))


def _prune(newest: Location) -> None:
    """Remove the indexes that were used longest ago. A mapping outlives its file's name."""
    listing = newest.parent.list()
    names = [name for name in listing if name.endswith((".index", ".tmp"))]
    total = 0
    for name in sorted(names, key=lambda name: int(listing[name].version), reverse=True):
        total += max(listing[name].size, _SMALLEST_CHARGE)
        if total > CACHE_LIMIT_BYTES and name != newest.name:
            with contextlib.suppress(OSError):
                (newest.parent / name).remove()
