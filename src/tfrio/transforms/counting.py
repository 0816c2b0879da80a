"""Counting tokens for `adapt`: in a column, a stream of chunks, or on Dask."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrio._core.tokenize import Tokenizer
from tfrio.errors import SchemaError
from tfrio.schema.ragged import Array, splits_from
from tfrio.transforms.columns import flatten, is_column, row_error
from tfrio.transforms.threads import in_ranges
from tfrio.transforms.values import Packed

_FAN_IN = 8


class Counts(NamedTuple):
    """Distinct tokens, packed, and how often each occurred."""

    data: Array
    offsets: Array
    times: Array


def merge(*parts: Counts) -> Counts:
    """The sum of one or more counts."""
    if len(parts) == 1:
        return parts[0]
    data = np.concatenate([part.data for part in parts])
    offsets = splits_from(np.concatenate([np.diff(part.offsets) for part in parts]))
    times = np.concatenate([part.times for part in parts])
    return Counts(*Tokenizer().count(data, offsets, None, times))


class Counter:
    """Counts one transform's tokens. It is small and picklable, so Dask tasks can carry it."""

    def __init__(self, pack: Callable[[Any], Packed], steps: Mapping[str, Any]) -> None:
        self._pack = pack
        self._steps = steps

    def count(self, data: Any) -> Counts:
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

    def _column(self, data: Any, within: str = "") -> Counts:
        try:
            values = flatten(data, self._pack).values
        except SchemaError as error:
            raise row_error(vars(error)["problem"], vars(error)["row"], within) from None
        tokenizer = Tokenizer(**self._steps)
        return merge(*in_ranges(lambda a, b: Counts(*tokenizer.count(*values.part(a, b))), values))

    def _chunks(self, chunks: Iterable[Any]) -> Counts:
        parts = [self._column([])]
        waiting = 0
        for number, chunk in enumerate(chunks):
            parts.append(self._column(chunk, f"chunk {number}, "))
            waiting += len(parts[-1].times) + 64
            # Merging only when the new counts outweigh the old keeps the total work linear.
            if waiting > max(len(parts[0].times), 1 << 16):
                parts, waiting = [merge(*parts)], 0
        return merge(*parts)

    def _dask(self, data: Any) -> Counts:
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


def _is_list_of_chunks(data: Any) -> bool:
    # Nested lists and arrays count the same as rows, which is quicker when there are many.
    if not isinstance(data, list | tuple):
        return False
    return bool(data) and is_column(data[0]) and not isinstance(data[0], list | tuple | np.ndarray)
