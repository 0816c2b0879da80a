"""`write_map`: call the user's function in parallel, and write its records in order."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor
from typing import Any, Literal, TypeVar, Unpack

import numpy as np

from tfrio.columns.from_any import value_nbytes
from tfrio.columns.tables import chunk_bytes
from tfrio.errors import TfrioError, one_of, warn
from tfrio.parallel import MAX_BYTES_IN_FLIGHT, Threads, ordered_map
from tfrio.writing.destination import OutputPath
from tfrio.writing.job import Job
from tfrio.writing.map import worker
from tfrio.writing.map.pickling import SharedWork
from tfrio.writing.map.shared_memory import Slot, SlotFiller, Slots
from tfrio.writing.map.worker import Report, Task, describe_item
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.sources.base import ComputedSource, Outcome, Request, StartOver, cut
from tfrio.writing.sources.checksums import ItemHasher
from tfrio.writing.sources.items import length_of

Item = TypeVar("Item")
_Batches = Iterator[tuple[int, list[object]]]  # each task's first number, and its items

TASK_SECONDS = 0.1
FEATURE_SECONDS = 0.0003
TASK_BYTES = 10 << 20
THREAD_IDLE_SECONDS = 60  # long, since `fn` may keep something costly in a `threading.local`
# Copying items would be safe, but they may share a large table, so the first are only sampled.
_WATCHED_ITEMS = 64
_SAMPLES = 256
_NO_RETURN = "Is fn's return missing?"


def _glance(value: Any, depth: int = 2) -> Any:
    """Sample the value, in a way that is likely to differ once it has been refilled."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMSU":
        return np.asarray(value).flat[:: value.size // _SAMPLES + 1].tobytes()
    if isinstance(value, bytearray):
        return value[:: len(value) // _SAMPLES + 1]
    if depth and isinstance(value, dict | list | tuple):
        parts = dict.values(value) if isinstance(value, dict) else value
        return [_glance(part, depth - 1) for part in list(itertools.islice(parts, _SAMPLES))]
    return id(value)


def _watched(items: Iterator[Any]) -> Iterator[Any]:
    """Yield the first items. Raise if they refill one buffer, since items wait their turn."""
    earlier, before = None, _glance(None)
    for index, item in enumerate(itertools.islice(items, _WATCHED_ITEMS)):
        if _glance(earlier) != before:
            raise ValueError(
                f"item {index - 1} changed while item {index} was made. Items wait their turn, "
                "so each must be an object of its own: yield a copy"
            )
        yield item
        earlier, before = item, _glance(item)


@contextlib.contextmanager
def _started(
    executor: Any, workers: int, work: SharedWork
) -> Iterator[tuple[Any, int, Slots | None]]:
    """Yield the executor (None for this thread), its number of workers, and any shared memory."""
    if not isinstance(executor, str):
        # Dask's executor, and those of `concurrent.futures`, can tell their sizes.
        nthreads = getattr(getattr(executor, "_client", None), "nthreads", dict)
        size = sum(nthreads().values()) or getattr(executor, "_max_workers", None)
        yield executor, size or workers, None
    elif workers > 1 and executor == "thread":
        threads = Threads(workers, THREAD_IDLE_SECONDS)
        with contextlib.ExitStack() as stack:
            # After a failure, do not wait for calls that cannot be stopped.
            stack.push(lambda kind, *_: threads.close(wait=kind is None))
            yield threads, workers, None
    elif workers > 1 and not multiprocessing.current_process().daemon:
        from tfrio.writing.map import pool

        with contextlib.closing(Slots()) as slots:
            work.path = slots.share(work.pickled())
            with contextlib.closing(pool.Processes(workers)) as processes:
                yield processes, workers, slots
    else:  # a daemonic process may have no children, and `fn` may not be safe for threads
        yield None, 1, None


class _Items(list[object]):
    """A `Block` of items that are not yet records."""

    length = property(len)

    def chunks(self, start: int, stop: int) -> Iterator[list[object]]:
        yield self[start:stop]


@dataclasses.dataclass
class _Scheduler:
    """Runs the tasks of one pass, and sizes each by those before it."""

    source: MapSource
    request: Request
    work: SharedWork
    executor: Any
    workers: int
    slots: Slots | None
    size: int = 0  # the best number of items in a task, once one has been done
    item_bytes: float = 0.0

    def blocks(self, items: Iterator[object]) -> Iterator[_Items]:
        """Yield lists of items, each sized when it is asked for."""
        length, taken = self.source.length, 0
        for first in items:
            to_skip = self.request.start - taken
            size = to_skip if to_skip > 0 else self.size or self.source.fewest_items
            size = min(size, TASK_BYTES // (value_nbytes(first) + 64) + 1)
            if length is not None:  # smaller towards the end, so that the workers end together
                size = min(size, max((length - taken) // (2 * self.workers), size // 8, 1))
            some = _Items([first])
            try:
                some.extend(itertools.islice(items, size - 1))
            except Exception:
                yield some  # they may finish a shard that a resume can keep
                raise
            taken += len(some)
            yield some

    def run(self, batches: _Batches) -> Generator[Outcome, None, None]:
        """Do a task for each batch, and yield the outcomes in order."""
        source, request, slots = self.source, self.request, self.slots
        sent: collections.deque[tuple[Task, Slot | None, Any]] = collections.deque()

        def make_task(first: int, items: list[object]) -> Task:
            task = Task(self.work, request.known(), source.hints, items, first)
            if slot := slots.take(int(self.item_bytes * len(items))) if slots else None:
                task.slot = SlotFiller(slot.address, self._weigh(task))
            # Now, since a function in this process may change its item.
            sent.append((task, slot, request.checksum and source.hasher.checksums(items)))
            return task

        tasks = itertools.starmap(make_task, batches)
        reports = ordered_map(worker.run, tasks, self.executor, 3 * self.workers, self._weigh)
        with contextlib.closing(reports):
            for report in reports:
                task, slot, checksums = sent.popleft()
                if slots and slot:
                    slots.collect(slot, report.outcome.pieces)
                if done := len(report.outcome.ends or ()):
                    self._learn(report, done)
                yield from source.received(report, task, checksums)
                del report
                if done < len(task.items):
                    yield from self.run(self._rest(task, done))

    def _rest(self, task: Task, done: int) -> _Batches:
        """Divide what a task left undone, because it was too slow or too large."""
        half = (len(task.items) - done + 1) // 2
        while items := task.items[done : done + min(self.size, half)]:
            yield task.first + done, items
            done += len(items)

    def _learn(self, report: Report, done: int) -> None:
        nbytes = sum(int(piece.framed.offsets[-1]) for piece in report.outcome.pieces)
        self.item_bytes = nbytes / done
        # Each feature costs a task some time however few its items, so wide records get more.
        features = len(self.request.known().dtypes)
        seconds = TASK_SECONDS + features * FEATURE_SECONDS
        by_time = max(seconds * done / (report.seconds + 1e-9), self.source.fewest_items)
        by_bytes = max(TASK_BYTES, chunk_bytes(features)) / (self.item_bytes + 1)
        self.size = max(1, int(min(by_time, by_bytes, max(8 * done, self.size))))

    def _weigh(self, task: Task) -> int:
        # However large the records are, each worker may have one task.
        return min(int(self.item_bytes * len(task.items)), MAX_BYTES_IN_FLIGHT // self.workers + 1)


class MapSource(ComputedSource):
    """Does some work on each item, on any executor.

    Args:
        work: Has the attributes of a `worker.Call`.
    """

    fewest_items = 1  # in a task
    hints: Any = None  # go with each task

    def __init__(self, work: Any, items: Iterable[object], executor: str | Executor) -> None:
        if not hasattr(executor, "submit"):
            one_of("executor", executor, "process", "thread")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be iterable, not {type(items).__name__}")
        self.work, self._items, self._executor = work, items, executor
        self.function, self.length, self.hasher = work.function, length_of(items), ItemHasher()
        self._is_fruitless = False  # whether there were items, and each failed or gave None
        self._written = 0  # items
        self._earlier: dict[int, object] = {}  # the items that an interrupted write left out

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        items, given = iter(self._items), self._items
        if not isinstance(given, Sequence | np.ndarray):
            items = itertools.chain(_watched(items), items)
        head = list(itertools.islice(items, 2))
        listed = given[2:1000] if isinstance(given, list | tuple) else ()
        sample = [*head, *{type(item): item for item in listed}.values()]
        plan = request.plan
        work = SharedWork((plan, self.work), (self.function, plan.transform), sample)
        self._is_fruitless, self._written = bool(head) and not request.start, request.start
        with _started(self._executor, request.workers, work) as started:
            scheduler = _Scheduler(self, request, work, *started)
            blocks = scheduler.blocks(itertools.chain(head, items))
            try:
                yield from scheduler.run(self._batches(blocks, request))
            except BrokenExecutor as error:
                raise TfrioError(
                    f"a worker died while working on item {self._written} or one soon "
                    "after it. It may have crashed, or been killed for using too much memory"
                ) from error

    def _batches(self, blocks: Iterator[_Items], request: Request) -> _Batches:
        """Cut the blocks where shards end. Items that are already written are only hashed."""
        length = self.length if request.stops else None
        for first, block, start, stop in cut(blocks, request.start, request.stops, length):
            items = block[start:stop]
            if first >= request.start:
                yield first, items
                continue
            self._earlier |= {n: i for n, i in enumerate(items, first) if n in request.skipped}
            if request.checksum:
                request.checksum.skip(self.hasher.checksums(items))

    def received(self, report: Report, task: Task, checksums: Any) -> Iterator[Outcome]:
        """Yield a task's outcome, with what only this process knows. Then raise its error."""
        outcome, items, done = report.outcome, task.items, len(report.outcome.ends or ())

        def describe(index: int) -> str:
            return self.describe(task.first + index, items[min(index, len(items) - 1)])

        outcome.describe = describe
        outcome.skips = [
            (index, Skip(items[index], skip.reason) if skip.item is None else skip)
            for index, skip in outcome.skips
        ]
        if checksums is not None:  # an item that failed may have given some rows
            outcome.checksums = checksums[: done + (report.raised is not None)]
        self._is_fruitless &= not report.returned
        self._written = task.first + done
        if self.accept(outcome):
            yield outcome
        elif report.raised is None:  # or the item that widened a type is the one to blame
            raise StartOver
        if report.raised is not None:
            report.raised.error.add_note(f"It was raised for {describe(report.culprit)}.")
            raise report.raised.error

    def accept(self, outcome: Outcome) -> bool:
        """Take in an outcome's notes. Return False if the write has to start over."""
        return True

    def describe(self, index: int, item: Any) -> str:
        """Name an item in an error."""
        return f"item {index}, {describe_item(item)}"

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> list[Skip]:
        return [Skip(self._earlier.get(index), reason) for index, reason in saved]

    def finish(self, skipped: list[Skip]) -> None:
        if self._is_fruitless:
            why = f"The first failed: {skipped[0].reason}." if skipped else _NO_RETURN
            raise TfrioError(
                f"none of the items gave a record, so nothing was written. {why} "
                "Return [] from fn if no records are meant"
            )
        if skipped:
            warn(
                f"{len(skipped)} items were skipped, and are listed in result.skipped. "
                f"The first was {describe_item(skipped[0].item)}: {skipped[0].reason}"
            )


def write_map(
    fn: Callable[[Item], object],
    items: Iterable[Item],
    path: OutputPath,
    *,
    executor: Literal["process", "thread"] | Executor = "process",
    on_error: Literal["raise", "skip"] = "raise",
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Call `fn(item)` for each item, in parallel, and write the records in the items' order.

    Args:
        fn: Returns a mapping (one record), bytes (one serialized record), a table or a `Batch`;
            a list or generator of those; or None for nothing. It may be a lambda or a closure.
            If it has a parameter `rng`, it gets a NumPy generator that follows from `seed` and
            the item's position. A worker process gets a copy of it and of every variable that it
            reaches, and must not change those.
        items: Any iterable. It is read a little ahead of the work, so it must not change an item
            that it has given.
        path: As for `write`.
        executor: "process", "thread", or any `concurrent.futures.Executor`. With one of the first
            two and `workers=1`, everything runs in the calling thread. So it does with
            "process" in a daemonic process, which may not have children.
        on_error: With "skip", an item for which `fn` raises is left out, and listed in the result.
        **options: Those of `write`. `shards` cuts the items, and so needs `len(items)`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    one_of("on_error", on_error, "raise", "skip")
    checked = parse_options(options)
    source = MapSource(worker.Call(fn, checked.seed, on_error == "skip"), items, executor)
    return Job(path, checked, source).run()
