"""Every rule and constant that decides the streaming order. None of them may ever change.

A saved state is only a position in this order, so any change would resume it at other records.

1. The files are laid out as *segments*. A large plain file is cut by bytes, with no index: a
   segment holds the records that start in its range. Any other file is one segment.
2. Laid end to end by size, the segments are divided evenly among the consumers. Two consumers that
   meet inside a segment share its items. This does not depend on the seed, the epoch or the
   columns, so ranks that disagree on those still read each record exactly once.
3. Each segment is read in *steps* of a fixed size.
4. A shuffle takes a step from each of `WIDTH` segments in turn, until it has a *group* of
   `GROUP_BYTES`, and permutes that. Without a shuffle, each step is a group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.reading.files import DataFile
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord.scan import Block

STEP_BYTES = 4 << 20  # of a file that is read in order
CELL_BYTES = 256 << 10  # of one that is shuffled, or cut among ranks
OVERHANG_BYTES = 1 << 14  # read past a cell's end. A record that goes further is a step by itself
WIDTH = 128
GROUP_BYTES = 32 << 20
RUN_BYTES = 1024  # added to the size of each run in a group
SMALLEST_CUT = 2 << 20
MOST_SEGMENTS = 1 << 17
FILES_TO_DEAL_WHOLE = 32  # with `even`, so many are not cut, since a manifest counts whole files
_WHOLE = 1 << 32
_GOLDEN = 2654435769  # 2^32 / phi, whose multiples fill any interval evenly


class Segment(NamedTuple):
    """A file or a range of its bytes, and which of the items there are this consumer's."""

    file: int
    low: int = 0
    high: int = 0  # 0 for the whole file
    share: tuple[int, int] = (0, _WHOLE)
    span: tuple[int, int] | None = None  # of item numbers, instead of a share

    def chosen(self, first: int, count: int) -> Array | slice:
        """Which of the segment's items, from number `first` on, are ours."""
        if self.span is not None:
            return slice(max(self.span[0] - first, 0), max(self.span[1] - first, 0))
        if self.share == (0, _WHOLE):
            return slice(None)
        places = np.arange(first, first + count, dtype=np.uint64) * np.uint64(_GOLDEN) % _WHOLE
        return np.flatnonzero((places >= self.share[0]) & (places < self.share[1]))

    def our_count(self, count: int) -> int:
        """How many of the segment's `count` items are ours."""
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
) -> list[Segment]:
    """All the segments: in order, or mixed so that each consumer gets some from everywhere."""
    large = list(filter(is_large, files))
    # One file speaks for all, since asking each would cost a request. A wrong guess costs balance.
    cut = cut and bool(large) and not large[0].is_compressed
    cell_bytes = cut_bytes(large[0]) if cut else 1
    length = cell_bytes * (sum(file.size for file in large) // (cell_bytes * MOST_SEGMENTS) + 1)
    segments = []
    for number, file in enumerate(files):
        if cut and is_large(file):
            lows = range(0, file.size, length)
            segments += [Segment(number, low, min(low + length, file.size)) for low in lows]
        else:
            segments.append(Segment(number))
    return mixed(segments) if mix else segments


def mixed(segments: Sequence[Segment]) -> list[Segment]:
    """The segments in one fixed, random order."""
    return [segments[index] for index in permutation(len(segments), 0)]


def deal(
    segments: Sequence[Segment], size: Callable[[Segment], int], part: int, parts: int
) -> list[Segment]:
    """One consumer's segments, by size."""
    if parts == 1:
        return list(segments)
    sizes = [max(size(segment), 1) for segment in segments]
    # In units of 1/parts of a byte, so that the boundaries are whole.
    starts = [start * parts for start in splits_from(sizes).tolist()]
    low, high = (starts[-1] // parts * edge for edge in (part, part + 1))
    dealt = []
    for segment, start, end in zip(segments, starts, starts[1:]):
        if start < high and end > low:
            share = [
                (edge - start) * _WHOLE // (end - start)
                for edge in (max(low, start), min(high, end))
            ]
            dealt.append(segment._replace(share=(share[0], share[1])))
    return dealt


def deal_exactly(
    segments: Sequence[Segment], count: Callable[[Segment], int], start: int, length: int
) -> list[Segment]:
    """The segments of `length` items from item `start` on, going round past the end."""
    dealt, first = [], 0
    for segment in [*segments, *segments]:
        if first >= start + length:
            break
        items = count(segment)
        span = (max(start - first, 0), min(start + length - first, items))
        if span[0] < span[1]:
            dealt.append(segment._replace(span=span))
        first += items
    return dealt


def window_step_bytes(features: int, usual: int) -> int:
    """Windows are decoded a step at a time, so their steps grow with the number of features."""
    narrow = 256 if usual == CELL_BYTES else 1024
    return usual * min(max(features, narrow), 5120) // narrow


def in_steps(blocks: Iterable[Block], step_bytes: int) -> Iterator[list[Block]]:
    """A whole file's records, however they were read, in the steps of `DataFile.blocks`.

    That reads `step_bytes` more each time, or enough to finish the next record if its header has
    been read. A step is the records that are then complete.
    """
    edge, step = 0, list[Block]()
    try:
        for block in blocks:
            at = 0
            while at < len(block.ends):
                stop = int(block.ends.searchsorted(edge - block.offset, "right"))
                if stop > at:
                    step.append(block.slice(at, stop))
                    at = stop
                if at < len(block.ends):
                    if step:
                        yield step
                    start, end = (block.offset + int(x[at]) for x in (block.starts, block.ends))
                    edge = max(edge + step_bytes, end if edge - start >= 12 else start + 16)
                    step = []
    except Exception:
        if step:  # the records before damage are good
            yield step
        raise
    if step:
        yield step


def stored_bytes(blocks: Sequence[Block], rows: int) -> int:
    """The size that so many rows of windows count for, at least, by the records just read."""
    sizes = [(int(b.ends[-1] - b.starts[0]), len(b.starts)) for b in blocks if len(b.starts)]
    total = sum(nbytes / count * count for nbytes, count in sizes)
    return int(total / max(sum(count for _, count in sizes), 1) * rows)
