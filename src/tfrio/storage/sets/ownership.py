"""Which set a file in a folder belongs to, so that no write touches another set's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence

from tfrio.errors import CorruptRecordError, TfrioError
from tfrio.storage.sets import naming
from tfrio.storage.sets.intent import read_intent
from tfrio.storage.sets.manifest import INTENT, MANIFEST, Manifest, Shard, read_manifest
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.scan import RecordFile


class Neighbours:
    """The other sets in the folder of `target`, at one moment. It reads only what a question needs.

    Args:
        own: The manifest of the set at `target`, if it has one.
    """

    def __init__(self, target: Location, own: Manifest | None) -> None:
        self._folder = target.parent
        self._meta, self._key = target.parent / naming.META, naming.set_key(target.name)
        self._own = {shard.name: shard for shard in own.shards} if own else {}
        self._loaded: set[str] = set()
        self._listed: dict[str, tuple[str, Shard]] = {}

    @functools.cached_property
    def _entries(self) -> set[str]:
        names = self._meta.store.names(self._meta.path)
        return {name for name in names if not name.startswith(self._key)}

    @functools.cached_property
    def _manifests_by_slug(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for entry in sorted(self._entries):
            if entry.endswith(MANIFEST):
                found.setdefault(entry.rpartition("-")[0], []).append(entry)
        return found

    def _listing_of(self, name: str) -> tuple[str, Shard] | None:
        """The other set whose manifest lists this file, and what it says of it."""
        slug = naming.slug(name)
        self._load([naming.set_key(name) + MANIFEST])
        for length in range(len(slug) + 1):
            if name not in self._listed:
                self._load(self._manifests_by_slug.pop(slug[:length], []))
        return self._listed.get(name)

    def _load(self, entries: list[str]) -> None:
        for entry in entries:
            if entry in self._entries and entry not in self._loaded:
                self._loaded.add(entry)
                with contextlib.suppress(TfrioError, FileNotFoundError, PermissionError):
                    if stat := (self._meta / entry).stat():
                        found = read_manifest(self._meta / entry, stat)
                        self._listed.update({s.name: (found.name, s) for s in found.shards})

    def owner(self, name: str, stat: Stat) -> str | None:
        """The other set that this file is a shard of."""
        file = RecordFile(self._folder / name, stat, self._own.get(name))
        # Remotely, a request for each shard would cost more than reading the other manifests.
        if not file.is_remote and _is_as_listed(file):
            return None
        listed = self._listing_of(name)
        return None if listed is None or _is_as_listed(file) else listed[0]

    def being_committed(self) -> dict[str, str]:
        """The files that other sets' unfinished commits will write or remove, with each set."""
        found = {}
        for entry in self._entries:
            if entry.endswith(INTENT) and (stat := (self._meta / entry).stat()):
                with contextlib.suppress(ValueError, FileNotFoundError, PermissionError):
                    intent = read_intent(self._meta / entry, stat)
                    found.update(dict.fromkeys(intent.names, intent.manifest.name))
        return found

    @functools.cached_property
    def _sidecars(self) -> set[str]:
        names = self._folder.store.names((self._folder / naming.SIDECARS).path)
        return {f"{naming.SIDECARS}/{name}" for name in names}

    def sidecar_by_name(self, shard_name: str) -> str | None:
        """The sidecar of a shard that has no manifest to say."""
        names = reversed(naming.sidecar_names(shard_name))
        return next((name for name in names if name in self._sidecars), None)

    def their_sidecars(self, wanted: Collection[str], ours: Collection[str]) -> set[str]:
        """Those of the `wanted` sidecars that belong to some data file that is not among `ours`."""
        present, ours = self._sidecars.intersection(wanted), set(ours)
        theirs = set()
        for name in self._folder.store.names(self._folder.path) if present else ():
            if name in ours or present.isdisjoint(naming.sidecar_names(name)):
                continue
            if listed := self._listing_of(name):
                theirs.add(listed[1].sidecar)
            elif _holds_records(self._folder / name):
                theirs.add(self.sidecar_by_name(name))
        return present & theirs


def _is_as_listed(file: RecordFile) -> bool:
    try:
        return file.expected is not None and file.looks_as_expected()
    except (CorruptRecordError, FileNotFoundError, PermissionError):
        return False


def _holds_records(location: Location) -> bool:
    try:
        stat = location.stat()
        if stat is None or stat.is_folder:
            return False
        with contextlib.closing(RecordFile(location, stat).blocks()) as blocks:
            next(blocks, None)
    except (CorruptRecordError, TfrioError, ValueError):
        return False
    except PermissionError:
        pass  # then it may
    return True


def sidecar_choices(shard_names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each way to name the sidecars of these shards, the usual one first."""
    return zip(*map(naming.sidecar_names, shard_names))


def index_place(data: object, place: Location, content: bytes) -> Location:
    """Where the index of `data` goes: `place`, unless that holds the index of a namesake."""
    if not isinstance(data, Location) or place.name != naming.companion_name(data.name, ".tfindex"):
        return place
    own = place.parent / naming.companion_names(data.name, ".tfindex")[1]
    if own == place or place.stat() is None:
        return place
    namesakes = [
        name
        for name in data.store.names(data.parent.path)
        if name not in (data.name, place.name)
        and naming.companion_name(name, ".tfindex") == place.name
        and (place.parent / naming.companion_names(name, ".tfindex")[1]).stat() is None
        and _holds_records(data.parent / name)
    ]
    if namesakes and own.stat() is not None:
        return own
    older = place.read() if namesakes else content
    if older == content:
        return place
    # An index ends where its file's records do.
    end = sum(int(number) for number in older[-64:].split()[-2:] if number.isdigit())
    return own if any(_records_end(data.parent / name) == end for name in namesakes) else place


def _records_end(location: Location) -> int:
    stat = location.stat()
    blocks = RecordFile(location, stat).blocks() if stat else ()
    with contextlib.suppress(CorruptRecordError):
        return max((b.offset + int(b.ends[-1]) for b in blocks if len(b.ends)), default=0)
    return -1


def not_ours(file: Location, owner: str) -> FileExistsError:
    """The error for an output that would take a file from another set."""
    return FileExistsError(
        f"{file} already exists as part of the set {owner!r}, and no write replaces another set's "
        f"files; choose another name, or write to {owner!r} with mode='overwrite'"
    )
