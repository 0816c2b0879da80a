"""Convert columns between dtypes, and refuse to change an integer or a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array


def cast(column: Column, dtype: str, *, exact: bool = False) -> Column:
    """Convert a column to another dtype. Raises RowError for a value that does not fit.

    Floats are rounded to a narrower float, unless `exact` is set.
    """
    source = column.dtype
    if source == dtype:
        return column
    if source is None or not column.values.size or is_all_null(column):
        values = np.zeros(column.values.shape, dtypes.storage(dtype))
    elif source == dtypes.DECIMAL and dtype not in dtypes.TEXT:
        return cast(_parse_decimals(column, dtype), dtype, exact=exact)
    elif column.is_spans != (dtype in dtypes.TEXT):
        raise _refusal(column, dtype)
    elif column.is_spans:
        values = column.values
        position = spans.first_invalid_utf8(values.ravel()) if source == "bytes" else -1
        if position >= 0:
            problem = "the value is not UTF-8 text; state the feature as 'bytes' in schema="
            raise RowError(problem, column.row_of(position))
    elif dtypes.is_time(source) or dtypes.is_time(dtype):
        values = _cast_time(column, source, dtype)
    else:
        values = _cast_numbers(column, source, dtype, exact)
    return column.replace(dtype=dtype, values=values)


def first_valid_row(column: Column) -> int:
    """Return the first row that is not null, or 0."""
    return 0 if column.valid is None or not len(column) else int(column.valid.argmax())


def first_valid_position(column: Column) -> int | None:
    """Return the flat position of the first value that is not a null row's filler, or None."""
    if column.dtype is None or not column.values.size or is_all_null(column):
        return None
    return 0 if column.splits else first_valid_row(column) * column.width


def refuse_where(column: Column, bad: Array, problem: str) -> None:
    """Raise for the first value marked in `bad`, passing over the filler of null rows."""
    if column.valid is not None and not column.splits:
        bad = bad & column.valid.reshape((-1,) + (1,) * (bad.ndim - 1))
    if bad.any():
        position = int(bad.argmax())
        raise RowError(f"{column.values.flat[position]} {problem}", column.row_of(position))


def is_all_null(column: Column) -> bool:
    """Return whether no row has a value, as in a column with no rows."""
    return not (len(column) if column.valid is None else column.valid.any())


def _refusal(column: Column, dtype: str) -> RowError:
    problem = f"expected {dtype}, got {column.dtype}; convert the values, or correct schema="
    return RowError(problem, column.row_of(0) if column.splits else first_valid_row(column))


def _parse_decimals(column: Column, dtype: str) -> Column:
    import decimal

    texts = spans.to_objects(np.ascontiguousarray(column.values), True)
    numbers = [decimal.Decimal(text or 0) for text in texts]
    if dtype in dtypes.FLOATS:
        values = np.array([float(number) for number in numbers])
        return column.replace(dtype="float64", values=values.reshape(column.values.shape))
    for position, number in enumerate(numbers):
        if not number.is_finite() or number != int(number) or not -(2**63) <= number < 2**63:
            raise RowError(f"{number} does not fit {dtype}", column.row_of(position))
    values = np.array([int(number) for number in numbers], np.int64)
    return column.replace(dtype="int64", values=values.reshape(column.values.shape))


def _cast_time(column: Column, source: str, dtype: str) -> Array:
    target = dtypes.storage(dtype)
    if source in dtypes.INTEGERS:
        return cast(column, "int64").values.view(target)
    if dtype in dtypes.INTEGERS:
        counts = column.replace(dtype="int64", values=column.values.view(np.int64))
        return cast(counts, dtype).values
    if column.values.dtype.kind != target.kind:
        raise _refusal(column, dtype)
    try:
        values = column.values.astype(target)
    except OverflowError:
        raise RowError(f"a value is out of the range of {dtype}") from None
    changed = (values.astype(column.values.dtype) != column.values) & ~np.isnat(column.values)
    refuse_where(column, changed, f"does not fit {dtype}")
    return values


def _cast_numbers(column: Column, source: str, dtype: str, exact: bool) -> Array:
    given, target = column.values, dtypes.storage(dtype)
    if source in dtypes.COMPLEX and dtype not in dtypes.COMPLEX:
        raise _refusal(column, dtype)
    if source == "bfloat16":
        given = given.astype(np.float32)
    with np.errstate(all="ignore"):
        values = given.astype(target)
        if dtype in dtypes.INTEGERS:
            changed = _outside(given, target) | (values != given)
        elif source in dtypes.INTEGERS:
            wide = np.real(values).astype(np.float64)
            changed = _outside(wide, given.dtype) | (wide.astype(given.dtype) != given)
        else:
            changed = np.isfinite(given) & ((values != given) if exact else ~np.isfinite(values))
    refuse_where(column, changed, f"does not fit {dtype}; state a wider type in schema=")
    return values


def _outside(values: Array, integer: np.dtype[Any]) -> Array:
    low, high = (0, 1) if integer.kind == "b" else (np.iinfo(integer).min, np.iinfo(integer).max)
    if values.dtype.kind == "b":
        return np.zeros(values.shape, bool)
    if values.dtype.kind != "f":
        return np.asarray((values < low) | (values > high))
    # The greatest int64 has no float, but the number after it has.
    wide = values.astype(np.float64, copy=False)
    return np.asarray(~((wide >= float(low)) & (wide < float(high + 1))))
