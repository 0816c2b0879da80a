"""Convert a column of any library into parts."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import collect, spans
from tfrio.columns import from_python
from tfrio.columns.column import Column, Part, Parts, errors_in
from tfrio.columns.to_numpy import object_array, to_numpy, to_rows
from tfrio.errors import RowError
from tfrio.schema.ragged import Ragged
from tfrio.system import is_instance


class Collected(NamedTuple):
    """One name's values in some records."""

    parts: list[Part]
    rows: int

    def to_numpy(self) -> Any:
        """Return an array or `Ragged` if the values have one type, and otherwise objects."""
        if len({part.column.dtype for part in self.parts} - {None}) == 1:
            with contextlib.suppress(RowError):
                return to_numpy(from_python.unified(self.parts, self.rows))
        rows = object_array([None] * self.rows)
        for at, column in self.parts:
            rows[slice(None) if at is None else at] = object_array(to_rows(column))
        return rows


class Unreadable:
    """Stands for a column whose memory cannot be trusted. It is an error only if it is used."""

    def __init__(self, length: int, problem: str) -> None:
        self.shape, self.problem = (length,), problem

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Unreadable:
        return self


def _validated(column: Any, array: Any) -> Any:
    """Return the column if its Arrow array is sound. Arrow checks nothing that it imports."""
    if error := arrow_error(array):
        problem = (
            f"the Arrow array is not valid ({error}). polars before 1.43.2 exports sliced columns "
            "that way; upgrade the library that made it"
        )
        return Unreadable(len(array), problem)
    return column


def arrow_error(data: Any) -> Exception | None:
    """Return what is wrong with the layout of an Arrow array or table, if anything is."""
    try:
        data.validate()
    except (ValueError, IndexError) as error:
        return error
    return None


def _from_polars(series: Any) -> Any:
    import pyarrow as pa

    polars = sys.modules["polars"]
    if str(series.dtype) in ("Int128", "UInt128"):  # Arrow has no such integers
        narrow = series.cast(polars.Int64, strict=False)
        series = narrow if narrow.null_count() == series.null_count() else series
    if series.dtype == polars.Object:
        return series.to_list()
    try:
        array = pa.chunked_array(series)
    except pa.ArrowInvalid as error:
        if "Int128" in str(series.dtype):
            return series.to_list()
        return Unreadable(len(series), f"Arrow cannot take values of {series.dtype}: {error}")
    return _validated(array, array)


def is_arrow_array(column: object) -> bool:
    """Return whether this is an Arrow array, chunked or not."""
    return is_instance(column, "pyarrow", "Array", "ChunkedArray")


def positional(column: Any) -> Any:
    """Return the column as something that slices by position, with no copy."""
    if type(column) is np.ndarray:
        return column
    if is_instance(column, "pandas", "Series", "Index"):
        from tfrio.columns.from_pandas import backing_array

        column = backing_array(column)
    if is_instance(column, "pandas.arrays", "ArrowExtensionArray"):
        return _validated(column, column.__arrow_array__())
    if is_arrow_array(column):
        return _validated(column, column)
    if is_instance(column, "polars", "Series"):
        return _from_polars(column)
    if is_instance(column, "pandas", "DataFrame"):
        return column.to_numpy()
    return column


def to_parts(name: str, column: Any) -> Parts:
    """Convert a slice of a positional column into one feature, or a struct's leaves."""
    if isinstance(column, Column):
        return {name: [Part(None, column)]}
    if isinstance(column, Collected):
        return {name: column.parts}
    with errors_in(name or None):
        column = _as_array(column)
        if isinstance(column, Unreadable):
            raise RowError(column.problem)
        if is_arrow_array(column):
            from tfrio.columns.from_arrow import arrow_parts

            return arrow_parts(name, column)
        if isinstance(column, Ragged):
            return {name: [Part(None, from_python.objects_column(column))]}
        if not isinstance(column, np.ndarray):
            return from_python.values_parts(name, column)
        if column.dtype.names:
            return joined({f"{name}/{field}": column[field] for field in column.dtype.names})
        if column.dtype.kind not in from_python.OBJECT_KINDS:
            return {name: [Part(None, from_python.array_column(column))]}
        if not len(column) and column.dtype != object:
            return {name: [Part(None, Column("string", np.zeros(column.shape, spans.SPAN)))]}
        rows = column.tolist()
        if is_instance(column, "numpy.ma", "MaskedArray") and column.ndim > 1:
            whole: Any = np.ma.getmaskarray(column).reshape(len(column), -1).all(axis=1)
            rows = [None if null else row for null, row in zip(whole, rows)]
        return from_python.values_parts(name, rows)


def _as_array(column: Any) -> Any:
    """Convert another library's array to NumPy or Arrow. Leave anything else as it is."""
    if isinstance(column, np.ndarray) or not hasattr(column, "__array__") or is_arrow_array(column):
        return column
    if is_instance(column, "pandas.api.extensions", "ExtensionArray"):
        from tfrio.columns.from_pandas import extension_values

        return extension_values(column)
    try:
        return np.asarray(column)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RowError(f"cannot take the column as a NumPy array: {error}") from None


