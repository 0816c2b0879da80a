"""Joining reads and hinting at later ones changes nothing that is read."""

import itertools
import random

import pytest
from core import disk


@pytest.mark.parametrize("seed", range(8))
def test_any_extents_are_read_as_they_are_one_by_one(tmp_path, seed):
    rng = random.Random(seed)
    sizes = rng.choice([[0, 9], [20, 700, 2100], [30, 30, 70_000]])
    files = [[rng.choice(sizes) for _ in range(rng.randrange(1, 90))] for _ in range(3)]
    extents = [(rng.randrange(3), rng.randrange(90), rng.choice([1, 1, 4])) for _ in range(100)]
    for order, is_slow in itertools.product([extents, sorted(extents)], [False, True]):
        assert bool(disk.check(tmp_path, files, order, is_slow)) == is_slow


def test_a_wait_announces_the_planned_bytes_and_no_others(tmp_path):
    scattered = [(0, number, 1) for number in range(0, 60, 2)]
    assert disk.check(tmp_path, [[20_000] * 60], scattered, True) == 30 * 20_016
    assert disk.check(tmp_path, [[20_000] * 60], [(0, 10, 5)], True) == 5 * 20_016
