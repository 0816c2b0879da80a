"""The two things that a streaming order can divide into segments: files, and numbered items."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from tfrio.codec.decode import count_features
from tfrio.parallel import Workers
from tfrio.reading.files import DataFile
from tfrio.reading.orders import cells, order_v1
from tfrio.reading.orders.items import Numbered, Records, cell_bytes
from tfrio.reading.orders.order_v1 import Segment
from tfrio.reading.orders.runs import Plan, Run
from tfrio.reading.reader import Reader
from tfrio.storage.tfrecord.scan import Block

_COMPRESSED_STEP_BYTES = 2 << 20  # a look-up in a compressed file inflates about this much


class Segments(Protocol):
    """Items that can be read a segment at a time."""

    kind: Records
    files: Sequence[DataFile]

    def lay_out(self, plan: Plan) -> list[Segment]:
        """All the segments. Every consumer must get the same."""

    def size(self, segment: Segment) -> int:
        """For dealing them evenly, without reading anything."""

    def count(self, segment: Segment) -> int:
        """The number of items in a segment, ours or not."""

    def is_counted(self, segment: Segment) -> bool:
        """Whether `count` would read nothing."""

    def step_bytes(self, shuffled: bool) -> int:
        """Roughly how much is read for each run."""

    def prepare(self, share: Sequence[Segment], workers: Workers) -> None:
        """Called before any of these is read."""

    def is_parallel(self, segment: Segment) -> bool:
        """Whether `runs` can use several workers for this one segment."""

    def runs(
        self, segment: Segment, shuffled: bool, workers: Workers | None = None
    ) -> Generator[Run, None, None]:
        """This consumer's items in a segment. Some runs may be empty."""

    def read_together(self, segments: Sequence[Segment]) -> list[list[Run] | None]:
        """All the shuffle's runs for each small segment, if that is quicker than `runs`."""


class FileSegments:
    """Whole files, and ranges of the bytes of large plain ones. It needs no index."""

    def __init__(self, files: Sequence[DataFile], kind: Records) -> None:
        self.files, self.kind = files, kind
        self._counts: dict[tuple[int, ...], int] = {}

    def lay_out(self, plan: Plan) -> list[Segment]:
        """See `Segments`."""
        cut = self.kind.can_cut and (bool(plan.shuffle) or plan.parts > 1)
        if plan.evens and len(self.files) >= order_v1.FILES_TO_DEAL_WHOLE:
            cut = False
        return order_v1.lay_out(self.files, self._cut_bytes, cut, bool(plan.shuffle))

    def _cut_bytes(self, file: DataFile) -> int:
        if type(self.kind) is Records:
            return order_v1.CELL_BYTES
        # By the features that are stored, since ranks may read different ones.
        with contextlib.closing(file.blocks(order_v1.CELL_BYTES)) as blocks:
            features = count_features(next(blocks).payloads())
        return self.kind.step_bytes(order_v1.CELL_BYTES, features)

    def size(self, segment: Segment) -> int:
        """See `Segments`."""
        return segment.high - segment.low if segment.high else self.files[segment.file].size

    def is_counted(self, segment: Segment) -> bool:
        """See `Segments`."""
        if segment[:3] in self._counts:
            return True
        is_listed = self.files[segment.file].listed_count is not None
        return is_listed and self.kind.counts_by_records and not segment.high

    def count(self, segment: Segment) -> int:
        """See `Segments`."""
        if segment[:3] not in self._counts:
            self._counts[segment[:3]] = self._count(Segment(*segment[:3]))
        return self._counts[segment[:3]]

    def _count(self, segment: Segment) -> int:
        file, kind = self.files[segment.file], self.kind
        if not kind.counts_by_records:
            if segment.high and not file.is_compressed:
                file.index()  # so that the range is entered at a true record
            return sum(len(run.items) for run in self.runs(segment, False))
        if not segment.high or file.is_compressed:
            return 0 if segment.low else kind.items_in(file.count())
        low, high, count = cells.numbers_at(file, segment.low, segment.high)
        return kind.items_in(min(high + kind.overlap, count) - low)

    def step_bytes(self, shuffled: bool) -> int:
        """See `Segments`."""
        return cell_bytes(self.kind) if shuffled else self.kind.step_bytes(order_v1.STEP_BYTES)

    def prepare(self, share: Sequence[Segment], workers: Workers) -> None:
        """See `Segments`."""
        if any(segment.high for segment in share):
            cells.prepare(list(filter(order_v1.is_large, self.files)), workers)

    def is_parallel(self, segment: Segment) -> bool:
        """See `Segments`."""
        return not segment.high and self.files[segment.file].may_be_parallel

    def _series(
        self, segment: Segment, step_bytes: int, workers: Workers | None
    ) -> Iterator[tuple[Iterable[list[Block]], bool]]:
        """Each series of consecutive records, in steps, and whether it is a cell."""
        file, keys = self.files[segment.file], self.kind.large_keys
        if segment.high and not file.is_compressed:
            for low in range(segment.low, segment.high, step_bytes):
                high = min(low + step_bytes, segment.high)
                yield _one_step(cells.read(file, low, high, self.kind.overlap, keys)), True
        elif segment.low:
            return
        elif workers is not None and (blocks := file.parallel_blocks(workers, keys)) is not None:
            with contextlib.closing(blocks):
                yield order_v1.in_steps(blocks, step_bytes), False
        else:
            yield ([block] for block in file.blocks(step_bytes)), False

    def runs(
        self, segment: Segment, shuffled: bool, workers: Workers | None = None
    ) -> Generator[Run, None, None]:
        """See `Segments`."""
        first = 0
        for steps, is_cell in self._series(segment, self.step_bytes(shuffled), workers):
            for run in self.kind.runs(steps, is_cell):
                count = len(run.items)
                # Handed over through a list, so that a waiting generator holds no data.
                ours = [run._replace(items=run.items[segment.chosen(first, count)])]
                del run
                yield ours.pop()
                first += count
                # A segment that is ours to its end is read to its end, where it is checked.
                if segment.span is not None and segment.span[1] < first:
                    return

    def read_together(self, segments: Sequence[Segment]) -> list[list[Run] | None]:
        """See `Segments`."""
        wanted = [(self.files[segment.file], segment.low, segment.high) for segment in segments]
        if type(self.kind) is Records and all(map(_is_whole_cell, segments)):
            return cells.read_together(wanted, self.kind.large_keys)
        return [None] * len(segments)


