"""Everything that differs between operating systems, or depends on what is installed."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import math
import mmap
import os
import pickle
import re
import stat
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from tfrio.errors import whole_number

Value = TypeVar("Value")

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
# pip does not hold an installed library to the bounds of an extra that was not asked for. These
# libraries' older releases would fail late, and with no word of the cause.
LOWEST_VERSIONS = {
    "s3fs": "2024.12",
    "aiobotocore": "2.16",
    "gcsfs": "2024.12",
    "adlfs": "2024.12",
    "datasets": "4.0",
    "pyspark": "4.0",
}
_NETWORK_MOUNTS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "weka", "fuse", "9p")
MOUNTS = "/proc/self/mountinfo"
_CPU_GROUP = re.compile(r"^\d+:(?:[^:]*\bcpu\b[^:]*)?:(.*)", re.MULTILINE)


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it if it is missing or too old."""
    package, cure = module.partition(".")[0], f"pip install 'tfrio[{extra}]'"
    try:
        if lowest := LOWEST_VERSIONS.get(package):
            found = getattr(importlib.import_module(package), "__version__", "")
            if () < _release(found) < _release(lowest):
                raise ImportError(f"this needs {package} {lowest} or later, not {found}: {cure}")
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"this needs {error.name}: {cure}") from error


def _release(version: str) -> tuple[int, ...]:
    """Parse the numbers that start a version. A build from a checkout may have none."""
    match = re.match(r"\d+(\.\d+)+", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Do `isinstance` without an import: no value can come from a module that is not loaded."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return False
    if len(classes) == 1:  # the usual case, which runs for every column of every chunk
        return isinstance(value, getattr(loaded, classes[0], ()))
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def _text(path: str) -> str:
    """Read one of the files in which Linux describes itself. Elsewhere there is nothing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


@functools.cache
def _cpu_quota(root: str = "") -> float:
    """Read the smallest CPU quota of this process's control groups and of their ancestors."""
    # Affinity shows no quota, and loky only that of the top group, which is all a container sees.
    groups, quota = _CPU_GROUP.findall(_text(f"{root}/proc/self/cgroup")), math.inf
    for parts in (group.split("/") for group in ["", *groups]):
        for group in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
            cfs = f"{root}/sys/fs/cgroup/cpu{group}/cpu.cfs"
            words = _text(f"{root}/sys/fs/cgroup{group}/cpu.max").split()
            words += _text(f"{cfs}_quota_us").split() + _text(f"{cfs}_period_us").split()
            if len(words) == 2 and words[0].isdecimal():
                quota = min(quota, math.ceil(int(words[0]) / int(words[1])))
    return quota


def worker_count(workers: object) -> int:
    """Check the `workers` option, which by default is the cores that this process may use."""
    if workers is not None:
        return whole_number("workers", workers)
    affinity = getattr(os, "sched_getaffinity", None)
    return int(min(len(affinity(0)) if affinity else os.cpu_count() or 1, _cpu_quota()))


def cache_folder() -> str:
    """Return this user's folder for files that can be made again."""
    import platformdirs

    # tfrio heeds XDG_CACHE_HOME on Windows too, where platformdirs does not.
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "tfrio")


def sync_file(descriptor: int) -> None:
    """Make an open file survive a power cut."""
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's own cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_folder(path: str) -> None:
    """Make a folder's entries, or a closed file, durable. Windows cannot sync either this way."""
    if sys.platform != "win32":
        opened: list[int] = []
        try:
            opened.append(os.open(path, os.O_RDONLY))
            sync_file(opened[0])
            os.close(opened.pop())
        except BaseException as error:
            if opened:
                os.close(opened.pop())
            # Some CIFS mounts say EINVAL.
            if getattr(error, "errno", None) not in (*_UNSUPPORTED, errno.EINVAL):
                raise


