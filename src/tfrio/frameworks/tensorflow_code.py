"""Python source that reads a dataset with TensorFlow alone.

Names, paths and defaults cannot be trusted: they appear only as literals, never in comments.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrio.errors import warn
from tfrio.frameworks.tensorflow_parser import (
    tf_dtype_name,
    wire_default,
    wire_dtype_name,
    wire_shape,
)
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, is_empty_list

_TENSORS = '''\
def parse_tensors(protos, dtype, shape):
    """Serialized tensors along a new first axis; ragged if their shapes vary."""
    varying = [axis for axis, size in enumerate(shape) if size is None]
    rank = max(varying, default=0)

    def parse_one(proto):
        tensor = tf.ensure_shape(tf.io.parse_tensor(proto, dtype), shape)
        return tf.RaggedTensor.from_tensor(tensor, ragged_rank=rank) if rank else tensor

    if not varying:
        return tf.map_fn(parse_one, protos, fn_output_signature=tf.TensorSpec(shape, dtype))
    spec = tf.RaggedTensorSpec([None] * (rank + 1) + shape[rank + 1 :], dtype, rank)
    # Over no protos, map_fn would lose the inner dimensions, so it gets an empty tensor first.
    filler = tf.io.serialize_tensor(tf.zeros([size or 0 for size in shape], dtype))
    return tf.map_fn(parse_one, tf.concat([[filler], protos], 0), fn_output_signature=spec)[1:]
'''
_STEPS = '''\
def split_steps(values, lengths, shape):
    """Flat values as ragged steps, whose items have this shape."""
    size = tf.TensorShape(shape).num_elements()
    items = tf.reshape(values, [-1 if size else 0, *shape])
    return tf.RaggedTensor.from_row_lengths(items, tf.cast(lengths, tf.int64) // max(size, 1))
'''


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return repr(value)


def _path(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        return repr(os.fsencode(path))
    return repr(path)


def _spec(feature: Feature) -> str:
    dtype, shape = f"tf.{wire_dtype_name(feature)}", wire_shape(feature)
    if shape is None or feature.sequence:
        return f"tf.io.RaggedFeature({dtype})"
    if feature.default is None:
        return f"tf.io.FixedLenFeature({list(shape)}, {dtype})"
    default = wire_default(feature)
    default = default.tolist() if isinstance(default, np.ndarray | np.generic) else default
    return f"tf.io.FixedLenFeature({list(shape)}, {dtype}, {_literal(default)})"


def _decoded(cells: str, dtype: str) -> str:
    if dtype in ("uint32", "uint64"):  # which decode_raw does not know
        return f"tf.bitcast(tf.io.decode_raw({cells}, tf.{dtype[1:]}), tf.{dtype})"
    return f"tf.io.decode_raw({cells}, tf.{dtype})"


def _value(parsed: str, feature: Feature) -> str:
    """The expression that restores a feature from what the parsing op gave."""
    dtype = tf_dtype_name(str(feature.dtype))
    optional = feature.nullable and feature.default is None and not feature.sequence
    cells = f"{parsed}.values" if feature.sequence else parsed
    if feature.encoding == "tensor":
        if feature.sequence or optional:
            if feature.shape is None:
                return cells
            return f"parse_tensors({cells}, tf.{dtype}, {list(feature.shape)})"
        tensor = f"tf.io.parse_tensor({cells}, tf.{dtype})"
        return tensor if feature.shape is None else f"tf.ensure_shape({tensor}, {[*feature.shape]})"
    shape = list(feature.shape or ())
    varies = shape[:1] == [None]
    inner: Any = shape[varies:]
    if feature.encoding == "raw":
        several = feature.sequence or optional
        values = _decoded(f"tf.strings.reduce_join({cells})" if several else cells, dtype)
        lengths = f"tf.strings.length({cells}) // tf.{dtype}.size"
    else:
        values = cells if dtype == wire_dtype_name(feature) else f"tf.cast({cells}, tf.{dtype})"
        lengths = f"{parsed}.row_lengths()"
        if not feature.sequence and wire_shape(feature) is not None:
            return values
    if feature.sequence and varies:
        return f"split_steps({values}, {lengths}, {inner})"
    if feature.sequence and 0 in inner:
        return f"tf.reshape({values}, [{parsed}.nrows(), *{inner}])"
    if varies or optional or feature.sequence:
        return f"tf.reshape({values}, {[0 if 0 in inner else -1, *inner]})" if inner else values
    return f"tf.reshape({values}, {shape})"


def _notes(name: str, feature: Feature) -> list[str]:
    notes = []
    listed = feature.sequence or wire_shape(feature) is None
    varies = (feature.shape or ())[:1] == (None,) and feature.encoding != "tensor"
    if listed and feature.default is not None and not is_empty_list(feature.default):
        warn(
            f"feature {name!r}: TensorFlow cannot tell a missing list from an empty one, so the "
            "code gives an empty list where tfrio gives the default"
        )
        notes.append("Empty where it is null: TensorFlow cannot give a list a default.")
    elif feature.nullable and feature.default is None:
        extra = "Has an extra first axis, of length 1, or 0 where it is null."
        notes.append("Empty where it is null." if varies or feature.sequence else extra)
    if feature.encoding == "tensor" and feature.shape is None and listed:
        dtype = tf_dtype_name(str(feature.dtype))
        notes.append(f"Ranks differ, so call tf.io.parse_tensor(item, tf.{dtype}) on each item.")
    if dtypes.is_time(str(feature.dtype)):
        family, unit, _ = dtypes.time_parts(str(feature.dtype))
        since = {"time": " since midnight", "timedelta64": ""}.get(family, " since 1970")
        notes.append(f"In {'days' if unit == 'D' else unit}{since}.")
    return notes


def tensorflow_code(files: Sequence[str], compression: str, schema: Schema) -> str:
    """A module that defines `parse`, for one record, and `dataset`."""
    has_steps = any(feature.sequence for feature in schema.values())
    lines = ["import tensorflow as tf", "", "FILES = [", *(f"    {_path(f)}," for f in files), "]"]
    for title, sequence in [("FEATURES", False), ("SEQUENCES", True)][: 1 + has_steps]:
        specs = (f"    {n!r}: {_spec(f)}," for n, f in schema.items() if f.sequence == sequence)
        lines += [f"{title} = {{", *specs, "}"]
    values = {
        name: _value(f"{'steps' if feature.sequence else 'parsed'}[{name!r}]", feature)
        for name, feature in schema.items()
    }
    for call, helper in (("parse_tensors(", _TENSORS), ("split_steps(", _STEPS)):
        if any(value.startswith(call) for value in values.values()):
            lines += ["", "", helper.rstrip()]
    lines += ["", "", "def parse(record):"]
    if has_steps:
        call = "tf.io.parse_single_sequence_example(record, FEATURES, SEQUENCES)"
        lines.append(f"    parsed, steps = {call}")
    elif schema:
        lines.append("    parsed = tf.io.parse_single_example(record, FEATURES)")
    lines.append("    return {")
    for name, feature in schema.items():
        lines += [f"        # {note}" for note in _notes(name, feature)]
        lines.append(f"        {name!r}: {values[name]},")
    reader = f"tf.data.TFRecordDataset(FILES, compression_type={compression!r})"
    lines += ["    }", "", "", f"dataset = {reader}.map(parse)", ""]
    return "\n".join(lines)
