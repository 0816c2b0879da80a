"""The intent: all that a commit will do to one set, written down before any of it is done.

Every step can be repeated, so whoever finds an intent can finish the commit.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from tfrio.errors import TfrioError
from tfrio.storage.sets import manifest, naming
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.sets.staging import Receipt, Staging, for_each, is_intact, staged_table
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.tfrecord import block_table, cell_table
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import META, Shard


class Move(NamedTuple):
    """A file that gets its final name. With no staged name, its upload is completed instead."""

    staged: str | None
    final: str
    size: int


class Base(NamedTuple):
    """The manifest that a change was worked out from. Only appends may have followed it."""

    shards: int
    appends: int
    digest: int
    attempt: str  # the tag of the folder in which the change is staged

    @classmethod
    def of(cls, old: Manifest | None, attempt: str) -> Base:
        """Describe a manifest, or that there is none."""
        if old is None:
            return cls(0, 0, 0, attempt)
        return cls(len(old.shards), len(old.appends), old.digest(len(old.shards)), attempt)


class Intent(NamedTuple):
    """One set's part of a commit. It names only files in the set's own folder.

    For an append, the manifest describes only what is added.
    """

    commit: str  # shared by all the splits
    moves: list[Move]
    removals: list[str]
    manifest: Manifest
    keep_manifest: bool
    is_append: bool = False
    base: Base | None = None  # for a replace, a delete or a compaction

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "manifest": self.manifest.to_json()}

    def dumps(self) -> bytes:
        version = self.manifest.format_version
        return manifest.dumps(manifest.document("intent", version, **self.to_json()))

    @property
    def attempt(self) -> str | None:
        """The tag of the folder in which a change is staged. An overwrite has none."""
        return self.base.attempt if self.base else None

    @property
    def is_direct(self) -> bool:
        """Whether its one file is published by completing an upload, and so is not staged."""
        return bool(self.moves) and self.moves[0].staged is None

    @property
    def names(self) -> set[str]:
        """Every data file that the commit touches."""
        return {move.final for move in self.moves} | set(self.removals)


def files_of(shards: Iterable[Shard]) -> set[str]:
    """Return the names of these shards, and of their sidecars."""
    return {name for shard in shards for name in (shard.name, shard.sidecar) if name}


def moves_of(shards: Sequence[Shard], receipts: Sequence[Receipt]) -> list[Move]:
    """List the moves that give staged shards and sidecars these shards' names."""
    moves = []
    for shard, receipt in zip(shards, receipts, strict=True):
        moves.append(Move(receipt.shard.name, shard.name, shard.size))
        if shard.sidecar:
            moves.append(Move(receipt.shard.sidecar, shard.sidecar, receipt.sidecar_size))
    return moves


def read_intent(location: Location, stat: Stat) -> Intent:
    """Read an intent. Raise ValueError if it cannot be used."""
    return parse_intent(manifest.load(location, stat, "intent"))


def parse_intent(content: dict[str, Any]) -> Intent:
    """Parse an intent from untrusted JSON. Raise ValueError if it cannot be used."""
    base = content.get("base") or None
    try:
        intent = Intent(
            str(content["commit"]),
            [Move(*move) for move in content["moves"]],
            list(content["removals"]),
            manifest.parse_manifest(content["manifest"], is_addition=True),
            bool(content["keep_manifest"]),
            # Up to release 0.2.0, only the intent of an append listed appends.
            bool(content.get("is_append", content["manifest"].get("appends"))),
            base and Base(int(base[0]), int(base[1]), int(base[2]), base[3]),
        )
        staged = [move.staged for move in intent.moves if move.staged is not None]
        inside = all(map(manifest.is_set_file, intent.names))
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is malformed ({error})") from None
    if not (intent.moves or intent.base or (intent.is_append and intent.manifest.appends)):
        raise ValueError("it moves no file")
    staged += [intent.base.attempt] if intent.base else []
    if not inside or not all(map(naming.is_plain_name, staged)):
        raise ValueError("it names a file outside the set's folder")
    return intent


