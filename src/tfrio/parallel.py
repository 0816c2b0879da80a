"""The ordered map: work on any executor, results in order, and a bound on what is in flight."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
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


def ordered_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    executor: Executor | Threads | None,
    depth: int,
    weigh: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """`map`, with up to `depth` tasks ahead of the consumer, or fewer if they weigh much.

    With no executor, each task runs in the consumer's thread. If `tasks` raises, the results of
    the tasks before that come first.
    """
    if executor is None:
        yield from (function(task) for task in tasks if task is not BARRIER)
        return
    pending: collections.deque[tuple[Future[Result], int]] = collections.deque()
    in_flight = 0
    failure = None
    source = iter(tasks)
    try:
        while True:
            try:
                task = next(source)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if task is BARRIER:
                while len(pending) > 1:
                    in_flight -= pending[0][1]
                    yield pending.popleft()[0].result()
                if pending:
                    pending[0][0].exception()
                continue
            weight = weigh(task) if weigh else 0
            pending.append((executor.submit(function, task), weight))
            in_flight += weight
            del task
            while pending and (
                len(pending) >= depth or in_flight > MAX_BYTES_IN_FLIGHT or pending[0][0].done()
            ):
                in_flight -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
        if failure is not None:
            raise failure
    finally:
        for future, _ in pending:
            future.cancel()


def thread_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    weigh: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """The ordered map on threads of its own, which end with it."""
    with Threads(workers) as threads:
        executor = threads if workers > 1 else None
        yield from ordered_map(function, tasks, executor, 2 * workers, weigh)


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
