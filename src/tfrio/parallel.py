"""Run work on threads, with results in order and a bound on what is in flight.

Ctrl-C can raise between any two steps of the main thread, cleanup included, and a fork copies
objects without their threads. So the pool here shares no lock with its caller, as those of
`concurrent.futures` do, and its threads end by themselves if nobody closes it.
"""

from __future__ import annotations

import _thread
import atexit
import collections
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from tfrio.errors import TfrioError

if TYPE_CHECKING:
    from concurrent.futures import Executor

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_BYTES_IN_FLIGHT = 64 << 20
_SPARE_BYTES = 16 << 20  # past this, no more is started than keeps every worker busy
IDLE_SECONDS = 0.2  # after which a thread with no work ends; more work starts another

# Among the tasks, this waits for those before it: their input may be about to change.
BARRIER: Any = object()
_END: Any = object()


def _forked(owner: int) -> TfrioError:
    return TfrioError(
        f"this iterator was started in process {owner}, and its threads did not survive the "
        "fork; start a new iterator in this process"
    )


class Work(Generic[Result]):
    """A call and its outcome: a `Future` that an interrupt cannot leave locked."""

    _result: Result

    def __init__(self, function: Callable[..., Result], *args: object) -> None:
        self._call: Any = function, args  # until it is over
        self._unclaimed = [self._call]  # whoever pops it makes the call
        self._error: BaseException | None = None
        self._done, self._pid = False, os.getpid()
        self._gate = threading.Lock()
        self._gate.acquire()

    def run(self, catch: type[BaseException] = BaseException) -> None:
        """Make the call in this thread, unless it has been started or cancelled."""
        try:
            function, args = self._unclaimed.pop()
        except IndexError:
            return
        try:
            self._result = function(*args)
        except catch as error:
            self._error = error
        del function, args
        self._done, self._call = True, None
        self._gate.release()

    def recover(self) -> None:
        """In a forked child, make the call that one of the parent's threads had started."""
        if not self._done and self._pid != os.getpid():
            self._unclaimed = [self._call]
            self.run(catch=Exception)

    def cancel(self) -> bool:
        """Drop the call. Return False if it is too late."""
        try:
            self._unclaimed.pop()
        except IndexError:
            return False
        self._error, self._done, self._call = TfrioError("the work was cancelled"), True, None
        self._gate.release()
        return True

    def done(self) -> bool:
        """Tell whether the call has ended, or was cancelled."""
        return self._done

    def wait(self, seconds: float) -> None:
        """Wait for the call to end, for at most this long."""
        if not self._done:
            if self._pid != os.getpid():
                raise _forked(self._pid)
            self._gate.acquire(timeout=seconds)

    def exception(self) -> BaseException | None:
        """Wait, and return what the call raised."""
        while not self._done:
            self.wait(0.5)  # Windows delivers Ctrl-C only between waits
        return self._error

    def result(self) -> Result:
        """Wait, and return what the call returned, or raise what it raised."""
        if (error := self.exception()) is None:
            return self._result
        try:
            raise error
        finally:
            del error, self  # or the traceback would be part of a reference cycle


class _Pool:
    """What the threads of a `Threads` share. Each step on it is one atomic operation."""

    def __init__(self, owner: Threads) -> None:
        self.count = owner.count
        self.idle_seconds, self.patience = owner.idle_seconds, owner.patience
        self.pid, self.parent = os.getpid(), _current_pool()
        self.queue: queue.SimpleQueue[object] = queue.SimpleQueue()  # all but `Work` means "end"
        self.unfinished: set[Work[Any]] = set()
        self.active: dict[int, _Worker] = {}  # by number, from 0 to `count` - 1
        self.starting: Work[None] | None = None
        self.closed = self.is_exiting = False
        self._owner = weakref.ref(owner, self.queue.put)  # dropping it ends the threads too

    def add_thread(self) -> None:
        for number in range(self.count):
            if number not in self.active:
                worker = _Worker(self, number)
                if self.active.setdefault(number, worker) is worker:
                    try:
                        worker.start()
                    except RuntimeError:  # the system has no thread to spare
                        del self.active[number]
                        raise
                    return

    def join(self) -> None:
        if self.starting is not None and not self.starting.cancel():
            self.starting.exception()
        for worker in self.active.copy().values():
            if worker.is_alive():
                worker.join(self.patience)


