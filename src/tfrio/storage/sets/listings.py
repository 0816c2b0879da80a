"""List and look up files, in stores that allow listing and in those that do not."""

from __future__ import annotations

import contextlib
import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat

# A write does not list a folder with so many entries, or filling it would take quadratic time.
CROWDED = 512
_MOST_STATS = 2  # in one remote folder. For more files, a listing is cheaper
_MOST_LINKS = 40
_WEB = re.compile(r"(https?://[^?#]*)/([^/?#]*)(\?[^#]*)?(#.*)?", re.I | re.S)
_DENIED = re.compile(r"ClientResponseError: 4(?!08|29)\d\d")


class Folder(NamedTuple):
    """A folder. On the web it keeps its URL's password and query, which its files need too."""

    location: Location
    query: str | None = None  # None where it is not on the web

    def __truediv__(self, name: str) -> Location:
        if self.query is None:
            return self.location / name
        quoted = urllib.parse.quote(name, errors="surrogateescape")
        return Location(self.location.store, f"{self.location.path}/{quoted}{self.query}")

    def roots(self) -> Iterator[tuple[Folder, str]]:
        """Yield this folder and the parents of Hive folders, each with the path down to here."""
        for location, below in hive.roots(self.location):
            path = below if self.query is None else urllib.parse.unquote(below)
            yield Folder(location, self.query), path

    def listing(self, prefix: str = "") -> dict[str, Stat] | None:
        """List the files whose names start with `prefix`. Return None if listing is denied."""
        try:
            found = None if self.query is not None else self.location.list(prefix)
        except PermissionError:
            return None
        return found and files_only(found)

    def look_up(self, paths: Iterable[str]) -> dict[str, Stat]:
        """Return those of these relative paths that exist, without listing anything."""
        paths = list(paths)
        stats = for_each(self.location, lambda path: stat_or_denial(self / path), paths)
        return {path: stat for path, stat in zip(paths, stats) if isinstance(stat, Stat)}

    def find(self, paths: list[str]) -> dict[str, Stat]:
        """Return those of these relative paths that exist, by listing if that is allowed."""
        if self.query is None:
            with contextlib.suppress(PermissionError):
                return look_up(self.location, paths)
        return self.look_up(paths)


def split(location: Location) -> tuple[Folder, str]:
    """Return a file's folder, and its name without a URL's quoting."""
    if location.store.is_remote and (url := _WEB.fullmatch(location.path)):
        name = urllib.parse.unquote(url[2], errors="surrogateescape")
        return Folder(Location(location.store, url[1]), url[3] or ""), name
    return Folder(location.parent), location.name


def stat_or_denial(place: Location) -> Stat | OSError | None:
    """Stat a path, but return a denial: a bucket that forbids listing says "not found" that way."""
    try:
        return place.stat()
    except OSError as error:
        is_denied = isinstance(error, PermissionError) or _DENIED.search(str(error))
        if place.store.is_remote and is_denied:
            return error
        raise


def link_targets(location: Location) -> Iterator[Location]:
    """Yield each place that a symbolic link leads through. Any of them may have the manifest."""
    path = location.path
    for _ in range(0 if location.store.is_remote else _MOST_LINKS):
        if not os.path.islink(path):
            return
        folder, name = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
        path = os.path.join(os.path.realpath(folder), name)
        yield Location(location.store, path)


def files_only(listing: dict[str, Stat]) -> dict[str, Stat]:
    """Return a listing without its folders."""
    return {name: stat for name, stat in listing.items() if not stat.is_folder}


def inside(root: Location, folders: str) -> Location:
    """Return the folder at a relative path, such as "y=1/m=2/" or ""."""
    return root / folders.rstrip("/") if folders else root


def walk(root: Location) -> Iterator[tuple[str, dict[str, Stat]]]:
    """Yield the listing of a folder (as "") and of each Hive folder below it (as "y=1/m=2/")."""
    level = [""]
    while level:
        found = list(zip(level, for_each(root, lambda path: inside(root, path).list(), level)))
        yield from found
        level = [
            f"{path}{name}/"
            for path, listing in found
            for name, stat in listing.items()
            if stat.is_folder and hive.is_partition(name)
        ]


def look_up(root: Location, paths: Iterable[str]) -> dict[str, Stat]:
    """Return those of these relative paths that are files."""
    wanted: dict[str, list[str]] = {}
    for folders, name in map(naming.split_partition, dict.fromkeys(paths)):
        wanted.setdefault(folders, []).append(name)

    def look(folders: str) -> dict[str, Stat]:
        folder, names = inside(root, folders), wanted[folders]
        if root.store.is_remote and len(names) > _MOST_STATS:
            stats = list(map(folder.list().get, names))
        else:
            stats = [(folder / name).stat() for name in names]
        return {folders + n: stat for n, stat in zip(names, stats) if stat and not stat.is_folder}

    return {path: stat for found in for_each(root, look, wanted) for path, stat in found.items()}


def few_names(folder: Location) -> list[str] | None:
    """Return the names in a folder, or None if it is crowded."""
    names = list(folder.store.names(folder.path, CROWDED))
    return names if len(names) < CROWDED else None
