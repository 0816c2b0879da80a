"""Convert NumPy arrays and `Ragged` to columns, with no copy where the encoder needs none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import is_instance

NULL_IN_LIST = "a list holds a null; only a whole value can be null, so fill it or leave it out"


def unsupported(what: object, row: int = 0) -> RowError:
    """Make the error for a type that has no stored form."""
    return RowError(
        f"cannot store {what}; use numbers, text, bytes, times, or arrays, lists or dicts of them, "
        "or leave the feature out with columns=",
        row,
    )


def is_masked(array: object) -> bool:
    """Detect a masked array, without importing `np.ma`, which is slow."""
    return is_instance(array, "numpy.ma", "MaskedArray")


def holds_objects(array: Array) -> bool:
    """Return whether the values have to be looked at one by one, as Python objects."""
    return array.dtype.kind in "OUT"


def array_column(array: Array) -> Column:
    """Convert an array of numbers, times or fixed-width bytes. Masked rows and NaT are null."""
    nulls = np.ma.getmaskarray(array) if is_masked(array) else None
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
    try:
        column = items()
        if column.valid is not None and not column.valid.all():
            raise RowError(NULL_IN_LIST, int(column.valid.argmin()))
    except RowError as error:
        row = int(np.searchsorted(splits, error.row, "right")) - 1
        raise RowError(error.problem, min(row, len(splits) - 2), error.feature) from None
    column = column.tightened()
    return column.replace(splits=(splits, *column.splits), valid=valid)


def ragged_column(ragged: Ragged, convert: Callable[[Any], Column]) -> Column:
    """Convert a `Ragged`, whose flat values `convert` turns into a column."""
    valid = None if ragged.mask is None or not ragged.mask.any() else ~ragged.mask
    if valid is not None and ragged.lengths[~valid].any():
        kept = ragged[valid]
        return ragged_column(Ragged(kept.values, kept.row_splits), convert).spread(valid)
    splits = np.ascontiguousarray(ragged.row_splits)
    return as_lists(lambda: convert(ragged.values), splits, valid)
