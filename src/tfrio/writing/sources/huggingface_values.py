"""Converts a Hugging Face dataset's Arrow columns to the types that its rows have in Python.

The records must be those that iterating the dataset gives: every integer is an int64, every float
a float64, lists of one length have a fixed shape, and a null or an empty list has no type. The
common types get there by whole columns. Any other goes through Python, one column at a time.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import datasets
import numpy as np
import pyarrow as pa
from datasets.utils.file_utils import is_local_path
from pyarrow import types

from tfrio.columns import from_python
from tfrio.columns.cast import cast
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import Column, Part, Parts
from tfrio.columns.from_any import Collected
from tfrio.columns.from_arrow import arrow_parts
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array, splits_from
from tfrio.writing.sources.huggingface_files import conversions, file_value

# One of the library's feature types, a dict of them for a struct, or None if it is not known.
FeatureType: TypeAlias = object
Value = TypeVar("Value")

_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_REMOTE_FILE_BYTES = 1 << 20  # a guess, since asking would cost a request


def is_file(feature: FeatureType) -> bool:
    """Whether this is an image, a sound, a video or the like, which iterating would decode."""
    return getattr(feature, "pa_type", None) == _FILE and bool(getattr(feature, "decode", False))


def _is_json(feature: FeatureType) -> bool:
    return type(feature).__name__ == "Json" and bool(getattr(feature, "decode", False))


def leaves(name: str, feature: FeatureType) -> Iterator[tuple[str, FeatureType]]:
    """Yield the features inside structs and lists, each under the name that it is stored with."""
    if isinstance(feature, Mapping):
        for field, inner in feature.items():
            yield from leaves(f"{name}/{field}", inner)
    elif isinstance(feature, datasets.List | datasets.LargeList):
        yield from leaves(name, feature.feature)
    else:
        yield name, feature


def holds_files(feature: FeatureType) -> bool:
    """Whether `is_file` is true of this feature, or of one inside it."""
    return any(is_file(leaf) for _, leaf in leaves("", feature))


def _needs_decoding(feature: FeatureType) -> bool:
    return any(is_file(leaf) or _is_json(leaf) for _, leaf in leaves("", feature))


def plain_value(feature: FeatureType, value: object, parse_json: bool = True) -> object:
    """Prepare a stored value for writing: read its files, and parse its JSON."""
    if value is None:
        return None
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        return {key: plain_value(feature.get(key), v, parse_json) for key, v in value.items()}
    if isinstance(feature, datasets.List | datasets.LargeList) and isinstance(value, list):
        return [plain_value(feature.feature, item, parse_json) for item in value]
    if is_file(feature):
        return file_value(feature, value)
    if parse_json and _is_json(feature):
        return datasets.Json().decode_example(value)
    return value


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


def _python_dtype(column: Column, array: pa.ChunkedArray) -> str | None:
    """Return the dtype of these values in Python, or None if it takes Python to tell."""
    dtype = str(column.dtype)
    if dtype != "bool" and dtype in dtypes.INTEGERS:
        return "int64"
    if dtype in dtypes.FLOATS:
        return "float64" if dtype == "float64" else "float32"
    if not dtypes.is_time(dtype):
        return dtype
    if column.shape or array.type.num_fields:
        return None
    return _from_values("", array.drop_null()[:1].to_pylist())[""][0].column.dtype


def _as_in_python(part: Part, array: pa.ChunkedArray) -> Part | None:
    rows, column = part
    if not column.values.size or (dtype := _python_dtype(column, array)) is None:
        return None
    if column.valid is not None and not column.valid.any():
        return None
    if column.splits and column.valid is not None:  # a null has no say in the lists' length
        present = np.flatnonzero(column.valid)
        splits = np.append(column.splits[0][present], column.splits[0][-1])
        rows = present if rows is None else rows[present]
        column = column.replace(splits=(splits, *column.splits[1:]), valid=None)
    if dtype == "int64" and column.dtype != "uint64":
        column = column.replace(dtype=dtype)  # see `_widened`
    else:
        column = cast(column, dtype)
    return Part(rows, column.tightened())


def _widened(part: Part) -> Part:
    """Widen numbers to 64 bits, as in Python. Plain writes give the same without this copy."""
    column = part.column
    if column.dtype != "int64" and column.dtype not in dtypes.FLOATS:
        return part
    dtype = "int64" if column.dtype == "int64" else "float64"
    return Part(
        part.rows, column.replace(dtype=dtype, values=column.values.astype(dtype, copy=False))
    )


def _by_columns(name: str, array: pa.ChunkedArray) -> Parts | None:
    """Convert a column of a common type. Return None if its values need Python after all."""
    with contextlib.suppress(RowError):
        found = arrow_parts(name, array)
        parts = {leaf: [_as_in_python(p, array) for p in each] for leaf, each in found.items()}
        if not any(part is None for each in parts.values() for part in each):
            return {leaf: [p for p in each if p is not None] for leaf, each in parts.items()}
    return None


def column_parts(name: str, array: pa.ChunkedArray, feature: FeatureType) -> Parts:
    """Convert a column into one feature, or into the fields of a struct."""
    if array.null_count == len(array):
        return {name: []}
    if is_file(feature):
        content = array.flatten()[array.type.get_field_index("bytes")]
        if content.null_count == array.null_count and not conversions(feature):
            return column_parts(name, content, None)
    elif types.is_struct(array.type) and array.type.num_fields:
        parts: Parts = {name: []} if array.null_count else {}
        for field, values in zip(array.type, array.flatten()):
            inner = feature.get(field.name) if isinstance(feature, Mapping) else None
            _add(parts, column_parts(f"{name}/{field.name}", values, inner))
        return parts
    if _needs_decoding(feature):
        return _from_values(name, (plain_value(feature, value) for value in array.to_pylist()))
    by_columns = _by_columns(name, array) if _is_common(array.type) else None
    return {name: []} | by_columns if by_columns else _from_values(name, array.to_pylist())


def _add(named: dict[str, Value], more: Mapping[str, Value]) -> None:
    for name in named.keys() & more.keys():
        raise RowError("the name is used twice: a struct's fields are named parent/child", 0, name)
    named.update(more)


def _is_one_feature(kind: pa.DataType, feature: FeatureType) -> bool:
    while _is_list(kind):
        kind, feature = kind.value_type, getattr(feature, "feature", None)
    return is_file(feature) or not (kind.num_fields or _is_json(feature))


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


def bytes_behind_paths(values: pa.Table | pa.Array, feature: FeatureType) -> Array:
    """Estimate, for each row, the size of the files of which only the path is kept."""
    sizes = np.zeros(len(values), np.int64)
    if not holds_files(feature) or not len(values):
        return sizes
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([bytes_behind_paths(chunk, feature) for chunk in values.chunks])
    if is_file(feature):
        absent = values.field("bytes").is_null()
        paths = values.field("path").filter(absent).to_pylist()
        sizes[absent.to_numpy(zero_copy_only=False)] = list(map(_file_size, paths))
    elif isinstance(feature, Mapping):
        is_table = isinstance(values, pa.Table)
        for field in values.schema if is_table else values.type:
            child = values[field.name] if is_table else values.field(field.name)
            sizes += bytes_behind_paths(child, feature.get(field.name))
    else:
        ends = splits_from(bytes_behind_paths(values.flatten(), getattr(feature, "feature", None)))
        sizes = np.diff(ends[splits_from(values.value_lengths().fill_null(0).to_numpy())])
    return sizes


def _file_size(path: str | None) -> int:
    with contextlib.suppress(OSError):  # reading it will say what is wrong, if it is wanted
        if path is None or is_local_path(path):
            return os.path.getsize(path) if path else 0
    return _REMOTE_FILE_BYTES


class Description(NamedTuple):
    """What all the chunks of a dataset share.

    Attributes:
        types: The library's features.
        labels: The class names, as tfrio's features.
        widen: Whether the width of a number can show, as it does in a transform or an encoding.
    """

    types: Mapping[str, FeatureType]
    labels: Schema
    widen: bool


class ArrowRecords(Chunk):
    """A chunk of rows. A column is converted when it is asked for, by the thread that encodes."""

    def __init__(self, table: pa.Table, description: Description, nbytes: int) -> None:
        self._table, self._types, self._widen = table, description.types, description.widen
        self.rows, self.nbytes, self.features = len(table), nbytes, description.labels
        self._parts: Parts = {}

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
