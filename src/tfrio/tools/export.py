"""Write a dataset as one Parquet, JSON Lines or CSV file, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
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
from tfrio.schema.feature import Feature, Schema, covers
from tfrio.storage.stores.base import Location, UploadFile
from tfrio.storage.tfrecord.deflate import Deflater
from tfrio.tools.choice import Choice
from tfrio.tools.lines import write_lines
from tfrio.tools.outputs import files_of, published, single_target
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.inheriting import read_sidecars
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


def sidecar_of(dataset: Dataset, options: Options) -> pa.Table:
    """Read the sidecar columns that the user has not declined, and that are not features too."""
    has_sidecars = any(manifest.shards[0].sidecar for _, manifest in dataset._origin.sets)
    if options.drops_sidecars or not has_sidecars:
        return pa.table({})
    table = read_sidecars(dataset)
    return table.select([name for name in table.column_names if name not in dataset.schema])


def _chosen(
    read_input: Callable[..., Dataset], options: Options, choice: Choice
) -> tuple[Dataset, pa.Table, Sequence[str]]:
    """Return the chosen records, their sidecar rows, and the names of the columns to write."""
    old_name = Plan.of(options).before_rename
    columns = features = options.columns and list(map(old_name, options.columns))
    schema = {old_name(name): feature for name, feature in options.schema.items()}
    try:
        dataset = read_input(choice.to_read(features), schema=schema)
    except SchemaError:  # `columns` may name some that are in the sidecars
        if not columns:
            raise
        aside = sidecar_of(read_input(schema=schema), options).column_names
        features = [name for name in columns if not any(covers(name, n) for n in aside)] or None
        dataset = read_input(choice.to_read(features), schema=schema)
    dataset.infer_schema()
    dataset = choice.apply(dataset, features)
    sidecar = pa.table({}) if columns and features == columns else sidecar_of(dataset, options)
    names = [*dataset.schema, *sidecar.column_names]
    if columns and features != columns:
        names = list(dict.fromkeys(n for name in columns for n in names if covers(name, n)))
    return dataset, sidecar, names


def export(
    read_input: Callable[..., Dataset],
    path: Any,
    kind: str,
    options: Options,
    choice: Choice,
    exact: bool,
) -> WriteResult:
    """Write the chosen records, with their sidecar rows, as "parquet", "jsonl", "csv" or "tsv"."""
    dataset, sidecar, old_names = _chosen(read_input, options, choice)
    replace, stored, workers = options.mode == "overwrite", dataset.schema, options.workers
    target = single_target([dataset], path, replace, options.storage_options)
    wraps = hasattr(path, "fileobj")  # as gzip.open's file does, whose name says so too
    compression = _compression(options, "" if wraps else target.name, kind)
    if not old_names:
        raise SchemaError(f"{files_of(dataset)[0].name} has no features, so there is no table")
    known_names("rename", list(options.rename), Schema(dict.fromkeys(old_names, Feature())))
    names = list(map(Plan.of(options).renamed, old_names))
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise SchemaError(
            f"rename gives two columns the name {twice[0]!r}; rename or leave out one"
        )
    features = Schema({new: stored[old] for old, new in zip(old_names, names) if old in stored})
    fields = {field.name: field for field in (*_parquet_fields(stored), *sidecar.schema)}
    schema = pa.schema(fields[old].with_name(new) for old, new in zip(old_names, names))
    count = 0

    def batches() -> Generator[pa.RecordBatch, None, None]:
        first = 0
        for batch in filter(len, record_batches(view)):
            for name, column in zip(sidecar.column_names, sidecar.slice(first, len(batch)).columns):
                batch = batch.append_column(name, column.combine_chunks())
            yield batch.select(old_names).rename_columns(names)
            first += len(batch)

    def counted() -> Iterator[pa.RecordBatch]:
        nonlocal count
        written = 0
        for batch in batches():
            yield batch
            progress.advance(len(batch), len(batch), sink.tell() - written)
            count, written = count + len(batch), sink.tell()
        progress.close()

    with contextlib.ExitStack() as stack:
        if options.shuffle:  # through a copy, since seeking to each record is slow in most files
            copy = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='tfrio-'))}/a.tfrecord"
            given: Any = {"seed": options.seed, "workers": workers, "progress": options.progress}
            write(dataset, copy, shuffle=True, sidecar=None if sidecar.columns else [], **given)
            dataset = read(copy, columns=list(stored), workers=workers)
            sidecar = sidecar_of(dataset, options)
        view = view_of(dataset)
        progress = Progress(options.progress, "Writing", view.count() if view.is_counted else None)
        stack.callback(progress.close)
        sink: Any = stack.enter_context(published(target, replace, options.fsync))
        if kind == "parquet":
            _write_parquet(schema, counted(), sink, compression, options.compression_level)
        else:
            binary, out = _not_text(schema, batches()), sink
            if compression == "gzip":
                threads = stack.enter_context(Threads(workers))
                out = Deflater(sink.write, "gzip", options.compression_level, threads)
            write_lines(out.write, names, counted(), kind, binary, exact, workers)
            if out is not sink:
                out.finish()
    files = [target.url] if isinstance(target, Location) else []
    return WriteResult(files, count, sink.tell(), features)


def _leaves(array: pa.Array) -> pa.Array:
    while pa.types.is_nested(array.type):
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.flatten()
    return array


def _not_text(schema: pa.Schema, batches: Generator[pa.RecordBatch, None, None]) -> list[str]:
    """List the bytes columns that are not all UTF-8, since a column is written in one way."""
    open_names = [f.name for f in schema if _leaves(pa.nulls(0, f.type)).type == pa.binary()]
    binary = []
    with contextlib.closing(batches):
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


def _parquet_fields(features: Schema) -> Iterator[pa.Field]:
    # Many Arrow releases cannot read back a fixed-size list that is null or has no items.
    for field, feature in zip(arrow_schema(features), features.values()):
        is_odd = feature.nullable or 0 in (feature.shape or ())
        yield field.with_type(_open_lists(field.type)) if is_odd else field


def _write_parquet(
    schema: pa.Schema, batches: Iterator[pa.RecordBatch], sink: UploadFile, codec: str, level: int
) -> None:
    import pyarrow.parquet as pq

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
