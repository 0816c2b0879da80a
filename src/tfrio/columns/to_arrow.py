"""Convert columns to Arrow arrays: from buffers, since `pa.array` would import pandas."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tfrio._core import spans
from tfrio.columns.column import Column, joined_text
from tfrio.columns.to_numpy import attached
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import ARROW_KEY, Feature, Schema, feature_to_json
from tfrio.schema.merge import has_meaning
from tfrio.schema.ragged import Array, splits_from


@functools.lru_cache(256)
def _leaf_type(dtype: str) -> pa.DataType:
    if dtypes.is_time(dtype):
        family, unit, zone = dtypes.time_parts(dtype)
        if family == "datetime64":
            return pa.date32() if unit == "D" else pa.timestamp(unit, zone)
        if family == "time":
            return pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
        return pa.date64() if family == "date64" else pa.duration(unit)
    if dtype in dtypes.COMPLEX:  # real and imaginary parts
        return pa.list_(pa.float32() if dtype == "complex64" else pa.float64(), 2)
    names = {"bytes": "binary", "bfloat16": "float32", dtypes.DECIMAL: "string"}
    return pa.type_for_alias(names.get(dtype, dtype))


def has_arrow_layout(dtype: str) -> bool:
    """Tell whether Arrow takes values of this dtype as the native decoder leaves them."""
    if dtypes.is_time(dtype):
        return bool(_leaf_type(dtype).bit_width == 64)
    return dtype not in (*dtypes.COMPLEX, "bfloat16")


def arrow_type(feature: Feature) -> pa.DataType:
    """Return the type of the arrays that `to_arrow` gives for this feature."""
    assert feature.dtype is not None
    result = _leaf_type(feature.dtype)
    if feature.shape is None:
        result = pa.struct([("data", pa.list_(result)), ("shape", pa.list_(pa.int64()))])
    else:
        loose = None in feature.shape[1:]
        for dim in reversed(feature.shape):
            result = pa.list_(result, -1 if dim is None or loose else dim)
    return pa.list_(result) if feature.sequence else result


def _bitmap(valid: Array | None) -> pa.Buffer | None:
    return None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))


def _int32(values: Array) -> pa.Buffer:
    narrow = values.astype(np.int32, copy=False)
    if narrow is not values and (narrow != values).any():
        raise SchemaError("a value is too large for its Arrow type; use to_numpy()")
    return pa.py_buffer(narrow)


def _leaves(dtype: str, values: Array, valid: Array | None, owners: object = None) -> pa.Array:
    kind = _leaf_type(dtype)
    if values.ndim != 1 or not values.flags.c_contiguous:
        values = np.ascontiguousarray(values).reshape(-1)
    if dtype in dtypes.COMPLEX:
        parts = _leaves(values.real.dtype.name, values.view(values.real.dtype), None)
        return _nested(kind, len(values), valid, parts)
    if values.dtype == object:
        text = attached(Column(dtype, values))
        return _leaves(dtype, text.values, valid)
    if values.dtype == spans.SPAN:
        data, offsets = joined_text(Column(dtype, values, owners=owners))
        buffers = [_int32(offsets), pa.py_buffer(data)]
    elif dtype == "bool":
        buffers = [_bitmap(values)]
    elif dtypes.is_time(dtype) and kind.bit_width == 32:
        buffers = [_int32(values.view(np.int64))]
    else:
        values = values.astype(np.float32) if dtype == "bfloat16" else values
        buffers = [pa.py_buffer(values.view(np.uint8))]
    return pa.Array.from_buffers(kind, len(values), [_bitmap(valid), *buffers])


def _nested(kind: pa.DataType, rows: int, valid: Array | None, *children: pa.Array) -> pa.Array:
    return pa.Array.from_buffers(kind, rows, [_bitmap(valid)], children=list(children))


def _lists(items: pa.Array, splits: Array, valid: Array | None = None) -> pa.Array:
    buffers = [_bitmap(valid), _int32(splits)]
    return pa.Array.from_buffers(pa.list_(items.type), len(splits) - 1, buffers, children=[items])


def _loose_tensors(dtype: str, arrays: Array, rank: int | None, valid: Array | None) -> pa.Array:
    storage = object if dtype in dtypes.TEXT else dtypes.storage(dtype)
    nothing = np.zeros((0,) * (rank or 1), storage)
    tensors = [nothing if array is None else array for array in arrays]
    items = _leaves(dtype, np.concatenate([t.reshape(-1) for t in (nothing, *tensors)]), None)
    if rank is None:
        dims = _leaves("int64", np.array([d for t in tensors for d in t.shape], np.int64), None)
        data = _lists(items, splits_from([tensor.size for tensor in tensors]))
        shape = _lists(dims, splits_from([tensor.ndim for tensor in tensors]))
        kind = pa.struct([("data", data.type), ("shape", shape.type)])
        return _nested(kind, len(tensors), valid, data, shape)
    shapes = np.array([tensor.shape for tensor in tensors], np.int64).reshape(-1, rank)
    for axis in reversed(range(rank)):
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        items = _lists(items, splits_from(lengths), None if axis else valid)
    return items


def to_arrow(column: Column, feature: Feature | None = None) -> pa.Array:
    """Convert a column to one array. `feature` gives the rank of tensors of varying shape."""
    values, valid = column.values, None if column.splits else column.valid
    if column.dtype is None:
        array = pa.nulls(len(values))
    elif values.dtype == object:
        rank = None if feature is None or feature.shape is None else len(feature.shape)
        array = _loose_tensors(column.dtype, values, rank, valid)
    else:
        array = _leaves(column.dtype, values, valid if values.ndim == 1 else None, column.owners)
        for axis in reversed(range(1, values.ndim)):
            kind, rows = pa.list_(array.type, values.shape[axis]), math.prod(values.shape[:axis])
            array = _nested(kind, rows, valid if axis == 1 else None, array)
    for level in reversed(range(len(column.splits))):
        array = _lists(array, column.splits[level], None if level else column.valid)
    return array


def _field(name: str, kind: pa.DataType, feature: Feature) -> pa.Field:
    hint = export_hint(feature)
    return pa.field(name, kind, metadata=hint and {ARROW_KEY: hint})


def export_hint(feature: Feature, with_shape: bool = False) -> str | None:
    """Return the feature as JSON if its type in a table does not say enough to write it again."""
    is_plain = not (feature.encoding or feature.sequence or has_meaning(feature) or with_shape)
    if is_plain and feature.default is None:
        return None
    entry = feature_to_json(feature)
    return json.dumps({k: v for k, v in entry.items() if k not in ("nullable", "unset_is_empty")})


def arrow_schema(schema: Schema) -> pa.Schema:
    """Return the schema of the record batches."""
    return pa.schema([_field(name, arrow_type(each), each) for name, each in schema.items()])


def record_batch(columns: Mapping[str, Column], schema: Schema, rows: int) -> pa.RecordBatch:
    """Convert columns, of which there may be none, to a record batch."""
    if not columns:
        return pa.RecordBatch.from_arrays([pa.nulls(rows)], ["rows"]).select([])
    arrays = [to_arrow(column, schema[name]) for name, column in columns.items()]
    fields = [_field(name, array.type, schema[name]) for name, array in zip(columns, arrays)]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
