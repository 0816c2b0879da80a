"""Reads records in their stored order, in parts that are worth a thread's while."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from tfrio.codec.decode import count_features
from tfrio.columns.column import batch_bytes
from tfrio.parallel import Workers
from tfrio.reading.extents import file_parts
from tfrio.reading.files import TINY_BYTES, DataFile
from tfrio.reading.payloads import Payloads
from tfrio.schema.ragged import Array
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE

TASK_BYTES = 2 << 20
STAGE_FEATURES = 28  # sizes the tasks that filter or pack: their set-up is that of so many columns
_FEATURE_BYTES = 128 << 10  # each feature has a cost in each task, so tasks grow with them
_FEWEST_ITEMS = 256  # that a task should have, to be worth its set-up
_PART_BYTES = 16 << 10  # counted for each part, so that tiny ones do not delay the first batch
_AHEAD_BYTES = 1 << 20  # read from each of the next files before its turn
_MOST_BUFFERED = 4 << 20  # what an open remote file may hold
_QUICK_SECONDS = 1e-3  # a file that takes less is mostly Python, which threads only slow down


class Sliceable(Protocol):
    """Consecutive items that can be cut anywhere."""

    def __len__(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """The approximate size of the items."""

    def slice(self, start: int, stop: int) -> Self:
        """Return some of the items."""


Part = TypeVar("Part", bound=Sliceable)
Result = TypeVar("Result")
# A file's parts, with its stored size, or with 0 if it must not be started before its turn.
Source: TypeAlias = tuple[Generator[Part, None, None], int]
# Its first parts, the rest, and any error that came between them.
Started: TypeAlias = tuple[list[Part], Generator[Part, None, None], Exception | None]


class Task(NamedTuple, Generic[Part]):
    """Items to be decoded together: whole batches, unless they are the last."""

    parts: list[Part]
    length: int
    nbytes: int


def divided(parts: Iterable[Part], count: int) -> tuple[list[Part], list[Part]]:
    """Split some parts into the first `count` items and the rest."""
    before, after = [], []
    for part in parts:
        if count > 0:
            before.append(part.slice(0, count))
        if count < len(part):
            after.append(part.slice(max(count, 0), len(part)))
        count -= len(part)
    return before, after


def tasks(
    parts: Generator[Part, None, None],
    features: int | Callable[[Part], int],
    batch_size: int = 1,
    most_batches: Iterator[int] = itertools.repeat(1 << 40),  # noqa: B008
    copied: Callable[[Part], Part] | None = None,
    wanted: int = 0,
    holds_all: bool = False,
) -> Generator[Task[Part], None, None]:
    """Regroup parts into tasks.

    Args:
        features: Their number, or a function that counts them in the first part.
        most_batches: Gives the limit of each task in turn.
        copied: Copies what is left of a large part, so that it is freed before the next is read.
        wanted: A number of items for which a task may grow to four times its usual size, or to
            eight if the items are large.
        holds_all: The caller keeps every result, so wide records may take more memory at once.
    """
    narrow = 96 if holds_all else 256
    held: list[Part] = []
    length, nbytes, most = 0, 0, next(most_batches)
    errors = Exception  # built-in names are gone if this is closed as the program ends
    try:
        with contextlib.closing(parts):
            for part in filter(len, parts):
                features = features(part) if callable(features) else features
                budget = max(TASK_BYTES, min(features * _FEATURE_BYTES, 3 * TASK_BYTES))
                budget = max(budget, batch_bytes(features, TASK_BYTES // 2, narrow))
                # Each feature takes some memory for every row, null or not.
                start, size = 0, len(part)
                item_bytes = part.nbytes / size + features + 16
                largest = min(max(_FEWEST_ITEMS * item_bytes, 4 * TASK_BYTES), 8 * TASK_BYTES)
                budget = max(budget, int(min(wanted * item_bytes, largest)))
                while start < size:
                    room = int(max(budget - nbytes, 0) / item_bytes)
                    batches = min((length + room) // batch_size, most)
                    goal = max(length // batch_size + 1, batches) * batch_size
                    count = min(goal - length, size - start)
                    held.append(part if count == size else part.slice(start, start + count))
                    start, length = start + count, length + count
                    nbytes += int(count * item_bytes) + _PART_BYTES
                    if length == goal:
                        yield Task(held, length, nbytes)
                        held, length, nbytes, most = [], 0, 0, next(most_batches)
                if held and copied and part.nbytes > 8 * TASK_BYTES:
                    if whole := length - length % batch_size:  # which need not wait, nor be copied
                        yield Task(divided(held, whole)[0], whole, nbytes)
                        held, length = divided(held, whole)[1], length - whole
                        nbytes = int(length * item_bytes)
                    if held and 4 * len(held[-1]) < size:
                        held[-1] = copied(held[-1])
                del part
    except errors:
        if whole := length - length % batch_size:  # the records before damage are good
            yield Task(divided(held, whole)[0], whole, nbytes)
        raise
    if length:
        yield Task(held, length, nbytes)


@contextlib.contextmanager
def readers(files: Sequence[DataFile], workers: Workers) -> Iterator[Workers]:
    """Provide the threads that read these files: more than `workers` if they wait for a server."""
    if any(file.file.is_remote for file in files):
        with Workers(REQUESTS_AT_ONCE + 1) as threads:
            yield threads
    else:
        yield workers


def chained(sources: Iterable[Source[Part]], workers: Workers) -> Generator[Part, None, None]:
    """Yield the parts of each source in turn, while the workers start on the next sources.

    Tiny files are read in this thread, for as long as that is quick.
    """

    def start(source: Source[Part]) -> Started[Part]:
        (rest, size), ready, nbytes = source, [], 0
        try:
            while size and nbytes < _AHEAD_BYTES and (part := next(rest, None)) is not None:
                ready.append(part)
                nbytes += part.nbytes + 1024
        except Exception as error:  # raised after the good parts before it
            return ready, rest, error
        return ready, rest, None

    def all_started(sources: Iterator[Source[Part]]) -> Generator[Started[Part], None, None]:
        spare = 10 * _QUICK_SECONDS
        for source in sources:
            if spare < 0 or not 0 < source[1] <= TINY_BYTES:
                rest = itertools.chain([source], sources)
                yield from workers.map(start, rest, lambda each: min(each[1], _MOST_BUFFERED))
                return
            deadline = time.perf_counter() + spare + _QUICK_SECONDS
            first = start(source)
            spare = min(deadline - time.perf_counter(), 10 * _QUICK_SECONDS)
            yield first

    with contextlib.closing(all_started(iter(sources))) as started:
        for ready, rest, error in started:
            with contextlib.closing(rest):
                while ready:
                    yield ready.pop(0)
                if error is not None:
                    raise error
                yield from rest


def of_files(files: Sequence[DataFile], workers: Workers) -> Generator[Payloads, None, None]:
    """Yield all the records of these files."""
    sources = ((file_parts(f, workers), 0 if f.may_be_parallel else f.size) for f in files)
    with readers(files, workers) as threads:
        yield from chained(sources, threads)


def of_positions(
    fetch: Callable[[Array], Result], count: int, record_bytes: float, workers: Workers
) -> Generator[Result, None, None]:
    """Yield the records that `fetch` gives for the positions below `count`."""
    step = max(int(TASK_BYTES / record_bytes), 1)
    lows = range(0, count, step)
    return workers.map(
        lambda low: fetch(np.arange(low, min(low + step, count))), lows, depth=workers.count + 2
    )


def kept(payloads: Payloads, rows: Array) -> Payloads:
    """Take some rows. A few are copied, so that they do not keep all the others in memory."""
    taken = payloads.take(rows)
    return taken if 4 * len(rows) > len(payloads) else taken.copied()


def regrouped(
    parts: Generator[Payloads, None, None],
    passing: Callable[[Payloads], Array] | None,
    features: int | None,
    workers: Workers,
    holds_all: bool = False,
) -> Generator[Payloads, None, None]:
    """Drop the records that are not `passing`, and yield the rest a task's worth at a time.

    Args:
        features: The number that will be decoded. If it is None, the first record gives it.
    """

    def test(task: Task[Payloads]) -> Payloads:
        assert passing is not None
        payloads = Payloads.join(task.parts)
        return kept(payloads, passing(payloads))

    if passing is not None:
        parts = workers.map(test, tasks(parts, STAGE_FEATURES), lambda task: task.nbytes)
    count = (lambda part: count_features(part.spans)) if features is None else features
    found = tasks(parts, count, holds_all=holds_all)
    with contextlib.closing(found):
        for task in found:
            yield Payloads.join(task.parts)
