"""The manifest of a set after an append. Features may be added and widened, and nothing else."""

from __future__ import annotations

import dataclasses

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError, TfrioError
from tfrio.schema.feature import Feature, Schema, schema_from_json, schema_to_json, with_open_length
from tfrio.schema.merge import merge_stored
from tfrio.storage.sets.manifest import Manifest


def merged_manifest(old: Manifest | None, added: Manifest, strict: bool = False) -> Manifest:
    """The set with the shards of `added` at its end. Raises if the two cannot be one set."""
    if old is None:
        if not added.shards:
            raise TfrioError(f"the set {added.name!r} was removed during the append")
        return added
    has_sidecars = bool((added.shards or old.shards)[0].sidecar)
    check_layout(old, added.compression, added.partition_by, has_sidecars)
    filled = any(s.records for s in old.shards), any(s.records for s in added.shards)
    before = schema_from_json(old.schema)
    schema = merged_schema(before, schema_from_json(added.schema), filled, strict)
    if (filled[1] and not added.complete) or not old.complete:
        # Records that came serialized may lack any feature, or hold it in any length.
        known = before if added.complete else {}
        schema = Schema({n: f if n in known else _opened(f) for n, f in schema.items()})
    for name in old.partition_by:
        if name in before and (before[name].dtype == "bool") != (schema[name].dtype == "bool"):
            raise _clash(name, before[name], schema[name], "the set names its folders after")
    return old._replace(
        shards=old.shards + added.shards,
        schema=schema_to_json(schema),
        complete=old.complete and (added.complete or not filled[1]),
        appends=old.appends + added.appends,
        provenance=old.provenance.after_append(added.provenance),
    )


def check_layout(
    old: Manifest, compression: str | None, partition_by: tuple[str, ...], has_sidecars: bool
) -> None:
    """Raise unless an append stores its shards as the set does."""
    if compression != old.compression:
        wanted = f"compression={old.compression!r}"
    elif partition_by != old.partition_by:
        wanted = f"partition_by={list(old.partition_by) or None}"
    elif has_sidecars != bool(old.shards[0].sidecar):
        wanted = "no sidecar" if has_sidecars else "a sidecar"
    else:
        return
    raise SchemaError(f"the set {old.name!r} was written with {wanted}, so an append must be too")


def merged_schema(
    old: Schema, new: Schema, has_records: tuple[bool, bool] = (True, True), strict: bool = False
) -> Schema:
    """Return the schema of a set after an append.

    Args:
        has_records: Whether there are any records of the old schema, and any of the new.
        strict: Refuse a new feature, or a wider type or shape.
    """
    features = {}
    for name in {**old, **new}:
        if name not in new or name not in old:
            if strict and name not in old:
                raise SchemaError(f"strict=True, and the set has no feature {name!r}")
            only = old.get(name) or new[name]
            is_absent = has_records[name in old]
            features[name] = dataclasses.replace(only, nullable=only.nullable or is_absent)
            continue
        both = features[name] = merge_stored(name, old[name], new[name])
        if strict and (both.dtype, both.shape) != (old[name].dtype, old[name].shape):
            raise _clash(name, old[name], new[name], "strict=True, but the set has")
        if both.default is not None and both.shape != old[name].shape:
            try:
                check_defaults({name: both})
            except SchemaError:
                subject = "its default would not fit the wider shape, as the set has"
                raise _clash(name, old[name], new[name], subject) from None
    return Schema(features)


def _opened(feature: Feature) -> Feature:
    return dataclasses.replace(with_open_length(feature), nullable=True)


def _clash(name: str, old: Feature, new: Feature, subject: str) -> SchemaError:
    return SchemaError(f"feature {name!r}: {subject} {old!r}, and the append has {new!r}")
