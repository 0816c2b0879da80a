"""The pool of local worker processes, which stays warm, and the memory shared with them."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfrio import system
from tfrio.schema.ragged import Array

IDLE_SECONDS = 300
_SMALLEST_VIEW = 1 << 20
_idle: list[tuple[int, Any]] = []  # at most one pool, and its size
system.after_fork(_idle.clear)


def _start_worker(parent: int) -> None:
    def watch() -> None:
        while not system.parent_has_died(parent):
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=watch, name="tfrio-parent-watch", daemon=True).start()


class Surroundings(NamedTuple):
    """What a new process would inherit, and a warm one has to be told."""

    folder: str
    path: list[str]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> Surroundings:
        """Those of this process."""
        return cls(os.getcwd(), list(sys.path), dict(os.environ))


_adopted: list[Surroundings] = []


def _within(surroundings: Surroundings, function: Callable[[Any], Any], task: Any) -> Any:
    if _adopted != [surroundings]:
        _adopted[:] = [surroundings]
        os.chdir(surroundings.folder)
        sys.path[:] = surroundings.path
        sys.path_importer_cache.clear()
        os.environ.clear()
        os.environ.update(surroundings.environment)
    return function(task)


class Processes:
    """The pool, for one call."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._surroundings = pool, Surroundings.current()
        self.running: set[Any] = set()

    def submit(self, function: Callable[[Any], Any], task: Any) -> Any:
        """As `Executor.submit`."""
        future = self._pool.submit(_within, self._surroundings, function, task)
        self.running.add(future)
        future.add_done_callback(self.running.discard)
        return _Uncancellable(future)


class _Uncancellable:
    """Work that is no longer wanted ends with its pool: loky cannot drop a cancelled task."""

    def __init__(self, future: Any) -> None:
        self.result, self.done, self.exception = future.result, future.done, future.exception

    def cancel(self) -> bool:
        return False


def _is_usable(pool: Any) -> bool:
    alive = all(process.is_alive() for process in list((pool._processes or {}).values()))
    return alive and not pool._flags.broken and not pool._flags.shutdown


@contextlib.contextmanager
def processes(workers: int) -> Iterator[Processes]:
    """Borrow the warm pool, or start one. Workers that are still busy at the end are killed."""
    import loky

    pool = None
    with contextlib.suppress(IndexError):
        size, pool = _idle.pop()
        if size != workers or not _is_usable(pool):
            pool.shutdown(kill_workers=True)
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
            pool.shutdown(kill_workers=True)
        else:
            _idle.append((workers, pool))


class SlotAddress(NamedTuple):
    """How a worker finds a slot."""

    path: str
    inode: int

    def put(self, data: Any, offset: int = 0) -> bool:
        """False if that fails, and the bytes must go by pipe."""
        try:
            with open(self.path, "r+b") as file:
                # The path names a descriptor, which may since have been reused for another file.
                if os.fstat(file.fileno()).st_ino != self.inode:
                    return False
                file.seek(offset)
                file.write(data)
        except OSError:
            return False
        return True


class Slot:
    """A file in memory that workers write their records to, so that none is pickled or piped."""

    def __init__(self) -> None:
        shared = system.shared_memory_file()
        self._is_temporary = shared is None
        descriptor, path = shared or tempfile.mkstemp(prefix="tfrio-")
        self._file = open(descriptor, "rb", buffering=0)  # noqa: SIM115
        self._map: mmap.mmap | None = None
        self.address = SlotAddress(path, os.fstat(descriptor).st_ino)

    def get(self, size: int, when_free: Callable[[Slot], None]) -> Array:
        """What a worker put there. The slot is free again once nothing views it."""
        if self._map is None or len(self._map) < size:
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        data: Array = np.frombuffer(self._map, np.uint8, size)
        # Uploads and the compressor hold on to data, and many small pieces would pin many slots.
        if size < _SMALLEST_VIEW or self._is_temporary:
            data, self._map = data.copy(), None
            when_free(self)
        else:
            weakref.finalize(data, when_free, self)
        return data

    def close(self) -> None:
        """Free it, as soon as nothing views it."""
        self._map = None
        self._file.close()
        if self._is_temporary:
            with contextlib.suppress(OSError):
                os.unlink(self.address.path)
