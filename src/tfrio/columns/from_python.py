"""Convert NumPy arrays, Python values and PIL images to columns.

Arrays of numbers are not copied. The native collector takes common Python types, and calls
`_simplify` for the rest.
"""

from __future__ import annotations

import contextlib
import datetime
import io
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import collect, spans
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, Part, Parts, concat, errors_in, merge, text_column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, Ragged, row_in, splits_from
from tfrio.system import ProcessLock, is_instance

COLLECTION_ERRORS = (RowError, ValueError, TypeError, OverflowError, RecursionError)
NULL_IN_LIST = "a list holds a null; only a whole value can be null, so fill it or leave it out"
OBJECT_KINDS = "OUT"  # of arrays whose values are looked at one by one, as Python objects
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
# One image may stand in many rows, and threads must not move its file's position at once.
_image_lock = ProcessLock()


def unsupported(what: object, row: int = 0) -> RowError:
    """Make the error for a type that has no stored form."""
    return RowError(
        f"cannot store {what}; use numbers, text, bytes, times, or arrays, lists or dicts of them, "
        "or leave the feature out with columns=",
        row,
    )


def array_column(array: Array) -> Column:
    """Convert an array of numbers, times or fixed-width bytes. Masked rows and NaT are null."""
    # `np.ma` is slow to import, so it is not touched unless it is in use.
    nulls = np.ma.getmaskarray(array) if is_instance(array, "numpy.ma", "MaskedArray") else None
    array = np.asarray(array)
    name = dtypes.name_of(array.dtype.newbyteorder("="))
    owners = None
    if array.dtype.kind == "S" or (name is None and array.dtype.kind == "V"):
        name, owners = "bytes", np.ascontiguousarray(array)
        starts = np.arange(array.size) * array.itemsize
        # NumPy pads "S" values with NULs, which are not part of them; "V" keeps every byte.
        sizes = np.char.str_len(owners).ravel() if array.dtype.kind == "S" else array.itemsize
        data = owners.reshape(-1).view(np.uint8)
        values = spans.spans_in(data, starts, starts + sizes).reshape(array.shape)
    elif name is None:
        raise unsupported(f"values of dtype {array.dtype}")
    else:
        values = array.astype(dtypes.storage(name), copy=False)
    if values.dtype.kind in "mM":
        nulls = np.isnat(values) if nulls is None else nulls | np.isnat(values)
    if nulls is None or not nulls.any():
        return Column(name, values, owners=owners)
    nulls = nulls.reshape(len(nulls), -1)
    whole = np.asarray(nulls.all(axis=1))
    if (partly := nulls.any(axis=1) & ~whole).any():
        raise RowError(NULL_IN_LIST, int(partly.argmax()))
    return Column(name, values, (), ~whole, owners)


def as_lists(items: Callable[[], Column], splits: Array, valid: Array | None) -> Column:
    """Group a column's rows into lists. An error about an item names the list that holds it."""
    with errors_in(row=lambda item: min(row_in(splits, item), len(splits) - 2)):
        column = items()
        if column.valid is not None and not column.valid.all():
            raise RowError(NULL_IN_LIST, int(column.valid.argmin()))
    column = column.tightened()
    return column.replace(splits=(splits, *column.splits), valid=valid)


class _Deferred:
    """A value that the collector cannot copy, held as a column of one row."""

    __slots__ = ("column", "nbytes")

    def __init__(self, column: Column) -> None:
        self.column = column
        self.nbytes = 256 + int(column.row_nbytes()[0] if column.is_spans else column.values.nbytes)


def new_collector(pixels: Collection[str] = ()) -> collect.Collector:
    """Make a collector of records or values, for `take_parts` to empty.

    Args:
        pixels: The names whose PIL images are compressed later, and so need not be made files.
    """

    def simplify(value: Any) -> Any:
        return _simplify(as_pixels(value) if collector.key in pixels else value)

    collector = collect.Collector(simplify if pixels else _simplify, _Deferred)
    return collector


def failure(collector: collect.Collector, error: Exception) -> RowError:
    """Turn what the collector raised into an error about the row and the name it had reached."""
    problem = error.problem if isinstance(error, RowError) else str(error)
    if isinstance(error, UnicodeEncodeError):
        problem = f"{reprlib.repr(error.object)} has no UTF-8 form, since it has lone surrogates"
    if isinstance(error, RecursionError):
        problem = "the value is nested too deeply, or holds itself"
    return RowError(problem, collector.rows, collector.key)


def take_parts(collector: collect.Collector) -> Parts:
    """Empty the collector, and return each name's values."""
    count = collector.rows
    return {name: _bucket_parts(buckets, count) for name, buckets in collector.take().items()}


