"""Turn the Arrow batches of a Spark task into tables to write, with ML vectors as lists."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql.types import ArrayType, DataType, StructType

from tfrio.columns.tables import spark_arrow_schema, stream_tables
from tfrio.schema.ragged import Array, splits_from

# The most values of vectors that are made at once. A sparse one may be very long.
VECTOR_VALUES = 1 << 21


def is_vector(kind: DataType) -> bool:
    """Return whether this is the vector type of `pyspark.ml` or `pyspark.mllib`."""
    return type(kind).__name__ == "VectorUDT"


def holds_vectors(kind: DataType) -> bool:
    """Return whether this is a vector, or structs and lists with one inside."""
    if isinstance(kind, StructType):
        return any(holds_vectors(field.dataType) for field in kind)
    return holds_vectors(kind.elementType) if isinstance(kind, ArrayType) else is_vector(kind)


def tables(
    batches: Iterator[pa.RecordBatch], schema: StructType, dense: bool
) -> Iterator[pa.Table]:
    """Yield at least one table, so that a partition with no rows shows its types too."""
    declared = spark_arrow_schema(schema)
    first = next(batches, None)
    stream = pa.RecordBatchReader.from_batches(
        declared if first is None else first.schema,
        itertools.chain(() if first is None else [first], batches),
    )
    vectors = {n: f.dataType for n, f in enumerate(schema) if holds_vectors(f.dataType)}
    unpack = _dense if dense else _sparse
    for joined in stream_tables(stream):
        table = _in_utc(joined.frame, declared)
        for rows in _small_slices(table, vectors) if dense and vectors else [table]:
            for index, kind in vectors.items():
                column = _map_vectors(rows[index].combine_chunks(), kind, unpack)
                rows = rows.set_column(index, rows.column_names[index], column)
            yield rows


def _in_utc(table: pa.Table, declared: pa.Schema) -> pa.Table:
    """Cast timestamps to UTC. They are instants: the session's zone only shows them."""
    for index, field in enumerate(declared):
        if "tz=UTC" in str(field.type) and table.schema[index].type != field.type:
            table = table.set_column(index, field, table[index].cast(field.type))
    return table


def _small_slices(table: pa.Table, vectors: dict[int, DataType]) -> Iterator[pa.Table]:
    total = 0

    def count(array: pa.Array) -> pa.Array:
        nonlocal total
        total += int(_Vectors(array).sizes.sum())
        return array

    for index, kind in vectors.items():
        _map_vectors(table[index].combine_chunks(), kind, count)
    step = max(1, len(table) * VECTOR_VALUES // max(total, VECTOR_VALUES))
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
        self.is_sparse = (_numbers(kinds) == 0) & array.is_valid().to_numpy(zero_copy_only=False)
        self.sizes = np.where(self.is_sparse, _numbers(sizes), self.counts)

    def positions(self) -> Array:
        """Return the index of each value in its vector."""
        places = np.arange(len(self.values)) - splits_from(self.counts)[:-1].repeat(self.counts)
        places[self.is_sparse.repeat(self.counts)] = _numbers(
            self._indices.filter(self.is_sparse).flatten()
        )
        return places


def _dense(array: pa.Array) -> pa.Array:
    """Convert vectors to lists of floats, of a fixed length if they have one size."""
    vectors = _Vectors(array)
    values, starts = vectors.values, splits_from(vectors.sizes)
    if vectors.is_sparse.any():
        values = np.zeros(starts[-1])
        values[starts[:-1].repeat(vectors.counts) + vectors.positions()] = vectors.values
    lists = _lists(vectors.sizes, values, array)
    sizes = np.unique(vectors.sizes[array.is_valid().to_numpy(zero_copy_only=False)])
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
