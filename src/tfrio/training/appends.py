"""Tells the files that a saved state was of from those that have been appended since.

A set's shards are in the order of their commits, so a state need only name each set's last appended
shard. It does so by a *mark*, which is the same in a copy of the files.
"""

from __future__ import annotations

import itertools
import posixpath
import zlib
from collections.abc import Container, Iterator, Sequence

from tfrio.reading.files import DataFile
from tfrio.storage.sets import naming


def _appended_set(file: DataFile) -> tuple[str, str] | None:
    """The folder and the name of an appended shard's set."""
    shard = file.file.expected
    if shard is None or naming.append_tag(shard.name) is None:
        return None
    return file.name[: -len(shard.name)], naming.appended_to(posixpath.basename(shard.name))


def _mark(file: DataFile) -> str:
    """The append's tag is not enough: sets of one name get the same tag from one `append_id`."""
    shard = file.file.expected
    assert shard is not None
    return f"{zlib.crc32(f'{shard.name} {shard.fingerprint}'.encode(errors='replace')):08x}"


def _by_set(files: Sequence[DataFile]) -> Iterator[list[tuple[DataFile, str | None]]]:
    """Consecutive files that were appended to one set, or were not appended, with their marks."""
    for key, group in itertools.groupby(files, _appended_set):
        yield [(file, key and _mark(file)) for file in group]


def latest(files: Sequence[DataFile]) -> set[str]:
    """The mark of each set that has had an append."""
    return {mark for group in _by_set(files) if (mark := group[-1][1])}


def up_to(files: Sequence[DataFile], marks: Container[object]) -> list[DataFile]:
    """The files as they were when these were the latest marks."""
    kept = []
    for group in _by_set(files):
        while group and group[-1][1] is not None and group[-1][1] not in marks:
            group.pop()
        kept += [file for file, _ in group]
    return kept
