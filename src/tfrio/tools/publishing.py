"""One output file that appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tfrio.dataset.dataset import Dataset
from tfrio.storage.sets import naming
from tfrio.storage.sets.ownership import Neighbours, not_ours
from tfrio.storage.stores.base import Location, UploadFile, exists
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text
from tfrio.tools.overwriting import refuse_replacing
from tfrio.tools.records import files_of


def single_target(
    dataset: Dataset, path: Any, replace: bool, storage_options: Mapping[str, object] | None
) -> Location | OpenFile:
    """Where one file made from a dataset goes. Raises if something is in the way."""
    if is_open_file(path, "write"):
        return OpenFile(path)
    target = Locator(storage_options)(naming.fill_path(path_text(path), fields=False))
    target.store.check_writable(target.path)
    stat = target.stat()
    if path_text(path).endswith(("/", "\\")) or (stat is not None and stat.is_folder):
        raise IsADirectoryError(f"{target} is a folder; name a file in it")
    if stat is not None:
        refuse_replacing(files_of(dataset), [(target, stat)])
        if not replace:
            raise exists(target)
        if owner := Neighbours(target, None).owner(target.name, stat):
            raise not_ours(target, owner)
    return target


@contextlib.contextmanager
def published(
    target: Location | OpenFile, replace: bool, fsync: bool | None
) -> Iterator[UploadFile]:
    """A file that takes the target's name only if the block ends without an error."""
    if isinstance(target, OpenFile):
        yield UploadFile(target)
        target.publish()
        return
    store = target.store
    fsync = target.stat() is not None if fsync is None else fsync
    store.make_folder(target.parent.path)
    staged = target if store.hides_uploads else target.parent / f".tfrio-{os.urandom(8).hex()}.part"
    upload = store.create(staged.path, fsync)
    try:
        upload.write(b"")  # which makes the file
        store.copy_access(target.path, staged.path)
        yield UploadFile(upload)
        upload.close()
        if not replace and target.stat() is not None:
            raise exists(target)
        upload.publish()
        if staged != target:
            store.move(staged.path, target.path)
            if fsync:
                store.sync(target.parent.path)
            with contextlib.suppress(OSError):
                staged.remove()
    except BaseException:
        upload.discard()
        raise