def is_published(intent: Intent, folder: Location) -> bool:
    """Return whether the file of a direct upload has appeared, whole."""
    shard = intent.manifest.shards[0]
    stat = (place := folder / shard.name).stat()
    return bool(stat and stat.size == shard.size and is_intact(RecordFile(place, stat, shard)))


def check_ready(intent: Intent, target: Location, staging: Staging, started: bool) -> list[Move]:
    """Return the moves that are left to do. Raise if a file is neither staged nor in place."""
    if intent.is_direct:
        return []
    sizes = {name: stat.size for name, stat in staging.folder.list().items()}
    left = []
    for move in intent.moves:
        if move.staged in sizes and sizes[move.staged] == move.size:
            left.append(move)
            continue
        stat = (target.parent / move.final).stat() if started else None
        if stat is None or stat.size != move.size:
            raise TfrioError(
                f"cannot commit {target}: the staged copy of {move.final} is gone or changed. "
                "Was another job writing to the same name? Write again, with mode='overwrite'"
            )
    return left


def _folders_of(names: Iterable[str]) -> list[str]:
    """List the folders between these files and the set's own, deepest first."""
    found = set()
    for name in names:
        while name := name.rpartition("/")[0]:
            found.add(name)
    return sorted(found, reverse=True)


def _sync(folder: Location, inner: Iterable[str]) -> None:
    for synced in [*(folder / name for name in inner), folder]:
        with contextlib.suppress(FileNotFoundError):  # an earlier try has removed it
            folder.store.sync(synced.path)


def move_in(intent: Intent, moves: list[Move], target: Location, staging: Staging) -> None:
    """Give the staged files, and their block tables, their final names."""
    folder, store = target.parent, target.store
    inner = _folders_of(move.final for move in intent.moves)
    for name in inner:
        store.make_folder((folder / name).path)

    def move(staged: str | None, final: str) -> None:
        store.move((staging.folder / str(staged)).path, (folder / final).path)

    for_each(folder, lambda step: move(step.staged, step.final), moves)
    if _with_block_tables(intent):
        tables = {staged_table(m.staged): block_table.name_for(m.final) for m in intent.moves}
        found = sorted(tables.keys() & store.names(staging.folder.path))
        for_each(folder, lambda table: move(table, f"{META}/{tables[table]}"), found)
    if staging.fsync:
        _sync(folder, inner)


def remove_files(folder: Location, names: Collection[str], fsync: bool) -> None:
    """Remove some of a set's files, and the folders that this leaves empty."""
    for_each(folder, lambda name: (folder / name).remove(), names)
    inner = _folders_of(names)
    if fsync and names:
        _sync(folder, inner)
    for name in inner:
        folder.store.prune((folder / name).path)


def move_all(intent: Intent, moves: list[Move], target: Location, staging: Staging) -> None:
    """Move the new files in, and remove the tables that they and the removals leave stale."""
    move_in(intent, moves, target, staging)
    remove_block_tables(target.parent / META, intent.names - _with_block_tables(intent))


def _with_block_tables(intent: Intent) -> set[str]:
    """Return the new shards that have a table: those in gzip, and the larger plain ones."""
    compression, shards = intent.manifest.compression, intent.manifest.shards
    if not intent.keep_manifest or compression == "zlib":
        return set()
    return {s.name for s in shards if compression or s.size >= cell_table.SMALLEST_SHARD}


def remove_block_tables(meta: Location, names: Iterable[str]) -> None:
    """Remove the tables of those of these files that have one."""
    stale = {block_table.name_for(n) for n in names if not n.startswith(f"{naming.SIDECARS}/")}
    if len(stale) > 1 and meta.store.is_remote:  # one listing, in place of a request for each
        stale &= set(meta.store.names(meta.path))
    for_each(meta, lambda name: (meta / name).remove(), stale)
