"""Joining reads and hinting at later ones changes nothing that is read."""

import itertools
import random

import pytest
from core import disk, plain

from tfrio._core.files import read_range


@pytest.mark.parametrize("seed", range(8))
def test_any_extents_are_read_as_they_are_one_by_one(tmp_path, seed):
    rng = random.Random(seed)
    sizes = rng.choice([[0, 9], [20, 700, 2100], [30, 30, 70_000]])
    files = [[rng.choice(sizes) for _ in range(rng.randrange(1, 90))] for _ in range(3)]
    extents = [(rng.randrange(3), rng.randrange(90), rng.choice([1, 1, 4])) for _ in range(100)]
    for order, is_slow in itertools.product([extents, sorted(extents)], [False, True]):
        assert bool(disk.check(tmp_path, files, order, is_slow, goes_on=seed % 2)) == is_slow


def test_a_wait_announces_the_planned_bytes_and_no_others(tmp_path):
    scattered = [(0, number, 1) for number in range(0, 60, 2)]
    assert disk.check(tmp_path, [[20_000] * 60], scattered, True, False) == 30 * 20_016
    assert disk.check(tmp_path, [[20_000] * 60], [(0, 10, 5)], True, True) == 20 * 20_016
    assert disk.check(tmp_path, [[20_000] * 60], [(0, 50, 5)], True, True) == 10 * 20_016


def test_a_range_announces_what_follows_it(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(plain.frame(bytes(984)) * 100)
    with disk.reads(is_slow=True) as hinted:
        found = read_range((bytes(path), 100_000, path.stat().st_mtime_ns), 0, 20_000, False)
    assert (len(found[1]), hinted) == (20, [80_000])
