"""Everything that differs between operating systems, or depends on what is installed."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import math
import mmap
import os
import sys
import threading
from typing import Any

from tfrio.errors import whole_number


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}: pip install 'tfrio[{extra}]'") from error


def is_instance(value: object, module: str, *classes: str) -> bool:
    """`isinstance` that imports nothing: a value cannot come from a module that is not loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(
        isinstance(value, getattr(loaded, name, ())) for name in classes
    )


@functools.cache
def _cpu_quota() -> float:
    """The cores that a container is allowed, which affinity does not show."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            words = []
            for name in files:
                with open(f"/sys/fs/cgroup/{name}") as file:
                    words += file.read().split()
            if int(words[0]) > 0:
                return math.ceil(int(words[0]) / int(words[1]))
    return math.inf


def worker_count(workers: object) -> int:
    """The `workers` option, which by default is the cores that this process may use."""
    if workers is not None:
        return whole_number("workers", workers)
    affinity = getattr(os, "sched_getaffinity", None)
    return int(min(len(affinity(0)) if affinity else os.cpu_count() or 1, _cpu_quota()))


def cache_folder() -> str:
    """This user's folder for files that can be made again."""
    base = os.environ.get("XDG_CACHE_HOME")
    if not base and sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA")
    home_cache = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.path.join(base or os.path.expanduser(home_cache), "tfrio")


def sync_folder(path: str) -> None:
    """Make a folder's entries durable. Windows cannot open a folder, and journals them itself."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def after_fork(function: Any) -> None:
    """Call `function` in each forked child, where there is such a thing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def shared_memory_file() -> tuple[int, str] | None:
    """A nameless file in memory, and a path by which this user's other processes can open it."""
    if sys.platform != "linux":
        return None
    try:
        descriptor = os.memfd_create("tfrio")
    except (AttributeError, OSError):
        return None
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"


def descriptor_limit() -> int:
    """How many files this process may have open."""
    if sys.platform == "win32":
        return 8192
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def map_for_writing(descriptor: int) -> mmap.mmap:
    """A whole file. Where it can be, it is mapped at once, which beats a fault for each page."""
    if sys.platform == "linux":
        return mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return mmap.mmap(descriptor, 0)


def parent_has_died(parent: int) -> bool:
    """Whether the process that started this one is gone."""
    if sys.platform != "win32":
        return os.getppid() != parent
    import _winapi

    try:
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
    except OSError:
        return True
    try:
        return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
    finally:
        _winapi.CloseHandle(handle)


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, this lock is not inherited, so it cannot outlive its owner in a child.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
            return False
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # a mount with none
            raise
    return True


class FileLock:
    """An exclusive lock that ends with its process, however that ends."""

    # The system's locks belong to a process, so they do not keep its own threads apart.
    _held: dict[tuple[int, str], object] = {}  # noqa: RUF012

    def __init__(self, path: str) -> None:
        self._key = (os.getpid(), os.path.realpath(path))
        self._path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Take the lock, making its folder if need be. False if someone else has it."""
        if self._held.setdefault(self._key, self) is not self:
            return False
        try:
            return self._lock_file()
        finally:
            if self._descriptor is None:
                del self._held[self._key]

    def _lock_file(self) -> bool:
        # Whoever releases a lock removes the file, and then its folder if that is empty.
        for attempts_left in reversed(range(100)):
            try:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            except (FileNotFoundError, FileExistsError):
                if attempts_left:
                    continue
                raise
            try:
                if not _try_lock(descriptor):
                    return False
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), os.stat(self._path)):
                        self._descriptor = descriptor
                        return True
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        return False

    def release(self) -> None:
        """Give the lock up, if it is held, and remove its file."""
        if self._descriptor is None:
            return
        descriptor, self._descriptor = self._descriptor, None
        # POSIX must remove the file while it is still locked; Windows can only once it is closed.
        steps = [functools.partial(os.unlink, self._path), functools.partial(os.close, descriptor)]
        for step in reversed(steps) if sys.platform == "win32" else steps:
            with contextlib.suppress(OSError):
                step()
        del self._held[self._key]


class ProcessLock:
    """A thread lock that starts afresh in a forked child, and after pickling."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()
