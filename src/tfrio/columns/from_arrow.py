"""Convert Arrow arrays to columns that share their buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from tfrio._core import spans
from tfrio.columns.column import Column, Part, Parts, errors_in, folded
from tfrio.columns.from_python import as_lists, unsupported
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, splits_from

_PLAIN = {"halffloat": "float16", "float": "float32", "double": "float64"}
_PLAIN |= {name: name for name in dtypes.INTEGERS}
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_LISTS = (pa.MapType, pa.ListType, pa.LargeListType, pa.FixedSizeListType, *_LIST_VIEWS)


def arrow_parts(name: str, array: Any) -> Parts:
    """Convert an array or a chunked array to one feature, or to a feature for each struct leaf."""
    chunks = [array]
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.nulls(0, array.type)]
        is_cut = len(chunks) > 1 and not types.is_dictionary(array.type)
        if is_cut and arrow_nbytes(array) < 1 << 26:
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                chunks = [pa.concat_arrays(chunks)]  # for speed alone; narrow run ends overflow
    parts: Parts = {}
    for leaf, path in _leaves(name, array.type):
        if leaf in parts:
            raise RowError("two fields of the struct have this name", 0, leaf)
        parts[leaf], start = [], 0
        for chunk in chunks:
            rows = None if len(chunks) == 1 else np.arange(start, start + len(chunk))
            with errors_in(leaf, row=start.__add__):
                parts[leaf].append(Part(rows, _column(chunk, path)))
            start += len(chunk)
    return parts


def list_depth(kind: Any) -> int:
    """Count a type's levels of lists, down to the last whose length may vary."""
    if not isinstance(kind, _LISTS):
        return 0
    inner = list_depth(kind.field(0).type)
    return inner + 1 if inner or not types.is_fixed_size_list(kind) else 0


def _leaves(name: str, kind: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each leaf's name, and which field to follow at each struct on the way to it."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, kind.storage_type)
    elif types.is_struct(kind):
        for index, field in enumerate(kind):
            for leaf, path in _leaves(f"{name}/{field.name}", field.type):
                yield leaf, (index, *path)
    elif types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        yield from _leaves(name, kind.value_type)
    elif isinstance(kind, _LISTS):
        yield from _leaves(name, kind.field(0).type)
    else:
        yield name, ()


def _bits(buffer: Any, offset: int, count: int) -> Array:
    data = np.frombuffer(buffer, np.uint8)[offset // 8 : (offset + count + 7) // 8]
    return np.unpackbits(data, bitorder="little")[offset % 8 :][:count].view(bool)


def _view(array: Any, index: int, dtype: Any, extra: int = 0) -> Array:
    if not len(array):
        return np.zeros(extra, dtype)
    size = np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[index], dtype, len(array) + extra, array.offset * size)


def _time_dtype(kind: Any) -> str | None:
    if types.is_timestamp(kind):
        return dtypes.time_name("datetime64", kind.unit, kind.tz)
    if types.is_date(kind):
        return "datetime64[D]" if types.is_date32(kind) else "date64[ms]"
    if types.is_time(kind) or types.is_duration(kind):
        return dtypes.time_name("time" if types.is_time(kind) else "timedelta64", kind.unit)
    return None


def _column(array: Any, path: tuple[int, ...]) -> Column:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _extension(array, path)
    if types.is_null(kind):
        return Column(None, np.zeros(len(array), np.int64), (), np.zeros(len(array), bool))
    if types.is_struct(kind):
        return _field(array, path)
    if types.is_union(kind):
        raise unsupported(f"values of type {kind}")
    if types.is_run_end_encoded(kind):
        values, lengths = _runs(array)
        with errors_in(row=lambda run: lengths[:run].sum()):
            return _column(values, path).take(np.arange(len(values)).repeat(lengths))
    valid = _bits(array.buffers()[0], array.offset, len(array)) if array.null_count else None
    if types.is_dictionary(kind):
        if len(array.dictionary) > len(array) and not _is_view(kind.value_type):
            with contextlib.suppress(pa.ArrowNotImplementedError):  # for views at any depth
                return _column(array.dictionary_decode(), path)  # not all the dictionary each time
        codes = _view(array.indices, 1, str(kind.index_type)).astype(np.int64)
        entries = _column(array.dictionary, path)
        if valid is None:
            return entries.take(codes)
        if entries.valid is not None:
            valid[valid] = entries.valid[codes[valid]]
        return entries.take(codes[valid]).spread(valid)
    if isinstance(kind, _LISTS):
        return _lists(array, path, valid)
    return _flat(array, valid)


def _field(array: Any, path: tuple[int, ...]) -> Column:
    """Convert one field of a struct, null wherever the struct is."""
    field = array.field(path[0])
    if not array.null_count:
        return _column(field, path[1:])
    kind = getattr(field.type, "storage_type", field.type)
    if not (types.is_run_end_encoded(kind) or types.is_union(kind)):  # those have no bitmap
        alone = pa.StructArray.from_arrays([field], [""], mask=array.is_null())
        return _column(alone.flatten()[0], path[1:])
    valid = _bits(array.buffers()[0], array.offset, len(array))
    column = _column(field, path[1:])
    valid = valid if column.valid is None else valid & column.valid
    return column.take(np.flatnonzero(valid)).spread(valid)


def _runs(array: Any) -> tuple[Any, Array]:
    """Return the value and the length of each run in a slice of a run-end encoded array."""
    first, count = array.find_physical_offset(), array.find_physical_length()
    ends = _view(array.run_ends, 1, str(array.type.run_end_type))[first : first + count]
    ends = (ends.astype(np.int64) - array.offset).clip(max=len(array))
    return array.values[first : first + count], np.diff(ends, prepend=0)


def _is_view(kind: Any) -> bool:
    return bool(types.is_string_view(kind) or types.is_binary_view(kind))


def _extension(array: Any, path: tuple[int, ...]) -> Column:
    kind = array.type
    if kind.extension_name.startswith("pandas."):  # periods and intervals
        raise unsupported(f"values of type {kind}")
    column = _column(array.storage, path)
    if kind.extension_name == "arrow.bool8":
        return column.replace(dtype="bool", values=column.values != 0)
    if not isinstance(kind, pa.FixedShapeTensorType):
        return column
    values = column.values.reshape(len(column), *kind.shape)
    order = [0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))]
    return column.replace(values=values.transpose(order))


