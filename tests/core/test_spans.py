"""Strings by address, and the allocator beneath them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from core import native

from tfrio._core import spans
from tfrio._core.memory import allocate


def test_join_and_hash():
    held = native.Strings([b"", b"a", b"foobar"])
    data, offsets = spans.join(held.spans)
    assert (data.tobytes(), offsets.tolist()) == (b"afoobar", [0, 0, 1, 7])
    again = spans.spans_in(data, offsets[:-1], offsets[1:])
    assert spans.to_objects(again, True) == ["", "a", "foobar"]
    hashes = [0xCBF29CE484222325, 0xAF63DC4C8601EC8C, 0x85944171F73967E8]
    assert spans.fnv1a(again).tolist() == hashes


@pytest.mark.parametrize("bounds", [(-1, 1), (2, 1), (0, 4), (2**62, 2**62)])
def test_offsets_outside_the_buffer(bounds):
    with pytest.raises(ValueError, match="outside"):
        spans.spans_in(b"abc", *np.array([bounds]).T)


def test_margins():
    data = b"<<a><<>"
    found = spans.spans_in(data, np.array([0, 4]), np.array([4, 7]), 2, 1)
    assert spans.to_objects(found, False) == [b"a", b""]
    with pytest.raises(ValueError, match="outside"):
        spans.spans_in(data, np.array([5]), np.array([7]), 2, 1)


def test_utf8_is_judged_as_python_judges_it():
    leads = [0x7F, 0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF1, 0xF4, 0xF5]
    seconds, others = [0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0], [0x41, 0x80, 0xC0]
    whole = map(bytes, itertools.product(leads, seconds, others, others))
    for string in {string[:size] for string in whole for size in range(5)}:
        held = native.Strings([b"ok", string])
        is_valid = string.decode(errors="ignore").encode() == string
        assert spans.first_invalid_utf8(held.spans) == (-1 if is_valid else 1)


@pytest.mark.parametrize("size", [-1, 2**56, 2**63 - 1])
def test_impossible_allocations(size):
    with pytest.raises(MemoryError):
        allocate(size)


def test_a_block_is_not_reused_while_a_view_of_it_lives():
    def churn(mark):
        views = []
        for turn in range(300):
            block = allocate(40_000 + 97 * turn)
            block[:] = mark
            views = [*views[-5:], block[10:]]
            assert (views[0] == mark).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_spans_between_offsets(dtype):
    data, offsets = np.frombuffer(b"abcdef", np.uint8), np.array([1, 3, 3, 6], dtype)
    for valid, expected in [(None, b"def"), (np.array([True, True, False]), b"")]:
        found = spans.spans_between(data, offsets, valid)
        assert spans.to_objects(found, False) == [b"bc", b"", expected]
    for bad in ([-1, 2], [3, 2], [2, 7], [7, 7]):
        with pytest.raises(ValueError, match="outside"):
            spans.spans_between(data, np.array(bad, dtype), None)


def test_large_values_among_small_ones_become_bytes():
    values = [bytes([n % 251]) * size for n, size in enumerate([0, 4096, 3, 4095, 9000, 3] * 20)]
    data, edges = b"".join(values), np.cumsum([0, *map(len, values)])
    found = spans.to_object_array(spans.spans_in(data, edges[:-1], edges[1:]), False)
    assert found.tolist() == values
