"""Convert features to Spark's types, and decoded columns to the arrays that Spark asks for."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types
from pyspark.sql.pandas.types import from_arrow_type

from tfrio.columns.column import Column
from tfrio.columns.to_arrow import arrow_type, to_arrow
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, covers
from tfrio.spark.from_spark import holds_vectors, is_vector

_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}
_DTYPES = {"boolean": "bool", "binary": "bytes", "string": "string"}
_DTYPES |= dict.fromkeys(("byte", "short", "integer", "long"), "int64")
_DTYPES |= dict.fromkeys(("float", "double"), "float32")


def _spark_type(kind: pa.DataType) -> types.DataType:
    if pa.types.is_struct(kind):
        return types.StructType([types.StructField(f.name, _spark_type(f.type)) for f in kind])
    if kind.num_fields:
        return types.ArrayType(_spark_type(kind.value_type))
    if pa.types.is_timestamp(kind):
        return types.TimestampType() if kind.tz else types.TimestampNTZType()
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return types.DayTimeIntervalType()
    return from_arrow_type(_WIDER.get(kind, kind))


def spark_schema(schema: Schema) -> types.StructType:
    """Give each feature a column of the narrowest type that holds its values."""
    fields = [types.StructField(name, _spark_type(arrow_type(f))) for name, f in schema.items()]
    return types.StructType(fields)


def plain_feature(kind: types.DataType) -> Feature | None:
    """Return the feature that any writer uses for a number, a string or a list of those."""
    is_list = isinstance(kind, types.ArrayType)
    dtype = _DTYPES.get((kind.elementType if is_list else kind).typeName())
    return Feature(dtype, (None,) if is_list else ()) if dtype else None


def arrow_arrays(columns: Mapping[str, Column], schema: Schema) -> dict[str, pa.Array]:
    """Convert decoded columns to Arrow, with a time of day as the time since midnight."""
    arrays = {}
    for name, column in columns.items():
        if str(column.dtype).startswith("time["):
            column = column.replace(dtype=f"timedelta64[{dtypes.time_parts(str(column.dtype))[1]}]")
        arrays[name] = to_arrow(column, schema[name])
    return arrays


def as_field(
    arrays: Mapping[str, pa.Array], field: types.StructField, layout: pa.DataType
) -> pa.Array:
    """Build the column that Spark asks for, from a feature or from the fields of a struct."""
    try:
        column = _assembled(arrays, field.name, field.dataType, layout)
        _check_nulls(field, column.null_count)
    except (pa.ArrowException, ValueError) as error:
        raise SchemaError(
            f"feature {field.name!r} cannot be read as Spark's {field.dataType.simpleString()}: "
            f"{error}; give it another type, in .schema() or the option schema"
        ) from None
    return column


def _check_nulls(field: types.StructField, nulls: int) -> None:
    if nulls and not field.nullable:
        raise ValueError(f"{field.name!r} has nulls, and is not nullable")


def _assembled(
    arrays: Mapping[str, pa.Array], name: str, kind: types.DataType, layout: pa.DataType
) -> pa.Array:
    """Rebuild a column. Writing stores a struct as a feature for each of its fields."""
    if name in arrays and not holds_vectors(kind):
        return arrays[name].cast(layout)
    inside = {leaf: array for leaf, array in arrays.items() if covers(name, leaf)}
    if inside and is_vector(kind):
        return _vectors(inside, name, layout)
    if inside and isinstance(kind, types.StructType):
        return _structs(inside, name, kind, layout)
    if inside and isinstance(kind, types.ArrayType | types.MapType):
        return _lists(inside, name, kind, layout)
    raise ValueError(f"the records have no feature {name!r}")


def _structs(
    arrays: Mapping[str, pa.Array], name: str, kind: types.StructType, layout: pa.DataType
) -> pa.Array:
    """Rebuild structs. One is null if all its fields are: records cannot tell the two apart."""
    fields = [
        _assembled(arrays, f"{name}/{field.name}", field.dataType, inner.type)
        for field, inner in zip(kind, layout)
    ]
    is_null = functools.reduce(pc.and_, (values.is_null() for values in fields))
    for field, values in zip(kind, fields):
        _check_nulls(field, values.null_count - is_null.true_count)
    return pa.StructArray.from_arrays(fields, fields=list(layout), mask=is_null)


def _lists(
    arrays: Mapping[str, pa.Array], name: str, kind: types.DataType, layout: pa.DataType
) -> pa.Array:
    lengths, *others = (pc.list_value_length(array).fill_null(0) for array in arrays.values())
    if not all(map(lengths.equals, others)):
        raise ValueError(f"the lists of {list(arrays)} differ in length")
    items = {leaf: array.flatten() for leaf, array in arrays.items()}
    offsets = pa.concat_arrays([pa.array([0], lengths.type), pc.cumulative_sum(lengths)])
    is_null = next(iter(arrays.values())).is_null()
    if isinstance(kind, types.ArrayType):
        values = _assembled(items, name, kind.elementType, layout.value_type)
        return pa.ListArray.from_arrays(offsets, values, layout, mask=is_null)
    keys = _assembled(items, f"{name}/key", kind.keyType, layout.key_type)
    values = _assembled(items, f"{name}/value", kind.valueType, layout.item_type)
    return pa.MapArray.from_arrays(offsets, keys, values, layout, mask=is_null)


def _vectors(arrays: Mapping[str, pa.Array], name: str, layout: pa.DataType) -> pa.Array:
    """Rebuild ML vectors: dense ones from a list, or sparse ones from three features."""
    is_dense, rows = name in arrays, len(next(iter(arrays.values())))
    if is_dense:
        nothing = {f"{name}/{field}": pa.nulls(rows) for field in ("size", "indices")}
        arrays = nothing | {f"{name}/values": arrays[name]}
    arrays = {**arrays, f"{name}/type": pa.repeat(int(is_dense), rows)}
    fields = [_assembled(arrays, f"{name}/{f.name}", types.NullType(), f.type) for f in layout]
    return pa.StructArray.from_arrays(fields, fields=list(layout), mask=fields[-1].is_null())
