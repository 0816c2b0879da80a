"""Columns as users see them in NumPy: arrays, masked arrays, `Ragged`, and single rows."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column
from tfrio.schema.ragged import Array, Ragged, masked_rows


def object_array(items: list[Any]) -> Array:
    """A one-dimensional array of these objects, even if they are arrays themselves."""
    return np.fromiter(items, object, len(items))


def plain_values(column: Column) -> Array:
    """The values, with str or bytes objects in place of spans."""
    if not column.is_spans:
        return column.values
    strings = spans.to_objects(np.ascontiguousarray(column.values), column.dtype != "bytes")
    return object_array(strings).reshape(column.values.shape)


def detached(column: Column) -> Column:
    """The column with no spans, so that it no longer holds on to the records it came from."""
    return column.replace(values=plain_values(column), owners=None) if column.is_spans else column


def to_numpy(column: Column, nullable: bool = False) -> Any:
    """An array or a `Ragged`; with a mask if there are nulls, or `nullable` says there may be."""
    values: Any = plain_values(column)
    nulls = None
    if column.valid is not None and not column.valid.all():
        nulls = ~column.valid
    elif nullable:
        nulls = np.zeros(len(column), bool)
    if not column.splits:
        return values if nulls is None else masked_rows(values, nulls)
    for splits in reversed(column.splits[1:]):
        values = Ragged(values, splits)
    return Ragged(values, column.splits[0], nulls)


def to_rows(column: Column) -> list[Any]:
    """Each row by itself, in memory of its own: a scalar, an array, a `Ragged`, or None."""
    values = plain_values(column)
    if len(column.splits) > 1:
        rows = list(to_numpy(column.replace(values=values, valid=None)))
    elif column.splits:
        splits = column.splits[0].tolist()
        rows = [values[start:stop].copy() for start, stop in itertools.pairwise(splits)]
    else:
        rows = [row.copy() for row in values] if values.ndim > 1 else list(values)
    if column.valid is not None:
        for row in np.flatnonzero(~column.valid).tolist():
            rows[row] = None
    return rows
