"""Write a dataset as one Parquet, JSON Lines or CSV file, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfrio.columns.to_arrow import arrow_schema
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.read import read
from tfrio.errors import SchemaError, warn
from tfrio.parallel import Threads, thread_map
from tfrio.progress import Progress
from tfrio.reading.exports.dataframes import record_batches
from tfrio.reading.filters import known_names
from tfrio.schema.feature import Schema
from tfrio.storage.sets import naming
from tfrio.storage.sets.ownership import Neighbours, not_ours
from tfrio.storage.stores.base import Location, UploadFile, exists
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, is_open_file, path_text
from tfrio.storage.tfrecord.deflate import Deflater
from tfrio.tools import lines
from tfrio.tools.overwriting import refuse_replacing
from tfrio.tools.records import files_of
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.write import write

_ROW_GROUP_BYTES = 32 << 20


def single_target(
    dataset: Dataset, path: Any, replace: bool, storage_options: Mapping[str, object] | None
) -> Location | OpenFile:
    """Locate a file that is made from a dataset, and raise if something is in the way."""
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


def _compression(options: Options, name: str, kind: str) -> str:
    word = str(options.compression or "none").lower()
    suffix = re.search(r"\.(gz|gzip|bz2|xz|zst|zstd|zip|zz|zlib|z)$", name.lower())
    if kind == "parquet":
        choices = ["snappy", "zstd", "gzip", "none"]
        word = "snappy" if word == "infer" and not suffix else word
    else:
        choices = ["gzip", "none"]
    if word == "infer":
        word = "none" if suffix is None else "gzip" if suffix[1] == "gz" else suffix[1]
    if word not in choices:
        raise ValueError(f"the compression of {kind} is one of {', '.join(choices)}, not {word!r}")
    return word


def _renamed(schema: Schema, plan: Plan) -> dict[str, str]:
    known_names("rename", list(plan.rename), schema)
    names = {name: plan.renamed(name) for name in schema}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise SchemaError(
            f"rename gives two columns the name {twice[0]!r}; rename or leave out one"
        )
    return names


def export(dataset: Dataset, path: Any, kind: str, options: Options, exact: bool) -> WriteResult:
    """Write every record, by the schema that the dataset has by now.

    `kind` is "parquet", "jsonl", "csv" or "tsv".
    """
    target = single_target(dataset, path, options.mode == "overwrite", options.storage_options)
    wraps = hasattr(path, "fileobj")  # as gzip.open's file does, whose name says so too
    compression = _compression(options, "" if wraps else target.name, kind)
    if not dataset.schema:
        first = view_of(dataset).reader.files[0].name
        raise SchemaError(f"{first} has no features, so there is no table")
    with contextlib.ExitStack() as stack:
        if options.shuffle:  # through a copy, since seeking to each record is slow in most files
            copy = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='tfrio-'))}/a.tfrecord"
            seed, workers, progress = options.seed, options.workers, options.progress
            write(dataset, copy, shuffle=True, seed=seed, workers=workers, progress=progress)
            dataset = read(copy, columns=list(dataset.schema), workers=workers)
        return _write(dataset, target, kind, compression, options, exact)


def _write(
    dataset: Dataset,
    target: Location | OpenFile,
    kind: str,
    compression: str,
    options: Options,
    exact: bool,
) -> WriteResult:
    view, stored = view_of(dataset), dataset.schema
    names = _renamed(stored, Plan.of(options))
    schema = Schema({names[name]: feature for name, feature in stored.items()})
    total = view.count() if view.is_counted else None
    count = 0

    def batches(sink: UploadFile) -> Iterator[pa.RecordBatch]:
        nonlocal count
        written = 0
        for batch in record_batches(view):
            if len(batch):
                yield batch.rename_columns(list(schema))
            count += len(batch)
            progress.advance(len(batch), len(batch), sink.tell() - written)
            written = sink.tell()
        progress.close()

    binary = [] if kind == "parquet" else [names[name] for name in _not_text(dataset)]
    with (
        contextlib.closing(Progress(options.progress, "Writing", total)) as progress,
        published(target, options.mode == "overwrite", options.fsync) as sink,
    ):
        if kind == "parquet":
            _write_parquet(schema, batches(sink), sink, compression, options)
        else:
            with Threads(options.workers) as threads:
                level = options.compression_level
                out: Any = sink
                if compression == "gzip":
                    out = Deflater(sink.write, compression, level, threads)  # type: ignore[arg-type]
                _write_text(list(schema), batches(sink), out, kind, binary, exact, options.workers)
                if out is not sink:
                    out.finish()
    files = [target.url] if isinstance(target, Location) else []
    return WriteResult(files, count, sink.tell(), schema)


def _leaves(array: pa.Array) -> pa.Array:
    while pa.types.is_nested(array.type):
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.flatten()
    return array


def _not_text(dataset: Dataset) -> list[str]:
    """List the bytes features that are not all UTF-8, since a column is written in one way."""
    open_names = [name for name, feature in dataset.schema.items() if feature.dtype == "bytes"]
    binary = []
    with contextlib.closing(record_batches(view_of(dataset))) as batches:
        while open_names and (batch := next(batches, None)) is not None:
            for name in list(open_names):
                try:
                    _leaves(batch.column(name)).cast(pa.string())
                except pa.ArrowInvalid:
                    open_names.remove(name)
                    binary.append(name)
    return binary


def _write_text(
    names: list[str],
    batches: Iterator[pa.RecordBatch],
    out: Any,
    kind: str,
    binary: list[str],
    exact: bool,
    workers: int,
) -> None:
    delimiter, guarded = "\t" if kind == "tsv" else ",", 0
    if kind != "jsonl":
        header, guarded = lines.csv_header(names, delimiter, exact)
        out.write(header)

    def render(batch: pa.RecordBatch) -> tuple[memoryview, int]:
        if kind == "jsonl":
            return lines.json_lines(batch, binary), 0
        return lines.csv_lines(batch, binary, delimiter, exact)

    with contextlib.closing(thread_map(render, batches, workers)) as rendered:
        for data, count in rendered:
            out.write(data)
            guarded += count
    if binary:
        warn(f"{', '.join(map(repr, binary))} is not text, and is written in base64")
    if guarded:
        warn(
            f"guarded {guarded:,} cell{'s' * (guarded > 1)} with a leading ', since a spreadsheet "
            "would run such text as a formula; pass exact=True to write it unchanged"
        )


def _open_lists(kind: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)
    return pa.list_(_open_lists(kind.value_type)) if is_list else kind


def _write_parquet(
    features: Schema,
    batches: Iterator[pa.RecordBatch],
    sink: UploadFile,
    compression: str,
    options: Options,
) -> None:
    import pyarrow.parquet as pq

    # Many Arrow releases cannot read back a fixed-size list that is null or has no items.
    schema = pa.schema(
        field.with_type(_open_lists(field.type))
        if features[field.name].nullable or 0 in (features[field.name].shape or ())
        else field
        for field in arrow_schema(features)
    )
    level = max(options.compression_level, 1) if compression in ("gzip", "zstd") else None
    writer = pq.ParquetWriter(sink, schema, compression=compression, compression_level=level)
    held: list[pa.RecordBatch] = []

    def flush() -> None:
        table = pa.Table.from_batches(held)
        columns = table.cast(schema).columns
        for number, column in enumerate(columns):
            if column.null_count and column.type != table.schema[number].type:
                # Some releases leave a null list its items when casting, and cannot write that.
                columns[number] = column.take(np.arange(len(column)))
        writer.write_table(pa.Table.from_arrays(columns, schema=schema))
        held.clear()

    try:
        nbytes = 0
        for batch in batches:
            held.append(batch)
            nbytes += batch.nbytes
            if nbytes >= _ROW_GROUP_BYTES:
                flush()
                nbytes = 0
        if held:
            flush()
    except BaseException:
        sink.abandon()
        with contextlib.suppress(Exception):
            writer.close()
        raise
    writer.close()
