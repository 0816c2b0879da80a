"""What one search for files has found, and what the manifests say of those files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tfrio.errors import CorruptRecordError, warn
from tfrio.storage.sets import hive, listings, naming
from tfrio.storage.sets.find import classify
from tfrio.storage.sets.find.catalog import Catalog, Claim, Folder, link_targets, split
from tfrio.storage.sets.find.classify import is_data_name
from tfrio.storage.sets.listings import Files, Look
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import Shard

Described = tuple[RecordFile, Manifest | None]


class Found(NamedTuple):
    """The files to read, and for each the manifest that lists it, if one does."""

    files: list[RecordFile]
    manifests: list[Manifest | None]
    missing: list[CorruptRecordError]  # shards that their set should have
    notes: classify.LeftOut
    # For each file, the values of the Hive folders below the given path or matched by a wildcard.
    partitions: list[hive.Partition]

    def warn(self) -> None:
        """Give the notes as warnings: the first ten, and a count of the rest."""
        for path, note in self.notes[:10]:
            warn(f"{path}: {note}")
        if self.notes[10:]:
            warn(f"there are warnings for {len(self.notes) - 10} more files: see tfrio.verify")


class Findings:
    """The steps that every kind of path shares. Each folder's `_tfrio/` is listed only once."""

    def __init__(self, use_manifests: bool) -> None:
        self.found = Found([], [], [], [], [])
        self.looks: list[Look] = []
        self._use_manifests = use_manifests
        self._catalogs: dict[Folder, Catalog] = {}
        self._homes: dict[int, Folder] = {}  # the folder of each manifest, by the manifest's id

    def manifests_changed(self) -> bool:
        """Whether a commit ended while its manifest was being looked for."""
        return any(catalog.is_stale() for catalog in self._catalogs.values())

    def _look(self, take: Callable[[], Files]) -> Look:
        self.looks.append(Look(take))
        return self.looks[-1]

    def _catalog(self, folder: Folder) -> Catalog:
        if folder not in self._catalogs:
            self._catalogs[folder] = Catalog(folder, self._use_manifests)
        return self._catalogs[folder]

    def _open_catalogs(self, folders: Iterable[Folder]) -> None:
        new = [folder for folder in folders if folder not in self._catalogs]
        at_once([folder.location for folder in new], self._catalog, new)

    def _claims(self, folder: Folder, stats: Mapping[str, Stat]) -> dict[str, Claim]:
        """What the manifests in this folder, or of partitioned sets above, say of these files."""
        claims: dict[str, Claim] = {}
        for root, below in folder.roots():
            if asked := {below + name: stat for name, stat in stats.items() if name not in claims}:
                for path, claim in self._catalog(root).claims(asked).items():
                    claims[path.removeprefix(below)], self._homes[id(claim[0])] = claim, root
        return claims

    def _own_manifests(self, folder: Folder, data: Mapping[str, Described]) -> dict[str, Manifest]:
        """Those in this folder. Links may gather any shards of any sets."""
        stats = {name: file.stat for name, (file, manifest) in data.items() if manifest}
        return {name: claim[0] for name, claim in self._claims(folder, stats).items()}

    def _refuse_during_commit(
        self, folder: Folder, sets: Collection[str] | None, names: Collection[str]
    ) -> None:
        for root, below in folder.roots():
            paths = [below + name for name in names] if below else names
            self._catalog(root).refuse_during_commit(() if below else sets, paths)

    def _describe(self, folder: Folder, stats: Mapping[str, Stat]) -> dict[str, Described]:
        """These files, each with the manifest that lists it, here or where it links to."""
        claims, described = self._claims(folder, stats), {}
        for name, stat in stats.items():
            location, claim = folder / name, claims.get(name)
            for home, own_name in map(split, () if claim else link_targets(location)):
                claim = self._claims(home, {own_name: stat}).get(own_name)
                self._refuse_during_commit(home, (), [own_name])
                if claim:
                    break
            manifest, shard = claim or (None, None)
            described[name] = RecordFile(location, stat, shard), manifest
        return described

    def _settle(
        self,
        folder: Folder,
        described: Mapping[str, Described],
        sets: Collection[str] | None,
        look: Look | None = None,
    ) -> None:
        """Take these files for data, unless they are being committed."""
        self._refuse_during_commit(folder, sets, described)
        for file, _ in described.values():
            if file.stat.size < 0:
                raise OSError(f"{file.name}: the server does not say how large the file is")
        if look is not None:
            look.used[folder] = {name: file.stat for name, (file, _) in described.items()}

    def _extend(
        self,
        described: Iterable[Described],
        partition_of: Callable[[RecordFile], hive.Partition] = lambda _: {},
    ) -> None:
        for file, manifest in described:
            self.found.partitions.append(partition_of(file))
            self.found.files.append(file)
            self.found.manifests.append(manifest)

    def _report(self, folder: Folder, name: str, absent: Iterable[str]) -> None:
        for shard in absent:
            path = str(folder / shard)
            problem = f"is missing from the set {name!r}"
            message = f"{path} {problem}; pass manifest=False to read the shards that are there"
            error = CorruptRecordError(message, path, 0, 0)
            self.found.missing.append(error.stating(f"it {problem}"))

    def _shards(self, manifest: Manifest, shards: Sequence[Shard]) -> list[Described]:
        """Shards of a manifest that no listing has shown. Those that are missing are reported."""
        if not shards:
            return []
        home, names = self._homes[id(manifest)], [shard.name for shard in shards]
        look = self._look(functools.partial(listings.shards_of, home, names))
        return self._add_listed(home, manifest, shards, look)

    def _add_listed(
        self, folder: Folder, manifest: Manifest, shards: Sequence[Shard], look: Look
    ) -> list[Described]:
        listing = look.files[folder]
        described: dict[str, Described] = {
            shard.name: (RecordFile(folder / shard.name, listing[shard.name], shard), manifest)
            for shard in shards
            if shard.name in listing
        }
        self._settle(folder, described, [manifest.name], look)
        self._report(folder, manifest.name, (s.name for s in shards if s.name not in listing))
        return list(described.values())

    def _add_appended(self, index: int) -> None:
        """Follow a set's first file with its appended shards, unless the paths name one."""
        found, manifest = self.found, self.found.manifests[index]
        assert manifest is not None
        folders = naming.split_partition(listed_name(found.files[index]))[0]
        shards = [s for s in manifest.shards if s.name.startswith(folders)][1:]
        if set(shards).isdisjoint(file.expected for file in found.files):
            files = [file for file, _ in self._shards(manifest, shards)]
            after = slice(index + 1, index + 1)
            found.files[after], found.manifests[after] = files, [manifest] * len(files)
            found.partitions[after] = [{}] * len(files)

    def _data_in(self, folder: Folder, look: Look, pattern: str | None) -> dict[str, Described]:
        """The data among the files of a folder, or among those that a pattern matched there."""
        stats = look.files[folder]
        hidden_too = pattern is not None and pattern.startswith(".")
        # Hidden and JSON files would have every manifest in the folder read.
        asked = {n: stat for n, stat in stats.items() if hidden_too or is_data_name(n)}
        described = self._describe(folder, asked)
        for name in stats.keys() - asked.keys():
            described[name] = RecordFile(folder / name, stats[name]), None
        for name, (file, manifest) in list(described.items()) if self._use_manifests else ():
            if manifest is None and self._is_uncommitted(folder, name, file):
                del described[name]
        names, notes = classify.choose({n: d[0] for n, d in described.items()}, hidden_too)
        self.found.notes.extend(notes)
        data = {name: described[name] for name in sorted(names, key=natural_key)}
        self._settle(folder, data, None if pattern is None else [pattern], look)
        return data

    def _is_uncommitted(self, folder: Folder, name: str, file: RecordFile) -> bool:
        """Whether a file that no manifest lists is from an append that has not committed."""
        tag = naming.append_tag(name)
        catalogs = [self._catalog(root) for root, _ in folder.roots()] if tag else []
        if any(tag in catalog.pending_tags for catalog in catalogs):
            return True
        if any(catalog.omits(name) for catalog in catalogs):
            self.found.notes.append(
                (file.name, "its append was never committed, so it is left out")
            )
            return True
        return False

    def _in_order(
        self, described: list[Described], is_wanted: Callable[[str], bool]
    ) -> list[Described]:
        """Sort what a listing gave, with appended shards after their set's others, as committed.

        A set with appends or partitions is first completed from its manifest, which may be newer
        than the listing, and may have shards in folders that are gone.
        """
        seen = {(id(manifest), file.expected) for file, manifest in described}
        places: dict[tuple[int, Shard | None], tuple[object, int]] = {}
        for key, manifest in {id(m): m for _, m in described if m and m.version > 1}.items():
            home = self._homes[key]
            absent = [s for s in manifest.shards if (key, s) not in seen]
            described += self._shards(
                manifest, [s for s in absent if is_wanted((home / s.name).path)]
            )
            firsts = [shard.name for shard in manifest.shards if not naming.append_tag(shard.name)]
            anchor = max(natural_key(str(home / name)) for name in firsts or [manifest.name])
            for number, shard in enumerate(manifest.shards[len(firsts) :], 1):
                places[key, shard] = anchor, number

        def place(pair: Described) -> Any:
            return places.get((id(pair[1]), pair[0].expected)) or (natural_key(pair[0].name), 0)

        return sorted(described, key=place)


def listed_name(file: RecordFile) -> str:
    """A shard's path from its set's folder."""
    assert file.expected is not None
    return file.expected.name


def at_once(places: Iterable[object], function: Any, items: Any) -> list[Any]:
    """Apply a function to each item: to many at once, if any of these places is remote."""
    remote = [place for place in places if isinstance(place, Location) and place.store.is_remote]
    return for_each(remote[0], function, items) if remote else list(map(function, items))
