"""Decode any records to columns: first to flat values by key, then into the features' shapes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import decode as native
from tfrio._core import spans
from tfrio.codec import tensors
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, Part, concat, errors_in, first_misfit, folded, merge
from tfrio.columns.from_python import objects_column
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.dtypes import ABSENT, BYTES_LIST, NO_KIND, WIRE_DTYPES
from tfrio.schema.feature import Feature, Shape, is_loose
from tfrio.schema.ragged import Array, row_in, splits_from

NOT_EXAMPLES = (
    "this is not a tf.train.Example or SequenceExample; read(..., serialized='proto') makes any "
    "message one bytes feature, and serialized() gives the records' bytes"
)
_FAILURES = {
    native.Status.MALFORMED: NOT_EXAMPLES,
    native.Status.TOO_MANY_FEATURES: (
        f"more than {native.MAX_FEATURES} features; choose some with columns="
    ),
    native.Status.TOO_SPARSE: (
        "too many features, nearly all of them null; choose some with columns=, "
        "or read smaller batches"
    ),
}
MAX_FILLER_BYTES = 256 << 20  # what a batch's nulls may take, if it has next to no values


class Track(NamedTuple):
    """What some records hold under one key. A cell is a row's Feature, or a step's."""

    seen: int  # a bit for each kind in `kinds`
    values: dict[int, Array]  # by kind
    kinds: Array
    counts: Array
    uniform: int | None  # the count that all cells share
    steps: Array | None  # for each row, or -1, if this is a feature list

    def first_row(self) -> int:
        """Find the first row that has the key."""
        return int((self.kinds != ABSENT if self.steps is None else self.steps >= 0).argmax())

    def row_of(self, cell: int) -> int:
        """Find the row that a cell belongs to."""
        return cell if self.steps is None else row_in(splits_from(self.steps.clip(0)), cell)


class Cells(NamedTuple):
    """A track's values with any encoding undone, not yet in shape."""

    track: Track
    flat: Column  # one value a row
    counts: Array  # for each cell
    uniform: int | None  # the count that all cells share, if none is null
    valid: Array | None  # for each cell
    shapes: tuple[Array, Array] | None = None  # of tensors: their ranks, and all dimensions


def parse(payloads: Array, wanted: Sequence[str] | None = None) -> dict[str, Track]:
    """Sort the records' values by key. Bytes values point into the payloads."""
    keys = None if wanted is None else [name.encode(errors="surrogatepass") for name in wanted]
    status, row, unknown_fields, found = native.decode(payloads, keys)
    if status != native.Status.OK:
        raise RowError(_FAILURES[status], row)
    tracks: dict[str, Track] = {}
    for key, *fields in found:
        track = Track(*fields)
        try:
            name = key.decode()
        except UnicodeDecodeError:
            raise RowError(NOT_EXAMPLES, track.first_row()) from None
        if name in tracks:
            raise RowError("the name is both a context feature and a feature list", 0, name)
        tracks[name] = track
    if unknown_fields:
        _refuse_other_messages(payloads, _rows_without_lists(tracks.values(), len(payloads)))
    return tracks


def _rows_without_lists(tracks: Iterable[Track], rows: int) -> Array:
    """Find the rows that hold no list of values, not even an empty one."""
    bare = np.ones(rows, bool)
    for track in tracks:
        listed = (track.kinds != ABSENT) & (track.kinds != NO_KIND)
        if track.steps is not None:
            listed = np.diff(splits_from(listed)[splits_from(track.steps.clip(0))]) > 0
        bare &= ~listed
        if not bare.any():
            break
    return np.flatnonzero(bare)


def _refuse_other_messages(payloads: Array, rows: Array) -> None:
    """Raise for the first of these rows that has unknown fields, and no features beside them.

    Any message parses as an Example that is full of unknown fields. The decoder counts those for
    a whole call, so the rows are halved until one is left.
    """
    if not len(rows):
        return
    status, _, unknown_fields, found = native.decode(payloads[rows])
    if status == native.Status.OK:
        if not unknown_fields:
            return
        rows = rows[_rows_without_lists((Track(*fields) for _, *fields in found), len(rows))]
    if len(rows) > 1:
        for half in np.array_split(rows, 2):
            _refuse_other_messages(payloads, half)
    elif len(rows) and status in (native.Status.OK, native.Status.MALFORMED):
        record = payloads[rows]
        if native.decode(record)[0] != native.Status.OK or not _is_empty_example(record):
            raise RowError(NOT_EXAMPLES, int(rows[0]))


