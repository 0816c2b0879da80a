"""Encode columns of int64, float and bytes lists as framed records."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrio._core import encode as native
from tfrio._core import spans
from tfrio._core.buffers import Buffers
from tfrio._core.decode import MAX_FEATURES
from tfrio.columns.cast import cast
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.dtypes import BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND
from tfrio.schema.ragged import Array

Allocate: TypeAlias = Callable[[int], Array]  # returns so many bytes to encode records into
# Of a feature's finite floats: the lowest, the highest, the largest error of rounding to float32,
# a value from 2^24 to 2^53 that rounding changed, and the largest from 2^24 up that it changed
# (or 0 for each). Last, whether the feature may have had a gap: it has a NaN, or is from pandas.
Rounding: TypeAlias = tuple[float, float, float, float, float, bool]


class Framed(NamedTuple):
    """Whole records, as they stand in a file."""

    data: Array
    offsets: Array  # of each record, and the end
    crcs: Array  # of each payload

    def payloads(self) -> Array:
        """Return a span for each record, without its framing."""
        return spans.spans_in(self.data, self.offsets[:-1], self.offsets[1:], 12, 4)


class ListColumn(NamedTuple):
    """One feature as it is stored: a flat list of one kind for each row, or for each step."""

    kind: int
    column: Column
    sequence: bool = False
    typed_from: int = 0  # empty lists before this row are written with no kind
    rows: Array | None = None  # for a sparse feature, the rows that the column's lists belong to

    def has_nulls(self) -> bool:
        """Return whether some row has no list."""
        return self.rows is not None or not (self.column.valid is None or self.column.valid.all())

    def row_nbytes(self, row: int) -> int:
        """Return the size in memory of one row's values."""
        cells = [row, row + 1] if self.rows is None else self.rows.searchsorted([row, row + 1])
        return int(self.column.slice(*cells).row_nbytes().sum())

    def arrays(self) -> tuple[Any, ...]:
        """Return the tuple that the native encoder takes."""
        column = self.column
        steps = column.splits[0] if self.sequence else None
        splits = column.splits[-1] if len(column.splits) > self.sequence else None
        values = column.values
        if not (values[:1] if splits is None else values).flags.c_contiguous:
            values = np.ascontiguousarray(values)
        values = values.reshape(len(values), column.width)
        valid = None if column.valid is None else np.ascontiguousarray(column.valid)
        states = None
        if self.typed_from and splits is not None:
            states = np.full(len(splits) - 1, self.kind, np.uint8)
            untyped = self.typed_from if steps is None else steps[self.typed_from]
            states[:untyped] = NO_KIND
        if steps is not None:
            return self.kind, values, splits, states, steps, valid
        if valid is not None:
            states = valid if states is None else states * valid
        sparse = () if self.rows is None else (self.rows,)
        return self.kind, values, splits, states, None, None, *sparse


def as_kind(column: Column, kind: int) -> Column:
    """Convert a column to a dtype that the encoder takes for this kind of list."""
    values = column.values
    if not values.size or column.is_spans != (kind == BYTES_LIST):  # empty, or only filler
        values = np.zeros(values.shape, dtypes.storage(dtypes.WIRE_DTYPES[kind]))
    elif kind == INT64_LIST:
        # Narrow integers are encoded as they are. NumPy would join uint64 and others as floats.
        if values.dtype.kind in "mM" or values.dtype == np.uint64:
            values = values.view(np.int64)
        elif values.dtype.kind not in "iu" or not values.dtype.isnative:
            values = values.astype(np.uint8 if values.dtype == bool else np.int64)
    elif kind == FLOAT_LIST and values.dtype not in (np.float32, np.float64):
        # TensorFlow takes integers to float32 through a double, too.
        values = values.astype(np.float32 if column.dtype in dtypes.FLOATS else np.float64)
        if values.itemsize == 8 and (is_huge := abs(values) >= 2**53).any():
            # Raise if one would change. The encoder lets floats of that size be rounded.
            cast(column.replace(values=column.values * is_huge), "float32")
    return column if values is column.values else column.replace(values=values)


class RecordEncoder:
    """Encodes chunks in one native call each.

    Args:
        indices: The features that are read straight from a chunk's `Buffers`, and the index of
            each there. Their keys are prepared and sorted once.
    """

    def __init__(self, indices: Mapping[str, int]) -> None:
        self._entries = _sorted_entries(indices)
        self._keys = [key for _, key, _ in self._entries]
        self._columns = [column for _, _, column in self._entries]

    def encode(
        self,
        buffers: Buffers | None,
        lists: Mapping[str, ListColumn],
        rows: int,
        sequence_examples: bool = False,
        allocate: Allocate | None = None,
    ) -> tuple[Framed, dict[str, Rounding]]:
        """Encode records of those features and of `lists`, and measure the floats' rounding."""
        keys, columns = self._keys, self._columns
        if lists:
            added = _sorted_entries({name: stored.arrays() for name, stored in lists.items()})
            _, keys, columns = map(list, zip(*sorted(self._entries + added)))
        if len(keys) > MAX_FEATURES:
            raise RowError(f"{len(keys)} features are more than the limit of {MAX_FEATURES}")
        try:
            data, offsets, crcs, rounding = native.encode(
                keys, columns, rows, sequence_examples, allocate, buffers
            )
        except native.RecordTooLarge as error:
            row, size = error.args
            largest = max(lists, key=lambda name: lists[name].row_nbytes(row), default=None)
            problem = f"the record would take {size} bytes, over protobuf's limit of 2 GiB"
            raise RowError(f"{problem}; split it", row, largest) from None
        except native.FloatOverflow as error:
            row, index = error.args
            problem = "a finite value would become infinite as float32; state 'raw' in schema="
            raise RowError(problem, row, keys[index].decode()) from None
        return Framed(data, offsets, crcs), rounding


def _sorted_entries(columns: Mapping[str, Any]) -> list[tuple[bytes, bytes, Any]]:
    """List the sort key, the key and the column of each feature, in the order of a record."""
    try:
        keys = [name.encode() for name in columns]
    except UnicodeEncodeError as error:
        raise RowError("the name cannot be written as UTF-8", 0, error.object) from None
    # TensorFlow's deterministic order puts a key after those that it is a prefix of.
    return sorted((key + b"\xff", key, column) for key, column in zip(keys, columns.values()))
