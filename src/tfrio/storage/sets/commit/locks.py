"""The lock that keeps writers apart, in any store.

A system lock alone is not enough: buckets have none, and on Lustre or on NFS with `nolock` it may
fail, or hold only on one machine. So a writer also makes an *owner file*, under a name that no
other uses, and then lists the folder. It has the lock if no other file is there. Of two writers at
once, at least one sees the other, so this needs no conditional write.

A file is removed by others only if its process is known to have ended, or if nothing can be known
of that and the file is `EXPIRY_SECONDS` old. Its name says everything:

    <name>.owners/v1_<token>_<milliseconds since 1970>_<host>_<boot>_<namespace>_<pid>_<started>
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from typing import NamedTuple

from tfrio import system
from tfrio.storage.stores.base import Location

EXPIRY_SECONDS, RENEWAL_SECONDS = 60.0, 10.0
_HELD: set[str] = set()  # the tokens of this process's locks
_NAME = "v1_([^_]+)_([0-9]+)_([^_]*)_([^_]*)_([^_]*)_([0-9]+)_([0-9]*)"


class _Owner(NamedTuple):
    name: str
    token: str
    time: float
    process: system.Process


def _parse_owner(name: str) -> _Owner | None:
    if not (match := re.fullmatch(_NAME, name)):
        return None
    token, milliseconds, host, boot, namespace, pid, started = match.groups()
    process = system.Process(host, boot, namespace, int(pid), started)
    return _Owner(name, token, int(milliseconds) / 1000, process)


class WriterLock:
    """An exclusive lock, in the file `<name>.lock` and the folder `<name>.owners`.

    Wherever `acquire` or `release` is interrupted, another `release` frees all that is held.
    """

    def __init__(self, folder: Location, name: str) -> None:
        self._store, self._folder = folder.store, folder / f"{name}.owners"
        path = (folder / f"{name}.lock").path
        self._system = None if folder.store.is_remote else system.FileLock(path)
        self._token = ""
        self._files: list[Location] = []  # two while it is being renewed
        self._made_at = 0.0
        self._renewer: threading.Thread | None = None
        self._renewing, self._stop = threading.RLock(), threading.Event()
        self.is_held = False

    def acquire(self, patience: float = 0, may_expire: bool = True) -> bool:
        """Take the lock, or confirm that it is still held. Return False if another writer has it.

        Args:
            patience: The seconds to wait for a writer that is alive.
            may_expire: Wait out a writer of which nothing is known, and then take its lock.
        """
        if self.is_held:
            return self._renew()
        deadline = time.monotonic() + patience
        if self._system is not None and not self._system.acquire(patience):
            return False
        self._token, pause = os.urandom(8).hex(), 0.005
        _HELD.add(self._token)
        self._add_file()
        first = rivals = self._rivals(may_expire)
        while rivals:
            self._remove_files()
            is_silent = rivals <= first and all(self._is_alive(each) is None for each in rivals)
            if time.monotonic() >= deadline and not (may_expire and is_silent):
                self.release()
                return False
            pause = min(2 * pause, 0.5 if self._store.is_remote else 0.02)
            time.sleep(pause * os.urandom(1)[0] / 128)  # writers that collided fall out of step
            if not (rivals := self._rivals(may_expire)):
                self._add_file()
                rivals = self._rivals(may_expire)
        self.is_held = True
        if self._store.is_remote:  # where a commit copies its files, which can take minutes
            self._stop.clear()
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()
        return True

    def _add_file(self) -> None:
        self._made_at = time.time()
        parts = "v1", self._token, int(1000 * self._made_at), *system.this_process()
        self._files.append(file := self._folder / "_".join(map(str, parts)))
        for attempts_left in reversed(range(100)):
            try:
                self._store.make_folder(self._folder.path)
                self._store.touch(file.path)
                return
            except FileNotFoundError:  # another writer has just pruned the folder
                if not attempts_left:
                    raise

    def _remove_files(self, keep: int = 0) -> None:
        while len(self._files) > keep:
            self._files[0].remove()
            del self._files[0]

    def _rivals(self, may_expire: bool) -> set[_Owner]:
        """Remove the files that are abandoned, and return the owners of the others."""
        while True:
            owners = map(_parse_owner, self._store.names(self._folder.path))
            rivals = {owner for owner in owners if owner and owner.token != self._token}
            abandoned = [owner for owner in rivals if self._is_abandoned(owner, may_expire)]
            if not abandoned:
                return rivals
            for owner in abandoned:  # then list again, since one may have been renewed just now
                (self._folder / owner.name).remove()

    def _is_alive(self, owner: _Owner) -> bool | None:
        """Return None if there is no way to tell."""
        if owner.process == system.this_process():
            return owner.token in _HELD
        has_system_lock = self._system is not None and self._system.is_enforced
        return system.is_running(owner.process, has_system_lock)

    def _is_abandoned(self, owner: _Owner, may_expire: bool) -> bool:
        is_alive = self._is_alive(owner)
        if is_alive is None or (is_alive and self._store.is_remote):
            may_expire |= self._store.is_remote  # where a live writer renews its file
            return may_expire and not abs(time.time() - owner.time) < EXPIRY_SECONDS
        return not is_alive

    def _renew(self) -> bool:
        """Replace the file if it is getting old. Return False if another writer has removed it."""
        with self._renewing:
            if self._files and time.time() - self._made_at > RENEWAL_SECONDS / 2:
                self._add_file()  # first, so that a writer who removes the old one sees this one
            is_held = bool(self._files) and self._files[0].stat() is not None
            self._remove_files(keep=is_held)
            return is_held

    def _keep_renewing(self) -> None:
        while not self._stop.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                self._renew()

    def release(self) -> None:
        """Give the lock up, if it is held, and remove its files."""
        self.is_held = False
        if self._renewer is not None:
            self._stop.set()
            if self._renewer.is_alive():
                self._renewer.join()
            self._renewer = None
        if self._token:
            with contextlib.suppress(OSError):
                self._remove_files()
                self._store.prune(self._folder.path)
            _HELD.discard(self._token)
            self._token, self._files = "", []
        if self._system is not None:
            self._system.release()
