"""Write data to files, or encode it in memory."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from tfrio._core import spans
from tfrio._core.buffers import Buffers
from tfrio.codec.encode import Framed
from tfrio.columns import from_python
from tfrio.columns.tables import is_in_memory
from tfrio.storage.stores.paths import is_open_file
from tfrio.system import is_instance
from tfrio.writing.destination import OutputPath
from tfrio.writing.encoding import contract
from tfrio.writing.encoding.encode_plan import ColumnType, EncodePlan
from tfrio.writing.inference.names import check_names
from tfrio.writing.inference.rounding import RoundingCheck
from tfrio.writing.inference.types import Inference
from tfrio.writing.job import Job, pull
from tfrio.writing.options import RecordOptions, WriteOptions, parse_options
from tfrio.writing.pipeline import Pipeline
from tfrio.writing.plan import Plan
from tfrio.writing.result import WriteResult
from tfrio.writing.sinks.base import Sink
from tfrio.writing.sources.inputs import source_for, with_own_splits

if TYPE_CHECKING:
    import pyarrow as pa

_FEW_ROWS = 256


def is_dask(data: object) -> bool:
    """Return whether this is a Dask DataFrame, or a mapping that holds Dask arrays."""
    if isinstance(data, dict):
        return any(is_instance(column, "dask.array", "Array") for column in data.values())
    return is_instance(data, "dask.dataframe", "DataFrame")


def write(data: Any, path: OutputPath, **options: Unpack[WriteOptions]) -> WriteResult:
    """Write columns, a table or a stream of records as `tf.train.Example` records.

    Nothing appears under a final name unless the whole call succeeds. Records keep their order,
    and the bytes do not depend on the number of workers.

    Args:
        data: A mapping of columns, whose first axis is the record. Or a table: pandas, polars,
            Arrow, Dask, a structured array, or anything with `__arrow_c_stream__`. Or a `Dataset`
            or `Loader`, which brings its schema, and a dataset its sidecars. Or any other iterable
            of mappings (a record each), bytes (a serialized record each), tables and `Batch`es.
        path: A path, an fsspec URL or an open binary file. It may hold `{shard}`, `{shard1}`
            (which counts from 1), `{num_shards}` and `{split}`.
        transform: Maps column names to vocabularies, Keras layers, paths of saved ones, functions
            of a column, or lists of those; or one function of a whole batch. It must keep the rows.
        rename: Maps old names to new ones, after the transform. Sidecars keep the old names.
        columns: The features to keep, by their new names.
        schema: Features, dtypes or encodings for some or all of those features.
        strict: Make `schema` a contract: the records have exactly its features, types and shapes,
            and a null only where a feature has a default or is nullable.
        compression: "infer" from the name (the default), None, "gzip" or "zlib".
        compression_level: 0 to 9. Levels 1 to 3 are many times faster; the default is 2.
        shards: Cut an input of known length into this many contiguous ranges.
        max_shard_bytes: Instead, end a shard before it passes this size, before compression.
        max_shard_records: Or after this many records.
        shuffle: Write the records in a uniformly random order, however many they are. With
            `shards`, the shuffled records are cut, and the input's length need not be known.
        seed: Fixes that order, and the generator of a transform that takes `rng`.
        split: A `Split`, or a dict of fractions.
        partition_by: Features whose values name Hive folders, as in `date=2026-01-02/`. They stay
            in the records too.
        sidecar: Columns for a Parquet file beside each shard, instead of in the records.
        sidecar_name: That file's path from the shard's folder, with the fields of `path`. By
            default it is `sidecar/<the shard's stem>.parquet`.
        tfds: A dataset's name. It adds the metadata that `tfds.builder_from_directory` needs.
        mode: If the output exists: "error" (the default), "overwrite", "resume" or "append".
        append_id: Names an append. A repeat adds nothing, and must have the same records.
        workers: By default, the cores that this process may use.
        fsync: Make the output survive a power cut. By default, only if it replaces or adds to data.
        manifest: Keep the schema and counts in `_tfrio/`. On by default.
        storage_options: For fsspec.
        retry_for: The seconds for which a request that fails with a temporary error is repeated.
        progress: By default, a bar is shown at a terminal and in a notebook.
    """
    checked = with_own_splits(data, path, parse_options(options))
    if is_dask(data):
        from tfrio.writing.distributed.dask import write_dask

        return write_dask(data, path, checked)
    if is_open_file(path, "write"):
        checked = dataclasses.replace(checked, manifest=False)
    if not is_in_memory(data):
        from tfrio.writing.sources.inheriting import prepare_datasets

        data, checked = prepare_datasets(data, path, checked, options)
    return Job(path, checked, source_for(data, checked)).run()


def encode(data: object, **options: Unpack[RecordOptions]) -> pa.LargeBinaryArray:
    """Return the records that `write` would write, as a `pyarrow.LargeBinaryArray`.

    It takes the same data, and the options `transform`, `rename`, `columns`, `schema`, `strict`
    and `workers`.
    """
    import pyarrow as pa

    try:
        framed = _encode_few(data, options)
    except (*from_python.COLLECTION_ERRORS, AttributeError):  # the full path says what is wrong
        framed = None
    pieces = [framed] if framed else _encode_all(data, options)  # which the spans point into
    payloads = [piece.payloads() for piece in pieces] or [np.zeros(0, spans.SPAN)]
    values, offsets = spans.join(payloads[0] if len(payloads) == 1 else np.concatenate(payloads))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers, 0)


def _encode_few(data: object, options: RecordOptions) -> Framed | None:
    """Encode a few rows whose columns are all direct, which need no pipeline. Else return None."""
    if not options.keys() <= {"schema", "strict"}:
        return None
    if type(data) is list and len(data) == 1 and _is_all_numpy(record := data[0]):
        data = {name: value[None] for name, value in record.items()}  # which needs no collecting
    if type(data) is list and 0 < (rows := len(data)) <= _FEW_ROWS:
        collector = from_python.new_collector()
        for record in data:
            collector.add_record(record)
        columns: dict[str, Any] = from_python.take_parts(collector)
    elif type(data) is dict and len(lengths := set(map(_length, data.values()))) == 1:
        rows, columns = lengths.pop(), data.copy()
        if not 0 < rows <= _FEW_ROWS:
            return None
        for name, column in data.items():
            if type(column) is list:
                columns[name] = from_python.values_parts(name, column).get(name)
    else:
        return None
    buffers = Buffers(list(columns), rows, list(columns.values()))
    schema = options.get("schema")
    stated = None if schema is None else tuple(schema.items())
    found = _cached_plan(tuple(columns), tuple(buffers.types), stated, options.get("strict"))
    if found is None:
        return None
    framed, rounding = found.encoder.encode(buffers, {}, rows)
    check = RoundingCheck(found.others_plan)
    check.add(rounding)
    check.check()
    return framed


def _is_all_numpy(record: object) -> bool:
    return type(record) is dict and all(
        (type(value) is np.ndarray or isinstance(value, np.generic))
        and value.dtype.kind in "biuf"
        and value.size
        for value in record.values()
    )


def _length(column: object) -> int:
    return len(column) if type(column) is np.ndarray or type(column) is list else 0


@functools.lru_cache(64)
def _cached_plan(
    names: tuple[str, ...], types: tuple[ColumnType, ...], schema: Any, strict: object
) -> EncodePlan | None:
    """Compile a plan for `_encode_few`, or return None if inference has anything to check."""
    plan = Plan.of(parse_options({"schema": dict(schema or ()), "strict": strict}))
    compiled = EncodePlan(plan, {}, list(names), list(types), [])
    has_default = any(feature.default is not None for feature in plan.schema.values())
    return None if compiled.others or compiled.others_plan.schema or has_default else compiled


def _encode_all(data: object, options: RecordOptions) -> list[Framed]:
    if is_dask(data):
        raise TypeError("encode works in memory; call it on each partition, with map_partitions")
    checked = dataclasses.replace(parse_options(options, RecordOptions), manifest=False)
    plan, source = Plan.of(checked), source_for(data, checked)
    if plan.strict:
        contract.check_plan(plan)
    sink = Sink()

    def new_pass(seeds: dict[str, str]) -> Pipeline:
        sink.abort()
        return Pipeline(
            plan,
            Inference(plan, seeds),
            [sink],
            may_start_over=source.replayable,
            fixed_columns=source.fixed_columns,
        )

    try:
        pipeline = pull(source, new_pass, checked.workers)
        pipeline.flush()
        check_names(plan, pipeline.inference)
        pipeline.inference.schema()
        return [rows.framed for rows in sink.rows]
    finally:
        sink.abort()  # the rows refer to the pipeline, and that cycle would keep their buffers
