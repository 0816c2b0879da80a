"""The pool of local worker processes, which stays warm."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfrio import system
from tfrio.writing import slots

IDLE_SECONDS = 300
_idle: list[tuple[int, Any]] = []  # at most one pool, and its size
system.after_fork(_idle.clear)


def _start_worker(parent: int) -> None:
    def watch() -> None:
        while not system.parent_has_died(parent):
            time.sleep(0.2)
            slots.unmap_idle()
        os._exit(1)

    # loky would count the slots that a worker maps as a leak, and restart it with a warning.
    sys.modules["loky.process_executor"]._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # type: ignore[attr-defined]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=watch, name="tfrio-parent-watch", daemon=True).start()


_adopted = b""


def _within(surroundings: bytes, function: Callable[[Any], Any], task: Any) -> bytes:
    global _adopted
    if _adopted != surroundings:
        _adopted = surroundings
        _, folder, sys.path[:], environment = pickle.loads(surroundings)
        os.chdir(folder)
        sys.path_importer_cache.clear()
        os.environ.clear()
        os.environ.update(environment)
    # loky's own pickler calls back into Python for each object, and is several times slower.
    return pickle.dumps(function(task), pickle.HIGHEST_PROTOCOL)


class Processes:
    """The pool, for one call."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        # What a new process would inherit, and a warm one has to be told. The random bytes make
        # it listen again, since the last call's function may have changed these.
        self._surroundings = pickle.dumps((os.urandom(8), os.getcwd(), sys.path, dict(os.environ)))
        self.running: set[Any] = set()

    def submit(self, function: Callable[[Any], Any], task: Any) -> Any:
        """As `Executor.submit`."""
        future = self._pool.submit(_within, self._surroundings, function, task)
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return _Future(future)


class _Future:
    def __init__(self, future: Any) -> None:
        self._future, self.done, self.exception = future, future.done, future.exception

    def result(self) -> Any:
        return pickle.loads(self._future.result())

    def cancel(self) -> bool:
        """Work that is no longer wanted ends with its pool: loky cannot drop a cancelled task."""
        return False


def _workers(pool: Any) -> list[Any]:
    return list((pool._processes or {}).values())


def _end(pool: Any) -> None:
    workers = _workers(pool)
    try:
        pool.shutdown(kill_workers=True)
    finally:
        # With no descriptor to spare, loky fails to kill them, and Python would wait at its exit.
        for process in workers:
            if process.is_alive():
                process.terminate()


def _is_usable(pool: Any) -> bool:
    alive = all(process.is_alive() for process in _workers(pool))
    return alive and not pool._flags.broken and not pool._flags.shutdown


@contextlib.contextmanager
def processes(workers: int) -> Iterator[Processes]:
    """Borrow the warm pool, or start one. Workers that are still busy at the end are killed."""
    import loky

    pool = None
    with contextlib.suppress(IndexError):
        size, pool = _idle.pop()
        if size != workers or not _is_usable(pool):
            _end(pool)
            pool = None
    if pool is None:
        # loky starts clean interpreters that do not import the main script.
        pool = loky.ProcessPoolExecutor(
            workers, timeout=IDLE_SECONDS, initializer=_start_worker, initargs=(os.getpid(),)
        )
    borrowed = Processes(pool)
    try:
        yield borrowed
    finally:
        if _idle or not all(f.done() for f in list(borrowed.running)) or not _is_usable(pool):
            _end(pool)
        else:
            _idle.append((workers, pool))
