"""The files that a folder, a glob or a set's name stands for, and whether they have changed."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable

from tfrio.storage.sets import naming, numbering
from tfrio.storage.sets.catalog import Folder, split
from tfrio.storage.stores.base import Location, Stat

Files = dict[Folder, dict[str, Stat]]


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
            added = after.keys() - before.keys()
            sets = {name for name, _ in numbering.by_write(used)}
            if (strictly and added) or any(name in sets for name, _ in numbering.by_write(added)):
                return True
        return False


def files_in(location: Location) -> Files:
    """The files of a folder."""
    return {Folder(location): {n: s for n, s in location.list().items() if not s.is_folder}}


def matches(pattern: Location) -> Files:
    """The files that a glob matches, hidden ones too."""
    found: Files = {}
    for path, stat in pattern.store.glob(pattern.path).items():
        if not stat.is_folder and naming.META not in path.replace(os.sep, "/").split("/"):
            folder, name = split(Location(pattern.store, path))
            found.setdefault(folder, {})[name] = stat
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
    return {folder: {n: stat for n, stat in listing.items() if n in own}}
