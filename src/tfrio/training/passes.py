"""One pass over a loader: order, then stages, then decode and batch, on a pool of threads."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio.parallel import Workers, prefetched
from tfrio.reading.in_order import Task, divided, tasks
from tfrio.training.batching import Batch, Format
from tfrio.training.items import join
from tfrio.training.orders.global_order import GlobalOrder
from tfrio.training.recipe import Recipe
from tfrio.training.streams import Length, Plan, Position, Positions, Run, Stream

_REMEMBERED_TASKS = 64
# A task is limited in batches too, since each value in a batch is a Python object, and a transform
# may make far more of an item than was stored.
_MOST_VALUES = 8192
_MOST_TRANSFORMED_ITEMS = 32


class Cursor(NamedTuple):
    """Where a pass over the loader has got to.

    Attributes:
        position: None at the start of the pass.
        skip: Of the `steps` taken, those that come after `position`.
        recipe: That of a resumed pass, which goes on with the files and layout that it had.
        frozen_even: For a pass that 0.1 or 0.2 began, its `even`. Otherwise None.
    """

    first_epoch: int
    position: Position | None = None
    steps: int = 0
    skip: int = 0
    recipe: Recipe | None = None
    frozen_even: bool | None = None


def plan_at(plan: Plan, cursor: Cursor) -> Plan:
    """Adapt a loader's plan to one pass."""
    plan = dataclasses.replace(plan, first_epoch=cursor.first_epoch)
    if cursor.frozen_even is None:
        return plan
    return dataclasses.replace(plan, even=cursor.frozen_even, is_frozen=True)


# A task's batches, where each starts among its items, and the position after any item.
_Made = tuple[list[Batch], Sequence[int], Positions]


