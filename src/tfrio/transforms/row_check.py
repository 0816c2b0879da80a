"""Find out whether a user's function treats each row by itself.

A function is called on chunks, so one such as `lambda s: s - s.mean()` would give values that
depend on where the chunks end. It is found out by calling it on a few slices of a chunk too.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import Column
from tfrio.columns.from_python import unified
from tfrio.columns.tables import Table, is_in_memory, slice_rows
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import SchemaError
from tfrio.schema.feature import Schema
from tfrio.system import is_instance

# A random function that passes for a steady one so many times running is rarer than 1 in 10^7.
_REPEATS = 12
_FEWEST_ROWS = 16  # below which the slices cost too large a share to try them on every chunk

_Function: TypeAlias = Callable[[Any], Any]
_Span: TypeAlias = tuple[int, int]
# For each feature, which rows are not null and their values end to end, or None if that is unknown.
_Values: TypeAlias = dict[str, tuple[Any, Any] | None]
_ABSENT = np.False_, np.zeros(0)  # which equals a feature of nulls


class RowCheck:
    """Calls functions on one chunk.

    Args:
        thorough: Also try half of the chunk, which finds functions that change only a few rows.

    Attributes:
        error: Set once a row has got two values. Raise it if the input has other chunks.
    """

    def __init__(self, thorough: bool) -> None:
        self._thorough = thorough
        self.error: SchemaError | None = None

    def call(self, function: _Function, data: Any, rows: int, what: str, trial: _Function) -> Any:
        """Return `function(data)`. `data` is a column, a table or a mapping of columns.

        Args:
            what: Names the function in the error.
            trial: The same function, for the extra calls. It must not share a random generator.
        """
        if self.error or rows < (2 if self._thorough else _FEWEST_ROWS):
            return function(data)
        # The slices come first, since the function may change its input in place.
        tried = {span: _try(trial, data, span) for span in self._spans(data, rows)}
        result = function(data)
        for row in _peaks(result, rows):  # for codes, and for functions that clip
            tried.setdefault((row, row + 1), _try(trial, data, (row, row + 1)))
        for span, alone in tried.items():
            if alone is not None and (name := _culprit(trial, data, rows, result, span, alone)):
                feature = "" if name == "value" else f" of {name!r}"
                self.error = SchemaError(
                    f"{what} gives a row another value{feature} when other rows come with it, as "
                    "mean(), rank(), shift() and category codes do. It is called on one chunk of "
                    "the input at a time, so apply it to the whole input first, or have it use "
                    "constants that were computed beforehand"
                )
                break
        return result

    def _spans(self, data: Any, rows: int) -> Iterator[_Span]:
        yield rows - 1, rows
        yield (rows - 1) // 2, (rows - 1) // 2 + min(2, rows - 1)
        for row in sorted(set(_null_rows(data)))[:4]:  # for functions that fill gaps
            yield row, row + 1
        if self._thorough:
            yield 0, rows // 2


def _null_rows(data: Any) -> Iterator[int]:
    """Yield the last row in which each column is null, where that is quick to find."""
    if isinstance(data, Mapping):
        for column in data.values():
            yield from _null_rows(column)
    elif is_instance(data, "pyarrow", "Table", "RecordBatch"):
        yield from _null_rows(dict(enumerate(data.columns)))
    elif is_instance(data, "polars", "DataFrame"):
        yield from _null_rows(data.to_dict())
    else:
        if is_instance(data, "pandas", "Series", "DataFrame"):
            nulls = data.isna().to_numpy()
        elif hasattr(data, "is_null") and data.null_count:
            nulls = np.asarray(data.is_null())
        elif isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind != "O":
            nulls = np.ma.getmaskarray(data) if hasattr(data, "mask") else data != data
        else:
            return
        nulls = nulls.reshape(len(nulls), -1)
        yield from (len(nulls) - 1 - nulls[::-1, nulls.any(axis=0)].argmax(axis=0)).tolist()


def _peaks(result: Any, rows: int) -> list[int]:
    """List the rows at which a result's numbers are largest, for a few of its columns."""
    found = set()
    with contextlib.suppress(Exception):  # the caller will say what is wrong with the result
        for column in _table(result).columns.values():
            is_flat = from_any.is_arrow_array(column) and not column.type.num_fields
            is_flat = is_flat and from_any.arrow_width(column) is not None
            values = np.asarray(column) if is_flat else column
            if getattr(values, "shape", None) == (rows,) and values.dtype.kind in "biuf":
                found.add(int(np.nanargmax(values)))
    return sorted(found)[:4]


