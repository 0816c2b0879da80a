"""Parsing with TensorFlow's own ops, so that serving and training graphs need nothing of ours."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfrio.codec import tensors
from tfrio.codec.decode import default_column
from tfrio.codec.encode import as_kind
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import plain_values
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, is_empty_list, is_loose, null_in_tensor
from tfrio.system import require

_WIRE = {dtypes.BYTES_LIST: "string", dtypes.FLOAT_LIST: "float32", dtypes.INT64_LIST: "int64"}


def tf_dtype_name(dtype: str) -> str:
    """TensorFlow's name for the dtype in which these values reach it."""
    return "string" if dtype in dtypes.TEXT else tensors.tensor_dtype(dtype)


def wire_dtype_name(feature: Feature) -> str:
    """TensorFlow's name for the type of the list that holds this feature."""
    assert feature.dtype is not None
    return "string" if feature.encoding else _WIRE[dtypes.kind_of(feature.dtype)]


def wire_shape(feature: Feature) -> tuple[int, ...] | None:
    """The shape to ask TensorFlow for, or None if the list must be parsed as a ragged one."""
    if feature.nullable and feature.default is None and not feature.sequence:
        return None
    if feature.encoding:
        return ()
    shape: Any = feature.shape
    return None if None in shape or 0 in shape else shape


def wire_default(feature: Feature) -> Any:
    """The default as it would stand in a record."""
    column = default_column(feature)
    if feature.encoding:
        if is_loose(feature):
            column = Column(feature.dtype, column.values[0][None])
        column = (tensors.to_raw if feature.encoding == "raw" else tensors.to_tensors)(column)
    assert column.dtype is not None
    values = plain_values(as_kind(column, dtypes.kind_of(column.dtype)))[0]
    if column.is_spans:
        return values
    return np.asarray(values, np.float32 if column.dtype in dtypes.FLOATS else np.int64)


def _spec(tf: Any, name: str, feature: Feature) -> Any:
    if feature.dtype is None or (feature.shape is None and feature.encoding != "tensor"):
        raise SchemaError(f"feature {name!r} needs a dtype and a shape to be parsed: {feature!r}")
    dtype, shape = tf.as_dtype(wire_dtype_name(feature)), wire_shape(feature)
    if shape is None or feature.sequence:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    default = None if feature.default is None else wire_default(feature)
    return tf.io.FixedLenFeature(shape, dtype, default)


def specs(schema: Mapping[str, Feature], *, sequence: bool) -> dict[str, Any]:
    """The parsing spec of the context features, or of the feature lists."""
    tf = require("tensorflow", "tensorflow")
    return {name: _spec(tf, name, f) for name, f in schema.items() if f.sequence == sequence}


def parser(schema: Mapping[str, Feature]) -> Callable[[Any], dict[str, Any]]:
    """The function behind `Schema.tf_parser`."""
    tf = require("tensorflow", "tensorflow")
    context, lists = specs(schema, sequence=False), specs(schema, sequence=True)
    for name, feature in schema.items():  # no null may reach TensorFlow as something else
        ragged = feature.sequence or wire_shape(feature) is None
        if feature.nullable and feature.default is None:
            raise null_in_tensor(name)
        if ragged and feature.default is not None and not is_empty_list(feature.default):
            raise SchemaError(
                f"feature {name!r}: TensorFlow cannot tell a missing list from an empty one, "
                "so the only default that it can give is []"
            )

    def parse(serialized: Any) -> dict[str, Any]:
        serialized = tf.convert_to_tensor(serialized, tf.string)
        single = serialized.shape.rank == 0
        batch = tf.reshape(serialized, [-1]) if serialized.shape.rank != 1 else serialized
        if lists:
            parsed, steps, _ = tf.io.parse_sequence_example(batch, context, lists)
            parsed.update(steps)
        else:
            parsed = tf.io.parse_example(batch, context)
        return {name: _restore(tf, parsed[name], f, single) for name, f in schema.items()}

    return tf.autograph.experimental.do_not_convert(parse)  # type: ignore[no-any-return]


def _restore(tf: Any, parsed: Any, feature: Feature, single: bool) -> Any:
    if feature.sequence:
        cells = parsed.values.values if feature.encoding else parsed.values
        restored = _restore_cells(tf, cells, feature)
        return restored if single else parsed.with_values(restored)
    if single and feature.encoding == "tensor":
        tensor = tf.io.parse_tensor(parsed[0], tf.as_dtype(tf_dtype_name(str(feature.dtype))))
        return tf.ensure_shape(tensor, feature.shape)
    restored = _restore_cells(tf, parsed, feature)
    if not single:
        return restored
    return restored.values if isinstance(restored, tf.RaggedTensor) else restored[0]


def _restore_cells(tf: Any, cells: Any, feature: Feature) -> Any:
    dtype = tf.as_dtype(tf_dtype_name(str(feature.dtype)))
    if feature.encoding == "tensor":
        return _parse_tensors(tf, cells, dtype, feature)
    shape: Any = feature.shape
    varies = shape[:1] == (None,)
    inner = shape[varies:]
    if feature.encoding == "raw":
        lengths = tf.cast(tf.strings.length(cells), tf.int64) // dtype.size
        # decode_raw wants strings of one length, and knows no wide unsigned types.
        signed = {tf.uint32: tf.int32, tf.uint64: tf.int64}.get(dtype, dtype)
        values = tf.io.decode_raw(tf.strings.reduce_join(cells) if varies else cells, signed)
        values = values if signed == dtype else tf.bitcast(values, dtype)
    elif isinstance(cells, tf.RaggedTensor):
        values, lengths = tf.cast(cells.values, dtype), cells.row_lengths()
    else:
        return tf.cast(cells, dtype)
    size = math.prod(inner)
    if varies:
        values = tf.reshape(values, [-1 if size else 0, *inner])
        return tf.RaggedTensor.from_row_lengths(values, lengths // max(size, 1))
    check = tf.debugging.assert_equal(
        lengths, tf.constant(size, tf.int64), f"expected values of shape {shape}"
    )
    with tf.control_dependencies([check]):
        return tf.reshape(values, [tf.shape(lengths)[0], *inner])


def _parse_tensors(tf: Any, cells: Any, dtype: Any, feature: Feature) -> Any:
    shape = feature.shape
    if shape is None:
        raise SchemaError(
            "tensors of different ranks cannot share a batch; parse the records one by one"
        )
    varying = [axis for axis, dim in enumerate(shape) if dim is None]
    rank = max(varying, default=0)

    def parse_one(proto: Any) -> Any:
        tensor = tf.ensure_shape(tf.io.parse_tensor(proto, dtype), shape)
        return tf.RaggedTensor.from_tensor(tensor, ragged_rank=rank) if rank else tensor

    one = tf.autograph.experimental.do_not_convert(parse_one)
    if not varying:
        return tf.map_fn(one, cells, fn_output_signature=tf.TensorSpec(shape, dtype))
    signature = tf.RaggedTensorSpec([None] * (rank + 1) + list(shape[rank + 1 :]), dtype, rank)
    # Over no cells, map_fn would lose the inner dimensions, so it gets an empty tensor first.
    filler = tf.io.serialize_tensor(tf.zeros([dim or 0 for dim in shape], dtype))
    return tf.map_fn(one, tf.concat([[filler], cells], 0), fn_output_signature=signature)[1:]
