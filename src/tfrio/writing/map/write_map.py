"""`write_map`: records made by the user's function, in parallel, written in order."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor
from typing import Any, Literal, TypeVar, Unpack

from tfrio.columns.from_any import value_nbytes
from tfrio.columns.tables import chunk_bytes
from tfrio.errors import TfrioError, one_of, warn
from tfrio.parallel import MAX_BYTES_IN_FLIGHT, Threads, ordered_map
from tfrio.writing.job import Job
from tfrio.writing.map import worker
from tfrio.writing.map.pickling import LOCAL_VALUE_BYTES, Parcel
from tfrio.writing.map.pool import Processes, can_start_processes
from tfrio.writing.map.shared_memory import SMALLEST_SHARED, Slot, Slots
from tfrio.writing.map.worker import Report, Task, describe_item
from tfrio.writing.options import OutputOptions, parse_options
from tfrio.writing.pipeline import Outcome, Pipeline, StartOver
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.sources.base import Source
from tfrio.writing.sources.inputs import length_of, wrong_length
from tfrio.writing.sources.reused_buffers import watched

Item = TypeVar("Item")

TASK_SECONDS = 0.1
FEATURE_SECONDS = 0.0003
TASK_BYTES = 10 << 20
THREAD_IDLE_SECONDS = 60  # long, since `fn` may keep something costly in a `threading.local`


def _capacity(executor: Any) -> int | None:
    """How many tasks someone else's executor runs at once, if it can be asked."""
    client = getattr(executor, "_client", None)
    if hasattr(client, "nthreads"):
        return sum(client.nthreads().values()) or None  # type: ignore[union-attr]
    return getattr(executor, "_max_workers", None)


class MapSource(Source):
    """Items, and work to do on each, on any executor."""

    fewest_items = 1  # in a task
    hints: Any = None  # go with each task

    def __init__(
        self, work: Any, items: Iterable[Any], executor: Any, workers: int, skip_errors: bool
    ) -> None:
        if not hasattr(executor, "submit"):
            one_of("executor", executor, "process", "thread")
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise TypeError(f"items must be iterable, not {type(items).__name__}")
        self.length = length_of(items)
        self._work, self._items, self._skip_errors = work, items, skip_errors
        self._executor, self._workers = executor, workers
        self._earlier: dict[int, Any] = {}

    def outcomes(self, pipeline: Pipeline) -> Generator[Outcome, None, None]:
        """See `Source`."""
        items, position = watched(self._items), pipeline.start.item
        skipped = {index for index, _ in self.saved_skips}
        count = 0
        for count, item in enumerate(itertools.islice(items, position), 1):
            if count - 1 in skipped:
                self._earlier[count - 1] = item
        if count < position:
            pipeline.row = -1  # which the job refuses
        with contextlib.ExitStack() as stack:
            parcel = Parcel((pipeline.plan, self._work, self._skip_errors), self._sample())
            run = _Run(self, pipeline, parcel, stack)
            run.start(self._executor, self._workers)
            try:
                yield from run.outcomes(self._chunks(run, items, pipeline), position)
            except BrokenExecutor as error:
                raise TfrioError(
                    f"a worker died while working on item {pipeline.position.item} or one soon "
                    "after it. It may have crashed, or been killed for using too much memory"
                ) from error

    def _sample(self) -> list[object]:
        """An item of each type, where looking does not consume any."""
        first = self._items[:1000] if isinstance(self._items, list | tuple) else ()
        return list({type(item): item for item in first}.values())

    def _chunks(
        self, run: _Run, items: Iterator[Any], pipeline: Pipeline
    ) -> Iterator[tuple[list[Any], int | None]]:
        """Items for each task, and the shard that ends with them, if one does."""
        position = pipeline.start.item
        for shard, end in pipeline.shard_ends:
            if position == end:
                yield [], shard
            for chunk in run.cut(itertools.islice(items, end - position), position):
                position += len(chunk)
                yield chunk, shard if position == end else None
            if position < end:
                raise wrong_length(self.length or 0, str(position))
        for chunk in run.cut(items, position):
            if pipeline.shard_ends or (position and position == self.length):
                raise wrong_length(self.length or 0, "more")
            yield chunk, None

    def review(self, outcome: Outcome) -> None:
        """Look at an outcome's notes before it is written."""

    def describe(self, index: int, item: Any) -> str:
        """Names an item in an error."""
        return f"item {index}, {describe_item(item)}"

    def earlier_skips(self) -> list[Skip]:
        """See `Source`."""
        return [Skip(self._earlier.get(index), reason) for index, reason in self.saved_skips]

    def finish(self, skipped: list[Skip]) -> None:
        """See `Source`."""
        if skipped:
            warn(
                f"{len(skipped)} items were skipped, and are listed in result.skipped. "
                f"The first was {describe_item(skipped[0].item)}: {skipped[0].reason}"
            )


