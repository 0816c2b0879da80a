"""Columns as Arrow, pandas and Dask tables."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfrio.columns.column import Column, concat
from tfrio.columns.to_arrow import arrow_type, to_arrow
from tfrio.columns.to_numpy import object_array, to_rows
from tfrio.reading.decoder import Fields
from tfrio.reading.files import DataFile, prepare_ranges
from tfrio.reading.loader import shuffle
from tfrio.reading.loader.runs import Records
from tfrio.reading.loader.segments import SMALLEST_CUT, Strand
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema
from tfrio.system import require

PARTITION_BYTES = 64 << 20


def arrow_schema(schema: Schema) -> Any:
    """The schema of the record batches."""
    return pa.schema([(name, arrow_type(feature)) for name, feature in schema.items()])


def record_batch(columns: Mapping[str, Column], schema: Schema, rows: int) -> Any:
    """Some rows."""
    if not columns:
        return pa.RecordBatch.from_arrays([pa.nulls(rows)], ["rows"]).select([])
    arrays = [to_arrow(column, schema[name]) for name, column in columns.items()]
    return pa.RecordBatch.from_arrays(arrays, list(columns))


def _polars_type(kind: Any) -> Any:
    """An Arrow type with UTC for each fixed offset that polars has no name for."""
    if pa.types.is_timestamp(kind):
        return pa.timestamp(kind.unit, "UTC") if _is_odd_offset(kind.tz or "") else kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_polars_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_polars_type(kind.value_type), getattr(kind, "list_size", -1))
    return kind


def _is_odd_offset(zone: str) -> bool:
    """Whether this is an offset other than the whole hours from -12 to +14, which have names."""
    match = re.fullmatch(r"([+-]\d\d):?(\d\d)?", zone)
    return match is not None and (match[2] != "00" or not -12 <= int(match[1]) <= 14)


def polars_frame(table: Any) -> Any:
    """An Arrow table as a polars DataFrame, with the same instants."""
    schema = pa.schema([field.with_type(_polars_type(field.type)) for field in table.schema])
    return require("polars", "polars").from_arrow(
        table if schema == table.schema else table.cast(schema)
    )


def _series(pd: Any, columns: Sequence[Column], feature: Feature) -> Any:
    if feature.sequence or feature.shape != ():
        return pd.Series(object_array([row for c in columns for row in to_rows(c)]), dtype=object)
    if feature.dtype in dtypes.TEXT or dtypes.is_time(str(feature.dtype)):
        chunks = pa.chunked_array([to_arrow(column) for column in columns])
        return chunks.to_pandas()
    column = concat(columns)
    values = column.values.astype(np.float32) if feature.dtype == "bfloat16" else column.values
    if (column.valid is None or column.valid.all()) and not (
        feature.nullable and feature.default is None
    ):
        return values
    if values.dtype.kind == "c":
        return object_array(to_rows(column))
    # Masked arrays, so that integers stay integers, and a null is not a NaN.
    nulls = np.zeros(len(values), bool) if column.valid is None else ~column.valid
    if values.dtype.kind == "f":
        wide = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        return pd.arrays.FloatingArray(wide, nulls)
    kind = pd.arrays.BooleanArray if values.dtype.kind == "b" else pd.arrays.IntegerArray
    return kind(values, nulls)


def data_frame(parts: Sequence[tuple[Mapping[str, Column], int]], schema: Schema) -> Any:
    """Columns and their numbers of rows, as one pandas DataFrame."""
    pd = require("pandas", "pandas")
    series = {name: _series(pd, [part[name] for part, _ in parts], f) for name, f in schema.items()}
    return pd.DataFrame(series, pd.RangeIndex(sum(rows for _, rows in parts)), copy=False)


class _Partition:
    """A file or a range of one. A plain class, so that Dask does not look inside."""

    def __init__(self, file: DataFile, low: int, high: int, fields: Fields) -> None:
        self.file, self.strand, self.fields = file, Strand(0, low, high), fields
        self._token = (file.file.name, tuple(file.file.stat), low, file.skip_damage)

    def __dask_tokenize__(self) -> Any:
        return (*self._token, repr(self.fields.schema))


def _read_partition(partition: _Partition, columns: Any = None) -> Any:
    kind, fields = Records([partition.file]), partition.fields
    loads = shuffle.in_order(kind, len(fields.fields), [partition.strand])
    parts = [(kind.columns(load.runs, fields), load.length) for load in loads]
    names = fields.schema if columns is None else [columns] if isinstance(columns, str) else columns
    frame = data_frame(
        parts or [(fields.no_rows(), 0)], Schema({n: fields.schema[n] for n in names})
    )
    return frame[columns] if isinstance(columns, str) else frame


def dask_frame(files: Sequence[DataFile], fields: Fields) -> Any:
    """A partition for each file, or for each range of a large plain one."""
    dd = require("dask.dataframe", "dask")
    partitions = []
    for file in files:
        if file.size <= PARTITION_BYTES + SMALLEST_CUT or file.skip_damage or file.is_compressed:
            partitions.append(_Partition(file, 0, 0, fields))
        else:
            for low in range(0, file.size, PARTITION_BYTES):
                partitions.append(
                    _Partition(file, low, min(low + PARTITION_BYTES, file.size), fields)
                )
    prepare_ranges(
        [partition.file for partition in partitions if partition.strand.low == PARTITION_BYTES]
    )
    meta = data_frame([(fields.no_rows(), 0)], fields.schema)
    # Or Dask would turn the arrays and bytes in object columns into text.
    with require("dask", "dask").config.set({"dataframe.convert-string": False}):
        return dd.from_map(_read_partition, partitions, meta=meta, enforce_metadata=False)
