"""Upload files while they are being encoded, and never publish part of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from tfrio.parallel import Backlog, Threads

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


class _Parts:
    """Gathers bytes into parts, and sends them from other threads."""

    def __init__(self, threads: int, depth: int) -> None:
        self._threads = Threads(threads)
        self._backlog: Backlog[Any] = Backlog(self._threads, depth)
        self._pieces: list[memoryview] = []
        self._gathered = 0
        self._count = 0
        self._replies: list[Any] = []

    def _size(self, number: int) -> int:
        return PART_BYTES

    def _send(self, number: int, data: bytes) -> Any:
        """Send one part. It runs in another thread."""

    def _take(self) -> bytes:
        data, self._pieces, self._gathered = b"".join(self._pieces), [], 0
        return data

    def _submit(self) -> None:
        self._count += 1
        self._replies += self._backlog.submit(self._send, self._count, self._take())

    def write(self, data: Any) -> None:
        view = memoryview(data)
        while len(view):
            room = self._size(self._count + 1) - self._gathered
            self._pieces.append(view[:room])
            self._gathered += len(self._pieces[-1])
            if len(view) >= room:
                self._submit()
            view = view[room:]


class MultipartUpload(_Parts):
    """Uploads by S3's own calls, since s3fs sends one part at a time and ignores their limit."""

    def __init__(
        self, fs: Any, path: str, retried: Callable[..., Any], errors: Callable[[str], Any]
    ) -> None:
        super().__init__(PARTS_IN_FLIGHT, PARTS_IN_FLIGHT)
        self._fs, self._path, self._retried, self._errors = fs, path, retried, errors
        self._upload_id: str | None = None

    def _call_once(self, method: str, **arguments: Any) -> Any:
        bucket, key, _ = self._fs.split_path(self._path)
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._retried(self._path, lambda: self._call_once(method, **arguments))

    def _size(self, number: int) -> int:
        fixed = getattr(self._fs, "fixed_upload_size", False)  # for stores that insist on it
        return _FIXED_PART_BYTES if fixed else part_size(number)

    def _submit(self) -> None:
        if self._upload_id is None:
            self._upload_id = self._call("create_multipart_upload")["UploadId"]
        super()._submit()

    def _send(self, number: int, data: bytes) -> Any:
        reply = self._call("upload_part", UploadId=self._upload_id, PartNumber=number, Body=data)
        return finished_part(number, reply)

    def copy(self, source: str, size: int) -> None:
        """Take all the parts from another object, in place of `write`."""
        bucket, key, _ = self._fs.split_path(source)
        length = max(_COPIED_PART_BYTES, -(-size // _MOST_PARTS))
        self._upload_id = self._call("create_multipart_upload")["UploadId"]

        def copy_part(number: int, start: int) -> object:
            reply = self._call(
                "upload_part_copy",
                UploadId=self._upload_id,
                PartNumber=number,
                CopySource={"Bucket": bucket, "Key": key},
                CopySourceRange=f"bytes={start}-{min(start + length, size) - 1}",
            )
            return finished_part(number, reply["CopyPartResult"])

        for number, start in enumerate(range(0, size, length), 1):
            self._replies += self._backlog.submit(copy_part, number, start)

    def close(self) -> None:
        """Send the last part. A file that needs only one is sent whole, when it is published."""
        if self._upload_id is not None and self._gathered:
            self._submit()
        self._replies += self._backlog.drain()
        self._threads.close()

    def publish(self) -> None:
        """Make the object appear."""
        if self._upload_id is None:
            self._call("put_object", Body=self._take())
            return
        parts = {"Parts": self._replies}
        self._call("complete_multipart_upload", UploadId=self._upload_id, MultipartUpload=parts)
        self._upload_id = None

    def discard(self) -> None:
        """Drop the parts, which the store would otherwise keep, and charge for."""
        self._threads.close()
        if self._upload_id is not None:
            with contextlib.suppress(OSError), self._errors(self._path):
                self._call_once("abort_multipart_upload", UploadId=self._upload_id)


class FileUpload(_Parts):
    """Uploads through fsspec's file object, which would publish a part if it were just dropped."""

    def __init__(self, fs: Any, path: str, errors: Callable[[str], Any], hidden: bool) -> None:
        super().__init__(1, 2)
        self._fs, self._path, self._errors, self._hidden = fs, path, errors, hidden
        self._failed = False
        self._file: Any = None

    def _opened(self) -> Any:
        if self._file is None and self._hidden:
            self._file = self._fs.open(self._path, "wb", block_size=PART_BYTES, autocommit=False)
            # Left in the shared queue, it would be committed by someone else's transaction.
            with contextlib.suppress(ValueError):
                self._fs.transaction.files.remove(self._file)
        elif self._file is None:
            self._file = self._fs.open(self._path, "wb", block_size=_BLOCK_BYTES)
        return self._file

    def _send(self, number: int, data: bytes) -> None:
        if not self._failed:
            self._failed = True
            with self._errors(self._path):
                self._opened().write(data)
            self._failed = False

    def close(self) -> None:
        """Send the last bytes."""
        self._replies += self._backlog.drain()
        self._threads.close()
        with self._errors(self._path):
            self._opened().write(self._take())
            self._file.close()

    def publish(self) -> None:
        """Make the object appear."""
        if self._hidden:
            with self._errors(self._path):
                self._file.commit()

    def discard(self) -> None:
        """Cancel a hidden upload. Remove any other, which is under a staged name."""
        self._threads.close()
        if self._file is None:
            return
        if self._hidden:
            with contextlib.suppress(Exception):
                self._file.discard()
            self._file.closed = True
            return
        with contextlib.suppress(OSError), self._errors(self._path):
            self._file.close()
        with contextlib.suppress(OSError), self._errors(self._path):
            self._fs.rm_file(self._path)
