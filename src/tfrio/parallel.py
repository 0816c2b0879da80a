"""The ordered map: work on any executor, results in order, and a bound on what is in flight."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_BYTES_IN_FLIGHT = 64 << 20

# Among the tasks, this waits for those before it: their input may be about to change.
BARRIER: Any = object()


class Threads:
    """A thread pool that starts on first use, so that small jobs never pay for it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: Executor | None = None

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Future[Result]:
        """As `Executor.submit`."""
        if self._pool is None:
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(self.count, "tfrio")
        return self._pool.submit(function, *args)

    def close(self, wait: bool = True) -> None:
        """Drop the work that has not started, and end the threads."""
        if self._pool is not None:
            pool, self._pool = self._pool, None
            # Garbage collection may close a generator from any thread, even one of these.
            ours = threading.current_thread().name.startswith("tfrio_")
            pool.shutdown(wait=wait and not ours, cancel_futures=True)

    def __enter__(self) -> Threads:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Pending:
    """Tasks that have been submitted, in order."""

    def __init__(self, function: Callable[[Any], Any], helps: bool) -> None:
        self._function, self._helps = function, helps
        self.entries: collections.deque[list[Any]] = collections.deque()  # future, task, weight
        self.weight = 0

    def add(self, future: Future[Any], task: Any, weight: int) -> None:
        self.entries.append([future, task if self._helps else None, weight])
        self.weight += weight

    def wait(self) -> None:
        """For the first, doing meanwhile tasks that no thread has started."""
        for entry in self.entries if self._helps else ():
            if self.entries[0][0].done():
                break
            if entry[0].cancel():
                entry[0] = type(entry[0])()
                try:
                    entry[0].set_result(self._function(entry[1]))
                except Exception as error:
                    entry[0].set_exception(error)
        self.entries[0][0].exception()

    def pop(self) -> Any:
        self.wait()
        future, _, weight = self.entries.popleft()
        self.weight -= weight
        return future.result()


def ordered_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    executor: Executor | Threads | None,
    depth: int,
    weigh: Callable[[Task], int] | None = None,
    helps: bool = False,
    is_light: Callable[[Task], bool] | None = None,
) -> Generator[Result, None, None]:
    """`map`, with up to `depth` tasks ahead of the consumer, or fewer if they weigh much.

    With no executor, each task runs in the consumer's thread; if it `helps`, some do, and so does
    one that `is_light` and has none before it. If `tasks` raises, the results of the tasks before
    that come first.
    """
    if executor is None:
        yield from (function(task) for task in tasks if task is not BARRIER)
        return
    pending = _Pending(function, helps)
    entries, failure, source = pending.entries, None, iter(tasks)
    try:
        while True:
            asked = time.monotonic()
            try:
                task = next(source)
                slow = time.monotonic() - asked > 0.02
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if task is BARRIER:
                while entries:
                    yield pending.pop()
                continue
            if not entries and is_light is not None and is_light(task):
                yield function(task)
            else:
                pending.add(executor.submit(function, task), task, weigh(task) if weigh else 0)
            del task
            while len(entries) >= depth or pending.weight > MAX_BYTES_IN_FLIGHT:
                yield pending.pop()
            # Filling up comes first, unless the source is so slow that results would go stale.
            while slow and entries and entries[0][0].done():
                yield pending.pop()
        while entries:
            yield pending.pop()
        if failure is not None:
            raise failure
    finally:
        for future, *_ in entries:
            future.cancel()


def thread_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    weigh: Callable[[Task], int] | None = None,
    is_light: Callable[[Task], bool] | None = None,
) -> Generator[Result, None, None]:
    """The ordered map on threads that end with it.

    The consumer is one of the workers: with more threads than cores, they wait on each other.
    """
    with Threads(workers - 1) as threads:
        executor = threads if workers > 1 else None
        depth = 2 * workers + 2
        yield from ordered_map(
            function, tasks, executor, depth, weigh, helps=True, is_light=is_light
        )


def prefetched(items: Iterator[Result], depth: int) -> Generator[Result, None, None]:
    """The same items, made ahead of time by a thread that stops when this generator is closed."""
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            with contextlib.closing(items):  # type: ignore[type-var]
                for item in items:
                    ready.put((item, None))
                    del item
                    room.acquire()
                    if stopped.is_set():
                        return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    # A daemon, so that an iterator which is still alive does not keep the program from ending.
    thread = threading.Thread(target=produce, name="tfrio-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            room.release()
            yield item
    finally:
        stopped.set()
        room.release()
        if not threading.current_thread().name.startswith("tfrio"):
            thread.join(timeout=5)
