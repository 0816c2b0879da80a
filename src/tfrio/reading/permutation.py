"""A seeded permutation that is computed, not stored. It is frozen: saved states rely on it."""

from __future__ import annotations

import functools
import math

import numpy as np

from tfrio.schema.ragged import Array
from tfrio.transforms.split import mix

MOST_SORTED = 1 << 12
_ROUNDS = 8


@functools.lru_cache(64)
def _key(*seeds: int) -> Array:
    key = np.zeros(1, np.uint64)
    for seed in seeds:
        key = mix(key ^ np.uint64(seed % 2**64))
    return key


def hashes(numbers: Array, *seeds: int) -> Array:
    """Draw 64 random bits for each number, fixed by the seeds."""
    return mix(mix(numbers.astype(np.uint64)) ^ _key(*seeds))


def small_permutations(count: int, seed: int, epochs: Array) -> Array:
    """Compute `Permutation(count, seed, epoch)` for many epochs at once, with a row for each."""
    keys = mix(_key(seed) ^ epochs.astype(np.uint64))[:, None]
    return np.argsort(mix(mix(np.arange(count, dtype=np.uint64)) ^ keys), axis=1, kind="stable")


class Permutation:
    """Maps positions to the numbers below `count`, one to one.

    A number is taken as a cell of a nearly square grid. A Feistel network shifts each row, then
    each column, by a random amount, several times over. A result that falls in the few cells past
    `count` goes through again. The tables of shifts take memory in the square root of `count`.
    Small grids would not mix evenly, so small counts are sorted by a hash instead.
    """

    def __init__(self, count: int, *seeds: int) -> None:
        self._count = count
        self._sorted: Array | None = None
        if count <= MOST_SORTED:
            self._sorted = np.argsort(hashes(np.arange(count), *seeds), kind="stable")
            return
        self._rows = math.isqrt(count - 1) + 1
        self._columns = -(-count // self._rows)
        bits = hashes(np.arange(_ROUNDS * self._rows), *seeds).reshape(_ROUNDS, -1)
        self._down = (bits[0::2] % np.uint64(self._rows)).astype(np.int64)
        self._across = (bits[1::2] % np.uint64(self._columns)).astype(np.int64)

    def __call__(self, positions: Array) -> Array:
        """Return the number at each of these positions."""
        if self._sorted is not None:
            return self._sorted.take(positions)
        row, column = np.divmod(positions, self._columns)
        for down, across in zip(self._down, self._across):
            row = (row + down.take(column)) % self._rows
            column = (column + across.take(row)) % self._columns
        numbers: Array = row * self._columns + column
        outside = (numbers >= self._count).nonzero()[0]
        if len(outside):
            numbers[outside] = self(numbers[outside])
        return numbers
