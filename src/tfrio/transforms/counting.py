"""Count tokens for `adapt`: in a column, in a stream of chunks, or on Dask."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.columns.column import Column, concat
from tfrio.columns.from_python import NULL_IN_LIST, is_null
from tfrio.errors import RowError
from tfrio.schema.ragged import Array
from tfrio.storage.documents import Document
from tfrio.transforms.protocol import row_error
from tfrio.transforms.values import Packed, as_byte_strings, in_ranges, is_column, token_column

Counts: TypeAlias = tuple[Packed, Array]  # distinct tokens, and how often each occurred

_FAN_IN = 8


def _counts(tokenizer: Tokenizer, strings: Array, weights: Array | None = None) -> Counts:
    data, offsets, times = tokenizer.count(strings, None, weights)
    return Packed(data, offsets), times


def _merge(*parts: Counts) -> Counts:
    if len(parts) == 1:
        return parts[0]
    strings = concat([tokens.column() for tokens, _ in parts])
    return _counts(Tokenizer(), strings.values, np.concatenate([times for _, times in parts]))


@dataclasses.dataclass
class Counter:
    """Counts one transform's tokens. It is small and picklable, so Dask tasks can carry it."""

    integers: bool
    tokenizer_options: Document

    def count(self, data: object) -> Counts:
        """Count a column, an iterable of columns, or a Dask Series or array."""
        kind = type(data)
        # A Dask Series has columns too.
        is_table = hasattr(kind, "columns") and getattr(data, "ndim", 2) != 1
        if not (is_table or isinstance(data, str | bytes | Mapping)):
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
        strings, tokenizer = as_byte_strings(column), Tokenizer(**self.tokenizer_options)
        return _merge(*in_ranges(lambda at: _counts(tokenizer, strings.values[at]), strings.values))

    def _tokens(self, data: object) -> Column:
        try:
            return token_column(data, self.integers)
        except RowError as error:
            # A column cannot hold a null inside a list, but counting can pass over it.
            if error.problem is not NULL_IN_LIST:
                raise
            return token_column(_without_nulls(data, keep=True), self.integers)

    def _chunks(self, chunks: Iterable[object]) -> Counts:
        total, parts, waiting = self._column([]), [], 0
        for number, chunk in enumerate(chunks):
            parts.append(self._column(chunk, f"chunk {number}, "))
            waiting += len(parts[-1][1]) + 64
            # Merging only when the new counts outweigh the old keeps the total work linear.
            if waiting > max(len(total[1]), 1 << 16):
                total, parts, waiting = _merge(total, *parts), [], 0
        return _merge(total, *parts)

    def _dask(self, data: Any) -> Counts:
        from dask import delayed

        partitions = data.to_delayed()
        partitions = partitions.ravel() if isinstance(partitions, np.ndarray) else partitions
        count, merge = delayed(self._column), delayed(_merge)
        tasks = [count(part, f"partition {number}, ") for number, part in enumerate(partitions)]
        while len(tasks) > 1:
            tasks = [merge(*tasks[i : i + _FAN_IN]) for i in range(0, len(tasks), _FAN_IN)]
        tokens, times = tasks[0].compute()
        return tokens, times


def _without_nulls(value: object, keep: bool = False) -> object:
    """Convert to nested Python lists without nulls or NaN. With `keep`, null rows stay."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            value = getattr(value, method)()
    if not isinstance(value, list | tuple):
        return value
    items = map(_without_nulls, value)
    return [item for item in items if keep or not (is_null(item) or item != item)]


def _is_list_of_chunks(data: object) -> bool:
    # Nested lists and arrays count the same as rows, which is quicker when there are many.
    first = data[0] if isinstance(data, list | tuple) and data else None
    return is_column(first) and not isinstance(first, list | tuple | np.ndarray)
