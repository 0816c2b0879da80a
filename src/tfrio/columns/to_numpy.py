"""Convert columns to what users get: arrays, masked arrays, `Ragged`, and single rows."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import BytesObjects, Column, text_column
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.ragged import Array, Ragged, Record, masked_rows

_HAS_NAN = (*dtypes.FLOATS, *dtypes.COMPLEX)


def object_array(items: list[Any]) -> Array:
    """Make a one-dimensional array of these objects, even if they are arrays themselves."""
    return np.fromiter(items, object, len(items))


def plain_values(column: Column) -> Array:
    """Return the values, with str or bytes objects in place of spans."""
    if not column.is_spans:
        return column.values
    values, is_text = np.ascontiguousarray(column.values), column.dtype != "bytes"
    made = column.owners
    if isinstance(made, BytesObjects) and not is_text and made.spans.tobytes() == values.tobytes():
        return made.objects.reshape(values.shape).copy()
    return spans.to_object_array(values, is_text).reshape(values.shape)


def detached(column: Column) -> Column:
    """Replace a column's spans by objects, so that it no longer keeps its records in memory."""
    if not column.is_spans:
        return column
    return Column(column.dtype, plain_values(column), column.splits, column.valid)


def attached(column: Column) -> Column:
    """Replace a column's str or bytes objects by spans."""
    values = column.values
    if values.dtype != object or column.dtype not in dtypes.TEXT:
        return column
    strings = [s.encode() if isinstance(s, str) else s for s in values.flat]
    text = text_column(column.dtype, strings)
    return column.replace(values=text.values.reshape(values.shape), owners=text.owners)


def to_numpy(column: Column, nullable: bool = False) -> Any:
    """Convert to an array or a `Ragged`, with a mask if there are nulls or it is `nullable`.

    Null floats are NaN under their mask, since PyTorch and `np.asarray` drop the mask.
    """
    values: Any = plain_values(column)
    nulls = None
    if column.valid is not None and not column.valid.all():
        nulls = ~column.valid
        if column.dtype in _HAS_NAN and not column.splits and values.dtype != object:
            values = values.copy()
            values[nulls] = np.nan
    elif nullable:
        nulls = np.zeros(len(column), bool)
    if not column.splits:
        return values if nulls is None else masked_rows(values, nulls)
    for splits in reversed(column.splits[1:]):
        values = Ragged(values, splits)
    return Ragged(values, column.splits[0], nulls)


def to_rows(column: Column) -> list[Any]:
    """Copy each row by itself: a scalar, an array, a `Ragged`, or None."""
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


def may_be_null(feature: Feature) -> bool:
    """Tell whether the feature's arrays are masked, in every batch alike."""
    return feature.nullable and feature.default is None


def to_arrays(columns: Mapping[str, Column], schema: Schema) -> Record:
    """Convert columns to a batch."""
    return {name: to_numpy(column, may_be_null(schema[name])) for name, column in columns.items()}
