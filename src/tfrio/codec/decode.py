"""Decode any records to columns: first to flat values by key, then into the features' shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import decode as native
from tfrio._core import spans
from tfrio.codec import tensors
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, Part, concat, merge, span_sizes, text_column
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.dtypes import ABSENT, BYTES_LIST, NO_KIND, WIRE_DTYPES
from tfrio.schema.feature import Feature, Shape, is_loose
from tfrio.schema.ragged import Array, splits_from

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
        if self.steps is None:
            return cell
        return int(np.searchsorted(splits_from(self.steps.clip(0)), cell, "right")) - 1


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
    status, row, strangers, found = native.decode(payloads, keys)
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
    if strangers:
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
    status, _, strangers, found = native.decode(payloads[rows])
    if status == native.Status.OK:
        if not strangers:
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
    first_field = text_column("bytes", [data[: body + size]])
    # Writers end it with an empty message: the features themselves, or the last of them.
    return data[body + size - 1] == 0 and not native.decode(first_field.values)[2]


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
    valid = None
    if track.steps is None and track.seen & (1 << ABSENT | (not stored._unset_is_empty) << NO_KIND):
        valid = track.kinds != ABSENT
        if not stored._unset_is_empty:
            valid &= track.kinds != NO_KIND
    count = track.uniform if valid is None else None
    if stored.encoding is None:
        flat = _listed_values(track, stored.dtype, owners, convert_to)
        return Cells(track, flat, track.counts, count, valid)

    strings = _listed_values(track, "bytes", owners, None)
    cells = np.arange(len(track.counts)) if valid is None else np.flatnonzero(valid)
    bad = track.counts[cells] != 1
    if bad.any() and stored.encoding == "raw" and stored.dtype and stored.shape:
        # For TFDS, the steps of an episode are a string each.
        size = math.prod(d or 0 for d in stored.shape[1:])
        is_even = span_sizes(strings.values) == size * dtypes.storage(stored.dtype).itemsize
        if is_even.all():
            values, _ = tensors.from_raw(cast(strings, "bytes").values, stored.dtype)
            return Cells(track, Column(stored.dtype, values), track.counts * size, None, valid)
    if bad.any():
        cell = cells[bad.argmax()]
        problem = f"a {stored.encoding} value is one byte string, not {track.counts[cell]}"
        raise RowError(problem, track.row_of(cell))
    counts = np.zeros(len(track.counts), np.int64)
    encoded, shapes = cast(strings, "bytes").values, None
    try:
        if stored.encoding == "tensor":
            dtype, values, counts[cells], *both = tensors.from_tensors(encoded, stored.dtype)
            shapes = (both[0], both[1])
        elif stored.dtype is None:
            raise RowError(
                "raw bytes do not say their type; state it: Feature(dtype, encoding='raw')"
            )
        else:
            dtype = stored.dtype
            values, counts[cells] = tensors.from_raw(encoded, dtype)
    except RowError as error:
        row = track.row_of(cells[error.row]) if len(cells) else 0
        raise RowError(error.problem, row) from None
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
        positions = np.flatnonzero(kinds == kind)
        try:
            parts.append(Part(positions, cast(column, convert_to)))
        except RowError as error:
            cell = int(np.searchsorted(splits, positions[error.row], "right")) - 1
            raise RowError(error.problem, track.row_of(cell)) from None
    return merge(parts, len(kinds))


def as_times(cells: Cells, dtype: str) -> Cells:
    """Read integers as the times that they count, so that a cast converts their unit."""
    if cells.flat.dtype != "int64":
        return cells
    return cells._replace(flat=cast(cells.flat, dtype))


def to_column(cells: Cells, feature: Feature) -> Column:
    """Give the cells the feature's dtype and shape, and its default for nulls."""
    assert feature.dtype is not None
    track, steps = cells.track, cells.track.steps
    if feature.sequence != (steps is not None):
        kinds = ("a context feature", "a feature list")
        raise RowError(
            f"expected {kinds[feature.sequence]}, got {kinds[not feature.sequence]}; "
            f"state Feature(sequence={not feature.sequence}) in schema="
        )
    try:
        column = _shaped(cells, feature)
    except RowError as error:
        raise RowError(error.problem, track.row_of(error.row)) from None
    if steps is not None:
        valid = steps >= 0
        splits = (splits_from(steps.clip(0)), *column.splits)
        column = column.replace(splits=splits, valid=None if valid.all() else valid)
    return with_default(column, feature)


