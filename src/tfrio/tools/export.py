"""Write a dataset as one Parquet, JSON Lines or CSV file, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfrio.columns.to_arrow import arrow_schema
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.read import read
from tfrio.errors import SchemaError
from tfrio.parallel import Threads
from tfrio.progress import Progress
from tfrio.reading.exports.dataframes import record_batches
from tfrio.reading.filters import known_names
from tfrio.reading.views import View
from tfrio.schema.feature import Schema
from tfrio.storage.stores.base import Location, UploadFile
from tfrio.storage.tfrecord.deflate import Deflater
from tfrio.tools.lines import write_lines
from tfrio.tools.outputs import files_of, published, single_target
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.write import write

_ROW_GROUP_BYTES = 32 << 20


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


def export(dataset: Dataset, path: Any, kind: str, options: Options, exact: bool) -> WriteResult:
    """Write every record as "parquet", "jsonl", "csv" or "tsv", by the dataset's present schema."""
    replace, stored, workers = options.mode == "overwrite", dataset.schema, options.workers
    target = single_target([dataset], path, replace, options.storage_options)
    wraps = hasattr(path, "fileobj")  # as gzip.open's file does, whose name says so too
    compression = _compression(options, "" if wraps else target.name, kind)
    if not stored:
        raise SchemaError(f"{files_of(dataset)[0].name} has no features, so there is no table")
    known_names("rename", list(options.rename), stored)
    names = list(map(Plan.of(options).renamed, stored))
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SchemaError(
            f"rename gives two columns the name {twice[0]!r}; rename or leave out one"
        )
    schema, count = Schema(dict(zip(names, stored.values()))), 0

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal count
        written = 0
        for batch in filter(len, record_batches(view)):
            yield batch.rename_columns(names)
            progress.advance(len(batch), len(batch), sink.tell() - written)
            count, written = count + len(batch), sink.tell()
        progress.close()

    with contextlib.ExitStack() as stack:
        if options.shuffle:  # through a copy, since seeking to each record is slow in most files
            copy = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='tfrio-'))}/a.tfrecord"
            shown = options.progress
            write(dataset, copy, shuffle=True, seed=options.seed, workers=workers, progress=shown)
            dataset = read(copy, columns=list(stored), workers=workers)
        view = view_of(dataset)
        progress = Progress(options.progress, "Writing", view.count() if view.is_counted else None)
        stack.callback(progress.close)
        sink: Any = stack.enter_context(published(target, replace, options.fsync))
        if kind == "parquet":
            _write_parquet(schema, batches(), sink, compression, options.compression_level)
        else:
            binary, out = list(map(Plan.of(options).renamed, _not_text(view))), sink
            if compression == "gzip":
                threads = stack.enter_context(Threads(workers))
                out = Deflater(sink.write, "gzip", options.compression_level, threads)
            write_lines(out.write, names, batches(), kind, binary, exact, workers)
            if out is not sink:
                out.finish()
    files = [target.url] if isinstance(target, Location) else []
    return WriteResult(files, count, sink.tell(), schema)


def _leaves(array: pa.Array) -> pa.Array:
    while pa.types.is_nested(array.type):
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.flatten()
    return array


def _not_text(view: View) -> list[str]:
    """List the bytes features that are not all UTF-8, since a column is written in one way."""
    open_names = [name for name, feature in view.schema.items() if feature.dtype == "bytes"]
    binary = []
    with contextlib.closing(record_batches(view)) as batches:
        while open_names and (batch := next(batches, None)) is not None:
            for name in list(open_names):
                try:
                    _leaves(batch.column(name)).cast(pa.string())
                except pa.ArrowInvalid:
                    open_names.remove(name)
                    binary.append(name)
    return binary


def _open_lists(kind: pa.DataType) -> pa.DataType:
    is_list = pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)
    return pa.list_(_open_lists(kind.value_type)) if is_list else kind


def _write_parquet(
    features: Schema, batches: Iterator[pa.RecordBatch], sink: UploadFile, codec: str, level: int
) -> None:
    import pyarrow.parquet as pq

    # Many Arrow releases cannot read back a fixed-size list that is null or has no items.
    schema = pa.schema(
        field.with_type(_open_lists(field.type))
        if features[field.name].nullable or 0 in (features[field.name].shape or ())
        else field
        for field in arrow_schema(features)
    )
    stated = max(level, 1) if codec in ("gzip", "zstd") else None
    writer = pq.ParquetWriter(sink, schema, compression=codec, compression_level=stated)
    try:
        for table in map(pa.Table.from_batches, _row_groups(batches)):
            columns = table.cast(schema).columns
            for number, column in enumerate(columns):
                if column.null_count and column.type != table.schema[number].type:
                    # Some releases leave a null list its items when casting, and cannot write that.
                    columns[number] = column.take(np.arange(len(column)))
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
    except BaseException:
        sink.abandon()
        with contextlib.suppress(Exception):
            writer.close()
        raise
    writer.close()


def _row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    for first in batches:
        group, nbytes = [first], first.nbytes
        while nbytes < _ROW_GROUP_BYTES and (batch := next(batches, None)) is not None:
            group.append(batch)
            nbytes += batch.nbytes
        yield group
