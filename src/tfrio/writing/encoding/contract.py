"""`strict=True`: the records have exactly the features that the schema states."""

from __future__ import annotations

import numpy as np

from tfrio.columns.cast import first_valid_row, is_all_null
from tfrio.columns.column import Part, Parts
from tfrio.errors import RowError, SchemaError
from tfrio.schema.feature import lineage
from tfrio.writing.plan import Plan


def check_plan(plan: Plan) -> None:
    """Raise if a strict write could not succeed, whatever the data."""
    if not plan.schema:
        raise ValueError("strict=True checks the records against schema=, so give that too")
    for name, feature in plan.schema.items():
        if not plan.keeps(name) and feature.default is None and not feature.nullable:
            raise SchemaError(f"strict=True needs the feature {name!r}, which columns= leaves out")


def enforce(plan: Plan, parts: Parts, rows: int) -> None:
    """Raise for the first row with a feature too many or too few.

    Types and shapes need no check here: the encoder holds values to whatever is stated.
    """
    structs = {parent for name in plan.schema for parent in lineage(name)[:-1]}
    errors = []
    for name in parts.keys() - plan.schema.keys():
        if name in structs and all(part.column.dtype is None for part in parts[name]):
            del parts[name]  # null structs, or empty lists that the fields have taken over
            continue
        rows_of = (
            p.row(first_valid_row(p.column)) for p in parts[name] if not is_all_null(p.column)
        )
        problem = (
            "strict=True, and the schema has no such feature; add it to the schema, or leave it "
            "out with columns="
        )
        errors.append(RowError(problem, min(rows_of, default=0), name))
    for name, feature in plan.schema.items():
        if feature.default is None and not feature.nullable:
            row = first_null(parts.get(name, []), rows)
            if row is not None:
                problem = (
                    f"strict=True, but the value is {'null' if name in parts else 'missing'}; "
                    "supply one, or give the feature a default or nullable=True"
                )
                errors.append(RowError(problem, row, name))
    if errors:
        raise min(errors, key=lambda error: (error.row, error.feature))


def first_null(parts: list[Part], rows: int) -> int | None:
    """The first of so many rows that has no value in these parts."""
    if len(parts) == 1 and parts[0].rows is None and parts[0].column.valid is None:
        return None
    present = np.zeros(rows, bool)
    for part in parts:
        valid = part.column.valid
        present[slice(None) if part.rows is None else part.rows] |= True if valid is None else valid
    return None if present.all() else int(present.argmin())
