"""Convert a Hugging Face dataset's Arrow columns to the types that its rows have in Python.

The records must be those that iterating the dataset gives: every integer is an int64, every float
a float64, lists of one length have a fixed shape, and a null or an empty list has no type. The
common types get there by whole columns. Any other goes through Python, one column at a time.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pyarrow import types

from tfrio.columns import from_python
from tfrio.columns.cast import cast
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import Part, Parts
from tfrio.columns.from_any import Collected
from tfrio.columns.from_arrow import arrow_parts
from tfrio.columns.tables import CHUNK_BYTES, Table
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import splits_from
from tfrio.writing.sources import huggingface_files as files
from tfrio.writing.sources.huggingface_files import FeatureType, is_file, is_json, leaves

Value = TypeVar("Value")


class _NeedsPythonError(Exception):
    """Only the Python values can tell the column's type."""


def _from_values(name: str, values: Iterable[object]) -> Parts:
    collector = from_python.new_collector()
    try:
        for value in values:
            collector.add_record({name: value})
    except from_python.COLLECTION_ERRORS as error:
        failure = from_python.failure(collector, error)
        is_ours = failure.feature is not None and failure.feature.startswith(name)
        raise RowError(failure.problem, failure.row, failure.feature if is_ours else name) from None
    return from_python.take_parts(collector)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_common(kind: pa.DataType) -> bool:
    if type(kind).__name__.endswith("DExtensionType"):  # Array2D and its kin
        return _is_common(kind.storage_type)
    if types.is_struct(kind) or _is_list(kind):
        fields = [kind.field(index).type for index in range(kind.num_fields)]
        return bool(fields) and all(map(_is_common, fields))
    is_text = str(kind).removeprefix("large_") in ("string", "binary")
    return is_text or (types.is_primitive(kind) and not types.is_null(kind))


def _as_in_python(part: Part, array: pa.ChunkedArray) -> Part:
    """Give some rows of an array the dtype and shape that their Python values would get."""
    rows, column = part
    dtype, valid = str(column.dtype), column.valid
    is_nested_time = dtypes.is_time(dtype) and (column.shape or array.type.num_fields)
    if is_nested_time or not column.values.size or (valid is not None and not valid.any()):
        raise _NeedsPythonError
    if column.splits:  # a null has no say in the lists' length
        rows, column = part.without_nulls()
    if dtypes.is_time(dtype):
        (first,) = _from_values("", array.drop_null()[:1].to_pylist())[""]
        column = cast(column, str(first.column.dtype))
    elif dtype in ("uint64", "float16"):
        column = cast(column, "int64" if dtype == "uint64" else "float32")
    elif dtype != "bool" and dtype in dtypes.INTEGERS:
        column = column.replace(dtype="int64")  # see `_widened`
    return Part(rows, column.tightened())


def _widened(part: Part) -> Part:
    """Widen numbers to 64 bits, as in Python. Plain writes give the same without this copy."""
    rows, column = part
    dtype = "float64" if column.dtype in dtypes.FLOATS else column.dtype
    if dtype in ("int64", "float64"):
        column = column.replace(dtype=dtype, values=column.values.astype(dtype, copy=False))
    return Part(rows, column)


def column_parts(name: str, array: pa.ChunkedArray, feature: FeatureType) -> Parts:
    """Convert a column into one feature, or into the fields of a struct."""
    if array.null_count == len(array):
        return {name: []}
    if is_file(feature):
        content = array.flatten()[array.type.get_field_index("bytes")]
        if content.null_count == array.null_count and not files.conversions(feature):
            return column_parts(name, content, None)
    elif types.is_struct(array.type) and array.type.num_fields:
        parts: Parts = {name: []} if array.null_count else {}
        for field, values in zip(array.type, array.flatten()):
            inner = feature.get(field.name) if isinstance(feature, Mapping) else None
            _add(parts, column_parts(f"{name}/{field.name}", values, inner))
        return parts
    if any(is_file(leaf) or is_json(leaf) for _, leaf in leaves("", feature)):
        return _from_values(name, (files.plain_value(feature, v) for v in array.to_pylist()))
    if _is_common(array.type):
        with contextlib.suppress(RowError, _NeedsPythonError):
            found: Parts = {name: []} | arrow_parts(name, array)
            return {leaf: [_as_in_python(p, array) for p in each] for leaf, each in found.items()}
    return _from_values(name, array.to_pylist())


