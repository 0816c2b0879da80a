"""Digests that tell a loader's files from others of the same sizes, wherever they are kept.

Saved loader states hold these, so the bytes that go into each must never change.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence

from tfrio.parallel import thread_map
from tfrio.reading.files import DataFile
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.tfrecord import inflate
from tfrio.storage.tfrecord.shard import TAIL_BYTES
from tfrio.training import appends

_FILES_FOR_ENDS = 256
_FILES_FOR_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16
_GZIP_HEADER = 10  # holds the time of writing, which says nothing of the records


def _fingerprint(file: DataFile) -> bytes:
    assert file.file.expected is not None
    return file.file.expected.fingerprint.encode()


def _end(file: DataFile) -> bytes:
    """The last bytes, which are a checksum: of the last record, or of all if it is compressed."""
    if file.file.expected is not None:
        return bytes.fromhex(file.file.expected.tail)
    count = min(TAIL_BYTES, file.size)
    with file.file.open() as source:
        return inflate.read_at(source, file.size - count, count).tobytes()


def _samples(file: DataFile) -> bytes:
    """Bytes from the start, the middle and the end."""
    starts = (0, (file.size - _SAMPLE_BYTES) // 2, file.size - _SAMPLE_BYTES)
    starts_inside = sorted({min(max(start, _GZIP_HEADER), file.size) for start in starts})
    with file.file.open() as source:
        return b"".join(
            inflate.read_at(source, start, min(_SAMPLE_BYTES, file.size - start)).tobytes()
            for start in starts_inside
        )


class Content:
    """What some files hold: by their manifests if all have one, and otherwise by a few reads."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files

    def _digest(self, part_of: Callable[[DataFile], bytes], most_files: int) -> str:
        files = self._files[:: -(-len(self._files) // most_files)]
        requests = any(file.file.is_remote and file.file.expected is None for file in files)
        digest = 0
        for part in thread_map(part_of, files, REQUESTS_AT_ONCE if requests else 1):
            digest = zlib.crc32(part.hex().encode(), digest)  # as text: a CRC of CRCs can cancel
        return f"{digest:08x}"

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """By name. "ends" is always there, so a state fits with or without the manifests."""
        ends = self._digest(_end, _FILES_FOR_ENDS)
        if all(file.file.expected is not None for file in self._files):
            return {"ends": ends, "records": self._digest(_fingerprint, len(self._files))}
        return {"ends": ends, "samples": self._digest(_samples, _FILES_FOR_SAMPLES)}

    @functools.cached_property
    def latest_appends(self) -> list[str]:
        """Marks the last shard that was appended to each set."""
        return sorted(appends.latest(self._files))

    def differs(self, saved: Mapping[str, str]) -> bool:
        """Whether a digest that both sides have shows these to be other files."""
        return any(self.digests.get(name, digest) != digest for name, digest in saved.items())
