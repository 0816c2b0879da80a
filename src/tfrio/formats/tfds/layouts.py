"""Reassemble the features that TFDS stores under several keys, or as encoded tensors.

A `Sequence(Sequence(int64))` named `x` that holds [[1, 2], [3]] is stored under two keys:
`x/ragged_flat_values` has [1, 2, 3], and `x/ragged_row_lengths_0` has [2, 1]. An encoded tensor is
one byte string. If several of its dimensions vary, it is `x/value`, and `x/shape` has its shape.
"""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from tfrio._core import spans
from tfrio.codec import decode, tensors
from tfrio.codec.decode import Cells, Track
from tfrio.columns.column import Column, errors_in, text_column
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, Shape
from tfrio.schema.images import ImageType
from tfrio.schema.ragged import Array, row_in, splits_from

_MOST_BYTES = 2**31  # of one tensor


@dataclasses.dataclass(frozen=True)
class Layout:
    """How TFDS stores one leaf of its feature tree.

    Attributes:
        outer: The length of each `Sequence` around it, outermost first.
        inner: The shape of one item of those.
        encoding: "none", "bytes" or "zlib".
        origin: Its node in the tree and the sequence around that, as JSON, for writing it again.
    """

    name: str
    dtype: str
    outer: Shape = ()
    inner: Shape = ()
    encoding: str = "none"
    optional: bool = False
    class_names: tuple[str, ...] | None = None
    image: ImageType | None = None
    origin: str | None = None

    @property
    def _is_encoded(self) -> bool:
        return self.encoding != "none"

    @property
    def _has_shape_key(self) -> bool:
        return self.inner.count(None) > 1

    @property
    def _is_sequence(self) -> bool:
        """Whether each item of the outermost `Sequence` can have a size of its own."""
        return len(self.outer) > 1 or bool(self.outer and self._is_encoded and None in self.inner)

    @property
    def _shape(self) -> Shape:
        return (*self.outer, *self.inner)[self._is_sequence :]

    @property
    def fits_a_feature(self) -> bool:
        """Whether tfrio has a type for it. Lists go two deep, and no further."""
        if len(self.outer) > 1:
            return len(self.outer) == 2 and None not in self.inner
        return self._is_encoded or self._shape.count(None) < 2

    @property
    def feature(self) -> Feature:
        """The feature as it is read, with the encoding that tfrio needs to store it exactly."""
        is_raw = self._is_encoded or self.dtype == "uint64"
        encoding = "tensor" if None in self._shape[1:] else "raw" if is_raw else None
        return Feature(
            self.dtype,
            self._shape,
            encoding=encoding,
            sequence=self._is_sequence,
            nullable=self.optional,
            class_names=self.class_names,
            image=self.image,
            _tfds=self.origin,
        )

    @property
    def is_plain(self) -> bool:
        """Whether tfrio would store `feature` in the same way, so that `cells` is not needed."""
        if self._is_sequence or None in self._shape[1:]:
            return False
        if self._is_encoded:
            return self.encoding == "bytes" and not self.outer
        return self.dtype != "uint64"

    @property
    def keys(self) -> tuple[str, ...]:
        """Its keys in a record. The first has the values."""
        if len(self.outer) > 1:
            return f"{self.name}/ragged_flat_values", f"{self.name}/ragged_row_lengths_0"
        return (f"{self.name}/value", f"{self.name}/shape") if self._has_shape_key else (self.name,)

    def cells(self, tracks: Mapping[str, Track], rows: int, owners: object) -> Cells:
        """Assemble these records' values for `decode.to_column`. Raises RowError."""
        stored = "bytes" if self._is_encoded else dtypes.WIRE_DTYPES[dtypes.kind_of(self.dtype)]
        values, *others = (
            _listed(tracks.get(key), "int64" if number else stored, rows, owners)
            for number, key in enumerate(self.keys)
        )
        present = np.ones(rows, bool) if values.valid is None else values.valid
        if self.outer and self.outer[0] is not None and (self._is_encoded or others):
            found = others[0].counts if len(self.outer) > 1 else values.counts
            _refuse(present & (found != self.outer[0]), f"expected {self.outer[0]} items")
        elif self._is_encoded and not self.outer:
            _refuse(present & (values.counts != 1), "an encoded tensor is one byte string")

        # An item is an encoded tensor, or else one value.
        flat, sizes = self._items(values)
        per_item = 1 if self._is_encoded else math.prod(dim or 0 for dim in self.inner)
        steps = None
        if len(self.outer) > 1:
            steps, items = others[0].counts, others[0].flat.values
            negative = _sums((items < 0) | (items >= 2**31), steps) > 0
            wrong = negative | (_sums(items, steps) * per_item != values.counts)
            _refuse(wrong, "the row lengths do not add up to the number of values")
            items = items * per_item
        elif self._is_sequence:
            steps, items = values.counts, np.ones(values.counts.sum(), np.int64)
        else:
            items = values.counts
        counts = items.astype(np.int64) if sizes is None else _sums(sizes, items)

        track, valid = values.track, values.valid
        if steps is not None:
            track, valid = track._replace(steps=np.where(present, steps, -1)), None
        if None not in self._shape[1:]:
            return Cells(track, flat, counts, None, valid)
        if self._has_shape_key:
            wrong = others[0].counts != values.counts * len(self.inner)
            _refuse(wrong, f"a tensor needs a shape of {len(self.inner)} dimensions")
        stated = others[0].flat.values if self._has_shape_key else None
        return Cells(track, flat, counts, None, valid, self._shapes(track, counts, valid, stated))

    def _items(self, values: Cells) -> tuple[Column, Array | None]:
        """Decode all the values, and count those of each encoded tensor."""
        flat = values.flat
        if not self._is_encoded:
            if self.dtype == "uint64":  # stored as the int64 with the same bits
                flat = Column("uint64", flat.values.view(np.uint64))
            return flat, None
        with errors_in(row=lambda item: row_in(splits_from(values.counts), item)):
            if self.encoding == "zlib":
                strings = spans.to_objects(flat.values, False)
                flat = text_column("bytes", [_inflated(*pair) for pair in enumerate(strings)])
            data, sizes = tensors.from_raw(flat.values, self.dtype)
            if None not in self.inner:
                wrong = sizes != math.prod(dim or 0 for dim in self.inner)
                _refuse(wrong, f"an encoded tensor does not have the shape {self.inner}")
        return Column(self.dtype, data), sizes

    def _shapes(
        self, track: Track, counts: Array, valid: Array | None, stated: Array | None
    ) -> tuple[Array, Array]:
        """Work out the rank and dimensions of each tensor that is not null."""
        shape = self._shape
        cells = np.arange(len(counts)) if valid is None else np.flatnonzero(valid)
        if stated is None:  # one dimension varies, so it follows from the count
            dims = np.tile(np.array([dim or 0 for dim in shape], np.int64), (len(cells), 1))
            known = math.prod(dim for dim in shape if dim is not None)
            dims[:, shape.index(None)] = counts[cells] // max(known, 1)
        else:
            dims = stated.reshape(len(cells), len(shape))
        too_large = dims.clip(1).prod(axis=1, dtype=np.float64) >= 2**31
        wrong = too_large | (dims < 0).any(axis=1) | (dims.prod(axis=1) != counts[cells])
        if wrong.any():
            cell = int(cells[wrong.argmax()])
            expected = shape if stated is None else tuple(dims[wrong.argmax()].tolist())
            problem = f"{counts[cell]} values do not make the shape {expected}"
            raise RowError(problem, track.row_of(cell))
        return np.full(len(cells), len(shape)), dims.reshape(-1)


