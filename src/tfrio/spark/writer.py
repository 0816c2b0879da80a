"""Run the three steps of `writing.distributed.steps` on Spark.

Spark prepares in one process on the driver, and commits in another. Only this object's pickle
passes between them, so the coordinator lets go of the output and then takes it again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, WriterCommitMessage
from pyspark.sql.types import ArrayType, DataType, StructType

from tfrio.columns.tables import spark_arrow_schema, stream_tables
from tfrio.errors import TfrioError, one_of
from tfrio.schema.ragged import Array, splits_from
from tfrio.spark import options
from tfrio.storage.sets import naming
from tfrio.storage.sets.find.search import discover
from tfrio.storage.stores.paths import Locator, redacted
from tfrio.transforms.split import Split
from tfrio.writing.destination import stored_manifests
from tfrio.writing.distributed import steps
from tfrio.writing.options import Options, parse_options

SET_IN_FOLDER = "part.tfrecord"
VECTOR_VALUES = 1 << 21  # the most that are made at once, since a sparse vector may be very long
_MODES = {"errorifexists": "error", "default": "error", "ignore": "error"}


@dataclasses.dataclass
class _Written(WriterCommitMessage):  # type: ignore[misc]
    partition: int
    staged: steps.Staged | None


class Writer(DataSourceArrowWriter):  # type: ignore[misc]
    """Run one write. `__init__` takes the output, and only `write` runs on executors."""

    def __init__(self, schema: StructType, given: Mapping[str, str], overwrite: bool) -> None:
        parsed = options.parse(given, options.WRITING)
        path, self._vectors = parsed.pop("path"), parsed.pop("vectors", "dense")
        one_of("vectors", self._vectors, "dense", "sparse")
        save_mode = parsed.pop("save_mode", "overwrite" if overwrite else "append")
        in_session = parsed.pop("save_overwrite_mode", "static")
        overwrite_mode = parsed.pop("partitionoverwritemode", in_session)
        one_of("partitionOverwriteMode", overwrite_mode, "static", "dynamic")
        if save_mode == "overwrite" and ("where" in parsed or "append_id" in parsed):
            save_mode = "replace"
        self._schema, self._options = schema, _write_options(parsed, save_mode)
        self._setup: steps.Setup | None = None  # stays None if there is nothing to write
        try:
            self._path = _set_name(path, self._options)
            if overwrite_mode == "dynamic" and self._options.mode == "overwrite":
                self._options = _dynamic(self._path, self._options)
            with self._coordinator() as coordinator:
                # Spark's columns have types, so every partition finds the same ones by itself.
                setup = coordinator.prepare()
                if coordinator.result is None:
                    coordinator.detach(setup)
                    self._setup = setup
        except FileExistsError:
            if save_mode != "ignore":
                raise

    def _coordinator(self) -> steps.Coordinator:
        return steps.Coordinator(self._path, self._options, None, {}, empty_shards=False)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _Written:
        """Stage one partition. If it runs twice, Spark passes on only one of the two results."""
        index = TaskContext.get().partitionId()
        if self._setup is None:
            return _Written(index, None)
        tables = tables_of(iterator, self._schema, self._vectors == "dense")
        return _Written(index, steps.write_partition(self._setup, index, tables))

    def commit(self, messages: Sequence[_Written]) -> None:
        """Publish every partition."""
        if self._setup is not None:
            with self._coordinator() as coordinator:
                coordinator.attach(self._setup)
                for message in messages:
                    assert message.staged is not None
                    coordinator.add(message.partition, message.staged)
                coordinator.commit(self._setup)

    def abort(self, messages: Sequence[_Written | None]) -> None:
        """Remove what was staged, unless a commit that failed, or a later write, has done so."""
        if self._setup is not None:
            with contextlib.suppress(TfrioError), self._coordinator() as coordinator:
                coordinator.attach(self._setup)


def _write_options(parsed: dict[str, Any], save_mode: str) -> Options:
    columns = parsed.pop("save_partition_by", None)
    if columns and parsed.setdefault("partition_by", columns) != columns:
        raise ValueError("partitionBy and the option partition_by differ; give only one")
    by, seed = parsed.pop("split_by", None), parsed.pop("split_seed", None)
    if "split" in parsed:
        parsed["split"] = Split(parsed["split"], by=by, seed=seed or 0)
    elif by is not None or seed is not None:
        raise ValueError("split_by and split_seed need the option split")
    return parse_options(parsed | {"mode": _MODES.get(save_mode, save_mode), "progress": False})


def _dynamic(path: str, checked: Options) -> Options:
    """Replace only the partitions that have rows. A set with none is overwritten, as in Spark."""
    replacing = dataclasses.replace(checked, mode="replace")
    stored = stored_manifests(path, replacing)
    is_partitioned = checked.partition_by or any(old.partition_by for old in stored)
    return replacing if is_partitioned else checked


def _set_name(path: str, checked: Options) -> str:
    """Return the set's name. Spark's users name a folder, but a set's own name works too."""
    last = path.replace("\\", "/").rpartition("/")[2]
    looks_like_set = ".tfrec" in last.lower() or naming.PLACEHOLDER.search(last)
    stats = (Locator(checked.storage_options)(each).stat() for each in _each_split(path, checked))
    is_name = last and not any(stat and stat.is_folder for stat in stats)
    if is_name and (looks_like_set or _files(path, checked)):
        return path
    name = f"{path.rstrip('/')}/{SET_IN_FOLDER}"
    found = set() if checked.joins_set else _files(path, checked)
    # They would be read together with the new records, and are not ours to remove.
    if others := found and sorted(found - _files(name, checked)):
        raise FileExistsError(
            f"{redacted(path)} already holds records that this format did not write there, "
            f"such as {redacted(others[0])}; remove them, or save to that set's own name"
        )
    return name


