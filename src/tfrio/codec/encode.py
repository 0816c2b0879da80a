"""Columns to the lists that records hold, and those lists to framed records."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrio._core import encode as native
from tfrio._core import spans
from tfrio._core.decode import MAX_FEATURES
from tfrio.codec import tensors
from tfrio.columns.cast import cast, first_valid_row, is_all_null, refuse_where
from tfrio.columns.column import Column, Part, concat, merge
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.dtypes import ABSENT, BYTES_LIST, FLOAT_LIST, INT64_LIST, NO_KIND
from tfrio.schema.feature import Feature, Shape
from tfrio.schema.ragged import Array, splits_from

Allocate: TypeAlias = Callable[[int], Array]  # gives so many bytes to encode records into
# Of a feature's finite floats: the lowest, the highest, the largest error of rounding to float32,
# and a value from 2^24 to 2^53 that rounding changed, or 0.
Rounding: TypeAlias = tuple[float, float, float, float]
_SPARSE = 16  # a feature that under one row in so many has is not spread over all the rows
NO_STEPS: Shape = (-1,)  # the shape of a step, as far as sequences with none can tell


class Sighting(NamedTuple):
    """A type that a feature had in a batch, and the first row that had it."""

    row: int
    dtype: str | None  # as it will be read back; None for empty lists, which have none
    shape: Shape | None  # None for lists with nothing in them, which fit any inner shape
    present: bool  # False if all rows are null, so that the type was only declared


class Wire(NamedTuple):
    """A column of int64, float or bytes values, flat within each cell."""

    kind: int
    column: Column
    sequence: bool = False
    typed_from: int = 0  # empty lists before this row are written with no kind
    rows: Array | None = None  # for a sparse feature, the rows that the column's cells belong to

    def present(self) -> int:
        """The number of rows that are not null."""
        valid = self.column.valid
        return len(self.column) if valid is None else int(np.count_nonzero(valid))

    def row_nbytes(self, row: int) -> int:
        """The size in memory of one row's values."""
        cells = [row, row + 1] if self.rows is None else self.rows.searchsorted([row, row + 1])
        return int(self.column.slice(*cells).row_nbytes().sum())


class Framed(NamedTuple):
    """Whole records, as they stand in a file."""

    data: Array
    offsets: Array  # of each record, and the end
    crcs: Array  # of each payload

    def payloads(self) -> Array:
        """A span for each record."""
        return spans.spans_in(self.data, self.offsets[:-1], self.offsets[1:], 12, 4)


def to_wire(
    parts: Sequence[Part], rows: int, stated: Feature, known: str | None, dense: bool = False
) -> tuple[Wire | None, list[Sighting]]:
    """Conform one feature's values to what was stated, and say what they were like.

    `known` is the dtype that the feature has had so far. `dense` asks for a cell in every row.
    """
    sightings: list[Sighting] = []
    lowered = []
    for part in parts:
        try:
            column, seen = _lower(part.column, stated)
        except RowError as error:
            raise RowError(error.problem, part.row(error.row)) from None
        if part.rows is not None:
            seen = [s._replace(row=part.row(s.row)) if s.present else s for s in seen]
        sightings += seen
        lowered.append(Part(part.rows, column))
    sightings.sort(key=lambda sighting: sighting.row)
    if not any(sighting.present for sighting in sightings):
        return None, sightings

    kind = BYTES_LIST if stated.encoding else _common_kind(sightings, stated.dtype or known)
    typed_from = 0 if kind else rows
    kind = kind or INT64_LIST
    for index, part in enumerate(lowered):
        try:
            lowered[index] = Part(part.rows, as_kind(part.column, kind))
        except RowError as error:
            raise RowError(error.problem, part.row(error.row)) from None
    if len(lowered) > 1 or lowered[0].rows is not None:
        depth = 1 + stated.sequence
        lowered = [Part(part.rows, _flattened(part.column, depth)) for part in lowered]
    if not (dense or stated.sequence) and 0 < _SPARSE * sum(len(p.column) for p in lowered) < rows:
        places = [np.asarray(part.rows) for part in lowered]
        filled = np.sort(np.concatenate(places))
        lowered = [Part(filled.searchsorted(at), part.column) for at, part in zip(places, lowered)]
        return Wire(kind, merge(lowered, len(filled)), False, typed_from, filled), sightings
    return Wire(kind, merge(lowered, rows), stated.sequence, typed_from), sightings


