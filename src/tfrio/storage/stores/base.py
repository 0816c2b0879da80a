"""`Store`, the interface of a file system, and `Location`, a path in one."""

from __future__ import annotations

import abc
import functools
import io
import os
import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from tfrio.errors import CorruptRecordError, whole_number
from tfrio.schema.ragged import Array

if TYPE_CHECKING:
    from tfrio.storage.stores.cache import Cache, Entry

_SIZE = re.compile(r"\s*([0-9]*\.?[0-9]+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_SECRETS = re.compile(
    r"(?<=://)[^/@\s]*:[^/\s]*@|\?[^\s?]*=\S*"
    # A user alone may be a token on the web. On Azure it is the container.
    r"|(?:(?<=http://)|(?<=https://))[^/@\s?]+@",
    re.IGNORECASE,
)


class Stat(NamedTuple):
    """A file or folder as it was at one moment."""

    size: int
    version: str  # changes when the content does
    is_folder: bool = False
    identity: str = ""  # changes even if the time is forged, but may differ between machines


class ByteReader:
    """A file open for reading. Raises if the file is no longer what its `Stat` said."""

    def read_into(self, buffer: Array, offset: int) -> None:
        """Fill the buffer with the bytes from `offset` on, which must exist."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop any reading ahead."""


class Upload:
    """A file being written."""

    def write(self, data: Any) -> None:
        """Append bytes, which the caller will not change afterwards."""
        raise NotImplementedError

    def close(self) -> None:
        """Hand over the last bytes."""

    def publish(self) -> None:
        """After `close`, make the file appear, if it has not yet."""

    def discard(self) -> None:
        """Take back all that can be. Never raises."""


class UploadFile(io.RawIOBase):
    """An upload as a file, for other libraries to write to. Closing it publishes nothing."""

    def __init__(self, upload: Upload) -> None:
        self._upload: Upload | None = upload
        self._size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        """Append bytes."""
        content = bytes(data)  # the upload may keep it, and the caller may reuse a buffer
        if self._upload is not None and content:
            self._upload.write(content)
        self._size += len(content)
        return len(content)

    def tell(self) -> int:
        """Return the number of bytes written."""
        return self._size

    def abandon(self) -> None:
        """Drop what is still written, such as a footer that would make a part look whole."""
        self._upload = None


