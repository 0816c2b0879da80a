"""TensorProtos, in each form that `tf.io.parse_tensor` takes."""

import struct

import numpy as np
import pytest
from core import native
from core.plain import delimited, number, tensor, varint

from tfrio._core import spans
from tfrio._core.tensors import Problem, parse_tensors

# For each dtype: TensorFlow's number, the item size, the field of typed values, their fixed size.
LAYOUTS = {
    "f4": (1, 4, 5, 4),
    "f8": (2, 8, 6, 8),
    "i1": (6, 1, 7, 0),
    "V16": (7, 16, 8, 0),
    "c8": (8, 8, 9, 4),
    "?": (10, 1, 11, 0),
    "u8": (23, 8, 17, 0),
}


def parsed(dtype, *protos, spare=1000):
    held = native.Strings(protos)
    problem, row, _, data, ranks, dims = parse_tensors(held.spans, *LAYOUTS[dtype], spare)
    if problem != Problem.NONE:
        return problem, row
    assert (len(ranks), ranks.sum()) == (len(protos), len(dims))
    values = data.view(dtype)
    return dims.tolist(), spans.to_objects(values, False) if dtype == "V16" else values.tolist()


def floats(*values):
    return np.array(values, np.float32).tobytes()


@pytest.mark.parametrize(
    ("dtype", "shape", "rest", "values"),
    [
        ("f4", [], delimited(4, floats(1)), [1]),
        ("f4", [1, 2], delimited(5, floats(9)) + delimited(4, floats(1, 2)), [1, 2]),
        ("f4", [0, 2], b"", []),
        ("f4", [2], b"", [0, 0]),
        ("f4", [3], delimited(5, floats(1)) + b"\x2d" + floats(2), [1, 2, 2]),
        ("f4", [1], delimited(5, floats(1, 2)), [1]),
        ("f8", [2], b"\x31" + struct.pack("<d", 0.1), [0.1, 0.1]),
        ("c8", [2], delimited(9, floats(1, 2, 3)), [1 + 2j, 1 + 2j]),
        ("i1", [2], delimited(7, varint(-3)) + number(7, 4), [-3, 4]),
        ("u8", [], number(17, 2**64 - 1), [2**64 - 1]),
        ("?", [2], delimited(11, varint(256) + b"\0"), [True, False]),
        ("V16", [3], delimited(8, b"") + delimited(8, b"ab"), [b"", b"ab", b"ab"]),
        ("V16", [2], b"", [b"", b""]),
        ("V16", [2], delimited(4, b"\1\2abc"), [b"a", b"bc"]),
    ],
)
def test_values(dtype, shape, rest, values):
    proto = tensor(LAYOUTS[dtype][0], shape, rest)
    assert parsed(dtype, proto, proto) == (shape * 2, values * 2)


def test_only_32_bits_of_the_dtype_count():
    assert parsed("f4", tensor(2**32 + 1, [1])) == ([1], [0])


def test_a_padded_length():
    assert parsed("f4", tensor(1, []) + b"\x22\x84\0" + floats(1)) == ([], [1])


@pytest.mark.parametrize(
    ("dtype", "proto", "problem"),
    [
        ("f4", b"", Problem.MALFORMED),
        ("f4", tensor(1, [-1]), Problem.MALFORMED),
        ("f4", tensor(1, [1], delimited(5, b"123")), Problem.MALFORMED),
        ("i1", tensor(6, [1], delimited(7, b"\x80")), Problem.MALFORMED),
        ("?", tensor(10, [1], delimited(4, b"\2")), Problem.MALFORMED),
        ("f4", tensor(2, []), Problem.OTHER_DTYPE),
        ("f4", tensor(1, [2], delimited(4, floats(1))), Problem.WRONG_SIZE),
        ("V16", tensor(7, [2], delimited(4, b"\1\2ab")), Problem.WRONG_SIZE),
        ("V16", tensor(7, [2], delimited(4, b"\1\2abcd")), Problem.WRONG_SIZE),
        ("V16", tensor(7, [2**31 - 1], delimited(4, b"\0")), Problem.WRONG_SIZE),
        ("f4", tensor(1, [1] * 33), Problem.TOO_LARGE),
        ("f4", tensor(1, [0, 2**16, 2**15]), Problem.TOO_LARGE),
        ("f4", tensor(1, [2**62, 4]), Problem.TOO_LARGE),
        ("f4", tensor(1, [251]), Problem.TOO_LARGE),
        ("V16", tensor(7, [11], delimited(8, bytes(100))), Problem.TOO_LARGE),
    ],
)
def test_refusals(dtype, proto, problem):
    assert parsed(dtype, tensor(LAYOUTS[dtype][0], [0]), proto) == (problem, 1)


def test_repeats_share_one_allowance():
    assert parsed("f4", *[tensor(1, [125])] * 3) == (Problem.TOO_LARGE, 2)


def test_every_cut_within_the_values_is_refused():
    head, values = tensor(1, [40]), delimited(4, bytes(160))
    for size in range(1, len(values)):
        assert parsed("f4", head + values[:size]) == (Problem.MALFORMED, 0)