def _is_empty_example(record: Array) -> bool:
    """Tell whether a record with no values is an Example, ignoring unknown fields at its end."""
    if not native.decode(record)[2]:
        return True
    (data,) = spans.to_objects(record, False)
    if data[0] not in b"\x0a\x12":
        return False
    body = next(at for at in range(1, len(data)) if data[at] < 128) + 1
    size = sum((byte & 127) << 7 * place for place, byte in enumerate(data[1:body]))
    first_field = data[: body + size]
    # Writers end it with an empty message: the features themselves, or the last of them.
    return first_field[-1] == 0 and not native.decode(spans.span_of(first_field))[2]


def count_features(payloads: Array) -> int:
    """Count the first record's features. If it is malformed, decoding reports that later."""
    return len(native.decode(payloads[:1].copy())[3])


def layout_of(payloads: Array) -> tuple[tuple[bytes, int, int | None], ...] | None:
    """List each key with its `Track.seen` and `Track.uniform`. None unless all are Examples."""
    status, _, unknown_fields, found = native.decode(payloads)
    layout = [(key, seen, count) for key, seen, _, _, _, count, steps in found if steps is None]
    is_plain = status == native.Status.OK and not unknown_fields and len(layout) == len(found)
    return tuple(layout) if is_plain else None


def absent(rows: int, sequence: bool) -> Track:
    """Make the track of a key that no record has."""
    cells = 0 if sequence else rows
    steps = np.full(rows, -1, np.int32) if sequence else None
    kinds, counts = np.zeros(cells, np.uint8), np.zeros(cells, np.int32)
    return Track(1 << ABSENT, {}, kinds, counts, None, steps)


def whole_records(payloads: Array) -> Track:
    """Make a track that holds each record's own bytes as its one value."""
    kinds, counts = np.full(len(payloads), BYTES_LIST, np.uint8), np.ones(len(payloads), np.int32)
    return Track(1 << BYTES_LIST, {BYTES_LIST: payloads}, kinds, counts, 1, None)


def unpack(track: Track, stored: Feature, owners: object, convert_to: str | None = None) -> Cells:
    """Undo a track's encoding. Lists of any kind are converted if `convert_to` is given."""
    valid, other_null = None, ABSENT if stored._unset_is_empty else NO_KIND
    if track.steps is None and track.seen & (1 << ABSENT | 1 << other_null):
        valid = (track.kinds != ABSENT) & (track.kinds != other_null)
    if stored.encoding is None:
        flat = _listed_values(track, stored.dtype, owners, convert_to)
        return Cells(track, flat, track.counts, track.uniform if valid is None else None, valid)

    encoded = cast(_listed_values(track, "bytes", owners, None), "bytes").values
    cells = np.arange(len(track.counts)) if valid is None else np.flatnonzero(valid)
    bad = track.counts[cells] != 1
    if bad.any() and stored.encoding == "raw" and stored.dtype and stored.shape:
        # For TFDS, the steps of an episode are a string each.
        size = math.prod(d or 0 for d in stored.shape[1:])
        with contextlib.suppress(RowError):
            values, counts = tensors.from_raw(encoded, stored.dtype)
            if (counts == size).all():
                return Cells(track, Column(stored.dtype, values), track.counts * size, None, valid)
    if bad.any():
        cell = cells[bad.argmax()]
        problem = f"a {stored.encoding} value is one byte string, not {track.counts[cell]}"
        raise RowError(problem, track.row_of(cell))
    counts, dtype, shapes = np.zeros(len(track.counts), np.int64), stored.dtype, None
    with errors_in(row=lambda index: track.row_of(cells[index]) if len(cells) else 0):
        if stored.encoding == "tensor":
            dtype, values, counts[cells], shapes = tensors.from_tensors(encoded, stored.dtype)
        elif dtype is None:
            problem = "raw bytes do not say their type; state it: Feature(dtype, encoding='raw')"
            raise RowError(problem)
        else:
            values, counts[cells] = tensors.from_raw(encoded, dtype)
    flat = Column(dtype if len(cells) else None, values)
    flat.owners = owners if flat.is_spans else None
    return Cells(track, flat, counts, None, valid, shapes)


