"""Upload files while they are being encoded, and never publish part of one.

The clients' own file objects send one part at a time, cannot repeat one that has failed for good,
and publish what they have if they are dropped. So each bucket's upload makes its own requests.
"""

from __future__ import annotations

import abc
import base64
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import IO, Any

from fsspec.asyn import sync

from tfrio._core import framing
from tfrio.parallel import Backlog, Threads
from tfrio.storage.stores.base import Upload

PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
_FIXED_PART_BYTES = 64 << 20
_COPIED_PART_BYTES = 64 << 20
_MOST_PARTS = 10_000
_BLOCK_BYTES = 32 << 20


def part_size(number: int) -> int:
    """Return the size of part `number`, from 1. It grows, so that 10,000 parts hold over 5 TiB."""
    return PART_BYTES << (number - 1) // 1000


def finished_part(number: int, reply: Mapping[str, object]) -> dict[str, object]:
    """Describe a part for the request that completes an upload: its ETag, and any checksum."""
    wanted = (name for name in reply if name == "ETag" or name.startswith("Checksum"))
    return {"PartNumber": number} | {name: reply[name] for name in wanted}


class PartUpload(Upload, abc.ABC):
    """Sends parts to a `RemoteStore` from other threads. A small file goes whole, at the end."""

    is_ordered = False  # the parts go one at a time, and the last one publishes the file

    def __init__(self, store: Any, path: str) -> None:
        self._store, self._path = store, path
        self._threads = Threads(1 if self.is_ordered else PARTS_IN_FLIGHT)
        self._backlog: Backlog[Any] = Backlog(self._threads, max(self._threads.count, 2))
        self._pieces: list[memoryview] = []
        self._gathered = self._count = 0
        self._replies: list[Any] = []
        self._upload: Any = None  # what `_begin` returned

    def _begin(self) -> object:
        """Start the upload, and return what identifies it."""
        return os.urandom(8).hex()

    @abc.abstractmethod
    def _send(self, number: int, data: bytes) -> object:
        """Send one part, and return what `_complete` needs to know of it."""

    @abc.abstractmethod
    def _complete(self, rest: bytes) -> None:
        """Make the file appear, after sending the rest of an ordered upload."""

    def _abort(self) -> None:
        """Drop the parts, which the store might otherwise keep, and charge for."""

    def _run(self, request: Callable[..., object], *arguments: object) -> object:
        return self._store.retried(self._path, lambda: request(*arguments))

    def _size(self, number: int) -> int:
        return PART_BYTES if self.is_ordered else part_size(number)

    def _take(self) -> bytes:
        data, self._pieces, self._gathered = b"".join(self._pieces), [], 0
        return data

    def _submit(self, send: Callable[[int, Any], object], part: object) -> None:
        if self._upload is None:
            self._upload = self._run(self._begin)
        self._count += 1
        self._replies += self._backlog.submit(self._run, send, self._count, part)

    def write(self, data: Any) -> None:
        view = memoryview(data)
        while len(view):
            room = self._size(self._count + 1) - self._gathered
            self._pieces.append(view[:room])
            self._gathered += len(self._pieces[-1])
            if len(view) >= room:
                self._submit(self._send, self._take())
            view = view[room:]

    def close(self) -> None:
        """Send all that can be sent without publishing the file."""
        if self._count and self._gathered and not self.is_ordered:
            self._submit(self._send, self._take())
        self._replies += self._backlog.drain()
        self._threads.close()

    def publish(self) -> None:
        if self._count:
            self._run(self._complete, self._take())
        else:
            self._store.write(self._path, self._take())
        self._upload = None

    def discard(self) -> None:
        """Cancel the upload, and remove what it has left under a staged name."""
        self._threads.close()
        if self._upload is not None:  # with no retries: an outage may not be over
            with contextlib.suppress(OSError), self._store.errors(self._path):
                self._abort()
        if not self._store.hides_uploads:
            with contextlib.suppress(Exception):
                self._store.remove(self._path)