def sliceable(data: Any) -> Any:
    """Convert a column of any library to a list, a `Ragged`, or a NumPy or Arrow array."""
    column = positional(data)
    if isinstance(column, np.ndarray | Ragged) or is_arrow_array(column):
        return column
    is_one_array = hasattr(column, "__arrow_c_array__")
    if is_one_array or hasattr(column, "__arrow_c_stream__"):
        import pyarrow as pa

        return pa.array(column) if is_one_array else pa.chunked_array(column)
    return _as_array(column) if hasattr(column, "__array__") else column[:]


def leaf_parts(column: Any) -> list[Part] | None:
    """Convert a column with no name into parts. Return None if it holds structs."""
    found = to_parts("", column)
    return found[""] if list(found) == [""] else None


def to_column(data: Any) -> Column:
    """Convert a column of any library to a `Column`. Raise RowError if its values share no type."""
    if isinstance(data, Column):
        return data
    if isinstance(data, Collected):
        return from_python.unified(data.parts, data.rows)
    is_single = isinstance(data, str | bytes | Mapping) or getattr(data, "shape", None) == ()
    if is_single or not hasattr(data, "__getitem__"):
        raise RowError(f"expected a column, with a value for each row, not {type(data).__name__}")
    column = sliceable(data)
    parts = leaf_parts(column)
    if parts is None:
        raise RowError("expected a column of plain values or lists, but it holds structs")
    return from_python.unified(parts, len(column))


def with_declared_shape(column: Column, data: Any) -> Column:
    """Give the column that was made from `data` the dimensions that the type of `data` declares.

    Conversion turns lists that all have one length into a dimension. This undoes that, so that the
    result's layout does not depend on the values.
    """
    if is_arrow_array(data):
        from tfrio.columns.from_arrow import list_depth

        return column.loosened(list_depth(data.type))
    if isinstance(data, np.ndarray) and data.ndim > 1 and not data.size:
        return column.replace(values=column.values.reshape(data.shape), splits=())
    if isinstance(data, Ragged | np.ndarray) and len(data.shape) > 1:
        return column.loosened(data.shape.count(None))
    return column.loosened(len(column.shape))


def joined(columns: Mapping[str, Any]) -> Parts:
    """Convert several columns into parts. Their leaves must not share a name."""
    found: Parts = {}
    for name, column in columns.items():
        for leaf, parts in to_parts(name, column).items():
            if leaf in found:
                problem = "the name is used twice: a struct's fields are named parent/child"
                raise RowError(problem, 0, leaf)
            found[leaf] = parts
    return found


def value_nbytes(value: Any, depth: int = 0) -> int:
    """Estimate the size of a Python value."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, list | tuple) and value and depth < 8:
        return len(value) * value_nbytes(value[0], depth + 1)
    if isinstance(value, dict) and depth < 8:
        return sum(value_nbytes(item, depth + 1) for item in value.values())
    if is_instance(value, "PIL.Image", "Image"):
        return int(value.width * value.height)
    size = getattr(value, "nbytes", 8)
    return size if isinstance(size, int) else 8


def row_width(column: Any) -> int | None:
    """Return the bytes that each row takes to encode, or None if that varies."""
    dtype, shape = getattr(column, "dtype", None), getattr(column, "shape", None)
    if shape is None or None in tuple(shape) or getattr(dtype, "kind", "") in ("O", "T"):
        return None
    return int(math.prod(shape[1:])) * max(getattr(dtype, "itemsize", 8), 4)


def flat_arrow_arrays(columns: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Pick out the Arrow arrays of plain numbers, times and strings, those in pandas included."""
    if not columns or "pyarrow" not in sys.modules:
        return {}
    import pyarrow as pa

    strings = {pa.string().id, pa.large_string().id, pa.binary().id, pa.large_binary().id}
    flat = {}
    for name, column in columns:
        if not isinstance(column, (pa.ChunkedArray, pa.Array)):
            if not is_instance(column, "pandas.arrays", "ArrowExtensionArray"):
                continue
            column = column.__arrow_array__()
        if column.type.id in strings or pa.types.is_primitive(column.type):
            flat[name] = column
    return flat


def arrow_width(array: Any) -> int | None:
    """Return the bytes that each row of a flat Arrow array takes, or None for strings."""
    try:
        return max(int(array.type.bit_width) // 8, 4)
    except ValueError:
        return None


def slice_nbytes(column: Any, start: int, stop: int) -> int:
    """Estimate the size of some rows, in a column whose rows vary."""
    if isinstance(column, Ragged):
        items = int(column.row_splits[stop] - column.row_splits[start])
        return items * (row_width(column.values) or 64)
    if is_instance(column, "pandas.arrays", "ArrowExtensionArray"):
        column = column.__arrow_array__()
    if is_arrow_array(column):
        from tfrio.columns.from_arrow import arrow_nbytes

        return arrow_nbytes(column[start:stop])
    if isinstance(column, list | tuple | np.ndarray):  # a sample could miss the few large values
        return collect.values_nbytes(column[start:stop], value_nbytes)
    sample = range(start, stop, (stop - start) // 8 + 1)
    sizes = [value_nbytes(next(iter(column[row : row + 1]))) for row in sample]
    return sum(sizes) * (stop - start) // len(sizes)
