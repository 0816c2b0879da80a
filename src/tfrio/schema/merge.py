"""The one rule for combining two descriptions of a feature, and the one for overriding it.

A merge widens what it can without changing a value, and refuses the rest. Reading several sets,
mixing, appending, copying and repairing all use it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, Shape, is_loose, merge_shapes, with_full_default
from tfrio.schema.images import ANY_IMAGE

_MEANINGS = ("class_names", "vocabulary", "image", "_tfds")
# How each caller words a refusal. `why` explains a difference that the two reprs may not show.
READING = (
    "feature {name!r} is {first!r} in one set and {second!r} in another{why}; read them apart, "
    "state it in schema=, or leave it out with columns="
)
MIXING = (
    "feature {name!r} is {first!r} in one dataset and {second!r} in another{why}, so they cannot "
    "be mixed; read both with one type and the same class_names in schema=, or leave it out with "
    "columns="
)
COPYING = (
    "feature {name!r} is {first!r} in one input and {second!r} in another{why}; write them apart, "
    "state it in schema=, or leave it out with columns="
)
APPENDING = (
    "feature {name!r}: the set has {first!r}, and the append has {second!r}{why}; store it as the "
    "set does, or write it under another name with rename="
)


def overlay(stated: Feature, known: Feature) -> Feature:
    """Return `stated`, with whatever it leaves out taken from `known`."""
    ids = stated if stated.class_names or stated.vocabulary else known
    return Feature(
        stated.dtype or known.dtype,
        known.shape if stated.shape is None else stated.shape,
        encoding=stated.encoding or known.encoding,
        sequence=stated.sequence or known.sequence,
        default=known.default if stated.default is None else stated.default,
        nullable=stated.nullable or known.nullable,
        class_names=ids.class_names,
        vocabulary=ids.vocabulary,
        image=stated.image.over(known.image) if stated.image else known.image,
        _tfds=stated._tfds or known._tfds,
        _unset_is_empty=stated._unset_is_empty or known._unset_is_empty,
    )


def has_meaning(feature: Feature) -> bool:
    """Return whether the feature says what its integers or bytes stand for."""
    return bool(feature.class_names or feature.vocabulary or feature.image or feature._tfds)


def with_meaning(feature: Feature, source: Feature | None) -> Feature:
    """Return `feature` with the class names and other meanings of `source`, or with none."""
    meanings: dict[str, Any] = {name: getattr(source, name, None) for name in _MEANINGS}
    if all(getattr(feature, name) == value for name, value in meanings.items()):
        return feature
    return dataclasses.replace(feature, **meanings)


def meaning_conflict(first: Feature, second: Feature) -> str | None:
    """Describe how one value would mean two things, or return None. An unknown meaning fits any."""
    for label, (a, b) in enumerate(zip(first.class_names or (), second.class_names or ())):
        if a != b:
            return f"the class names disagree: {label} is both {a!r} and {b!r}"
    if first.vocabulary and second.vocabulary and first.vocabulary != second.vocabulary:
        return "its ids come from two different vocabularies or hashes"
    if first.image and second.image and first.image.conflicts_with(second.image):
        return "only one holds images of float32, which their files do not show"
    return None


def merge_meanings(name: str, first: Feature, second: Feature, wording: str = COPYING) -> Feature:
    """Return `first` with the meanings that hold for both. Raises SchemaError."""
    if why := meaning_conflict(first, second):
        raise _refusal(wording, name, first, second, why)
    names = max(first.class_names or (), second.class_names or (), key=len) or None
    vocabulary = first.vocabulary or second.vocabulary
    if (image := first.image or second.image) is not None:
        # Bytes that are not known to be images may be any, though floats stay floats.
        unknown = ANY_IMAGE._replace(dtype="float32" if image.dtype == "float32" else None)
        for each in first, second:
            image = image.merged(each.image or (unknown if each.dtype else image))
    tfds = first._tfds or second._tfds
    both = Feature(class_names=names, vocabulary=vocabulary, image=image, _tfds=tfds)
    return with_meaning(first, both)


def common_dtype(first: str, second: str) -> str | None:
    """Return the dtype for the numbers or text of both, or None.

    Integers join floats as floats. The cast refuses any integer that this would change.
    """
    common = dtypes.promote(first, second)
    return "float64" if common and "float64" in (first, second) else common


def merge_features(name: str, first: Feature, second: Feature, wording: str = READING) -> Feature:
    """Return the feature that holds the values of both, with the default of the first.

    Raises:
        SchemaError: No feature does. `wording` is its message.
    """
    dtype, shape = first.dtype or second.dtype, _merged_shape(first, second)
    fits = (first.encoding, first.sequence) == (second.encoding, second.sequence)
    if first.dtype and second.dtype:
        dtype = common_dtype(first.dtype, second.dtype)
        # Encoded values are bytes in one dtype, so they cannot widen.
        fits &= dtype is not None and (not first.encoding or first.dtype == second.dtype)
        is_open = first.shape is None or second.shape is None or first.encoding == "tensor"
        fits &= shape is not None or is_open
    if not fits:
        raise _refusal(wording, name, first, second)
    return dataclasses.replace(
        merge_meanings(name, first, second, wording),
        dtype=dtype,
        shape=shape,
        nullable=first.nullable or second.nullable,
        _unset_is_empty=first._unset_is_empty or second._unset_is_empty,
    )


def _merged_shape(first: Feature, second: Feature) -> Shape | None:
    if first.dtype and second.dtype:
        return merge_shapes(first.shape, second.shape, freely=first.encoding == "tensor")
    # A feature with no dtype has had only nulls, which fit any shape, or empty lists.
    typed, untyped = (first, second) if first.dtype else (second, first)
    if untyped._unset_is_empty and typed.shape is not None:
        return (None, *typed.shape[1:])
    return typed.shape


def merge_decoded(name: str, first: Feature, second: Feature) -> Feature:
    """Merge features whose records are already decoded, as in a mixture.

    Encodings no longer matter, and defaults have been filled in.
    """
    dtype = common_dtype(str(first.dtype), str(second.dtype))
    shape = merge_shapes(first.shape, second.shape, freely=False)
    may_widen = shape is not None and not (first.sequence or is_loose(first) or is_loose(second))
    has_shape = may_widen or first.shape == second.shape
    if not (dtype and has_shape and first.sequence == second.sequence):
        raise _refusal(MIXING, name, first, second)
    return dataclasses.replace(
        merge_meanings(name, first, second, MIXING),
        dtype=dtype,
        shape=shape,
        default=None,
        nullable=any(f.nullable and f.default is None for f in (first, second)),
    )


def merge_stored(name: str, old: Feature, new: Feature) -> Feature:
    """Merge features whose records will share one manifest, which must read both unchanged."""
    adds_something = has_meaning(new) or new._unset_is_empty or old.nullable != new.nullable
    if old == new and not adds_something:
        return old  # as for most features of most appends
    merged = merge_features(name, old, new, APPENDING)
    if old.dtype and new.dtype and dtypes.kind_of(old.dtype) != dtypes.kind_of(new.dtype):
        raise _refusal(APPENDING, name, old, new)
    is_settled = old.default is not None or old.nullable
    if is_settled and new.default is not None and not _same_default(old.default, new.default):
        raise _refusal(APPENDING, name, old, new, "a new default would change how old nulls read")
    # Nulls keep the value that they had under the narrower shape.
    holder = old if old.default is not None and (old.nullable or new.default is None) else new
    default = holder.default if merged.shape == holder.shape else with_full_default(holder).default
    return dataclasses.replace(merged, default=default)


def _same_default(first: object, second: object) -> bool:
    """Compare defaults, where one value stands for a list that repeats it. NaN equals NaN."""
    a, b = np.array(first, object), np.array(second, object)
    if a.ndim and b.ndim:
        return repr(first) == repr(second)
    return bool(a.size and b.size) and len({repr(value) for value in (*a.flat, *b.flat)}) == 1


def merge_stored_schemas(schemas: Iterable[Schema], empty: Container[int] = ()) -> Schema:
    """Merge the schemas of records that will share one manifest. What one lacks is nullable.

    Args:
        empty: The positions of the schemas that have no records, and so make nothing null.
    """
    features: dict[str, Feature] = {}
    filled = []
    for position, schema in enumerate(schemas):
        filled += [] if position in empty else [schema]
        for name, new in schema.items():
            features[name] = merge_stored(name, features[name], new) if name in features else new
    for name in {name for schema in filled for name in features.keys() - schema.keys()}:
        features[name] = dataclasses.replace(features[name], nullable=True)
    return Schema(features)


def _refusal(
    wording: str, name: str, first: Feature, second: Feature, why: str = ""
) -> SchemaError:
    why = why and f" ({why})"
    return SchemaError(wording.format(name=name, first=first, second=second, why=why))
