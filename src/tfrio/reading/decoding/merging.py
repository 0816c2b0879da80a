"""How to read one feature, when several manifests and the user each describe it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, merge_shapes


@dataclasses.dataclass(frozen=True)
class Field:
    """How to read one feature. In either of the two, None is what is still to be inferred."""

    stored: Feature = dataclasses.field(default_factory=Feature)
    wanted: Feature = dataclasses.field(default_factory=Feature)
    converts: bool = False  # the dtype was stated, so lists of any kind are converted to it
    guessed: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the records have to be looked at."""
        return self.wanted.dtype is None or self.wanted.shape is None


class SetField(NamedTuple):
    """How one set holds a feature, where the sets that are read together differ."""

    stored: Feature | None  # None if its manifest does not say
    default: object


def holds_times(feature: Feature) -> bool:
    """Whether the feature is known to be a date, a time or a duration."""
    return feature.dtype is not None and dtypes.is_time(feature.dtype)


def meaning(stored: Feature) -> tuple[str | None, str | None]:
    """What decides the values that the stored bytes stand for."""
    return stored.encoding, stored.dtype if stored.encoding or holds_times(stored) else None


def _default_in(feature: Feature, dtype: str | None) -> object:
    """A feature's default, for reading as `dtype`. A time that is a bare count gets its unit."""
    default = feature.default
    if default is None or dtype in (None, feature.dtype) or not holds_times(feature):
        return default
    given, stored = np.array(default), dtypes.storage(str(feature.dtype))
    if given.dtype.kind == "i" and dtypes.is_time(str(dtype)):
        return given.astype(stored)[()]
    return default


def merge_features(name: str, first: Feature, second: Feature) -> Field:
    """One feature of two sets that are read together."""
    dtype = first.dtype or second.dtype
    if first.dtype and second.dtype:
        dtype = dtypes.promote(first.dtype, second.dtype)
        if first.encoding and first.dtype != second.dtype:
            dtype = None
    shape = merge_shapes(first.shape, second.shape, freely=first.encoding == "tensor")
    if not (first.dtype and second.dtype):  # nothing but nulls says nothing of the shape
        shape = first.shape if first.dtype else second.shape
    unshaped = (
        shape is None and None not in (first.shape, second.shape) and first.encoding != "tensor"
    )
    if (
        (first.encoding, first.sequence) != (second.encoding, second.sequence)
        or (dtype is None and first.dtype)
        or unshaped
    ):
        raise SchemaError(
            f"feature {name!r} is {first!r} in one set and {second!r} in another; read them apart, "
            "state it in schema=, or leave it out with columns="
        )
    merged = dataclasses.replace(
        first,
        dtype=dtype,
        shape=shape,
        nullable=first.nullable or second.nullable,
        _unset_is_empty=first._unset_is_empty or second._unset_is_empty,
    )
    kinds = {dtypes.kind_of(f.dtype) for f in (first, second) if f.dtype}
    return Field(merged, merged, converts=len(kinds) > 1)


def stated_over(field: Field | None, stated: Feature) -> Field:
    """What the user stated, over what a manifest says."""
    if field is None:
        return Field(stated, stated, converts=stated.dtype is not None)
    known = field.wanted
    as_bytes = stated.dtype == "bytes" and not stated.encoding and known.dtype not in dtypes.TEXT
    if as_bytes or stated.encoding not in (None, known.encoding):
        return stated_over(None, dataclasses.replace(stated, nullable=known.nullable))
    wanted = dataclasses.replace(
        known,
        dtype=stated.dtype or known.dtype,
        shape=known.shape if stated.shape is None else stated.shape,
        sequence=known.sequence or stated.sequence,
        default=_default_in(known, stated.dtype) if stated.default is None else stated.default,
        nullable=known.nullable or stated.nullable,
    )
    if field.stored.dtype is None:
        return Field(wanted, wanted, converts=wanted.dtype is not None)
    return Field(field.stored, wanted, field.converts)
