"""Send the user's functions to other processes, and their exceptions back."""

from __future__ import annotations

import os
import pathlib
import pickle
import random
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from tfrio.errors import TfrioError
from tfrio.storage.stores.secrets import sharing_secrets
from tfrio.system import ProcessLock

_MISSING = object()
_unpacking = ProcessLock()
# In a worker: the latest work and the watch on its state, by token, and the values it replaced.
_unpacked: dict[str, tuple[Any, Any]] = {}
_replaced: list[tuple[Any, str, Any]] = []


class SharedWork:
    """A value that is pickled once, lambdas and all, and unpickled once in each worker process.

    A worker that is a thread gets the value itself.

    Args:
        functions: The user's functions in the value, the main one first.
        items: Some of its arguments, whose methods may name variables too.
    """

    def __init__(self, value: Any, functions: Sequence[object], items: Sequence[object]) -> None:
        self._given: Any = value, functions, items
        self._token, self._pid = os.urandom(16).hex(), os.getpid()
        self._pickled = b""
        self.path: str | None = None  # of a file that holds `pickled()`, for local workers

    def pickled(self) -> bytes:
        """Return the bytes that workers need."""
        if not self._pickled:
            from tfrio.writing.map import variables

            value, functions, items = self._given
            with sharing_secrets():
                self._pickled = variables.dumps((value, functions), functions[0], items)
        return self._pickled

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_given": None, "_pickled": b"" if self.path else self.pickled()}

    def open(self) -> tuple[Any, Any]:
        """Return the value and, if that is a copy, a `Watch` on the state that it reaches."""
        if self._given is not None:
            return self._given[0], None
        with _unpacking:
            if self._token not in _unpacked:
                _unpacked.clear()
                _unpacked[self._token] = self._unpack()
            return _unpacked[self._token]

    def _unpack(self) -> tuple[Any, Any]:
        from tfrio.writing.map import changes, variables

        while _replaced:  # or the caller could not undo an assignment
            owner, name, old = _replaced.pop()
            delattr(owner, name) if old is _MISSING else setattr(owner, name, old)
        data = self._pickled or pathlib.Path(str(self.path)).read_bytes()
        (value, functions), found, caches = variables.loads(data)
        if os.getpid() == self._pid:  # as on a cluster of threads
            return value, changes.Watch(functions, ())
        for _, owner, name, new in found:
            is_slot = name in ("__defaults__", "__kwdefaults__", "cell_contents")
            old = getattr(owner, name) if is_slot else vars(owner).get(name, _MISSING)
            if old is not new:
                _replaced.append((owner, name, old))
                setattr(owner, name, new)
        for cached in caches:  # whose results may rest on earlier values
            cached.cache_clear()
        _reseed()
        return value, changes.Watch(functions, found)


def _reseed() -> None:
    """Seed the global generators afresh, since a module may seed them as it is imported."""
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    if "tensorflow" in sys.modules:
        sys.modules["tensorflow"].random.set_seed(random.getrandbits(31))


class RemoteTraceback(Exception):
    """The cause of an exception from another process: where it was raised there."""


class Raised:
    """An exception that keeps its traceback, and its message at least, in another process."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> Any:
        import cloudpickle

        try:
            pickled = cloudpickle.dumps(self.error)
            pickle.loads(pickled)
        except Exception:
            pickled = b""
        notes = getattr(self.error, "__notes__", [])
        trace = "".join(traceback.format_exception(self.error))
        return _rebuild, (pickled, describe_error(self.error), notes, trace)


def _rebuild(pickled: bytes, summary: str, notes: list[str], trace: str) -> Raised:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = TfrioError(summary)
    if notes:
        error.__notes__ = notes
    error.__cause__ = RemoteTraceback(f"in the worker:\n{trace}")
    return Raised(error)


def describe_error(error: BaseException) -> str:
    """Return the error's type and message."""
    return f"{type(error).__name__}: {error}"