def is_filler(default: Column) -> bool:
    """Tell whether a default is the zeros, or the empty strings, that a null already holds."""
    # A default is often one value broadcast over a shape.
    values = default.values[tuple(slice(None if step else 1) for step in default.values.strides)]
    values = span_sizes(values) if default.is_spans else values
    return not (default.splits or values.dtype == object or any(values.tobytes()))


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
    assert feature.dtype is not None
    counts, valid = cells.counts, cells.valid
    try:
        flat = cast(cells.flat, feature.dtype)
    except RowError as error:
        cell = int(np.searchsorted(splits_from(counts), error.row, "right")) - 1
        raise RowError(error.problem, cell) from None
    shape = feature.shape
    if cells.shapes is not None and shape is not None:
        _check_tensor_shapes(cells, shape)
    if shape is None or is_loose(feature):
        return _array_by_array(
            cells, flat, cells.shapes or _shapes_by_count(cells, shape or (None,))
        )

    varies = shape[:1] == (None,)
    inner: Any = shape[varies:]
    size = math.prod(inner)
    if (cells.uniform != size or varies) and (size != 1 or not varies):
        bad = (counts % size if size else counts) != 0 if varies else counts != size
        if valid is not None:
            bad &= valid
        if bad.any():
            cell = int(bad.argmax())
            raise RowError(
                f"expected the shape {shape}, got {counts[cell]} values; "
                "state Feature(shape=(None,)) in schema= for a list of any length",
                cell,
            )
    if varies:
        splits = splits_from(counts if size <= 1 else counts // size)
        values = flat.values.reshape(splits[-1], *inner)
        return Column(flat.dtype, values, (splits,), valid, flat.owners)
    present = len(counts) if valid is None else int(valid.sum())
    if (
        len(counts) - present
    ) * size * flat.values.itemsize > MAX_FILLER_BYTES + 4096 * flat.values.nbytes:
        raise RowError(
            f"nulls of the shape {shape} would take too much memory; read smaller batches"
        )
    column = Column(flat.dtype, flat.values.reshape(present, *inner), (), None, flat.owners)
    return column if valid is None else column.spread(valid)


def _check_tensor_shapes(cells: Cells, shape: Shape) -> None:
    assert cells.shapes is not None
    ranks, dims = cells.shapes
    bad = ranks != len(shape)
    if not bad.any() and shape:
        expected = np.array([-1 if dim is None else dim for dim in shape])
        bad = ((dims.reshape(-1, len(shape)) != expected) & (expected >= 0)).any(axis=1)
    if bad.any():
        index = int(bad.argmax())
        start = int(ranks[:index].sum())
        got = tuple(dims[start : start + ranks[index]].tolist())
        cell = index if cells.valid is None else np.flatnonzero(cells.valid)[index]
        raise RowError(
            f"expected a tensor of shape {shape}, got {got}; "
            "state None in schema= for each dimension that varies",
            cell,
        )


def _shapes_by_count(cells: Cells, shape: Shape) -> tuple[Array, Array]:
    """Work out each cell's rank and dimensions, where its count decides one axis."""
    lengths, spare = np.divmod(
        cells.counts, math.prod(dim for dim in shape if dim is not None) or 1
    )
    if spare.any():
        cell = int((spare != 0).argmax())
        raise RowError(f"{cells.counts[cell]} values do not make the shape {shape}", cell)
    lengths = lengths if cells.valid is None else lengths[cells.valid]
    dims = np.tile(np.array([dim or 0 for dim in shape], np.int64), (len(lengths), 1))
    dims[:, shape.index(None)] = lengths
    return np.full(len(lengths), len(shape)), dims.reshape(-1)


def _array_by_array(cells: Cells, flat: Column, tensor_shapes: tuple[Array, Array]) -> Column:
    ranks, dims = tensor_shapes
    values, shapes = plain_values(flat), np.split(dims, np.cumsum(ranks)[:-1])
    places = np.arange(len(cells.counts)) if cells.valid is None else np.flatnonzero(cells.valid)
    splits = splits_from(cells.counts)
    arrays = np.empty(len(cells.counts), object)
    for cell, shape in zip(places, shapes):
        arrays[cell] = values[splits[cell] : splits[cell + 1]].reshape(shape)
    return Column(flat.dtype, arrays, (), cells.valid)


def default_column(feature: Feature) -> Column:
    """Make a column of one row, which holds the feature's default."""
    assert feature.dtype is not None
    try:
        given = np.array(feature.default, object if feature.dtype in dtypes.TEXT else None)
        if given.dtype == object:
            strings = [s.encode() if isinstance(s, str) else s for s in given.flat]
            flat = text_column("bytes", strings)
        else:
            name = dtypes.name_of(given.dtype)
            if name is None or name in dtypes.TEXT:
                raise TypeError
            flat = Column(name, given.astype(dtypes.storage(name)).reshape(-1))
        flat = cast(flat, feature.dtype)
        values = flat.values.reshape(given.shape)
        shape: Any = ((None,) if feature.sequence else ()) + (feature.shape or ())
        if is_loose(feature):
            if feature.sequence or flat.is_spans:
                raise ValueError
            arrays = np.empty(1, object)
            arrays[0] = values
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


def named(name: str, error: RowError) -> RowError:
    """Add the feature's name to an error."""
    return RowError(error.problem, error.row, error.feature or name)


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
            raise named(name, error).at("in schema=") from None
