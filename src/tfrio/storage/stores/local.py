"""The local disk, and files that the user has already opened."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os
import stat as modes
from collections.abc import Collection
from typing import IO, Any

from tfrio import system
from tfrio.errors import FileGoneError
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import ByteReader, Stat, Store, Upload, changed

_COPY_BYTES = 1 << 20  # small enough to stay in the processor's cache
_BUFFERED = (io.BufferedWriter, io.BufferedRandom, io.BytesIO)


def _stat(found: os.stat_result) -> Stat:
    identity = f"{found.st_ino}-{found.st_ctime_ns}"
    return Stat(found.st_size, str(found.st_mtime_ns), modes.S_ISDIR(found.st_mode), identity)


def _listed(path: str) -> Stat | None:
    # A broken link stays in the listing, so that reading it fails and is not passed over.
    for look in (os.stat, os.lstat):
        try:
            return _stat(look(path))
        except FileNotFoundError:
            continue
    return None


def _fill(file: Any, buffer: Array) -> bool:
    """Read until the buffer is full. Return False if the file ends first."""
    view = memoryview(buffer)  # type: ignore[arg-type]
    while len(view):
        if hasattr(file, "readinto"):
            count = file.readinto(view)
        else:
            data = file.read(len(view))
            count = len(data)
            view[:count] = data
        if not count:
            return False
        view = view[count:]
    return True


def _write_all(file: Any, data: Any) -> None:
    view = memoryview(data)
    while len(view):
        count = file.write(view)
        if count is None:
            raise BlockingIOError(errno.EAGAIN, "the file must be in blocking mode")
        view = view[count:]


class _LocalReader(ByteReader):
    # Not a memory map: a file that shrinks must give an error, not a signal. And opened for each
    # read, so that a shuffle over thousands of files holds no descriptors.
    def __init__(self, path: str, stat: Stat) -> None:
        self._path, self._stat = path, stat

    def read_into(self, buffer: Array, offset: int) -> None:
        try:
            file = io.FileIO(self._path)
        except FileNotFoundError:
            raise FileGoneError.of(self._path) from None
        with file:
            if offset:
                file.seek(offset)
            is_full, found = _fill(file, buffer), os.fstat(file.fileno())
        if not is_full or (found.st_size, str(found.st_mtime_ns)) != self._stat[:2]:
            raise changed(self._path, offset)


class _LocalUpload(Upload):
    # Unbuffered, so that a forked child has nothing to flush into the file when it ends.
    def __init__(self, path: str, fsync: bool) -> None:
        self._path, self._fsync = path, fsync
        self._file: io.FileIO | None = None

    def _opened(self) -> io.FileIO:
        if self._file is None:
            self._file = io.FileIO(self._path, "x")
        return self._file

    def write(self, data: Any) -> None:
        _write_all(self._opened(), data)

    def close(self) -> None:
        with self._opened() as file:
            if self._fsync:
                system.sync_file(file.fileno())

    def discard(self) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


class LocalStore(Store):
    """The local disk."""

    def __reduce__(self) -> str:
        return "LOCAL"

    def split(self, path: str) -> tuple[str, str]:
        return os.path.split(path)

    def join(self, folder: str, name: str) -> str:
        return folder + name if folder.endswith(os.sep) else folder + os.sep + name

    def stat(self, path: str) -> Stat | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not modes.S_ISREG(found.st_mode) and not modes.S_ISDIR(found.st_mode):
            raise OSError(f"{path} is a pipe or a device; open it, and pass the open file instead")
        return _stat(found)

    def list(self, folder: str, prefix: str = "") -> dict[str, Stat]:
        names = (name for name in self.names(folder) if name.startswith(prefix))
        return {name: stat for name in names if (stat := _listed(self.join(folder, name)))}

    def names(self, folder: str, most: int | None = None) -> Collection[str]:
        try:
            if most is None:
                return os.listdir(folder)
            with os.scandir(folder) as entries:
                return [entry.name for entry in itertools.islice(entries, most)]
        except (FileNotFoundError, NotADirectoryError):
            return ()

    def glob(self, pattern: str) -> dict[str, Stat]:
        import glob

        # Folders that exist as written are not patterns, whatever brackets they hold.
        literal = os.path.dirname(pattern)
        while not os.path.isdir(literal) and literal != os.path.dirname(literal):
            literal = os.path.dirname(literal)
        paths = glob.glob(glob.escape(literal) + pattern[len(literal) :], recursive=True)
        return {path: stat for path in paths if (stat := _listed(path))}

    def read(self, path: str) -> bytes:
        with io.FileIO(path) as file:
            return file.readall()

    def open(self, path: str, stat: Stat, read_ahead: bool = False) -> ByteReader:
        return _LocalReader(path, stat)

    def write(self, path: str, data: bytes, fsync: bool | None = False) -> None:
        fsync = os.path.exists(path) if fsync is None else fsync
        self.write_pieces(path, [data], fsync)
        if fsync:
            self.sync(os.path.dirname(path))

    def touch(self, path: str) -> None:
        io.FileIO(path, "w").close()

    def create(self, path: str, fsync: bool = False) -> Upload:
        return _LocalUpload(path, fsync)

    def move(self, source: str, target: str) -> None:
        try:
            os.replace(source, target)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
                raise
            raise OSError(
                error.errno,
                f"cannot write {target}: its file system cannot rename files, which a safe write "
                "needs; if it is a mounted bucket, pass the bucket's URL, such as s3://bucket/...",
            ) from None

    def check_writable(self, path: str) -> None:
        # Mountpoint for S3 can rename in some kinds of bucket only, so there it is tried.
        if system.is_on_mountpoint(path):
            self.make_folder(os.path.dirname(path))
            probe = self.join(os.path.dirname(path), f".tfrio-{os.urandom(6).hex()}")
            self.write(probe, b"")
            self.remove(probe)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def make_folder(self, path: str) -> None:
        try:
            os.makedirs(path, exist_ok=True)
        except FileExistsError as error:  # which callers would take for "the output exists"
            if not modes.S_ISDIR(os.stat(error.filename).st_mode):
                raise NotADirectoryError(f"{error.filename} is not a folder") from None
            os.makedirs(path, exist_ok=True)

    def prune(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(folder)

    def copy_access(self, model: str, path: str) -> None:
        system.copy_access(model, path)

    def sync(self, folder: str) -> None:
        system.sync_folder(folder)


LOCAL = LocalStore()


class OpenFile(ByteReader, Upload):
    """A binary file that the user opened, from its current position on. It is never closed."""

    def __init__(self, file: IO[bytes]) -> None:
        if isinstance(file, io.TextIOBase):
            raise TypeError("the file must be open in binary mode")
        name = getattr(file, "name", None)
        self.name = name if isinstance(name, str) and "://" not in name else "<open file>"
        self._file = file
        self._lock = system.ProcessLock()
        self._start = 0

    def measure(self) -> Stat:
        """Get ready to read. A pipe is copied to a temporary file, as reading may go back."""
        if not (hasattr(self._file, "seekable") and self._file.seekable()):
            import shutil
            import tempfile
            import weakref

            copy = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, copy.close)
            shutil.copyfileobj(self._file, copy)
            copy.seek(0)
            self._file = copy
        self._start = self._file.tell()
        self._file.seek(0, os.SEEK_END)
        return Stat(self._file.tell() - self._start, "")

    def read_into(self, buffer: Array, offset: int) -> None:
        with self._lock:
            self._file.seek(self._start + offset)
            if not _fill(self._file, buffer):
                raise changed(self.name, offset)

    def write(self, data: Any) -> None:
        if isinstance(self._file, io.RawIOBase) or type(self._file) in _BUFFERED:
            _write_all(self._file, data)
            return
        view = memoryview(data)
        for start in range(0, len(view), _COPY_BYTES):  # many file-like objects take only bytes
            self._file.write(bytes(view[start : start + _COPY_BYTES]))

    def publish(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
