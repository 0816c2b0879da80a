"""A range of a damaged file gives exactly the good records that start in it, or is refused."""

import numpy as np
from core import native, plain
from fuzzing import framing

from tfrio._core import spans
from tfrio._core.ranges import read_ranges


def seeds():
    for number, recipe in enumerate(framing.seeds()):
        yield bytes([number % 3 * 40, 255, number % 4]) + recipe


def check(recipe):
    if len(recipe) < 3 or not (data := framing.file_from(recipe[3:])):
        return
    low, high = sorted(share * len(data) // 255 for share in recipe[:2])
    exact, searches = bool(recipe[2] & 1), bool(recipe[2] & 2)
    source = lambda at, size: [native.exact(data[at : at + size])], len(data), 0
    wanted = np.array([[0, low, high, -1 if searches else low]])
    _buffer, starts, ends, payloads, found, _ = read_ranges([source], wanted, exact)
    _, count, shift, _ = found[0].tolist()
    if count < 0:
        assert plain.record_end(data, low) != high or not exact or low == high, "it is good"
        return
    starts, ends = (starts + shift).tolist(), (ends + shift).tolist()
    assert starts[1:] == ends[:-1] and all(low <= start < high for start in starts)
    for start, end, payload in zip(starts, ends, spans.to_objects(payloads, False), strict=True):
        assert plain.record_end(data, start) == end and payload == data[start + 12 : end - 4]
    first = starts[0] if starts else high
    assert not any(plain.record_end(data, at) for at in range(low, first)), "a record was missed"
    assert not starts or ends[-1] >= high
