"""Buckets and every other fsspec file system."""

from __future__ import annotations

import collections
import contextlib
import datetime
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import fsspec.asyn
import numpy as np

from tfrio.parallel import Threads
from tfrio.schema.ragged import Array
from tfrio.storage.stores import azure, uploads
from tfrio.storage.stores.base import Source, Stat, Store, Upload, changed
from tfrio.storage.stores.paths import redacted
from tfrio.system import ProcessLock

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_EXTRAS["abfss"] = "azure"
_SECRET_OPTION = re.compile("key|secret|token|passw|credential|auth|connection_string", re.I)
_VERSIONS = (
    *("ETag", "generation", "etag", "mtime", "LastModified", "last_modified", "created"),
    *("Content-MD5", "Digest", "Last-Modified"),  # HTTP
    *("blob_id", "modify", "modificationTime"),  # Hugging Face, FTP, WebHDFS
)
# These clients share one file or connection among threads, unguarded. There is one lock for all,
# because fsspec hands the same client to different stores, and wraps one in another.
_UNSAFE_IN_THREADS = {"tar", "libarchive", "ftp", "sftp", "ssh"}
_ONE_AT_A_TIME = ProcessLock()
_READ_AHEAD_BYTES = 8 << 20
_READ_AHEAD_REQUESTS = 4


