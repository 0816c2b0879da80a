"""Digests that tell a loader's files from others of the same sizes, wherever they are kept.

Saved loader states hold these, so the bytes that go into each must never change.

A set's shards are in the order of their commits, so a state need only name each set's last appended
shard to leave out the later ones. It does so by a *mark*, which is the same in a copy of the files.
"""

from __future__ import annotations

import functools
import itertools
import json
import posixpath
import zlib
from collections.abc import Callable, Container, Iterator, Sequence

from tfrio.parallel import thread_map
from tfrio.reading.files import DataFile
from tfrio.storage.sets import naming
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.tfrecord import inflate
from tfrio.storage.tfrecord.shard import TAIL_BYTES

_FILES_FOR_ENDS = 256
_FILES_FOR_SAMPLES = 16
_SAMPLE_BYTES = 1 << 16
_GZIP_HEADER = 10  # holds the time of writing, which says nothing of the records


def checksum(content: object) -> str:
    """Make a short stand-in for JSON that two loaders must agree on."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def _appended_set(file: DataFile) -> tuple[str, str] | None:
    """Return the folder and the name of an appended shard's set."""
    shard = file.file.expected
    if shard is None or naming.append_tag(shard.name) is None:
        return None
    return file.name[: -len(shard.name)], naming.appended_to(posixpath.basename(shard.name))


def _mark(file: DataFile) -> str:
    """Hash a shard. Its tag is not enough: one `append_id` gives sets of one name the same tag."""
    shard = file.file.expected
    assert shard is not None
    return f"{zlib.crc32(f'{shard.name} {shard.fingerprint}'.encode(errors='replace')):08x}"


def _by_set(files: Sequence[DataFile]) -> Iterator[list[tuple[DataFile, str | None]]]:
    """Group consecutive files that were appended to one set, or not appended, with their marks."""
    for key, group in itertools.groupby(files, _appended_set):
        yield [(file, key and _mark(file)) for file in group]


def latest_marks(files: Sequence[DataFile]) -> list[str]:
    """Mark the last shard that was appended to each set."""
    return sorted({mark for group in _by_set(files) if (mark := group[-1][1])})


def files_up_to(files: Sequence[DataFile], marks: Container[object]) -> list[DataFile]:
    """Return the files as they were when these were the latest marks."""
    kept = []
    for group in _by_set(files):
        while group and group[-1][1] is not None and group[-1][1] not in marks:
            group.pop()
        kept += [file for file, _ in group]
    return kept


def _fingerprint(file: DataFile) -> bytes:
    assert file.file.expected is not None
    return file.file.expected.fingerprint.encode()


def _end(file: DataFile) -> bytes:
    """Read the last bytes: the checksum of the last record, or of all if they are compressed."""
    if file.file.expected is not None:
        return bytes.fromhex(file.file.expected.tail)
    count = min(TAIL_BYTES, file.size)
    with file.file.open() as source:
        return inflate.read_at(source, file.size - count, count).tobytes()


def _samples(file: DataFile) -> bytes:
    """Read bytes from the start, the middle and the end."""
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
        """The digests by name. "ends" is always there, so a state fits without the manifests."""
        ends = self._digest(_end, _FILES_FOR_ENDS)
        if all(file.file.expected is not None for file in self._files):
            return {"ends": ends, "records": self._digest(_fingerprint, len(self._files))}
        return {"ends": ends, "samples": self._digest(_samples, _FILES_FOR_SAMPLES)}

    @functools.cached_property
    def latest_appends(self) -> list[str]:
        """The mark of the last shard that was appended to each set."""
        return latest_marks(self._files)
