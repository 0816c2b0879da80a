"""From a file, a set's name, a folder, a glob or a list of those, to files and their manifests."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tfrio.errors import CorruptRecordError, TfrioError
from tfrio.storage import naming
from tfrio.storage.intent import read_intent
from tfrio.storage.local import OpenFile
from tfrio.storage.manifest import INTENT, MANIFEST, Manifest, Shard, read_manifest
from tfrio.storage.paths import Locator, has_pattern, is_open_file, natural_key
from tfrio.storage.records import RecordFile
from tfrio.storage.staging import for_each
from tfrio.storage.store import Location, Stat

_NOT_DATA = (".json", ".crc", ".idx", ".index", ".tfindex", "_$folder$")
_MARKERS = ("SUCCESS", "DONE", "COMPLETED", "Thumbs.db", "desktop.ini")


class Found(NamedTuple):
    """The files to read, and for each the manifest that lists it, if one does."""

    files: list[RecordFile]
    manifests: list[Manifest | None]
    missing: list[CorruptRecordError]  # shards that their set should have


def is_data_name(name: str) -> bool:
    """False for the hidden, marker, index and JSON files that lie beside data."""
    return not (name.startswith((".", "_")) or name.lower().endswith(_NOT_DATA) or name in _MARKERS)


def as_list(paths: Any) -> list[Any]:
    """One path, or several."""
    single = isinstance(paths, str | bytes | os.PathLike) or is_open_file(paths, "read")
    listed = [paths] if single or not isinstance(paths, Iterable) else list(paths)
    if not listed:
        raise ValueError("the list of paths is empty")
    return listed


class _Folder:
    """What `_tfrio/` says about the files of one folder."""

    def __init__(self, location: Location, use_manifests: bool) -> None:
        self.location, self.meta = location, location / naming.META
        self._use_manifests = use_manifests
        try:
            self._entries = self.meta.list()
        except PermissionError:  # a public bucket may let its objects be read but not listed
            if not location.store.is_remote:
                raise
            self._entries = {}
        self._loaded: dict[str, Manifest] = {}
        self._claims: dict[str, list[tuple[Manifest, Shard]]] = {}

    def _load(self, entries: Iterable[str]) -> None:
        new = [name for name in entries if name in self._entries and name not in self._loaded]
        if not self._use_manifests:
            return
        read = for_each(self.meta, lambda n: read_manifest(self.meta / n, self._entries[n]), new)
        for name, manifest in zip(new, read):
            self._loaded[name] = manifest
            for shard in manifest.shards:
                self._claims.setdefault(shard.name, []).append((manifest, shard))

    def manifest_of_set(self, name: str) -> Manifest | None:
        entry = naming.set_key(name) + MANIFEST
        self._load([entry])
        return self._loaded.get(entry)

    def describe(self, stats: Mapping[str, Stat]) -> list[tuple[RecordFile, Manifest | None]]:
        """These files, each with the manifest that lists it."""
        names = stats if self._entries else ()
        self._load(naming.set_key(name) + MANIFEST for name in names)
        slugs = {naming.slug(name) for name in names if name not in self._claims}
        starts = {slug[:length] for slug in slugs for length in range(len(slug) + 1)}
        if starts:
            self._load(
                entry
                for entry in self._entries
                if entry.endswith(MANIFEST) and entry.rpartition("-")[0] in starts
            )
        described = []
        for name, stat in stats.items():
            claims: Any = self._claims.get(name, ((None, None),))
            manifest, shard = next(
                (c for c in claims if c[1] and c[1].size == stat.size), claims[0]
            )
            described.append((RecordFile(self.location / name, stat, shard), manifest))
        return described

    def refuse_during_commit(self, set_name: str | None, names: Iterable[str]) -> None:
        """Raise if a commit touches this set or these files; any commit, if `set_name` is None."""
        for entry in [entry for entry in self._entries if entry.endswith(INTENT)]:
            ours = set_name is None or entry == naming.set_key(set_name) + INTENT
            try:
                intent = read_intent(self.meta / entry, self._entries[entry])
                ours, name = ours or not intent.names.isdisjoint(names), intent.manifest.name
            except (FileNotFoundError, ValueError):
                ours, name = True, set_name or ""
            if ours:
                raise TfrioError(
                    f"a write of {self.location / name} is being committed, or was interrupted "
                    "while committing, so its files may be part old and part new; wait for it, "
                    "or finish it by repeating the write with mode='resume'"
                )


class _Search:
    def __init__(self, use_manifests: bool) -> None:
        self.found = Found([], [], [])
        self._use_manifests = use_manifests
        self._folders: dict[Location, _Folder] = {}

    def folder(self, location: Location) -> _Folder:
        if location not in self._folders:
            self._folders[location] = _Folder(location, self._use_manifests)
        return self._folders[location]

    def add(self, location: Location, stat: Stat | None) -> None:
        if stat is not None and stat.is_folder:
            self._add_folder(location)
            return
        folder, name = self.folder(location.parent), location.name
        folder.refuse_during_commit(name, [name])
        if stat is not None:
            if stat.size < 0:
                raise OSError(f"{location}: the server does not say how large the file is")
            ((file, manifest),) = folder.describe({name: stat})
            file.location = location  # with its query string, if it has one
            self._extend([(file, manifest)])
        elif not self._add_set(folder, name) and not self._add_glob(location):
            what = "no files match" if has_pattern(name) else "no such file, folder or sharded set:"
            raise FileNotFoundError(f"{what} {location}")

    def _extend(self, described: Iterable[tuple[RecordFile, Manifest | None]]) -> None:
        for file, manifest in described:
            self.found.files.append(file)
            self.found.manifests.append(manifest)

    def _add_set(self, folder: _Folder, name: str) -> bool:
        names = naming.ShardNames(name)
        manifest = folder.manifest_of_set(name)
        if manifest is None and "*" in name:
            return False
        listing = folder.location.list(names.prefix)
        if manifest is not None:
            self._require(folder, name, [shard.name for shard in manifest.shards], listing)
            self._extend(
                (RecordFile(folder.location / shard.name, listing[shard.name], shard), manifest)
                for shard in manifest.shards
                if shard.name in listing
            )
            return True
        shards = names.recognise(listing)
        if shards and not names.is_template:  # a gap does not end the set: it is reported
            sets = {n: naming.set_of(n) for n in listing}
            shards += [n for n, s in sets.items() if s and s[0] == name and s[1] < 10**5]
        shards = sorted(set(shards), key=natural_key)
        self._check_numbers(folder, name, shards)
        self._extend(folder.describe({shard: listing[shard] for shard in shards}))
        return bool(shards)

    def _require(self, folder: _Folder, name: str, wanted: Iterable[str], have: Any) -> None:
        for shard in wanted:
            if shard not in have:
                path = str(folder.location / shard)
                message = (
                    f"{path} is missing from the set {name!r}; "
                    "pass manifest=False to read the shards that are there"
                )
                self.found.missing.append(CorruptRecordError(message, path, 0, 0))

    def _check_numbers(self, folder: _Folder, name: str, shards: list[str]) -> None:
        places = [place for place in map(naming.set_of, shards) if place and place[0] == name]
        counts = {count for _, _, count in places}
        if len(counts) > 1:
            raise TfrioError(
                f"{folder.location} holds shards of {name!r} from different writes, such as "
                f"{shards[0]}; choose among them with a glob"
            )
        if places and self._use_manifests:
            numbers, count = {number for _, number, _ in places}, counts.pop()
            first = 1 if count in numbers else 0  # some writers count from one
            last = first + (count or max(numbers) + 1)
            gaps = (n for n in range(first, min(last, len(numbers) + 100)) if n not in numbers)
            stem, suffix = naming.split_suffix(name)
            total = f"-of-{count:05}" if count else ""
            self._require(folder, name, (f"{stem}-{n:05}{total}{suffix}" for n in gaps), ())

    def _add_glob(self, pattern: Location) -> bool:
        if not has_pattern(pattern.path):
            return False
        by_folder: dict[Location, dict[str, Stat]] = {}
        matches = pattern.store.glob(pattern.path)
        for path, stat in matches.items():
            match = Location(pattern.store, path)
            hidden = naming.META in path.replace(os.sep, "/").split("/")
            if not stat.is_folder and not hidden and is_data_name(match.name):
                by_folder.setdefault(match.parent, {})[match.name] = stat
        described = []
        for location, stats in by_folder.items():
            self.folder(location).refuse_during_commit(pattern.name, stats)
            described += self.folder(location).describe(stats)
        self._extend(sorted(described, key=lambda pair: natural_key(pair[0].name)))
        return bool(described)

    def _add_folder(self, location: Location) -> None:
        listing, folder = location.list(), self.folder(location)
        folder.refuse_during_commit(None, ())
        visible = sorted(filter(is_data_name, listing), key=natural_key)
        stats = {name: listing[name] for name in visible if not listing[name].is_folder}
        if not stats:
            hint = f"; it has the folders {', '.join(visible[:5])}" if visible else ""
            raise FileNotFoundError(f"{location} holds no data files{hint}")
        described = folder.describe(stats)
        places = {name: naming.set_of(name) for name in stats}
        starts = {place[0] for place in places.values() if place and (place[2] or not place[1])}
        sets: dict[str, list[str]] = {}
        manifests = {}
        for name, (_, manifest) in zip(stats, described):
            place = places[name]
            if manifest is not None and manifest.name != name:
                sets.setdefault(manifest.name, []).append(name)
                manifests[manifest.name] = manifest
            elif manifest is None and place and place[0] in starts:
                sets.setdefault(place[0], []).append(name)
        others = set(stats).difference(*sets.values())
        if len(sets) > 1 or (sets and others):
            names = [*sets, *sorted(others)][:5]
            raise TfrioError(
                f"{location} holds different sets ({', '.join(names)}); read one by its name, as "
                f"in {str(location / names[0])!r}, or merge them with a glob or a list"
            )
        for name, shards in sets.items():
            if name in manifests:
                self._require(folder, name, (shard.name for shard in manifests[name].shards), stats)
            else:
                self._check_numbers(folder, name, shards)
        self._extend(described)


def discover(paths: Any, use_manifests: bool, storage_options: Mapping[str, Any] | None) -> Found:
    """Find the files. It lists folders and reads manifests, but opens no data."""
    search, locate = _Search(use_manifests), Locator(storage_options)
    places = [OpenFile(p) if is_open_file(p, "read") else locate(p) for p in as_list(paths)]

    def look(place: Location | OpenFile) -> Any:
        return place.measure() if isinstance(place, OpenFile) else place.stat()

    remote = [place for place in places if isinstance(place, Location) and place.store.is_remote]
    for place, stat in zip(
        places, for_each(remote[0], look, places) if remote else map(look, places)
    ):
        if isinstance(place, OpenFile):
            search.found.files.append(RecordFile(place, stat))
            search.found.manifests.append(None)
        else:
            search.add(place, stat)
    return search.found
