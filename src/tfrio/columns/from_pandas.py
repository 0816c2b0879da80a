"""pandas objects as the NumPy or Arrow arrays behind them."""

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


def with_index_as_columns(frame: Any) -> Any:
    """The frame with each named level of its index as a column, and str labels."""
    named = [name for name in frame.index.names if name not in (None, _NOT_A_NAME)]
    for name in named[:]:
        if name in frame.columns:  # as after set_index(drop=False)
            if not frame.index.get_level_values(name).equals(pd.Index(frame[name])):
                raise SchemaError(f"the index and a column are both named {name!r}; rename one")
            named.remove(name)
    if named:
        frame = frame.reset_index(level=named)
    if not all(isinstance(name, str) for name in frame.columns):
        frame = frame.set_axis([_label(name) for name in frame.columns], axis=1)
    return frame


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
    """A Series, an Index or an extension array as something that slices by position."""
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return np.asarray(series)
    if not isinstance(dtype, np.dtype):
        return getattr(series, "array", series)
    values = np.asarray(series)
    if dtype.kind != "O":
        return values
    first = next((v for v in values if v is not None and v is not pd.NA and not _is_nan(v)), None)
    return values if isinstance(first, float | np.floating) else ObjectColumn(values)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


def extension_values(array: Any) -> Any:
    """A slice of an extension array, as an Arrow or NumPy array."""
    import pyarrow as pa

    if isinstance(array, pd.Categorical):
        present = array.codes >= 0
        used, codes = np.unique(array.codes[present], return_inverse=True)
        indices = np.zeros(len(array), np.int32)
        indices[present] = codes
        try:
            entries = pa.array(array.categories.take(used))
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # categories of mixed types
            return ObjectColumn(np.asarray(array, object))[:]
        if isinstance(entries, pa.ChunkedArray):
            entries = entries.combine_chunks()
        return pa.DictionaryArray.from_arrays(pa.array(indices, mask=~present), entries)
    if isinstance(array, pd.arrays.NumpyExtensionArray) and not hasattr(array, "__arrow_array__"):
        return backing_array(array.to_numpy())[:]
    try:
        return pa.array(array)
    except (pa.ArrowException, TypeError):
        return np.asarray(array, object)


def nullable_dtype(kind: Any) -> Any:
    """For `to_pandas`: the dtype in which a null does not turn this Arrow type into another."""
    name = str(kind)
    if name.startswith(("int", "uint")):
        return pd.api.types.pandas_dtype(name.replace("int", "Int").replace("uI", "UI"))
    names = {"float": "Float32", "double": "Float64", "bool": "boolean", "string": "string"}
    name = name.removeprefix("large_")
    return pd.api.types.pandas_dtype(names[name]) if name in names else None
