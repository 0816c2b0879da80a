"""Read the manifests and intents in `_tfrio/`, whether or not that folder can be listed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from tfrio.errors import CorruptRecordError, FileGoneError, TfrioError
from tfrio.storage.sets import naming
from tfrio.storage.sets.intent import read_intent
from tfrio.storage.sets.listings import Folder, link_targets, split
from tfrio.storage.sets.manifest import (
    INTENT,
    MANIFEST,
    MAX_DOCUMENT_BYTES,
    Manifest,
    read_manifest,
)
from tfrio.storage.sets.staging import for_each
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import META, Shard, set_key, slug_of


class Entry(NamedTuple):
    """A file, with the manifest that lists it and that manifest's folder, if there is one."""

    file: RecordFile
    manifest: Manifest | None = None
    home: Folder | None = None
    is_link: bool = False  # the manifest lists the file that this one links to


class Catalog:
    """One folder's manifests and intents. With no listing, they are requested by name."""

    def __init__(self, folder: Folder, use_manifests: bool) -> None:
        self.folder, self._use_manifests = folder, use_manifests
        self._meta = Folder(folder.location / META, folder.query)
        listing = self._meta.listing()
        self._is_listed, self._documents = listing is not None, listing or {}
        self._intents = [name for name in self._documents if name.endswith(INTENT)]
        self._requested: set[str] = set()
        self._slugs: set[str] = set()  # of the sets that were searched for a file
        self._loaded: dict[str, Manifest] = {}
        self._shards: dict[str, list[tuple[Manifest, Shard]]] = {}

    def _request(self, documents: Iterable[str]) -> None:
        new = sorted(set(documents) - self._requested)
        self._requested.update(new)
        if self._is_listed:
            return
        try:
            found = {n: s for n, s in self._meta.look_up(new).items() if self._is_ours(n, s)}
        except OSError as error:
            if not self._use_manifests:
                return
            error.add_note("To read without the manifest and its types, pass manifest=False")
            raise
        self._documents |= found
        self._intents += [name for name in found if name.endswith(INTENT)]

    def _is_ours(self, name: str, stat: Stat) -> bool:
        """Check a document's content, since some web servers answer every path with a page."""
        if self.folder.query is None:
            return True
        if stat.size > MAX_DOCUMENT_BYTES:
            return False
        with contextlib.suppress(FileNotFoundError):
            return re.match(rb'\s*\{.*"tfrio-', (self._meta / name).read(), re.S) is not None
        return False

    def _load(self, documents: Iterable[str]) -> None:
        def read(name: str) -> Manifest | None:
            with contextlib.suppress(FileNotFoundError):  # a commit has just removed it
                return read_manifest(self._meta / name, self._documents[name])
            return None

        if not self._use_manifests:
            return
        documents = list(dict.fromkeys(documents))
        self._request(documents)
        new = [name for name in documents if name in self._documents and name not in self._loaded]
        for name, manifest in zip(new, for_each(self._meta.location, read, new)):
            if manifest is not None:
                self._loaded[name] = manifest
                for shard in manifest.shards:
                    self._shards.setdefault(shard.name, []).append((manifest, shard))

    def _load_sets(self, names: Iterable[str]) -> None:
        self._load(set_key(name) + MANIFEST for name in names)

    def manifest_of_set(self, name: str) -> Manifest | None:
        """Return the manifest of the set that was written under this name."""
        self._load_sets([name])
        return self._loaded.get(set_key(name) + MANIFEST)

    def listed(self, stats: Mapping[str, Stat]) -> dict[str, tuple[Manifest, Shard]]:
        """Return the manifest and the shard for each of these files that a manifest lists."""

        def exact(name: str) -> tuple[Manifest, Shard] | None:
            pairs = self._shards.get(name, ())
            return next((pair for pair in pairs if pair[1].size == stats[name].size), None)

        own = {name: naming.split_partition(name)[1] for name in stats}
        if not self._is_listed:
            self._load_sets(s for name in stats for s in naming.likely_sets(name)[:1])
            self._load_sets(own[name] for name in stats if not exact(name))
            self._load_sets(s for n in stats if not exact(n) for s in naming.likely_sets(n))
        elif self._documents or any(map(naming.append_tag, stats)):  # a first commit may be near
            self._load_sets(own[name] for name in stats if name not in self._shards)
            starts = _slug_starts(name for name in stats if name not in self._shards)
            self._slugs |= starts
            manifests = (name for name in self._documents if name.endswith(MANIFEST))
            if starts:
                self._load(name for name in manifests if name.rpartition("-")[0] in starts)
        return {n: exact(n) or self._shards[n][0] for n in stats if n in self._shards}

    @functools.cached_property
    def pending_tags(self) -> set[str]:
        """The tags of the appends that are under way here, or were interrupted."""
        meta, tags = self._meta.location, set[str]()
        with contextlib.suppress(PermissionError):
            for name in meta.store.names(meta.path) if self._is_listed else ():
                if name.endswith(naming.APPENDS):
                    tags.update(meta.store.names((meta / name).path))
        return tags

    def has_set_of(self, appended: str) -> bool:
        """Return whether a manifest here is of the set that an appended shard is named after."""
        return any(naming.ShardNames(m.name).has_appended(appended) for m in self._loaded.values())

    def is_stale(self) -> bool:
        """Return whether a manifest that was needed has come, gone or changed since the listing."""
        if not (self._use_manifests and self._is_listed and (self._documents or self._slugs)):
            return False
        changes = self._documents.items() ^ (self._meta.listing() or {}).items()
        return any(
            name in self._requested or name.rpartition("-")[0] in self._slugs
            for name, _ in changes
            if name.endswith(MANIFEST)
        )

    def refuse_during_commit(self, sets: Collection[str] | None, names: Collection[str]) -> None:
        """Raise if a commit touches these sets or files. If `sets` is None, any commit counts."""
        if not self._is_listed:
            listed = {manifest.name for n in names for manifest, _ in self._shards.get(n, ())}
            likely = {place[0] for place in map(naming.set_of, names) if place}
            self._request(set_key(name) + INTENT for name in {*(sets or ()), *listed, *likely})
        for document in self._intents:
            name = next((s for s in sets or () if document == set_key(s) + INTENT), None)
            ours, how = sets is None or name is not None, "with mode='resume'"
            try:
                intent = read_intent(self._meta / document, self._documents[document])
                ours, name = ours or not intent.names.isdisjoint(names), intent.manifest.name
                how = "with the same append_id" if intent.is_append else how
                how = "(a replace, delete or compact) just as it was" if intent.base else how
            except FileNotFoundError:
                continue  # it has just ended, and the second listing shows what it did
            except ValueError:
                ours = ours or document.rpartition("-")[0] in _slug_starts(names)
            if ours:
                raise TfrioError(
                    f"a write of {self.folder.location / (name or '')} is being committed, or was "
                    "interrupted while committing, so its files may be part old and part new; "
                    f"wait for it, or finish it by repeating the write {how}"
                )


