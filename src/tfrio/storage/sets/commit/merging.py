"""The manifest of a set after an append. Features may be added and widened, and nothing else."""

from __future__ import annotations

import dataclasses

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError, TfrioError
from tfrio.schema.feature import Feature, Schema, schema_from_json, schema_to_json, with_open_length
from tfrio.schema.merge import merge_stored_schemas
from tfrio.storage.sets.manifest import Earlier, Manifest


def merged_manifest(old: Manifest | None, added: Manifest) -> Manifest:
    """Add the shards of `added` to the end of a set. Raises if the two cannot be one set."""
    if old is None:
        if not added.shards:
            raise TfrioError(f"the set {added.name!r} was removed during the append")
        return added
    has_sidecars = bool((added.shards or old.shards)[0].sidecar)
    check_layout(old, added.compression, added.partition_by, has_sidecars)
    filled = old.records > 0, added.records > 0
    before = schema_from_json(old.schema)
    empty = [position for position, has_records in enumerate(filled) if not has_records]
    schema = merge_stored_schemas([before, schema_from_json(added.schema)], empty)
    for name, feature in before.items():
        if feature.shape != schema[name].shape:
            try:
                check_defaults({name: schema[name]})
            except SchemaError:
                subject = "its default would not fit the wider shape; the set has"
                raise _clash(name, feature, schema[name], subject) from None
    if (filled[1] and not added.complete) or not old.complete:
        # Records that came serialized may lack any feature, or hold it in any length.
        known = before if added.complete else {}
        opened = {n: with_open_length(f) for n, f in schema.items() if n not in known}
        opened = {n: dataclasses.replace(f, nullable=True) for n, f in opened.items()}
        schema = Schema({**schema, **opened})
    for name in old.partition_by:
        if name in before and (before[name].dtype == "bool") != (schema[name].dtype == "bool"):
            raise _clash(name, before[name], schema[name], "the set names its folders after")
    complete = old.complete and (added.complete or not filled[1])
    is_same = (schema, complete) == (before, old.complete)
    earlier = () if is_same else (Earlier(old.records, old.schema, old.complete),)
    # A replace takes its sidecar from these names, and would put any other column in the records.
    columns = list(dict.fromkeys([*old.job.get("sidecar", ()), *added.job.get("sidecar", ())]))
    return old._replace(
        shards=old.shards + added.shards,
        job=old.job | {"sidecar": columns} if columns else old.job,
        schema=schema_to_json(schema),
        complete=complete,
        earlier=old.earlier + earlier,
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


def check_unchanged(old: Schema, new: Schema) -> None:
    """Raise if an append adds or widens a feature, which `strict=True` forbids."""
    for name, both in merge_stored_schemas([old, new]).items():
        if name not in old:
            raise SchemaError(f"strict=True, and the set has no feature {name!r}")
        if (both.dtype, both.shape) != (old[name].dtype, old[name].shape):
            raise _clash(name, old[name], new[name], "strict=True, but the set has")


def _clash(name: str, old: Feature, new: Feature, subject: str) -> SchemaError:
    return SchemaError(f"feature {name!r}: {subject} {old!r}, and the append has {new!r}")