def copy_access(model: str, path: str) -> None:
    """Give `path` the permissions, group and owner of the file `model`, as far as is allowed.

    A folder is only closed to those who cannot read `model`.
    """
    if sys.platform == "win32":  # where files take them from their folder
        return
    try:
        old, new = os.stat(model), os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    mode = old.st_mode & 0o777
    if stat.S_ISDIR(new.st_mode):
        closed = (0 if mode & stat.S_IRGRP else 0o070) | (0 if mode & stat.S_IROTH else 0o007)
        mode = stat.S_IMODE(new.st_mode) & ~closed
    elif (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    if mode != stat.S_IMODE(new.st_mode):
        try:
            os.chmod(path, mode)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.EPERM):  # a mount that has no modes
                raise


def after_fork(function: Any) -> None:
    """Call `function` in each forked child, where there is such a thing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def shared_memory_file() -> tuple[int, str] | None:
    """Make a file in memory. Return its descriptor, and a path for the user's other processes."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            descriptor = os.memfd_create("tfrio")
            return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
    return None


def descriptor_limit() -> int:
    """Return how many files this process may have open."""
    limit = 8192 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else sys.maxsize


def map_for_writing(descriptor: int) -> mmap.mmap:
    """Map a whole file. Linux maps it at once, which beats a fault for each page."""
    if sys.platform == "linux":
        return mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return mmap.mmap(descriptor, 0)


@functools.cache
def _is_on_network(device: int) -> bool:
    mounts = re.findall(r"^\d+ \d+ (\d+):(\d+) .* - (\S+)", _text(MOUNTS), re.MULTILINE)
    kinds = (kind for major, minor, kind in mounts if os.makedev(int(major), int(minor)) == device)
    return next(kinds, "").startswith(_NETWORK_MOUNTS)


def is_on_mountpoint(path: str) -> bool:
    """Return whether the path is in a bucket that Mountpoint for S3 has mounted."""
    mounts = re.findall(r"^(?:\S+ ){4}(\S+) .* - \S+ mountpoint-s3 ", _text(MOUNTS), re.MULTILINE)
    folders = tuple(mount.replace(r"\040", " ") + os.sep for mount in mounts)
    return bool(folders) and os.path.realpath(path).startswith(folders)


def map_for_reading(descriptor: int, size: int) -> memoryview:
    """Map the start of a file, for as long as the view lives. The file must not shrink.

    A file on a network mount is copied first: if another machine removed or replaced it, touching
    its mapping would end this process with SIGBUS.
    """
    if not _is_on_network(os.fstat(descriptor).st_dev):
        return _map(descriptor, size)
    import tempfile

    with tempfile.TemporaryFile() as copy:
        while (done := copy.tell()) < size:
            if not copy.write(os.pread(descriptor, min(size - done, 1 << 20), done)):
                raise OSError(errno.ESTALE, "the file has shrunk")
        copy.flush()
        return _map(copy.fileno(), size)


def _map(descriptor: int, size: int) -> memoryview:
    if sys.platform == "win32":
        return memoryview(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ))
    import ctypes
    import weakref

    # Before Python 3.13, `mmap.mmap` holds a descriptor, and a dataset has thousands of files.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    length, start = ctypes.c_size_t(size), ctypes.c_int64(0)
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    content = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(content, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(content).toreadonly()


def parent_has_died(parent: int) -> bool:
    """Return whether the process that started this one is gone."""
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


class Process(NamedTuple):
    """Names a process, so that another can find out whether it has ended. Texts are hashed."""

    host: str
    boot: str  # differs between machines and between their starts, but not between containers
    namespace: str  # in which `pid` has its meaning. Only Linux gives these two, and `started`
    pid: int
    started: str  # since pids are reused


def _start_time(pid: int) -> str | None:
    if fields := _text(f"/proc/{pid}/stat").rpartition(")")[2].split():
        return "ended" if fields[0] == "Z" else fields[19]
    return None


@functools.cache
def _process(pid: int) -> Process:
    boot = namespace = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        boot, namespace = file.read().strip(), os.readlink("/proc/self/ns/pid")
    host = os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "")
    hashes = [text and f"{zlib.crc32(os.fsencode(text)):08x}" for text in (host, boot, namespace)]
    return Process(hashes[0], hashes[1], hashes[2], pid, _start_time(pid) or "")