class _Worker(threading.Thread):
    def __init__(self, pool: _Pool, number: int) -> None:
        # A daemon, so that an iterator which is still alive does not keep the program from ending.
        super().__init__(name=f"tfrio_{number}", daemon=True)
        self.pool, self._number = pool, number

    def run(self) -> None:
        pool = self.pool
        while True:
            try:
                work = pool.queue.get(timeout=pool.idle_seconds)
            except queue.Empty:
                del pool.active[self._number]
                # Work that came just now may have counted on this thread.
                if pool.queue.empty() or pool.active.setdefault(self._number, self) is not self:
                    return
                continue
            if not isinstance(work, Work):
                pool.queue.put(work)  # for the next thread
                return
            if pool.closed:
                work.cancel()
            work.run()
            pool.unfinished.discard(work)
            del work


def _current_pool() -> _Pool | None:
    thread = threading.current_thread()
    return thread.pool if isinstance(thread, _Worker) else None


def is_abandoned() -> bool:
    """Tell whether this is a pool's thread whose result nobody wants any more."""
    pool = _current_pool()
    while pool is not None and not (pool.closed or pool.is_exiting):
        pool = pool.parent
    return pool is not None


@atexit.register
def _finish_work() -> None:
    """Wait for running work: stopping a daemon thread in native code can abort the process."""
    for worker in threading.enumerate():
        if isinstance(worker, _Worker):
            worker.pool.is_exiting = True
    for worker in threading.enumerate():
        if isinstance(worker, _Worker) and worker.pool.pid == os.getpid():
            deadline = time.monotonic() + (worker.pool.patience or math.inf)
            for work in worker.pool.unfinished.copy():
                while not work.done() and worker.is_alive() and time.monotonic() < deadline:
                    work.wait(0.05)


class Threads:
    """A thread pool that starts on first use, so that small jobs never pay for it.

    Args:
        count: The most threads. With one, work is done in order.
        idle_seconds: How long a thread waits for work before it ends.
        patience: How long `close`, or the program's exit, waits for work that is running.
    """

    # Iterators that are alive at exit are closed after this module's globals have become None.
    # There is nothing left to stop by then, so their cleanup asks this first.
    is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(
        self, count: int, idle_seconds: float = IDLE_SECONDS, patience: float | None = None
    ) -> None:
        self.count, self.idle_seconds, self.patience = count, idle_seconds, patience
        self._pool: _Pool | None = None

    def submit(self, function: Callable[..., Result], /, *args: Any) -> Work[Result]:
        """Start a call. If no thread can be started, make it in this one."""
        pool = self._pool
        if pool is None or pool.closed or pool.pid != os.getpid():
            pool = self._pool = _Pool(self)
        work = Work(function, *args)
        pool.unfinished.add(work)
        pool.queue.put(work)
        if len(pool.active) < min(self.count, len(pool.unfinished)):
            # An interrupt inside `Thread.start` can block the new thread for good. Signals reach
            # only the main thread, so a bare thread makes that call.
            starting = pool.starting = Work(pool.add_thread)
            try:
                _thread.start_new_thread(starting.run, ())
                starting.result()
            except RuntimeError:  # none to spare; or the program is ending, on Python 3.12
                starting.cancel()
                if not pool.active:
                    work.run(catch=Exception)
                    pool.unfinished.discard(work)
        return work

    def close(self, wait: bool = True) -> None:
        """Drop the work that has not started, and end the threads."""
        pool = self._pool
        if pool is not None and not self.is_finalizing() and pool.pid == os.getpid():
            pool.closed = True
            pool.queue.put(None)
            # Garbage collection may close a generator from any thread, even one that these wait
            # for. So a worker waits only for a pool that its own work started.
            if wait and _current_pool() in (None, pool.parent):
                pool.join()
        self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Backlog(Generic[Result]):
    """Runs the calls that it is given, with results in order and at most `depth` unfinished."""

    def __init__(self, threads: Threads, depth: int) -> None:
        self._threads, self._depth = threads, depth
        self._works: collections.deque[Work[Result]] = collections.deque()

    def submit(self, function: Callable[..., Result], /, *args: object) -> list[Result]:
        """Start a call. Return the results of the oldest ones, if room had to be made for it."""
        results = self.drain(self._depth - 1)
        self._works.append(self._threads.submit(function, *args))
        return results

    def drain(self, keep: int = 0) -> list[Result]:
        """Wait for all but the last `keep` calls, and return their results in order."""
        return [self._works.popleft().result() for _ in range(len(self._works) - keep)]

    def settle(self) -> None:
        """Wait for every call, whatever it raises."""
        while self._works:
            self._works.popleft().exception()