class Store(abc.ABC):
    """A file system. Paths are literal, and a missing thing is not an error unless it is read."""

    is_remote = False
    # Whether an upload stays invisible until it is published, so that it needs no staging.
    hides_uploads = False

    def url(self, path: str) -> str:
        """Spell a path as other programs would take it."""
        return path

    def display(self, path: str) -> str:
        """Format a path for a message, without credentials."""
        return redacted(self.url(path))

    def path_to_pickle(self, path: str) -> object:
        """Return the path in a form that pickles without its credentials."""
        return path

    def split(self, path: str) -> tuple[str, str]:
        """Split a path into its folder and its name."""
        folder, _, name = path.rpartition("/")
        return folder, name

    def join(self, folder: str, name: str) -> str:
        """Join a folder and a name."""
        return f"{folder.rstrip('/')}/{name}"

    @abc.abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Look up a file or folder. Return None if there is none."""

    @abc.abstractmethod
    def list(self, folder: str, prefix: str = "") -> dict[str, Stat]:
        """List the entries of a folder whose names start with `prefix`. It is never cached."""

    def names(self, folder: str, most: int | None = None) -> Collection[str]:
        """List only the names, which can cost much less. It may stop at `most`, in any order."""
        return self.list(folder)

    @abc.abstractmethod
    def glob(self, pattern: str) -> dict[str, Stat]:
        """Find the paths that match a pattern."""

    @abc.abstractmethod
    def read(self, path: str) -> bytes:
        """Read a whole file."""

    @abc.abstractmethod
    def open(self, path: str, stat: Stat, read_ahead: bool = False) -> ByteReader:
        """Open a file; `read_ahead` says that it will be read from start to end."""

    @abc.abstractmethod
    def write(self, path: str, data: bytes, fsync: bool | None = False) -> None:
        """Make or replace a small file, all at once. `fsync=None` syncs only a replacement."""

    def write_pieces(self, path: str, pieces: Iterable[bytes], fsync: bool = False) -> None:
        """Make or replace a file of any size, all at once. It keeps the old one's permissions."""
        staged = path if self.hides_uploads else f"{path}.{os.urandom(6).hex()}.tmp"
        upload = self.create(staged, fsync)
        try:
            upload.write(b"")  # which makes the file
            self.copy_access(path, staged)
            for piece in pieces:
                upload.write(piece)
            upload.close()
            upload.publish()
            if staged != path:
                self.move(staged, path)
                if self.is_remote:
                    self.remove(staged)
        except BaseException:
            upload.discard()
            raise

    def write_if(self, path: str, data: bytes, expected: Stat | None, fsync: bool = False) -> bool:
        """Write a file if it is still as `expected` (None: absent). Return whether it was.

        Unless `has_atomic_write_if`, these are two steps, so writers need a lock of their own.
        """
        if self.stat(path) != expected:
            return False
        self.write(path, data, fsync)
        return True

    def touch(self, path: str) -> None:
        """Make a marker file, whose content is never read."""
        self.write(path, b"\n")

    def has_atomic_write_if(self, scratch: str) -> bool:
        """Return whether `write_if` is safe with no lock. The test may make a file at `scratch`."""
        return False

    @abc.abstractmethod
    def create(self, path: str, fsync: bool = False) -> Upload:
        """Start a large file. Nothing is opened before it is used, so its owner can clean up."""

    @abc.abstractmethod
    def move(self, source: str, target: str) -> None:
        """Replace `target` all at once. A store that cannot rename copies, and keeps `source`."""

    @abc.abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file."""

    @abc.abstractmethod
    def make_folder(self, path: str) -> None:
        """Make a folder and its parents, where there are such things."""

    @abc.abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    def use_cache(self, cache: Cache, path: str, stat: Stat, fingerprint: str) -> Entry | None:
        """Have `open` read a remote file through a cache. A manifest may give `fingerprint`."""
        return None

    def purge(self, path: str) -> None:
        """Remove a temporary file, with the old versions that a bucket would keep of it."""
        self.remove(path)

    def check_writable(self, path: str) -> None:  # noqa: B027
        """Raise if a failed write here could destroy the older data."""

    def copy_access(self, model: str, path: str) -> None:  # noqa: B027
        """Give `path` the permissions of the file `model`, if it exists and the store has any."""

    def sync(self, folder: str) -> None:  # noqa: B027
        """Make the folder's entries durable, where they are not already."""


class Location(NamedTuple):
    """A path in a store. It prints without credentials."""

    store: Store
    path: str

    def __str__(self) -> str:
        return self.store.display(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Location, (self.store, self.store.path_to_pickle(self.path))

    def __truediv__(self, name: str) -> Location:
        return Location(self.store, functools.reduce(self.store.join, name.split("/"), self.path))

    @property
    def url(self) -> str:
        """The path as other programs would take it."""
        return self.store.url(self.path)

    @property
    def parent(self) -> Location:
        """The folder."""
        return Location(self.store, self.store.split(self.path)[0])

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.store.split(self.path)[1]

    def stat(self) -> Stat | None:
        """Look up the file or folder. Return None if there is none."""
        return self.store.stat(self.path)

    def list(self, prefix: str = "") -> dict[str, Stat]:
        """List the folder."""
        return self.store.list(self.path, prefix)

    def read(self) -> bytes:
        """Read the whole file."""
        return self.store.read(self.path)

    def write(self, data: bytes, fsync: bool | None = False) -> None:
        """Replace the file all at once."""
        self.store.write(self.path, data, fsync)

    def remove(self) -> None:
        """Remove the file, if it is there."""
        self.store.remove(self.path)


def redacted(text: str) -> str:
    """Cut the passwords and query strings from any URLs in some text."""
    return _SECRETS.sub("", text) if "://" in text else text


def exists(location: Location) -> FileExistsError:
    """Make the error for an output that is already there."""
    return FileExistsError(f"{location} already exists; to replace it, pass mode='overwrite'")


def changed(name: str, offset: int) -> CorruptRecordError:
    """Make the error for a file that is no longer the one that was opened."""
    return CorruptRecordError(
        f"{name} was changed or replaced after it was opened; call tfrio.read again",
        name,
        None,
        offset,
    )


def parse_size(name: str, size: object) -> int:
    """Parse a number of bytes, or text for one: "256MB" is decimal, and "256MiB" binary."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"{name} must be a size such as 1000, '256MB' or '1GiB', not {size!r}")
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        size = round(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return whole_number(name, int(size) if isinstance(size, float) and size % 1 == 0 else size)
