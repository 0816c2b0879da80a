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
from tfrio.reading.in_order import divided
from tfrio.schema.ragged import Array
from tfrio.training.items import Items
from tfrio.training.streams import (
    Position,
    Positions,
    Run,
    Stream,
    joined,
    number_in,
    reached_epochs,
)


def _position(pool: Positions, size: int, number: int, used: int) -> Position:
    start = pool(0)
    position = {"epoch": start["epoch"], "from": start, "pool": number, "used": used}
    # The pool has already read into these epochs, so appended files must wait for later ones.
    return position | {"reached": reached_epochs(pool(size))}


class Pooling(Stream):
    """Arranges each pool by itself.

    Args:
        capacity: The weight at which a pool is full.
        multiple: A pool's items are rounded up to a multiple of this.
    """

    def __init__(self, source: Stream, capacity: int, multiple: int = 1) -> None:
        self._source, self._capacity, self._multiple = source, capacity, multiple

    @abc.abstractmethod
    def _weights(self, items: Items) -> Array:
        """Weigh each item."""

    @abc.abstractmethod
    def _arranged(self, pool: Items, number: int) -> Items:
        """Make the results of one pool. Any thread may call it."""

    def start(self) -> Position:
        """Return the start of the first pool."""
        before = self._source.start()
        return {"epoch": before["epoch"], "from": before, "pool": 0, "used": 0}

    def check(self, position: Position) -> None:
        """Check the counts and the source's position."""
        number_in(position, "pool"), number_in(position, "used")
        self._source.check(position["from"])

    def _pools(self, runs: Generator[Run, None, None]) -> Iterator[Run]:
        held: list[Run] = []
        weights = np.zeros(0, np.int64)
        with contextlib.closing(runs):
            for run in runs:
                held.append(run)
                weights = np.concatenate([weights, self._weights(run.items)])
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

    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Fill pools in this thread, and arrange them on the workers."""

        def arrange(numbered: tuple[int, Run]) -> Run:
            number, pool = numbered
            after = functools.partial(_position, Positions([pool]), len(pool), number)
            run = Run(self._arranged(pool.items, number), after)
            return run.after(position["used"] if number == position["pool"] else 0)

        source = self._source.runs(position["from"], workers)
        pools = enumerate(self._pools(source), position["pool"])
        arranged = workers.map(arrange, pools, depth=min(workers.count + 1, 3))
        with contextlib.closing(source), contextlib.closing(arranged):
            yield from filter(len, arranged)
