"""Any fsspec file system. The stores that need more than fsspec offers are subclasses."""

from __future__ import annotations

import collections
import contextlib
import datetime
import fnmatch
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import fsspec
import numpy as np

from tfrio.errors import FileGoneError, warn
from tfrio.parallel import Threads, Work
from tfrio.schema.ragged import Array
from tfrio.storage.stores import retries, uploads
from tfrio.storage.stores.base import ByteReader, Location, Stat, Store, Upload, changed, redacted
from tfrio.storage.stores.cache import Cache, Entry, Fetch
from tfrio.storage.stores.secrets import Private, secret_texts, without_secrets
from tfrio.system import ProcessLock, require

Result = TypeVar("Result")
Info: TypeAlias = Mapping[str, Any]  # what fsspec says of a file

_VERSIONS = (
    *("ETag", "generation", "etag", "mtime", "LastModified", "last_modified", "created"),
    *("Content-MD5", "Digest", "Last-Modified"),  # HTTP, behind another protocol
    *("blob_id", "modify", "modificationTime"),  # Hugging Face, FTP, WebHDFS
)
# These clients share one file, connection or dict among threads, unguarded. There is one lock
# for all, because fsspec hands the same client to different stores, and wraps one in another.
_UNSAFE_IN_THREADS = {"tar", "libarchive", "ftp", "sftp", "ssh", "memory"}
_ONE_AT_A_TIME = ProcessLock()
_FIRST_BYTES = 64 << 10
_READ_AHEAD_BYTES = 8 << 20
_READ_AHEAD_REQUESTS = 4
_LOST = (
    ". This dataset came from a pickle, which leaves out the secrets in storage_options and in "
    "URLs; call tfrio.read again, or give the credentials through the environment"
)


def stat_of(info: Info) -> Stat:
    """Convert fsspec's description of a file. Each client has its own name for the version."""
    version = next((info[key] for key in _VERSIONS if info.get(key)), "")
    # A listing and a single look-up may give one time as a number and as a datetime.
    if isinstance(version, float):
        version = datetime.datetime.fromtimestamp(version, datetime.UTC)
    version = str(version).strip('"')
    is_folder = info.get("type") == "directory"
    return Stat(-1 if info.get("size") is None else int(info["size"]), version, is_folder)


class Reply(NamedTuple):
    """The answer to a ranged request."""

    data: bytes
    version: str | None = None  # of the file that it came from, if the server says


