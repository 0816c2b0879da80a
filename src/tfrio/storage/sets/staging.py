"""Stage shards: each is written under a name unique to its attempt, and leaves a receipt."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio.errors import CorruptRecordError, TfrioError
from tfrio.parallel import thread_map
from tfrio.schema.ragged import Array
from tfrio.storage.sets import manifest
from tfrio.storage.stores.base import Location, Stat, Upload
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.scan import Block, RecordFile
from tfrio.storage.tfrecord.shard import META, Shard

REQUESTS_AT_ONCE = 16
# The documents in a staging folder.
JOB = "job"  # what a resume compares
STATE = "state"  # what the writer needs in order to resume
PLAN = "plan"  # a copy of an append's or a change's intent, saved before any file moves
SET_PLAN = "commit"  # the same for an overwrite
TICKET = "ticket"  # names the write that the folder belongs to, while that holds no lock
_RECEIPT = ".receipt"


class Receipt(NamedTuple):
    """A finished shard, under its staged names."""

    segment: int  # of the input, where parts of it are written independently
    number: int  # within the segment
    shard: Shard
    sidecar_size: int
    progress: Any  # JSON for the writer: how far the input had come
    checksum: int = 0  # of an append with an id: the sum of a hash of each record

    @property
    def files(self) -> list[str]:
        """The names of all that is staged for the shard, the receipt first."""
        name, sidecar = self.shard.name, self.shard.sidecar
        return list(filter(None, (name + _RECEIPT, name, sidecar, staged_table(name))))


def _crc(document: Any) -> int:
    return framing.crc32c(json.dumps(document).encode())


def for_each(folder: Location, function: Any, items: Any) -> list[Any]:
    """Apply a function that makes requests: many at once if the folder is remote."""
    return list(thread_map(function, items, REQUESTS_AT_ONCE if folder.store.is_remote else 1))


class Staging(NamedTuple):
    """The folder in `_tfrio/` where one set is staged. Workers on other machines can use it."""

    folder: Location
    fsync: bool

    def __reduce__(self) -> tuple[object, ...]:
        from tfrio.storage.stores.secrets import Shared

        return _shared_staging, (Shared(self.folder), self.fsync)  # only our own jobs pickle one

    def create(self) -> tuple[str, Upload]:
        """Start a file under a new name."""
        name = f"{os.urandom(12).hex()}.part"
        return name, self.folder.store.create((self.folder / name).path, self.fsync)

    def save(self, name: str, kind: str, **content: Any) -> None:
        """Write a small document, with a checksum: a wrong number in one would lose records."""
        document = manifest.document(kind, **content)
        (self.folder / name).write(manifest.dumps({**document, "crc": _crc(document)}), self.fsync)

    def load(self, name: str, kind: str = "", stat: Stat | None = None) -> dict[str, Any] | None:
        """Read a small document, or return None if it is unusable. `kind` defaults to `name`."""
        stat = stat or (self.folder / name).stat()
        with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
            document = {} if stat is None else manifest.load(self.folder / name, stat, kind or name)
            if document.pop("crc", None) == _crc(document):
                return document
        return None

    def refuse_link(self) -> None:
        """Raise if the folder is a link below `_tfrio/`: clearing it would empty another."""
        for folder in () if self.folder.store.is_remote else (self.folder, self.folder.parent):
            if folder.name != META and os.path.islink(folder.path):
                raise TfrioError(f"{folder} is a link, which tfrio never makes; remove it")

    def sync_upwards(self) -> None:
        """Sync the folder and all above it. Any may be new, and so only an entry in its parent."""
        store, path = self.folder
        for folder in (path, *pathlib.Path(path).parents) if self.fsync else ():
            with contextlib.suppress(PermissionError):  # then it is not one that was made here
                store.sync(str(folder))

    def leave(self, receipt: Receipt) -> None:
        """Record that a shard is finished."""
        content = {**receipt._asdict(), "shard": receipt.shard._asdict()}
        self.save(receipt.shard.name + _RECEIPT, "receipt", **content)

    def withdraw(self, receipt: Receipt) -> None:
        """Remove a finished shard, its receipt first."""
        for name in receipt.files:
            (self.folder / name).remove()

    def has_receipts(self) -> bool:
        """Return whether any shard is finished."""
        return any(name.endswith(_RECEIPT) for name in self.folder.list())

    def receipts(self) -> list[Receipt]:
        """Return the receipts of the shards that are still intact, in order."""
        listing = self.folder.list()

        def checked(name: str) -> Receipt | None:
            content = self.load(name, "receipt", listing[name]) or {}
            try:
                content["shard"] = manifest.parse_shard(content["shard"])
                receipt = Receipt(**manifest.fields_of(Receipt, content))
                shard = receipt.shard
                if shard.sidecar and listing[shard.sidecar].size != receipt.sidecar_size:
                    return None
                file = RecordFile(self.folder / shard.name, listing[shard.name], shard)
            except (KeyError, TypeError, ValueError):
                return None
            # An object appears whole or not at all, but a crash can leave holes in a local file.
            good = file.looks_as_expected() if file.is_remote else is_intact(file)
            return receipt if good else None

        found = for_each(self.folder, checked, [n for n in listing if n.endswith(_RECEIPT)])
        return sorted(filter(None, found), key=lambda receipt: receipt[:3])

    def clear(self, *kept: str) -> None:
        """Remove all the files but these."""
        doomed = sorted(self.folder.list().keys() - kept)
        for_each(self.folder, self.folder.store.purge, [(self.folder / n).path for n in doomed])
        if not kept:
            self.folder.store.prune(self.folder.path)


def _shared_staging(folder: Any, fsync: bool) -> Staging:
    return Staging(folder.value, fsync)


def staged_table(staged_name: str | None) -> str:
    """Name a shard's staged block table. A shard that is uploaded directly has no staged name."""
    return (staged_name or "direct") + block_table.SUFFIX


def is_intact(file: RecordFile) -> bool:
    """Read a file, and return whether it has exactly the expected records, undamaged."""
    try:
        for _ in file.blocks():
            pass
    except CorruptRecordError:
        return False
    return True


def stored_crcs(block: Block) -> Array:
    """Return the checksums that a block's records end with."""
    return block.data[block.ends[:, None] - np.arange(4, 0, -1)].view(np.uint32).ravel()


def record_crcs(location: Location) -> Generator[Array, None, None]:
    """Yield the checksums of a file's records, a block at a time."""
    if stat := location.stat():
        yield from map(stored_crcs, RecordFile(location, stat).blocks())
