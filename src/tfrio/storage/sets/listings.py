"""The files that a folder, a glob or a set's name stands for, and whether they have changed."""

from __future__ import annotations

import contextlib
import fnmatch
import os
from collections.abc import Callable, Iterable

from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.find import classify, numbering
from tfrio.storage.sets.find.catalog import Folder, split
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.shard import META

Files = dict[Folder, dict[str, Stat]]

# A write does not list a folder with so many entries, or filling it would take quadratic time.
CROWDED = 512
_REMOTE_LOOKS = 2  # in one folder. For more files, a listing is cheaper


class Look:
    """Files as they were at one time, with the means to look again."""

    def __init__(self, take: Callable[[], Files]) -> None:
        self.take, self.files = take, take()
        self.used: Files = {}

    def is_stale(self, strictly: bool) -> bool:
        """Whether a set that was used has gained or lost files; `strictly`, any change to one."""
        now = self.take()
        for folder, used in self.used.items():
            before, after = self.files.get(folder, {}), now.get(folder, {})
            if any(n not in after or (strictly and after[n] != used[n]) for n in used):
                return True
            # Appended shards count from their manifest's commit, and not from when they appear.
            added = {n for n in after.keys() - before.keys() if not naming.append_tag(n)}
            sets = {name for name, _ in numbering.by_write(used)}
            if (strictly and added) or any(name in sets for name, _ in numbering.by_write(added)):
                return True
        return False


def files_in(location: Location) -> Files:
    """The files of a folder; and if none is named like data, those of the Hive folders below."""
    listing = location.list()
    found = {Folder(location): {n: s for n, s in listing.items() if not s.is_folder}}
    has_partitions = any(stat.is_folder and hive.is_partition(n) for n, stat in listing.items())
    if has_partitions and not any(map(classify.is_named_like_data, found[Folder(location)])):
        return files_below(location)
    return found


def walk(root: Location) -> dict[str, dict[str, Stat]]:
    """The files in a folder (under "") and in each Hive folder below it (under "y=1/m=2/")."""
    found: dict[str, dict[str, Stat]] = {}
    level = [""]
    while level:
        listings = for_each(root, lambda path: inside(root, path).list(), level)
        below: list[str] = []
        for path, listing in zip(level, listings):
            found[path] = {name: stat for name, stat in listing.items() if not stat.is_folder}
            inner = filter(hive.is_partition, listing.keys() - found[path].keys())
            below += [f"{path}{name}/" for name in inner]
        level = below
    return found


def files_below(root: Location) -> Files:
    """The files of a folder, and of each Hive folder below it."""
    return {Folder(inside(root, folders)): files for folders, files in walk(root).items()}


def shards_of(folder: Folder, names: Iterable[str]) -> Files:
    """Those of a set's shards that are there, whether or not the folder can be listed."""
    names = list(names)
    if folder.query is None and any("/" in name for name in names):
        with contextlib.suppress(PermissionError):
            return {folder: look_up(folder.location, names)}
    return {folder: folder.look_up(names)}


def inside(root: Location, folders: str) -> Location:
    """The folder at a relative path, such as "y=1/m=2/" or ""."""
    return root / folders.rstrip("/") if folders else root


def look_up(root: Location, paths: Iterable[str]) -> dict[str, Stat]:
    """Those of these relative paths that are files."""
    wanted: dict[str, list[str]] = {}
    for folders, name in map(naming.split_partition, dict.fromkeys(paths)):
        wanted.setdefault(folders, []).append(name)

    def look(folders: str) -> dict[str, Stat]:
        folder, names = inside(root, folders), wanted[folders]
        if root.store.is_remote and len(names) > _REMOTE_LOOKS:
            stats = list(map(folder.list().get, names))
        else:
            stats = [(folder / name).stat() for name in names]
        return {folders + n: stat for n, stat in zip(names, stats) if stat and not stat.is_folder}

    return {path: stat for found in for_each(root, look, wanted) for path, stat in found.items()}


def few_names(folder: Location) -> list[str] | None:
    """The names in a folder, or None if it is crowded."""
    names = list(folder.store.names(folder.path, CROWDED))
    return names if len(names) < CROWDED else None


def matches(pattern: Location) -> Files:
    """The files that a glob matches, hidden too; with no data, those in its Hive folders."""
    found: Files = {}
    partitions = []
    for path, stat in pattern.store.glob(pattern.path).items():
        if not stat.is_folder and META not in path.replace(os.sep, "/").split("/"):
            folder, name = split(Location(pattern.store, path))
            found.setdefault(folder, {})[name] = stat
        elif stat.is_folder and hive.is_partition((inner := Location(pattern.store, path)).name):
            partitions.append(inner)
    if partitions and all(classify.is_companion_name(n) for s in found.values() for n in s):
        return {f: stats for inner in partitions for f, stats in files_below(inner).items()}
    for folder, stats in found.items() if not pattern.store.is_remote else ():
        # Here `*` passes over hidden files, which may deserve a warning.
        hidden = (folder.listing(".") or {}).items()
        stats.update((n, stat) for n, stat in hidden if fnmatch.fnmatchcase(n, pattern.name))
    return found


def relatives(folder: Folder, name: str) -> Files:
    """The files that are named like shards of this set. With no listing, not even the folder."""
    spec, names = numbering.shard_spec(name), naming.ShardNames(name)
    prefix = naming.ShardNames(spec.start).prefix if spec else names.prefix
    listing = folder.listing(prefix) if spec or "*" not in name else None
    if listing is None:
        return {}
    own = {name, *names.recognise(listing), *(spec.among(listing) if spec else ())}
    own.update(n for n in listing if (place := naming.set_of(n)) and place[0] == name)
    own.update(filter(naming.append_tag, listing))
    return {folder: {n: stat for n, stat in listing.items() if n in own}}