def _listed_values(
    track: Track, dtype: str | None, owners: object, convert_to: str | None
) -> Column:
    """Join the values of all cells. Empty lists may be of any kind."""
    if not track.values:
        return Column(None, np.zeros(0, np.int64))
    columns = {
        kind: Column(WIRE_DTYPES[kind], values, owners=owners if kind == BYTES_LIST else None)
        for kind, values in track.values.items()
    }
    expected = dtypes.kind_of(dtype) if dtype else int(track.kinds[(track.counts > 0).argmax()])
    if len(columns) == 1 and (expected in columns or convert_to):
        return next(iter(columns.values()))
    if convert_to is None:
        cell = int(((track.kinds != expected) & (track.counts > 0)).argmax())
        raise RowError(
            f"expected {WIRE_DTYPES[expected]} values, got {WIRE_DTYPES[track.kinds[cell]]}; "
            "state the feature's type in schema=, or leave it out with columns=",
            track.row_of(cell),
        )
    kinds, splits = track.kinds.repeat(track.counts), splits_from(track.counts)
    parts = []
    for kind, column in columns.items():
        part = Part(np.flatnonzero(kinds == kind), column)
        with errors_in(row=lambda at: track.row_of(row_in(splits, at))), errors_in(row=part.row):
            parts.append(Part(part.rows, cast(column, convert_to)))
    return merge(parts, len(kinds))


def as_times(cells: Cells, dtype: str) -> Cells:
    """Read integers as the times that they count, so that a cast converts their unit."""
    return cells._replace(flat=cast(cells.flat, dtype)) if cells.flat.dtype == "int64" else cells


def to_column(cells: Cells, feature: Feature) -> Column:
    """Give the cells the feature's dtype and shape, and its default for nulls."""
    steps = cells.track.steps
    if feature.sequence != (steps is not None):
        kinds = ("a context feature", "a feature list")
        raise RowError(
            f"expected {kinds[feature.sequence]}, got {kinds[not feature.sequence]}; "
            f"state Feature(sequence={not feature.sequence}) in schema="
        )
    with errors_in(row=cells.track.row_of):
        column = _shaped(cells, feature)
    if steps is not None:
        valid = steps >= 0
        splits = (splits_from(steps.clip(0)), *column.splits)
        column = column.replace(splits=splits, valid=None if valid.all() else valid)
    return with_default(column, feature)


def is_filler(default: Column) -> bool:
    """Tell whether a default is the zeros, or the empty strings, that a null already holds."""
    # A default is often one value broadcast over a shape.
    values = default.values[tuple(slice(None if step else 1) for step in default.values.strides)]
    content = spans.to_objects(values.ravel(), False) if default.is_spans else values.tobytes()
    return not (default.splits or values.dtype == object or any(content))


def with_default(column: Column, feature: Feature) -> Column:
    """Put the feature's default in place of each null."""
    if feature.default is None or column.valid is None:
        return column
    default = default_column(feature)
    if not column.splits and column.is_spans and is_filler(default):
        return column.replace(valid=None)
    if not (column.splits or column.is_spans or column.values.dtype == object):
        valid = column.valid.reshape(-1, *[1] * len(column.shape))
        return column.replace(values=np.where(valid, column.values, default.values), valid=None)
    rows = np.where(column.valid, np.arange(len(column)), len(column))
    return concat([column.replace(valid=None), default]).take(rows)


def _shaped(cells: Cells, feature: Feature) -> Column:
    """Return a row for each cell."""
    counts, valid, shape = cells.counts, cells.valid, feature.shape
    with errors_in(row=lambda value: row_in(splits_from(counts), value)):
        flat = cast(cells.flat, str(feature.dtype))
    if cells.shapes is not None and shape is not None:
        _check_tensor_shapes(*cells.shapes, valid, shape)
    if shape is None or is_loose(feature):
        return _array_by_array(cells, flat, shape or (None,))
    size = 0 if None in shape else math.prod(dim or 0 for dim in shape)
    is_filled = size and size == cells.uniform
    if not is_filled and (cell := first_misfit(counts, valid, shape)) is not None:
        raise RowError(
            f"expected the shape {shape}, got {counts[cell]} values; "
            "state Feature(shape=(None,)) in schema= for a list of any length",
            cell,
        )
    nulls = 0 if valid is None else len(valid) - int(valid.sum())
    if nulls * size * flat.values.itemsize > MAX_FILLER_BYTES + 4096 * flat.values.nbytes:
        problem = f"nulls of the shape {shape} would take too much memory; read smaller batches"
        raise RowError(problem)
    return folded(flat, counts, valid, shape)


