"""Define Spark's data source and its reader, with a task for each file or large range."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructType

from tfrio.columns.column import Column
from tfrio.columns.tables import spark_arrow_schema
from tfrio.columns.to_arrow import arrow_type, to_arrow
from tfrio.dataset.dataset import Dataset
from tfrio.dataset.read import read
from tfrio.errors import SchemaError
from tfrio.reading.exports import parts
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, covers
from tfrio.spark import FORMAT, options
from tfrio.spark.writer import Writer, holds_vectors, is_vector
from tfrio.storage.stores.base import parse_size
from tfrio.storage.stores.secrets import Shared

PARTITION_BYTES = "128MiB"  # as for Spark's own formats
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}
# The dtypes that any writer uses for Spark's plain types.
_DTYPES = {"boolean": "bool", "binary": "bytes", "string": "string"}
_DTYPES |= dict.fromkeys(("byte", "short", "integer", "long"), "int64")
_DTYPES |= dict.fromkeys(("float", "double"), "float32")


class TfrioDataSource(DataSource):  # type: ignore[misc]
    """Serve Spark, which calls each method in any process and pickles the object in between."""

    _dataset: Shared[Dataset] | None = None  # so that the schema and the records match

    @classmethod
    def name(cls) -> str:
        return FORMAT

    def schema(self) -> StructType:
        self._dataset = Shared(_open_dataset(self.options, None))
        features = self._dataset.value.schema.items()
        return _spark_type(pa.struct([(name, arrow_type(feature)) for name, feature in features]))

    def reader(self, schema: StructType) -> Reader:
        # Every task is sent this object, and needs only its own file.
        opened, self._dataset = self._dataset, None
        dataset = _open_dataset(self.options, schema) if opened is None else opened.value
        return Reader(dataset, schema, self.options)

    def writer(self, schema: StructType, overwrite: bool) -> Writer:
        return Writer(schema, self.options, overwrite)


def _open_dataset(given: Mapping[str, str], wanted: StructType | None) -> Dataset:
    """Open the dataset that the options name, with only the columns of `wanted`, if given."""
    parsed = options.parse(given, options.READING)
    paths = [*filter(None, [parsed.pop("path", None)]), *parsed.pop("paths", ())]
    source = paths[0] if len(paths) == 1 else paths
    parsed.pop("partition_bytes", None)
    infers = parsed.pop("infer_schema", False)
    if wanted is not None:
        stated = _stated_by(wanted, read(source, **parsed)) | dict(Schema(parsed.get("schema")))
        parsed |= {"columns": wanted.names, "schema": stated}
    dataset = read(source, **parsed)
    if infers:
        dataset.infer_schema()
    return dataset


def _stated_by(wanted: StructType, dataset: Dataset) -> dict[str, Feature]:
    """Take Spark's types for the features that no manifest describes, in place of a guess."""
    given = dataset._reader.given
    known, stated = {*given.fields, given.file_column}, {}
    for field in () if given.closed else wanted:
        is_list = isinstance(field.dataType, types.ArrayType)
        dtype = _DTYPES.get((field.dataType.elementType if is_list else field.dataType).typeName())
        if dtype and field.name not in known:
            stated[field.name] = Feature(dtype, (None,) if is_list else ())
    return stated


class Reader(DataSourceReader):  # type: ignore[misc]
    """Read the parts of a dataset. Spark does not say which columns a query uses.

    So only those are pruned that the user leaves out of `.schema()` or the option `columns`.
    """

    def __init__(self, dataset: Dataset, schema: StructType, given: Mapping[str, str]) -> None:
        size = parse_size("partition_bytes", given.get("partition_bytes", PARTITION_BYTES))
        self._parts, self._schema = parts.split(dataset._view, size), schema

    def __getstate__(self) -> dict[str, object]:
        return {"_schema": self._schema}  # a task gets its own part as its partition

    def partitions(self) -> list[InputPartition]:
        return [InputPartition(Shared(part)) for part in self._parts]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        part: parts.Part = partition.value.value
        layout = spark_arrow_schema(self._schema)
        for payloads in part.payloads():
            decoded, features = part.fields.decode(payloads), part.fields.schema
            arrays = {name: _to_arrow(column, features[name]) for name, column in decoded.items()}
            pairs = zip(self._schema, layout.types)
            columns = [as_field(arrays, field, kind) for field, kind in pairs]
            yield pa.RecordBatch.from_arrays(columns, schema=layout)


def _spark_type(kind: pa.DataType) -> types.DataType:
    """Return the narrowest of Spark's types that holds these values."""
    if pa.types.is_struct(kind):
        return StructType([types.StructField(f.name, _spark_type(f.type)) for f in kind])
    if kind.num_fields:
        return types.ArrayType(_spark_type(kind.value_type))
    if pa.types.is_timestamp(kind):
        return types.TimestampType() if kind.tz else types.TimestampNTZType()
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return types.DayTimeIntervalType()
    return from_arrow_type(_WIDER.get(kind, kind))


def _to_arrow(column: Column, feature: Feature) -> pa.Array:
    """Convert a decoded column, with a time of day as the time since midnight."""
    if str(column.dtype).startswith("time["):
        column = column.replace(dtype=f"timedelta64[{dtypes.time_parts(str(column.dtype))[1]}]")
    return to_arrow(column, feature)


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
    if inside and isinstance(kind, StructType):
        return _structs(inside, name, kind, layout)
    if inside and isinstance(kind, types.ArrayType | types.MapType):
        return _lists(inside, name, kind, layout)
    raise ValueError(f"the records have no feature {name!r}")


def _structs(
    arrays: Mapping[str, pa.Array], name: str, kind: StructType, layout: pa.DataType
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
