"""`mode="append"`: new values take the stored form of the set's features, which may only widen."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrio.columns.cast import cast, first_valid_row, is_all_null
from tfrio.columns.column import Part
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.merge import common_dtype, merge_stored
from tfrio.writing.plan import UNSTATED, Plan


def plan_for(plan: Plan, stored: Schema) -> Plan:
    """The plan for adding records to a set with this schema. Raises if the two disagree."""
    if plan.strict and stored:
        for name in plan.schema.keys() - stored.keys():
            raise SchemaError(f"strict=True, and the set has no feature {name!r}")
    features = dict(plan.schema)
    for name, old in stored.items():
        stated = plan.schema.get(name, UNSTATED)
        feature = dataclasses.replace(
            stated,
            # Such values are bytes in one dtype, so they cannot widen.
            dtype=stated.dtype or (old.dtype if old.encoding or plan.strict else None),
            shape=old.shape if stated.shape is None and plan.strict else stated.shape,
            encoding=stated.encoding or old.encoding,
            sequence=stated.sequence or old.sequence,
            default=old.default if stated.default is None else stated.default,
            nullable=stated.nullable if name in plan.schema else old.nullable,
        )
        if name in plan.schema:  # a clash shows now, and not when all is written
            as_read = "float32" if feature.dtype == "float64" and not feature.encoding else None
            dtype = as_read or feature.dtype
            merge_stored(name, old, dataclasses.replace(feature, dtype=dtype, shape=old.shape))
        features[name] = feature
    return plan._replace(schema=Schema(features), stored=stored)


def seeds_of(plan: Plan) -> dict[str, str]:
    """The dtypes that the set's features have already."""
    return {name: feature.dtype for name, feature in plan.stored.items() if feature.dtype}


def forms_to_state(given: Schema, stored: Schema) -> dict[str, Feature]:
    """The features of a dataset whose bytes cannot be copied into the set, as the set has them."""
    forms = {}
    for name in given.keys() & stored.keys():
        try:
            merge_stored(name, stored[name], given[name])
        except SchemaError:
            old, names = stored[name], given[name].class_names
            forms[name] = Feature(encoding=old.encoding, sequence=old.sequence, class_names=names)
    return forms


def as_stored(parts: list[Part], stored: Feature) -> list[Part]:
    """Values in the stored feature's kind, and for times its unit. Raises if one would change."""
    target = stored.dtype
    if target is None or stored.encoding:
        return parts
    converted = []
    for part in parts:
        dtype = part.column.dtype
        if (
            dtype is None
            or (dtypes.kind_of(target) == dtypes.kind_of(dtype) and common_dtype(target, dtype))
            or (target in dtypes.FLOATS and dtype in dtypes.INTEGERS)
        ):
            converted.append(part)
            continue
        try:
            if _needs_a_guess(dtype, target) and not is_all_null(part.column):
                raise RowError("", first_valid_row(part.column))
            converted.append(Part(part.rows, cast(part.column, target)))
        except RowError as error:
            problem = (
                f"the set stores it as {target}, which an append cannot change, and this {dtype} "
                "value does not fit that"
            )
            if dtype in dtypes.FLOATS and np.isnan(part.column.values).any():
                problem += "; NaN is no null, so in pandas use a nullable dtype such as 'Int64'"
            raise RowError(problem, part.row(error.row)) from None
    return converted


def _needs_a_guess(source: str, target: str) -> bool:
    """Whether a cast would have to assume a unit or a time zone."""
    is_time = dtypes.is_time(source) or dtypes.is_time(target)
    return is_time and dtypes.widen(source, target) is None
