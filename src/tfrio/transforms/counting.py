"""Counting tokens for `adapt`: in a column, a stream of chunks, or on Dask."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column, concat
from tfrio.columns.from_numpy import NULL_IN_LIST
from tfrio.errors import RowError
from tfrio.schema.ragged import Array
from tfrio.storage.documents import Document
from tfrio.transforms.protocol import row_error
from tfrio.transforms.values import (
    Packed,
    as_byte_strings,
    in_ranges,
    is_column,
    is_missing,
    token_column,
)

if TYPE_CHECKING:
    import dask.array
    import dask.dataframe

_FAN_IN = 8


class Counts(NamedTuple):
    """Distinct tokens, and how often each occurred."""

    tokens: Packed
    times: Array


def _counts(tokenizer: Tokenizer, strings: Array, weights: Array | None = None) -> Counts:
    data, offsets, times = tokenizer.count(strings, None, weights)
    return Counts(Packed(data, offsets), times)


def merge(*parts: Counts) -> Counts:
    """Add up one or more counts."""
    if len(parts) == 1:
        return parts[0]
    tokens = concat([part.tokens.column() for part in parts])
    return _counts(Tokenizer(), tokens.values, np.concatenate([part.times for part in parts]))


class Counter:
    """Counts one transform's tokens. It is small and picklable, so Dask tasks can carry it."""

    def __init__(self, integers: bool, tokenizer_options: Document) -> None:
        self._integers = integers
        self._tokenizer_options = tokenizer_options

    def count(self, data: object) -> Counts:
        """Count a column, an iterable of columns, or a Dask Series or array."""
        kind = type(data)
        # A Dask Series has columns too.
        table = hasattr(kind, "columns") and getattr(data, "ndim", 2) != 1
        if not (table or isinstance(data, str | bytes | Mapping)):
            if hasattr(kind, "__dask_graph__") and hasattr(kind, "to_delayed"):
                return self._dask(data)
            if is_column(data) and not _is_list_of_chunks(data):
                return self._column(data)
            if isinstance(data, Iterable):
                return self._chunks(data)
        raise TypeError(
            f"adapt takes a column, an iterable of columns or a Dask Series, not {kind.__name__}"
        )

    def _column(self, data: object, within: str = "") -> Counts:
        try:
            column = self._tokens(data)
        except RowError as error:
            raise row_error(error, within) from None
        if column.valid is not None:
            column = column.take(np.flatnonzero(column.valid))
        strings, tokenizer = as_byte_strings(column), Tokenizer(**self._tokenizer_options)
        return merge(*in_ranges(lambda at: _counts(tokenizer, strings.values[at]), strings.values))

    def _tokens(self, data: object) -> Column:
        try:
            return token_column(data, self._integers)
        except RowError as error:
            # A column cannot hold a null inside a list, but counting can pass over it.
            if error.problem is not NULL_IN_LIST:
                raise
            return token_column(_without_nulls(data, keep=True), self._integers)

    def _chunks(self, chunks: Iterable[object]) -> Counts:
        parts = [self._column([])]
        waiting = 0
        for number, chunk in enumerate(chunks):
            parts.append(self._column(chunk, f"chunk {number}, "))
            waiting += len(parts[-1].times) + 64
            # Merging only when the new counts outweigh the old keeps the total work linear.
            if waiting > max(len(parts[0].times), 1 << 16):
                parts, waiting = [merge(*parts)], 0
        return merge(*parts)

    def _dask(self, data: dask.dataframe.Series | dask.array.Array) -> Counts:
        import dask

        partitions = data.to_delayed()
        if isinstance(partitions, np.ndarray):
            partitions = partitions.ravel()
        count = dask.delayed(self._column)
        tasks = [count(part, f"partition {number}, ") for number, part in enumerate(partitions)]
        while len(tasks) > 1:
            groups = (tasks[i : i + _FAN_IN] for i in range(0, len(tasks), _FAN_IN))
            tasks = [dask.delayed(merge)(*group) for group in groups]
        return Counts(*tasks[0].compute())


def _without_nulls(value: object, keep: bool = False) -> object:
    """Convert to nested Python lists without nulls. With `keep`, null rows stay."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            value = getattr(value, method)()
    if not isinstance(value, list | tuple):
        return value
    return [_without_nulls(item) for item in value if keep or not is_missing(item)]


def _is_list_of_chunks(data: object) -> bool:
    # Nested lists and arrays count the same as rows, which is quicker when there are many.
    if not isinstance(data, list | tuple):
        return False
    return bool(data) and is_column(data[0]) and not isinstance(data[0], list | tuple | np.ndarray)
