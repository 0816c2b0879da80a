"""Runs of items, and the streams that yield them. Every order and every stage is a `Stream`."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from tfrio.columns.column import Column
from tfrio.errors import whole_number
from tfrio.parallel import Workers
from tfrio.schema.ragged import Array

# A point in a stream, as JSON. It always has an "epoch".
Position: TypeAlias = dict[str, Any]
Columns: TypeAlias = dict[str, Column]
Names: TypeAlias = tuple[str, ...] | None  # of features; None for all


def _nowhere(count: int) -> Position:
    raise AssertionError("only an order gives its runs a position")


class Run(NamedTuple):
    """Consecutive items of a stream, not yet decoded.

    Attributes:
        items: What an item is depends on the stream: a record's span, a window's first row.
        store: Whatever the items point into.
        item_bytes: Roughly the size of one decoded item.
        held_bytes: The memory that the run keeps alive.
        position: The stream's position after so many items. It must not hold on to any data.
        skipped: The items that have been sliced off the front.
    """

    items: Array
    store: Sequence[Any]
    item_bytes: float
    held_bytes: int = 0
    position: Callable[[int], Position] = _nowhere
    skipped: int = 0

    def slice(self, start: int, stop: int | None = None) -> Run:
        """Some of the items."""
        items, skipped = self.items[start:stop], self.skipped + start
        return Run(items, self.store, self.item_bytes, self.held_bytes, self.position, skipped)


class Positions:
    """The positions within several runs, end to end. Holds none of their data."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = [(run.position, run.skipped) for run in runs]
        self._firsts = [0, *itertools.accumulate(len(run.items) for run in runs)]

    def __call__(self, count: int) -> Position:
        """The position after so many of the items."""
        count = min(count, self._firsts[-1])
        number = max(bisect.bisect_left(self._firsts, count) - 1, 0)
        position, skipped = self._runs[number]
        return position(skipped + count - self._firsts[number])


def joined(runs: Sequence[Run]) -> Run:
    """Runs whose items are addresses, as one."""
    if len(runs) == 1:
        return runs[0]
    store = list({id(owner): owner for run in runs for owner in run.store}.values())
    items, held = np.concatenate([run.items for run in runs]), sum(r.held_bytes for r in runs)
    return Run(items, store, mean_bytes(runs), held, Positions(runs))


def mean_bytes(runs: Sequence[Run]) -> float:
    """The size of an average item."""
    total = sum(run.item_bytes * len(run.items) for run in runs)
    return total / max(sum(len(run.items) for run in runs), 1)


def divided(runs: Iterable[Run], count: int) -> tuple[list[Run], list[Run]]:
    """The first `count` items of some runs, and the rest."""
    before, after = [], []
    for run in runs:
        if count > 0:
            before.append(run.slice(0, count))
        if count < len(run.items):
            after.append(run.slice(max(count, 0)))
        count -= len(run.items)
    return before, after


def subset(run: Run, rows: Array) -> Run:
    """The items in these rows, which are in order."""
    position = functools.partial(_after_kept, Positions([run]), rows)
    return Run(run.items.take(rows, 0), run.store, run.item_bytes, run.held_bytes, position)


def _after_kept(position: Positions, rows: Array, count: int) -> Position:
    return position(int(rows[count - 1]) + 1 if count else 0)


def number_in(position: Position, key: str) -> int:
    """A count from a saved position, which cannot be trusted."""
    return whole_number(key, position[key], 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The options that decide which items one consumer gets, and in what order."""

    batch_size: int = 1
    shuffle: bool | Literal["global"] = False
    seed: int = 0
    epochs: int | None = 1
    drop_remainder: bool = False
    even: bool = False
    rank: int = 0
    world_size: int = 1
    worker: int = 0  # among the DataLoader workers of this rank
    worker_count: int = 1

    @property
    def part(self) -> int:
        """This consumer's number among all ranks' workers."""
        return self.rank * self.worker_count + self.worker

    @property
    def parts(self) -> int:
        """The number of consumers."""
        return self.world_size * self.worker_count

    @property
    def evens(self) -> bool:
        """Whether `even` has anything to do."""
        return self.even and self.parts > 1 and self.epochs is not None

    def steps_for(self, items: int) -> int:
        """The batches in a pass, for a consumer with so many items in each epoch."""
        total = items * (self.epochs or 0)
        return total // self.batch_size if self.drop_remainder else -(-total // self.batch_size)


class Decoder(Protocol):
    """Knows what the items of some runs are."""

    def decode(self, runs: Sequence[Run], names: Names = None) -> Columns:
        """The items' values. Any thread may call it."""

    def place(self, runs: Sequence[Run], name: str, row: int) -> str:
        """Names the record behind a row of a decoded column, for an error."""


class Stream(Protocol):
    """One consumer's items. It holds no position, so it can serve any number of passes."""

    @property
    def decoder(self) -> Decoder:
        """For the runs."""

    def start(self, epoch: int) -> Position:
        """The position at which an epoch begins."""

    def check(self, position: Position) -> None:
        """Raise KeyError, TypeError or ValueError for a saved position that is malformed."""

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """The rest of the pass that began at `first_epoch`. No run is empty."""