def _bucket_parts(buckets: list[tuple[Any, ...]], count: int) -> list[Part]:
    parts = []
    for dtype, inner, rows, lengths, values, objects in buckets:
        name = dtype if dtype is None or type(dtype) is str else dtypes.name_of(dtype)
        if name == "other":
            groups: dict[Any, list[int]] = {}
            for index, value in enumerate(objects):
                groups.setdefault((value.column.dtype, value.column.shape), []).append(index)
            for members in groups.values():
                column = concat([objects[index].column for index in members])
                parts.append(Part(None if len(members) == count else rows[members], column))
            continue
        if name is None and dtype is not None:
            raise unsupported(f"values of dtype {dtype}", rows[0])
        splits: tuple[Array, ...] = ()
        if inner is not None and values.ndim == 1:  # the lists differ in length, or are empty
            splits = (splits_from(lengths),)
            values = values.reshape(splits[0][-1], *inner)
        column = Column(name, values, splits, None, objects)
        parts.append(Part(None if len(rows) == count else rows, column))
    return parts


def values_parts(name: str, values: Iterable[Any]) -> Parts:
    """Convert Python values to one feature, or to a feature for each struct leaf."""
    collector = new_collector()
    try:
        collector.add_values(name, values)
    except COLLECTION_ERRORS as error:
        raise failure(collector, error) from None
    parts = take_parts(collector) or {name: []}
    # A null under a struct's name makes no feature.
    structs = {leaf.rpartition("/")[0] for leaf in parts if "/" in leaf}
    return {leaf: found for leaf, found in parts.items() if found or leaf not in structs}


def unified(parts: Sequence[Part], count: int) -> Column:
    """Join parts in a dtype and shape that hold them all. Raises RowError if none does."""
    if not parts:
        return Column(None, np.zeros(count, np.int64), (), np.zeros(count, bool))
    if len(parts) == 1:
        return merge(parts, count)
    typed = [part for part in parts if part.column.dtype is not None]
    dtype = typed[0].column.dtype if typed else None
    for part in typed:
        wider = dtypes.widen(str(dtype), str(part.column.dtype))
        if wider is None:
            raise RowError(f"the values mix {dtype} and {part.column.dtype}", part.row(0))
        dtype = wider
    if dtype == "float64" and all(part.column.dtype in dtypes.INTEGERS for part in typed):
        dtype = "uint64"  # NumPy would make floats of int64 and uint64 together
    columns = [part.column if dtype is None else cast(part.column, dtype) for part in parts]
    if len({column.shape for column in columns}) > 1:
        columns = _with_one_shape(columns, parts)
    return merge([Part(part.rows, column) for part, column in zip(parts, columns)], count)


def _depth(column: Column) -> int:
    """Return a row's rank, or with no values, the depth of the empty lists."""
    if column.values.size:
        return len(column.shape)
    return len(column.splits) + int(column.values.shape.index(0))


def _with_one_shape(columns: list[Column], parts: Sequence[Part]) -> list[Column]:
    """Let dimensions vary, down to the last in which the columns differ."""
    filled = [column for column in columns if column.values.size] or [max(columns, key=_depth)]
    rank = len(filled[0].shape)
    for column, part in zip(columns, parts):
        depth = _depth(column)
        if not column.shape or depth > rank or (column.values.size and depth < rank):
            raise RowError("the values are lists of different depths", part.row(0))
    levels = max(
        axis + 1
        for axis in range(rank)
        if not axis or {column.shape[axis] for column in filled} != {filled[0].shape[axis] or -1}
    )
    levels = max([levels, *(_depth(column) for column in columns if not column.values.size)])
    inner: Any = filled[0].shape[levels:]
    result = []
    for column in columns:
        column = column.loosened(levels)
        if not column.values.size:
            column = column.replace(values=column.values.reshape(len(column.values), *inner))
        result.append(column)
    return result


def objects_column(values: Any) -> Column:
    """Convert an array, a `Ragged` or a list of plain values to one column."""
    if isinstance(values, Ragged):
        valid = None if values.mask is None or not values.mask.any() else ~values.mask
        if valid is not None and values.lengths[~valid].any():  # null rows that hold values
            return objects_column(values[valid]).spread(valid)
        splits = np.ascontiguousarray(values.row_splits)
        return as_lists(lambda: objects_column(values.values), splits, valid)
    if isinstance(values, np.ndarray) and values.dtype.kind not in OBJECT_KINDS:
        return array_column(values)
    found = values_parts("", values.tolist() if isinstance(values, np.ndarray) else values)
    if list(found) != [""]:
        raise unsupported("lists that mix dicts with other values")
    return unified(found[""], len(values))


def is_null(value: object) -> bool:
    """Detect None, and what NumPy or pandas has in its place. NaN is not null."""
    return (
        value is None
        or is_instance(value, "pandas.api.typing", "NAType", "NaTType")
        or is_instance(value, "numpy.ma.core", "MaskedConstant")
    )