def _slug_starts(names: Iterable[str]) -> set[str]:
    """Return the slugs of all the sets that these files could belong to."""
    slugs = {slug_of(naming.split_partition(name)[1]) for name in names}
    return {slug[:length] for slug in slugs for length in range(len(slug) + 1)}


class Catalogs(dict[Folder, Catalog]):
    """The catalogs that one search has opened, so that each `_tfrio/` is listed only once."""

    def __init__(self, use_manifests: bool) -> None:
        self._use_manifests = use_manifests

    def __missing__(self, folder: Folder) -> Catalog:
        return self.setdefault(folder, Catalog(folder, self._use_manifests))

    def attach(self, folder: Folder, stats: Mapping[str, Stat]) -> dict[str, Entry]:
        """Pair each file with its manifest: here, above Hive folders, or where the file links."""
        entries = self._listed(folder, stats)
        for name in stats.keys() - entries.keys():
            entries[name] = Entry(RecordFile(place := folder / name, stats[name]))
            for other, target in map(split, link_targets(place)):
                self.refuse_during_commit(other, (), [target])
                if entry := self._listed(other, {target: stats[name]}).get(target):
                    file = RecordFile(place, stats[name], entry.file.expected)
                    entries[name] = entry._replace(file=file, is_link=True)
                    break
        return {name: entries[name] for name in stats}

    def _listed(self, folder: Folder, stats: Mapping[str, Stat]) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for root, below in folder.roots():
            if paths := {below + n: stat for n, stat in stats.items() if n not in entries}:
                for path, (manifest, shard) in self[root].listed(paths).items():
                    name = path.removeprefix(below)
                    file = RecordFile(folder / name, stats[name], shard)
                    entries[name] = Entry(file, manifest, root)
        return entries

    def refuse_during_commit(
        self, folder: Folder, sets: Collection[str] | None, names: Collection[str]
    ) -> None:
        """Raise if a commit here, or of a partitioned set above, touches these sets or files."""
        for root, below in folder.roots():
            self[root].refuse_during_commit(() if below else sets, [below + n for n in names])


def in_order(entries: list[Entry]) -> list[Entry]:
    """Sort files naturally. Appended shards follow their set's others, as they were committed."""
    order: dict[tuple[int, Shard | None], tuple[object, int]] = {}
    for key, (_, manifest, home, _) in {id(e.manifest): e for e in entries}.items():
        if manifest and home and manifest.has_grown_or_changed:
            names = (shard.name for shard in manifest.shards)
            firsts = list(itertools.takewhile(lambda name: not naming.append_tag(name), names))
            last = max(natural_key(str(home / name)) for name in firsts or [manifest.name])
            for number, shard in enumerate(manifest.shards[len(firsts) :], 1):
                order[key, shard] = last, number

    def position(entry: Entry) -> Any:
        name = entry.file.name
        if entry.manifest is None and naming.append_tag(name):
            return natural_key(naming.appended_to(name)), 1, name
        return order.get((id(entry.manifest), entry.file.expected)) or (natural_key(name), 0)

    return sorted(entries, key=position)


def find_sidecar(file: RecordFile) -> Location | None:
    """Find a shard's sidecar: where its manifest says, or else under a usual name.

    Raises:
        CorruptRecordError: If the manifest lists a sidecar that is missing.
    """
    if not isinstance(file.location, Location) or (file.expected and not file.expected.sidecar):
        return None
    for home, name in map(split, (file.location, *link_targets(file.location))):
        names = naming.sidecar_names(name)[::-1]
        if file.expected:
            folders = naming.partition_of(file.expected.name)
            names = [str(file.expected.sidecar).removeprefix(folders)]
        for found in home.look_up(names):
            return home / found
    if file.expected and file.location.stat() is None:
        raise FileGoneError.of(file.name)
    if file.expected:
        path = str(split(file.location)[0] / names[0])
        raise CorruptRecordError(f"{path}, the sidecar of {file.name}, is missing", path, 0, 0)
    return None
