"""Recover the features that `to_arrow()` and `to_pandas()` attach to a table.

The metadata outlives edits to a column, so a feature counts only while the values still fit it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from typing import Any

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import ARROW_KEY, PANDAS_KEY, Feature, Schema, feature_from_json, is_loose
from tfrio.system import is_instance


class IdsHint(str):
    """A feature's JSON in a DataFrame's `attrs`, and the ids that its class names describe.

    `attrs` outlive renumbering. Copies of a frame share the ids, and pickles leave them out.
    """

    ids: Any  # a Series

    def __deepcopy__(self, memo: object) -> IdsHint:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def describes(self, column: Any) -> bool:
        """Tell whether each row of a Series still has its id: by position, or else by index."""
        if self.ids.equals(column.reset_index(drop=True)):
            return True
        index = column.index
        return index.dtype.kind == "i" and bool(self.ids.reindex(index).equals(column))


def exported_features(frame: Any, columns: dict[str, Any]) -> Schema | None:
    """Return the features that still hold. Columns that Arrow had to disguise are put back."""
    entries: Any = {}
    if is_instance(frame, "pandas", "DataFrame"):
        entries = frame.attrs.get(PANDAS_KEY, {})
    elif is_instance(frame, "pyarrow", "Table", "RecordBatch"):
        is_marked = ARROW_KEY in frame.schema.serialize().to_pybytes()  # quicker than each field
        entries = {f.name: (f.metadata or {}).get(ARROW_KEY) for f in frame.schema if is_marked}
    features = {}
    for name in (name for name in entries if entries[name] and name in columns):
        with contextlib.suppress(ValueError, TypeError, KeyError, RowError):
            feature = feature_from_json(json.loads(entries[name]))
            if isinstance(hint := entries[name], IdsHint) and not hint.describes(frame[name]):
                feature = dataclasses.replace(feature, class_names=None, vocabulary=None)
            column = _undisguised(columns[name], feature)
            if fitting := _fitted(feature, column):
                features[name], columns[name] = fitting, column
    return Schema(features) if features else None


def _undisguised(column: Any, feature: Feature) -> Any:
    """Undo Arrow's pairs for complex numbers, and its structs for tensors of any rank."""
    if not from_any.is_arrow_array(column):
        return column
    from tfrio.columns.to_arrow import arrow_type

    is_complex = feature.dtype in dtypes.COMPLEX
    if column.type != arrow_type(feature) or not (is_complex or feature.shape is None):
        return column
    dtype = object if feature.dtype in dtypes.TEXT else dtypes.storage(str(feature.dtype))

    def tensor(value: Any) -> Any:
        data = value["data"] if feature.shape is None else value
        array = np.array(data, np.float64 if is_complex else dtype)
        if is_complex:
            array = array.view(np.complex128)[..., 0] if array.size else array
        array = array.astype(dtype, copy=False)
        return array.reshape(value["shape"]) if feature.shape is None else array[()]

    def row(value: Any) -> Any:
        return list(map(tensor, value)) if feature.sequence else tensor(value)

    return [None if value is None else row(value) for value in column.to_pylist()]


def _fitted(feature: Feature, column: Any) -> Feature | None:
    """Return as much of a feature as is still true of a column."""
    step = 1 << 20 if feature.shape == () and feature.dtype not in dtypes.TEXT else 1 << 10
    for start in range(0, len(column), step):
        rows = column[start : start + step]
        parts = from_any.leaf_parts(rows)
        if parts is None:
            return None
        present = 0
        for _, values in parts:
            values = values.without_nulls()
            present += len(values)
            if not _fits(feature, values):
                return None
            names, ids = feature.class_names, values.values
            if names and ids.size and not -1 <= ids.min() <= ids.max() < len(names):
                feature = dataclasses.replace(feature, class_names=None)
        if present < len(rows):  # an export has its default filled in, so these nulls are new
            feature = dataclasses.replace(feature, default=None)
    return feature


def _fits(feature: Feature, column: Column) -> bool:
    if not column.values.size:
        return True
    if column.dtype != feature.dtype:
        return False
    if is_loose(feature):
        return True
    wanted = (*[None] * feature.sequence, *(feature.shape or ()))
    found = column.tightened().shape
    return len(found) == len(wanted) and all(w in (None, f) for w, f in zip(wanted, found))
