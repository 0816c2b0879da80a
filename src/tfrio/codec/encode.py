"""Encode columns as records: conform them to the schema as flat lists, then frame those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrio._core import encode as native
from tfrio._core import spans
from tfrio._core.buffers import Buffers
from tfrio._core.decode import MAX_FEATURES
from tfrio.codec import tensors
from tfrio.columns.cast import cast, first_valid_row, is_all_null, refuse_where
from tfrio.columns.column import Column, Part, concat, errors_in, first_misfit, folded, merge
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.dtypes import ABSENT, BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND
from tfrio.schema.feature import Feature, Shape
from tfrio.schema.ragged import Array, row_in, splits_from

_SPARSE = 16  # a feature that under one row in so many has is not spread over all the rows
NO_STEPS: Shape = (-1,)  # stands for the shape of a step where no sequence has one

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


class ValueType(NamedTuple):
    """A type that a feature's values have in a chunk, and the first row that has it."""

    row: int
    dtype: str | None  # as it will be read back; None for empty lists, which have none
    shape: Shape | None  # None for lists with nothing in them, which fit any inner shape
    present: bool  # False if all rows are null, so that the type was only declared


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


def conform(
    parts: Sequence[Part],
    rows: int,
    stated: Feature,
    known: str | None,
    dense: bool = False,
    by_step: bool = False,
) -> tuple[ListColumn | None, list[ValueType]]:
    """Return one feature's stored lists, or None if every row is null, and its values' types.

    Args:
        known: The dtype that the feature has had so far.
        dense: Give every row a list, even if few rows have a value.
        by_step: Store a raw value as a string for each item of its first axis, as TFDS does.
    """
    types: list[ValueType] = []
    stored = []
    for part in parts:
        with errors_in(row=part.row):
            column, found = _stored_part(part.column, stated, by_step)
        types += [each._replace(row=part.row(each.row)) if each.present else each for each in found]
        stored.append(Part(part.rows, column))
    types.sort(key=lambda value_type: value_type.row)
    if not any(value_type.present for value_type in types):
        return None, types

    kind = BYTES_LIST if stated.encoding else _common_kind(types, stated.dtype or known)
    typed_from = 0 if kind else rows
    kind = kind or INT64_LIST
    for index, part in enumerate(stored):
        with errors_in(row=part.row):
            column = as_kind(part.column, kind)
        if len(stored) > 1 or part.rows is not None:
            column = _flattened(column, 1 + stated.sequence)
        stored[index] = Part(part.rows, column)
    if not (dense or stated.sequence) and 0 < _SPARSE * sum(len(p.column) for p in stored) < rows:
        places = [np.asarray(part.rows) for part in stored]
        filled = np.sort(np.concatenate(places))
        stored = [Part(filled.searchsorted(at), part.column) for at, part in zip(places, stored)]
        return ListColumn(kind, merge(stored, len(filled)), False, typed_from, filled), types
    return ListColumn(kind, merge(stored, rows), stated.sequence, typed_from), types


def conflict(had: str, got: str | None, row: int) -> RowError:
    """Make the error for values whose dtype cannot join that of the values before them."""
    problem = f"expected {had}, like the values before it, but got {got}"
    return RowError(f"{problem}; state the type that all of them should have in schema=", row)


def _common_kind(types: Sequence[ValueType], dtype: str | None) -> int:
    """Choose the list for all these types: of floats if any is, and ABSENT if none has a dtype."""
    for row, found, _, present in types:
        if found and present:
            if dtype and (dtype in dtypes.TEXT) != (found in dtypes.TEXT):
                raise conflict(dtype, found, row)
            dtype = found if dtype is None or found in dtypes.FLOATS else dtype
    return ABSENT if dtype is None else dtypes.kind_of(dtype)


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


def _flattened(column: Column, depth: int) -> Column:
    """Give a column `depth` levels of splits over single values, so that any two can be joined."""
    splits = column.splits
    if len(splits) < depth:
        splits += (np.arange(len(column.values) + 1),)
    splits = (*splits[:-1], splits[-1] * column.width)
    return column.replace(values=column.values.reshape(-1), splits=splits)


