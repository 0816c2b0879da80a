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
from typing import IO, NamedTuple

import numpy as np

from tfrio import system
from tfrio._core import framing
from tfrio.errors import warn
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.tfrecord.inflate import read_at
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


class _Place(NamedTuple):
    """Where one file's index, or another array about the file, is kept."""

    file: RecordFile
    salvaged: bool
    label: str  # empty for the index
    path: str  # on the local disk
    key: bytes
    is_cached: bool  # in the cache folder, which is ours to prune
    shared: Location | None  # the copy in a remote folder
    old_path: str | None = None  # where releases up to 0.2.0 kept it


def load(file: RecordFile, folder: Location | None, salvaged: bool) -> Array | None:
    """Open the saved index. Return None if it is missing, stale, damaged or another file's.

    Args:
        folder: Where indexes are kept, local or remote. None is the user's cache folder.
        salvaged: Whether the index is of the records that are intact, with gaps for damage.

    Returns:
        A read-only int64 array, with a row of (start, end) for each record.
    """
    place = _place(file, folder, salvaged)
    if place is None:
        return None
    edges = _open(place)
    if edges is None and place.shared is not None:
        with _one_at_a_time(place):
            edges = _open_or_download(place)
    return None if edges is None else edges.reshape(-1, 2)


def obtain(
    file: RecordFile, folder: Location | None, salvaged: bool, blocks: Callable[[], Iterable[Block]]
) -> Array:
    """Open the index as `load` does, or else build it from `blocks()` and try to save it."""
    return _obtain(_place(file, folder, salvaged), lambda: build(blocks())).reshape(-1, 2)


def derived(
    file: RecordFile, folder: Location | None, salvaged: bool, label: str, make: Callable[[], Array]
) -> Array:
    """Open the flat int64 array that is saved under this label, or else make it and save it."""
    return _obtain(_place(file, folder, salvaged, label), lambda: [make().astype(np.int64)])


def _obtain(place: _Place | None, parts: Callable[[], Iterable[Array]]) -> Array:
    """Let one of the processes that share a local folder build the array, while the others wait.

    Machines that share a remote folder may each build it, and then they save the same bytes.
    """
    if place is not None and (found := _open(place)) is not None:
        return found
    with _one_at_a_time(place):
        if place is not None and (found := _open_or_download(place)) is not None:
            return found
        with _scratch_file(place) as scratch:
            _write(scratch, parts(), place.key if place else b"")
            if place is not None:
                # On NFS, replacing a copy that another machine has just mapped would crash it.
                if (found := _open(place)) is None:
                    _keep(scratch, place)
                    _share(scratch, place)
                    found = _open(place)
                if found is not None:
                    return found
            return _mapped(scratch)


def build(blocks: Iterable[Block]) -> Iterator[Array]:
    """Yield the index's rows, a block at a time."""
    for block in blocks:
        yield np.stack([block.starts, block.ends], axis=1) + block.offset


def _place(
    file: RecordFile, folder: Location | None, salvaged: bool, label: str = ""
) -> _Place | None:
    remote = folder if folder is not None and folder.store.is_remote else None
    name, version = f"{file.name}\0{salvaged}", repr(tuple(file.stat))
    if remote and (shard := file.expected) and shard.size == file.stat.size and not salvaged:
        # Machines that each have a copy of the file agree on its content, but not on its inode.
        name, version = f"{shard.name}\0{shard.size}\0{shard.fingerprint}\0{shard.tail}", ""
    elif not file.stat.version:  # nothing would show that the file has changed
        return None
    name += label and f"\0{label}"
    key, cache = _hash(name + version), os.path.join(system.cache_folder(), "index")
    # Machines that share the folder may each have their own file at one path, so the name says
    # which. A remote file is the same for all, and its new index takes the place of a stale one.
    own_name = _file_name(name if file.is_remote else name + version)
    if remote is not None:
        shared = remote / own_name
        path = os.path.join(cache, _file_name(str(shared)))
        return _Place(file, salvaged, label, path, key, True, shared)
    base = cache if folder is None else folder.path
    path, old_path = os.path.join(base, own_name), os.path.join(base, _file_name(name))
    return _Place(file, salvaged, label, path, key, folder is None, None, old_path)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _file_name(text: str) -> str:
    return _hash(text).hex()[:32] + ".index"


@contextlib.contextmanager
def _one_at_a_time(place: _Place | None) -> Iterator[None]:
    """Take the lock if possible. It only avoids repeated work, so go on without it otherwise."""
    if place is None:
        yield
        return
    lock = system.FileLock(place.path + ".lock")
    try:
        with contextlib.suppress(OSError):
            lock.acquire(_PATIENCE_SECONDS)
        yield
    finally:
        lock.release()


def _open(place: _Place) -> Array | None:
    for path in filter(None, (place.path, place.old_path)):
        try:
            with open(path, "rb") as opened:
                if not _is_valid(opened, place):
                    continue
                found = _mapped(opened)
        except OSError:  # among them, a file that another machine has replaced on NFS
            continue
        if place.is_cached:
            with contextlib.suppress(OSError):
                os.utime(path)  # pruning goes by the time of last use
        return found
    return None


