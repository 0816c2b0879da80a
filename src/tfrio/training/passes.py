"""One pass over a loader: order, then decode, then stages, then batch, on a pool of threads."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Generator, Iterator

import numpy as np

from tfrio.parallel import Workers, prefetched
from tfrio.reading.orders.runs import Plan, Positions, Run, divided
from tfrio.reading.orders.tasks import Task, tasks
from tfrio.training.batching import Batch, Format
from tfrio.training.recipe import Recipe
from tfrio.training.state import Cursor

_REMEMBERED_TASKS = 64
# A task is limited in batches too, since each value in a batch is a Python object, and a transform
# may make far more of an item than was stored.
_MOST_VALUES = 8192
_MOST_TRANSFORMED_ITEMS = 32


class Pass:
    """Yields the batches after `cursor`, and can tell the position after any of them.

    Attributes:
        taken: The batches that the consumer has been given.
    """

    def __init__(self, recipe: Recipe, plan: Plan, cursor: Cursor) -> None:
        self.recipe, self._plan, self.cursor = recipe, plan, cursor
        self.taken, self.has_ended = 0, False
        # For the latest tasks: the batches before each, and the positions within it.
        self._recent: collections.deque[tuple[int, Positions]]
        self._recent = collections.deque(maxlen=_REMEMBERED_TASKS)

    @property
    def _stride(self) -> int:
        """A global order counts the steps of the rank, of which a worker takes every nth."""
        return self._plan.worker_count if self.recipe.is_arithmetic(self._plan) else 1

    def cursor_after(self, steps: int) -> Cursor:
        """Where the pass is after so many of its batches."""
        first_epoch, position, before, skip = self.cursor
        if not steps:
            return self.cursor
        total = before + steps * self._stride
        if self.recipe.is_arithmetic(self._plan):
            order = self.recipe.global_order(self._plan)
            start = position or order.start(first_epoch)
            return Cursor(first_epoch, order.after_steps(first_epoch, start, steps), total)
        if steps > self.taken:
            raise ValueError(f"steps={steps}, but this pass has given only {self.taken} batches")
        for first, positions in reversed(self._recent.copy()):
            if first < steps:
                return Cursor(
                    first_epoch, positions((steps - first) * self._plan.batch_size), total
                )
        return Cursor(first_epoch, position, total, skip + steps)

    def batches(self, form: Format, threads: int, prefetch: int) -> Generator[Batch, None, None]:
        """The batches. With `prefetch`, a thread keeps so many tasks' worth ready."""
        made = self._made(form, threads)
        with contextlib.closing(prefetched(made, prefetch) if prefetch else made) as ready:
            for positions, batches in ready:
                self._recent.append((self.taken, positions))
                batches.reverse()
                while batches:
                    self.taken += 1
                    yield batches.pop()
        self.has_ended = True

    def _made(
        self, form: Format, threads: int
    ) -> Generator[tuple[Positions, list[Batch]], None, None]:
        recipe, plan, cursor, size = self.recipe, self._plan, self.cursor, self._plan.batch_size
        stream, batcher = recipe.stream(plan), recipe.batcher
        most = _MOST_VALUES // max(len(batcher.outputs), 1)
        if not batcher.transforms.is_light:
            most = min(most, _MOST_TRANSFORMED_ITEMS // size)
        limit = None
        if plan.evens and plan.shuffle != "global":  # where a longer share may have to stop short
            limit = (recipe.step_count(plan, may_read=True) or 0) - cursor.steps

        def numbered(source: Iterator[Task]) -> Iterator[tuple[int, Task]]:
            first = 0
            for task in source:
                yield first, task
                first += task.length // size

        def finish(each: tuple[int, Task]) -> tuple[Positions, list[Batch]]:
            first, (runs, length, _) = each
            if plan.drop_remainder and length % size:
                length -= length % size
                runs = divided(runs, length)[0]
            if not length:
                return Positions(runs), []
            columns, place = (
                stream.decoder.decode(runs),
                functools.partial(stream.decoder.place, runs),
            )
            rng_for = functools.partial(self._generator, first)
            return Positions(runs), batcher.batches(columns, length, form, rng_for, place)

        with Workers(threads) as workers:
            start = cursor.position or stream.start(cursor.first_epoch)
            runs = stream.runs(cursor.first_epoch, start, workers)
            if cursor.skip:
                runs = _after(cursor.skip * size, runs)
            source = tasks(runs, len(batcher.outputs), size, most)
            finished = workers.map(finish, numbered(source), lambda each: each[1].nbytes)
            with contextlib.closing(source), contextlib.closing(finished):
                for positions, batches in finished:
                    count = len(batches)
                    yield positions, batches[:limit]
                    if limit is not None and (limit := limit - count) <= 0:
                        return

    def _generator(self, first: int, number: int) -> np.random.Generator:
        """For a batch's transforms. A resumed pass gives each batch the same one."""
        plan, step = self._plan, self.cursor.steps + (first + number) * self._stride
        if self.recipe.is_arithmetic(plan):
            return np.random.default_rng(
                [plan.seed, self.cursor.first_epoch, plan.rank, step + plan.worker]
            )
        return np.random.default_rng([plan.seed, self.cursor.first_epoch, plan.part, step])


def _after(count: int, runs: Generator[Run, None, None]) -> Generator[Run, None, None]:
    with contextlib.closing(runs):
        for run in runs:
            if count < len(run.items):
                yield run.slice(count)
            count = max(count - len(run.items), 0)
