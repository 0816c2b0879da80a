"""`Stream`: one consumer's items in one pass. Every order and every stage is one."""

from __future__ import annotations

import abc
import bisect
import dataclasses
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tfrio.errors import whole_number
from tfrio.parallel import Workers
from tfrio.training.items import Items, join

# A point in a stream, as JSON. It always has an "epoch".
Position: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The options that decide which items one consumer gets in one pass, and in what order.

    A consumer is a rank, or one of a rank's DataLoader workers.
    """

    batch_size: int = 1
    shuffle: bool | Literal["global"] = False
    seed: int = 0
    epochs: int | None = 1
    drop_remainder: bool = False
    even: bool = False
    shuffle_buffer: int | None = None
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    worker_count: int = 1
    first_epoch: int = 0
    is_frozen: bool = False  # whether the pass goes on from a state of 0.1 or 0.2, by their rules
    is_sample: bool = False  # whether only the first few items are wanted, so nothing is counted
    draws_seed: bool = False  # whether the user passed `seed=None`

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
        """Whether steps have to be counted, so that all ranks take the same number."""
        others = self.parts if self.is_frozen else self.world_size
        return self.even and others > 1 and self.epochs is not None

    def has_epoch(self, epoch: int) -> bool:
        """Whether the pass reaches this epoch."""
        return self.epochs is None or epoch < self.first_epoch + self.epochs

    def steps_for(self, items: int) -> int:
        """Count the batches that so many items make."""
        return items // self.batch_size if self.drop_remainder else -(-items // self.batch_size)


class Length(NamedTuple):
    """The batches in a pass.

    Attributes:
        splits_last: Whether the items fill one batch fewer, so that the very last comes alone.
    """

    steps: int
    splits_last: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Run:
    """Consecutive items of a stream, and the position after each.

    Attributes:
        position: Gives the position after so many items. It must not hold on to any of them.
        skipped: The items that have been sliced off the front.
    """

    items: Items
    position: Callable[[int], Position]
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.items)

    @property
    def nbytes(self) -> int:
        return self.items.nbytes

    def slice(self, start: int, stop: int) -> Run:
        return Run(self.items.slice(start, stop), self.position, self.skipped + start)

    def copied(self) -> Run:
        return Run(self.items.copied(), self.position, self.skipped)

    def after(self, count: int) -> Run:
        """Leave out the first so many items."""
        return self.slice(count, len(self)) if count else self


class Positions:
    """The positions within several runs, end to end. Holds none of their items."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = [(run.position, run.skipped) for run in runs]
        self._firsts = [0, *itertools.accumulate(map(len, runs))]

    def __call__(self, count: int) -> Position:
        """Return the position after so many of the items."""
        count = min(count, self._firsts[-1])
        number = max(bisect.bisect_left(self._firsts, count) - 1, 0)
        position, skipped = self._runs[number]
        return position(skipped + count - self._firsts[number])


def joined(runs: Sequence[Run]) -> Run:
    """Put runs end to end."""
    return runs[0] if len(runs) == 1 else Run(join([run.items for run in runs]), Positions(runs))


def number_in(position: Position, key: str) -> int:
    """Read a count from a saved position, which cannot be trusted."""
    return whole_number(key, position[key], 0)


def reached_epochs(position: Position) -> list[int]:
    """List the latest epoch that each source has begun. One number may stand for all."""
    if "reached" in position:
        return [whole_number("each epoch", epoch, 0) for epoch in position["reached"]]
    if "sources" in position:
        return [epoch for own in position["sources"] for epoch in reached_epochs(own)]
    return reached_epochs(position["from"]) if "from" in position else [position["epoch"]]


def nothing_to_repeat(plan: Plan, what: str, others_have: bool) -> ValueError:
    """Word the error for an endless pass in which this consumer gets no items."""
    whose = f"rank {plan.rank} of {plan.world_size} gets" if others_have else "there are"
    return ValueError(f"{whose} no {what} to repeat for ever")


class Stream(abc.ABC):
    """One consumer's items in one pass. It holds no position, and can be read many times."""

    @abc.abstractmethod
    def start(self) -> Position:
        """Return the position at which the pass begins."""

    def check(self, position: Position) -> None:
        """Raise KeyError, TypeError or ValueError for a saved position that is malformed."""
        for key in self.start():
            number_in(position, key)

    @abc.abstractmethod
    def runs(self, position: Position, workers: Workers) -> Generator[Run, None, None]:
        """Yield the rest of the pass. No run is empty."""

    def length(self, may_read: bool) -> Length | None:
        """Count the batches of a finite pass. None if only reading could, and that is ruled out."""
        return None

    def seek(self, count: int) -> tuple[Position, int]:
        """Pass over up to `count` items from the start without reading them.

        Returns:
            A position, and the items after it that still have to be read and dropped.
        """
        return self.start(), count
