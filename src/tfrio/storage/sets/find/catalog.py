"""What `_tfrio/` says about the files of one folder, whether or not it can be listed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from tfrio.errors import TfrioError, warn
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.intent import read_intent
from tfrio.storage.sets.manifest import (
    INTENT,
    MANIFEST,
    MAX_DOCUMENT_BYTES,
    Manifest,
    read_manifest,
)
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.shard import META, Shard, set_key, slug_of

_WEB = re.compile(r"(https?://[^?#]*)/([^/?#]*)(\?[^#]*)?(#.*)?", re.I | re.S)
_REFUSED = re.compile(r"ClientResponseError: 4(?!08|29)\d\d")
_MOST_LINKS = 40

Claim = tuple[Manifest, Shard]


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
        """As `hive.roots`."""
        for location, below in hive.roots(self.location):
            # A name in a URL is quoted once more.
            yield (
                Folder(location, self.query),
                (below if self.query is None else urllib.parse.unquote(below)),
            )

    def listing(self, prefix: str = "") -> dict[str, Stat] | None:
        """The files whose names start so; None if the folder cannot be listed."""
        try:
            found = None if self.query is not None else self.location.list(prefix)
        except PermissionError:
            return None
        return found and {name: stat for name, stat in found.items() if not stat.is_folder}

    def look_up(self, names: Iterable[str]) -> dict[str, Stat]:
        """Those of these files that are there, without a listing."""

        def look(name: str) -> Stat | None:
            try:
                return (self / name).stat()
            except OSError as error:
                if self.location.store.is_remote and is_refusal(error):
                    return None
                raise

        names = list(names)
        return {n: stat for n, stat in zip(names, for_each(self.location, look, names)) if stat}


def split(location: Location) -> tuple[Folder, str]:
    """A file's folder, and the name that it was written under."""
    if location.store.is_remote and (url := _WEB.fullmatch(location.path)):
        name = urllib.parse.unquote(url[2], errors="surrogateescape")
        return Folder(Location(location.store, url[1]), url[3] or ""), name
    return Folder(location.parent), location.name


def is_refusal(error: OSError) -> bool:
    """Whether access was denied, which is how a bucket that cannot be listed says "not found"."""
    return isinstance(error, PermissionError) or _REFUSED.search(str(error)) is not None


def link_targets(location: Location) -> Iterator[Location]:
    """Each place that a symbolic link leads through. Any of them may have the manifest."""
    path = location.path
    for _ in range(0 if location.store.is_remote else _MOST_LINKS):
        if not os.path.islink(path):
            return
        folder, name = os.path.split(os.path.join(os.path.dirname(path), os.readlink(path)))
        path = os.path.join(os.path.realpath(folder), name)
        yield Location(location.store, path)


def likely_sets(name: str) -> list[str]:
    """The names that a shard's set may have been written under: plain, or a usual template."""
    name = naming.split_partition(name)[1]
    if naming.append_tag(name):
        return [naming.appended_to(name)]
    place = naming.set_of(name)
    sets = [place[0]] if place else []
    numbers = re.fullmatch(r"(.*?)([0-9]+)(-of-[0-9]+)(.*)", name, re.S)
    if numbers := numbers or re.fullmatch(r"(.*?)([0-9]+)()([^0-9]*)", name, re.S):
        start, digits, total, end = numbers.groups()
        for form in ("", f":0{len(digits)}d", f":0{len(digits)}")[: 3 if digits[1:] else 1]:
            totals = (f"-of-{{num_shards{form}}}", total) if total else ("",)
            for field in "shard", "shard1":
                sets += [f"{start}{{{field}{form}}}{count}{end}" for count in totals]
    return sets