class S3Upload(PartUpload):
    """A multipart upload."""

    def _call(self, method: str, **arguments: object) -> Any:
        return self._store.call(method, self._path, UploadId=self._upload, **arguments)

    def _size(self, number: int) -> int:
        fixed = getattr(self._store.fs, "fixed_upload_size", False)  # for stores that insist on it
        return _FIXED_PART_BYTES if fixed else super()._size(number)

    def _begin(self) -> object:
        return self._store.call("create_multipart_upload", self._path)["UploadId"]

    def _send(self, number: int, data: bytes) -> object:
        return finished_part(number, self._call("upload_part", PartNumber=number, Body=data))

    def copy(self, source: Mapping[str, str], size: int) -> None:
        """Take all the parts from another object, in place of `write`."""
        length = max(_COPIED_PART_BYTES, -(-size // _MOST_PARTS))
        for start in range(0, size, length):
            span = f"bytes={start}-{min(start + length, size) - 1}"
            self._submit(self._copy_part, {"CopySource": source, "CopySourceRange": span})

    def _copy_part(self, number: int, source: Mapping[str, object]) -> object:
        reply = self._call("upload_part_copy", PartNumber=number, **source)
        return finished_part(number, reply["CopyPartResult"])

    def _complete(self, rest: bytes) -> None:
        self._call("complete_multipart_upload", MultipartUpload={"Parts": self._replies})

    def _abort(self) -> None:
        self._call("abort_multipart_upload")


class GcsUpload(PartUpload):
    """A resumable upload. GCS ignores bytes that it already has, so a part can be sent again."""

    is_ordered = True
    _crc = 0

    def write(self, data: Any) -> None:
        self._crc = framing.crc32c(data, self._crc)  # GCS publishes nothing unless it agrees
        super().write(data)

    def _begin(self) -> object:
        return self._store.upload(self._path, uploadType="resumable", json={})["Location"]

    def _post(self, start: int, data: bytes, total: object, **headers: str) -> None:
        span = f"{start}-{start + len(data) - 1}" if data else "*"
        headers["Content-Range"] = f"bytes {span}/{total}"
        headers["Content-Type"] = "application/octet-stream"
        reply, content = self._store.fs.call("POST", self._upload, headers=headers, data=data)
        if "Range" not in reply and content:
            return  # the description of the finished object
        kept = int(reply["Range"].partition("-")[2]) + 1 if "Range" in reply else 0
        if start < kept < start + len(data):  # it may keep only a part of what it was sent
            self._post(kept, data[kept - start :], total, **headers)
        elif kept < start + len(data) or total != "*":
            raise ConnectionError(f"the server has left the upload at {kept} bytes")

    def _send(self, number: int, data: bytes) -> None:
        self._post((number - 1) * PART_BYTES, data, "*")

    def _complete(self, rest: bytes) -> None:
        start, crc = self._count * PART_BYTES, base64.b64encode(self._crc.to_bytes(4)).decode()
        self._post(start, rest, start + len(rest), **{"X-Goog-Hash": f"crc32c={crc}"})

    def _abort(self) -> None:
        self._store.fs.call("DELETE", self._upload)


class AzureUpload(PartUpload):
    """A block blob's upload. It cannot be cancelled, but Azure drops the blocks after a week."""

    def _call(self, method: str, *arguments: object) -> None:
        # The client's own retries start with a pause of 15 seconds.
        request = getattr(self._store.blob(self._path), method)
        sync(self._store.fs.loop, request, *arguments, retry_total=0)

    def _send(self, number: int, data: bytes) -> object:
        block = f"{self._upload}{number:08}"
        self._call("stage_block", block, data)
        return block

    def _complete(self, rest: bytes) -> None:
        self._call("commit_block_list", self._replies)


class FileUpload(PartUpload):
    """Writes to fsspec's file object, under a staged name.

    A write to such a stream is not safe to repeat. So the parts are also kept in a temporary file,
    and after a failure a new stream is sent them all.
    """

    is_ordered = True
    _stream: Any = None
    _copy: IO[bytes] | None = None  # None once it has proved not to fit

    def _keep(self, start: int, data: bytes) -> None:
        """Add a part to the copy, or give the copy up if it takes more room than it leaves."""
        with contextlib.suppress(OSError):
            if not start and self._copy is None:
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            if self._copy and start + len(data) < shutil.disk_usage(tempfile.gettempdir()).free:
                self._copy.seek(start)
                self._copy.write(data)
                self._copy.flush()
                return
        _close_quietly(self._copy)
        self._copy = None

    def _send(self, number: int, data: bytes, is_last: bool = False) -> None:
        start = (number - 1) * PART_BYTES
        try:
            if self._stream is None:
                self._start_stream(start)
            self._stream.write(data)
            if is_last:
                self._stream.close()
        except BaseException:
            _close_quietly(self._stream)  # now, or its finalizer could replace a later attempt
            self._stream = None
            raise
        finally:
            if not is_last:
                self._keep(start, data)

    def _start_stream(self, sent: int) -> None:
        """Open the file, and send again what an earlier stream was sent."""
        if sent and self._copy is None:
            raise OSError(
                "the upload broke off, and the temporary folder had no room for a copy to send "
                "again; set TMPDIR to a larger one, or write smaller shards"
            )
        self._stream = self._store.fs.open(self._path, "wb", block_size=_BLOCK_BYTES)
        if self._copy is not None:
            self._copy.seek(0)
            for _ in range(sent // PART_BYTES):
                self._stream.write(self._copy.read(PART_BYTES))

    def _complete(self, rest: bytes) -> None:
        self._send(self._count + 1, rest, is_last=True)
        _close_quietly(self._copy)

    def _abort(self) -> None:
        _close_quietly(self._stream)
        _close_quietly(self._copy)


def _close_quietly(file: IO[bytes] | None) -> None:
    if file is not None:
        with contextlib.suppress(Exception):
            file.close()