def _open_or_download(place: _Place) -> Array | None:
    found = _open(place)
    if found is not None or place.shared is None:
        return found
    with contextlib.suppress(OSError):
        stat = place.shared.stat()
        if stat is None or stat.size > _HEADER.size + _largest_size(place.file):
            return None
        source = place.shared.store.open(place.shared.path, stat, read_ahead=True)
        with contextlib.closing(source), _scratch_file(place) as scratch:
            for offset in range(0, stat.size, _CHUNK_BYTES):
                scratch.write(read_at(source, offset, min(_CHUNK_BYTES, stat.size - offset)).data)
            if _is_valid(scratch, place):
                _keep(scratch, place)
                found = _open(place)
                return _mapped(scratch) if found is None else found
    return None


def _largest_size(file: RecordFile) -> int:
    """Bound the uncompressed size, and so the index's: no record is shorter than its entry."""
    return file.stat.size * (1 if file.compression() is None else 1032)


def _chunks(opened: IO[bytes], start: int) -> Iterator[bytes]:
    opened.seek(start)
    return iter(lambda: opened.read(_CHUNK_BYTES), b"")


def _is_valid(opened: IO[bytes], place: _Place) -> bool:
    """Check the whole index. It is read in chunks, since touching its mapping would load it."""
    file, salvaged, size = place.file, place.salvaged, opened.seek(0, os.SEEK_END) - _HEADER.size
    if size < 0 or size % (8 if place.label else _ENTRY_BYTES):
        return False
    opened.seek(0)
    magic, version, wanted_crc, found_key = _HEADER.unpack(opened.read(_HEADER.size))
    if (magic, version, found_key) != (_MAGIC, VERSION, place.key):
        return False
    limit = _largest_size(file)
    if size > limit:
        return False
    crc = end = 0
    for chunk in _chunks(opened, _HEADER.size):
        crc = framing.crc32c(chunk, crc)
        if place.label:
            continue
        edges = np.frombuffer(chunk, np.int64)
        steps = np.diff(edges, prepend=end)
        gaps, sizes = steps[0::2], steps[1::2]
        if edges.min() < 0 or edges.max() > limit or (gaps.min() < 0 if salvaged else gaps.any()):
            return False
        if sizes.min() < 16 or sizes.max() > framing.MAX_RECORD_BYTES + 16:
            return False
        end = int(edges[-1])
    if crc != wanted_crc or salvaged or place.label:
        return bool(crc == wanted_crc)
    is_whole = limit != file.stat.size or end == limit
    return is_whole and (file.expected is None or file.expected.records == size // _ENTRY_BYTES)


def _mapped(opened: IO[bytes]) -> Array:
    size = opened.seek(0, os.SEEK_END)
    if size > _LARGEST_UNMAPPED:
        content = system.map_for_reading(opened.fileno(), size)
    else:
        opened.seek(0)
        content = memoryview(opened.read(size))
    return np.frombuffer(content, np.int64, offset=_HEADER.size)


def _scratch_file(place: _Place | None) -> IO[bytes]:
    """Open a nameless file, so that a build that is killed leaves nothing behind."""
    import tempfile

    if place is not None:
        with contextlib.suppress(OSError):
            return tempfile.TemporaryFile(dir=os.path.dirname(place.path))
    return tempfile.TemporaryFile()


def _write(scratch: IO[bytes], rows: Iterable[Array], key: bytes) -> None:
    crc = 0
    scratch.seek(_HEADER.size)
    for part in rows:
        content = part.tobytes()
        crc = framing.crc32c(content, crc)
        scratch.write(content)
    scratch.seek(0)
    scratch.write(_HEADER.pack(_MAGIC, VERSION, crc, key))
    scratch.flush()


def _copy(scratch: IO[bytes], target: Location) -> None:
    """Replace `target` all at once: others may have mapped it, or be downloading it."""
    store = target.store
    store.make_folder(target.parent.path)
    staged = target.path if store.hides_uploads else f"{target.path}.{os.urandom(6).hex()}.tmp"
    upload = store.create(staged)
    try:
        for chunk in _chunks(scratch, 0):
            upload.write(chunk)
        upload.close()
        upload.publish()
        if staged != target.path:
            store.move(staged, target.path)
            store.remove(staged)
    except BaseException:
        upload.discard()
        raise


def _keep(scratch: IO[bytes], place: _Place) -> None:
    with contextlib.suppress(OSError):
        _copy(scratch, Location(LOCAL, place.path))
        # Listing the cache for each of thousands of small indexes would take quadratic time. So
        # the key draws lots, and the cache is pruned about once for each 1/64 of its limit.
        charge = max(scratch.seek(0, os.SEEK_END), _SMALLEST_CHARGE)
        lot = int.from_bytes(place.key[:4]) / 2**32
        if place.is_cached and lot < 64 * charge / CACHE_LIMIT_BYTES:
            _prune(Location(LOCAL, place.path))


def _share(scratch: IO[bytes], place: _Place) -> None:
    if place.shared is not None:
        try:
            _copy(scratch, place.shared)
        except OSError as error:
            warn(f"the index could not be saved in index_dir, so others will build it too: {error}")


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
