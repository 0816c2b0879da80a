"""Refuse misspelt names in the options, which would otherwise do nothing in silence."""

from __future__ import annotations

from tfrio.errors import SchemaError
from tfrio.schema.feature import lineage, unknown_names
from tfrio.writing.inference.types import Inference
from tfrio.writing.plan import Plan


def check_names(plan: Plan, inference: Inference) -> None:
    """Raise for an option that names something which the data does not have."""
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
    # A function is not called on no rows, so then the names that it would give are not known.
    if (missing := sorted(plan.rename.keys() - inference.renamed)) and inference.seen:
        raise unknown_names("rename", missing, sorted(inference.inputs))
    written = {parent for name in inference.seen for parent in lineage(name)}
    for option, names in (("columns", plan.columns or ()), ("partition_by", plan.partition_by)):
        if missing := [name for name in names if name not in written]:
            raise unknown_names(option, missing, sorted(map(plan.renamed, inference.inputs)))
    for name, stated in plan.schema.items():
        if name in plan.stored or (plan.strict and name not in written):
            continue  # it may be missing, or else that was an error with its row
        if name in inference.seen:
            continue
        if not plan.keeps(name):  # then it should be a column, or the field of one
            origins = lineage(plan.before_rename(name))
            if callable(plan.transform) or not inputs.isdisjoint(origins):
                continue
        if name in written:
            raise SchemaError(f"schema names the struct {name!r}; name its fields, as parent/child")
        if not stated.nullable and stated.default is None:
            raise SchemaError(
                f"{unknown_names('schema', [name], inference.seen)}. If the feature may be "
                "absent, state it with nullable=True or a default"
            )