def _table(result: Any) -> Table:
    return Table(result if is_in_memory(result) else {"value": result}, Schema())


def _copied(data: Any, start: int, stop: int) -> Any:
    if isinstance(data, Mapping):
        return {name: _copied(column, start, stop) for name, column in data.items()}
    rows = slice_rows(data, start, stop)
    return rows if type(rows).__module__.startswith("pyarrow") else copy.deepcopy(rows)


def _try(function: _Function, data: Any, span: _Span) -> _Values | None:
    """Call the function on a copy of some rows. Return None if it cannot cope with them."""
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        rows = span[1] - span[0]
        return _values(function(_copied(data, *span)), rows, (0, rows))
    return None


def _values(result: Any, rows: int, span: _Span) -> _Values | None:
    """Copy some rows of a result. Return None if it is malformed, which the caller will report."""
    try:
        table = _table(result)
    except SchemaError:
        return None
    found: _Values = {}
    for name, column in table.columns.items():
        try:
            for leaf, parts in from_any.to_parts(name, column[span[0] : span[1]]).items():
                found[leaf] = _flattened(unified(parts, span[1] - span[0]))
        except Exception:  # objects that a later step converts, or that are left out
            found[name] = None
    return found if table.length == rows else None


def _flattened(column: Column) -> tuple[Any, Any]:
    valid = np.ones(len(column), bool) if column.valid is None else column.valid
    if not column.shape and column.values.dtype.kind == "f":
        valid = valid & ~np.isnan(column.values)  # which is pandas's null
    return valid, plain_values(column.take(np.flatnonzero(valid))).ravel()


def _culprit(
    function: _Function, data: Any, rows: int, result: Any, span: _Span, alone: _Values
) -> str | None:
    """Name a feature whose values in a slice differ from those in the whole, time after time."""
    among = _values(result, rows, span)
    if among is None or not _differing(alone, among, {}):
        return None
    # Matrix products round differently for each number of rows.
    sample = _values(result, rows, (0, min(rows, 1000))) or {}
    noise = {name: _noise(pair[1]) for name, pair in sample.items() if pair}
    names = _differing(alone, among, noise)
    for _ in range(_REPEATS):
        if names:
            names -= _differing(alone, _try(function, data, span) or {}, noise)
        if names:
            again = _values(function(_copied(data, 0, rows)), rows, span)
            names -= _differing(among, again or {}, noise)
    return min(names, default=None)


def _noise(values: Any) -> float:
    finite = values[np.isfinite(values)] if values.dtype.kind in "fc" else ()
    with np.errstate(all="ignore"):
        return 1e-3 * float(np.abs(finite).std(dtype=np.float64)) if len(finite) else 0.0


def _differing(first: _Values, second: _Values, noise: Mapping[str, float]) -> set[str]:
    return {
        name
        for name in first.keys() | second.keys()
        if not _same(first.get(name, _ABSENT), second.get(name, _ABSENT), noise.get(name, 0.0))
    }


def _same(first: Any, second: Any, noise: float) -> bool:
    if first is None or second is None:
        return True
    (valid, values), (other_valid, others) = first, second
    if (valid != other_valid).any() or len(values) != len(others):
        return False
    inexact = [np.finfo(array.dtype).eps for array in (values, others) if array.dtype.kind in "fc"]
    if inexact and values.dtype.kind in "biufc" and others.dtype.kind in "biufc":
        relative = max(1e-6, 16 * float(max(inexact)))
        with np.errstate(all="ignore"):
            return bool(np.allclose(values, others, relative, noise, equal_nan=True))
    return not len(values) or bool(np.array_equal(values, others))
