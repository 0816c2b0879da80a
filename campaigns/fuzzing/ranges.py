"""A range of a damaged file gives exactly the good records that start in it, or is refused."""

import itertools

import numpy as np
from core import disk, native, plain
from fuzzing import framing

from tfrio._core import spans
from tfrio._core.files import read_range, read_records


def seeds():
    for number, recipe in enumerate(framing.seeds()):
        yield bytes([number % 3 * 40, 255, number % 4]) + recipe


def check(recipe):
    if len(recipe) < 3 or not (data := framing.file_from(recipe[3:])):
        return
    counts = [*(byte % 40 for byte in recipe[:6]), 1]
    disk.check_extents([byte % sum(counts) for byte in recipe[6:70]], counts)
    low, high = sorted(share * len(data) // 255 for share in recipe[:2])
    source = lambda at, size: [native.exact(data[at : at + size])], len(data), 0
    if recipe[2] & 1:
        check_numbered(source, data, low, high, recipe[2] >> 1)
        return
    found = read_range(source, low, high, bool(recipe[2] & 2))
    if found is None:
        assert plain.record_end(data, low) != high or low == high, "it is good"
        return
    _buffer, payloads, edges, offset, _ = found
    edges = (edges + offset).tolist()
    starts, ends = edges[:-1], edges[1:]
    assert all(low <= start < high for start in starts)
    for start, end, payload in zip(starts, ends, spans.to_objects(payloads, False), strict=True):
        assert plain.record_end(data, start) == end and payload == data[start + 12 : end - 4]
    first = starts[0] if starts else high
    assert not any(plain.record_end(data, at) for at in range(low, first)), "a record was missed"
    assert not starts or ends[-1] >= high


def check_numbered(source, data, low, high, count):
    """A table may say anything. Its records are returned only if they fill its range exactly."""
    edges = [low]
    while edges[-1] < high and (end := plain.record_end(data, edges[-1])):
        edges.append(end)
    table = np.array([[0, low], [count, high]])
    found = read_records([(source, table, False)], np.array([[0, 0, count]]))
    assert (found is not None) == (0 < count == len(edges) - 1 and edges[-1] == high)
    if found is not None:
        expected = [data[start + 12 : end - 4] for start, end in itertools.pairwise(edges)]
        assert spans.to_objects(found[1], False) == expected
