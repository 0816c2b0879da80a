"""`mode="append"`: new values take the stored form of the set's features, which may only widen."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Sequence

import numpy as np

from tfrio.codec import decode
from tfrio.codec.encode import Rounding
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
# The integers up to these are exact in each float dtype.
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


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
            dtype = "float32" if new.dtype == "float64" and not new.encoding else new.dtype
            merge_stored(name, old, dataclasses.replace(new, dtype=dtype, shape=old.shape))
    return plan


def _unlisted(folder: Location, manifest: Manifest, listed: Schema) -> dict[str, Feature]:
    """Sample the features whose kind only serialized records show, from two shards."""
    found: dict[str, Feature] = {}
    shards = [] if manifest.complete else [shard for shard in manifest.shards if shard.records]
    for shard in {*shards[:1], *shards[-1:]}:
        if (stat := (folder / shard.name).stat()) is None:
            continue
        file = RecordFile(folder / shard.name, stat, shard)
        # Records that are no Examples have no features to agree with.
        with (
            contextlib.closing(file.blocks(_SAMPLE_BYTES)) as blocks,
            contextlib.suppress(RowError),
        ):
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


def seeds_of(plan: Plan) -> dict[str, str]:
    """Return the dtypes that the set's features have already."""
    return {name: feature.dtype for name, feature in plan.stored.items() if feature.dtype}


def as_stored(name: str, parts: list[Part], stored: Feature) -> list[Part]:
    """Convert values to the stored feature's kind and unit. Raises RowError if one would change."""
    converted = []
    for part in parts:
        try:
            converted.append(Part(part.rows, _converted(part.column, stored)))
        except RowError as error:
            problem = _misfit(name, part.column, stored)
            raise RowError(problem, part.row(error.row)) from None
    return converted


def _converted(column: Column, stored: Feature) -> Column:
    source, target = column.dtype, stored.dtype
    if source is None or target is None or source == target:
        return column
    if stored.encoding:  # floats are left to `measure_rounding`
        return cast(column, target) if target in dtypes.INTEGERS else column
    if common_dtype(target, source) and (target in dtypes.FLOATS or source not in dtypes.FLOATS):
        return column  # the feature widens, or the encoder makes floats of them
    is_time = dtypes.is_time(source) or dtypes.is_time(target)
    if is_time and dtypes.widen(source, target) is None and not is_all_null(column):
        raise RowError("", first_valid_row(column))  # a cast would have to guess a unit or a zone
    return cast(column, target)


def measure_rounding(parts: Sequence[Part], stored: Feature) -> Rounding | None:
    """Measure what an encoded feature's dtype does to floats, as the encoder does for float32."""
    dtype = str(stored.dtype)
    columns = [part.column for part in parts if part.column.dtype in dtypes.FLOATS]
    if not (columns and stored.encoding and dtype in _EXACT_UP_TO):
        return None
    values = [c.values if c.valid is None or c.splits else c.values[c.valid] for c in columns]
    given = np.concatenate([each.astype(np.float64).ravel() for each in values])
    finite, most = given[np.isfinite(given)], sys.float_info.max
    with np.errstate(all="ignore"):  # a value that becomes infinite is refused when it is cast
        errors = abs(finite.astype(dtypes.storage(dtype)).astype(np.float64) - finite)
    large = finite[(errors > 0) & (abs(finite) >= _EXACT_UP_TO[dtype])]
    return (
        float(finite.min(initial=most)),
        float(finite.max(initial=-most)),
        float(errors.max(initial=0)),
        float(next(iter(large[abs(large) <= 2**53]), 0)),
        float(abs(large).max(initial=0)),
        bool(np.isnan(given).any()),
    )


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
