"""The step index's directories, and the excerpts that are read through them."""

import random

import numpy as np
import pytest
from core import steps
from support import entry, field, ints, masked_crc, strings

from tfrio._core.steps import join_runs


@pytest.mark.parametrize("seed", range(12))
def test_an_excerpt_has_the_wanted_items_and_little_more(seed):
    rng = random.Random(seed)
    payload, low = steps.record(rng), rng.randrange(400)
    assert len(steps.check(payload, low, low + 3)) < 2 * 1200 * len(steps.UNITS)
    assert len(steps.check(payload, 0, 1)) < 1200 * len(steps.UNITS)
    steps.check(payload, 0, 2**32)


@pytest.mark.parametrize(
    "odd",
    [
        field(1, entry("i", ints(1, 2))),
        field(1, entry("absent", ints(*range(900)) + ints(3))),
        field(1, entry("absent", field(3, field(1, bytes(2000)) + field(1, b"\1")))),
        field(1, field(1, field(2, ints(1)) + field(1, b"absent"))),
        field(1, entry("absent", b"")),
        field(7, b"unknown"),
    ],
)
def test_unusual_layouts_are_read_whole(odd):
    payload = steps.record(random.Random(0)) + field(1, entry("pad", strings(bytes(5000))))
    assert steps.check(payload + odd, 30, 32)


@pytest.mark.parametrize("seed", range(4))
def test_any_bytes_are_indexed_safely(seed):
    rng = random.Random(seed)
    payload = steps.record(rng) + field(1, entry("pad", strings(bytes(4096))))
    for _ in range(8):
        changed = bytearray(payload)
        changed[rng.randrange(len(payload) - 4096)] = rng.choice([0, 8, 10, 18, 128, 255])
        steps.check(bytes(changed), low := rng.randrange(50), low + 2)


@pytest.mark.parametrize("seed", range(4))
def test_damage_is_refused_and_no_table_is_trusted(seed):
    rng = random.Random(seed)
    payload = steps.record(rng)
    data, table = payload + masked_crc(payload), steps.table_of(payload)
    good = steps.excerpt(data, table, 0, 2**32)
    for _ in range(100):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        assert steps.excerpt(bytes(changed), table, 0, 2**32) in (None, good)
        wrong = table.copy().view(np.uint8)
        wrong[rng.randrange(len(wrong))] = rng.choice([0, 1, 127, 255])
        steps.excerpt(data, wrong.view(np.int64)[: rng.choice([None, rng.randrange(9)])], 5, 9)
    assert steps.excerpt(data[:20] + bytes(len(data) - 20), table, 0, 2**32) is None


@pytest.mark.parametrize("seed", range(6))
def test_large_values_are_read_straight_into_objects_and_checked(seed):
    rng = random.Random(seed)
    frames, pad = steps.frames(rng, 8), entry("pad", strings(bytes(4096)))
    payload = field(1, entry("s", strings(*frames)) + pad)
    data, table = payload + masked_crc(payload), steps.table_of(payload, len(frames))
    for low, high in (0, 8), (3, 4), (7, 8), (2, 2):
        assert steps.values(data, table, low, high) == frames[low:high]
    assert steps.values(data, table, 7, 9) is None
    for _ in range(40):
        changed = bytearray(data)
        changed[data.index(rng.choice(frames[:-1])) + rng.randrange(1024)] ^= 1 << rng.randrange(8)
        assert steps.values(bytes(changed), table, 0, 8) is None
        wrong = table.copy().view(np.uint8)
        wrong[rng.randrange(len(wrong))] = rng.choice([0, 1, 127, 255])
        assert steps.values(data, wrong.view(np.int64), 0, 8) in (None, frames)


@pytest.mark.parametrize(
    "feature",
    [
        strings(bytes(2000), b"small", bytes(2000)),
        ints(*range(3000)),
        field(1, b"\x0a\xd0\x8f\x00" + bytes(2000) + field(1, bytes(2000)) * 2),
    ],
    ids=["small values", "numbers", "a padded length"],
)
def test_other_lists_are_left_to_excerpts(feature):
    payload = field(1, entry("s", feature) + entry("pad", strings(bytes(4096))))
    assert steps.values(payload + masked_crc(payload), steps.table_of(payload, 3), 0, 3) is None


def test_runs_that_touch_are_joined():
    records, positions, lengths = np.array([[7, 2, 7, 7], [5, 0, 6, 98], [100, 3, 100, 100]])
    runs, places = join_runs(records, positions, lengths, np.array([[-1, 0], [10, 11]]))
    expected = [[2, 0, 1], [2, 2, 3], [7, 4, 7], [7, 15, 18], [7, 97, 100]]
    assert runs[:, 1:].tolist() == expected
    assert places.tolist() == [[2, 3], [0, 1], [2, 3], [4, 4]]
