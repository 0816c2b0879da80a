"""List the files that a folder, a glob or a set's name may stand for, and notice changes."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tfrio.storage.sets import hive, listings, naming
from tfrio.storage.sets.find import numbering
from tfrio.storage.sets.listings import Folder, split
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.shard import META

Files = dict[Folder, dict[str, Stat]]


class Listing(NamedTuple):
    """Files by folder, and the subfolders that were seen but not entered."""

    files: Files
    subfolders: Sequence[Location] = ()


class Snapshot:
    """A listing that can be taken again, to see whether the files that were `used` have changed."""

    def __init__(self, take: Callable[[], Listing]) -> None:
        self.take = take
        self.files, self.subfolders = take()
        self.used: Files = {}

    def is_stale(self, strictly: bool) -> bool:
        """Return whether a used set has gained or lost files. `strictly`, any change counts."""
        now = self.take().files
        for folder, used in self.used.items():
            before, after = self.files.get(folder, {}), now.get(folder, {})
            if any(n not in after or (strictly and after[n] != used[n]) for n in used):
                return True
            # Appended shards count from their manifest's commit, and not from when they appear.
            added = {n for n in after.keys() - before.keys() if not naming.append_tag(n)}
            if added and (strictly or _set_names(added) & _set_names(used)):
                return True
        return False


def _set_names(names: Iterable[str]) -> set[str]:
    return {place[0] for place in map(naming.set_of, names) if place}


def folder(root: Location) -> Listing:
    """List a folder and the Hive folders below it."""
    files, subfolders = {}, []
    for path, listing in listings.walk(root):
        place = listings.inside(root, path)
        files[Folder(place)] = listings.files_only(listing)
        subfolders += [place / n for n, s in listing.items() if s.is_folder and _is_ordinary(n)]
    return Listing(files, subfolders)


def _is_ordinary(folder_name: str) -> bool:
    """Return False for a Hive folder, and for one that is hidden or holds sidecars."""
    is_hidden = folder_name.startswith((".", "_")) or folder_name == naming.SIDECARS
    return not (is_hidden or hive.is_partition(folder_name))


def glob(pattern: Location) -> Listing:
    """List what a glob matches, hidden files too, and the Hive folders that it matches."""
    files: Files = {}
    partitions, subfolders = [], []
    for path, stat in pattern.store.glob(pattern.path).items():
        place = Location(pattern.store, path)
        if not stat.is_folder and META not in hive.path_parts(path):
            parent, name = split(place)
            files.setdefault(parent, {})[name] = stat
        elif stat.is_folder and hive.is_partition(place.name):
            partitions.append(place)
        elif stat.is_folder and _is_ordinary(place.name):
            subfolders.append(place)
    if "**" in pattern.path and files:
        partitions, subfolders = [], []  # the pattern has entered them itself
    for parent, stats in files.items() if not pattern.store.is_remote else ():
        # Here `*` passes over hidden files, which may deserve a warning.
        hidden = (parent.listing(".") or {}).items()
        stats.update((n, stat) for n, stat in hidden if fnmatch.fnmatchcase(n, pattern.name))
    for below in map(folder, partitions):
        files |= below.files
        subfolders += below.subfolders
    return Listing(files, subfolders)


def would_match(pattern: str, path: str) -> bool:
    """Return whether a glob would find a file at this path, or a Hive folder that holds it."""
    from fsspec.utils import glob_translate

    wanted, parts = hive.path_parts(pattern), hive.path_parts(path)
    # Folders that exist as written are not patterns, whatever brackets they hold.
    literal = len(os.path.commonprefix([wanted[:-1], parts]))  # noqa: RUF071
    rest = "/".join(p if p == "**" else re.sub(r"\*+", "*", p) for p in wanted[literal:])
    patterns = map(glob_translate, (rest, f"{rest}/**"))
    return any(re.match(each, "/".join(parts[literal:])) for each in patterns)


def set_name(parent: Folder, name: str) -> Listing:
    """List the files that are named like a set's shards. If listing is denied, omit the folder."""
    spec = numbering.shard_spec(name)
    prefix = naming.ShardNames(spec.start if spec else name).prefix
    listing = parent.listing(prefix) if spec or "*" not in name else None
    if listing is None:
        return Listing({})
    own = {name, *numbering.shards_of(name, listing), *(spec.among(listing) if spec else ())}
    return Listing({parent: {n: s for n, s in listing.items() if n in own or naming.append_tag(n)}})


def unescaped(place: Location) -> Location:
    """Take `{{` for one brace, as `write` does, unless files have the name as it is given."""
    if "{{" not in place.path or place.stat() or any(set_name(*split(place)).files.values()):
        return place
    return place._replace(path=place.path.replace("{{", "{").replace("}}", "}"))


def at_once(places: Iterable[object], function: Any, items: Any) -> list[Any]:
    """Apply a function to each item: to many at once, if any of these places is remote."""
    remote = [place for place in places if isinstance(place, Location) and place.store.is_remote]
    return for_each(remote[0], function, items) if remote else list(map(function, items))


def neighbours(parent: Folder, names: list[str], at_any_cost: bool) -> Iterable[str]:
    """List the names beside some files. Skip a remote or crowded folder, unless `at_any_cost`."""
    if at_any_cost:
        stems = [naming.split_suffix(name)[0] for name in names]
        return parent.listing(os.path.commonprefix(stems)) or ()  # noqa: RUF071
    with contextlib.suppress(PermissionError):
        if not parent.location.store.is_remote:
            return listings.few_names(parent.location) or ()
    return ()
