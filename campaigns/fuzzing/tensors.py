"""TensorProtos of every dtype, against the protobuf runtime and the rules of `parse_tensor`."""

import math

from core import native, plain, runtime
from fuzzing.examples import CLOSE, OPEN, payloads_in

from tfrio._core import spans
from tfrio._core.tensors import Problem, parse_tensors

# TensorFlow's number, the item size, the field of typed values, and their size if it is fixed.
LAYOUTS = [
    (1, 4, 5, 4),
    (2, 8, 6, 8),
    (3, 4, 7, 0),
    (4, 1, 7, 0),
    (5, 2, 7, 0),
    (7, 16, 8, 0),
    (8, 8, 9, 4),
    (9, 8, 10, 0),
    (10, 1, 11, 0),
    (18, 16, 12, 8),
    (19, 2, 13, 0),
    (22, 4, 16, 0),
    (23, 8, 17, 0),
]
SPARE = 4096


def seeds():
    for index, (dtype, itemsize, field, _) in enumerate(LAYOUTS):
        for shape in [], [2], [2, 0], [1, 3]:
            content = plain.delimited(4, bytes(math.prod(shape) * (1 if dtype == 7 else itemsize)))
            for rest in b"", content, plain.delimited(field, b"\1" * 16):
                yield bytes([index << 1]) + plain.tensor(dtype, shape, rest)
        shape = bytes([0x12, OPEN, 0x12, OPEN, 8, 2, CLOSE, CLOSE])
        values = plain.varint(field << 3 | 2) + bytes([OPEN, *range(8), CLOSE])
        yield bytes([index << 1 | 1, 8, dtype]) + shape + values


def _parsed(payloads, layout):
    held, itemsize = native.Strings(payloads), layout[1]
    problem, _, _, data, ranks, dims = parse_tensors(held.spans, *layout, SPARE * len(payloads))
    if problem != Problem.NONE:
        return problem
    assert ranks.sum() == len(dims) and len(ranks) == len(payloads)
    if layout[0] == 7:
        values = spans.to_objects(data.view(spans.SPAN), False)
    else:
        values = [item.tobytes() for item in data.reshape(-1, itemsize)]
    assert sum(map(len, values)) <= SPARE * len(payloads) + 16 * sum(map(len, payloads))
    return dims.tolist(), values


def check(data):
    layout = LAYOUTS[(data[0] >> 1) % len(LAYOUTS) if data else 0]
    good, dims, values = [], [], []
    for payload in payloads_in(data):
        ours = _parsed([payload], layout)
        if not isinstance(ours, Problem):
            assert math.prod(ours[0]) == len(ours[1])
            good, dims, values = [*good, payload], dims + ours[0], values + ours[1]
        if (parsed := runtime.tensor(payload)) is None:
            continue
        message, shape = parsed
        if message.dtype != layout[0] or min(shape, default=0) < 0:
            assert isinstance(ours, Problem)
        elif len(shape) > 32 or math.prod(filter(None, shape)) >= 2**31:
            assert ours == Problem.TOO_LARGE
        elif ours == Problem.TOO_LARGE:
            assert math.prod(shape) * (layout[1] + len(payload) * (layout[0] == 7)) > SPARE
        elif (
            math.prod(shape) > SPARE + len(payload)
            or (expected := runtime.tensor_values(message, shape, *layout[1:])) is None
        ):
            assert isinstance(ours, Problem)
        else:
            assert ours == (shape, expected)
    assert _parsed(good, layout) == (dims, values)