class Catalog:
    """One folder's manifests and intents. With no listing, they are asked for by name."""

    def __init__(self, folder: Folder, use_manifests: bool) -> None:
        self.folder, self._use_manifests = folder, use_manifests
        self._meta = Folder(folder.location / META, folder.query)
        listing = self._meta.listing()
        self._is_listed, self._entries = listing is not None, listing or {}
        self._intents = [entry for entry in self._entries if entry.endswith(INTENT)]
        self._asked: set[str] = set()
        self._slugs: set[str] = set()  # of the sets that were searched for a file
        self._loaded: dict[str, Manifest] = {}
        self._claims: dict[str, list[Claim]] = {}

    def _ask(self, entries: Iterable[str]) -> None:
        new = sorted(set(entries) - self._asked)
        self._asked.update(new)
        if self._is_listed:
            return
        try:
            found = self._meta.look_up(new)
            self._entries |= {n: stat for n, stat in found.items() if self._is_ours(n, stat)}
            self._intents += [n for n in found if n.endswith(INTENT) and n in self._entries]
        except OSError as error:
            if self._use_manifests and self.folder.query is None:
                error.add_note("To read without the manifest, pass manifest=False")
                raise
            if self._use_manifests:  # some servers fail on any path that they do not know
                warn(f"reading with no manifest, as asking for one failed: {error}")

    def _is_ours(self, entry: str, stat: Stat) -> bool:
        """Some web servers answer every path, with a page or with the data itself."""
        if self.folder.query is None:
            return True
        if stat.size > MAX_DOCUMENT_BYTES:
            return False
        with contextlib.suppress(FileNotFoundError):
            return re.match(rb'\s*\{.*"tfrio-', (self._meta / entry).read(), re.S) is not None
        return False

    def _load(self, entries: Iterable[str]) -> None:
        def read(entry: str) -> Manifest | None:
            with contextlib.suppress(FileNotFoundError):  # a commit has just removed it
                return read_manifest(self._meta / entry, self._entries[entry])
            return None

        if not self._use_manifests:
            return
        entries = list(dict.fromkeys(entries))
        self._ask(entries)
        new = [name for name in entries if name in self._entries and name not in self._loaded]
        for name, manifest in zip(new, for_each(self._meta.location, read, new)):
            if manifest is not None:
                self._loaded[name] = manifest
                for shard in manifest.shards:
                    self._claims.setdefault(shard.name, []).append((manifest, shard))

    def _load_sets(self, names: Iterable[str]) -> None:
        self._load(set_key(name) + MANIFEST for name in names)

    def manifest_of_set(self, name: str) -> Manifest | None:
        """The manifest of the set that was written under this name."""
        self._load_sets([name])
        return self._loaded.get(set_key(name) + MANIFEST)

    def claims(self, stats: Mapping[str, Stat]) -> dict[str, Claim]:
        """For those of these files that a manifest lists, the manifest and its entry."""

        def exact(name: str) -> Claim | None:
            claims = self._claims.get(name, ())
            return next((claim for claim in claims if claim[1].size == stats[name].size), None)

        own = {name: naming.split_partition(name)[1] for name in stats}
        if not self._is_listed:
            self._load_sets(s for name in stats for s in likely_sets(name)[:1])
            self._load_sets(own[name] for name in stats if not exact(name))
            self._load_sets(s for name in stats if not exact(name) for s in likely_sets(name))
        elif self._entries or any(map(naming.append_tag, stats)):  # its first commit may be near
            self._load_sets(own[name] for name in stats if name not in self._claims)
            starts = _slug_starts(name for name in stats if name not in self._claims)
            self._slugs |= starts
            self._load(
                entry
                for entry in (self._entries if starts else ())
                if entry.endswith(MANIFEST) and entry.rpartition("-")[0] in starts
            )
        return {n: exact(n) or self._claims[n][0] for n in stats if n in self._claims}

    @functools.cached_property
    def pending_tags(self) -> set[str]:
        """The tags of the appends that are under way here, or were interrupted."""
        meta, tags = self._meta.location, set[str]()
        with contextlib.suppress(PermissionError):
            for entry in meta.store.names(meta.path) if self._is_listed else ():
                if entry.endswith(naming.APPENDS):
                    tags.update(meta.store.names((meta / entry).path))
        return tags

    def omits(self, name: str) -> bool:
        """Whether this is named as an appended shard of a set here, which does not list it."""
        tag, own = naming.append_tag(name), naming.split_partition(name)[1].rpartition("-")[0]
        return tag is not None and any(
            naming.ShardNames(manifest.name).appended(tag, 1)[0].rpartition("-")[0] == own
            for manifest in self._loaded.values()
        )

    def is_stale(self) -> bool:
        """Whether a manifest that was looked for has come, gone or changed since the listing."""
        if not (self._use_manifests and self._is_listed and (self._entries or self._slugs)):
            return False
        changes = self._entries.items() ^ (self._meta.listing() or {}).items()
        return any(
            entry in self._asked or entry.rpartition("-")[0] in self._slugs
            for entry, _ in changes
            if entry.endswith(MANIFEST)
        )

    def refuse_during_commit(self, sets: Collection[str] | None, names: Collection[str]) -> None:
        """Raise if a commit touches these sets or files; any commit, if `sets` is None."""
        if not self._is_listed:
            listed = {claim[0].name for name in names for claim in self._claims.get(name, ())}
            likely = {place[0] for place in map(naming.set_of, names) if place}
            self._ask(set_key(name) + INTENT for name in {*(sets or ()), *listed, *likely})
        for entry in self._intents:
            name = next((s for s in sets or () if entry == set_key(s) + INTENT), None)
            ours, how = sets is None or name is not None, "with mode='resume'"
            try:
                intent = read_intent(self._meta / entry, self._entries[entry])
                ours, name = ours or not intent.names.isdisjoint(names), intent.manifest.name
                how = "with the same append_id" if intent.manifest.appends else how
            except FileNotFoundError:
                continue  # it has just ended, and a second look shows what it did
            except ValueError:
                ours = ours or entry.rpartition("-")[0] in _slug_starts(names)
            if ours:
                raise TfrioError(
                    f"a write of {self.folder.location / (name or '')} is being committed, or was "
                    "interrupted while committing, so its files may be part old and part new; "
                    f"wait for it, or finish it by repeating the write {how}"
                )


def _slug_starts(names: Iterable[str]) -> set[str]:
    """The slugs of all the sets that these files could belong to."""
    slugs = {slug_of(naming.split_partition(name)[1]) for name in names}
    return {slug[:length] for slug in slugs for length in range(len(slug) + 1)}
