"""`read` and `decode`."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfrio._core import spans
from tfrio.codec.decode import check_defaults, count_features
from tfrio.codec.typed import KnownFeatures
from tfrio.columns.column import merge
from tfrio.dataset.dataset import Dataset
from tfrio.dataset.origin import origin_of
from tfrio.errors import RowError, SchemaError, one_of, warn
from tfrio.parallel import Workers
from tfrio.reading.decoding import surveys
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.files import DataFile, open_cache
from tfrio.reading.folders import hive
from tfrio.reading.folders.tfds import TfdsSplit, find_files
from tfrio.reading.payloads import GivenPayloads, Payloads
from tfrio.reading.reader import Reader
from tfrio.reading.views import View
from tfrio.schema.feature import (
    Feature,
    Schema,
    SchemaLike,
    column_names,
    schema_from_json,
    with_open_length,
)
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.manifest import unreadable
from tfrio.storage.stores.paths import Locator, RetryingOptions
from tfrio.system import worker_count

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio.columns.chunks import Chunk


def _fields(
    found: Found | None,
    schema: SchemaLike | None,
    columns: str | Sequence[str] | None,
    file_column: str | None = None,
    tfds: TfdsSplit | None = None,
) -> Fields:
    stated = Schema(schema)
    check_defaults(stated)
    names = None if columns is None else column_names("columns", columns)
    names = names and tuple(name for name in names if name != file_column)
    if tfds is not None and (metadata := tfds.described(names, stated)) is not None:
        fields = Fields([metadata.schema], metadata.complete, stated, metadata.columns)
        fields.follow_tfds(metadata.layouts)
    else:
        fields = _from_manifests(found, stated, names)
    fields.file_column = file_column
    return fields


def _from_manifests(found: Found | None, stated: Schema, names: tuple[str, ...] | None) -> Fields:
    described: list[Schema] = []
    seen: list[object] = []
    set_of: dict[int, int | None] = {id(None): None}  # each manifest's place in `described`
    manifests = {id(m): m for m in found.manifests if m is not None}.values() if found else ()
    # An empty set says nothing about the others, unless they are all empty.
    filled = [m for m in manifests if any(shard.records for shard in m.shards)]
    for manifest in filled or manifests:
        if manifest.schema not in seen[-8:]:
            seen.append(manifest.schema)
            try:
                described.append(schema_from_json(manifest.schema))
            except SchemaError as error:
                raise unreadable(f"of {manifest.name!r}", error) from None
        set_of[id(manifest)] = seen.index(manifest.schema, max(len(seen) - 8, 0))
    complete = found is not None and all(m is not None and m.complete for m in found.manifests)
    pairs = zip(found.files, found.manifests, strict=True) if found else ()
    sets = {file.name: set_of[id(m)] for file, m in pairs if id(m) in set_of}
    if found is not None and None in found.manifests:  # other files may hold other lengths
        described = [Schema({n: with_open_length(f) for n, f in s.items()}) for s in described]
    fields = Fields(described, complete, stated, names, hive.folder_columns(found) if found else ())
    fields.tell_sets_apart(sets)
    return fields


def read(
    paths: Any,
    *,
    split: str | None = None,
    schema: SchemaLike | None = None,
    columns: str | Sequence[str] | None = None,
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
        schema: Features, dtypes or encodings for some or all features; the rest are inferred.
        columns: The features to read. A struct's name stands for all its fields.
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
    fields = _fields(found, schema, columns, file_column, tfds)
    view = View(Reader(files, fields, count, Locator(storage_options), hive.pruner_for(found)))
    origin = origin_of(found, Schema(schema), file_column)._replace(is_thinned=skip)
    dataset = Dataset(view, origin)
    return dataset._chosen(view.select(tfds.selector)) if tfds and tfds.selector else dataset


def _payloads(records: Any) -> Iterator[Payloads]:
    from tfrio.columns.tables import Table

    if isinstance(records, bytes | bytearray | memoryview):
        records = [records]
    if type(records) is list and len(records) == 1 and type(records[0]) is bytes:  # as in serving
        edges = np.array([0, len(records[0])])
        yield GivenPayloads(spans.spans_in(records[0], edges[:1], edges[1:]), records[0], 0)
        return
    if hasattr(records, "numpy"):  # a TensorFlow tensor
        records = records.numpy()
    if not (hasattr(records, "__getitem__") and hasattr(records, "__len__")):
        records = list(records)
    table = Table({"": records})
    if table.length:
        first = _chunk_payloads(next(table.chunks(0, 1)))
        yield from map(_chunk_payloads, table.chunks(0, table.length, count_features(first.spans)))


def _chunk_payloads(chunk: Chunk) -> Payloads:
    from tfrio.columns.from_any import to_parts

    try:
        parts = to_parts("", chunk.column("")).get("", [])
    except RowError:
        parts = []
    columns = [part.column for part in parts]
    if sum(map(len, columns)) != chunk.rows or any(
        c.dtype != "bytes" or c.shape or (c.valid is not None and not c.valid.all())
        for c in columns
    ):
        raise TypeError("decode takes serialized records: bytes, with no nulls among them")
    column = merge(parts, chunk.rows)
    return GivenPayloads(np.ascontiguousarray(column.values), column.owners, chunk.start)


@functools.lru_cache(16)
def _complete(features: tuple[tuple[str, Feature], ...]) -> KnownFeatures | None:
    """The decoder for a schema that leaves nothing to infer. A server calls it for each record."""
    for _, feature in features:
        is_open = feature.dtype is None or feature.shape is None
        if is_open or feature.default is not None or feature._unset_is_empty:
            return None
    return KnownFeatures({name: (feature, feature) for name, feature in features}, False)


def decode(
    records: Any,
    *,
    schema: SchemaLike | None = None,
    columns: str | Sequence[str] | None = None,
    workers: int | None = None,
) -> pa.Table:
    """Serialized Examples or SequenceExamples as a `pyarrow.Table`.

    Args:
        records: An Arrow binary array, or any iterable of bytes.
        schema: As for `read`. Whatever it leaves out is inferred from all the records.
        columns: The features to decode.
        workers: Threads that decode.
    """
    import pyarrow as pa

    from tfrio.columns.to_arrow import record_batch

    source = _payloads(records)
    first = list(itertools.islice(source, 2))
    if len(first) == 1 and columns is None and isinstance(schema, Schema):
        known = _complete(tuple(schema.items()))
        if known is not None and (found := known.columns(first[0].spans, first[0])) is not None:
            return pa.Table.from_batches([record_batch(found, schema, len(first[0]))])
    fields = _fields(None, schema, columns)
    count = worker_count(workers) if len(first) > 1 else 1
    with Workers(count) as threads:
        _, batches = surveys.read_all(fields, itertools.chain(first, source), threads, record_batch)
    return pa.Table.from_batches(batches)
