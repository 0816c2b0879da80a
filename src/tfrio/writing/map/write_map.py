"""`write_map`: records made by the user's function, in parallel, written in order."""

from __future__ import annotations

import collections
import contextlib
import itertools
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
from tfrio.writing.map.shared_memory import SMALLEST_SHARED, Slot, Slots
from tfrio.writing.map.worker import Report, Task, describe_item
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.sources.base import ComputedSource, Outcome, Request, StartOver, cut
from tfrio.writing.sources.checksums import ItemHasher
from tfrio.writing.sources.items import length_of

Item = TypeVar("Item")

TASK_SECONDS = 0.1
FEATURE_SECONDS = 0.0003
TASK_BYTES = 10 << 20
THREAD_IDLE_SECONDS = 60  # long, since `fn` may keep something costly in a `threading.local`
# Copying items would be safe, but they may share a large table, so the first are only sampled.
_WATCHED_ITEMS = 64
_SAMPLES = 256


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


def _first_items(items: Iterator[Any]) -> Iterator[Any]:
    item = None
    for index in range(_WATCHED_ITEMS):
        earlier, before = item, _glance(item)
        try:
            item = next(items)
        except StopIteration:
            return
        if _glance(earlier) != before:
            raise ValueError(
                f"item {index - 1} changed while item {index} was made. Items wait their turn, "
                "so each must be an object of its own: yield a copy"
            )
        yield item


def _watched(items: Iterable[Any]) -> Iterator[Any]:
    """Iterate over the items. Raise if the first few refill one buffer, since items wait."""
    iterator = iter(items)
    if isinstance(items, Sequence | np.ndarray):
        return iterator
    return itertools.chain(_first_items(iterator), iterator)


def _capacity(executor: object) -> int | None:
    """Return how many tasks someone else's executor runs at once, if it can be asked."""
    if nthreads := getattr(getattr(executor, "_client", None), "nthreads", None):
        return sum(nthreads().values()) or None
    return getattr(executor, "_max_workers", None)


class MapSource(ComputedSource):
    """Items, and work to do on each, on any executor.

    Args:
        work: Has a method `start`, like that of `worker.Call`.
    """

    fewest_items = 1  # in a task
    hints: Any = None  # go with each task

    def __init__(
        self, work: object, items: Iterable[object], executor: str | Executor, skip_errors: bool
    ) -> None:
        if not hasattr(executor, "submit"):
            one_of("executor", executor, "process", "thread")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be iterable, not {type(items).__name__}")
        self.length = length_of(items)
        self._work, self._items, self._skip_errors = work, items, skip_errors
        self._executor = executor
        self.is_fruitless = False  # whether there were items, and each failed or gave None
        self._earlier: dict[int, object] = {}  # the items that an interrupted write left out

    def outcomes(self, request: Request) -> Generator[Outcome, None, None]:
        with contextlib.ExitStack() as stack:
            items = _watched(self._items)
            head = list(itertools.islice(items, 2))
            listed = self._items[:1000] if isinstance(self._items, list | tuple) else head
            functions = (
                getattr(self._work, "prepare", None) or getattr(self._work, "function", None),
                request.plan.transform,
            )
            sample = [*head, *{type(item): item for item in listed[2:]}.values()]
            work = SharedWork((request.plan, self._work, self._skip_errors), functions, sample)
            run = _Run(self, request, itertools.chain(head, items), work, stack)
            self._earlier, self.is_fruitless = run.earlier, bool(head) and not request.start
            run.start(self._executor)
            try:
                yield from run.outcomes(run.batches())
            except BrokenExecutor as error:
                raise TfrioError(
                    f"a worker died while working on item {run.written} or one soon "
                    "after it. It may have crashed, or been killed for using too much memory"
                ) from error

    def review(self, outcome: Outcome) -> None:
        """Look at an outcome's notes before it is written."""

    def describe(self, index: int, item: Any) -> str:
        """Name an item in an error."""
        return f"item {index}, {describe_item(item)}"

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> list[Skip]:
        return [Skip(self._earlier.get(index), reason) for index, reason in saved]

    def finish(self, skipped: list[Skip]) -> None:
        if self.is_fruitless:
            first = (
                f"The first failed: {skipped[0].reason}." if skipped else "Is fn's return missing?"
            )
            raise TfrioError(
                f"none of the items gave a record, so nothing was written. {first} "
                "Return [] from fn if no records are meant"
            )
        if skipped:
            warn(
                f"{len(skipped)} items were skipped, and are listed in result.skipped. "
                f"The first was {describe_item(skipped[0].item)}: {skipped[0].reason}"
            )


