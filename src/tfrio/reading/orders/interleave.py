"""Takes runs from several segments in turn, while other threads read the next ones."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from tfrio.parallel import MAX_BYTES_IN_FLIGHT, Work, Workers, forked
from tfrio.reading.orders.order_v1 import Segment
from tfrio.reading.orders.runs import Run
from tfrio.reading.orders.segments import Segments
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE

_AHEAD_BYTES = 512 << 10  # that a thread reads of one segment in one go
_TOGETHER = 8  # segments of a shuffle that are given to a thread at once
_FEW_SEGMENTS = 4  # with no more open at once, each may use all the workers


class Progress(NamedTuple):
    """How far the segments have been read."""

    admitted: int = 0  # segments that have been started
    active: tuple[tuple[int, int], ...] = ()  # those not yet finished, and their runs so far


class _Open:
    """A segment that is being read."""

    def __init__(self, number: int, runs: Iterator[Run], taken: int, is_parallel: bool) -> None:
        self.number, self.taken = number, taken
        self.reads_ahead = not is_parallel  # a parallel one does so by itself
        self.ready: collections.deque[Run] = collections.deque()
        self.work: Work[None] | None = None
        self._runs: Iterator[Run] = itertools.islice(runs, taken, None)
        self._error: Exception | None = None

    def fill(self, nbytes: int = _AHEAD_BYTES) -> None:
        """Read at least one more run. An error is kept until the runs before it are taken."""
        try:
            for run in self._runs:
                self.ready.append(run)
                nbytes -= run.held_bytes + 1024
                if nbytes <= 0:
                    return
        except Exception as error:
            self._error = error
        self.reads_ahead = False

    @property
    def is_waiting(self) -> bool:
        """Whether reading ahead would help."""
        return self.work is None and self.reads_ahead and not self.ready

    def finish(self, runs: list[Run]) -> None:
        """Take all the segment's runs, which were read elsewhere."""
        self.ready.extend(runs[self.taken :])
        self._runs, self.reads_ahead = iter(()), False

    def take(self) -> Run | None:
        work, self.work = self.work, None
        if work is not None:
            work.result()
        if not self.ready and self._error is None:
            self.fill(0)
        self.taken += 1
        if self.ready or self._error is None:
            return self.ready.popleft() if self.ready else None
        try:
            raise self._error
        finally:
            self._error = None  # or the traceback would be part of a reference cycle


class Interleaver:
    """Takes from `width` segments in turn. Which run comes next never depends on the threads."""

    def __init__(
        self,
        source: Segments,
        segments: Sequence[Segment],
        width: int,
        shuffled: bool,
        workers: Workers,
        progress: Progress = Progress(),  # noqa: B008
    ) -> None:
        few = min(width, len(segments)) <= _FEW_SEGMENTS

        def opened(number: int, taken: int = 0) -> _Open:
            is_parallel = few and source.is_parallel(segments[number])
            runs = source.runs(segments[number], shuffled, workers if is_parallel else None)
            return _Open(number, runs, taken, is_parallel)

        self._source, self._segments = source, segments
        self._width, self._admitted = width, progress.admitted
        self._active = collections.deque(opened(*each) for each in progress.active)
        self._unopened = map(opened, range(progress.admitted, len(segments)))
        self._waiting: collections.deque[_Open] = collections.deque()
        self._is_remote = any(file.file.is_remote for file in source.files)
        self._threads = Workers(REQUESTS_AT_ONCE + 1) if self._is_remote else workers
        self._together = _TOGETHER if shuffled and not (few or self._is_remote) else 1
        self._last_bytes = MAX_BYTES_IN_FLIGHT // 4
        self._pid = os.getpid()

    def close(self) -> None:
        """Stop reading ahead."""
        if self._is_remote:
            self._threads.close()
        for segment in itertools.chain(self._active, self._waiting):
            if segment.work is not None and self._pid == os.getpid():
                segment.work.cancel()
        self._active.clear()
        self._waiting.clear()

    def progress(self) -> Progress:
        """Where `take` will go on from."""
        return Progress(self._admitted, tuple((s.number, s.taken) for s in self._active))

    def take(self) -> Run | None:
        """The next run that has items, or None at the end."""
        while True:
            while len(self._active) < self._width:
                segment = self._waiting.popleft() if self._waiting else next(self._unopened, None)
                if segment is None:
                    break
                self._active.append(segment)
                self._admitted += 1
            if not self._active:
                return None
            if not self._active[0].ready and self._active[0].reads_ahead:
                self._read_ahead()
            segment = self._active.popleft()
            if (run := segment.take()) is not None:
                self._active.append(segment)
                self._last_bytes = run.held_bytes or self._last_bytes
                if len(run.items):
                    return run

    def _fill(self, some: list[_Open]) -> None:
        if self._together > 1:
            found = self._source.read_together([self._segments[each.number] for each in some])
            for segment, runs in zip(some, found):
                if runs is not None:
                    segment.finish(runs)
        for segment in some:
            if segment.reads_ahead:
                segment.fill()

    def _read_ahead(self) -> None:
        """Give the next segments to the threads, and help them until the first is read."""
        threads = self._threads.count
        most = threads if self._is_remote else (4 * threads + 4 if threads else 1)
        count = min(most * self._together, MAX_BYTES_IN_FLIGHT // (2 * self._last_bytes + 1) + 1)
        missing = count - len(self._active) - len(self._waiting)
        self._waiting.extend(itertools.islice(self._unopened, max(missing, 0)))
        coming = list(itertools.islice(itertools.chain(self._active, self._waiting), count))
        if self._pid != os.getpid() and any(s.work and not s.work.done() for s in coming):
            raise forked(self._pid)
        waiting = [segment for segment in coming if segment.is_waiting and len(coming) > 1]
        for start in range(0, len(waiting), self._together):
            some = waiting[start : start + self._together]
            work = self._threads.submit(self._fill, some) if threads else Work(self._fill, some)
            for segment in some:
                segment.work = work
        first = coming[0].work
        for segment in coming[:1] if self._is_remote else coming:
            if first is None or first.done():
                break
            if segment.work is not None:
                segment.work.run(catch=Exception)


def in_order(
    source: Segments, segments: Sequence[Segment], workers: Workers
) -> Generator[Run, None, None]:
    """All the items of these segments, one segment after another."""
    with contextlib.closing(Interleaver(source, segments, 1, False, workers)) as interleaver:
        yield from iter(interleaver.take, None)