class RemoteStore(Store):
    """A store behind fsspec. Each process makes its own client, since none survives a fork."""

    is_remote = True
    packages: tuple[str, ...] = ()  # of the client
    extra = ""  # that installs them
    upload_type: type[uploads.PartUpload] = uploads.FileUpload

    def __init__(self, url: str, options: Mapping[str, Any], retry_for: float | None) -> None:
        for package in self.packages:
            require(package, self.extra)
        self._url, self._options = url, dict(options)
        schemes = [part.partition("://")[0].lower() for part in url.split("::")]
        self._scheme, inner = schemes[0], options.get("target_protocol")
        self._has_one_connection = bool(_UNSAFE_IN_THREADS & {*schemes, inner})
        self._retries = retries.Retries(retry_for)
        self._cached: dict[tuple[Location, Stat], Entry] = {}
        self._has_lost_secrets = False
        self._clients: dict[int, Any] = {}  # by process
        path = self._connect()
        before, found, after = url.rpartition(path)
        self._around = (before, after.lstrip("/")) if found else (f"{self._scheme}://", "")
        self._chained_path = path if "::" in url else None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_clients": {}}
        for name in "_url", "_options", "_around", "_chained_path":
            if (public := without_secrets(state[name])) != state[name]:
                state[name] = Private(state[name], public)
                state["_has_lost_secrets"] = Private(self._has_lost_secrets, True)
        return state

    def _client_options(self) -> dict[str, Any]:
        return self._options

    def _connect(self) -> str:
        """Make this process's client, and return its spelling of the store's URL."""
        with self.errors():
            self._clients[os.getpid()], path = fsspec.url_to_fs(self._url, **self._client_options())
        return str(path)

    @property
    def fs(self) -> Any:
        """This process's client."""
        while (client := self._clients.get(os.getpid())) is None:
            self._connect()
        return client

    @contextlib.contextmanager
    def errors(self, path: str | None = None) -> Iterator[None]:
        """Wrap a use of the client, and wait for its turn where threads cannot share it.

        Errors become built-in OSErrors that name the file and hold no credentials. Each has a
        `status`, which is that of the HTTP reply or None, and says whether it `is_temporary`.
        """
        try:
            with _ONE_AT_A_TIME if self._has_one_connection else contextlib.nullcontext():
                yield
        except Exception as error:
            if isinstance(error, ImportError | MemoryError) or hasattr(error, "is_temporary"):
                raise
            text = redacted(str(error))
            for secret in secret_texts(self._options):
                text = text.replace(secret, "***")
            status, is_temporary = retries.http_status(error), retries.is_temporary(error)
            if is_temporary and self._has_one_connection:
                self._options["skip_instance_cache"] = True  # or we get the dead one again
                self._clients.pop(os.getpid(), None)
            builtin = (kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            kind = next((kind for kind in builtin if issubclass(kind, OSError)), OSError)
            if status in (401, 403, 404, 410):
                kind = PermissionError if status < 404 else FileNotFoundError
            elif is_temporary and kind is FileNotFoundError:  # as some clients call every failure
                kind = OSError
            name = redacted(self._url) if path is None else self.display(path)
            detail = "no such file" if kind is FileNotFoundError else type(error).__name__
            detail += "" if text in name else f": {text}"
            plain = kind(f"{name}: {detail}{_LOST * (self._has_lost_secrets and not is_temporary)}")
            plain.errno = getattr(error, "errno", None) if isinstance(error, OSError) else None
            vars(plain).update(status=status, is_temporary=is_temporary)
            # A cause is printed with its own message, and the causes behind it with theirs.
            private = any(redacted(url) != url for url in (self._url, path or ""))
            if not (private or text != str(error) or any(secret_texts(self._options))):
                raise plain from error
            try:
                raise plain from None
            finally:
                plain.__context__ = None

    def retried(self, path: str, request: Callable[[], Result]) -> Result:
        """Make a request that is safe to repeat, and repeat it through an outage."""
        return self._retries.run(self.errors(path)(request))

    def path_of(self, url: str) -> str:
        """Return the path of a URL in this store."""
        return self._chained_path or str(self.fs._strip_protocol(url))

    def url(self, path: str) -> str:
        return redacted(self._around[0] + path + self._around[1])

    def _fresh(self, path: str | None = None) -> Any:
        """Return the client, without the listings that it would otherwise answer from."""
        self.fs.invalidate_cache(path)
        return self.fs

    def _look_up(self, path: str) -> Stat:
        return stat_of(self._fresh().info(path))

    def stat(self, path: str) -> Stat | None:
        try:
            return self.retried(path, lambda: self._look_up(path))
        except FileNotFoundError:
            return None

    def _listing(self, folder: str, prefix: str) -> Sequence[Info]:
        """List at least the entries whose names start with `prefix`."""
        return list(self._fresh().ls(folder, detail=True))

    def list(self, folder: str, prefix: str = "") -> dict[str, Stat]:
        try:
            infos = self.retried(folder, lambda: self._listing(folder, prefix))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            name: stat_of(info)
            for info in infos
            if (path := info["name"].rstrip("/")).strip("/") != folder.strip("/")
            and (name := self.split(path)[1]).startswith(prefix)
        }

    def glob(self, pattern: str) -> dict[str, Stat]:
        folder, name = self.split(pattern)
        if "[" in folder and self.stat(folder) is not None:
            matches = self.list(folder).items()
            return {self.join(folder, n): s for n, s in matches if fnmatch.fnmatchcase(n, name)}
        found = self.retried(pattern, lambda: self._fresh().glob(pattern, detail=True))
        return {path: stat_of(info) for path, info in found.items()}

    def read(self, path: str) -> bytes:
        return bytes(self.retried(path, lambda: self._fresh(path).cat_file(path)))

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        if type(self.fs).cat_file is not fsspec.AbstractFileSystem.cat_file or self.fs.async_impl:
            return Reply(bytes(self.fs.cat_file(path, start=start, end=end)))
        with self.fs.open(path, "rb") as file:
            if isinstance(file, fsspec.spec.AbstractBufferedFile) and hasattr(file, "cache"):
                # Its own cache would read megabytes past the end of each range.
                file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
            file.seek(start)
            return Reply(bytes(file.read(end - start)))

    def _checked_range(self, path: str, stat: Stat, start: int, end: int) -> bytes | None:
        """Download a range. Return None if the file is no longer the one in `stat`."""
        try:
            data, version = self._request_range(path, stat, start, end)
        except Exception as error:
            if retries.http_status(error) in (412, 416) and self._look_up(path)[:2] != stat[:2]:
                return None
            raise
        if version is not None and version.strip('"') != stat.version:
            return None
        if len(data) == stat.size:  # all of it, perhaps from a server that ignores ranges
            data = data[start:end]
        is_complete = len(data) == end - start
        if (version is None or not is_complete) and self._look_up(path)[:2] != stat[:2]:
            return None
        if not is_complete:
            raise ConnectionError(f"the reply has {len(data)} bytes, and not {end - start}")
        return data

    def _fetch(self, file: Location, stat: Stat, start: int, end: int) -> bytes:
        path = file.path  # a cache entry pickles these arguments, and a bare path may hold secrets
        try:
            data = self.retried(path, lambda: self._checked_range(path, stat, start, end))
        except FileNotFoundError as error:
            gone = FileGoneError.of(self.display(path))
            vars(gone).update(vars(error))  # its status
            raise gone from None
        if data is None:
            raise changed(self.display(path), start)
        return data

    def open(self, path: str, stat: Stat, read_ahead: bool = False) -> ByteReader:
        file = Location(self, path)
        entry = self._cached.get((file, stat))
        fetch = partial(self._fetch, file, stat) if entry is None else entry.read
        return _RangedReader(fetch, stat.size, read_ahead)

    def _server(self) -> str:
        """Identify this server, since another may have the same paths and versions."""
        options = {k: v for k, v in self._options.items() if k != "skip_instance_cache"}
        return json.dumps([self._around, options], default=repr, skipkeys=True)

    def use_cache(self, cache: Cache, path: str, stat: Stat, fingerprint: str) -> Entry | None:
        if not stat.version:
            warn(
                f"files in {self.display(self.split(path)[0])} are not cached: the store gives "
                "no ETag or time of modification, so a stale copy could not be recognised"
            )
            return None
        identity = "\0".join([self._server(), path, stat.version, fingerprint])
        file = Location(self, path)
        entry = cache.entry(identity, stat.size, partial(self._fetch, file, stat), str(file))
        return self._cached.setdefault((file, stat), entry)

    def write(self, path: str, data: bytes, fsync: bool | None = False) -> None:
        self.retried(path, lambda: self.fs.pipe_file(path, data))

    def write_if(self, path: str, data: bytes, expected: Stat | None, fsync: bool = False) -> bool:
        with _ONE_AT_A_TIME:  # which is enough for a store in this process's memory
            return super().write_if(path, data, expected)

    def has_atomic_write_if(self, scratch: str) -> bool:
        return self._scheme == "memory"

    def create(self, path: str, fsync: bool = False) -> Upload:
        return self.upload_type(self, path)

    def move(self, source: str, target: str) -> None:
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # which takes names for patterns
            self.retried(target, lambda: self.fs.cp_file(source, target))
            return
        attempts = itertools.count()

        def rename() -> None:
            if not next(attempts) or self.stat(source):  # or else only the reply was lost
                self.fs.mv(source, target)

        self.retried(target, rename)

    def remove(self, path: str) -> None:
        try:
            self.retried(path, lambda: self.fs.rm_file(path))
        except FileNotFoundError:
            pass
        except OSError as error:
            # FTP has one error for a missing file and for a denial.
            if retries.http_status(error) or vars(error).get("is_temporary") or self.stat(path):
                raise

    def make_folder(self, path: str) -> None:
        self.retried(path, lambda: self.fs.makedirs(path, exist_ok=True))

    def prune(self, folder: str) -> None:
        if not self.list(folder):
            with contextlib.suppress(OSError), self.errors(folder):
                self.fs.rmdir(folder)


