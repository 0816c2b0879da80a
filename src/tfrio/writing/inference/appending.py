"""`mode="append"`: new values take the stored form of the set's features, which may only widen."""

from __future__ import annotations

import dataclasses

from tfrio.columns.cast import cast
from tfrio.columns.column import Part
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, Shape, merge_shapes, with_open_length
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
        if feature.dtype is not None or (feature.encoding, feature.sequence) != _layout(old):
            as_read = "float32" if feature.dtype == "float64" and not feature.encoding else None
            _joined(
                name,
                old,
                dataclasses.replace(feature, dtype=as_read or feature.dtype, shape=old.shape),
            )
        features[name] = feature
    return plan._replace(schema=Schema(features), stored=stored)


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
            or _common(target, dtype)
            or (target in dtypes.FLOATS and dtype in dtypes.INTEGERS)
        ):
            converted.append(part)
            continue
        try:
            converted.append(Part(part.rows, cast(part.column, target)))
        except RowError as error:
            problem = (
                f"the set stores it as {target}, which an append cannot change, and this {dtype} "
                "value does not fit that"
            )
            raise RowError(problem, part.row(error.row)) from None
    return converted


def _common(first: str, second: str) -> str | None:
    """The dtype that holds both, if they are stored in one kind of list."""
    return (
        dtypes.promote(first, second) if dtypes.kind_of(first) == dtypes.kind_of(second) else None
    )


def _layout(feature: Feature) -> tuple[str | None, bool]:
    return feature.encoding, feature.sequence


def merged(old: Schema, new: Schema, *, has_records: tuple[bool, bool], strict: bool) -> Schema:
    """The schema of a set after an append.

    Args:
        has_records: Whether the set had any records, and whether the append has.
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
        joined = features[name] = _joined(name, old[name], new[name])
        if strict and (joined.dtype, joined.shape) != (old[name].dtype, old[name].shape):
            raise _clash(name, old[name], new[name], "strict=True, but the set")
    return Schema(features)


def opened(schema: Schema) -> Schema:
    """The schema once records that came serialized, and may hold anything, have joined the set."""
    return Schema(
        {n: dataclasses.replace(with_open_length(f), nullable=True) for n, f in schema.items()}
    )


def _joined(name: str, old: Feature, new: Feature) -> Feature:
    dtype = old.dtype or new.dtype
    shape: Shape | None = old.shape if old.dtype else new.shape
    fits = _layout(old) == _layout(new)
    if old.dtype and new.dtype:
        dtype = _common(old.dtype, new.dtype)
        fits &= dtype is not None and (not old.encoding or old.dtype == new.dtype)
        shape = merge_shapes(old.shape, new.shape, freely=old.encoding == "tensor")
        is_open = old.shape is None or new.shape is None or old.encoding == "tensor"
        fits &= shape is not None or is_open
    has_two_defaults = old.default is not None and new.default is not None
    if not fits or (has_two_defaults and repr(old.default) != repr(new.default)):
        raise _clash(name, old, new, "the set")
    return dataclasses.replace(
        old,
        dtype=dtype,
        shape=shape,
        default=new.default if old.default is None else old.default,
        nullable=old.nullable or new.nullable,
        _unset_is_empty=old._unset_is_empty or new._unset_is_empty,
    )


def _clash(name: str, old: Feature, new: Feature, subject: str) -> SchemaError:
    return SchemaError(f"feature {name!r}: {subject} has {old!r}, and the append has {new!r}")
