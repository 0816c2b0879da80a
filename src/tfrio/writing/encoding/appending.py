"""`mode="append"`: new values take the stored form of the set's features, which may only widen."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from tfrio.codec import decode
from tfrio.columns.cast import cast, first_valid_row, is_all_null
from tfrio.columns.column import Column, Part
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, schema_from_json, with_open_length
from tfrio.schema.merge import common_dtype, merge_stored, merge_stored_schemas, overlay
from tfrio.schema.ragged import Array
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.writing.encoding import carried
from tfrio.writing.plan import UNSTATED, Plan

_SAMPLE_BYTES = 256 << 10


def plan_for(plan: Plan, sets: Sequence[tuple[Location, Manifest]]) -> Plan:
    """Return the plan for appending to these sets, each with its folder. Raises if it cannot."""
    stored = merge_stored_schemas(schema_from_json(manifest.schema) for _, manifest in sets)
    if plan.strict and stored:
        for name in plan.schema.keys() - stored.keys():
            raise SchemaError(f"strict=True, and the set has no feature {name!r}")
    features = dict(plan.schema)
    for name, old in stored.items():
        stated = plan.schema.get(name, UNSTATED)
        fixed = Feature(
            # Encoded values are bytes in one dtype, so they cannot widen.
            old.dtype if old.encoding or plan.strict else None,
            old.shape if plan.strict else None,
            encoding=old.encoding,
            sequence=old.sequence,
            image=old.image and old.image._replace(shape=None),
            default=old.default,
            nullable=old.nullable and name not in plan.schema,
        )
        features[name] = overlay(stated, fixed)
    plan = plan._replace(
        schema=Schema(features),
        stored=stored,
        unlisted=Schema({n: f for pair in sets for n, f in _unlisted(*pair, stored).items()}),
        appends=True,
        first_position=sum(shard.records for _, old in sets for shard in old.shards),
    )
    # A clash shows now, and not when all is written.
    for name, new in carried.with_meanings(plan, plan.schema).items():
        if old := stored.get(name):
            dtype = dtypes.as_stored(new.dtype, new.encoding)
            merge_stored(name, old, dataclasses.replace(new, dtype=dtype, shape=old.shape))
    return plan


def _unlisted(folder: Location, manifest: Manifest, listed: Schema) -> dict[str, Feature]:
    """Sample the features whose kind only serialized records show, from two shards."""
    found: dict[str, Feature] = {}
    shards = [] if manifest.complete else [shard for shard in manifest.shards if shard.records]
    for shard in {*shards[:1], *shards[-1:]}:
        if (stat := (folder / shard.name).stat()) is None:
            continue
        blocks = RecordFile(folder / shard.name, stat, shard).blocks(_SAMPLE_BYTES)
        # Records that are no Examples have no features to agree with.
        with contextlib.closing(blocks), contextlib.suppress(RowError):
            block = next(blocks)
            for name, track in decode.parse(block.payloads()).items():
                if not listed.get(name, UNSTATED).dtype and len(track.values) == 1:
                    dtype = dtypes.WIRE_DTYPES[next(iter(track.values))]
                    found[name] = Feature(dtype, sequence=track.steps is not None)
    return found


def check_unlisted(plan: Plan, added: Schema) -> None:
    """Raise if a new feature is of another kind than in the set's serialized records."""
    for name in plan.unlisted.keys() & added.keys():
        old, new = plan.unlisted[name], added[name]
        dtype = "bytes" if new.encoding else new.dtype or old.dtype
        merge_stored(name, old, Feature(dtype, sequence=new.sequence))


def check_serialized(plan: Plan, payloads: Array) -> None:
    """Raise RowError for a serialized record that the set's manifest could not read."""
    known = {**plan.stored, **plan.unlisted}
    for name, track in decode.parse(payloads, list(known)).items() if known else ():
        feature = with_open_length(known[name])
        if feature.dtype is None:
            continue
        if feature.shape is None and feature.encoding != "tensor":
            feature = dataclasses.replace(feature, shape=(None,), default=None)
        try:
            decode.to_column(decode.unpack(track, feature, None), feature)
        except RowError as error:
            found = error.problem.split("; ")[0]  # without its advice, which is for readers
            problem = (
                f"the set stores it as {known[name]!r}, and this serialized record does not fit "
                f"that ({found}); append tfrio.decode(records), whose values can be converted"
            )
            raise RowError(problem, error.row, name) from None


def as_stored(name: str, part: Part, stored: Feature) -> Part:
    """Convert values to the stored feature's kind and unit. Raises RowError if one would change."""
    try:
        return Part(part.rows, _converted(part.column, stored))
    except RowError as error:
        raise RowError(_misfit(name, part.column, stored), part.row(error.row)) from None


def _converted(column: Column, stored: Feature) -> Column:
    source, target = column.dtype, stored.dtype
    if source is None or target is None or source == target:
        return column
    if stored.encoding:  # floats are left to the check on rounding
        return cast(column, target) if target in dtypes.INTEGERS else column
    if common_dtype(target, source) and (target in dtypes.FLOATS or source not in dtypes.FLOATS):
        return column  # the feature widens, or the encoder makes floats of them
    is_time = dtypes.is_time(source) or dtypes.is_time(target)
    if is_time and dtypes.widen(source, target) is None and not is_all_null(column):
        raise RowError("", first_valid_row(column))  # a cast would have to guess a unit or a zone
    return cast(column, target)


def _misfit(name: str, column: Column, stored: Feature) -> str:
    """Describe a value that the set cannot hold, and the way out."""
    source, target = str(column.dtype), stored.dtype
    problem = (
        f"the set stores it as {target}, which an append cannot change, and this {source} value "
        "does not fit that"
    )
    rewrite = "tfrio.write(tfrio.read(path), path, schema={}, mode='overwrite')".format
    if source in dtypes.INTEGERS and target in dtypes.INTEGERS:
        return f"{problem}; first widen the set, with {rewrite({name: 'int64'})}"
    if source not in dtypes.FLOATS or target not in (*dtypes.INTEGERS, *dtypes.FLOATS):
        cure = "convert the values with transform=, or store them under another name with rename="
        if (stored.shape or ())[:1] == (None,):
            cure += f". If the set's lists are all empty, first call {rewrite({name: source})}"
        return f"{problem}; {cure}"
    if target in dtypes.INTEGERS and np.isnan(column.values).any():
        return f"{problem}; NaN is no null, so in pandas use a nullable dtype such as 'Int64'"
    return f"{problem}; first widen the set, with {rewrite({name: 'float32'})}"
