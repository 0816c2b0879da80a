"""Settle how to read one feature: from several manifests, from `schema=`, and from the records."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio.codec.decode import Cells
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes, merge
from tfrio.schema.feature import (
    Feature,
    Schema,
    Shape,
    covers,
    is_empty_list,
    is_loose,
    merge_shapes,
)
from tfrio.schema.ragged import Array


class Field(NamedTuple):
    """How to read one feature. In either of the two, None is what is still to be inferred."""

    stored: Feature = Feature()
    wanted: Feature = Feature()
    converts: bool = False  # the dtype was stated, so lists of any kind are converted to it
    guessed: bool = False  # from a sample of the records

    @property
    def is_open(self) -> bool:
        """Whether the records have to be looked at."""
        return self.wanted.dtype is None or self.wanted.shape is None

    def wanting(self, **changes: Any) -> Field:
        """Change some attributes of the wanted feature."""
        return self._replace(wanted=dataclasses.replace(self.wanted, **changes))


class SetField(NamedTuple):
    """How one set holds a feature, where the sets that are read together differ."""

    stored: Feature | None  # None if its manifest does not say
    default: object

    def stored_for(self, field: Field) -> Feature:
        """Return how this set stores the feature that `field` reads from all sets."""
        if self.stored is not None:
            return self.stored
        if holds_times(field.stored) and holds_times(field.wanted):  # a count in the stated unit
            return dataclasses.replace(field.stored, dtype=field.wanted.dtype)
        return field.stored


def holds_times(feature: Feature) -> bool:
    """Tell whether the feature is known to be a date, a time or a duration."""
    return feature.dtype is not None and dtypes.is_time(feature.dtype)


def meaning(stored: Feature) -> tuple[str | None, str | None]:
    """Return what decides the values that the stored bytes stand for."""
    return stored.encoding, stored.dtype if stored.encoding or holds_times(stored) else None


# Several manifests


def merge_described(name: str, features: Sequence[Feature], stated: Feature | None) -> Field:
    """Merge one feature of all the sets that have it. Stating it settles most disagreements."""
    if stated is not None:
        distinct = {(f.class_names, f.vocabulary, f.image): f for f in features}.values()
        if any(merge.meaning_conflict(a, b) for a, b in itertools.combinations(distinct, 2)):
            features = [merge.with_meaning(feature, None) for feature in features]
    merged, converts = features[0], False
    for feature in features[1:]:
        try:
            merged, known = merge.merge_features(name, merged, feature), merged
            converts |= len({dtypes.kind_of(f.dtype) for f in (known, feature) if f.dtype}) > 1
        except SchemaError:
            if stated is None or (settled := _as_stated(name, merged, feature, stated)) is None:
                raise
            merged = settled
    return Field(merged, merged, converts)


def _as_stated(name: str, first: Feature, second: Feature, stated: Feature) -> Feature | None:
    """Merge features that disagree. Return None if what is stated cannot settle that."""
    if meaning(first) == meaning(second) or not (first.dtype and second.dtype):
        return Feature()
    loose = first.encoding != second.encoding and first.encoding == "tensor" and is_loose(first)
    if stated.dtype is None or (loose and stated.dtype != "bytes"):
        return None
    try:
        # Each set is decoded as it was stored, so only the shapes have to agree.
        alike = dataclasses.replace(second, dtype=first.dtype, encoding=first.encoding)
        return merge.merge_features(name, first, alike)
    except SchemaError:
        return Feature()


# What the user states


def stated_over(field: Field | None, stated: Feature) -> Field:
    """Apply what the user stated to what the manifests say."""
    if field is None:
        return Field(stated, stated, converts=stated.dtype is not None)
    known = field.wanted
    as_bytes = stated.dtype == "bytes" and not stated.encoding and known.dtype not in dtypes.TEXT
    if as_bytes or stated.encoding not in (None, known.encoding):
        return stated_over(None, dataclasses.replace(stated, nullable=known.nullable))
    changes_unit = holds_times(known) and holds_times(stated) and known.dtype != stated.dtype
    if changes_unit and (count := np.array(known.default)).dtype.kind == "i":
        default = count.astype(dtypes.storage(str(known.dtype)))[()]  # a bare count gets its unit
        known = dataclasses.replace(known, default=default)
    wanted = merge.overlay(stated, known)
    if field.stored.dtype is None:
        return stated_over(None, wanted)
    return Field(field.stored, wanted, field.converts)


def _is_pattern(key: str) -> bool:
    """Tell whether a key of `schema=` has a wildcard."""
    return "*" in key or "?" in key


def may_name_others(key: str, feature: Feature) -> bool:
    """Tell whether a key could be a pattern or a group, if no feature has that name."""
    return _is_pattern(key) or "[" in key or feature.shape is not None


def expand(stated: Schema, names: Collection[str]) -> tuple[Schema, list[str]]:
    """State each of these features that a pattern matches, or whose group is given a shape.

    A later key overrides an earlier one, and a feature's own name overrides all.

    Returns:
        The schema without patterns and groups, and the patterns that matched nothing.
    """
    features: dict[str, Feature] = {}
    own, unmatched = dict(stated), []
    shaped = {name for name, feature in stated.items() if feature.shape is not None}
    for key, feature in stated.items():
        if key in names or not may_name_others(key, feature):
            continue
        # A member with a shape of its own takes nothing, as the key may just be an absent feature.
        members = {n for n in names if feature.shape is not None and covers(key, n)} - shaped
        found = [n for n in names if n in members or fnmatch.fnmatchcase(n, key)]
        for name in sorted(found):
            features[name] = merge.overlay(feature, features.get(name, feature))
        if found or _is_pattern(key):
            del own[key]
        if not found and _is_pattern(key):
            unmatched.append(key)
    if len(own) == len(stated):
        return stated, unmatched
    for name, feature in own.items():
        features[name] = merge.overlay(feature, features.get(name, feature))
    return Schema(features), unmatched


def has_open_axis(feature: Feature) -> bool:
    """Tell whether the count of values must decide the length of an axis after the first."""
    return feature.shape is not None and is_loose(feature) and feature.encoding != "tensor"


def with_axis_filled(name: str, feature: Feature, shape: Shape, is_known: bool) -> Feature:
    """Give a feature a shape whose open axis follows from the shape that it was found to have.

    If the count varies, or `is_known` is False, each value becomes an array of its own.
    """
    found = feature.shape
    if feature.encoding == "tensor" or not is_known or found is None or None in found:
        return dataclasses.replace(feature, shape=shape, encoding="tensor")
    count, rest = math.prod(filter(None, found)), math.prod(filter(None, shape))
    if count % rest:
        raise SchemaError(
            f"feature {name!r} has {count} values, which do not make the shape {shape} in schema="
        )
    filled = tuple(count // rest if length is None else length for length in shape)
    return dataclasses.replace(feature, shape=filled)


# What the records hold


@dataclasses.dataclass
class Observed:
    """What the records so far have held under one name."""

    present: int = 0
    dtype: str | None = None  # of its values
    hint: str | None = None  # from the kind of its empty lists
    sequence: bool = False
    has_shape: bool = False
    shape: Shape | None = None  # the one that fits all; None for tensors of several ranks

    def add(self, cells: Cells, converts: bool) -> None:
        """Note more values. Raises RowError if they cannot join the earlier ones."""
        track, got = cells.track, cells.flat.dtype
        if self.dtype and got and self.dtype != got and not converts:
            raise RowError(
                f"expected {self.dtype} values, like those before, got {got}; state the "
                "feature's type in schema=, or leave it out with columns=",
                track.row_of(int((cells.counts > 0).argmax())),
            )
        if self.present and self.sequence != (track.steps is not None):
            raise RowError("it is a context feature in some records and a feature list in others")
        counts = cells.counts if cells.valid is None else cells.counts[cells.valid]
        self.present += len(counts) if track.steps is None else int((track.steps >= 0).sum())
        hints = (dtype for kind, dtype in dtypes.WIRE_DTYPES.items() if track.seen >> kind & 1)
        self.dtype, self.hint = self.dtype or got, self.hint or next(hints, None)
        self.sequence = track.steps is not None
        if len(counts):
            shape = _tensor_shape(*cells.shapes) if cells.shapes else _list_shape(counts)
            known, self.has_shape = self.shape if self.has_shape else shape, True
            self.shape = merge_shapes(known, shape, freely=cells.shapes is not None)

    def completed(self, wanted: Feature, may_be_absent: bool) -> Feature:
        """Fill in whatever a feature leaves open."""
        shape = wanted.shape
        if shape is None:
            shape = self.shape if self.has_shape or wanted.encoding == "tensor" else ()
        if is_empty_list(wanted.default) and shape and not wanted.sequence:
            shape = (None, *shape[1:])
        fallback = "float32" if wanted.encoding else self.hint or "bytes"
        return dataclasses.replace(
            wanted,
            dtype=wanted.dtype or self.dtype or fallback,
            shape=shape,
            sequence=wanted.sequence or self.sequence,
            nullable=wanted.nullable or may_be_absent,
        )


def _list_shape(counts: Array) -> Shape:
    if not counts[0] or (counts != counts[0]).any():
        return (None,)
    return () if counts[0] == 1 else (int(counts[0]),)


def _tensor_shape(ranks: Array, dims: Array) -> Shape | None:
    if (ranks != ranks[0]).any():
        return None
    table = dims.reshape(len(ranks), ranks[0])
    return tuple(int(axis[0]) if (axis == axis[0]).all() else None for axis in table.T)


@dataclasses.dataclass
class Survey:
    """What some records hold."""

    is_whole: bool  # whether they are all the records
    rows: int = 0
    names: set[str] = dataclasses.field(default_factory=set)  # those that were not chosen too
    features: dict[str, Observed] = dataclasses.field(default_factory=dict)
