"""Write data to files."""

from __future__ import annotations

import dataclasses
from typing import Any, Unpack

from tfrio.columns.tables import is_in_memory
from tfrio.storage.stores.paths import is_open_file
from tfrio.system import is_instance
from tfrio.writing.destination import OutputPath, with_stored_layout
from tfrio.writing.job import Job
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import WriteResult
from tfrio.writing.sources.inputs import source_for, with_own_splits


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
        mode: If the output exists: "error" (the default), "overwrite", "resume", "append", or
            "replace", which by default replaces the partitions that `data` has rows for.
        append_id: Names an append. A repeat adds nothing, and must have the same records. With
            "replace", the records of that append are replaced.
        where: With "replace", the records to replace: a pyarrow expression, or text such as
            "day == 3". Every new row must match it.
        workers: By default, the cores that this process may use.
        fsync: Make the output survive a power cut. By default, only if it replaces or adds to data.
        manifest: Keep the schema and counts in `_tfrio/`. On by default.
        storage_options: For fsspec.
        retry_for: The seconds for which a request that fails with a temporary error is repeated.
        progress: By default, a bar is shown at a terminal and in a notebook.
    """
    checked = with_own_splits(data, path, parse_options(options))
    checked = with_stored_layout(path, checked)
    if is_dask(data):
        from tfrio.writing.distributed.dask import write_dask

        return write_dask(data, path, checked)
    if is_open_file(path, "write"):
        checked = dataclasses.replace(checked, manifest=False)
    if not is_in_memory(data):
        from tfrio.writing.sources.inheriting import prepare_datasets

        data, checked = prepare_datasets(data, path, checked, options)
    return Job(path, checked, source_for(data, checked)).run()
