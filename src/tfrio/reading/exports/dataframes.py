"""Export a view as an Arrow, polars, pandas, Dask or Hugging Face table."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tfrio.columns.column import Column, concat
from tfrio.columns.exported import IdsHint
from tfrio.columns.to_arrow import export_hint, record_batch, to_arrow
from tfrio.columns.to_numpy import may_be_null, object_array, to_rows
from tfrio.errors import warn
from tfrio.reading.exports.parts import Part, split
from tfrio.reading.views import View
from tfrio.schema import dtypes
from tfrio.schema.feature import PANDAS_KEY, Feature, Schema
from tfrio.schema.ragged import Array
from tfrio.system import require

if TYPE_CHECKING:
    import dask.dataframe as dd
    import datasets
    import pandas as pd
    import polars as pl

PARTITION_BYTES = 64 << 20
_OFFSET = re.compile(r"([+-]\d\d):?(\d\d)?")


def record_batches(
    view: View, names: tuple[str, ...] | None = None
) -> Generator[pa.RecordBatch, None, None]:
    """Yield all the records, or some features of them, a few megabytes at a time."""
    if view.is_stored:
        return view.map(view.reader.fields.only(names).arrow)
    decoder = view.decoder.only(names)
    return view.map(lambda some: record_batch(decoder.decode(some), decoder.schema, len(some)))


def arrow_table(view: View) -> pa.Table:
    """Read all the records. What no manifest says is inferred from all of them."""
    if view.is_whole and view.is_stored and view.reader.given.needs_records:
        return pa.Table.from_batches(view.read_all(record_batch))
    batches = list(record_batches(view))
    return pa.Table.from_batches(batches or [record_batch(view.decoder.no_rows(), view.schema, 0)])


def _polars_type(kind: pa.DataType) -> pa.DataType:
    """Put UTC in place of each fixed offset that polars has no name for."""
    if pa.types.is_timestamp(kind) and (offset := _OFFSET.fullmatch(kind.tz or "")):
        has_name = offset[2] == "00" and -12 <= int(offset[1]) <= 14
        return kind if has_name else pa.timestamp(kind.unit, "UTC")
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_polars_type(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_polars_type(kind.value_type), getattr(kind, "list_size", -1))
    return kind


def polars_frame(table: pa.Table | pa.RecordBatch) -> pl.DataFrame:
    """Convert an Arrow table to a polars DataFrame, with the same instants."""
    schema = pa.schema([field.with_type(_polars_type(field.type)) for field in table.schema])
    table = table if schema == table.schema else table.cast(schema)
    return require("polars", "polars").from_arrow(table)


class _PolarsFilter:
    """A polars expression, as a `Filter`."""

    def __init__(self, predicate: pl.Expr) -> None:
        self.names = tuple(dict.fromkeys(predicate.meta.root_names())) or None
        self._predicate, self.description = predicate, str(predicate)

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        frame = polars_frame(record_batch(columns, schema, rows))
        passed = frame.select(self._predicate).to_series().fill_null(False)
        return np.broadcast_to(passed.to_numpy(), rows)  # a constant is one value

    def identity(self) -> object:
        return str(self._predicate.meta.serialize(format="json"))


def _conditions(predicate: pl.Expr) -> list[pl.Expr]:
    """Split `a & b & c`, so that each part can rule out folders and records by itself."""
    parts = predicate.meta.pop()
    if len(parts) == 2 and (parts[1] & parts[0]).meta.eq(predicate):
        return _conditions(parts[1]) + _conditions(parts[0])
    return [predicate]


def polars_scan(view: View) -> pl.LazyFrame:
    """Make a frame that reads what its query needs, each time that it is collected."""
    plugins = require("polars.io.plugins", "polars")
    empty = polars_frame(record_batch(view.decoder.no_rows(), view.schema, 0))
    view = view.as_it_is()

    def scan(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        chosen, names = view, tuple(empty.columns if columns is None else columns)
        late = None if limit is None else predicate  # polars counts the limit before the predicate
        for condition in _conditions(predicate) if predicate is not None and late is None else ():
            chosen = chosen.where(_PolarsFilter(condition))
        # A query for every column must not pass over a feature that the schema has missed.
        wants_all = late is not None or set(names) == set(empty.columns)
        needed = None if wants_all else names or tuple(empty.columns[:1])
        left, frame = limit, None
        with contextlib.closing(record_batches(chosen, needed)) as batches:
            while left != 0 and (batch := next(batches, None)) is not None:
                frame = polars_frame(batch[:left])
                left = None if left is None else left - frame.height
                frame = frame if late is None else frame.filter(late)
                yield frame.select(names) if names else frame
        if frame is None:
            yield empty.select(names)

    return plugins.register_io_source(scan, schema=empty.schema)


def _series(columns: Sequence[Column], feature: Feature) -> object:
    import pandas as pd

    if feature.sequence or feature.shape != ():
        return pd.Series(object_array([row for c in columns for row in to_rows(c)]), dtype=object)
    if feature.dtype in dtypes.TEXT or dtypes.is_time(str(feature.dtype)):
        return pa.chunked_array([to_arrow(column) for column in columns]).to_pandas()
    column = concat(columns)
    values = column.values.astype(np.float32) if feature.dtype == "bfloat16" else column.values
    if (column.valid is None or column.valid.all()) and not may_be_null(feature):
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


def data_frame(parts: Sequence[tuple[Mapping[str, Column], int]], schema: Schema) -> pd.DataFrame:
    """Join parts, each with its number of rows, into one pandas DataFrame."""
    pd = require("pandas", "pandas")
    series = {name: _series([part[name] for part, _ in parts], f) for name, f in schema.items()}
    frame = pd.DataFrame(series, pd.RangeIndex(sum(rows for _, rows in parts)), copy=False)
    hints: dict[str, str] = {}
    for name, feature in schema.items():
        if hint := export_hint(feature, len(feature.shape or ()) > 1):
            if feature.class_names or feature.vocabulary:
                hint = IdsHint(hint)
                hint.ids = frame[name].copy()
            hints[name] = hint
    frame.attrs = {PANDAS_KEY: hints} if hints else {}
    return frame


def _read_partition(part: Part, columns: str | Sequence[str] | None = None) -> pd.DataFrame:
    names = None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
    fields = part.fields.only(names)
    decoded = [(fields.decode(payloads), len(payloads)) for payloads in part.payloads()]
    frame = data_frame(decoded or [(fields.no_rows(), 0)], fields.schema)
    return frame if columns is None else frame[columns]


def dask_frame(view: View) -> dd.DataFrame:
    """Make a partition for each file, or for each range of a large plain one."""
    dd, fields = require("dask.dataframe", "dask"), view.decoder
    meta = data_frame([(fields.no_rows(), 0)], fields.schema)
    # Or Dask would turn the arrays and bytes in object columns into text.
    with require("dask", "dask").config.set({"dataframe.convert-string": False}):
        parts = split(view, PARTITION_BYTES)
        return dd.from_map(_read_partition, parts, meta=meta, enforce_metadata=False)


def huggingface_dataset(table: pa.Table, schema: Schema) -> datasets.Dataset:
    """Wrap the table, with a `ClassLabel` or an `Image` for each feature that is one."""
    library = require("datasets", "huggingface")
    features = library.Features.from_arrow_schema(table.schema)

    def with_leaf(kind: Any, leaf: object) -> object:
        is_list = isinstance(kind, library.List)
        return library.List(with_leaf(kind.feature, leaf), length=kind.length) if is_list else leaf

    for name, feature in schema.items():
        names = feature.class_names if feature.shape is not None else None
        if not names or "int" not in str(feature.dtype):
            if feature.image and feature.image.dtype != "float32":  # it shows floats as colours
                features[name] = with_leaf(features[name], library.Image())
        elif len(set(names)) == len(names):
            features[name] = with_leaf(features[name], library.ClassLabel(names=list(names)))
        else:
            warn(f"{name!r} stays an integer: a ClassLabel cannot have two classes of one name")
    table = library.table.table_cast(table, features.arrow_schema)
    info = library.DatasetInfo(features=features)
    # With no fingerprint, the library would make one by hashing all the data.
    return library.Dataset(table, info, fingerprint=os.urandom(8).hex())
