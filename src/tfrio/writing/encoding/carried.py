"""How the features of records that were read carry over into those that are written."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfrio.codec.decode import is_loose
from tfrio.codec.encode import Sighting
from tfrio.columns.column import Part
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature


def completed(stated: Feature, stored: Feature) -> Feature:
    """What the user stated, with whatever that leaves out taken from the input."""
    encoding, sequence = stated.encoding or stored.encoding, stated.sequence or stored.sequence
    takes_apart = stated.encoding == "raw" and stored.dtype in dtypes.TEXT
    reshaped = takes_apart or sequence != stored.sequence
    if reshaped or (is_loose(stored) and encoding != stored.encoding):
        return dataclasses.replace(stated, encoding=encoding, sequence=sequence)
    return Feature(
        stated.dtype or stored.dtype,
        stored.shape if stated.shape is None else stated.shape,
        encoding=encoding,
        sequence=sequence,
        default=stored.default if stated.default is None else stated.default,
        nullable=stated.nullable,
        class_names=stated.class_names or stored.class_names,
    )


def after_transform(stored: Feature, result: Sequence[Part]) -> Feature:
    """What a transform's result keeps of the feature whose name it has.

    Values of another type, such as the ids of words, or a list's length, are stored as usual.
    """
    typed = [part.column for part in result if part.column.dtype is not None]
    are_lists = all(column.shape for column in typed)
    same_type = all(column.dtype == stored.dtype for column in typed)
    keeps_encoding = same_type or (is_loose(stored) and stored.encoding == "tensor" and are_lists)
    return Feature(
        encoding=stored.encoding if keeps_encoding else None,
        sequence=stored.sequence and are_lists,
    )


def as_declared(feature: Feature, sightings: list[Sighting]) -> list[Sighting]:
    """Sightings with the feature's own shape, where its values alone would show a narrower one."""
    if feature.dtype is not None and not sightings:
        sightings = [Sighting(0, feature.dtype, feature.shape, False)]
    if feature.shape is None:
        return sightings
    return [sighting._replace(shape=feature.shape) for sighting in sightings]