def _help(pending: Sequence[tuple[Work[Any], int]]) -> None:
    """Do the tasks that no thread has started, until the first one has ended."""
    first = pending[0][0]
    first.recover()
    for work, _ in pending:
        if first.done():
            break
        work.run(catch=Exception)


def ordered_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    executor: Executor | Threads | None,
    depth: int,
    weigh: Callable[[Task], int] | None = None,
    is_light: Callable[[Task], bool] | None = None,
    enough: float = math.inf,
) -> Generator[Result, None, None]:
    """Map in order. If `tasks` raises, the results of the tasks before that come first.

    Args:
        executor: With None, each task runs in the consumer's thread. With `Workers`, some do.
        depth: The most tasks ahead of the consumer. There are fewer if they `weigh` much.
        is_light: Tells whether the consumer should do a task itself, if none is before it.
        enough: More tasks than this are started only while they weigh little.
    """
    if executor is None:
        yield from (function(task) for task in tasks if task is not BARRIER)
        return
    pending: collections.deque[tuple[Any, int]] = collections.deque()  # futures and their weights
    owner, weight, failure, source = os.getpid(), 0, None, iter(tasks)
    is_finalizing = Threads.is_finalizing

    def pop() -> Any:
        nonlocal weight
        if isinstance(executor, Workers):
            _help(pending)
        elif os.getpid() != owner:
            raise _forked(owner)
        pending[0][0].exception()  # which waits, while an interrupt can still cancel it
        weight -= pending[0][1]
        return pending.popleft()[0].result()

    try:
        while True:
            asked = time.monotonic()
            try:
                task = next(source)
                slow = time.monotonic() - asked > 0.002
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if task is BARRIER:
                while pending:
                    yield pop()
            elif not pending and is_light is not None and is_light(task):
                yield function(task)
            else:
                pending.append((executor.submit(function, task), weigh(task) if weigh else 0))
                weight += pending[-1][1]
            del task
            while len(pending) >= depth or weight > (
                MAX_BYTES_IN_FLIGHT if len(pending) < enough else _SPARE_BYTES
            ):
                yield pop()
            # Filling up comes first, unless the source is so slow that results would go stale.
            while slow and pending and pending[0][0].done():
                yield pop()
        while pending:
            yield pop()
        if failure is not None:
            raise failure
    finally:
        if not is_finalizing() and os.getpid() == owner:
            for future, _ in pending:
                future.cancel()


class Workers(Threads):
    """The threads of one pass, shared by all its steps.

    The caller counts as one of them: with more threads than cores, they wait on each other.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count - 1)

    def map(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        weigh: Callable[[Task], int] | None = None,
        depth: int | None = None,
    ) -> Generator[Result, None, None]:
        """Map in order on these threads. One map may draw its tasks from another."""
        executor, depth = self if self.count else None, depth or 2 * self.count + 4
        try:
            yield from ordered_map(function, tasks, executor, depth, weigh, enough=self.count + 2)
        finally:
            if not self.is_finalizing():
                _close(tasks)


def _close(items: Iterable[object]) -> None:
    """Close a generator, unless it is running."""
    if isinstance(items, GeneratorType) and not items.gi_running:
        items.close()


def thread_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    weigh: Callable[[Task], int] | None = None,
    is_light: Callable[[Task], bool] | None = None,
) -> Generator[Result, None, None]:
    """Map in order, on `Workers` that end with the map."""
    with Workers(workers) as threads:
        executor = threads if workers > 1 else None
        yield from ordered_map(function, tasks, executor, 2 * workers + 2, weigh, is_light)


def prefetched(items: Iterator[Result], depth: int) -> Generator[Result, None, None]:
    """Make the items ahead of time, in a thread that stops when this generator is closed."""
    threads, owner = Threads(1, patience=5), os.getpid()
    ahead: collections.deque[Work[Result]] = collections.deque()
    ended = False

    def advance() -> Result:
        nonlocal ended
        item = next(items, _END)
        ended = item is _END
        return item

    try:
        ahead.extend(threads.submit(advance) for _ in range(depth + 1))
        while (item := ahead.popleft().result()) is not _END:
            if not ended:
                ahead.append(threads.submit(advance))
            yield item
            if os.getpid() != owner and not ended:  # `items` may have been in mid-step
                raise _forked(owner)
    finally:
        threads.close()
        if not threads.is_finalizing() and os.getpid() == owner:
            _close(items)