def _stored_part(column: Column, stated: Feature, by_step: bool) -> tuple[Column, list[ValueType]]:
    """Convert one part to its stated dtype, shape and encoding, and list its types."""
    present, first = not is_all_null(column), first_valid_row(column)
    column = _with_stated_dtype(column, stated)
    dtype = dtypes.as_stored(column.dtype, stated.encoding)
    if stated.encoding is None and present and dtype in dtypes.COMPLEX:
        raise RowError(f"{dtype} values need the encoding 'raw' or 'tensor' in schema=", first)
    if stated.encoding is None and dtype == "uint64":
        problem = "is too large for an Int64List; state the encoding 'tensor' in schema="
        refuse_where(column, column.values >= 2**63, problem)
    if not stated.sequence:
        stored, shapes = _stored_cells(column, stated, present, by_step)
        # The one shape of a whole column is first seen at its first value.
        return stored, [ValueType(max(shapes[s], first), dtype, s, present) for s in shapes]

    if not column.shape:
        if present:
            raise RowError("a sequence must be a list of steps, not a single value", first)
        return column, []
    column = column.as_lists()
    steps = column.splits[0]
    cells = column.replace(splits=column.splits[1:], valid=None)
    with errors_in(row=lambda step: row_in(steps, step)):
        stored, shapes = _stored_cells(cells, stated, len(cells) > 0)
    seen = list(shapes) if len(cells) else [NO_STEPS]
    stored = stored.replace(splits=(steps, *stored.splits), valid=column.valid)
    return stored, [ValueType(first, dtype, shape, present) for shape in seen]


def _with_stated_dtype(column: Column, stated: Feature) -> Column:
    dtype = stated.dtype
    if stated.encoding == "raw" and column.dtype == "bytes" and dtype and not column.shape:
        # Bytes from `array.tobytes()` are taken apart, so that they are checked like any array.
        values, counts = tensors.from_raw(np.ascontiguousarray(column.values), dtype)
        return Column(dtype, values, (splits_from(counts),), column.valid)
    if stated.encoding == "tensor" and column.splits and not (dtype or column.dtype):
        # A tensor holds its dtype. Null rows, and sequences with no steps, hold no tensor.
        lengths = np.diff(column.splits[0])
        if lengths.any() or not (stated.sequence or is_all_null(column)):
            problem = "an empty list has no type; state the tensor's dtype in schema="
            raise RowError(problem, int(lengths.argmax()) or first_valid_row(column))
    if column.dtype in dtypes.INTEGERS:
        dtype = dtypes.as_stored(dtype, stated.encoding)
    if dtype == "float32" and stated.encoding is None and column.dtype == "float64":
        return column  # the encoder rounds, with no copy
    if dtype is not None:
        return cast(column, dtype)
    if column.dtype == dtypes.DECIMAL:
        problem = "a decimal has no exact stored form; state 'string' or 'float32' in schema="
        raise RowError(problem, first_valid_row(column))
    if stated.encoding == "raw" and column.dtype in dtypes.TEXT and not is_all_null(column):
        raise RowError(
            f"encoding='raw' is for numbers, not {column.dtype}; leave it out, "
            "or state the dtype that the bytes hold",
            first_valid_row(column),
        )
    return column


def _stored_cells(
    cells: Column, stated: Feature, any_present: bool, by_step: bool = False
) -> tuple[Column, dict[Shape | None, int]]:
    """Turn each cell, which is a row or a step, into a flat list or one bytes value.

    Also return the shapes that the cells had, each with the first cell that had it.
    """
    all_empty = bool(cells.splits) and not cells.splits[0][-1]
    if all_empty:
        cells = cells.replace(splits=cells.splits[:1])
    elif len(cells.splits) > 1:
        if stated.encoding != "tensor":
            raise _irregular(cells)
        valid = np.ones(len(cells), bool) if cells.valid is None else cells.valid
        pieces = {row: _one_tensor(cells, row, stated) for row in np.flatnonzero(valid).tolist()}
        firsts: dict[Shape | None, int] = {}
        for row, piece in pieces.items():
            firsts.setdefault(piece.shape, row)
        joined = concat([tensors.to_tensors(piece) for piece in pieces.values()])
        return joined.spread(valid), firsts
    if stated.shape is not None and any_present:
        cells = _reshaped(cells, stated.shape)
    shape: Shape | None = cells.shape
    if all_empty and shape == (None,) and stated.encoding != "tensor":
        shape = None
    if stated.encoding is not None:
        cells = cells if cells.dtype and any_present else cast(cells, "int64")
        if by_step and stated.encoding == "raw" and cells.shape:
            lists = cells.as_lists()
            steps = tensors.to_raw(lists.replace(splits=(), valid=None))
            return steps.replace(splits=lists.splits, valid=lists.valid), {shape: 0}
        cells = tensors.to_raw(cells) if stated.encoding == "raw" else tensors.to_tensors(cells)
    return cells, {shape: 0}