def _lists(array: Any, path: tuple[int, ...], valid: Array | None) -> Column:
    kind = array.type
    if types.is_map(kind):
        array = array.view(pa.list_(kind.field(0)))
    if types.is_fixed_size_list(kind):
        lengths = np.full(len(array), kind.list_size)
    elif isinstance(kind, _LIST_VIEWS):
        lengths = _view(array, 2, np.int32 if types.is_list_view(kind) else np.int64)
    else:
        lengths = np.diff(_view(array, 1, np.int64 if types.is_large_list(kind) else np.int32, 1))
    splits = splits_from(lengths if valid is None else lengths * valid)
    items = array.flatten()  # without whatever lies under null rows
    column = as_lists(lambda: _column(items, path), splits, valid)
    if not types.is_fixed_size_list(kind) or len(column.splits) > 1:
        return column
    return folded(column, lengths, valid, (kind.list_size, *column.values.shape[1:]))


def _flat(array: Any, valid: Array | None) -> Column:
    kind = array.type
    if types.is_boolean(kind):
        values: Any = _bits(array.buffers()[1], array.offset, len(array)) if len(array) else []
        return Column("bool", np.asarray(values, bool), (), valid)
    if name := _PLAIN.get(str(kind)):
        return Column(name, _view(array, 1, name), (), valid)
    if name := _time_dtype(kind):
        counts = _view(array, 1, f"i{kind.bit_width // 8}").astype(np.int64, copy=False)
        return Column(name, counts.view(dtypes.storage(name)), (), valid)
    if types.is_decimal(kind):
        return _flat(array.cast(pa.large_string()), valid).replace(dtype=dtypes.DECIMAL)
    name = "string" if "string" in str(kind) else "bytes"
    if _is_view(kind) or types.is_fixed_size_binary(kind):
        return _flat(array.cast(pa.large_binary()), valid).replace(dtype=name)
    if str(kind) not in ("string", "binary", "large_string", "large_binary"):
        raise unsupported(f"values of type {kind}")
    offsets = _view(array, 1, np.int64 if "large" in str(kind) else np.int32, 1)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
    return Column(name, spans.spans_between(data, offsets, valid), (), valid, data)


def arrow_nbytes(array: Any) -> int:
    """Estimate a slice's size. For some types, `nbytes` would count all of a shared buffer."""
    if isinstance(array, pa.ChunkedArray):
        return sum(map(arrow_nbytes, array.chunks))
    kind = array.type
    if _is_view(kind):
        return int(_view(array, 1, "V16").view(np.uint32)[::4].sum()) + 4 * len(array)
    if types.is_dictionary(kind):
        entries = array.dictionary[:1024]
        return len(array) * (4 + arrow_nbytes(entries) // max(len(entries), 1))
    if types.is_struct(kind):
        return sum(arrow_nbytes(array.field(index)) for index in range(kind.num_fields))
    if types.is_run_end_encoded(kind):
        values, _ = _runs(array)
        return len(array) * (arrow_nbytes(values) // max(len(values), 1))
    if isinstance(kind, pa.BaseExtensionType):
        return arrow_nbytes(array.storage)
    if types.is_union(kind):
        return 8 * len(array)
    if isinstance(kind, _LISTS) and not types.is_map(kind):
        return arrow_nbytes(array.flatten()) + 4 * len(array)
    return max(int(array.nbytes), 4 * len(array))