class AssembledSchema(Schema):
    """A schema with features that need `Layout.cells`, so that its parser would misread them."""

    def __init__(self, features: Mapping[str, Feature], assembled: str) -> None:
        super().__init__(features)
        self._assembled = assembled

    def tf_parser(self) -> NoReturn:
        """Raise SchemaError, since no parser from this schema would be right."""
        raise SchemaError(
            f"TFDS stores {self._assembled!r} in a way that this parser would not undo; use "
            "batches(...).to_tensorflow(), or leave the feature out with columns="
        )

    tf_features = tf_sequence_features = tf_parser


def _listed(track: Track | None, dtype: str, rows: int, owners: object) -> Cells:
    """Unpack the lists that some records hold under one key."""
    track = track or decode.absent(rows, sequence=False)
    if track.steps is not None:
        raise RowError("expected a context feature, got a feature list", track.first_row())
    cells = decode.unpack(track, Feature(dtype), owners)
    if cells.flat.dtype is None:
        return cells._replace(flat=Column(dtype, np.zeros(0, dtypes.storage(dtype))))
    return cells


def _sums(values: Array, counts: Array) -> Array:
    """Sum consecutive runs of values, which have these lengths."""
    return np.diff(splits_from(values)[splits_from(counts)])


def _refuse(wrong: Array, problem: str) -> None:
    if wrong.any():
        raise RowError(problem, int(wrong.argmax()))


def _inflated(number: int, data: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        content = stream.decompress(data, _MOST_BYTES)
    except zlib.error as error:
        raise RowError(f"the tensor is not zlib data ({error})", number) from None
    if not stream.eof:
        raise RowError("the tensor's zlib data is cut short, or holds over 2 GiB", number)
    return content
