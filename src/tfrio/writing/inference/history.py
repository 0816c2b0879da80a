"""Track the type and shape that one feature has had so far in a write."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

from tfrio.codec.conform import NO_STEPS, conflict
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Shape, merge_shapes
from tfrio.writing.plan import UNSTATED

NEVER = 2**62


class Correction(NamedTuple):
    """How one feature of a piece has to be stored, to agree with its history."""

    kind: int  # ABSENT if it is to be left out
    typed_from: int  # the first row whose empty list has that kind
    parents: list[str]  # the structs whose empty lists it takes over


@dataclasses.dataclass
class FeatureHistory:
    """One feature so far. The fields' names are a stored format, in the state of a write."""

    dtype: str | None = None
    typed_from: int = NEVER  # the first row whose empty list has a kind
    shapes: list[Any] = dataclasses.field(default_factory=list)  # none, or the widest so far
    declared: list[Any] | None = None  # the dtype and shape of a column with only nulls
    empty: bool = False  # it had lists with nothing in them
    unset: bool = False  # some of those were written with no kind
    written: bool = False

    def add_shape(self, shape: Shape | None, stated: Feature, row: int) -> None:
        """Widen the shape to hold this one too. Raises RowError if there is no such shape."""
        if not self.shapes or stated.shape is not None:
            self.shapes = [shape]
        elif self.shapes != [shape]:
            freely = stated.encoding == "tensor"
            wider = merge_shapes(self.shapes[0], shape, freely=freely)
            if wider is None and not freely:
                raise RowError(
                    f"expected the shape {self.shapes[0]}, like the values before it, but got "
                    f"{shape}; only the first dimension may vary, unless schema= states the "
                    "encoding 'tensor'",
                    row,
                )
            self.shapes = [wider]

    def absorb(self, other: FeatureHistory, stated: Feature) -> None:
        """Add the history of records that are already written. Raises RowError if they differ."""
        dtype = self.dtype or other.dtype
        if self.dtype and other.dtype and self.dtype != other.dtype:
            dtype = dtypes.promote(self.dtype, other.dtype)
            is_other_kind = dtypes.kind_of(self.dtype) != dtypes.kind_of(other.dtype)
            if not dtype or is_other_kind or stated.encoding:
                raise conflict(self.dtype, other.dtype, 0)
        for shape in other.shapes:
            self.add_shape(None if shape is None else tuple(shape), stated, 0)
        self.dtype, self.typed_from = dtype, min(self.typed_from, other.typed_from)
        self.declared = self.declared or other.declared
        self.empty |= other.empty
        self.unset |= other.unset
        self.written |= other.written

    def complete(self, stated: Feature, stored: Feature | None, nullable: bool) -> Feature:
        """Fill in what `stated` leaves open. `stored` is the feature of a set being appended to."""
        dtype, shape = self.declared or (None, ())
        if self.shapes:
            shape = self.shapes[0]
        elif stored:  # nulls fit any shape
            shape = stored.shape
        elif shape is None:
            shape = (None,)
        if shape is not None:
            shape = () if tuple(shape) == NO_STEPS else tuple(shape)
            shape = (None, *shape[1:]) if self.empty else shape
        if stated is UNSTATED and not self.unset:
            return _plain_feature(self.dtype or dtype, shape, nullable=nullable)
        return dataclasses.replace(
            stated,
            dtype=self.dtype or dtype,
            shape=shape if stated.shape is None else stated.shape,
            nullable=nullable,
            _unset_is_empty=self.unset,
        )


_plain_feature = functools.lru_cache(256)(Feature)  # a wide table has few distinct ones
