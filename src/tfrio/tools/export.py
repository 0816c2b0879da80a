"""Write a dataset as one Parquet, JSON Lines or CSV file, which appears whole or not at all."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tfrio.columns.column import gathered
from tfrio.columns.to_arrow import arrow_schema
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.read import read
from tfrio.errors import SchemaError, warn
from tfrio.parallel import Threads, thread_map
from tfrio.progress import Progress
from tfrio.reading.exports.dataframes import record_batches
from tfrio.reading.filters import known_names
from tfrio.schema.feature import Feature, Schema, covers
from tfrio.storage.stores.base import Location, UploadFile
from tfrio.storage.tfrecord.deflate import Deflater
from tfrio.tools.choice import Choice
from tfrio.tools.outputs import files_of, published, single_target
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.inheriting import read_sidecars
from tfrio.writing.write import write

_ROW_GROUP_BYTES = 32 << 20
_TEXT = pa.large_string()
_UNQUOTED = (types.is_integer, types.is_floating, types.is_boolean, types.is_duration)
_BARE = re.compile(r"[\w/]+")  # a name that needs no quotes
# What a spreadsheet takes for a formula. East Asian versions take the wide forms too.
_FORMULA = "^(?:[\t\r\n]|[ \t\r\n]*[-=+@\uff0d\uff1d\uff0b\uff20])"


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
            _write_lines(out.write, names, counted(), kind, binary, exact, workers)
            if out is not sink:
                out.finish()
    files = [target.url] if isinstance(target, Location) else []
    return WriteResult(files, count, sink.tell(), features)


def _leaves(array: pa.Array) -> pa.Array:
    while types.is_nested(array.type):
        array = array.flatten()[0] if types.is_struct(array.type) else array.flatten()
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
    is_list = types.is_list(kind) or types.is_fixed_size_list(kind)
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
        for group in gathered(batches, lambda batch: batch.nbytes, _ROW_GROUP_BYTES):
            table = pa.Table.from_batches(group)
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


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, _TEXT)


def _joined(*pieces: pa.Array | str) -> pa.Array:
    """Concatenate text row by row. The result is null where any piece is."""
    arguments = [_text(piece) if isinstance(piece, str) else piece for piece in pieces]
    return pc.binary_join_element_wise(*arguments, _text(""))


def _plain(array: pa.Array, as_base64: bool) -> pa.Array:
    """Format single values as text, with no quotes."""
    kind = array.type
    if types.is_binary(kind) and as_base64:
        values = array.to_pylist()
        return pa.array([v if v is None else base64.b64encode(v).decode() for v in values], _TEXT)
    if types.is_floating(kind):
        text = (array.cast(pa.float32()) if types.is_float16(kind) else array).cast(_TEXT)
        # A whole float keeps its point, so that it is read back as a float.
        text = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), _joined(text, ".0"), text)
        if pc.all(pc.is_finite(array.cast(pa.float64()))).as_py():
            return text
        text = pc.replace_substring_regex(text, "^-?nan$", "NaN")
        return pc.replace_substring(text, "inf", "Infinity")
    if types.is_duration(kind):
        array = array.cast(pa.int64())
    elif types.is_timestamp(kind):
        text = array.cast(pa.timestamp(kind.unit)).cast(_TEXT)
        return _joined(pc.replace_substring(text, " ", "T"), "Z" if kind.tz else "")
    return array.cast(_TEXT)


def _json(array: pa.Array, as_base64: bool) -> pa.Array:
    """Format each value as JSON. Nulls stay nulls."""
    kind = array.type
    if types.is_struct(kind):
        members = [_json(member, as_base64) for member in array.flatten()]
        text = _objects([field.name for field in kind], members)
        return pc.if_else(array.is_valid(), text, pa.scalar(None, _TEXT))
    if types.is_nested(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
        lists = pa.LargeListArray.from_arrays(offsets, _json(array.flatten(), as_base64))
        text = _joined("[", pc.binary_join(lists, _text(",")), "]")
        return pc.if_else(array.is_valid(), text, pa.scalar(None, _TEXT))
    text = _plain(array, as_base64)
    if any(is_bare(kind) for is_bare in _UNQUOTED):
        return text
    text = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
    if pc.any(pc.match_substring_regex(text, r"[\x00-\x1f]")).as_py():
        for control in map(chr, range(32)):
            text = pc.replace_substring(text, control, json.dumps(control)[1:-1])
    return _joined('"', text, '"')


def _objects(names: Sequence[str], members: Sequence[pa.Array]) -> pa.Array:
    pieces: list[pa.Array | str] = []
    for name, member in zip(names, members):
        key = json.dumps(name, ensure_ascii=False)
        pieces += [f"{',' if pieces else '{'}{key}:", member.fill_null(_text("null"))]
    return _joined(*pieces, "}")


def _csv_lines(
    batch: pa.RecordBatch, binary: Container[str], delimiter: str, exact: bool
) -> tuple[pa.Array, int]:
    """Return a line for each row, and how many cells were guarded against formulas.

    Text is always quoted, which tells an empty string from a null. Lists are JSON.
    """
    pieces: list[pa.Array | str] = []
    guarded = 0
    for name, column in zip(batch.schema.names, batch.columns):
        is_nested = types.is_nested(column.type)
        is_text = types.is_string(column.type) or types.is_binary(column.type)
        text = (_json if is_nested else _plain)(column, name in binary)
        if is_text and not exact:
            risky = pc.match_substring_regex(text, _FORMULA)
            if count := pc.sum(risky).as_py():
                text, guarded = pc.if_else(risky, _joined("'", text), text), guarded + count
        if is_text or is_nested:
            text = _joined('"', pc.replace_substring(text, '"', '""'), '"')
        # Readers pass over blank lines, so the null of a lone column has to be spelled.
        null = "" if batch.num_columns > 1 else "NULL" if is_text else '""'
        pieces += [text.fill_null(_text(null)), delimiter]
    return _joined(*pieces[:-1], "\n"), guarded


def _write_lines(
    write: Callable[[Any], object],
    names: Sequence[str],
    batches: Iterator[pa.RecordBatch],
    kind: str,
    binary: Sequence[str],
    exact: bool,
    workers: int,
) -> None:
    """Write "jsonl", "csv" or "tsv". The columns in `binary` are written in base64."""
    delimiter, guarded = "\t" if kind == "tsv" else ",", 0
    if kind != "jsonl":
        heads = [name if exact or not re.match(_FORMULA, name) else "'" + name for name in names]
        cells = (n if _BARE.fullmatch(n) else '"' + n.replace('"', '""') + '"' for n in heads)
        write(f"{delimiter.join(cells)}\n".encode())
        guarded = sum(a != b for a, b in zip(names, heads))

    def render(batch: pa.RecordBatch) -> tuple[pa.Array, int]:
        if kind != "jsonl":
            return _csv_lines(batch, binary, delimiter, exact)
        members = [_json(column, name in binary) for name, column in zip(names, batch.columns)]
        return _joined(_objects(names, members), "\n"), 0

    with contextlib.closing(thread_map(render, batches, workers)) as rendered:
        for lines, count in rendered:
            offsets = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1, 8 * lines.offset)
            write(memoryview(lines.buffers()[2])[offsets[0] : offsets[-1]].cast("B"))
            guarded += count
    if binary:
        warn(f"{', '.join(map(repr, binary))} is not text, and is written in base64")
    if guarded:
        warn(
            f"guarded {guarded:,} cell{'s' * (guarded > 1)} with a leading ', since a spreadsheet "
            "would run such text as a formula; pass exact=True to write it unchanged"
        )
