"""Any column to a flat run of values, and their ids back to the column's shape."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrio.errors import RowError, SchemaError
from tfrio.schema.ragged import Array, Ragged, masked_rows, splits_from
from tfrio.transforms.values import Packed, arrow_nulls, if_any, is_nan, is_null, shown


class Level(NamedTuple):
    """One level of lists. A null list holds no items, even where the others have a fixed size."""

    splits: Array
    nulls: Array | None
    size: int | None = None


class Column(NamedTuple):
    """A column's values, and the levels of lists around them from the outermost in."""

    values: Packed
    levels: list[Level]

    def error(self, problem: str, index: int) -> SchemaError:
        """An error about one of the values."""
        return _error(problem, index, self.levels)

    def refuse_inner_nulls(self) -> None:
        """Raise if a null is anything less than a whole row."""
        flags = [level.nulls for level in self.levels] + [self.values.nulls]
        for depth, nulls in enumerate(flags):
            if depth and nulls is not None:
                problem = "a list holds a null; only a whole row can be null, so drop or fill it"
                raise _error(problem, int(nulls.argmax()), self.levels[:depth])

    def shaped(self, ids: Array) -> Array | Ragged:
        """One id for each value, arranged as the values were."""
        result: Array | Ragged = ids
        if self.values.nulls is not None:
            ids[self.values.nulls] = 0
            result = masked_rows(ids, self.values.nulls)
        for splits, nulls, size in reversed(self.levels):
            if size is None or isinstance(result, Ragged):
                result = Ragged(result, splits, nulls)
            elif nulls is None:
                result = result.reshape(len(splits) - 1, size, *result.shape[1:])
            else:
                full = np.zeros((len(nulls), size, *result.shape[1:]), np.int64)
                full[~nulls] = result.reshape(len(nulls) - int(nulls.sum()), *full.shape[1:])
                result = masked_rows(full, nulls)
        return result


def row_error(problem: str, row: int, within: str = "") -> SchemaError:
    """An error whose `row` and `problem` let a caller restate it for a larger input."""
    error = SchemaError(f"{within}row {row}: {problem}")
    vars(error).update(row=row, problem=problem)
    return error


def _error(problem: str, index: int, levels: list[Level]) -> SchemaError:
    for level in reversed(levels):
        index = int(level.splits.searchsorted(index, "right")) - 1
    return row_error(problem, index)


def is_column(data: Any) -> bool:
    """Whether this is one column in memory, rather than a table, a value or a stream."""
    if isinstance(data, list | tuple | range | Ragged):
        return True
    if isinstance(data, np.ndarray | np.generic):
        return data.ndim > 0 and data.dtype.names is None
    # Asked of the type: a pandas Series offers its index labels as attributes.
    kind = type(data)
    if hasattr(kind, "columns") or hasattr(kind, "__dask_graph__"):
        return False
    return any(
        hasattr(kind, name) for name in ("__array__", "__arrow_c_array__", "__arrow_c_stream__")
    )


def flatten(data: Any, pack: Callable[[Any], Packed]) -> Column:
    """Take a column apart; `pack` checks and lays out its values."""
    if not is_column(data):
        cure = ""
        if isinstance(data, str | bytes | int | np.generic):
            cure = "; put a single value in a list"
        elif hasattr(type(data), "__dask_graph__"):
            cure = "; for Dask, pass the transform to tfrio.write as transform="
        raise TypeError(
            "expected a column (a list, or a NumPy, pandas, polars or Arrow array), "
            f"not {type(data).__name__}{cure}"
        )
    levels: list[Level] = []
    try:
        data = _plain(data)
        while step := _unnest(data):
            if len(levels) == 64:  # NumPy's limit too. It stops a list that holds itself.
                raise RowError("lists are nested more than 64 deep")
            data = _plain(step[0])
            levels.append(step[1])
        return Column(pack(data), levels)
    except RowError as error:
        raise _error(error.problem, error.row, levels) from None