def _each_split(path: str, checked: Options) -> list[str]:
    names = checked.split.fractions if checked.split else ()
    return [naming.fill_path(path, name) for name in names or [""]]


def _files(path: str, checked: Options) -> set[str]:
    """List the files that `read` would find. The write itself judges any that it cannot read."""
    names: set[str] = set()
    for each in _each_split(path, checked):
        with contextlib.suppress(FileNotFoundError, TfrioError):
            found = discover(each, True, checked.storage_options, as_one=False)
            names.update(str(file.location) for file in found.files)
    return names


def is_vector(kind: DataType) -> bool:
    """Return whether this is the vector type of `pyspark.ml` or `pyspark.mllib`."""
    return type(kind).__name__ == "VectorUDT"


def holds_vectors(kind: DataType) -> bool:
    """Return whether this is a vector, or structs and lists with one inside."""
    if isinstance(kind, StructType):
        return any(holds_vectors(field.dataType) for field in kind)
    return holds_vectors(kind.elementType) if isinstance(kind, ArrayType) else is_vector(kind)


def tables_of(
    batches: Iterator[pa.RecordBatch], schema: StructType, dense: bool
) -> Iterator[pa.Table]:
    """Yield a task's rows, with ML vectors as lists. No rows give one table, to show the types."""
    declared = spark_arrow_schema(schema)
    head = list(itertools.islice(batches, 1))
    layout = head[0].schema if head else declared
    stream = pa.RecordBatchReader.from_batches(layout, itertools.chain(head, batches))
    vectors = {n: f.dataType for n, f in enumerate(schema) if holds_vectors(f.dataType)}
    unpack = _dense if dense else _sparse
    for joined in stream_tables(stream):
        table = joined.frame
        for index, field in enumerate(declared):  # the session's zone only shows the instants
            if "tz=UTC" in str(field.type) and layout[index].type != field.type:
                table = table.set_column(index, field, table[index].cast(field.type))
        for rows in _small_slices(table, vectors) if dense and vectors else [table]:
            for index, kind in vectors.items():
                column = _map_vectors(rows[index].combine_chunks(), kind, unpack)
                rows = rows.set_column(index, rows.column_names[index], column)
            yield rows


def _small_slices(table: pa.Table, vectors: dict[int, DataType]) -> Iterator[pa.Table]:
    sizes = []

    def count(array: pa.Array) -> pa.Array:
        sizes.append(int(_Vectors(array).sizes.sum()))
        return array

    for index, kind in vectors.items():
        _map_vectors(table[index].combine_chunks(), kind, count)
    step = max(1, len(table) * VECTOR_VALUES // max(sum(sizes), VECTOR_VALUES))
    return (table.slice(start, step) for start in range(0, max(len(table), 1), step))


def _map_vectors(
    array: pa.Array, kind: DataType, function: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Apply a function to each array of vectors inside these structs and lists."""
    if is_vector(kind):
        return function(array)
    if not holds_vectors(kind):
        return array
    if isinstance(kind, ArrayType):
        items = _map_vectors(array.flatten(), kind.elementType, function)
        return _lists(_lengths(array), items, array)
    fields = [_map_vectors(a, f.dataType, function) for a, f in zip(array.flatten(), kind)]
    return pa.StructArray.from_arrays(fields, kind.names, mask=array.is_null())


def _numbers(array: pa.Array) -> Array:
    return np.asarray(array.fill_null(0).to_numpy())


def _lengths(lists: pa.Array) -> Array:
    return _numbers(lists.value_lengths()).astype(np.int64)


def _lists(lengths: Array, items: Array | pa.Array, nulls_of: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(splits_from(lengths), items, mask=nulls_of.is_null())


class _Vectors:
    """Unpack vectors: a sparse one has type 0, a size and indices; a dense one only values."""

    def __init__(self, array: pa.Array) -> None:
        kinds, sizes, self._indices, values = array.flatten()
        self.values, self.counts = _numbers(values.flatten()), _lengths(values)
        self.is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        self.is_sparse = (_numbers(kinds) == 0) & self.is_valid
        self.sizes = np.where(self.is_sparse, _numbers(sizes), self.counts)

    def positions(self) -> Array:
        """Return the index of each value in its vector."""
        places = np.arange(len(self.values)) - splits_from(self.counts)[:-1].repeat(self.counts)
        indices = _numbers(self._indices.filter(self.is_sparse).flatten())
        places[self.is_sparse.repeat(self.counts)] = indices
        return places


def _dense(array: pa.Array) -> pa.Array:
    """Convert vectors to lists of floats, of a fixed length if they have one size."""
    vectors = _Vectors(array)
    values, starts = vectors.values, splits_from(vectors.sizes)
    if vectors.is_sparse.any():
        values = np.zeros(starts[-1])
        values[starts[:-1].repeat(vectors.counts) + vectors.positions()] = vectors.values
    lists = _lists(vectors.sizes, values, array)
    sizes = np.unique(vectors.sizes[vectors.is_valid])
    if len(sizes) != 1 or not sizes[0]:
        return lists
    return lists.cast(pa.list_(pa.float64(), int(sizes[0])))


def _sparse(array: pa.Array) -> pa.Array:
    vectors = _Vectors(array)
    fields = {
        "size": pa.array(vectors.sizes),
        "indices": _lists(vectors.counts, vectors.positions(), array),
        "values": _lists(vectors.counts, vectors.values, array),
    }
    return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=array.is_null())
