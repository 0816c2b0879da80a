"""Strands: the runs of records that are dealt to ranks and interleaved by a shuffle.

A large plain file is cut by bytes, with no index: a strand holds the records that start in its
range. Any other file is one strand. Laid end to end by size, the strands are divided evenly among
the consumers, and two consumers that meet inside a strand share its items.

Dealing does not depend on the seed, the epoch or the columns, so ranks that disagree on those still
read each record exactly once. Saved loader states rely on every constant here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.reading.files import DataFile
from tfrio.schema.ragged import Array, splits_from

SMALLEST_CUT = 2 << 20
MOST_STRANDS = 1 << 17
_WHOLE = 1 << 32
_GOLDEN = 2654435769  # 2^32 / phi, whose multiples fill any interval evenly


class Strand(NamedTuple):
    """A file or a range of its bytes, and which of the items there are this consumer's."""

    file: int
    low: int = 0
    high: int = 0  # 0 for the whole file
    share: tuple[int, int] = (0, _WHOLE)
    span: tuple[int, int] | None = None  # of item numbers, instead of a share

    def chosen(self, first: int, count: int) -> Array | slice:
        """Which of the strand's items, from number `first` on, are ours."""
        if self.span is not None:
            return slice(max(self.span[0] - first, 0), max(self.span[1] - first, 0))
        if self.share == (0, _WHOLE):
            return slice(None)
        places = np.arange(first, first + count, dtype=np.uint64) * np.uint64(_GOLDEN) % _WHOLE
        return np.flatnonzero((places >= self.share[0]) & (places < self.share[1]))

    def our_count(self, count: int) -> int:
        """How many of the strand's `count` items are ours."""
        steps = range(0, count, 1 << 20)
        sizes = ((first, min(1 << 20, count - first)) for first in steps)
        return sum(
            len(range(size)[chosen])
            if isinstance(chosen := self.chosen(first, size), slice)
            else len(chosen)
            for first, size in sizes
        )


def permutation(count: int, *seeds: int) -> Array:
    """By NumPy's legacy generator, whose output is frozen."""
    words = [part for seed in seeds for part in (seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF)]
    return np.random.RandomState(words).permutation(count)


def is_large(file: DataFile) -> bool:
    """Whether the file is cut into ranges, if it is plain."""
    return file.size >= SMALLEST_CUT and not file.skip_damage


def lay_out(
    files: Sequence[DataFile], cut_bytes: Callable[[DataFile], int], cut: bool, mix: bool
) -> list[Strand]:
    """All the strands: in order, or mixed so that each consumer gets some from everywhere."""
    large = list(filter(is_large, files))
    # One file speaks for all, since asking each would cost a request. A wrong guess costs balance.
    cut = cut and bool(large) and not large[0].is_compressed
    cell_bytes = cut_bytes(large[0]) if cut else 1
    length = cell_bytes * (sum(file.size for file in large) // (cell_bytes * MOST_STRANDS) + 1)
    strands = []
    for number, file in enumerate(files):
        if cut and is_large(file):
            lows = range(0, file.size, length)
            strands += [Strand(number, low, min(low + length, file.size)) for low in lows]
        else:
            strands.append(Strand(number))
    return [strands[index] for index in permutation(len(strands), 0)] if mix else strands


def deal(
    strands: Sequence[Strand], files: Sequence[DataFile], part: int, parts: int
) -> list[Strand]:
    """One consumer's strands, by size."""
    if parts == 1:
        return list(strands)
    sizes = [max(s.high - s.low if s.high else files[s.file].size, 1) for s in strands]
    # In units of 1/parts of a byte, so that the boundaries are whole.
    starts = [start * parts for start in splits_from(sizes).tolist()]
    low, high = (starts[-1] // parts * edge for edge in (part, part + 1))
    dealt = []
    for strand, start, end in zip(strands, starts, starts[1:]):
        if start < high and end > low:
            share = [
                (edge - start) * _WHOLE // (end - start)
                for edge in (max(low, start), min(high, end))
            ]
            dealt.append(strand._replace(share=(share[0], share[1])))
    return dealt


def deal_exactly(
    strands: Sequence[Strand], count: Callable[[Strand], int], start: int, length: int
) -> list[Strand]:
    """The strands of `length` items from item `start` on, going round past the end."""
    dealt, first = [], 0
    for strand in [*strands, *strands]:
        if first >= start + length:
            break
        items = count(strand)
        span = (max(start - first, 0), min(start + length - first, items))
        if span[0] < span[1]:
            dealt.append(strand._replace(span=span))
        first += items
    return dealt
