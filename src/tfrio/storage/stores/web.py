"""Web servers, which can be read but neither listed nor written, and the Hugging Face Hub.

Files are read as they are stored: one that is served with `Content-Encoding: gzip` is a gzip file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fsspec.asyn import sync

from tfrio.storage.stores import retries
from tfrio.storage.stores.base import Stat, redacted
from tfrio.storage.stores.remote import RemoteStore, Reply, stat_of
from tfrio.storage.stores.secrets import Private
from tfrio.system import ProcessLock, map_for_reading

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


def stall_timeout() -> object:
    """Make aiohttp's timeout: a request may take any time, but may not fall silent."""
    import aiohttp

    seconds = retries.STALL_SECONDS
    return aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)


def _tag(headers: Mapping[str, str]) -> str:
    return headers.get("ETag", "").removeprefix("W/").strip('"')


def _version_of_reply(headers: Mapping[str, str], stat: Stat) -> str | None:
    """Return a reply's version, spelled as in `stat`, or None if the reply does not show it."""
    if not stat.version or headers.get("Last-Modified") == stat.version:
        return stat.version
    return _tag(headers) or None


class WebStore(RemoteStore):
    """A web server. Its paths are whole URLs, with their password and query."""

    packages, extra = ("aiohttp",), "http"

    def __init__(self, url: str, options: Mapping[str, Any], retry_for: float | None) -> None:
        super().__init__(url, options, retry_for)
        # If the server ignores ranges: each file's copy and its version, and a lock to download it.
        self._copies: dict[tuple[str, Stat], tuple[memoryview, str | None]] = {}
        self._locks: dict[str, ProcessLock] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copies": {}, "_locks": {}}

    def _client_options(self) -> dict[str, Any]:
        client = {"timeout": stall_timeout(), **(self._options.get("client_kwargs") or {})}
        return {**self._options, "client_kwargs": client}

    def url(self, path: str) -> str:
        return path

    def path_to_pickle(self, path: str) -> object:
        return Private(path, redacted(path))

    def split(self, path: str) -> tuple[str, str]:
        return super().split(redacted(path))

    def list(self, folder: str, prefix: str = "") -> dict[str, Stat]:
        return {}

    def glob(self, pattern: str) -> dict[str, Stat]:
        return {}

    def check_writable(self, path: str) -> None:
        raise OSError(
            f"cannot write {self.display(path)}: a web server has no way to stage and commit "
            "files; write to a local folder or a bucket, and publish from there"
        )

    @contextlib.asynccontextmanager
    async def _request(self, fs: Any, method: str, path: str, **headers: str) -> AsyncIterator[Any]:
        # Not through fsspec, which drops the reply's headers, and calls any failure a missing file.
        options = {"allow_redirects": True, **fs.kwargs, "auto_decompress": False}
        headers["Accept-Encoding"] = "identity"
        options["headers"] = {**options.get("headers", {}), **headers}
        session = await fs.set_session()
        async with session.request(method, fs.encode_url(path), **options) as reply:
            reply.raise_for_status()
            yield reply

    def _look_up(self, path: str) -> Stat:
        fs = self.fs

        async def ask(method: str, **extra: str) -> Stat:
            async with self._request(fs, method, path, **extra) as reply:
                headers = reply.headers
                size = None if reply.status == 206 else headers.get("Content-Length")
                if part := _CONTENT_RANGE.match(headers.get("Content-Range", "")):
                    size = part[2]
                others = (headers.get(name) for name in ("Last-Modified", "Content-MD5", "Digest"))
                return Stat(int(size or -1), _tag(headers) or next(filter(None, others), ""))

        with contextlib.suppress(Exception):  # a signed URL, for one, allows only GET
            if (stat := Stat(*sync(fs.loop, ask, "HEAD"))).size >= 0:
                return stat
        try:
            return Stat(*sync(fs.loop, ask, "GET", Range="bytes=0-0"))
        except Exception as error:
            if retries.http_status(error) != 416:  # which is the answer for an empty file
                raise
        return Stat(*sync(fs.loop, ask, "GET"))

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        # Once the server is known to send whole files, one thread asks for each.
        lock = self._locks.setdefault(path, ProcessLock()) if self._locks else None
        with lock or contextlib.nullcontext():
            if (path, stat) not in self._copies:
                reply: Reply | None = sync(self.fs.loop, self._get, self.fs, path, stat, start, end)
                if reply is not None:
                    return reply
        content, version = self._copies[path, stat]
        return Reply(bytes(content[start:end]), version)

    async def _get(self, fs: Any, path: str, stat: Stat, start: int, end: int) -> Reply | None:
        """Ask for a range. If the whole file comes instead, keep a copy of it and return None."""
        async with self._request(fs, "GET", path, Range=f"bytes={start}-{end - 1}") as reply:
            version = _version_of_reply(reply.headers, stat)
            part = _CONTENT_RANGE.match(reply.headers.get("Content-Range", ""))
            size = int(part[2]) if part else None if reply.status == 206 else reply.content_length
            if size == end - start and not part:  # a small file, or a range that is not called one
                return Reply(await reply.read(), version if size == stat.size else None)
            if version not in (None, stat.version) or size not in (None, stat.size):
                return Reply(b"", "changed")
            if part and int(part[1]) != start:
                raise OSError(f"the server sent bytes from {part[1]} on, and not from {start}")
            if part or reply.status == 206:
                return Reply(await reply.read(), version)
            self._locks.setdefault(path, ProcessLock())
            with tempfile.TemporaryFile() as file:  # which lasts as long as its mapping
                async for chunk in reply.content.iter_chunked(1 << 20):
                    file.write(chunk)
                if file.tell() != stat.size:
                    raise ConnectionError(f"the reply has {file.tell()} of {stat.size} bytes")
                file.flush()
                self._copies[path, stat] = map_for_reading(file.fileno(), stat.size), version
            return None


class HubStore(RemoteStore):
    """Reads ranges from a commit, which cannot change, to save calls to the Hub's limited API."""

    packages, extra = ("huggingface_hub",), "huggingface"

    def __init__(self, url: str, options: Mapping[str, Any], retry_for: float | None) -> None:
        super().__init__(url, options, retry_for)
        self._commits: dict[tuple[str, ...], str] = {}  # of each branch

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        fs = self.fs
        file = fs.resolve_path(path)
        if not hasattr(file, "repo_id"):  # one of the Hub's buckets, which has no commits
            return super()._request_range(path, stat, start, end)
        branch = (file.repo_type, file.repo_id, file.revision)
        if branch not in self._commits:
            found = fs._api.repo_info(
                file.repo_id, repo_type=file.repo_type, revision=file.revision
            )
            self._commits.setdefault(branch, found.sha)
        commit = self._commits[branch]
        pinned = dataclasses.replace(file, revision=commit, _raw_revision=commit).unresolve()
        with contextlib.suppress(FileNotFoundError):
            if stat_of(fs.info(pinned)) == stat:  # the client remembers the commit's listing
                return Reply(super()._request_range(pinned, stat, start, end).data, stat.version)
        return super()._request_range(path, stat, start, end)
