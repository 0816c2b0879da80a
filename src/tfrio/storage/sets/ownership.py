"""Find which set a file in a folder belongs to, so that no write touches another set's."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import re
import time
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

from tfrio.errors import CorruptRecordError, TfrioError
from tfrio.storage.sets import hive, listings, naming
from tfrio.storage.sets.intent import read_intent
from tfrio.storage.sets.manifest import INTENT, MANIFEST, Manifest, read_manifest
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord.deflate import compression_suffix
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import META, Shard, set_key, slug_of

# A file of each set that this process has opened lately: when, its version, and its reader's hold.
_OPENED: collections.deque[tuple[float, object, weakref.ref[RecordFile]]] = collections.deque(
    maxlen=256
)
# The version of each file with a sidecar that it has exported lately, and whether as plain arrays.
_EXPORTED: collections.deque[tuple[object, bool]] = collections.deque(maxlen=256)


def note_exported(files: Iterable[RecordFile], as_arrays: bool) -> None:
    """Remember that the records of these files were handed over as a table, or as arrays."""
    _EXPORTED.extend((f.stat[:2], as_arrays) for f in files if f.expected and f.expected.sidecar)


def was_exported(stats: Iterable[Stat], or_as_arrays: bool) -> bool:
    """Return whether this process has made a table of one of these files."""
    wanted = {(stat[:2], as_arrays) for stat in stats for as_arrays in (False, or_as_arrays)}
    return not wanted.isdisjoint(_EXPORTED.copy())


def note_opened(files: Iterable[RecordFile]) -> None:
    """Remember that these files were found for reading."""
    _OPENED.extend((time.monotonic(), file.stat[:2], weakref.ref(file)) for file in files)


def is_being_read(stats: Iterable[Stat], since: float) -> bool:
    """Return whether this process holds one of these files open, or has opened one since then."""
    versions = {stat[:2] for stat in stats}
    found = [(at, hold) for at, version, hold in _OPENED.copy() if version in versions]
    if any(hold() for _, hold in found):
        gc.collect()  # so that a dataset which was dropped never counts
    return any(at >= since or hold() for at, hold in found)


def _readable(place: Location) -> Manifest | None:
    with contextlib.suppress(TfrioError, FileNotFoundError, PermissionError):
        return (stat := place.stat()) and read_manifest(place, stat)
    return None


class _Manifests:
    """The manifests in one folder, but for one. Each is read when a question needs it."""

    def __init__(self, folder: Location, own_key: str | None) -> None:
        self._meta = folder / META
        self._loaded = {own_key + MANIFEST} if own_key else set()
        self._listed: dict[str, tuple[str, Shard]] = {}

    @functools.cached_property
    def _by_slug(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for entry in sorted(self._meta.store.names(self._meta.path)):
            if entry.endswith(MANIFEST):
                found.setdefault(entry.rpartition("-")[0], []).append(entry)
        return found

    def listing_of(self, path: str) -> tuple[str, Shard] | None:
        """Return the set whose manifest lists this file, and the file's entry."""
        name = naming.split_partition(path)[1]
        slug = slug_of(name)
        self._load([set_key(name) + MANIFEST])
        for length in range(len(slug) + 1):
            if path not in self._listed:
                self._load(self._by_slug.pop(slug[:length], []))
        return self._listed.get(path)

    def _load(self, entries: list[str]) -> None:
        for entry in entries:
            if entry not in self._loaded and (found := _readable(self._meta / entry)):
                self._listed.update({s.name: (found.name, s) for s in found.shards})
            self._loaded.add(entry)