def _check_tensor_shapes(ranks: Array, dims: Array, valid: Array | None, shape: Shape) -> None:
    bad = ranks != len(shape)
    if not bad.any() and shape:
        expected = np.array([-1 if dim is None else dim for dim in shape])
        bad = ((dims.reshape(-1, len(shape)) != expected) & (expected >= 0)).any(axis=1)
    if bad.any():
        index = int(bad.argmax())
        start = int(ranks[:index].sum())
        got = tuple(dims[start : start + ranks[index]].tolist())
        raise RowError(
            f"expected a tensor of shape {shape}, got {got}; "
            "state None in schema= for each dimension that varies",
            index if valid is None else np.flatnonzero(valid)[index],
        )


def _array_by_array(cells: Cells, flat: Column, shape: Shape) -> Column:
    """Make an array of each cell: in a tensor's own shape, or else with one axis to fit."""
    if cells.shapes:
        shapes: Any = np.split(cells.shapes[1], np.cumsum(cells.shapes[0])[:-1])
    elif (cell := first_misfit(cells.counts, cells.valid, shape)) is not None:
        raise RowError(f"{cells.counts[cell]} values do not make the shape {shape}", cell)
    else:
        free = 0 if 0 in shape else -1  # NumPy cannot work out an axis beside one of no length
        shapes = itertools.repeat([free if dim is None else dim for dim in shape])
    places = np.arange(len(cells.counts)) if cells.valid is None else np.flatnonzero(cells.valid)
    values, splits = plain_values(flat), splits_from(cells.counts)
    arrays = np.empty(len(cells.counts), object)
    for place, dims in zip(places, shapes):
        arrays[place] = values[splits[place] : splits[place + 1]].reshape(dims)
    return Column(flat.dtype, arrays, (), cells.valid)


def _as_tensor(values: Array, shape: Shape) -> Array:
    """Fit a default to a shape in which some lengths vary. Raises ValueError."""
    if not values.size:
        return values.reshape([dim or 0 for dim in shape])
    if values.ndim and shape.count(None) == 1 and values.size % math.prod(filter(None, shape)) == 0:
        return values.reshape([-1 if dim is None else dim for dim in shape])  # as a record's values
    own = (1,) * (len(shape) - values.ndim) + values.shape
    return np.broadcast_to(values, [n if d is None else d for n, d in zip(own, shape)]).copy()


def default_column(feature: Feature) -> Column:
    """Make a column of one row, which holds the feature's default."""
    assert feature.dtype is not None
    try:
        given = np.array(feature.default, object if feature.dtype in dtypes.TEXT else None)
        flat = cast(objects_column(given.ravel()).replace(valid=None), feature.dtype)  # NaT stays
        if flat.shape:  # lists of different lengths
            raise ValueError
        values = flat.values.reshape(given.shape)
        shape: Any = ((None,) if feature.sequence else ()) + (feature.shape or ())
        if is_loose(feature):
            if feature.sequence or flat.is_spans:
                raise ValueError
            arrays = np.empty(1, object)
            arrays[0] = values if feature.shape is None else _as_tensor(values, shape)
            return Column(feature.dtype, arrays)
        levels = shape.count(None)
        if math.prod(dim or 1 for dim in shape) * flat.values.itemsize > 2**31:
            raise ValueError
        if not levels:
            return flat.replace(values=np.broadcast_to(values, shape)[None])
        if levels == 2 and values.size:
            raise ValueError
        values = values.reshape(-1 if values.size else 0, *shape[levels:])
        splits = (np.array([0, len(values)]), np.zeros(1, np.int64))[:levels]
        return flat.replace(values=values, splits=splits)
    except (RowError, TypeError, ValueError):
        raise RowError(f"the default {feature.default!r} does not fit {feature!r}") from None


def check_defaults(features: Mapping[str, Feature]) -> None:
    """Raise for a default that could not fill a null of its feature, as far as that is stated."""
    for name, feature in features.items():
        if feature.default is None or feature.dtype is None:
            continue
        if feature.shape is None:
            shape = np.shape(np.array(feature.default, object))
            own_shape = (None,) if 0 in shape else shape
            feature = Feature(feature.dtype, own_shape, default=feature.default)
        try:
            default_column(feature)
        except RowError as error:
            raise RowError(error.problem, 0, name).at("in schema=") from None
