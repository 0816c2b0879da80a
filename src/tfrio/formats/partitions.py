"""Hive folders, such as `year=2024/`, whose names hold a column that their files leave out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tfrio.errors import warn
from tfrio.formats.stored import StoredFile, is_visible, matching_files
from tfrio.storage.sets import hive, listings
from tfrio.storage.sets.hive import Partition
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import has_pattern, natural_key


def _partition(folders: Iterable[str]) -> Partition:
    """As for records, but a table's empty value is null, and its text is always Unicode."""
    return {
        name: text.encode(errors="surrogateescape").decode(errors="replace") if text else None
        for name, text in hive.values_of("/".join(folders)).items()
    }


def _folders(file: StoredFile) -> list[str]:
    return hive.path_parts(file.location.path)[:-1] if isinstance(file.location, Location) else []


def partitioned_files(root: Location) -> list[StoredFile]:
    """The files in the Hive folders below a folder, in natural order."""
    files = [
        StoredFile(listings.inside(root, folders) / name, stat)
        for folders, listing in listings.walk(root).items()
        for name, stat in listing.items()
        if folders and is_visible(name)
    ]
    return sorted(files, key=lambda file: natural_key(file.name))


def matched_partitions(files: Sequence[StoredFile], given: Iterable[Location]) -> list[Partition]:
    """For each file, its Hive folders that lie below a given folder, or that a wildcard matched.

    Both `lake/y=1` and `lake/y=1/*/*` give `lake/y=1/m=2/a.csv` the column `m` alone.
    """
    if not any(_partition(_folders(file)) for file in files):
        return [{}] * len(files)
    found: dict[str, Partition] = {}
    for place in given:
        stat, parts = place.stat(), hive.path_parts(place.path.rstrip("/\\"))
        if stat is None and has_pattern(place.path):
            for file in matching_files(place):
                found[file.name] = _partition(f for f in _folders(file) if f not in parts[:-1])
        elif stat is not None and stat.is_folder:
            for file in files:
                folders = _folders(file)
                if len(folders) > len(parts) and folders[: len(parts)] == parts:
                    found.setdefault(file.name, _partition(folders[len(parts) :]))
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