class _Items:
    """A block of items that are not yet records."""

    def __init__(self, items: list[object]) -> None:
        self.items, self.length = items, len(items)

    def chunks(self, start: int, stop: int) -> Iterator[list[object]]:
        yield self.items[start:stop]


class _Run:
    """One pass over the items, which sizes each task by those before it."""

    def __init__(
        self,
        source: MapSource,
        request: Request,
        items: Iterator[object],
        work: SharedWork,
        stack: contextlib.ExitStack,
    ) -> None:
        self._source, self._request, self._items = source, request, items
        self._work, self._stack = work, stack
        self._executor: Any = None
        self._workers = request.workers
        self._size = source.fewest_items
        self._item_bytes = 0.0
        self._hasher = ItemHasher()
        self._slots: Slots | None = None
        self.written = request.start
        self.earlier: dict[int, object] = {}

    def start(self, executor: str | Executor) -> None:
        workers = self._workers
        if not isinstance(executor, str):
            self._executor, self._workers = executor, _capacity(executor) or workers
        elif workers > 1 and executor == "thread":
            self._executor = Threads(workers, THREAD_IDLE_SECONDS)
            # After a failure, do not wait for calls that cannot be stopped.
            self._stack.push(lambda kind, *_: self._executor.close(wait=kind is None))
        elif workers > 1:
            from tfrio.writing.map import pool

            if not pool.can_start_processes():
                self._workers = 1  # not threads, which `fn` may not be safe for
                return
            self._slots = self._stack.enter_context(contextlib.closing(Slots()))
            pickled = self._work.pickled()
            slot = self._slots.take(len(pickled)) if len(pickled) > SMALLEST_SHARED else None
            if slot is not None and slot.put(pickled):
                self._work.path = slot.address.path
            self._executor = self._stack.enter_context(pool.Processes(workers))

    def batches(self) -> Iterator[tuple[int, list[object]]]:
        """Yield each task's first number and items. Those that are already written are hashed."""
        request = self._request
        length = self._source.length if request.stops else None
        for first, block, start, stop in cut(self._blocks(), request, length):
            (items,) = block.chunks(start, stop)
            if first >= request.start:
                yield first, items
                continue
            self.earlier |= {n: item for n, item in enumerate(items, first) if n in request.skipped}
            if request.checksum:
                request.checksum.skip(self._hasher.checksums(items))

    def _blocks(self) -> Iterator[_Items]:
        """Yield lists of items, each as long as seems right when it is asked for."""
        length, taken = self._source.length, 0
        for first in self._items:
            size = TASK_BYTES // (value_nbytes(first) + 64) + 1
            to_skip = self._request.start - taken
            size = min(size, to_skip if to_skip > 0 else self._size)
            if length is not None:  # smaller towards the end, so that the workers end together
                share = (length - taken) // (2 * self._workers)
                size = min(size, max(share, size // 8, 1))
            some = [first]
            try:
                some.extend(itertools.islice(self._items, size - 1))
            except Exception:
                yield _Items(some)  # they may finish a shard that a resume can keep
                raise
            taken += len(some)
            yield _Items(some)

    def _learn(self, report: Report, done: int) -> None:
        nbytes = sum(int(piece.framed.offsets[-1]) for piece in report.outcome.pieces)
        self._item_bytes = nbytes / done
        # Each feature costs a task some time however few its items, so wide records get more.
        features = len(self._request.known().dtypes)
        seconds = TASK_SECONDS + features * FEATURE_SECONDS
        by_time = max(seconds * done / (report.seconds + 1e-9), self._source.fewest_items)
        by_bytes = max(TASK_BYTES, chunk_bytes(features)) / (self._item_bytes + 1)
        best = min(by_time, by_bytes, max(8 * done, self._size))
        self._size = max(1, int(best))

    def _weigh(self, task: Task) -> int:
        # However large the records are, each worker may have one task.
        share = MAX_BYTES_IN_FLIGHT // self._workers + 1
        return min(int(self._item_bytes * len(task.items)), share)

    def outcomes(self, lists: Iterator[tuple[int, list[object]]]) -> Generator[Outcome, None, None]:
        sent: collections.deque[tuple[int, list[object], Slot | None, Any]] = collections.deque()

        def make_tasks() -> Iterator[Task]:
            for first, items in lists:
                task = Task(self._work, self._request.known(), self._source.hints, items, first)
                expected = int(self._item_bytes * len(items))
                slot = self._slots.take(expected) if self._slots else None
                if slot is not None:
                    task.slot, task.expected_bytes = slot.address, self._weigh(task)
                # Now, since a function in this process may change its item.
                checksums = self._hasher.checksums(items) if self._request.checksum else None
                sent.append((first, items, slot, checksums))
                yield task

        depth = 3 * self._workers
        reports = ordered_map(worker.run, make_tasks(), self._executor, depth, self._weigh)
        with contextlib.closing(reports):
            for report in reports:
                position, items, slot, checksums = sent.popleft()
                outcome = self._received(report, items, position, slot)
                done = len(outcome.ends or ())
                if checksums is not None:  # an item that failed may have given some rows
                    outcome.checksums = checksums[: done + (report.raised is not None)]
                self._source.is_fruitless &= not report.returned
                if done:
                    self._learn(report, done)
                try:
                    self._source.review(outcome)
                except StartOver:
                    # The item that widened a type is the one to blame, and only this pass knows it.
                    if report.raised is None:
                        raise
                else:
                    yield outcome
                if report.raised is not None:
                    culprit = self._source.describe(
                        position + report.culprit, items[report.culprit]
                    )
                    report.raised.error.add_note(f"It was raised for {culprit}.")
                    raise report.raised.error
                del report, outcome
                self.written = position + done
                if done < len(items):
                    yield from self.outcomes(self._rest(self.written, items[done:]))

    def _rest(self, first: int, items: list[object]) -> Iterator[tuple[int, list[object]]]:
        """Yield what a task left undone, because it was too slow or too large."""
        start = 0
        while start < len(items):
            stop = start + min(self._size, (len(items) + 1) // 2)
            yield first + start, items[start:stop]
            start = stop

    def _received(
        self, report: Report, items: list[object], position: int, slot: Slot | None
    ) -> Outcome:
        outcome = report.outcome
        if slot is not None and self._slots is not None:
            if sent := [piece for piece in outcome.pieces if piece.in_slot_at is not None]:
                starts = [piece.in_slot_at or 0 for piece in sent]
                ends = [start + piece.framed.offsets[-1] for start, piece in zip(starts, sent)]
                data = slot.get(int(ends[-1]), self._slots.give_back)
                for piece, start, end in zip(sent, starts, ends):
                    piece.framed = piece.framed._replace(data=data[start:end])
            else:
                self._slots.give_back(slot)
        outcome.skips = [
            (index, Skip(items[index], skip.reason) if skip.item is None else skip)
            for index, skip in outcome.skips
        ]
        outcome.describe = lambda index: self._source.describe(
            position + index, items[min(index, len(items) - 1)]
        )
        return outcome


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
    source = MapSource(worker.Call(fn, checked.seed), items, executor, on_error == "skip")
    return Job(path, checked, source).run()