class _RangedReader(ByteReader):
    """Reads a file by ranged requests. When reading it in order, it keeps several in flight."""

    def __init__(self, fetch: Fetch, size: int, read_ahead: bool) -> None:
        self._fetch, self._size, self._read_ahead = fetch, size, read_ahead
        self._threads = Threads(_READ_AHEAD_REQUESTS, patience=1)  # one may be retrying for long
        self._ahead: collections.deque[Work[bytes | memoryview]] = collections.deque()
        self._requested = self._start = 0
        self._data: bytes | memoryview = b""

    def _advance(self, offset: int, end: int) -> None:
        """Get the reply that starts at `offset`. A new request reaches at least to `end`."""
        size = self._size
        if not (self._read_ahead and self._data and offset == self._start + len(self._data)):
            while self._ahead:
                self._ahead.pop().cancel()
            # The first request is small, so that a look at the start of a file stays cheap.
            least = _FIRST_BYTES if self._read_ahead and not offset else 0
            self._requested = min(size, max(end, least))
            self._start, self._data = offset, self._fetch(offset, self._requested)
            return
        while self._requested < size and len(self._ahead) < _READ_AHEAD_REQUESTS:
            start = self._requested
            self._requested = min(size, max(start + min(start, _READ_AHEAD_BYTES), end))
            self._ahead.append(self._threads.submit(self._fetch, start, self._requested))
            if start < 1 << 20:  # one at a time, until the reader proves to want much
                break
        self._start, self._data = offset, self._ahead[0].result()
        self._ahead.popleft()

    def read_into(self, buffer: Array, offset: int) -> None:
        if offset + len(buffer) > self._size:
            raise ValueError(f"bytes up to {offset + len(buffer)} of {self._size} were asked for")
        while len(buffer):
            if not self._start <= offset < self._start + len(self._data):
                self._advance(offset, offset + len(buffer))
            part = np.frombuffer(self._data, np.uint8)[offset - self._start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def close(self) -> None:
        self._threads.close()