def _irregular(cells: Column) -> RowError:
    lengths = np.diff(cells.splits[-1])
    inner = Column(None, lengths, cells.splits[:-1])
    return RowError(
        "only the first dimension may vary, but the inner lists differ in length; state "
        "Feature(sequence=True) for a list of lists, or the encoding 'tensor', in schema=",
        inner.row_of(int((lengths != lengths[0]).argmax())) if len(lengths) else 0,
    )


def _one_tensor(cells: Column, row: int, stated: Feature) -> Column:
    """Turn a cell of nested lists into a column of one row with a fixed shape."""
    cell, shape = cells.slice(row, row + 1), [1]
    for splits in cell.splits:
        lengths = np.unique(np.diff(splits))
        if len(lengths) > 1:
            raise RowError("a tensor's inner lists must all have one length", row)
        shape.append(int(lengths[0]) if len(lengths) else 0)
    values = cell.values.reshape(*shape, *cell.values.shape[1:])
    cell = cell.replace(values=values, splits=(), valid=None)
    with errors_in(row=lambda _: row):
        return cell if stated.shape is None else _reshaped(cell, stated.shape)


def _reshaped(cells: Column, shape: Shape) -> Column:
    """Give cells a stated shape. Flat values may be folded, but an array is never rearranged."""
    given = cells.shape
    lengths = np.diff(cells.splits[0]) if cells.splits else np.ones(len(cells), np.int64)

    def mismatch(row: int) -> RowError:
        actual = (int(lengths[row]), *given[1:]) if cells.splits else given
        return RowError(f"expected the shape {shape}, as stated in schema=, got {actual}", row)

    def agree(one: Sequence[int | None], other: Sequence[int | None]) -> bool:
        return len(one) == len(other) and all(None in (a, b) or a == b for a, b in zip(one, other))

    if None in shape[1:]:
        if not agree(given, shape) and cells.values.size:
            raise mismatch(first_valid_row(cells))
        if len(given) < len(shape):  # empty lists
            values = cells.values.reshape(0, *(dim or 0 for dim in shape[1:]))
            return cells.replace(values=values, splits=(np.zeros(len(cells) + 1, np.int64),))
        if not cells.splits or shape[0] is None:
            return cells
        shape = (shape[0], *given[1:])
    counts = lengths * cells.width
    squeezed = ([d for d in given if d != 1], [d for d in shape if d != 1])
    if not (agree(given, shape) or agree(*squeezed) or len(given) <= 1):
        if len(shape) > 1:
            raise mismatch(first_valid_row(cells))
        # A flat list would lose the shape of values that lie along several axes.
        axes = sum(dim > 1 for dim in cells.values.shape[1:]) + (lengths > 1)
        matrices = (axes > 1) & (counts > 0) & (True if cells.valid is None else cells.valid)
        if matrices.any():
            raise mismatch(int(matrices.argmax()))
    if (row := first_misfit(counts, cells.valid, shape)) is not None:
        raise mismatch(row)
    if None not in shape and not cells.splits:
        return cells.replace(values=cells.values.reshape(len(cells), *shape))
    if None in shape and given and given[1:] == shape[1:]:
        return cells
    counts = counts if cells.valid is None else counts * cells.valid
    return folded(cells.as_lists(), counts, cells.valid, shape)