def _plain(data: Any) -> Any:
    """A column as a list, a NumPy array, a `Ragged` or an Arrow array with no encoding."""
    if isinstance(data, list | tuple | range):
        return data if type(data) is list else list(data)
    if isinstance(data, Ragged | np.ma.MaskedArray):
        return data
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(
        data, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        return _from_pandas(data, pandas)
    polars = sys.modules.get("polars")
    if polars and isinstance(data, polars.Series):
        if data.dtype == polars.Object:
            return data.to_list()
        return _from_arrow(data.to_arrow())
    if hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__"):
        return _from_arrow(data)
    array = np.asarray(data)
    if not array.ndim:
        raise TypeError(f"expected a column, not the single value {shown(data)}")
    return array


def _from_pandas(data: Any, pandas: Any) -> Any:
    if isinstance(data.dtype, np.dtype):
        return data.to_numpy()
    array = data.array if isinstance(data, pandas.Series | pandas.Index) else data
    if isinstance(array, pandas.Categorical):
        categories, codes = array.categories, array.codes
        if not len(categories):
            return [None] * len(codes)
        if isinstance(categories.dtype, np.dtype):
            # Letting pandas fill the gaps would turn integers into floats.
            return np.ma.MaskedArray(categories.to_numpy()[codes], codes < 0)
        return _from_pandas(categories.array.take(codes, allow_fill=True), pandas)
    if hasattr(array, "__arrow_array__") and getattr(array.dtype, "storage", None) != "python":
        return _from_arrow(array.__arrow_array__())
    return np.asarray(array)


def _from_arrow(array: Any) -> Any:
    import pyarrow as pa

    if not isinstance(array, pa.Array | pa.ChunkedArray):
        array = pa.array(array) if hasattr(array, "__arrow_c_array__") else pa.chunked_array(array)
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks == 1:
            return _from_arrow(array.chunk(0))
        chunks = [_from_arrow(chunk) for chunk in array.chunks or [pa.nulls(0, array.type)]]
        return pa.concat_arrays([_widened(chunk) for chunk in chunks])
    if isinstance(array.type, pa.FixedShapeTensorType):
        order = array.type.permutation
        if order and list(order) != sorted(order):
            raise TypeError(f"cannot look up a permuted tensor column ({array.type})")
        return array
    if isinstance(array, pa.ExtensionArray):
        return _from_arrow(array.storage)
    if pa.types.is_dictionary(array.type):
        words = array.dictionary
        # Views cannot be taken from. Otherwise a large dictionary is not worth widening.
        if len(words) <= len(array) or words.type in (pa.string_view(), pa.binary_view()):
            words = _widened(words)
        return _from_arrow(words.take(array.indices))
    if pa.types.is_run_end_encoded(array.type):
        import pyarrow.compute as pc

        return _from_arrow(pc.run_end_decode(array))
    return array


def _widened(array: Any) -> Any:
    """Strings with 64-bit offsets, so that joining or repeating them cannot overflow."""
    import pyarrow as pa

    if array.type in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    if array.type in (pa.binary(), pa.binary_view()):
        return array.cast(pa.large_binary())
    return array


def _fixed(rows: int, size: int, nulls: Array | None) -> Level:
    lengths = np.full(rows, size) if nulls is None else np.where(nulls, 0, size)
    return Level(splits_from(lengths), nulls, size)


def _unnest(data: Any) -> tuple[Any, Level] | None:
    """The items of a column whose rows are lists, and how they were grouped."""
    if isinstance(data, Ragged):
        nulls = None if data.mask is None else if_any(data.mask)
        if nulls is None:
            return data.values, Level(data.row_splits, None)
        return data[~nulls].values, Level(splits_from(np.where(nulls, 0, data.lengths)), nulls)
    if isinstance(data, np.ndarray) and data.ndim > 1:
        rows, size = data.shape[:2]
        nulls = None
        if np.ma.is_masked(data):
            nulls = if_any(np.asarray(np.ma.getmaskarray(data).reshape(rows, -1).all(axis=1)))
        kept = data if nulls is None else data[~nulls]
        return kept.reshape(len(kept) * size, *data.shape[2:]), _fixed(rows, size, nulls)
    if isinstance(data, np.ndarray):
        return _unnest_objects(data) if data.dtype == object else None
    return _unnest_objects(data) if isinstance(data, list) else _unnest_arrow(data)


def _is_list(row: Any) -> bool:
    return isinstance(row, list | tuple | Ragged) or (isinstance(row, np.ndarray) and row.ndim > 0)


def _unnest_objects(rows: Any) -> tuple[list[Any], Level] | None:
    if not _is_list(next((row for row in rows if not (is_null(row) or is_nan(row))), None)):
        return None
    items: list[Any] = []
    splits = [0]
    nulls = np.zeros(len(rows), bool)
    for index, row in enumerate(rows):
        if _is_list(row):
            # Other kinds stay NumPy scalars: tolist would make integers of timestamps.
            quick = isinstance(row, np.ndarray) and row.dtype.kind in "iuUS"
            items.extend(row.tolist() if quick else row)
        elif is_null(row) or is_nan(row):
            nulls[index] = True
        else:
            raise RowError(f"expected a list, as in the rows before, but got {shown(row)}", index)
        splits.append(len(items))
    return items, Level(np.array(splits, np.int64), if_any(nulls))


def _unnest_arrow(array: Any) -> tuple[Any, Level] | None:
    import pyarrow as pa

    if isinstance(array.type, pa.FixedShapeTensorType):
        size, *inner = array.type.shape
        items = array.storage.flatten()
        for width in reversed(inner):
            items = pa.FixedSizeListArray.from_arrays(items, width)
        return items, _fixed(len(array), size, arrow_nulls(array.storage))
    if pa.types.is_fixed_size_list(array.type):
        return array.flatten(), _fixed(len(array), array.type.list_size, arrow_nulls(array))
    lists = pa.ListArray | pa.LargeListArray | pa.ListViewArray | pa.LargeListViewArray
    if not isinstance(array, lists) or pa.types.is_map(array.type):
        return None
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return array.flatten(), Level(splits_from(lengths), arrow_nulls(array))
