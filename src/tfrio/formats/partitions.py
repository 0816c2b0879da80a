"""Hive folders, such as `year=2024/`, whose names hold a column that their files leave out."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from urllib.parse import unquote

from tfrio.errors import warn
from tfrio.formats.stored import StoredFile, matching_files
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import has_pattern

# The value of each column that a file's folders give it.
Partition = Mapping[str, str | None]

_NULLS = ("", "__HIVE_DEFAULT_PARTITION__")


def _parts(path: str) -> list[str]:
    return re.split(r"[/\\]", path)


def _partition(folders: Iterable[str]) -> Partition:
    pairs = (folder.partition("=") for folder in folders)
    return {
        unquote(name): None if value in _NULLS else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _folders(file: StoredFile) -> list[str]:
    return _parts(file.location.path)[:-1] if isinstance(file.location, Location) else []


def matched_partitions(files: Sequence[StoredFile], given: Iterable[Location]) -> list[Partition]:
    """For each file, the Hive folders that a wildcard matched, and not those spelled out.

    `lake/y=1/*/*` gives `lake/y=1/m=2/a.csv` the column `m` alone.
    """
    if not any(_partition(_folders(file)) for file in files):
        return [{}] * len(files)
    found: dict[str, Partition] = {}
    for pattern in given:
        if has_pattern(pattern.path) and pattern.stat() is None:
            spelled = set(_parts(pattern.path)[:-1])
            for file in matching_files(pattern):
                found[file.name] = _partition(f for f in _folders(file) if f not in spelled)
    return [found.get(file.name, {}) for file in files]


def warn_of_lost_partitions(
    files: Sequence[StoredFile], kept: Collection[str], columns: Collection[str] | None
) -> None:
    """Warn if Hive folders tell the files apart but are not among the `kept` columns."""
    partitions = [_partition(_folders(file)) for file in files]
    lost = [
        name
        for name in dict.fromkeys(name for partition in partitions for name in partition)
        if name not in kept
        and (columns is None or name in columns)
        and len({partition[name] for partition in partitions if name in partition}) > 1
    ]
    if lost:
        warn(
            f"the files lie in folders with different values of {', '.join(map(repr, lost))}, "
            "which the records will not have. Such folders become columns of Parquet, CSV and "
            "JSON Lines files where a wildcard matches them, as in 'lake/*/*'; in a shell, quote it"
        )