def _simplify(value: Any) -> Any:
    """Convert a value to a type that the collector knows."""
    if is_null(value):
        return None
    if isinstance(value, list | tuple | range | Ragged):
        return _simplify_list(list(value))
    if isinstance(value, np.ndarray | np.generic | complex):
        return _simplify_array(np.asanyarray(value))
    if isinstance(value, datetime.date | datetime.timedelta | datetime.time):
        return _Deferred(_time_column(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise RowError(f"{value} does not fit in 64 bits; store it as text")
        return np.uint64(value) if value >= 2**63 else int(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if is_instance(value, "decimal", "Decimal"):
        return _Deferred(text_column(dtypes.DECIMAL, [str(value).encode()]))
    if is_instance(value, "pyarrow", "Scalar"):
        return _simplify_plain(value.as_py())
    if is_instance(value, "PIL.Image", "Image"):
        data = _file_of(value)
        return _Deferred(Column("bytes", spans.span_of(data), owners=_MadeFile(data)))
    if hasattr(value, "__array__"):
        return _simplify_array(np.asarray(value))
    raise unsupported(f"a value of type {type(value).__name__}")


def _simplify_plain(value: Any) -> Any:
    return value if isinstance(value, str | bytes | float | bool) else _simplify(value)


def _simplify_array(array: Array) -> Any:
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in OBJECT_KINDS:
        return _simplify_plain(array.tolist())
    column = array_column(array.copy()[None])
    if column.valid is not None:
        return None
    return column.values[0, ...] if column.values.dtype.kind in "biufc" else _Deferred(column)


def _simplify_list(items: Sequence[Any]) -> Any:
    if len(items) and isinstance(items[0], Mapping):
        if not all(isinstance(item, Mapping) for item in items):
            raise RowError(NULL_IN_LIST if None in items else "the list mixes types")
        names = dict.fromkeys(name for item in items for name in item)
        return {name: [item.get(name) for item in items] for name in names}
    if len(items) and type(items[0]) in (list, tuple):
        with contextlib.suppress(ValueError, OverflowError):  # the lengths differ
            array = np.array(items)
            # Integers too large for int64 would have become floats.
            kind = array.dtype.kind
            if array.size and (kind in "bi" or (kind == "f" and not (abs(array) >= 2**53).any())):
                return array
    column = as_lists(lambda: objects_column(items), np.array([0, len(items)]), None)
    column = column.tightened()
    if column.splits or column.values.dtype.kind not in "biufc":
        return _Deferred(column)
    return column.values[0]


def _time_column(value: Any) -> Column:
    unit = "ns" if getattr(value, "unit", None) == "ns" else "us"
    if isinstance(value, datetime.datetime):
        name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
        # A bare offset may differ from one value to the next, and a feature has one zone.
        zone = None if value.utcoffset() is None else name if isinstance(name, str) else "UTC"
        dtype = dtypes.time_name("datetime64", unit, zone)
        if unit == "ns":
            count = value.value  # type: ignore[attr-defined]
        else:
            count = (value - (_EPOCH if zone else _EPOCH.replace(tzinfo=None))) // _MICROSECOND
    elif isinstance(value, datetime.date):
        dtype, count = "datetime64[D]", (value - _EPOCH.date()).days
    elif isinstance(value, datetime.timedelta):
        dtype = f"timedelta64[{unit}]"
        count = value.value if unit == "ns" else value // _MICROSECOND  # type: ignore[attr-defined]
    elif value.tzinfo is not None:
        raise unsupported("a time of day with a zone")
    else:
        seconds = (value.hour * 60 + value.minute) * 60 + value.second
        dtype, count = "time[us]", seconds * 10**6 + value.microsecond
    return Column(dtype, np.array([count], np.int64).view(dtypes.storage(dtype)))


class _MadeFile(NamedTuple):
    """The owner of bytes whose format the user did not choose, so an encoding may change it."""

    data: bytes


def as_pixels(value: Any) -> Any:
    """Replace a PIL image, or a list of them, by arrays, if those say all that it does."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(is_instance(each, "PIL.Image", "Image") for each in items):
        return value
    # An image that still has tiles to load may be written as its own file.
    are_plain = not any(
        getattr(each, "tile", None) or "transparency" in each.info for each in items
    )
    if not are_plain or {each.mode for each in items} not in ({"L"}, {"RGB"}, {"RGBA"}):
        return value
    arrays = [np.atleast_3d(each) for each in items]
    return arrays if items is value else arrays[0]


def made_files(owners: object) -> Iterator[bytes]:
    """Yield the files among a column's owners that came as PIL images."""
    if isinstance(owners, _MadeFile):
        yield owners.data
    elif isinstance(owners, list):
        for each in owners:
            yield from made_files(each)


def _file_of(image: Any) -> bytes:
    """Return an image's own file, if it has not been loaded and so cannot have been changed.

    Otherwise encode it without loss: as PNG, or as TIFF for a mode such as CMYK or float.
    """
    try:
        with _image_lock:
            file = getattr(image, "fp", None)
            if file is not None and _is_untouched(image):
                file.seek(0)
                return bytes(file.read())
            copy = image.copy()
        encoded = io.BytesIO()
        copy.save(encoded, "PNG" if copy.mode in _PNG_MODES else "TIFF")
    # Pillow finds that a lazily opened file has been closed by an assertion.
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        raise RowError(f"cannot read the PIL image; is it damaged or closed? {error}") from None
    return encoded.getvalue()


def _is_untouched(image: Any) -> bool:
    # Loading empties `tile`, and `draft` sets `decoderconfig`.
    is_lazy = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    is_still = not getattr(image, "is_animated", False)
    return bool(is_lazy) and is_still and image.format in ("JPEG", "PNG")
