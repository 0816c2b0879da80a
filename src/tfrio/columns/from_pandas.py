"""Find the NumPy or Arrow arrays behind pandas objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from tfrio.errors import SchemaError
from tfrio.schema.ragged import Array

_NOT_A_NAME = "__null_dask_index__"


def _label(name: Any) -> str:
    if isinstance(name, tuple):
        return "/".join(str(level) for level in name if level != "")
    return str(name)


def frame_columns(frame: Any) -> tuple[Any, list[str], list[tuple[str, Any]]]:
    """Take a DataFrame apart.

    Returns:
        The frame with str labels and with its named index levels as columns; the levels that are
        features; and the name and values of every feature.
    """
    index, named, unnamed = frame.index, [], {}
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        if name not in (None, _NOT_A_NAME):
            if name not in frame.columns:
                named.append(name)
            elif not values.equals(pd.Index(frame[name])):  # equal after set_index(drop=False)
                raise SchemaError(f"the index and a column are both named {name!r}; rename one")
        elif values.inferred_type not in ("integer", "empty"):  # which only number the rows
            is_plain = index.nlevels == 1 and "index" not in frame.columns
            name = "index" if is_plain else f"level_{level}"  # as `reset_index` names them
            unnamed[name] = pd.Series(values, index, name=name)
    if named:
        frame = frame.reset_index(level=named)
    names = frame.columns.tolist()
    if not all(isinstance(name, str) for name in names):
        names = [_label(name) for name in names]
        frame = frame.set_axis(names, axis=1)
    # `items` would make a Series of each column, which costs more than encoding a short one.
    arrays = map(backing_array, frame._iter_column_arrays())
    return frame, [*unnamed, *map(_label, named)], [*unnamed.items(), *zip(names, arrays)]


class ObjectColumn:
    """Python objects among which NaN is pandas's mark for a missing value, and not a number."""

    def __init__(self, values: Array) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: slice) -> Array:
        values = self._values[rows]
        missing = pd.isna(values)
        return np.where(missing, None, values) if missing.any() else values  # type: ignore[call-overload]


def backing_array(series: Any) -> Any:
    """Return a Series, an Index or an array as something that slices by position."""
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return np.asarray(series)
    if not isinstance(dtype, np.dtype):
        return getattr(series, "array", series)
    values = np.asarray(series)
    if dtype.kind != "O":
        return values
    present = (v for v in values if v is not None and v is not pd.NA)
    first = next((v for v in present if not (isinstance(v, float) and v != v)), None)
    return values if isinstance(first, float | np.floating) else ObjectColumn(values)


def extension_values(array: Any) -> Any:
    """Convert a slice of an extension array to an Arrow or NumPy array."""
    import pyarrow as pa

    if isinstance(array, pd.Categorical):
        array = array.remove_unused_categories()  # so as not to convert them all for each slice
        try:
            entries = pa.array(array.categories)
        except (pa.ArrowException, OverflowError):  # categories that Arrow has no one type for
            return ObjectColumn(np.asarray(array, object))[:]
        if isinstance(entries, pa.ChunkedArray):
            entries = entries.combine_chunks()
        return pa.DictionaryArray.from_arrays(pa.array(array.codes, mask=array.codes < 0), entries)
    if isinstance(array, pd.arrays.NumpyExtensionArray) and not hasattr(array, "__arrow_array__"):
        return backing_array(array.to_numpy())[:]
    try:
        return pa.array(array)
    except (pa.ArrowException, TypeError):
        return np.asarray(array, object)


def nullable_dtype(kind: Any) -> Any:
    """Return the pandas dtype that keeps this Arrow type even where there are nulls."""
    name = str(kind)
    if name.startswith(("int", "uint")):
        return pd.api.types.pandas_dtype(name.replace("int", "Int").replace("uI", "UI"))
    names = {"float": "Float32", "double": "Float64", "bool": "boolean", "string": "string"}
    name = name.removeprefix("large_")
    return pd.api.types.pandas_dtype(names[name]) if name in names else None
