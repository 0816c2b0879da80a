"""Start local worker processes, and keep them warm between calls."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

import loky

from tfrio import system
from tfrio.parallel import Threads, Work
from tfrio.writing.map import shared_memory
from tfrio.writing.map.variables import is_users

IDLE_SECONDS = 300


def _start_worker(parent: int) -> None:
    def watch() -> None:
        while not system.parent_has_died(parent):
            time.sleep(0.2)
            shared_memory.unmap_idle()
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


class _Pool:
    """Worker processes. Not `loky.get_reusable_executor`, whose one pool other code shares."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.modules: dict[str, object] = {}  # the caller's, when it last used the pool
        # loky starts clean interpreters that do not import the main script.
        self.executor = loky.ProcessPoolExecutor(
            size, timeout=IDLE_SECONDS, initializer=_start_worker, initargs=(os.getpid(),)
        )
        # A `multiprocessing.Process` waits for its children before it runs any `atexit` function.
        # This runs sooner, and before the queues are closed, at priority 10.
        self.end = Finalize(None, self._end, exitpriority=20)
        _pools.add(self)

    def workers(self) -> list[Any]:
        return list((self.executor._processes or {}).values())

    def _end(self) -> None:
        _pools.discard(self)
        workers = self.workers()
        try:
            self.executor.shutdown(kill_workers=True)
        finally:
            # With no descriptor to spare, loky fails to kill them, and Python would wait at exit.
            for process in workers:
                if process.is_alive():
                    process.terminate()

    def is_usable(self) -> bool:
        flags = self.executor._flags
        return all(p.is_alive() for p in self.workers()) and not flags.broken and not flags.shutdown


def _specs() -> dict[str, object]:
    """Return the spec of each module. An import or a reload makes a new one."""
    modules = sys.modules.copy().items()
    return {name: vars(m).get("__spec__") for name, m in modules if type(m) is types.ModuleType}


_pools: set[_Pool] = set()
_idle: list[_Pool] = []  # at most one


def _disown() -> None:
    """Keep a forked child from using its parent's workers, or waiting for them at its exit."""
    _idle.clear()
    for pool in _pools:
        sys.modules["multiprocessing.process"]._children.difference_update(pool.workers())


system.after_fork(_disown)


class Processes:
    """Borrows the warm pool, or starts one. Workers that are still busy at the end are killed.

    A thread makes every call to loky: Ctrl-C inside one would lose a process, or leave a lock held.
    Warm workers are replaced if one of the user's modules has been reloaded.
    """

    def __init__(self, size: int) -> None:
        self._size, self._modules, self._pid = size, _specs(), os.getpid()
        # What a new process would inherit, and a warm one has to be told. The random bytes make
        # it listen again, since the last call's function may have changed these.
        self._surroundings = pickle.dumps((os.urandom(8), os.getcwd(), sys.path, dict(os.environ)))
        self._thread = Threads(1)
        self._pool: _Pool | None = None
        self._running: set[Work[Any]] = set()

    def _borrow(self) -> _Pool:
        with contextlib.suppress(IndexError):
            pool = _idle.pop()
            new = (n for n, spec in self._modules.items() if pool.modules.get(n, spec) is not spec)
            if pool.size == self._size and pool.is_usable() and not any(map(is_users, new)):
                return pool
            pool.end()
        return _Pool(self._size)

    def submit(self, function: Callable[[Any], Any], task: Any) -> Work[Any]:
        """Start a call. loky cannot drop one that is cancelled, so that ends with its pool."""
        return self._thread.submit(self._submit, function, task).result()

    def _submit(self, function: Callable[[Any], Any], task: Any) -> Work[Any]:
        if self._pool is None:
            self._pool = self._borrow()
            self._pool.modules |= self._modules
        try:
            future = self._pool.executor.submit(_within, self._surroundings, function, task)
        except BaseException:
            self._pool.end()
            raise
        work = Work(lambda: pickle.loads(future.result()))
        self._running.add(work)
        future.add_done_callback(lambda _: self._finished(work))
        return work

    def _finished(self, work: Work[Any]) -> None:
        self._running.discard(work)
        work.run()

    def _give_back(self) -> None:
        if self._pool and (_idle or self._running or not self._pool.is_usable()):
            self._pool.end()
        elif self._pool:
            _idle.append(self._pool)

    def close(self) -> None:
        """Keep the pool warm for the next call, unless it is busy or broken."""
        if os.getpid() == self._pid:
            self._thread.submit(self._give_back).result()
            self._thread.close()