def conflict(had: str, sighting: Sighting) -> RowError:
    """The error for values that cannot join those before them."""
    return RowError(
        f"expected {had}, like the values before it, but got {sighting.dtype}; "
        "state the type that all of them should have in schema=",
        sighting.row,
    )


def _common_kind(sightings: Sequence[Sighting], dtype: str | None) -> int:
    for sighting in sightings:
        if sighting.dtype is None or not sighting.present:
            continue
        if dtype is None or (sighting.dtype in dtypes.FLOATS and dtype not in dtypes.TEXT):
            dtype = sighting.dtype
        elif (dtype in dtypes.TEXT) != (sighting.dtype in dtypes.TEXT):
            raise conflict(dtype, sighting)
    return ABSENT if dtype is None else dtypes.kind_of(dtype)


def as_kind(column: Column, kind: int) -> Column:
    """The column in a dtype that the encoder takes for this kind of list."""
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
            # The encoder would take these for floats, which may be rounded at that size.
            cast(column.replace(values=column.values * is_huge), "float32")
    return column if values is column.values else column.replace(values=values)


def _flattened(column: Column, depth: int) -> Column:
    """With `depth` levels of splits over single values, so that any two can be joined."""
    splits = column.splits
    if len(splits) < depth:
        splits += (np.arange(len(column.values) + 1),)
    splits = (*splits[:-1], splits[-1] * column.width)
    return column.replace(values=column.values.reshape(-1), splits=splits)


def _lower(column: Column, stated: Feature) -> tuple[Column, list[Sighting]]:
    present = not is_all_null(column)
    first = first_valid_row(column)
    column = _with_stated_dtype(column, stated)
    dtype = column.dtype
    if stated.encoding is None and present:
        _check_storable(column)
    if stated.encoding is None and dtype == "float64":
        dtype = "float32"
    if not stated.sequence:
        lowered, shapes = _lower_cells(column, stated, present)
        # The one shape of a whole column is first seen at its first value.
        return lowered, [Sighting(max(row, first), dtype, shape, present) for row, shape in shapes]

    if not column.shape:
        if present:
            raise RowError("a sequence must be a list of steps, not a single value", first)
        return column, []
    column = column.as_lists()
    steps = column.splits[0]
    cells = column.replace(splits=column.splits[1:], valid=None)
    try:
        lowered, shapes = _lower_cells(cells, stated, len(cells) > 0)
    except RowError as error:
        row = int(np.searchsorted(steps, error.row, "right")) - 1
        raise RowError(error.problem, row) from None
    seen = [shape for _, shape in shapes] if len(cells) else [NO_STEPS]
    lowered = lowered.replace(splits=(steps, *lowered.splits), valid=column.valid)
    return lowered, [Sighting(first, dtype, shape, present) for shape in seen]


def _with_stated_dtype(column: Column, stated: Feature) -> Column:
    dtype = stated.dtype
    if stated.encoding == "raw" and column.dtype == "bytes" and dtype and not column.shape:
        # Bytes from `array.tobytes()` are taken apart, so that they are checked like any array.
        values, counts = tensors.from_raw(np.ascontiguousarray(column.values), dtype)
        return Column(dtype, values, (splits_from(counts),), column.valid)
    if dtype is None and column.dtype is None and stated.encoding == "tensor":
        # A tensor holds its dtype. Null rows, and sequences with no steps, hold no tensor.
        lengths = np.diff(column.splits[0]) if column.splits else None
        if lengths is not None and (lengths.any() or not (stated.sequence or is_all_null(column))):
            problem = "an empty list has no type; state the tensor's dtype in schema="
            raise RowError(problem, int(lengths.argmax()) or first_valid_row(column))
    if dtype == "float64" and stated.encoding is None and column.dtype in dtypes.INTEGERS:
        dtype = "float32"  # as it is stored
    if dtype == "float32" and stated.encoding is None and column.dtype == "float64":
        return column  # the encoder rounds, with no copy
    if dtype is not None:
        return cast(column, dtype)
    if column.dtype == dtypes.DECIMAL:
        raise RowError(
            "a decimal has no exact stored form; state 'string' or 'float32' in schema=",
            first_valid_row(column),
        )
    if stated.encoding == "raw" and column.dtype in dtypes.TEXT and not is_all_null(column):
        raise RowError(
            f"encoding='raw' is for numbers, not {column.dtype}; leave it out, "
            "or state the dtype that the bytes hold",
            first_valid_row(column),
        )
    return column


