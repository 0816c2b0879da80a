"""Apply the schema to a chunk's gaps: which features it must have, and what fills a null."""

from __future__ import annotations

import numpy as np

from tfrio.columns.cast import first_valid_row, is_all_null
from tfrio.columns.column import Part, Parts
from tfrio.columns.from_python import values_parts
from tfrio.errors import RowError, SchemaError
from tfrio.formats.tfds.metadata import STEPS
from tfrio.schema.feature import Feature, lineage
from tfrio.schema.ragged import Array
from tfrio.writing.plan import UNSTATED, Plan


def check_plan(plan: Plan) -> None:
    """Raise if a strict write could not succeed, whatever the data."""
    if not plan.schema:
        raise ValueError("strict=True checks the records against schema=, so give that too")
    for name, feature in plan.schema.items():
        if not plan.keeps(name) and feature.default is None and not feature.nullable:
            raise SchemaError(f"strict=True needs the feature {name!r}, which columns= leaves out")


def apply(plan: Plan, parts: Parts, rows: int) -> None:
    """Change `parts` in place. Raises RowError for a null or a feature that is not allowed."""
    _share_empty_lists(plan, parts)
    if plan.strict:
        _enforce_strict(plan, parts, rows)
    if plan.tfds:
        for name in filter(plan.keeps, {**parts, **plan.schema}):
            stated, found = plan.schema.get(name, UNSTATED), parts.get(name, [])
            if stated.default is not None and len(nulls := _null_rows(found, rows)):
                parts[name] = _with_default(name, found, nulls, stated)


def check_steps(plan: Plan, parts: Parts, rows: int) -> None:
    """Raise RowError if the fields of an episode's steps differ in length, as TFDS would later."""
    first: dict[str, tuple[str, Array]] = {}
    for name in filter(plan.is_step, parts) if plan.tfds else ():
        lengths = np.full(rows, -1)  # for nulls and single values, which are refused elsewhere
        stated = plan.schema.get(name, UNSTATED).shape or ()
        for at, column in parts[name]:
            # Flat values are yet to be folded.
            if column.shape and len(column.shape) >= len(stated):
                own = np.diff(column.as_lists().splits[0])
                own = own if column.valid is None else np.where(column.valid, own, -1)
                lengths[slice(None) if at is None else at] = own
        other, wanted = first.setdefault(name.partition(f"{STEPS}/")[0], (name, lengths))
        for row in np.flatnonzero((lengths != wanted) & (lengths >= 0) & (wanted >= 0))[:1]:
            problem = (
                f"it has {lengths[row]} steps, but {other!r} has {wanted[row]}; TFDS needs a value "
                "for each step, so pad the shorter one. If each record is one step, give the group "
                f"another name, as with rename={ {STEPS: 'step'} }"
            )
            raise RowError(problem, row, name)


def takes_empty_lists_early(stated: Feature) -> bool:
    """Return whether a field gets its struct's empty lists when it is first encoded."""
    if stated.sequence:
        return True
    is_typed = stated.encoding == "raw" or bool(stated.encoding and stated.dtype)
    return is_typed and (stated.shape or (None,))[0] is None


def _share_empty_lists(plan: Plan, parts: Parts) -> None:
    """Take `{"objects": []}` as an empty list of `objects/label`, and of each other field."""
    for leaf, stated in plan.schema.items():
        if "/" in leaf and (plan.strict or takes_empty_lists_early(stated)) and plan.keeps(leaf):
            # A name that is stated is a feature in its own right, and not a struct.
            for parent in (name for name in lineage(leaf)[:-1] if name not in plan.schema):
                found = parts.get(parent, ())
                if empty := [p for p in found if p.column.dtype is None and p.column.splits]:
                    parts[leaf] = [*parts.get(leaf, ()), *empty]


def _with_default(name: str, parts: list[Part], nulls: Array, stated: Feature) -> list[Part]:
    """Put the default into the null rows, since TFDS knows neither nulls nor defaults."""
    value = stated.default
    if stated.shape is not None and not stated.sequence and not isinstance(value, tuple):
        value = np.full([dim or 1 for dim in stated.shape], value).tolist()
    (default,) = values_parts(name, [value])[name]
    if not default.column.shape and any(part.column.shape for part in parts):
        problem = "its default is one value, so state the shape that it is to fill in schema="
        raise RowError(problem, nulls[0], name)
    filled = [Part(nulls, default.column.take(np.zeros(len(nulls), np.int64)))]
    return filled + [part for part in map(Part.without_nulls, parts) if len(part.column)]


def _enforce_strict(plan: Plan, parts: Parts, rows: int) -> None:
    """Raise for the first row with a feature too many or too few.

    Types and shapes need no check here: the encoder holds values to whatever is stated.
    """
    structs = {parent for name in plan.schema for parent in lineage(name)[:-1]}
    errors = []
    for name in parts.keys() - plan.schema.keys():
        if name in structs and all(part.column.dtype is None for part in parts[name]):
            del parts[name]  # null structs, or empty lists that the fields have taken over
            continue
        found = [p.row(first_valid_row(p.column)) for p in parts[name] if not is_all_null(p.column)]
        problem = (
            "strict=True, and the schema has no such feature; add it to the schema, or leave it "
            "out with columns="
        )
        errors.append(RowError(problem, min(found, default=0), name))
    for name, feature in plan.schema.items():
        if feature.default is None and not feature.nullable:
            for row in _null_rows(parts.get(name, []), rows)[:1]:
                problem = (
                    f"strict=True, but the value is {'null' if name in parts else 'missing'}; "
                    "supply one, or give the feature a default or nullable=True"
                )
                errors.append(RowError(problem, row, name))
    if errors:
        raise min(errors, key=lambda error: (error.row, error.feature))


def _null_rows(parts: list[Part], rows: int) -> Array:
    if len(parts) == 1 and parts[0].rows is None and parts[0].column.valid is None:
        return np.zeros(0, np.int64)
    present = np.zeros(rows, bool)
    for at, column in parts:
        present[slice(None) if at is None else at] |= True if column.valid is None else column.valid
    return np.flatnonzero(~present)