def this_process() -> Process:
    """Name the current process."""
    return _process(os.getpid())


def is_running(process: Process, has_its_lock: bool) -> bool | None:
    """Return whether another process is still running, or None if there is no way to tell.

    `has_its_lock` says that the system has granted us a lock that the process would still hold.
    """
    ours = this_process()
    if ours.namespace and process[1:3] == ours[1:3]:
        try:
            os.kill(process.pid, 0)
        except (ProcessLookupError, OverflowError):
            return False if process.host == ours.host else None  # a cloned machine has our `boot`
        except PermissionError:
            pass
        return _start_time(process.pid) in (process.started, None)
    is_here = process.boot == ours.boot if ours.boot else process.host == ours.host
    return False if is_here and has_its_lock else None


def _try_lock(descriptor: int) -> bool | None:
    """Return whether the lock was granted, or None on a mount that has no locks."""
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
        if error.errno in (errno.ENOLCK, *_UNSUPPORTED):
            return None
        raise
    return True


class FileLock:
    """An exclusive lock that ends with its process, however that ends.

    On a mount that has no locks it is always granted, and `is_enforced` is False.
    Wherever `acquire` or `release` is interrupted, another `release` frees all that is held.
    """

    # The system's locks belong to a process, so they do not keep its own threads apart.
    _held: dict[tuple[int, str], object] = {}  # noqa: RUF012

    def __init__(self, path: str) -> None:
        self._key = (os.getpid(), os.path.realpath(path))
        self._path = path
        # A list, so that opening or closing and keeping note of it are one step.
        self._opened: list[int] = []
        self._locked = self.is_enforced = False

    def acquire(self, patience: float = 0) -> bool:
        """Take the lock, and make its folder. False if it is not free within `patience` seconds."""
        deadline = time.monotonic() + patience
        while not (self._held.setdefault(self._key, self) is self and self._lock_file()):
            self.release()
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
        return True

    def _lock_file(self) -> bool:
        # Whoever releases a lock removes the file, and then its folder if that is empty.
        for attempts_left in reversed(range(100)):
            try:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                self._opened.append(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666))
            except (FileNotFoundError, FileExistsError):
                if attempts_left:
                    continue
                raise
            if (granted := _try_lock(self._opened[0])) is False:
                return False
            if self._is_in_place():
                self._locked, self.is_enforced = True, bool(granted)
                return True
            os.close(self._opened.pop())
        return False

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._opened[0]), os.stat(self._path))
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Give the lock up, if it is held, and remove its file."""
        if self._held.get(self._key) is not self:
            return
        if self._opened:
            locked, self._locked = self._locked, False
            with contextlib.suppress(OSError):
                locked = locked or (_try_lock(self._opened[0]) is not False and self._is_in_place())
            # POSIX must remove the file while it is locked; Windows can only once it is closed.
            steps = [lambda: os.unlink(self._path), self._close] if locked else [self._close]
            for step in reversed(steps) if sys.platform == "win32" else steps:
                with contextlib.suppress(OSError):
                    step()
        del self._held[self._key]

    def _close(self) -> None:
        os.close(self._opened.pop())


@contextlib.contextmanager
def taking_turns(path: str, patience: float) -> Iterator[None]:
    """Hold a `FileLock` that only avoids repeated work. If it cannot be had, go on without it."""
    lock = FileLock(path)
    try:
        with contextlib.suppress(OSError):
            lock.acquire(patience)
        yield
    finally:
        lock.release()


class ProcessLock:
    """A thread lock that starts afresh in a forked child, and after pickling."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()

    def __enter__(self) -> None:
        pid = os.getpid()
        (self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


class Portable(Generic[Value]):
    """Holds a user's function so that it pickles, even if it is a lambda or a closure."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle

        return _unpickled, (type(self), cloudpickle.dumps(self.value))


def _unpickled(kind: type[Portable[object]], data: bytes) -> Portable[object]:
    return kind(pickle.loads(data))


def function_name(function: object) -> str:
    """Name a function the same in every process, which a repr with an address does not."""
    return str(getattr(function, "__name__", type(function).__name__))
