"""A TensorFlow parsing spec as features, such that whatever fits them parses with the spec."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tfrio.codec.decode import check_defaults
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, unknown_names
from tfrio.system import require

if TYPE_CHECKING:
    import tensorflow as tf

Spec: TypeAlias = (
    "tf.io.FixedLenFeature | tf.io.VarLenFeature | tf.io.FixedLenSequenceFeature"
    " | tf.io.RaggedFeature"
)

_DTYPES = {"int64": "int64", "float32": "float32", "string": "bytes"}


def features_of(
    context: Mapping[str, Spec] | None,
    lists: Mapping[str, Spec] | None,
    overrides: Mapping[str, Feature],
) -> dict[str, Feature]:
    """The features behind `Schema.from_tf`."""
    features: dict[str, Feature] = {}
    for specs, sequence in (context, False), (lists, True):
        if specs is not None and not isinstance(specs, Mapping):
            raise TypeError(f"a spec maps names to tf.io features, and is not a {type(specs)}")
        for key, spec in (specs or {}).items():
            name = getattr(spec, "value_key", None) or key
            try:
                feature = _feature(spec, sequence)
                if name in overrides:
                    feature = _overridden(feature, overrides[name])
                if name in features:
                    raise SchemaError("the spec asks for it twice; give it once")
            except (TypeError, ValueError) as error:
                raise SchemaError(f"feature {key!r}: {error}") from None
            features[name] = feature
    if unknown := [name for name in overrides if name not in features]:
        raise unknown_names("overrides", unknown, features)
    check_defaults(features)
    return features


def _feature(spec: Spec, sequence: bool) -> Feature:
    """`nullable` is set where the parser accepts a record that lacks the feature."""
    tf = require("tensorflow", "tensorflow")
    io = tf.io
    if isinstance(spec, io.SparseFeature) or getattr(spec, "partitions", None):
        kind = (
            "SparseFeature" if isinstance(spec, io.SparseFeature) else "partitioned RaggedFeature"
        )
        raise SchemaError(
            f"a {kind} joins several stored features, which a schema cannot check; "
            "give each of them as a VarLenFeature"
        )
    fixed = (io.FixedLenSequenceFeature,) + (() if sequence else (io.FixedLenFeature,))
    if not isinstance(spec, (*fixed, io.VarLenFeature, io.RaggedFeature)):
        wanted = ", ".join(kind.__name__ for kind in fixed)
        raise SchemaError(
            f"expected a tf.io {wanted}, VarLenFeature or RaggedFeature, not {spec!r}"
        )
    dtype = _DTYPES.get(stated := tf.as_dtype(spec.dtype).name)  # type: ignore[attr-defined]
    if dtype is None:
        raise SchemaError(f"TensorFlow parses only int64, float32 and string, not {stated}")
    if not isinstance(spec, fixed):
        return Feature(dtype, (None,), sequence=sequence, nullable=True)
    if not tf.TensorShape(spec.shape).is_fully_defined():
        raise SchemaError(f"TensorFlow needs every length of the shape {spec.shape}")
    shape = tuple(tf.TensorShape(spec.shape).as_list())
    if sequence:
        return Feature(dtype, shape, sequence=True, nullable=spec.allow_missing)
    if isinstance(spec, io.FixedLenSequenceFeature):
        if not spec.allow_missing:
            raise SchemaError(
                "an Example's FixedLenSequenceFeature needs allow_missing=True; "
                "pass a SequenceExample's feature lists as sequence_features="
            )
        return Feature(dtype, (None, *shape), nullable=True)
    if spec.default_value is None:
        return Feature(dtype, shape)
    # As objects, or NumPy would drop the trailing NULs of a string.
    default = np.array(tf.convert_to_tensor(spec.default_value, spec.dtype).numpy(), object)
    return Feature(dtype, shape, default=default.reshape(shape))


def _overridden(parsed: Feature, override: Feature) -> Feature:
    """The override, completed from the spec. Raises if the parser would refuse its records."""
    assert parsed.dtype is not None and parsed.shape is not None
    may_be_missing = parsed.nullable or parsed.default is not None
    if override.encoding:  # the parser sees one string, and its default is no default for the value
        stored = Feature("bytes", ())
        result = dataclasses.replace(override, nullable=may_be_missing)
    else:
        shape = parsed.shape if override.shape is None else override.shape
        default = parsed.default if override.default is None else override.default
        if override.default is None and isinstance(default, tuple) and None not in shape:
            default = np.array(default, object).reshape(shape) if _fits(shape, parsed) else None
        stored = result = dataclasses.replace(
            override,
            dtype=override.dtype or parsed.dtype,
            shape=shape,
            default=default,
            nullable=parsed.nullable or override.nullable,
        )
    assert stored.dtype is not None and stored.shape is not None
    if dtypes.kind_of(stored.dtype) != dtypes.kind_of(parsed.dtype):
        problem = f"is stored as {dtypes.WIRE_DTYPES[dtypes.kind_of(stored.dtype)]}"
    elif not _fits(stored.shape, parsed):
        problem = "stores another number of values"
    elif override.sequence and not parsed.sequence:
        problem = "is a feature list"
    elif (override.nullable or override.default is not None) and not may_be_missing:
        problem = "lets a record lack the feature"
    else:
        return dataclasses.replace(result, sequence=parsed.sequence)
    raise SchemaError(f"the override {override!r} {problem}, but the spec parses {parsed!r}")


def _fits(shape: tuple[int | None, ...], parsed: Feature) -> bool:
    """Whether every value of this shape has a number of items that the parser accepts."""
    wanted = parsed.shape or ()
    size, wanted_size = (math.prod(dim for dim in s if dim is not None) for s in (shape, wanted))
    if None in wanted:
        return size % max(wanted_size, 1) == 0
    return None not in shape and size == wanted_size
