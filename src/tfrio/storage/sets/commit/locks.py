"""The lock that keeps writers apart, in any store.

A system lock alone is not enough: buckets have none, and on Lustre or on NFS with `nolock` it may
fail, or hold only on one machine. So the holder also creates an *owner file*, exclusively, which
names its process. Another writer takes that file over only if the process is known to have ended,
or if nothing can be known of it and it has not renewed the file for `EXPIRY_SECONDS`.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import NamedTuple

from tfrio import system
from tfrio.storage.sets import manifest
from tfrio.storage.stores.base import Location

EXPIRY_SECONDS, RENEWAL_SECONDS = 60.0, 10.0
_HELD: set[str] = set()  # the tokens of this process's locks


class _Owner(NamedTuple):
    token: str
    process: system.Process
    time: float


# The content of a file that is half written, or was left so.
_NOBODY = _Owner("", system.Process("", "", "", 0, ""), 0)


def _read_owner(place: Location) -> _Owner | None:
    try:
        content = json.loads(place.read())
        process = system.Process(**content["process"])
        return _Owner(str(content["token"]), process, float(content["time"]))
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError, RecursionError):
        return _NOBODY


class WriterLock:
    """An exclusive lock, in the files `<name>.lock` and `<name>.owner` of a folder.

    Wherever `acquire` or `release` is interrupted, another `release` frees all that is held.
    """

    def __init__(self, folder: Location, name: str) -> None:
        self._store, self._file = folder.store, folder / f"{name}.owner"
        self._system = (
            None if folder.store.is_remote else system.FileLock((folder / f"{name}.lock").path)
        )
        self._token = ""
        self._renewer: threading.Thread | None = None
        self._stop = threading.Event()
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
        self._token, first, pause = os.urandom(8).hex(), None, 0.005
        _HELD.add(self._token)
        while (owner := self._take(self._file, may_expire)) is not None:
            first = first or owner
            is_silent = may_expire and owner == first and self._is_alive(owner) is None
            if time.monotonic() >= deadline and not is_silent:
                self.release()
                return False
            time.sleep(pause := min(2 * pause, 0.5 if self._store.is_remote else 0.02))
        self.is_held = True
        if self._store.is_remote:  # where a commit copies its files, which can take minutes
            self._stop.clear()
            self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
            self._renewer.start()
        return True

    def _take(self, file: Location, may_expire: bool) -> _Owner | None:
        """Try once to own a file. Return whoever is in the way, or None on success."""
        # Of several writers that want to take a file over, only the owner of `successor` may.
        successor = file._replace(path=file.path + "~")
        owner = _read_owner(file) if self._store.is_remote else None
        if owner is None:
            # A local file is empty at first, so another writer may have begun to take it over.
            if self._create(file) and (
                self._store.is_remote or (not successor.stat() and self._owns(file))
            ):
                return None
            if (owner := _read_owner(file)) is None:
                return _NOBODY
        if owner.token != self._token and not self._is_abandoned(owner, may_expire):
            return owner
        try:
            if other := self._take(successor, may_expire):
                return other
            if _read_owner(file) != owner:
                return _NOBODY
            self._store.move(successor.path, file.path)
            return None
        finally:
            if self._owns(successor):
                successor.remove()

    def _create(self, file: Location) -> bool:
        try:
            return self._store.write_new(file.path, self._document())
        except FileNotFoundError:  # its folder is new, or another writer has just pruned it
            self._store.make_folder(file.parent.path)
            return self._store.write_new(file.path, self._document())

    def _document(self) -> bytes:
        process = system.this_process()._asdict()
        content = manifest.document("owner", token=self._token, process=process, time=time.time())
        return json.dumps(content).encode()

    def _owns(self, file: Location) -> bool:
        return (_read_owner(file) or _NOBODY).token == self._token

    def _is_alive(self, owner: _Owner) -> bool | None:
        """Return None if there is no way to tell."""
        if owner == _NOBODY or owner.process == system.this_process():
            return owner.token in _HELD
        has_system_lock = self._system is not None and self._system.is_enforced
        return system.is_running(owner.process, has_system_lock)

    def _is_abandoned(self, owner: _Owner, may_expire: bool) -> bool:
        is_alive = self._is_alive(owner)
        if is_alive is None or (is_alive and self._store.is_remote):
            return may_expire and not abs(time.time() - owner.time) < EXPIRY_SECONDS
        return not is_alive

    def _renew(self) -> bool:
        owner = _read_owner(self._file) or _NOBODY
        if owner.token == self._token and time.time() - owner.time > RENEWAL_SECONDS / 2:
            self._file.write(self._document())
        return owner.token == self._token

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
                if self._owns(self._file):
                    self._file.remove()
            _HELD.discard(self._token)
            self._token = ""
        if self._system is not None:
            self._system.release()