class Pass:
    """Yields the batches after `cursor`, and can tell the position after any number of them.

    Attributes:
        taken: The batches that the consumer has been given.
    """

    def __init__(self, recipe: Recipe, plan: Plan, cursor: Cursor) -> None:
        self.recipe, self.plan, self.cursor = cursor.recipe or recipe, plan_at(plan, cursor), cursor
        self.taken, self.has_ended = 0, False
        self.is_job_wide = self.recipe.is_job_wide(self.plan)
        # A job-wide position counts the steps of the rank, of which a worker takes every nth.
        self._stride = plan.worker_count if self.is_job_wide else 1
        # For the latest tasks: the batches before each, and the positions within it.
        self._recent: collections.deque[tuple[int, Sequence[int], Positions]]
        self._recent = collections.deque(maxlen=_REMEMBERED_TASKS)

    @functools.cached_property
    def stream(self) -> Stream:
        """The items of the pass."""
        return self.recipe.stream(self.plan)

    def cursor_after(self, steps: int) -> Cursor:
        """Find where the pass is after so many of its batches, without reading any."""
        cursor = self.cursor._replace(steps=self.cursor.steps + steps * self._stride)
        if not steps:
            return cursor
        if self.is_job_wide and isinstance(order := self.stream, GlobalOrder):
            position = order.after_steps(cursor.position or order.start(), steps)
            return cursor._replace(position=position)
        for first, edges, positions in reversed(self._recent.copy()):
            if first < steps:
                done = min(steps - first, len(edges) - 1)
                skip = steps - first - done
                return cursor._replace(position=positions(edges[done]), skip=skip)
        return cursor._replace(skip=cursor.skip + steps)

    def settled_position(self) -> Position:
        """Find the position of the cursor's last step, by reading up to it if need be."""
        position = self.cursor.position or self.stream.start()
        if not self.cursor.skip:
            return position
        with Workers(1) as workers, contextlib.closing(self._runs(None, workers)) as runs:
            return next((run.position(run.skipped) for run in runs), position)

    def batches(
        self, form: Format, threads: int, prefetch: int, notify: Callable[[], None] = lambda: None
    ) -> Generator[Batch, None, None]:
        """Yield the batches. With `prefetch`, a thread keeps so many tasks' worth ready.

        Args:
            notify: Called before each of the first two batches is given, and at the end.
        """
        made = self._made(form, threads)
        with contextlib.closing(prefetched(made, prefetch) if prefetch else made) as ready:
            for batches, edges, positions in ready:
                self._recent.append((self.taken, edges, positions))
                batches.reverse()
                while batches:
                    self.taken += 1
                    if self.taken <= 2:
                        notify()
                    yield batches.pop()
        self.has_ended = True
        notify()

    def steps_left(self, may_read: bool = True) -> Length | None:
        """Count the batches after the cursor."""
        if self.is_job_wide and isinstance(order := self.stream, GlobalOrder):
            return order.length(position=self.cursor.position)
        length = self.stream.length(may_read)
        return length and length._replace(steps=length.steps - self.cursor.steps)

    def _runs(self, left: Length | None, workers: Workers) -> Generator[Run, None, None]:
        """Yield the items after the cursor."""
        stream, position = self.stream, self.cursor.position
        count = self.cursor.skip * self.plan.batch_size
        if count and left == Length(1, splits_last=True):
            count -= 1
        if count and position in (None, stream.start()):
            position, count = stream.seek(count)
        runs = stream.runs(position or stream.start(), workers)
        return _after(count, runs) if count else runs

    def _made(self, form: Format, threads: int) -> Generator[_Made, None, None]:
        plan, batcher, size = self.plan, self.recipe.batcher, self.plan.batch_size
        most = _MOST_VALUES // max(len(batcher.outputs), 1)
        if not (transforms := self.recipe.transforms).is_light:
            most = min(most, _MOST_TRANSFORMED_ITEMS // size)
        left = self.steps_left() if plan.evens else None  # on which the ranks have to agree

        def numbered(source: Iterator[Task[Run]]) -> Iterator[tuple[int, Task[Run]]]:
            first = 0
            for task in source:
                yield first, task
                first += task.length // size

        def finish(each: tuple[int, Task[Run]]) -> _Made:
            first, (runs, length, _) = each
            wanted = length - length % size if plan.drop_remainder else length
            if left is not None:
                wanted = min(wanted, max(left.steps - first, 0) * size)
            edges = [*range(0, wanted, size), wanted]
            if not wanted:
                return [], edges, Positions(runs)
            if left and left.splits_last and wanted == (left.steps - 1 - first) * size:
                edges.insert(-1, wanted - 1)
            kept = runs if wanted == length else divided(runs, wanted)[0]
            rng_for = functools.partial(self._generator, first)
            batches = batcher.batches(join([run.items for run in kept]), edges, form, rng_for)
            return batches, edges, Positions(kept)

        with Workers(threads) as workers:
            # Tasks start small, so that the first batches come soon.
            limits = (min(1 << min(n, 30), most) for n in itertools.count())
            runs, features = self._runs(left, workers), len(batcher.outputs)
            source = tasks(runs, features, size, limits, Run.copied, batcher.large_task(size))
            work = numbered(source)
            with contextlib.closing(source):
                # The first batch is made alone if it is quick, or decides each function's dtype.
                is_alone = transforms.is_light or transforms.has_functions
                yield from map(finish, itertools.islice(work, is_alone))
                yield from workers.map(finish, work, lambda each: each[1].nbytes)

    def _generator(self, first: int, number: int) -> np.random.Generator:
        """Make the generator for a batch's transforms. A resumed pass gives it the same one."""
        plan, step = self.plan, self.cursor.steps + (first + number) * self._stride
        where = (plan.rank, step + plan.worker) if self.is_job_wide else (plan.part, step)
        return np.random.default_rng([plan.seed, plan.first_epoch, *where])


def _after(count: int, runs: Generator[Run, None, None]) -> Generator[Run, None, None]:
    with contextlib.closing(runs):
        for run in runs:
            if count < len(run):
                yield run.after(count)
            count = max(count - len(run), 0)
