"""`read`: find files, and open them as a `Dataset`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tfrio.dataset.dataset import Dataset
from tfrio.dataset.origin import origin_of
from tfrio.dataset.versions import as_of
from tfrio.errors import one_of, warn
from tfrio.reading.decoding.resolver import Resolver, parse_options
from tfrio.reading.files import DataFile, open_cache
from tfrio.reading.folders import hive
from tfrio.reading.folders.tfds import find_files
from tfrio.reading.reader import Reader
from tfrio.reading.views import View
from tfrio.schema.feature import SchemaLike
from tfrio.storage.stores.paths import Locator, RetryingOptions
from tfrio.system import worker_count


def read(
    paths: Any,
    *,
    split: str | None = None,
    version: str | None = None,
    schema: SchemaLike | None = None,
    columns: str | Sequence[str] | None = None,
    serialized: str | None = None,
    manifest: bool = True,
    on_corrupt: Literal["raise", "skip"] = "raise",
    workers: int | None = None,
    storage_options: Mapping[str, object] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    file_column: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
    retry_for: float | None = None,
) -> Dataset:
    """Find TFRecord files, to be read lazily. Both checksums of every record read are checked.

    Args:
        paths: A file, the name that a sharded set was written under, `name@3`, a folder, a glob,
            an open binary file, or a list of those. Any path may be an fsspec URL. Hive folders
            below a folder, or matched by a wildcard, become features.
        split: For a TFDS folder: a split, or a slice such as "train[:90%]", or several joined by
            "+", or "all". It is needed if the folder has several splits.
        version: An earlier `Dataset.version`. It can be read if only appends have followed.
        schema: Features, dtypes or encodings for some or all features; the rest are inferred.
            A tuple is a shape. A key may be a pattern such as "B*", or, for a shape, a group.
        columns: The features to read. A struct's name stands for all its fields.
        serialized: Read each record as one bytes feature of this name, whatever message it holds.
        manifest: False ignores manifests, and reads whatever files are there.
        on_corrupt: With "skip", damaged ranges are passed over with a warning.
        workers: Threads that decode. By default, the cores that this process may use.
        storage_options: For fsspec.
        index_dir: Where indexes for random access are kept, instead of the user's cache folder.
            It may be a URL that several machines share.
        file_column: The name of an extra text feature, which holds each record's file.
        cache_dir: A local folder that keeps what is downloaded, so that later epochs are local.
            The processes of one machine may share it.
        cache_limit: The most that the folder may hold, such as "200GB". By default, 80% of the
            free space.
        retry_for: The seconds for which a request that fails with a temporary error is repeated.
            By default 120 for records, and 2 for finding files.
    """
    if not isinstance(file_column, str | None):
        raise TypeError(f"file_column must be a name, not {file_column!r}")
    one_of("on_corrupt", on_corrupt, "raise", "skip")
    count, skip = worker_count(workers), on_corrupt == "skip"
    storage_options = RetryingOptions(storage_options, retry_for)
    cache = open_cache(cache_dir, cache_limit)
    found, tfds = find_files(paths, split, manifest, skip, storage_options)
    if version is not None:
        found = as_of(found, version)
    found.warn()
    for missing in found.missing:
        if not skip or not found.files:
            raise missing
        warn(str(missing))
    folder = None if index_dir is None else Locator(storage_options)(index_dir)
    files = [DataFile(file, skip, folder, cache) for file in found.files]
    for file in files:
        if not skip and file.file.expected and file.file.expected.size != file.size:
            file.file.check()
    if tfds and not skip:
        tfds.state_counts(files)
    stated, names = parse_options(schema, columns, file_column)
    given = tfds.resolver(stated, names, file_column) if tfds and serialized is None else None
    if given is None:
        folders = hive.folder_columns(found)
        given = Resolver.of_sets(found, stated, names, folders, file_column, serialized)
    view = View(Reader(files, given, count, Locator(storage_options), hive.pruner_for(found)))
    origin = origin_of(found, stated, file_column)._replace(is_thinned=skip)
    dataset = Dataset(view, origin)
    return dataset._chosen(view.select(tfds.selector)) if tfds and tfds.selector else dataset
