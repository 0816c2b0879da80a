"""Encode and decode "raw" and "tensor" features, which are arrays inside bytes values."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfrio._core import spans
from tfrio._core.tensors import Problem, parse_tensors
from tfrio.columns.column import Column, span_sizes, text_column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, splits_from

# TensorFlow's number for the dtype, the field of its typed values, and their size if it is fixed.
_PROTO = {
    "float32": (1, 5, 4),
    "float64": (2, 6, 8),
    "int32": (3, 7, 0),
    "uint8": (4, 7, 0),
    "int16": (5, 7, 0),
    "int8": (6, 7, 0),
    "bytes": (7, 8, 0),
    "complex64": (8, 9, 4),
    "int64": (9, 10, 0),
    "bool": (10, 11, 0),
    "bfloat16": (14, 13, 0),
    "uint16": (17, 7, 0),
    "complex128": (18, 12, 8),
    "float16": (19, 13, 0),
    "uint32": (22, 16, 0),
    "uint64": (23, 17, 0),
}
_BY_NUMBER = {number: name for name, (number, _, _) in _PROTO.items()}
_PROBLEMS = {
    Problem.MALFORMED: "the value is not a TensorProto",
    Problem.WRONG_SIZE: "the tensor's content does not match its shape",
    Problem.TOO_LARGE: "the tensor's shape is too large for the bytes that came with it",
}


def tensor_dtype(dtype: str) -> str:
    """Return the dtype that TensorFlow knows these values by."""
    return "bytes" if dtype == "string" else "int64" if dtypes.is_time(dtype) else dtype


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])


def _field(tag: int, content: bytes) -> bytes:
    return bytes([tag]) + _varint(len(content)) + content


def _header(dtype: str, shape: tuple[int, ...], nbytes: int) -> bytes:
    dims = b"".join(_field(0x12, b"\x08" + _varint(dim) if dim else b"") for dim in shape)
    content = b"\x22" + _varint(nbytes) if nbytes else b""
    return bytes([0x08, _PROTO[tensor_dtype(dtype)][0]]) + _field(0x12, dims) + content


def to_raw(column: Column) -> Column:
    """Turn each row into its bytes, without a copy if the row is contiguous."""
    values = column.values
    if not (values if column.splits else values[:1]).flags.c_contiguous:
        values = np.ascontiguousarray(values)
    if column.splits:
        offsets = column.splits[0] * (column.width * values.itemsize)
        rows = spans.spans_in(values.reshape(-1).view(np.uint8), offsets[:-1], offsets[1:])
    else:
        rows = spans.spans_of_rows(values)
    return Column("bytes", rows, (), column.valid, values)


def to_tensors(column: Column) -> Column:
    """Serialize each row as `tf.io.serialize_tensor` does."""
    assert column.dtype is not None
    inner = column.values.shape[1:]
    if column.splits:
        lengths, which = np.unique(np.diff(column.splits[0]), return_inverse=True)
        shapes = [(int(length), *inner) for length in lengths]
    else:
        shapes, which = [inner], np.zeros(len(column), np.int64)
    if column.is_spans:
        strings = iter(spans.to_objects(np.ascontiguousarray(column.values), False))
        protos = [
            _header(column.dtype, shapes[index], 0)
            + b"".join(_field(0x42, next(strings)) for _ in range(int(np.prod(shapes[index]))))
            for index in which
        ]
        return text_column("bytes", protos).replace(valid=column.valid)
    size = column.values.itemsize
    headers = text_column(
        "bytes", [_header(column.dtype, shape, int(np.prod(shape)) * size) for shape in shapes]
    )
    contents = to_raw(column)
    data, offsets = spans.join(np.stack([headers.values[which], contents.values], axis=1))
    rows = spans.spans_in(data, offsets[:-1:2], offsets[2::2])
    return Column("bytes", rows, (), column.valid, data)


def from_raw(strings: Array, dtype: str) -> tuple[Array, Array]:
    """Return the values in these byte strings, end to end, and how many each held."""
    target = dtypes.storage(dtype)
    counts, spare = np.divmod(span_sizes(strings), target.itemsize)
    if spare.any():
        row = int((spare != 0).argmax())
        size = span_sizes(strings)[row]
        raise RowError(f"{size} bytes are not a whole number of {dtype} values", row)
    data = spans.join(strings)[0]
    return (data != 0 if dtype == "bool" else data.view(target)), counts


def from_tensors(protos: Array, dtype: str | None) -> tuple[str, Array, Array, Any]:
    """Parse tensors into a dtype, their values, their sizes, and their ranks and dimensions."""
    name = tensor_dtype(dtype or "float32")
    number, field, fixed = _PROTO[name]
    itemsize = 2 if name == "bfloat16" else dtypes.storage(name).itemsize
    problem, row, found, data, ranks, dims = parse_tensors(protos, number, itemsize, field, fixed)
    if problem == Problem.OTHER_DTYPE:
        if dtype is None and row == 0 and found in _BY_NUMBER:
            return from_tensors(protos, _BY_NUMBER[found])
        got = _BY_NUMBER.get(found, f"dtype number {found}")
        raise RowError(f"expected a tensor of {name}, got one of {got}", row)
    if problem != Problem.NONE:
        raise RowError(_PROBLEMS[problem], row)
    counts = np.ones(len(ranks), np.int64)
    if len(dims):
        counts[ranks > 0] = np.multiply.reduceat(dims, splits_from(ranks)[:-1][ranks > 0])
    if dtype is not None and dtypes.is_time(dtype):
        name = dtype
    return name, data.view(dtypes.storage(name)), counts, (ranks, dims)