def _add(named: dict[str, Value], more: Mapping[str, Value]) -> None:
    for name in named.keys() & more.keys():
        raise RowError("the name is used twice: a struct's fields are named parent/child", 0, name)
    named.update(more)


def _is_one_feature(kind: pa.DataType, feature: FeatureType) -> bool:
    while _is_list(kind):
        kind, feature = kind.value_type, getattr(feature, "feature", None)
    return is_file(feature) or not (kind.num_fields or is_json(feature))


def _names_in(name: str, value: object) -> Iterator[str]:
    yield name
    if isinstance(value, dict):
        for field, inner in value.items():
            yield from _names_in(f"{name}/{field}", inner)
    elif isinstance(value, list) and value and isinstance(value[0], dict | list):
        for item in value:
            yield from _names_in(name, item)


def _first_rows(name: str, array: pa.ChunkedArray, parts: Parts) -> dict[str, int]:
    """Find the row in which each field of a struct first appears, even if as a null."""
    rows: dict[str, int] = {}
    for row, scalar in enumerate(array):
        rows = dict.fromkeys(_names_in(name, scalar.as_py()), row) | rows
        if rows.keys() >= parts.keys():
            break
    # The fields of JSON are not seen there, since it is stored as text.
    held = {leaf: min((part.row(0) for part in each), default=0) for leaf, each in parts.items()}
    return {leaf: rows.get(leaf, row) for leaf, row in held.items()}


class Description(NamedTuple):
    """What all the chunks of a dataset share."""

    types: Mapping[str, FeatureType]
    labels: Schema  # the class names, as tfrio's features
    widen: bool  # whether the width of a number can show, as it does in a transform or an encoding


class ArrowRecords(Chunk):
    """Rows of a dataset. A column is converted when it is asked for, by the thread that encodes."""

    def __init__(self, table: pa.Table, description: Description, nbytes: int = 0) -> None:
        self._table, self._description = table, description
        self._types, self.features, self._widen = description
        self.rows, self.nbytes = len(table), nbytes
        self._parts: Parts = {}

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield chunks of the usual size, counting the files of which only the path is kept."""
        for chunk in Table(self._table, self.features).chunks(start, stop) if start < stop else ():
            rows = self._table.slice(chunk.start, chunk.rows)
            ends = splits_from(files.bytes_behind_paths(rows, self._types))
            cuts = np.flatnonzero(np.diff(ends[:-1] // CHUNK_BYTES)) + 1 if ends[-1] else ()
            for low, high in itertools.pairwise([0, *cuts, chunk.rows]):
                nbytes = chunk.nbytes * (high - low) // chunk.rows + ends[high] - ends[low]
                yield ArrowRecords(rows.slice(low, high - low), self._description, int(nbytes))

    def _convert(self, name: str) -> Parts:
        parts = column_parts(name, self._table[name], self._types.get(name))
        if self._widen:
            parts = {leaf: list(map(_widened, each)) for leaf, each in parts.items()}
        _add(self._parts, parts)
        return parts

    @functools.cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        """The features, in the order in which the rows show them."""
        first_rows: dict[str, int] = {}
        for field in self._table.schema:
            if _is_one_feature(field.type, self._types.get(field.name)):
                found = {field.name: 0}
            else:
                found = _first_rows(field.name, self._table[field.name], self._convert(field.name))
            _add(first_rows, found)
        return sorted(first_rows, key=first_rows.__getitem__)

    def column(self, name: str) -> Collected:
        if name not in self._parts:
            self._convert(name)
        return Collected(self._parts[name], self.rows)
