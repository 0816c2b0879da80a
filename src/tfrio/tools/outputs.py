"""Check that a tool's output replaces no input, and publish an output that is one file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tfrio.dataset.dataset import Dataset, view_of
from tfrio.formats.stored import StoredFile
from tfrio.storage.documents import StorageOptions
from tfrio.storage.sets import listings, naming
from tfrio.storage.sets.commit.output import Output
from tfrio.storage.sets.ownership import Neighbours, not_ours
from tfrio.storage.stores.base import Location, Stat, UploadFile, exists
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text
from tfrio.writing.destination import OutputPath, locate_sets
from tfrio.writing.options import Options


def files_of(dataset: Dataset) -> list[StoredFile]:
    """List the files that a dataset reads."""
    files = (each.file for each in view_of(dataset).reader.files)
    return [StoredFile(file.location, file.stat) for file in files]


def _key(location: Location, stat: Stat) -> object:
    """Identify a file, through whatever links or spelling it was reached."""
    if location.store.is_remote:
        return type(getattr(location.store, "fs", None)), location.path.strip("/")
    return stat


def _refuse_replacing(
    inputs: Iterable[StoredFile], doomed: Iterable[tuple[Location, Stat]]
) -> None:
    """Raise if one of the inputs is among the files that a write would replace or remove."""
    keys = {_key(*pair) for pair in doomed}
    for file in inputs:
        if isinstance(file.location, Location) and _key(file.location, file.stat) in keys:
            raise ValueError(
                f"{file.name} is an input, and the output would replace it; write to another name"
            )


def check_output(inputs: Iterable[StoredFile], path: OutputPath, options: Options) -> None:
    """Raise if the output would replace an input or is in the way, before any long first pass."""
    if is_open_file(path, "write") or options.joins_set:
        return
    doomed: list[tuple[Location, Stat]] = []
    taken = []
    splits = options.split.fractions if options.split else ["{split}"]
    for split, target in zip(splits, locate_sets(path, options)):
        sidecar_name = options.sidecar_name and options.sidecar_name.replace("{split}", split)
        output = Output(target, False, sidecar_name, bool(options.partition_by))
        target.store.check_writable(target.path)
        listing = output.survey()
        names = {*output.old, *output.names.recognise(listing), target.name} & set(listing)
        found = {name: listing[name] for name in names}
        found |= listings.look_up(output.folder, output.old_sidecars())
        doomed += [(output.folder / name, stat) for name, stat in found.items()]
        taken += [output] if output.old else []
        if options.sidecar and not sidecar_name:
            folder = output.folder / naming.SIDECARS
            doomed += [(folder / n, stat) for n, stat in folder.list(output.names.prefix).items()]
    _refuse_replacing(inputs, doomed)
    if taken and options.mode == "error":
        raise taken[0].exists_error()


def single_target(
    datasets: Iterable[Dataset], path: Any, replace: bool, storage_options: StorageOptions
) -> Location | OpenFile:
    """Locate a file that is made from these datasets, and raise if something is in the way."""
    if is_open_file(path, "write"):
        return OpenFile(path)
    target = Locator(storage_options)(naming.fill_path(path_text(path), fields=False))
    target.store.check_writable(target.path)
    stat = target.stat()
    if path_text(path).endswith(("/", "\\")) or (stat is not None and stat.is_folder):
        raise IsADirectoryError(f"{target} is a folder; name a file in it")
    if stat is not None:
        _refuse_replacing((file for each in datasets for file in files_of(each)), [(target, stat)])
        if not replace:
            raise exists(target)
        if owner := Neighbours(target, None).owner(target.name, stat):
            raise not_ours(target, owner)
    return target


@contextlib.contextmanager
def published(
    target: Location | OpenFile, replace: bool, fsync: bool | None
) -> Iterator[UploadFile]:
    """Yield a file that takes the target's name only if the block ends without an error."""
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
