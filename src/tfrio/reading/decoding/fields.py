"""Settle how to read one feature, when several manifests and the user each describe it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.errors import SchemaError
from tfrio.schema import dtypes, merge
from tfrio.schema.feature import Feature, is_loose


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


def _default_in(feature: Feature, dtype: str | None) -> object:
    """Convert a default for reading as `dtype`: a time that is a bare count gets its unit."""
    default = feature.default
    if default is None or dtype in (None, feature.dtype) or not holds_times(feature):
        return default
    given, stored = np.array(default), dtypes.storage(str(feature.dtype))
    if given.dtype.kind == "i" and dtypes.is_time(str(dtype)):
        return given.astype(stored)[()]
    return default


def merge_features(name: str, first: Feature, second: Feature) -> Field:
    """Merge one feature of two sets that are read together."""
    merged = merge.merge_features(name, first, second)
    kinds = {dtypes.kind_of(f.dtype) for f in (first, second) if f.dtype}
    return Field(merged, merged, converts=len(kinds) > 1)


def merge_described(name: str, features: Sequence[Feature], stated: Feature | None) -> Field:
    """Merge one feature of all the sets that have it. Stating it settles most disagreements."""
    if stated is not None and any(
        merge.meaning_conflict(a, b) for a, b in itertools.combinations(_meanings(features), 2)
    ):
        features = [merge.with_meaning(feature, None) for feature in features]
    field = Field(features[0], features[0])
    for feature in features[1:]:
        try:
            merged = merge_features(name, field.wanted, feature)
        except SchemaError:
            if stated is None:
                raise
            merged = _merge_as_stated(name, field.wanted, feature, stated.dtype)
        field = merged._replace(converts=merged.converts or field.converts)
    return field


def _meanings(features: Sequence[Feature]) -> Iterable[Feature]:
    return {(f.class_names, f.vocabulary, f.image): f for f in features}.values()


def _merge_as_stated(name: str, first: Feature, second: Feature, dtype: str | None) -> Field:
    """Merge a feature whose sets disagree, given the dtype that the user stated."""
    if meaning(first) == meaning(second) or not (first.dtype and second.dtype):
        return Field()
    loose = first.encoding != second.encoding and first.encoding == "tensor" and is_loose(first)
    if dtype is None or (loose and dtype != "bytes"):
        return merge_features(name, first, second)  # raises: what is stated cannot settle it
    try:
        # Each set is decoded as it was stored, so only the shapes have to agree.
        alike = dataclasses.replace(second, dtype=first.dtype, encoding=first.encoding)
        return merge_features(name, first, alike)
    except SchemaError:
        return Field()


def stated_over(field: Field | None, stated: Feature) -> Field:
    """Apply what the user stated to what the manifests say."""
    if field is None:
        return Field(stated, stated, converts=stated.dtype is not None)
    known = field.wanted
    as_bytes = stated.dtype == "bytes" and not stated.encoding and known.dtype not in dtypes.TEXT
    if as_bytes or stated.encoding not in (None, known.encoding):
        return stated_over(None, dataclasses.replace(stated, nullable=known.nullable))
    known = dataclasses.replace(known, default=_default_in(known, stated.dtype))
    wanted = merge.overlay(stated, known)
    if field.stored.dtype is None:
        return Field(wanted, wanted, converts=wanted.dtype is not None)
    return Field(field.stored, wanted, field.converts)
