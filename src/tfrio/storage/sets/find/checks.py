"""Check that the files of a folder, a glob or a set's name are one whole dataset."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from tfrio.errors import TfrioError
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.find import classify
from tfrio.storage.sets.find.catalog import Entry
from tfrio.storage.sets.find.numbering import Series, series_in
from tfrio.storage.sets.listings import link_targets
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord.scan import RecordFile

_MOST_GAPS = 100  # that are reported for one set
_MOST_FOLDERS, _MOST_NAMES = 32, 256  # that are looked at in subfolders, which may be vast


def shard_series(folder: Location, names: Iterable[str]) -> list[Series]:
    """Group names into series, except where Spark or Arrow numbers files by the task."""
    found = series_in(list(names))
    if not hive.is_partition(folder.name):
        return found
    return [s for s in found if s.total or (s.set_name and not s.start.startswith("part"))]


def missing_shards(
    data: Mapping[str, Entry], numbered: list[Series], is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield the set and the name of each wanted shard whose number is missing, with no manifest."""
    for series in numbered:
        if all(data[name].manifest is None or data[name].is_link for name in series.numbers):
            name = series.set_name or f"{series.start}*{series.end}"
            for gap in itertools.islice(filter(is_wanted, series.gaps()), _MOST_GAPS):
                yield name, gap


def check_sets(
    folder: Location, data: Mapping[str, Entry], numbered: list[Series], may_merge: bool
) -> None:
    """Raise if one set has files from different writes, or a sharded set lies beside other files.

    Args:
        may_merge: The user has asked for different sets together, as a glob does.
    """
    unlisted: dict[str, tuple[str, int | None]] = {}
    for series in numbered:
        if set_name := series.set_name:
            unlisted |= dict.fromkeys(series.numbers, (set_name, series.total))
    writes: dict[str, dict[object, str]] = {}  # for each set, a file of each write
    sharded = set()
    for name, entry in data.items():
        manifest = None if entry.is_link else entry.manifest
        write: object
        if manifest is not None:
            owner, write = manifest.name, "manifest"
        elif name in unlisted:
            owner, write = unlisted[name]
        elif naming.append_tag(name):
            continue
        else:
            owner, write = name, "one file"
        writes.setdefault(owner, {}).setdefault(write, name)
        if owner != name or (manifest and manifest.has_grown_or_changed):
            sharded.add(owner)
    for owner, files in writes.items():
        if len(files) > 1:
            raise TfrioError(
                f"{folder} holds files of {owner!r} from different writes, such as "
                f"{' and '.join(list(files.values())[:2])}; remove the stale ones, or choose "
                "among them with a glob or a list"
            )
    if sharded and len(writes) > 1 and not may_merge:
        raise _different_sets(folder, [*sorted(sharded), *sorted(writes.keys() - sharded)])


def check_twins(folder: Location, names: Collection[str]) -> None:
    """Raise if a file lies beside a copy of itself, going by their names."""
    if len(set(map(classify.masked, names))) < 2:
        return
    groups: dict[str, list[tuple[bool, str]]] = {}
    for name in names:
        stem, is_copy = classify.original_of(name)
        groups.setdefault(stem, []).append((is_copy, name))
    for group in groups.values():
        (is_copy, original), *others = sorted(group)
        if others and not is_copy:  # `a (1)` and `a (2)` with no `a` are only numbered
            raise TfrioError(
                f"{folder} holds both {original} and {others[0][1]}, which are named like copies "
                "of one file, so its records would come twice; remove one, or choose with a "
                "narrower glob or a list"
            )


def check_folder(folder: Location, files: Sequence[tuple[str, Entry]]) -> None:
    """Raise if a folder has data beside Hive folders, two partitioned sets, or two splits."""
    (first_name, first), (last_name, last) = files[0], files[-1]  # its own files come first
    if first.file.location == folder / first_name and last.file.location != folder / last_name:
        raise _stray_file(first.file, last.file.name)
    partitioned: dict[object, set[str]] = {}
    for _, entry in files:
        if entry.manifest and entry.manifest.partition_by:
            partitioned.setdefault(entry.home, set()).add(entry.manifest.name)
    for names in partitioned.values():
        if len(names) > 1:
            raise _different_sets(folder, sorted(names))
    _check_splits(folder, files)


def _check_splits(folder: Location, files: Iterable[tuple[str, Entry]]) -> None:
    """Raise if the files are from different splits, by their manifests or their names."""
    parts: dict[object, dict[object, str]] = {}  # for each split, a file of each of its parts
    forms: dict[str, str] = {}
    for name, entry in files:
        forms.setdefault(classify.masked(name), name)
        for split in entry.manifest.provenance.splits if entry.manifest else ():
            parts.setdefault(split.rule, {}).setdefault(split.parts, name)
    words: dict[object, str] = {classify.split_words(n): n for n in reversed(forms.values())}
    others = [name for name in forms if not classify.split_words(name)]
    if len(others) > 1:  # among many other names, "train" may be a class and "dev" a site
        words.pop(())
    for examples in (*parts.values(), words):
        if len(examples) > 1:
            found = sorted(examples.values())
            raise TfrioError(
                f"{folder} holds different sets ({', '.join(found[:5])}), which are the splits "
                f"of a dataset; name the files of one split, as in {str(folder / found[0])!r}, "
                "or merge them with a glob or a list"
            )


def check_subfolders(files: list[RecordFile], folders: Sequence[Location], records: bool) -> None:
    """Raise if a subfolder that is not read holds more data like these files, or any `records`."""
    if not (files and folders):
        return
    extensions = {classify.extension(file.location.name) for file in files} - {""}
    read = {file.location for file in files}

    def is_data(file: Location) -> bool:
        is_records = records and classify.is_named_like_records(file.name)
        is_like = is_records or classify.extension(file.name) in extensions
        return is_like and read.isdisjoint(link_targets(file))

    if below := data_below(folders, is_data):
        raise _stray_file(files[0], below)


def data_below(
    subfolders: Iterable[Location], is_data: Callable[[Location], bool]
) -> Location | None:
    """Look for a data file in some folders, and in a few of the folders below them."""
    queue = sorted(subfolders, key=lambda folder: natural_key(folder.path))
    local = sum(not folder.store.is_remote for folder in queue)
    for folder in itertools.islice(queue, local + _MOST_FOLDERS):
        with contextlib.suppress(PermissionError):
            for name in sorted(folder.store.names(folder.path, _MOST_NAMES)):
                if classify.is_visible(name) and is_data(folder / name):
                    return folder / name
                if not (classify.extension(name) or name.startswith((".", "_"))):
                    queue.append(folder / name)  # it may be a folder
    return None


def _stray_file(file: RecordFile, below: object) -> TfrioError:
    """Make the error for a data file that lies beside folders with more."""
    assert isinstance(file.location, Location)
    folder, suffix = file.location.parent, classify.extension(file.location.name)
    while not str(below).startswith(str(folder / "")) and folder.parent != folder:
        folder = folder.parent
    pattern = f"*.{suffix}*" if suffix else "*"
    return TfrioError(
        f"there is data both in {file.name} and in subfolders, such as {below}; choose with a "
        f"glob, such as {str(folder / pattern)!r} or {str(folder / '**' / pattern)!r}, or move "
        "the stray files away"
    )


def _different_sets(folder: Location, names: list[str]) -> TfrioError:
    return TfrioError(
        f"{folder} holds different sets ({', '.join(names[:5])}); read one by its name, as "
        f"in {str(folder / names[0])!r}, or merge them with a glob or a list"
    )