def _check_storable(column: Column) -> None:
    if column.dtype in dtypes.COMPLEX:
        problem = f"{column.dtype} values need the encoding 'raw' or 'tensor' in schema="
        raise RowError(problem, first_valid_row(column))
    if column.dtype == "uint64":
        problem = "is too large for an Int64List; state the encoding 'tensor' in schema="
        refuse_where(column, column.values >= 2**63, problem)


def _lower_cells(
    cells: Column, stated: Feature, any_present: bool
) -> tuple[Column, list[tuple[int, Shape | None]]]:
    """Each cell as a flat list or one bytes value, and the shapes that they had."""
    hollow = bool(cells.splits) and not cells.splits[0][-1]
    if hollow:
        cells = cells.replace(splits=cells.splits[:1])
    elif len(cells.splits) > 1:
        if stated.encoding != "tensor":
            raise _irregular(cells)
        pieces = list(_tensor_by_tensor(cells, stated))
        joined = concat([tensors.to_tensors(piece) for piece in pieces])
        valid = np.ones(len(cells), bool) if cells.valid is None else cells.valid
        shapes: dict[Shape | None, Any] = dict(
            zip([piece.shape for piece in pieces][::-1], np.flatnonzero(valid)[::-1])
        )
        return joined.spread(valid), [(int(row), shape) for shape, row in shapes.items()][::-1]
    if stated.shape is not None and any_present:
        cells = _reshaped(cells, stated.shape)
    shape: Shape | None = cells.shape
    if hollow and shape == (None,) and stated.encoding != "tensor":
        shape = None
    if stated.encoding is not None:
        cells = cells if cells.dtype and any_present else cast(cells, "int64")
        cells = tensors.to_raw(cells) if stated.encoding == "raw" else tensors.to_tensors(cells)
    return cells, [(0, shape)]


def _irregular(cells: Column) -> RowError:
    lengths = np.diff(cells.splits[-1])
    inner = Column(None, lengths, cells.splits[:-1])
    return RowError(
        "only the first dimension may vary, but the inner lists differ in length; state "
        "Feature(sequence=True) for a list of lists, or the encoding 'tensor', in schema=",
        inner.row_of(int((lengths != lengths[0]).argmax())) if len(lengths) else 0,
    )


def _tensor_by_tensor(cells: Column, stated: Feature) -> Iterator[Column]:
    for row in range(len(cells)) if cells.valid is None else np.flatnonzero(cells.valid).tolist():
        cell = cells.slice(row, row + 1).replace(valid=None)
        shape = [1]
        for splits in cell.splits:
            lengths = np.unique(np.diff(splits))
            if len(lengths) > 1:
                raise RowError("a tensor's inner lists must all have one length", row)
            shape.append(int(lengths[0]) if len(lengths) else 0)
        cell = cell.replace(values=cell.values.reshape(*shape, *cell.values.shape[1:]), splits=())
        try:
            yield cell if stated.shape is None else _reshaped(cell, stated.shape)
        except RowError as error:
            raise RowError(error.problem, row) from None


