"""Check that the files of a folder, a glob or a set's name are one whole dataset."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

from tfrio.errors import TfrioError
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.find import numbering
from tfrio.storage.sets.find.catalog import Entry
from tfrio.storage.stores.base import Location

_MOST_GAPS = 100  # that are reported for one set


def _series(folder: Location, names: Iterable[str]) -> list[numbering.Series]:
    """Group names into series, except where Spark or Arrow numbers files by the task."""
    found = numbering.series_in(list(names))
    if not hive.is_partition(folder.name):
        return found
    return [s for s in found if s.total or (s.set_name and not s.start.startswith("part"))]


def missing_shards(
    folder: Location, data: Mapping[str, Entry], is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield the set and the name of each wanted shard whose number is missing, with no manifest."""
    for series in _series(folder, data):
        if all(data[name].manifest is None or data[name].is_link for name in series.numbers):
            name = series.set_name or f"{series.start}*{series.end}"
            for gap in itertools.islice(filter(is_wanted, series.gaps()), _MOST_GAPS):
                yield name, gap


def check_sets(folder: Location, data: Mapping[str, Entry], may_merge: bool) -> None:
    """Raise if one set has files from different writes, or a sharded set lies beside other files.

    Args:
        may_merge: The user has asked for different sets together, as a glob does.
    """
    numbered: dict[str, tuple[str, int | None]] = {}
    for series in _series(folder, data):
        if series.set_name:
            numbered |= dict.fromkeys(series.numbers, (series.set_name, series.total))
    writes: dict[str, dict[object, str]] = {}  # for each set, a file of each write
    sharded = set()
    for name, entry in data.items():
        manifest = None if entry.is_link else entry.manifest
        write: object
        if manifest is not None:
            owner, write = manifest.name, "manifest"
        elif name in numbered:
            owner, write = numbered[name]
        elif naming.append_tag(name):
            continue
        else:
            owner, write = name, "one file"
        writes.setdefault(owner, {}).setdefault(write, name)
        if owner != name or (manifest and manifest.appends):
            sharded.add(owner)
    for owner, files in writes.items():
        if len(files) > 1:
            raise TfrioError(
                f"{folder} holds files of {owner!r} from different writes, such as "
                f"{' and '.join(list(files.values())[:2])}; remove the stale ones, or choose "
                "among them with a glob or a list"
            )
    if sharded and len(writes) > 1 and not may_merge:
        raise different_sets(folder, [*sorted(sharded), *sorted(writes.keys() - sharded)])


def check_partitioned_sets(folder: Location, entries: Iterable[Entry]) -> None:
    """Raise if two partitioned sets have their manifests in one folder."""
    names: dict[object, set[str]] = {}
    for entry in entries:
        if entry.manifest and entry.manifest.partition_by:
            names.setdefault(entry.home, set()).add(entry.manifest.name)
    for found in names.values():
        if len(found) > 1:
            raise different_sets(folder, sorted(found))


def different_sets(folder: Location, names: list[str]) -> TfrioError:
    """Make the error for a folder that holds more than one dataset."""
    return TfrioError(
        f"{folder} holds different sets ({', '.join(names[:5])}); read one by its name, as "
        f"in {str(folder / names[0])!r}, or merge them with a glob or a list"
    )