class Neighbours:
    """The other sets in the folder of `target`, at one moment. It reads only what a question needs.

    Files go by their paths from that folder.

    Args:
        own: The manifest of the set at `target`, if it has one.
    """

    def __init__(self, target: Location, own: Manifest | None) -> None:
        self._folder = target.parent
        self._meta, self._key = target.parent / META, set_key(target.name)
        self._own = {shard.name: shard for shard in own.shards} if own else {}
        self._manifests = {self._folder: _Manifests(self._folder, self._key)}

    def _listing_of(self, path: str) -> tuple[str, Shard] | None:
        """Find the other set that lists this file: in its folder, or a partitioned one above."""
        folders, name = naming.split_partition(path)
        for root, below in hive.roots(listings.inside(self._folder, folders)):
            manifests = self._manifests.setdefault(root, _Manifests(root, None))
            if listed := manifests.listing_of(below + name):
                owner, shard = listed
                sidecar = shard.sidecar and folders + shard.sidecar.removeprefix(below)
                named = owner if root == self._folder else str(root / owner)
                return named, shard._replace(name=path, sidecar=sidecar)
        return None

    def owner(self, name: str, stat: Stat) -> str | None:
        """Return the name of the other set that this file is a shard of, if there is one."""
        file = RecordFile(self._folder / name, stat, self._own.get(name))
        # Remotely, a request for each shard would cost more than reading the other manifests.
        if (not file.is_remote or len(self._own) == 1) and _is_as_listed(file):
            return None
        listed = self._listing_of(name)
        return None if listed is None or _is_as_listed(file) else listed[0]

    def being_committed(self, names: Sequence[str]) -> dict[str, str]:
        """Map each file that another set's unfinished commit will write or remove to that set.

        In a crowded folder, only the sets that are likely to want these names are asked about.
        """
        entries = listings.few_names(self._meta)
        if entries is None and len(names) == 1:
            stem, suffix = naming.split_suffix(names[0])
            plain = suffix.removesuffix(compression_suffix(suffix))
            likely = [names[0], *naming.likely_sets(names[0]), stem + plain, f"{stem}{plain}.gz"]
            entries = [set_key(name) + INTENT for name in likely]
        found = {}
        for entry in self._meta.store.names(self._meta.path) if entries is None else entries:
            is_theirs = entry.endswith(INTENT) and not entry.startswith(self._key)
            if is_theirs and (stat := (self._meta / entry).stat()):
                with contextlib.suppress(ValueError, FileNotFoundError, PermissionError):
                    intent = read_intent(self._meta / entry, stat)
                    found.update(dict.fromkeys(intent.names, intent.manifest.name))
        return found

    def sidecars_by_name(self, shard_names: Iterable[str]) -> list[str]:
        """Find the sidecars of shards that have no manifest, by their names."""
        choices = [naming.sidecar_names(name)[::-1] for name in shard_names]
        present = listings.look_up(self._folder, itertools.chain(*choices))
        found = (next(filter(present.__contains__, choice), None) for choice in choices)
        return list(filter(None, found))

    def their_sidecars(self, wanted: Collection[str], ours: Collection[str]) -> set[str]:
        """Return those `wanted` sidecars that belong to a data file that is not among `ours`."""
        present, ours = set(listings.look_up(self._folder, wanted)), set(ours)
        unlisted = present - {shard.sidecar for shard in self._own.values()}
        # Only the first release could give two sets one sidecar, which is not worth a long listing.
        if not (unlisted or (present and listings.few_names(self._folder) is not None)):
            return set()
        theirs: set[str | None] = set()
        usual = (re.fullmatch(f"(.*/|){naming.SIDECARS}/[^/]*", name) for name in present)
        for folders in {match[1] for match in usual if match}:
            for name in self._folder.store.names(listings.inside(self._folder, folders).path):
                path = folders + name
                if path in ours or present.isdisjoint(naming.sidecar_names(path)):
                    continue
                if listed := self._listing_of(path):
                    theirs.add(listed[1].sidecar)
                elif _holds_records(self._folder / path):
                    theirs.update(self.sidecars_by_name([path]))
        if unlisted - theirs:
            # Users may have named them.
            others = (m for m in manifests_in(self._folder) if set_key(m.name) != self._key)
            theirs.update(shard.sidecar for other in others for shard in other.shards)
        return present & theirs


def manifests_in(folder: Location) -> Iterator[Manifest]:
    """Yield the manifests of the sets in a folder, but for those that cannot be read."""
    with contextlib.suppress(PermissionError):
        for name in folder.store.names((folder / META).path):
            if name.endswith(MANIFEST) and (found := _readable(folder / META / name)):
                yield found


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


def index_place(data: object, place: Location, content: bytes) -> Location:
    """Choose the path of the index of `data`: `place`, unless another file's index is there."""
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
    """Make the error for an output that would take a file from another set."""
    return FileExistsError(
        f"{file} already exists as part of the set {owner!r}, and no write replaces another set's "
        f"files; choose another name, or write to {owner!r} with mode='overwrite'"
    )