def _is_whole_cell(segment: Segment) -> bool:
    is_ours = segment == Segment(*segment[:3])
    return is_ours and 0 < segment.high - segment.low <= order_v1.CELL_BYTES


def _one_step(blocks: list[Block]) -> Iterator[list[Block]]:
    """Like `iter([blocks])`, but empty for no blocks, and holding nothing once it is used."""
    held = [blocks] if blocks else []
    return (held.pop() for _ in range(len(held)))


class NumberedSegments:
    """Ranges of item numbers, for a view that has been resolved. It needs the index."""

    def __init__(self, reader: Reader, kind: Records, items: Numbered) -> None:
        self.files, self.kind, self._reader, self._items = reader.files, kind, reader, items

    @functools.cached_property
    def _is_compressed(self) -> bool:
        return max(self.files, key=lambda file: file.size).is_compressed

    def step_bytes(self, shuffled: bool) -> int:
        """See `Segments`."""
        if not shuffled:
            return order_v1.STEP_BYTES // 2
        return _COMPRESSED_STEP_BYTES if self._is_compressed else order_v1.CELL_BYTES

    def _step(self, shuffled: bool) -> int:
        return max(int(self.step_bytes(shuffled) / self._reader.record_bytes), 1)

    def lay_out(self, plan: Plan) -> list[Segment]:
        """See `Segments`."""
        count = self._items.count
        step = self._step(bool(plan.shuffle)) if count else 1
        length = step * (count // (step * order_v1.MOST_SEGMENTS) + 1)
        segments = [Segment(0, low, min(low + length, count)) for low in range(0, count, length)]
        return order_v1.mixed(segments) if plan.shuffle else segments

    def size(self, segment: Segment) -> int:
        """See `Segments`."""
        return segment.high - segment.low

    count = size

    def is_counted(self, segment: Segment) -> bool:
        """See `Segments`."""
        return True

    def prepare(self, share: Sequence[Segment], workers: Workers) -> None:
        """See `Segments`."""

    def is_parallel(self, segment: Segment) -> bool:
        """See `Segments`."""
        return False

    def runs(
        self, segment: Segment, shuffled: bool, workers: Workers | None = None
    ) -> Generator[Run, None, None]:
        """See `Segments`."""
        step = self._step(shuffled)
        for low in range(segment.low, segment.high, step):
            numbers = np.arange(low, min(low + step, segment.high))
            numbers = numbers[segment.chosen(low - segment.low, len(numbers))]
            if len(numbers):
                yield self._items.run(numbers)

    def read_together(self, segments: Sequence[Segment]) -> list[list[Run] | None]:
        """See `Segments`."""
        return [None] * len(segments)
