"""Catches misspelt names in the options, which would otherwise do nothing, silently."""

from __future__ import annotations

from tfrio.errors import SchemaError, warn
from tfrio.schema.feature import lineage, unknown_names
from tfrio.writing.encode import Plan
from tfrio.writing.inference.types import Inference


def check_names(plan: Plan, inference: Inference, *, all_seen: bool) -> None:
    """Raise for an option that names something which the data does not have.

    A stream may simply have lacked a feature that its schema allows, so that gets a warning.
    """
    for name, fields in inference.stray_lists().items():
        raise SchemaError(
            f"feature {name!r} is a list of structs, which its first, empty lists could not show; "
            f"state its fields, as in schema={fields}"
        )
    if inference.serialized or not (inference.inputs or inference.seen):
        return
    inputs = inference.inputs | {parent for name in inference.inputs for parent in lineage(name)}
    for option, names in plan.named_inputs().items():
        missing = [n for n in names if n not in inputs and inference.inputs.isdisjoint(lineage(n))]
        if missing:
            raise unknown_names(option, missing, sorted(inference.inputs))
    written = {parent for name in inference.seen for parent in lineage(name)}
    if missing := [name for name in plan.columns or () if name not in written]:
        raise unknown_names("columns", missing, sorted(inference.inputs))
    for name, stated in plan.schema.items():
        if name in inference.seen or not plan.keeps(name):
            continue
        if name in written:
            raise SchemaError(f"schema names the struct {name!r}; name its fields, as parent/child")
        if all_seen or stated.dtype is None:
            raise unknown_names("schema", [name], inference.seen)
        if not stated.nullable and stated.default is None:
            warn(f"schema names {name!r}, which no record has; it is null throughout")
