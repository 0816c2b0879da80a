"""One set of a transaction: which files are its own, and what a commit will do to them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence

from tfrio.errors import TfrioError, warn
from tfrio.storage.sets import manifest, naming
from tfrio.storage.sets.intent import Intent, Move
from tfrio.storage.sets.manifest import INTENT, MANIFEST, Manifest, Shard
from tfrio.storage.sets.ownership import Neighbours, not_ours, sidecar_choices
from tfrio.storage.sets.staging import Receipt, staging_for
from tfrio.storage.stores.base import Location, Stat, exists
from tfrio.system import FileLock

_SIDECAR_LOCK = "sidecar.lock"


class Output:
    """One set of a transaction.

    Attributes:
        target: The name that the set is written under.
        old: The files of the set that is there now.
        manifest: That set's manifest, if it has one that can be read.
        kept: The finished shards of an interrupted write, when resuming.
    """

    def __init__(self, target: Location, fsync: bool) -> None:
        self.target, self.folder = target, target.parent
        self.meta = self.folder / naming.META
        self.key = naming.set_key(target.name)
        self.names = naming.ShardNames(target.name)
        self.staging = staging_for(target, fsync)
        self.lock = FileLock((self.meta / f"{self.key}.lock").path)
        self.sidecar_lock = FileLock((self.meta / _SIDECAR_LOCK).path)  # shared by the folder
        self.intent_file = self.meta / (self.key + INTENT)
        self.old: list[str] = []
        self.manifest: Manifest | None = None
        self.neighbours = Neighbours(target, None)
        self.kept: list[Receipt] = []
        self.stranded: set[str] | None = None  # files of a commit that cannot be finished

    def entry(self, suffix: str) -> Stat | None:
        """One of the set's files in `_tfrio/`."""
        return (self.meta / (self.key + suffix)).stat()

    def survey(self) -> dict[str, Stat]:
        """Find the old set. Returns the files beside it that could be its shards."""
        stat = self.target.stat()
        if stat is not None and stat.is_folder and not self.target.store.is_remote:
            raise IsADirectoryError(f"{self.target} is a folder; name a file in it")
        listing = {n: s for n, s in self.folder.list(self.names.prefix).items() if not s.is_folder}
        self.manifest = None
        if entry := self.entry(MANIFEST):
            with contextlib.suppress(TfrioError):  # overwriting cures that
                self.manifest = manifest.read_manifest(self.meta / (self.key + MANIFEST), entry)
        if self.manifest is not None:
            old = [shard.name for shard in self.manifest.shards]
        else:
            old = self.names.recognise(listing)
        self.neighbours = Neighbours(self.target, self.manifest)
        present = {*old, self.target.name, *(self.stranded or ())} & set(listing)
        self.old = sorted(n for n in present if not self.neighbours.owner(n, listing[n]))
        return listing

    def refuse_taking(self, names: Iterable[str], listing: Mapping[str, Stat]) -> None:
        """Raise if one of these names is that of another set's shard."""
        for name in sorted(listing.keys() & set(names) - set(self.old)):
            if owner := self.neighbours.owner(name, listing[name]):
                raise not_ours(self.folder / name, owner)

    def old_sidecars(self) -> list[str]:
        """The sidecars that would be left beside records that are no longer theirs."""
        if self.manifest is not None:
            found = [shard.sidecar for shard in self.manifest.shards]
        else:
            found = list(map(self.neighbours.sidecar_by_name, self.old))
        names = set(filter(None, found))
        return sorted(names - self.neighbours.their_sidecars(names, self.old)) if names else []

    def name_sidecars(self, shards: list[Shard], busy: Collection[str]) -> list[Shard]:
        """The shards, with sidecar names that are neither another set's nor `busy`."""
        names, old = [shard.name for shard in shards], set(self.old_sidecars())
        choices = list(sidecar_choices(names))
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

    def clear_sidecar_lock(self) -> None:
        """Remove the lock's file, if a writer that was killed has left it."""
        self.sidecar_lock.release()
        if (self.meta / _SIDECAR_LOCK).stat() and self.sidecar_lock.acquire():
            self.sidecar_lock.release()

    def pass_on_access(self, moves: list[Move], old_sidecars: list[str]) -> None:
        """Give each staged file the permissions of its namesake, or else of the old set's first."""
        old = {*self.old, *old_sidecars}
        for staged, final, _ in moves if self.old else ():
            first = old_sidecars[0] if old_sidecars and "/" in final else self.old[0]
            model = self.folder / (final if final in old else first)
            self.folder.store.copy_access(model.path, (self.staging.folder / str(staged)).path)


def plan_commit(
    listings: Mapping[Output, Mapping[str, Stat]],
    sets: Sequence[tuple[Manifest, Sequence[Receipt]]],
    replaces: bool,
    keep_manifest: bool,
    staged: bool,
) -> dict[Output, Intent]:
    """Each output's intent. Raises if a file is in the way.

    Args:
        listings: Each output, with what its `survey` has just returned.
        staged: False for a single file that is published by completing its upload.
    """
    commit = os.urandom(8).hex()
    planned: dict[Output, Intent] = {}
    for (output, listing), (described, receipts) in zip(listings.items(), sets, strict=True):
        busy = output.neighbours.being_committed()
        for other in listings:  # what this commit supersedes stands in no one's way
            if other.folder == output.folder:
                busy = {name: owner for name, owner in busy.items() if owner != other.target.name}
        for other, intent in planned.items():
            if other.folder == output.folder:
                busy.update({move.final: other.target.name for move in intent.moves})
        names = [shard.name for shard in described.shards]
        output.refuse_taking(names, listing)
        for name in busy.keys() & names:
            raise FileExistsError(
                f"{output.folder / name} is also being written as part of the set {busy[name]!r}; "
                "choose names that tell the sets apart"
            )
        if not replaces and (taken := output.old or sorted(listing.keys() & names)):
            raise exists(output.folder / taken[0])
        if described.shards[0].sidecar:
            described = described._replace(shards=output.name_sidecars(described.shards, busy))
        moves = []
        for shard, receipt in zip(described.shards, receipts, strict=True):
            moves.append(Move(receipt.shard.name if staged else None, shard.name, shard.size))
            if shard.sidecar:
                moves.append(Move(receipt.shard.sidecar, shard.sidecar, receipt.sidecar_size))
        old_sidecars = output.old_sidecars()
        output.pass_on_access(moves, old_sidecars)
        removals = {*output.old, *old_sidecars} - {move.final for move in moves} - busy.keys()
        planned[output] = Intent(commit, moves, sorted(removals), described, keep_manifest)
    return planned