class _Run:
    """One pass over the items: sizes the tasks by those before them, and keeps them in order."""

    def __init__(
        self, source: MapSource, pipeline: Pipeline, parcel: Parcel, stack: contextlib.ExitStack
    ) -> None:
        self._source, self._pipeline, self._parcel, self._stack = source, pipeline, parcel, stack
        self._executor: Any = None
        self._workers = 1
        self._size = source.fewest_items
        self._item_bytes = 0.0
        self._slots: Slots | None = None

    def start(self, executor: Any, workers: int) -> None:
        self._workers = workers
        if not isinstance(executor, str):
            self._executor, self._workers = executor, _capacity(executor) or workers
        elif workers > 1 and executor == "thread":
            self._executor = Threads(workers, THREAD_IDLE_SECONDS)
            # After a failure, do not wait for calls that cannot be stopped.
            self._stack.push(lambda kind, *_: self._executor.close(wait=kind is None))
        elif not can_start_processes():
            self._workers = 1  # not threads, which `fn` may not be safe for
        elif workers > 1:
            self._slots = self._stack.enter_context(contextlib.closing(Slots()))
            pickled = self._parcel.pickled(LOCAL_VALUE_BYTES)
            slot = self._slots.take(len(pickled)) if len(pickled) > SMALLEST_SHARED else None
            if slot is not None and slot.put(pickled):
                self._parcel.path = slot.address.path
            self._executor = self._stack.enter_context(Processes(workers, self._parcel.versions))

    def cut(self, items: Iterator[Any], position: int) -> Iterator[list[Any]]:
        """Lists of items, each as long as seems right when it is asked for."""
        length = self._source.length
        for first in items:
            size = min(self._size, TASK_BYTES // (value_nbytes(first) + 64) + 1)
            if length is not None:  # smaller towards the end, so that the workers end together
                share = (length - position) // (2 * self._workers)
                size = min(size, max(share, size // 8, 1))
            chunk = [first]
            try:
                chunk.extend(itertools.islice(items, size - 1))
            except Exception:
                yield chunk  # they may finish a shard that a resume can keep
                raise
            position += len(chunk)
            yield chunk

    def _learn(self, report: Report, done: int) -> None:
        nbytes = sum(int(piece.framed.offsets[-1]) for piece in report.outcome.pieces)
        self._item_bytes = nbytes / done
        # Each feature costs a task some time however few its items, so wide records get more.
        features = len(self._pipeline.inference.seen)
        seconds = TASK_SECONDS + features * FEATURE_SECONDS
        by_time = max(seconds * done / (report.seconds + 1e-9), self._source.fewest_items)
        by_bytes = max(TASK_BYTES, chunk_bytes(features)) / (self._item_bytes + 1)
        best = min(by_time, by_bytes, max(8 * done, self._size))
        self._size = max(1, int(best))

    def _weigh(self, task: Task) -> int:
        # However large the records are, each worker may have one task.
        share = MAX_BYTES_IN_FLIGHT // self._workers + 1
        return min(int(self._item_bytes * len(task.items)), share)

    def outcomes(
        self, chunks: Iterator[tuple[list[Any], int | None]], position: int
    ) -> Generator[Outcome, None, None]:
        sent: collections.deque[tuple[list[Any], int | None, Slot | None]] = collections.deque()

        def make_tasks() -> Iterator[Task]:
            for items, shard in chunks:
                task = Task(self._parcel, self._pipeline.inference.known, self._source.hints, items)
                expected = int(self._item_bytes * len(items))
                slot = self._slots.take(expected) if self._slots else None
                if slot is not None:
                    task.slot, task.expected_bytes = slot.address, self._weigh(task)
                sent.append((items, shard, slot))
                yield task

        depth = 3 * self._workers
        reports = ordered_map(worker.run, make_tasks(), self._executor, depth, self._weigh)
        with contextlib.closing(reports):
            for report in reports:
                items, shard, slot = sent.popleft()
                outcome = self._received(report, items, position, slot)
                done = len(outcome.ends or ())
                if done == len(items) and report.raised is None:
                    outcome.ends_shard = shard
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
                if done < len(items):
                    yield from self.outcomes(self._rest(items[done:], shard), position + done)
                position += len(items)

    def _rest(self, items: list[Any], shard: int | None) -> Iterator[tuple[list[Any], int | None]]:
        """What a task left undone, because it was too slow or too large."""
        start = 0
        while start < len(items):
            stop = start + min(self._size, (len(items) + 1) // 2)
            yield items[start:stop], shard if stop >= len(items) else None
            start = stop

    def _received(
        self, report: Report, items: list[Any], position: int, slot: Slot | None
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
    fn: Callable[[Item], Any],
    items: Iterable[Item],
    path: Any,
    *,
    executor: Literal["process", "thread"] | Executor = "process",
    on_error: Literal["raise", "skip"] = "raise",
    **options: Unpack[OutputOptions],
) -> WriteResult:
    """Call `fn(item)` for each item, in parallel, and write the records in the items' order.

    Args:
        fn: Returns a mapping (one record), bytes (one serialized record), a table or a `Batch`;
            a list or generator of those; or None for nothing. It may be a lambda or a closure.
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
    source = MapSource(worker.Call(fn), items, executor, checked.workers, on_error == "skip")
    return Job(path, checked, source).run()
