"""Summarize any number of values in bounded memory.

Each is fed one batch at a time, as distinct values and their counts. Each is exact until it has
seen more distinct values than it can keep, and knows when that has happened.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tfrio.schema.ragged import Array

CAPACITY = 1024  # the points of a distribution, and the values in a table of frequent ones
DISTINCT_CAPACITY = 8192  # beyond this many, the estimate has a standard error of 1.1%
HASH_RANGE = 2**63 - 1

# Where ranks are cut into groups: most finely at the ends, so that outliers stay visible.
_CUTS = (1 - np.cos(np.linspace(0, np.pi, CAPACITY + 1))) / 2
_FAN_IN = 4


def run_edges(ordered: Array) -> Array:
    """Find where each run of equal values starts, and the end: [5, 5, 7] gives [0, 2, 3]."""
    changes = np.ones(len(ordered) + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=changes[1:-1])
    return changes.nonzero()[0]


class Points(NamedTuple):
    """Approximate a distribution by ascending values, each with the count that it stands for."""

    values: Array
    counts: Array
    is_exact: bool = True

    def thinned(self) -> Points:
        """Reduce to `CAPACITY` points, by replacing each group of neighbours by its median."""
        if len(self.values) <= CAPACITY:
            return self
        ranks = self.counts.cumsum()
        return thin(int(ranks[-1]), lambda at: self.values[ranks.searchsorted(at, "right")])

    def quantile(self, share: float) -> int | float:
        """Return the smallest value that at least this share of the values do not exceed."""
        ranks = self.counts.cumsum()
        value: int | float = self.values[ranks.searchsorted(share * int(ranks[-1]))].item()
        return value

    def count_below(self, limits: Array, inclusive: bool = False) -> Array:
        """Count the values that are less than each limit."""
        ranks = np.concatenate([[0], self.counts.cumsum()])
        return np.asarray(ranks[self.values.searchsorted(limits, "right" if inclusive else "left")])


def thin(size: int, values_at: Callable[[Array], Array]) -> Points:
    """Pick points for `size` ascending values. `values_at` returns those at some ranks."""
    cuts = (_CUTS * size).round().astype(np.int64)
    cuts = cuts[run_edges(cuts)[:-1]]
    medians = values_at((cuts[:-1] + cuts[1:]) // 2)
    edges = run_edges(medians)
    return Points(medians[edges[:-1]], np.diff(cuts[edges]), False)


def _merged(parts: Sequence[Points]) -> Points:
    values = np.concatenate([part.values for part in parts])
    order = values.argsort(kind="stable")
    values, counts = values[order], np.concatenate([part.counts for part in parts])[order]
    starts = run_edges(values)[:-1]
    is_exact = all(part.is_exact for part in parts)
    return Points(values[starts], np.add.reduceat(counts, starts), is_exact)


class Quantiles:
    """Merge batches as a tree, so that the error grows with the logarithm of their number."""

    def __init__(self) -> None:
        self._levels: list[list[Points]] = []

    def add(self, points: Points, level: int = 0) -> None:
        """Take in a batch that has been thinned."""
        if level == len(self._levels):
            self._levels.append([])
        self._levels[level].append(points)
        if len(self._levels[level]) == _FAN_IN:
            full, self._levels[level] = self._levels[level], []
            self.add(_merged(full).thinned(), level + 1)

    def points(self) -> Points:
        """Return the distribution of all the batches. There must be at least one."""
        return _merged([points for level in self._levels for points in level])


class Moments(NamedTuple):
    """Hold sums as fractions, which neither overflow nor cancel when they are merged."""

    size: int
    low: int | float
    high: int | float
    total: Fraction
    squares: Fraction

    @classmethod
    def of(cls, values: Array, counts: Array) -> Moments:
        """Compute the moments of ascending finite int64, uint64 or float64 values."""
        low, high, size = values[0].item(), values[-1].item(), int(counts.sum())
        origin, scale = 0, 1.0
        if values.dtype.kind == "f":
            scale = math.ldexp(1, math.frexp(max(-low, high))[1] - 1)
            with np.errstate(under="ignore"):
                shifted = values / scale
        else:  # from the least, since a float cannot tell large neighbouring integers apart
            origin, shifted = low, (values - values[0]).view(np.uint64).astype(np.float64)
        centre = float((shifted * counts).sum()) / size if low != high else float(shifted[0])
        shifted -= centre
        with np.errstate(under="ignore"):
            spread = Fraction(float((shifted * shifted * counts).sum()))
        unit = Fraction(scale)
        mean = Fraction(centre) * unit + origin
        return cls(size, low, high, mean * size, spread * unit**2 + mean**2 * size)

    def merged(self, other: Moments) -> Moments:
        """Return the moments of the values of both."""
        return Moments(
            self.size + other.size,
            min(self.low, other.low),
            max(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
        )

    @property
    def mean(self) -> Fraction:
        """Within the range, whatever rounding there has been."""
        return min(max(self.total / self.size, Fraction(self.low)), Fraction(self.high))

    @property
    def std(self) -> float:
        """The standard deviation of the values as a population."""
        if self.low == self.high:
            return 0.0
        scale = max(-self.low, self.high)
        variance = self.squares / self.size - (self.total / self.size) ** 2
        return math.sqrt(variance / Fraction(scale) ** 2) * scale


class Distinct:
    """Count distinct values from the smallest of their hashes (k minimum values)."""

    def __init__(self) -> None:
        self._smallest = np.zeros(0, np.int64)
        self._waiting: list[Array] = []
        self._waiting_size = 0
        self._limit = HASH_RANGE

    def add(self, hashes: Array) -> None:
        """Take in hashes below `HASH_RANGE`."""
        self._waiting.append(hashes[hashes < self._limit])
        self._waiting_size += len(self._waiting[-1]) + 64
        if self._waiting_size > DISTINCT_CAPACITY:
            self._merge()

    def _merge(self) -> None:
        hashes = np.sort(np.concatenate([self._smallest, *self._waiting]))
        self._smallest = hashes[run_edges(hashes)[:-1][: DISTINCT_CAPACITY + 1]]
        self._waiting, self._waiting_size = [], 0
        if len(self._smallest) > DISTINCT_CAPACITY:
            self._limit = int(self._smallest[-1])

    def count(self) -> tuple[int, bool]:
        """Return the number of distinct values, and whether it is exact."""
        self._merge()
        if len(self._smallest) <= DISTINCT_CAPACITY:
            return len(self._smallest), True
        return max(DISTINCT_CAPACITY * HASH_RANGE // self._limit, len(self._smallest)), False


class Frequent:
    """Track the most frequent values by their hashes (Space-Saving).

    Attributes:
        hashes: Ascending.
        labels: The value that each stands for.
        counts: How often each has been seen since it entered the table.
        error: The most by which a count may be too low, and the most that any value which is not
            in the table has occurred. It is at most 1 / `CAPACITY` of all the values.
    """

    def __init__(self) -> None:
        self.hashes, self.labels = np.zeros(0, np.int64), np.zeros(0, object)
        self.counts = np.zeros(0, np.int64)
        self.missed = np.zeros(0, np.int64)  # what `error` was when each entered
        self.error = 0

    def add(self, hashes: Array, counts: Array, labels_at: Callable[[Array], Array]) -> None:
        """Take in distinct ascending hashes. `labels_at` gives the values at some positions."""
        places = hashes.searchsorted(self.hashes).clip(max=len(hashes) - 1)
        found = hashes[places] == self.hashes
        self.counts += counts[places] * found
        # In a crowded batch, a value that occurs once could not displace one of a full table.
        is_crowded = len(hashes) > CAPACITY == len(self.hashes)
        is_new = counts > is_crowded
        is_new[places[found]] = False
        new, missed = is_new.nonzero()[0], self.error
        self.error += is_crowded
        if not len(new):
            return
        old = np.arange(len(self.hashes))
        if len(old) + len(new) > CAPACITY:
            bounds = np.concatenate([self.counts + self.missed, counts[new] + missed])
            least = np.sort(bounds)[-CAPACITY - 1]
            kept = bounds > least
            kept[(bounds == least).nonzero()[0][: CAPACITY - np.count_nonzero(kept)]] = True
            old, new = old[kept[: len(old)]], new[kept[len(old) :]]
            self.error = max(self.error, int(least))
        joined = np.concatenate([self.hashes[old], hashes[new]])
        order = joined.argsort(kind="stable")
        self.hashes = joined[order]
        self.labels = np.concatenate([self.labels[old], labels_at(new)])[order]
        self.counts = np.concatenate([self.counts[old], counts[new]])[order]
        self.missed = np.concatenate([self.missed[old], np.full(len(new), missed)])[order]
