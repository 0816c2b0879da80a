"""Stages that rearrange a pool of items at a time: bucketing, and best-fit packing.

A pool is the next items of the source, up to a fixed weight, so it depends only on where it starts.
The position is that start, and how many of the pool's results have been used.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Generator, Iterator

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading.orders.runs import Position, Positions, Run, Stream, divided, joined, number_in
from tfrio.schema.ragged import Array


def _position(start: Positions, number: int, used: int) -> Position:
    source = start(0)
    return {"epoch": source["epoch"], "from": source, "pool": number, "used": used}


class Pooling(abc.ABC):
    """A `Stream` that arranges each pool by itself.

    Args:
        capacity: The weight at which a pool is full.
        multiple: A pool's items are rounded up to a multiple of this.
    """

    def __init__(self, source: Stream, capacity: int, multiple: int = 1) -> None:
        self._source, self._capacity, self._multiple = source, capacity, multiple

    @abc.abstractmethod
    def _weights(self, run: Run) -> Array: ...

    @abc.abstractmethod
    def _arranged(self, pool: Run, first_epoch: int, number: int) -> Run:
        """The results of one pool. Any thread may call it."""

    def start(self, epoch: int) -> Position:
        """See `Stream`."""
        return {"epoch": epoch, "from": self._source.start(epoch), "pool": 0, "used": 0}

    def check(self, position: Position) -> None:
        """See `Stream`."""
        number_in(position, "pool"), number_in(position, "used")
        self._source.check(position["from"])

    def _pools(self, runs: Generator[Run, None, None]) -> Iterator[Run]:
        held: list[Run] = []
        weights = np.zeros(0, np.int64)
        with contextlib.closing(runs):
            for run in runs:
                held.append(run)
                weights = np.concatenate([weights, self._weights(run)])
                totals, start = weights.cumsum(), 0
                while True:
                    before = totals[start - 1] if start else 0
                    count = int(totals.searchsorted(before + self._capacity)) + 1 - start
                    count += -count % self._multiple
                    if start + count > len(totals):
                        break
                    pool, held = divided(held, count)
                    yield joined(pool)
                    start += count
                weights = weights[start:]
        if held:
            yield joined(held)

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""

        def arrange(numbered: tuple[int, Run]) -> Run:
            number, pool = numbered
            after = functools.partial(_position, Positions([pool]), number)
            run = self._arranged(pool, first_epoch, number)._replace(position=after, skipped=0)
            return run.slice(position["used"] if number == position["pool"] else 0)

        source = self._source.runs(first_epoch, position["from"], workers)
        pools = enumerate(self._pools(source), position["pool"])
        arranged = workers.map(arrange, pools, depth=min(workers.count + 1, 3))
        with contextlib.closing(source), contextlib.closing(arranged):
            yield from (run for run in arranged if len(run.items))
