"""One set of a transaction: which files are its own, and what a commit will do to them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Collection, Iterable

from tfrio.errors import TfrioError, warn
from tfrio.storage.sets import hive, listings, manifest, naming
from tfrio.storage.sets.commit.locks import WriterLock
from tfrio.storage.sets.intent import Intent, read_intent
from tfrio.storage.sets.manifest import INTENT, MANIFEST, Manifest
from tfrio.storage.sets.ownership import Neighbours, manifests_in
from tfrio.storage.sets.staging import PLAN, SET_PLAN, Receipt, Staging
from tfrio.storage.stores.base import Location, Stat, exists
from tfrio.storage.tfrecord.shard import META, Shard, set_key
from tfrio.system import FileLock

_SIDECAR_LOCK = "sidecar.lock"
_USUAL_COUNTS = (*range(1, 17), 20, 32, 50, 64, 100, 128, 200, 256, 500, 512, 1000, 1024)


class Output:
    """One set of a transaction.

    Attributes:
        target: The name that the set is written under.
        sidecar_names: How the user wants the sidecars named, if not in the usual way.
        fsync: Whether files are synced. By default that starts once there is data to lose.
        attempt: The tag of the folder in which an append or a change is staged.
        old: The files of the set that is there now.
        manifest: That set's manifest, if it has one that can be read.
        listed: The manifest that was last read, even if all its files are gone.
        original: For a rewrite in place, the manifest as the input opened it.
        opened: For a change, the manifest when the call began, or when its input was opened.
        kept: The finished shards of an interrupted write, when resuming.
        unfinished: The files of an interrupted commit, while it is not finished.
    """

    def __init__(
        self,
        target: Location,
        fsync: bool | None,
        sidecar_name: str | None = None,
        is_partitioned: bool = False,
    ) -> None:
        self.target, self.folder = target, target.parent
        self.fsync, self.may_sync = bool(fsync), fsync is not False
        self.meta = self.folder / META
        self.key = set_key(target.name)
        self.names = naming.ShardNames(target.name)
        self.sidecar_names = None if sidecar_name is None else naming.SidecarNames(sidecar_name)
        self._is_partitioned = is_partitioned
        self.lock = WriterLock(self.meta, self.key)
        self.sidecar_lock = FileLock((self.meta / _SIDECAR_LOCK).path)  # shared by the folder
        self.manifest_file = self.meta / (self.key + MANIFEST)
        self.intent_file = self.meta / (self.key + INTENT)
        self.appends_folder = self.meta / (self.key + naming.APPENDS)
        self.attempt: str | None = None
        self.old: list[str] = []
        self.manifest: Manifest | None = None
        self.manifest_stat: Stat | None = None
        self.listed: Manifest | None = None
        self.original: Manifest | None = None
        self.opened: Manifest | None = None
        self.neighbours = Neighbours(target, None)
        self.kept: list[Receipt] = []
        self.unfinished: set[str] | None = None
        self._is_staging_synced = self.fsync

    @property
    def staging(self) -> Staging:
        """The folder in which this write is staged."""
        return self.staging_at(self.attempt)

    def staging_at(self, attempt: str | None) -> Staging:
        """Return an attempt's staging folder, or for None that of the set as a whole."""
        folder = self.appends_folder / attempt if attempt else self.meta / f"{self.key}.staged"
        return Staging(folder, self.fsync)

    def open_staging(self, model: str | None) -> None:
        """Make the staging folder, as private as the set's file `model`."""
        store, folder = self.folder.store, self.staging.folder.path
        store.make_folder(folder)
        if model is not None:
            store.copy_access((self.folder / model).path, folder)
        self._is_staging_synced = self.fsync

    def prepare(self, intent: Intent, outputs: int) -> None:
        """Make what is staged durable, with a plan of the commit if others may need one."""
        staging = self.staging
        for move in intent.moves if self.fsync and not self._is_staging_synced else ():
            self.folder.store.sync((staging.folder / str(move.staged)).path)
        if intent.is_append or outputs > 1:
            name = PLAN if self.attempt else SET_PLAN
            staging.save(name, "intent", **intent.to_json(), outputs=outputs)
        staging.sync_upwards()

    def load_intent(self) -> Intent | None:
        """Read the intent, and note its files as `unfinished`. Raise ValueError if damaged."""
        if stat := self.intent_file.stat():
            self.unfinished = set()
            with contextlib.suppress(FileNotFoundError):  # its writer has just finished
                intent = read_intent(self.intent_file, stat)
                self.unfinished = intent.names
                return intent
        return None

    def _peek_intent(self) -> Intent | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            if stat := self.intent_file.stat():
                return read_intent(self.intent_file, stat)
        return None

    def is_being_changed(self) -> bool:
        """Look for the intent of an overwrite or a change. Do so after reading the manifest."""
        return (stored := self._peek_intent()) is not None and not stored.is_append

    def has_intent(self, intent: Intent) -> bool:
        """Return whether the stored intent is part of the same commit as this one."""
        return (stored := self._peek_intent()) is not None and stored.commit == intent.commit

    def put_intent(self, intent: Intent) -> bool:
        """Write the intent, unless there is one. Return whether the set now has this one."""
        store, path = self.intent_file
        return store.write_if(path, intent.dumps(), None, self.fsync) or self.has_intent(intent)

    def remove_intent(self) -> None:
        """Remove the intent, which ends the commit."""
        self.intent_file.remove()
        if self.fsync:
            self.meta.store.sync(self.meta.path)

    def load_manifest(self) -> Manifest | None:
        """Return the current manifest, which is parsed again only if it has changed."""
        before, stat = self.manifest_stat, self.manifest_file.stat()
        if stat is None or stat != before or not stat.version or self.listed is None:
            self.manifest_stat, self.listed = stat, None
            self.listed = stat and manifest.read_manifest(self.manifest_file, stat)
        return self.listed

    def live_manifest(self, may_lack_shards: bool = False) -> Manifest | None:
        """Set and return `manifest` for adding to the set: None if all its files are gone."""
        listed = self.manifest = self.load_manifest()
        if listed is None:
            return None
        for shard in {listed.shards[0], listed.shards[-1]}:
            if (stat := (self.folder / shard.name).stat()) and stat.size == shard.size:
                continue
            has_files = listings.look_up(self.folder, (each.name for each in listed.shards))
            if self.is_being_changed() or self.manifest_file.stat() != self.manifest_stat:
                break  # a commit is moving its files
            if has_files and not may_lack_shards:
                raise TfrioError(
                    f"cannot append to {self.target}: {shard.name} is missing, or is not the "
                    "file that the manifest lists; see tfrio.verify, and tfrio.delete to drop "
                    "a partition whose files are gone"
                )
            self.manifest = listed if has_files else None
            break
        return self.manifest

    def survey(self, wanted: Collection[str] = ()) -> dict[str, Stat]:
        """Find the old set. Return the files that could be its shards, or have a `wanted` name."""
        if not self.target.store.is_remote and (stat := self.target.stat()) and stat.is_folder:
            raise IsADirectoryError(f"{self.target} is a folder; name a file in it")
        self.manifest = None
        with contextlib.suppress(TfrioError):  # overwriting cures that
            self.manifest = self.load_manifest()
        old = [shard.name for shard in self.manifest.shards] if self.manifest else []
        listing = self._listing({*old, *wanted, self.target.name, *(self.unfinished or ())})
        if self.manifest is None:
            old = self.names.recognise(listing)
            for folders, found in listings.walk(self.folder) if self._is_partitioned else ():
                files = listings.files_only(found)
                for name in files.keys() & {self.target.name, *self.names.recognise(files)}:
                    listing[folders + name] = files[name]
                    old.append(folders + name)
        self.neighbours = Neighbours(self.target, self.manifest)
        present = {*old, self.target.name, *(self.unfinished or ())} & set(listing)
        self.old = sorted(n for n in present if not self.neighbours.owner(n, listing[n]))
        return listing

    def _listing(self, names: set[str]) -> dict[str, Stat]:
        """List the files whose names start like the set's shards, and those with these names."""
        is_one_file = len(names) == 1 and not self.names.is_template
        if is_one_file and not self.target.store.is_remote and not self._may_have_shards():
            return listings.look_up(self.folder, names)
        prefix = self.names.prefix
        listing = listings.files_only(self.folder.list(prefix))
        elsewhere = (name for name in names if "/" in name or not name.startswith(prefix))
        return listing | listings.look_up(self.folder, elsewhere)

    def _may_have_shards(self) -> bool:
        """Return False for a folder too large to list, if a sample and some guesses find none."""
        stem, suffix = naming.split_suffix(self.target.name)
        sample = self.folder.store.names(self.folder.path, listings.CROWDED)
        alike = (name for name in sample if name.startswith(stem + "-"))
        if len(sample) < listings.CROWDED or self.names.recognise(alike):
            return True
        totals = ["", *(f"-of-{count:05}" for count in _USUAL_COUNTS)]
        start = (self.folder / f"{stem}-00000").path
        return any(os.path.lexists(start + total + suffix) for total in totals)

    def exists_error(self) -> FileExistsError:
        """Describe the set that `survey` found, and what each mode would do to it."""
        size, append = _counted(len(self.old), "file"), ""
        if self.manifest is not None:
            size = f"{_counted(self.manifest.records, 'record')} in {size}"
            append = " To add to it, pass mode='append'."
        if folders := set(map(naming.partition_of, self.old)) - {""}:
            return FileExistsError(
                f"{self.target} already exists, with {_counted(len(folders), 'partition')} and "
                f"{size}.{append} With mode='overwrite', every partition is deleted, even those "
                "that the new data has no rows for; mode='replace' keeps those"
            )
        return FileExistsError(f"{exists(self.target)}, which deletes its {size}.{append}")

    def fence(self, intent: Intent, seen: Manifest) -> bool:
        """Change the version of the manifest that was last read. Return False if it has changed."""
        data = manifest.dumps({**seen.to_json(), "replaced_by": intent.commit})
        return self.meta.store.write_if(self.manifest_file.path, data, self.manifest_stat)

    def refuse_inside_partitions(self) -> None:
        """Raise if the target's folder is one of the partitions of a set further up."""
        for root, below in itertools.islice(hive.roots(self.folder), 1, None):
            keys = tuple(hive.values_of(below))
            for other in manifests_in(root):
                is_above = other.partition_by[: len(keys)] == keys
                if is_above and listings.look_up(root, (shard.name for shard in other.shards)):
                    raise FileExistsError(
                        f"{self.target} is in a folder that is part of the set {root / other.name}"
                        ", whose manifest would not list it. To add records, write to that set "
                        f"with partition_by={list(other.partition_by)} and mode='append'"
                    )

    def refuse_folded_names(self, names: Collection[str], old: Manifest | None) -> None:
        """Raise if two folders differ only in case, on a disk that would take them for one."""
        if not self._is_partitioned:
            return
        paths = itertools.chain(names, (shard.name for shard in old.shards) if old else ())
        seen: dict[str, str] = {}
        for folders in set(map(naming.partition_of, paths)):
            other = seen.setdefault(folders.lower(), folders)
            if other != folders and (self.folder / META.upper()).stat():
                raise TfrioError(
                    f"cannot write {self.target}: its disk ignores case, so {folders} and {other} "
                    "would be one folder; partition by values in one case"
                )

    def stale_indexes(self, shards: Iterable[str]) -> list[str]:
        """Find the text indexes that `write_index` has put beside shards which are to change."""
        places = map(naming.split_partition, shards)
        choices = [
            [at + n for n in naming.companion_names(name, ".tfindex")[1::-1]] for at, name in places
        ]
        present = listings.look_up(self.folder, itertools.chain(*choices))
        return [found[0] for names in choices if (found := [n for n in names if n in present])]

    def old_sidecars(self) -> list[str]:
        """List the old set's sidecars, which must not stay beside the new records."""
        if self.manifest is not None:
            found = [shard.sidecar for shard in self.manifest.shards]
        else:
            found = [*self.neighbours.sidecars_by_name(self.old), *self._named_like_old_sidecars()]
        names = set(filter(None, found))
        return sorted(names - self.neighbours.their_sidecars(names, self.old)) if names else []

    def _named_like_old_sidecars(self) -> Iterable[str]:
        """Find the files that `sidecar_name` would have given old shards that have no manifest."""
        if self.sidecar_names is None:
            return ()
        counts = collections.Counter(map(naming.partition_of, self.old))
        old, names = set(self.old), []
        for folders, count in counts.items():
            for sharded, counted in (False, False), (True, False), (True, True):
                shards = self.names.names(count, sharded=sharded, counted=counted)
                sidecars = self.sidecar_names.names(count, sharded=sharded, counted=counted)
                names += [folders + b for a, b in zip(shards, sidecars) if folders + a in old]
        return listings.look_up(self.folder, names)

    def refuse_taking_sidecars(self, names: Collection[str], busy: Collection[str] = ()) -> None:
        """Raise if `sidecar_name` gives the name of a file that is not this set's sidecar."""
        taken = {*listings.look_up(self.folder, names), *(n for n in names if n in busy)}
        if taken and (others := taken - {*self.old_sidecars(), *(self.unfinished or ())}):
            raise FileExistsError(
                f"{self.folder / min(others)} already exists, and is not a sidecar of "
                f"{self.target.name!r}; remove it, or choose another sidecar_name"
            )

    def name_sidecars(self, shards: list[Shard], busy: Collection[str]) -> list[Shard]:
        """Give the shards sidecar names that are neither another set's nor `busy`."""
        names, old = [shard.name for shard in shards], set(self.old_sidecars())
        choices = list(zip(*map(naming.sidecar_names, names)))  # the usual names first
        wanted = {name for choice in choices for name in choice}
        taken = self.neighbours.their_sidecars(wanted, [*self.old, *names]).union(busy)
        free = [choice for choice in choices if taken.isdisjoint(choice)]
        if not free:
            raise FileExistsError(
                f"every name for the sidecar of {self.target} is another set's; choose another name"
            )
        # Once a set has had to take other names, it keeps them.
        chosen = next((choice for choice in free if choice[0] in old), free[0])
        if chosen != choices[0] and chosen[0] not in old:
            clash = next(index for index, name in enumerate(choices[0]) if name in taken)
            warn(
                f"{self.folder / choices[0][clash]} belongs to another set, so the sidecar of "
                f"{names[clash]} is {chosen[clash]}"
            )
        return [shard._replace(sidecar=name) for shard, name in zip(shards, chosen)]

    def remove_temporaries(self) -> None:
        """Remove the manifests and intents that a killed local writer had half written."""
        for name in self.meta.store.names(self.meta.path):
            if name.startswith(self.key) and name.endswith(".tmp"):
                (self.meta / name).remove()

    def clear_sidecar_lock(self) -> None:
        """Remove the lock's file, if a writer that was killed has left it."""
        self.sidecar_lock.release()
        if (self.meta / _SIDECAR_LOCK).stat() and self.sidecar_lock.acquire():
            self.sidecar_lock.release()

    def pass_on_access(self, intent: Intent, shards: list[str], sidecars: list[str]) -> None:
        """Give each staged file the permissions of its namesake among these, or the first's."""
        old, new_shards = {*shards, *sidecars}, {shard.name for shard in intent.manifest.shards}
        for staged, final, _ in intent.moves if shards else ():
            first = sidecars[0] if sidecars and final not in new_shards else shards[0]
            model = self.folder / (final if final in old else first)
            self.folder.store.copy_access(model.path, (self.staging.folder / str(staged)).path)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