def _reshaped(cells: Column, shape: Shape) -> Column:
    """The cells in a stated shape. Flat values may be folded, but never an array rearranged."""
    given = cells.shape

    def mismatch(row: int) -> RowError:
        actual = given
        if cells.splits:
            actual = (int(cells.splits[0][row + 1] - cells.splits[0][row]), *given[1:])
        return RowError(f"expected the shape {shape}, as stated in schema=, got {actual}", row)

    def agree(one: Sequence[int | None], other: Sequence[int | None]) -> bool:
        return len(one) == len(other) and all(None in (a, b) or a == b for a, b in zip(one, other))

    if None in shape[1:]:
        if not agree(given, shape) and cells.values.size:
            raise mismatch(first_valid_row(cells))
        if len(given) < len(shape):  # empty lists
            return cells.replace(values=cells.values.reshape(0, *(d or 0 for d in shape[1:])))
        if not cells.splits or shape[0] is None:
            return cells
        shape = (shape[0], *given[1:])
    squeezed = ([d for d in given if d != 1], [d for d in shape if d != 1])
    if not (agree(given, shape) or agree(*squeezed) or len(given) <= 1):
        if len(shape) > 1:
            raise mismatch(first_valid_row(cells))
        if (matrices := _matrices(cells)).any():
            raise mismatch(int(matrices.argmax()))

    varies = shape[:1] == (None,)
    inner: Any = shape[varies:]
    size = math.prod(inner)
    if cells.splits:
        counts = np.diff(cells.splits[0]) * cells.width
    else:
        counts = np.full(len(cells), cells.width)
    bad = (counts % size if size else counts) != 0 if varies else counts != size
    if cells.valid is not None:
        bad &= cells.valid
    if bad.any():
        raise mismatch(int(bad.argmax()))
    if not varies and not cells.splits:
        return cells.replace(values=cells.values.reshape(len(cells), *inner))
    if not varies:
        present = len(cells) if cells.valid is None else int(cells.valid.sum())
        dense = cells.replace(values=cells.values.reshape(present, *inner), splits=(), valid=None)
        return dense if cells.valid is None else dense.spread(cells.valid)
    if given[1:] == inner and given:
        return cells
    lists = cells.as_lists()
    splits = lists.splits[0] * lists.width // max(size, 1)
    return lists.replace(values=lists.values.reshape(splits[-1], *inner), splits=(splits,))


def _matrices(cells: Column) -> Array:
    """Which cells have values along more than one axis, so that a flat list would lose a shape."""
    axes = sum(dim > 1 for dim in cells.values.shape[1:])
    lengths = np.diff(cells.splits[0]) if cells.splits else np.ones(len(cells), np.int64)
    found = (axes + (lengths > 1) > 1) & (lengths * cells.width > 0)
    return np.asarray(found if cells.valid is None else found & cells.valid)


def encode_wires(
    wires: Mapping[str, Wire], rows: int, sequence_examples: bool, allocate: Allocate | None = None
) -> tuple[Framed, dict[str, Rounding]]:
    """Encode the records, and measure what rounding does to each float feature."""
    if len(wires) > MAX_FEATURES:
        raise RowError(f"{len(wires)} features are more than the limit of {MAX_FEATURES}")
    try:
        # TensorFlow's deterministic order puts a key after those that it is a prefix of.
        keys = sorted((name.encode() + b"\xff", name) for name in wires)
    except UnicodeEncodeError as error:
        raise RowError("the name cannot be written as UTF-8", 0, error.object) from None
    try:
        data, offsets, crcs, rounding = native.encode(
            [key[:-1] for key, _ in keys],
            [_buffers(wires[name]) for _, name in keys],
            rows,
            sequence_examples,
            allocate,
        )
    except native.RecordTooLarge as error:
        row, size = error.args
        largest = max(wires, key=lambda name: wires[name].row_nbytes(row))
        problem = f"the record would take {size} bytes, over protobuf's limit of 2 GiB; split it"
        raise RowError(problem, row, largest) from None
    except native.FloatOverflow as error:
        row, index = error.args
        problem = "a finite value would become infinite as float32; state 'raw' in schema="
        raise RowError(problem, row, keys[index][1]) from None
    return Framed(data, offsets, crcs), rounding


def _buffers(wire: Wire) -> tuple[Any, ...]:
    column = wire.column
    steps = column.splits[0] if wire.sequence else None
    splits = column.splits[-1] if len(column.splits) > wire.sequence else None
    values = column.values
    if not (values[:1] if splits is None else values).flags.c_contiguous:
        values = np.ascontiguousarray(values)
    values = values.reshape(len(values), column.width)
    valid = None if column.valid is None else np.ascontiguousarray(column.valid)
    states = None
    if wire.typed_from and splits is not None:
        states = np.full(len(splits) - 1, wire.kind, np.uint8)
        untyped = wire.typed_from if steps is None else steps[wire.typed_from]
        states[:untyped] = NO_KIND
    if steps is not None:
        return wire.kind, values, splits, states, steps, valid
    if valid is not None:
        states = valid if states is None else states * valid
    sparse = () if wire.rows is None else (wire.rows,)
    return wire.kind, values, splits, states, None, None, *sparse
