"""What carries over from a write's input to its output: features, meanings and provenance."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from tfrio.columns.column import Part, Parts
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, is_loose
from tfrio.schema.merge import has_meaning, meaning_conflict, overlay, with_meaning
from tfrio.schema.provenance import Provenance
from tfrio.writing.options import Options
from tfrio.writing.plan import UNSTATED, Plan


def input_features(
    plan: Plan, origins: Mapping[str, tuple[Feature, bool]], parts: Parts
) -> dict[str, Feature]:
    """Return how to write the columns of an input that knows its features.

    Args:
        origins: The input's feature that each is or replaces, and whether its values are unchanged.
    """
    features: dict[str, Feature] = {}
    for name, (known, is_same) in origins.items():
        if known.image and any(part.column.dtype not in (None, "bytes") for part in parts[name]):
            known = with_meaning(known, None)  # the input has decoded them
        stated = plan.schema.get(name, UNSTATED)
        is_settled = name in plan.stored or (plan.strict and (stated.dtype or stated is UNSTATED))
        if not is_settled:
            kept = known if is_same else _after_transform(known, parts[name])
            features[name] = _completed(stated, kept)
        elif is_same and has_meaning(known):
            # A contract or a set decides the storage, but has to be told what these ids mean.
            features[name] = with_meaning(stated, overlay(stated, known))
    return features


def _completed(stated: Feature, known: Feature) -> Feature:
    """Overlay a stated feature on the input's, unless it changes what a value's shape describes."""
    if stated.image and not stated.encoding and known.dtype != "bytes":  # pixels, to be compressed
        known = Feature(sequence=known.sequence)
    takes_apart = stated.encoding == "raw" and known.dtype in dtypes.TEXT
    reshaped = takes_apart or (stated.sequence and not known.sequence)
    if reshaped or (is_loose(known) and stated.encoding not in (None, known.encoding)):
        known = with_meaning(Feature(encoding=known.encoding, sequence=known.sequence), known)
    # Whether there are nulls, and how empty lists are stored, is found out again.
    return overlay(stated, dataclasses.replace(known, nullable=False, _unset_is_empty=False))


def _after_transform(known: Feature, result: Sequence[Part]) -> Feature:
    """Return what a transform's result keeps of the feature whose name it has.

    Values of another type, such as the ids of words, or a list's length, are stored as usual.
    """
    typed = [part.column for part in result if part.column.dtype is not None]
    are_lists = all(column.shape for column in typed)
    same_type = all(column.dtype == known.dtype for column in typed)
    keeps_encoding = same_type or (is_loose(known) and known.encoding == "tensor" and are_lists)
    return Feature(
        encoding=known.encoding if keeps_encoding else None, sequence=known.sequence and are_lists
    )


def with_meanings(plan: Plan, schema: Schema) -> Schema:
    """Return the schema with the digest of each vocabulary or hash in `transform=`.

    In an append, a feature that the user stated drops a meaning that disagrees with the set's,
    unless the statement itself has one or is strict.
    """
    features = dict(schema)
    if isinstance(plan.transform, Mapping):
        from tfrio.transforms.protocol import vocabulary_of

        for column, steps in plan.transform.items():
            name = plan.renamed(column)
            if name in features and (digest := vocabulary_of(steps)):
                features[name] = dataclasses.replace(features[name], vocabulary=digest)
    for name in plan.user_schema.keys() & plan.stored.keys() & features.keys():
        overrides = not (plan.strict or has_meaning(plan.user_schema[name]))
        if overrides and meaning_conflict(plan.stored[name], features[name]):
            features[name] = with_meaning(features[name], None)
    return Schema(features)


def provenances(options: Options) -> list[Provenance]:
    """Return what each output of a write remembers, as far as its input has been read."""
    provenance = options.provenance()
    if options.shuffle:
        provenance = provenance.with_gaps("shuffled")
    found = [provenance]
    if (split := options.split) is not None:
        from tfrio.transforms.split import GivenSplit, part_of

        parts = [] if isinstance(split, GivenSplit) else list(split.fractions)
        found = [provenance.with_split(part_of(split, name)) for name in parts]
        found = found or [provenance] * len(split.fractions)
    # A key is remembered under the name that the records have for it.
    renamed = Plan.of(options).renamed
    return [
        Provenance(tuple(s._replace(by=tuple(map(renamed, s.by))) for s in each.splits), each.gaps)
        for each in found
    ]