def _secrets(options: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets(value, secret or bool(_SECRET_OPTION.search(str(name))))
    elif secret and isinstance(options, str) and len(options) > 5:
        yield options


def _stat(info: Mapping[str, Any]) -> Stat:
    version = next((info[key] for key in _VERSIONS if info.get(key)), "")
    # A listing and a single look-up may give one time as a number and as a datetime.
    if isinstance(version, float):
        version = datetime.datetime.fromtimestamp(version, datetime.UTC)
    version = str(version).strip('"')
    is_folder = info.get("type") == "directory"
    return Stat(-1 if info.get("size") is None else int(info["size"]), version, is_folder)


class RemoteStore(Store):
    """It keeps the URL and the options, and connects late: clients do not survive a fork."""

    is_remote = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._scheme = re.split("://|::", url)[0].lower()
        self._service = _EXTRAS.get(self._scheme)
        self._is_web = self._scheme in ("http", "https")
        self.hides_uploads = self._service in ("s3", "gcs")
        self._connections: dict[int, Any] = {}
        self._around = ("", "")
        path = self._connect()
        before, found, after = url.rpartition(path)
        self._around = (before, after.lstrip("/")) if found else (f"{self._scheme}://", "")
        self._chained_path = path if "::" in url else None

    @property
    def _turn(self) -> contextlib.AbstractContextManager[None]:
        schemes = {re.split("://", part)[0].lower() for part in self._url.split("::")}
        schemes.add(self._options.get("target_protocol", ""))
        return _ONE_AT_A_TIME if schemes & _UNSAFE_IN_THREADS else contextlib.nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_connections": {}}

    def __repr__(self) -> str:
        return f"RemoteStore({self._scheme!r})"

    def _connect(self) -> str:
        options = dict(self._options)
        if self._service:
            options["use_listings_cache"] = False  # they would never expire
        if self._service == "s3":
            options["config_kwargs"] = {
                "max_pool_connections": 64,
                **(options.get("config_kwargs") or {}),
            }
        try:
            with self.errors():
                self._connections[os.getpid()], path = fsspec.url_to_fs(self._url, **options)
        except ImportError as error:
            if self._service is None:
                raise
            command = f"pip install 'tfrio[{self._service}]'"
            raise ImportError(f"{self._scheme}:// paths need a package: {command}") from error
        return str(path)

    @property
    def fs(self) -> Any:
        """This process's client."""
        if os.getpid() not in self._connections:
            self._connect()
        return self._connections[os.getpid()]

    @contextlib.contextmanager
    def errors(self, path: str | None = None) -> Iterator[None]:
        """Wraps every use of the client, and waits for its turn where threads cannot share it.

        Errors become OSErrors that name the file and hold no credentials.
        """
        try:
            with self._turn:
                yield
        except (ImportError, MemoryError):
            raise
        except Exception as error:
            text = redacted(str(error))
            for secret in _secrets(self._options):
                text = text.replace(secret, "***")
            kind = next(k for k in (*type(error).__mro__, OSError) if _is_builtin_os_error(k))
            name = redacted(self._url) if path is None else self.display(path)
            detail = "no such file" if kind is FileNotFoundError else type(error).__name__
            plain = kind(f"{name}: {detail}" + ("" if text in name else f": {text}"))
            plain.errno = getattr(error, "errno", None) if isinstance(error, OSError) else None
            # A cause is printed with its own message, and the causes behind it with theirs.
            private = any(redacted(url) != url for url in (self._url, path or ""))
            if not (private or text != str(error) or any(_secrets(self._options))):
                raise plain from error
            try:
                raise plain from None
            finally:
                plain.__context__ = None

    def path_of(self, url: str) -> str:
        """The path of a URL in this store."""
        return self._chained_path or str(self.fs._strip_protocol(url))

    def url(self, path: str) -> str:
        return path if self._is_web else self.display(path)

    def display(self, path: str) -> str:
        return redacted(self._around[0] + path + self._around[1])

    def split(self, path: str) -> tuple[str, str]:
        folder, _, name = (redacted(path) if self._is_web else path).rpartition("/")
        return folder, name

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}"

    def stat(self, path: str) -> Stat | None:
        try:
            with self.errors(path):
                self.fs.invalidate_cache()
                try:
                    return _stat(self.fs.info(path))
                except FileNotFoundError as error:
                    # The web client calls every failure a missing file.
                    cause = error.__cause__
                    if self._is_web and getattr(cause, "status", None) not in (404, 410) and cause:
                        raise cause from None
                    raise
        except FileNotFoundError:
            return None

    def list(self, folder: str, prefix: str = "") -> dict[str, Stat]:
        if self._is_web:
            return {}
        try:
            with self.errors(folder):
                self.fs.invalidate_cache()
                infos = self.fs.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {
            name: _stat(info)
            for info in infos
            if (path := info["name"].rstrip("/")).strip("/") != folder.strip("/")
            and (name := self.split(path)[1]).startswith(prefix)
        }

    def glob(self, pattern: str) -> dict[str, Stat]:
        import fnmatch

        if self._is_web:
            return {}
        folder, name = self.split(pattern)
        if "[" in folder and self.stat(folder) is not None:
            matches = self.list(folder).items()
            return {self.join(folder, n): s for n, s in matches if fnmatch.fnmatchcase(n, name)}
        with self.errors(pattern):
            self.fs.invalidate_cache()
            return {path: _stat(info) for path, info in self.fs.glob(pattern, detail=True).items()}

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self.errors(path):
            if self._service == "s3" and start is None:
                # In one request: a concurrent download would first ask for the size.
                return bytes(self.fs.cat_file(path, max_concurrency=1))
            return bytes(self.fs.cat_file(path, start=start, end=end))

    def open(self, path: str, stat: Stat, read_ahead: bool = False) -> Source:
        return _RemoteSource(self, path, stat, read_ahead)

    def write(self, path: str, data: bytes, fsync: bool = False) -> None:
        with self.errors(path):
            self.fs.pipe_file(path, data)

    def write_if(self, path: str, data: bytes, expected: Stat | None, fsync: bool = False) -> bool:
        if not self._service:
            with _ONE_AT_A_TIME:  # which is enough for a store in this process's memory
                return super().write_if(path, data, expected)
        try:
            with self.errors(path):
                self.fs.pipe_file(path, data, **self._condition(expected))
        except OSError:
            # Each client reports a failed condition in its own way, so ask the store instead.
            now = self.stat(path)
            if (now and now.version) == (expected and expected.version):
                raise
            return False
        return True

    def _condition(self, expected: Stat | None) -> dict[str, object]:
        if expected is None:
            return {"mode": "create"}
        if self._service == "s3":
            return {"IfMatch": f'"{expected.version}"'}
        if self._service == "gcs":
            return {"if_generation_match": int(expected.version)}
        from azure.core import MatchConditions

        return {"etag": f'"{expected.version}"', "match_condition": MatchConditions.IfNotModified}

    def has_atomic_write_if(self, scratch: str) -> bool:
        if not self._service:
            return self._scheme == "memory"
        # Some servers that speak these protocols refuse conditions, and others ignore them.
        try:
            self.write_if(scratch, b"1", None)
        except OSError:
            return False
        return not any(self.write_if(scratch, b"2", wrong) for wrong in (None, Stat(1, "1")))

    def check_writable(self, path: str) -> None:
        # Only the client that knows zonal buckets writes to them in place. Its test was renamed.
        tests = ("_should_use_grpc_write_path", "_is_zonal_bucket") * (self._service == "gcs")
        in_place = next((getattr(self.fs, name) for name in tests if hasattr(self.fs, name)), None)
        with self.errors(path):
            zonal = in_place and fsspec.asyn.sync(self.fs.loop, in_place, path.split("/")[0])
        if zonal:
            raise OSError(
                f"cannot write {self.display(path)}: in a zonal bucket, or with rcu_rapid_write, "
                "an upload replaces the object at once, so a failed write would destroy it; "
                "write to a standard bucket, and copy the files from there"
            )

    def create(self, path: str, fsync: bool = False) -> Upload:
        if self._service == "s3":
            return uploads.MultipartUpload(self.fs, path, self.errors)
        return uploads.FileUpload(self.fs, path, self.errors, self.hides_uploads)

    def move(self, source: str, target: str) -> None:
        with self.errors(target):
            if self._service or type(self.fs).mv is fsspec.AbstractFileSystem.mv:
                self.fs.cp_file(source, target)  # the general `mv` takes names for patterns
            else:
                self.fs.mv(source, target)
            if self._service == "azure":
                azure.wait_for_copy(self.fs, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.errors(path):
            self.fs.rm_file(path)

    def make_folder(self, path: str) -> None:
        if not self._service:  # buckets have no folders, and their clients would make the bucket
            with self.errors(path):
                self.fs.makedirs(path, exist_ok=True)

    def prune(self, folder: str) -> None:
        if not self._service and not self.list(folder):
            with contextlib.suppress(OSError), self.errors(folder):
                self.fs.rmdir(folder)


def _is_builtin_os_error(kind: type) -> bool:
    return kind.__module__ == "builtins" and issubclass(kind, OSError)


class _RemoteSource:
    """Ranged requests; when reading from start to end, several of them ahead."""

    def __init__(self, store: RemoteStore, path: str, stat: Stat, read_ahead: bool) -> None:
        self._store, self._path, self._stat, self._read_ahead = store, path, stat, read_ahead
        self._threads = Threads(_READ_AHEAD_REQUESTS)
        self._ahead: collections.deque[Any] = collections.deque()
        self._requested = 0
        self._start, self._data = 0, b""

    def _fetch(self, start: int, end: int) -> tuple[int, bytes]:
        data = self._store.read(self._path, start, end)
        if len(data) == self._stat.size:  # all of it, perhaps from a server that ignores ranges
            start, end = 0, len(data)
        # A ranged request does not notice that its object has been replaced.
        now = self._store.stat(self._path)
        if len(data) != end - start or now is None or now[:2] != self._stat[:2]:
            raise changed(self._store.display(self._path), start)
        return start, data

    def _advance(self, offset: int, end: int) -> None:
        size = self._stat.size
        if not self._read_ahead or offset != self._start + len(self._data) or not self._data:
            # The first request is small, so that a look at the start of a file stays cheap.
            self._ahead.clear()
            self._requested = min(size, max(end, offset + (1 << 16)) if not offset else end)
            self._start, self._data = self._fetch(offset, self._requested)
            return
        while self._requested < size and len(self._ahead) < _READ_AHEAD_REQUESTS:
            start = self._requested
            self._requested = min(size, max(start + min(start, _READ_AHEAD_BYTES), end))
            self._ahead.append(self._threads.submit(self._fetch, start, self._requested))
            if start < 1 << 20:
                break
        self._start, self._data = self._ahead.popleft().result()

    def read_into(self, buffer: Array, offset: int) -> None:
        while len(buffer):
            if not self._start <= offset < self._start + len(self._data):
                self._advance(offset, offset + len(buffer))
            part = np.frombuffer(self._data, np.uint8)[offset - self._start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def close(self) -> None:
        self._threads.close()
